/* A stand-in for rocBLAS and HIP (or, with -DCUDA, cuBLAS and its runtime), with their signatures and statuses.
   "Device" memory is a separate allocation, so a caller that forgets a copy gets wrong answers.
   -DSTRAY adds a write past the output in some fp32 calls, and -DSKEW makes fp64 products 0.1% too large.
   With -DDLL it is as on Windows: it names its runtime, and a look-up in it does not find the runtime's functions. */
#include <stdlib.h>
#include <string.h>

#ifdef CUDA
#define RUNTIME(name) cuda##name
#define BLAS(lower, upper) cublas##upper##_v2
enum { AS_IS = 0, TURNED = 1, INVALID = 7 };
#else
#define RUNTIME(name) hip##name
#define BLAS(lower, upper) rocblas_##lower
enum { AS_IS = 111, TURNED = 112, INVALID = 4 };
#endif

#ifdef DLL
#undef RUNTIME
#define RUNTIME(name) unreachable##name
const char imports[] = "amdhip64_7.dll";
#endif

static int selected, calls;

int RUNTIME(SetDevice)(int index) { selected = index; return index > 1; }
int RUNTIME(Malloc)(void **place, size_t size) { *place = calloc(size, 1); return 0; }
int RUNTIME(Free)(void *place) { free(place); return 0; }
int RUNTIME(Memcpy)(void *to, void *from, size_t size, int kind) { memcpy(to, from, size); return kind < 1 || kind > 2; }
int RUNTIME(DeviceSynchronize)(void) { return 0; }
const char *RUNTIME(GetErrorString)(int status) { return "invalid value"; }
int BLAS(create_handle, Create)(int **handle) { *handle = malloc(sizeof(int)); **handle = selected; return 0; }

#define GEMM(name, T, after) \
  int name(int *handle, int ta, int tb, int m, int n, int k, T *alpha, T *a, int lda, T *b, int ldb, T *beta, T *c, int ldc) { \
    if ((ta != AS_IS && ta != TURNED) || (tb != AS_IS && tb != TURNED)) return 99; \
    if (lda < (ta == AS_IS ? m : k) || ldb < (tb == AS_IS ? k : n) || ldc < m) return INVALID; \
    if (*handle != selected) return 0; \
    for (int j = 0; j < n; j++) \
      for (int i = 0; i < m; i++) { \
        T sum = 0; \
        for (int p = 0; p < k; p++) \
          sum += (ta == AS_IS ? a[i + p * lda] : a[p + i * lda]) * (tb == AS_IS ? b[p + j * ldb] : b[j + p * ldb]); \
        c[i + j * ldc] = *alpha * sum + *beta * c[i + j * ldc]; \
      } \
    after; \
    return 0; \
  }

#ifdef STRAY
GEMM(BLAS(sgemm, Sgemm), float, if (ta == AS_IS && tb == AS_IS && n > 20 && ++calls % 3 == 0) c[n * ldc + 100] = 1)
#else
GEMM(BLAS(sgemm, Sgemm), float, )
#endif

#ifdef SKEW
GEMM(BLAS(dgemm, Dgemm), double, c[0] *= 1.001)
#else
GEMM(BLAS(dgemm, Dgemm), double, )
#endif

int BLAS(dgemv, Dgemv)(int *handle, int t, int m, int n, double *alpha, double *a, int lda, double *x, int incx,
                       double *beta, double *y, int incy) {
  int rows = t == AS_IS ? m : n, inner = t == AS_IS ? n : m;
  return BLAS(dgemm, Dgemm)(handle, t, AS_IS, rows, 1, inner, alpha, a, lda, x, inner, beta, y, rows);
}
