// A HIP runtime with no GPU behind it. It keeps the card's memory, and hands modules and launches to runtime.py.
// What it accepts and refuses follows https://github.com/ROCm/clr, hipamd/src/hip_module.cpp and hip_platform.cpp.
// The limits on a grid's y and z are as in the machine code of Debian's HIP 6.4 and 7.2.
// Every call that is not here is generated as LACKING, and never answers "success".
#pragma once
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#include <hip/hip_deprecated.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "regions.h"

// Shared with runtime.py.
struct Card {
  const char *name, *target;
  u64 memory, multiprocessors, l2_cache, lanes, major, minor, hip_version;
  u64 (*load_module)(const char *file, const void *image);                      // 0 if it is no code for this card
  u64 (*find_kernel)(u64 module, const char *name);                             // 0 if there is none
  int (*launch)(u64 kernel, const u64 *shape, u64 lds, void **arguments, void **packed);
  int (*occupancy)(u64 kernel, u64 threads, u64 lds);
  void (*lacks)(const char *what);
  u64 steps_run;
};
extern "C" { Card casebook_card; }

namespace {

Card &card = casebook_card;
constexpr u64 PAGE = 4096, LDS_BYTES = 65536, MOST_THREADS = 1024, GRID_HEIGHT = 65536;

struct FatBinary { const void *image; u64 module; };
struct Registered { FatBinary *binary; const char *name; u64 kernel; };
struct Configuration { dim3 grid, block; size_t lds; hipStream_t stream; };
struct Event { u64 steps; };

// Never destroyed, since libraries free their memory as the process ends.
std::recursive_mutex &turn = *new std::recursive_mutex;
std::vector<Region> &regions = *new std::vector<Region>;
auto &allocations = *new std::unordered_map<void *, u64>;
auto &registered = *new std::unordered_map<const void *, Registered>;
u64 allocated;
thread_local hipError_t last_error;
thread_local std::vector<Configuration> configurations;

hipError_t answer(hipError_t status) { return status ? last_error = status : status; }

Region region_around(const void *pointer) {
  std::lock_guard lock(turn);
  return Regions{regions.data(), regions.size()}.around(u64(pointer));
}

// Memory that is said to be the card's must be. Any other may be the host's.
bool may_touch(const void *pointer, u64 bytes, bool on_card) {
  Region region = region_around(pointer);
  return region.end ? bytes <= region.end - u64(pointer) : pointer && !on_card;
}

template <class Properties> hipError_t describe(Properties *card_is, int device) {
  if (device) return answer(hipErrorInvalidDevice);
  *card_is = {};
  strcpy(card_is->name, card.name), strcpy(card_is->gcnArchName, card.target);
  card_is->totalGlobalMem = card.memory, card_is->l2CacheSize = card.l2_cache;
  card_is->major = card.major, card_is->minor = card.minor, card_is->warpSize = card.lanes;
  card_is->multiProcessorCount = card.multiprocessors, card_is->maxThreadsPerMultiProcessor = 2048;
  card_is->sharedMemPerBlock = card_is->maxSharedMemoryPerMultiProcessor = LDS_BYTES;
  card_is->maxThreadsPerBlock = MOST_THREADS, card_is->regsPerBlock = 65536;
  card_is->clockRate = 2400000;  // in kHz. Nothing here has a clock, but libraries divide by it.
  for (int axis = 0; axis < 3; axis++) card_is->maxThreadsDim[axis] = MOST_THREADS, card_is->maxGridSize[axis] = axis ? GRID_HEIGHT : INT32_MAX;
  return hipSuccess;
}

// The sizes are in threads.
hipError_t launch(u64 kernel, u64 x, u64 y, u64 z, dim3 block, u64 lds, void **arguments, void **packed) {
  if (!kernel) return answer(hipErrorInvalidResourceHandle);
  if (!x || !y || !z || !block.x || !block.y || !block.z || std::max({x, y, z}) > UINT32_MAX) return answer(hipErrorInvalidConfiguration);
  if (double(block.x) * block.y * block.z > MOST_THREADS) return answer(hipErrorInvalidConfiguration);
  if (lds > LDS_BYTES || (arguments && packed)) return answer(hipErrorInvalidValue);
  if (packed && (packed[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || packed[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE)) return answer(hipErrorInvalidValue);
  u64 shape[] = {x, y, z, std::min<u64>(block.x, x), std::min<u64>(block.y, y), std::min<u64>(block.z, z)};
  std::lock_guard lock(turn);
  return answer(hipError_t(card.launch(kernel, shape, lds, arguments, packed)));
}

hipError_t launch_groups(u64 kernel, dim3 grid, dim3 block, u64 lds, void **arguments, void **packed) {
  return launch(kernel, u64(grid.x) * block.x, u64(grid.y) * block.y, u64(grid.z) * block.z, block, lds, arguments, packed);
}

u64 kernel_of(const void *host_function) {
  std::lock_guard lock(turn);
  auto found = registered.find(host_function);
  if (found == registered.end()) return 0;
  auto &[binary, name, kernel] = found->second;
  if (!binary->module) binary->module = card.load_module(nullptr, binary->image);
  return kernel || !binary->module ? kernel : kernel = card.find_kernel(binary->module, name);
}

hipError_t loaded(hipModule_t *module, const char *file, const void *image) {
  std::lock_guard lock(turn);
  *module = hipModule_t(card.load_module(file, image));
  return answer(*module ? hipSuccess : hipErrorNoBinaryForGpu);
}

}  // namespace

extern "C" {

void casebook_lend(u64 start, u64 bytes) {
  std::lock_guard lock(turn);
  regions.push_back({start, start + bytes});
}

void casebook_take_back(u64 start, u64 bytes) {
  std::lock_guard lock(turn);
  auto found = std::find_if(regions.begin(), regions.end(), [&](Region region) { return region.start == start && region.end == start + bytes; });
  if (found != regions.end()) regions.erase(found);
}

Regions casebook_regions() { return {regions.data(), regions.size()}; }

int casebook_lacks(const char *what) { return card.lacks(what), answer(hipErrorNotSupported); }

// The card.
hipError_t hipInit(unsigned) { return hipSuccess; }
hipError_t hipGetDevice(int *device) { return *device = 0, hipSuccess; }
hipError_t hipSetDevice(int device) { return answer(device ? hipErrorInvalidDevice : hipSuccess); }
hipError_t hipGetDeviceCount(int *count) { return *count = 1, hipSuccess; }
hipError_t hipRuntimeGetVersion(int *version) { return *version = card.hip_version, hipSuccess; }
hipError_t hipDriverGetVersion(int *version) { return hipRuntimeGetVersion(version); }
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t) { return *bytes = card.memory, hipSuccess; }
hipError_t hipMemGetInfo(size_t *unused, size_t *total) { return *unused = card.memory - allocated, *total = card.memory, hipSuccess; }
hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600 *properties, int device) {
  hipError_t status = describe(properties, device);
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = LDS_BYTES;
  return status;
}
#undef hipGetDeviceProperties
hipError_t hipGetDeviceProperties(hipDeviceProp_tR0000 *properties, int device) { return describe(properties, device); }

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int) {
  switch (attribute) {
  case hipDeviceAttributeWarpSize: return *value = card.lanes, hipSuccess;
  case hipDeviceAttributeMultiprocessorCount: return *value = card.multiprocessors, hipSuccess;
  case hipDeviceAttributePhysicalMultiProcessorCount: return *value = card.multiprocessors, hipSuccess;
  case hipDeviceAttributeMaxSharedMemoryPerBlock: return *value = LDS_BYTES, hipSuccess;
  case hipDeviceAttributeMaxSharedMemoryPerMultiprocessor: return *value = LDS_BYTES, hipSuccess;
  case hipDeviceAttributeMaxThreadsPerBlock: return *value = MOST_THREADS, hipSuccess;
  case hipDeviceAttributeMaxGridDimX: return *value = INT32_MAX, hipSuccess;
  case hipDeviceAttributeMaxGridDimY: return *value = GRID_HEIGHT, hipSuccess;
  case hipDeviceAttributeMaxGridDimZ: return *value = GRID_HEIGHT, hipSuccess;
  case hipDeviceAttributeL2CacheSize: return *value = card.l2_cache, hipSuccess;
  case hipDeviceAttributeComputeCapabilityMajor: return *value = card.major, hipSuccess;
  case hipDeviceAttributeComputeCapabilityMinor: return *value = card.minor, hipSuccess;
  case hipDeviceAttributeMemoryPoolsSupported: return *value = 1, hipSuccess;
  default:
    char what[64];
    snprintf(what, sizeof what, "HIP's device attribute %d", attribute);
    return hipError_t(casebook_lacks(what));
  }
}

// Errors.
hipError_t hipPeekAtLastError() { return last_error; }
hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }
hipError_t hipExtGetLastError() { return hipGetLastError(); }
#define ERRORS(X)                                                                                                    \
  X(hipSuccess, "no error") X(hipErrorInvalidValue, "invalid argument") X(hipErrorOutOfMemory, "out of memory")     \
  X(hipErrorInvalidConfiguration, "invalid configuration argument") X(hipErrorInvalidDevice, "invalid device ordinal") \
  X(hipErrorInvalidDeviceFunction, "invalid device function") X(hipErrorFileNotFound, "file not found")             \
  X(hipErrorNoBinaryForGpu, "no kernel image is available for execution on the device")                             \
  X(hipErrorInvalidHandle, "invalid resource handle") X(hipErrorNotFound, "named symbol not found")                 \
  X(hipErrorLaunchFailure, "unspecified launch failure") X(hipErrorNotSupported, "operation not supported")
#define ERROR_NAME(name, text) if (error == name) return #name;
#define ERROR_TEXT(name, text) if (error == name) return text;
const char *hipGetErrorName(hipError_t error) { ERRORS(ERROR_NAME) return "hipErrorUnknown"; }
const char *hipGetErrorString(hipError_t error) { ERRORS(ERROR_TEXT) return "unknown error"; }

// Memory.
hipError_t hipMalloc(void **pointer, size_t bytes) {
  std::lock_guard lock(turn);
  *pointer = nullptr;
  if (!bytes) return hipSuccess;
  if (bytes > card.memory - allocated) return answer(hipErrorOutOfMemory);
  bytes = (bytes + PAGE - 1) / PAGE * PAGE;
  void *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return answer(hipErrorOutOfMemory);
  allocated += allocations[*pointer = memory] = bytes;
  casebook_lend(u64(memory), bytes);
  return hipSuccess;
}
hipError_t hipFree(void *pointer) {
  std::lock_guard lock(turn);
  auto found = allocations.extract(pointer);
  if (!found) return answer(pointer ? hipErrorInvalidValue : hipSuccess);
  casebook_take_back(u64(pointer), found.mapped());
  munmap(pointer, found.mapped());
  allocated -= found.mapped();
  return hipSuccess;
}
hipError_t hipMallocAsync(void **pointer, size_t bytes, hipStream_t) { return hipMalloc(pointer, bytes); }
hipError_t hipFreeAsync(void *pointer, hipStream_t) { return hipFree(pointer); }
hipError_t hipHostMalloc(void **pointer, size_t bytes, unsigned) { return hipMalloc(pointer, bytes); }
hipError_t hipHostFree(void *pointer) { return hipFree(pointer); }
hipError_t hipDeviceGetDefaultMemPool(hipMemPool_t *pool, int) { return *pool = hipMemPool_t(&card), hipSuccess; }
hipError_t hipMemPoolTrimTo(hipMemPool_t, size_t) { return hipSuccess; }  // no freed memory is held back

hipError_t hipMemPtrGetInfo(void *pointer, size_t *bytes) {
  Region region = region_around(pointer);
  return *bytes = region.end - region.start, answer(region.end ? hipSuccess : hipErrorInvalidValue);
}
hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *pointer) {
  if (card.hip_version < 60000000) return hipError_t(casebook_lacks("the HIP call hipPointerGetAttributes before HIP 6"));
  *attributes = {.type = hipMemoryTypeUnregistered, .device = hipInvalidDeviceId};
  if (region_around(pointer).end) *attributes = {.type = hipMemoryTypeDevice, .devicePointer = const_cast<void *>(pointer)};
  return hipSuccess;
}

hipError_t hipMemcpy(void *to, const void *from, size_t bytes, hipMemcpyKind kind) {
  if (!bytes) return hipSuccess;
  bool both = kind == hipMemcpyDeviceToDevice;
  if (!may_touch(to, bytes, both || kind == hipMemcpyHostToDevice) || !may_touch(from, bytes, both || kind == hipMemcpyDeviceToHost))
    return answer(hipErrorInvalidValue);
  return memmove(to, from, bytes), hipSuccess;
}
hipError_t hipMemcpyAsync(void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t) { return hipMemcpy(to, from, bytes, kind); }
hipError_t hipMemcpyWithStream(void *to, const void *from, size_t bytes, hipMemcpyKind kind, hipStream_t) { return hipMemcpy(to, from, bytes, kind); }
hipError_t hipMemcpy2D(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height, hipMemcpyKind kind) {
  for (size_t row = 0; row < height; row++)
    if (hipError_t status = hipMemcpy((char *)to + row * to_pitch, (const char *)from + row * from_pitch, width, kind)) return status;
  return hipSuccess;
}
hipError_t hipMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height, hipMemcpyKind kind, hipStream_t) {
  return hipMemcpy2D(to, to_pitch, from, from_pitch, width, height, kind);
}
hipError_t hipMemset(void *to, int value, size_t bytes) {
  if (bytes && !may_touch(to, bytes, true)) return answer(hipErrorInvalidValue);
  return memset(to, value, bytes), hipSuccess;
}
hipError_t hipMemsetAsync(void *to, int value, size_t bytes, hipStream_t) { return hipMemset(to, value, bytes); }

// Streams and events. All work is done by the time its call returns, so there is never anything to wait for.
hipError_t hipDeviceSynchronize() { return hipSuccess; }
hipError_t hipStreamCreate(hipStream_t *stream) { return *stream = hipStream_t(new char), hipSuccess; }
hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned) { return hipStreamCreate(stream); }
hipError_t hipStreamDestroy(hipStream_t stream) { return delete (char *)stream, hipSuccess; }
hipError_t hipStreamQuery(hipStream_t) { return hipSuccess; }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus *status) { return *status = hipStreamCaptureStatusNone, hipSuccess; }
hipError_t hipEventCreate(hipEvent_t *event) { return *event = hipEvent_t(new Event{}), hipSuccess; }
hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned) { return hipEventCreate(event); }
hipError_t hipEventDestroy(hipEvent_t event) { return delete (Event *)event, hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) { return ((Event *)event)->steps = card.steps_run, hipSuccess; }
hipError_t hipEventQuery(hipEvent_t) { return hipSuccess; }
hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
// A library that races its kernels is told that an instruction takes a nanosecond. This is no card's time.
hipError_t hipEventElapsedTime(float *milliseconds, hipEvent_t start, hipEvent_t stop) {
  return *milliseconds = (((Event *)stop)->steps - ((Event *)start)->steps + 1) * 1e-6, hipSuccess;
}

// Modules.
hipError_t hipModuleLoad(hipModule_t *module, const char *file) { return access(file, R_OK) ? answer(hipErrorFileNotFound) : loaded(module, file, nullptr); }
hipError_t hipModuleLoadData(hipModule_t *module, const void *image) { return loaded(module, nullptr, image); }
hipError_t hipModuleUnload(hipModule_t) { return hipSuccess; }  // kept, with its translation
hipError_t hipModuleGetFunction(hipFunction_t *function, hipModule_t module, const char *name) {
  if (!module) return answer(hipErrorInvalidResourceHandle);
  std::lock_guard lock(turn);
  *function = hipFunction_t(card.find_kernel(u64(module), name));
  return answer(*function ? hipSuccess : hipErrorNotFound);
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *groups, hipFunction_t function, int threads, size_t lds) {
  if (!function || threads <= 0) return answer(hipErrorInvalidValue);
  return *groups = card.occupancy(u64(function), threads, lds), hipSuccess;
}

hipError_t hipExtModuleLaunchKernel(hipFunction_t function, u32 x, u32 y, u32 z, u32 block_x, u32 block_y, u32 block_z, size_t lds,
                                    hipStream_t stream, void **arguments, void **packed, hipEvent_t start, hipEvent_t stop, u32) {
  if (start) (void)hipEventRecord(start, stream);
  hipError_t status = launch(u64(function), x, y, z, {block_x, block_y, block_z}, lds, arguments, packed);  // any height passes
  if (stop) (void)hipEventRecord(stop, stream);
  return status;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, u32 x, u32 y, u32 z, u32 block_x, u32 block_y, u32 block_z, u32 lds,
                                 hipStream_t, void **arguments, void **packed) {
  bool too_large = x > INT32_MAX || y > GRID_HEIGHT || z > GRID_HEIGHT;
  if (too_large && card.hip_version >= 60000000) return answer(hipErrorInvalidValue);
  return launch_groups(u64(function), {x, y, z}, {block_x, block_y, block_z}, lds, arguments, packed);
}

// Kernels that are compiled into a library, and started with <<<...>>>.
void *__hipRegisterFatBinary(const void *wrapper) { return new FatBinary{((const void *const *)wrapper)[1]}; }
void __hipUnregisterFatBinary(void *) {}
void __hipRegisterFunction(void *binary, const void *host_function, char *, const char *name) {
  std::lock_guard lock(turn);
  registered[host_function] = {(FatBinary *)binary, name};
}
void __hipRegisterVar() {}  // only the calls that reach a variable by its symbol need this, and they are lacking
hipError_t __hipPushCallConfiguration(dim3 grid, dim3 block, size_t lds, hipStream_t stream) {
  return configurations.push_back({grid, block, lds, stream}), hipSuccess;
}
hipError_t __hipPopCallConfiguration(dim3 *grid, dim3 *block, size_t *lds, hipStream_t *stream) {
  Configuration last = configurations.back();
  configurations.pop_back();
  return *grid = last.grid, *block = last.block, *lds = last.lds, *stream = last.stream, hipSuccess;
}
hipError_t hipLaunchKernel(const void *host_function, dim3 grid, dim3 block, void **arguments, size_t lds, hipStream_t) {
  u64 kernel = kernel_of(host_function);
  if (!kernel) return answer(hipErrorInvalidDeviceFunction);
  if (card.major >= 12 && std::max(grid.y, grid.z) > GRID_HEIGHT) return answer(hipErrorInvalidConfiguration);
  return launch_groups(kernel, grid, block, lds, arguments, nullptr);
}
}

// The label gives it HIP's name, which the header has declared with other arguments.
#define LACKING(name)                                      \
  extern "C" int lacking_##name() __asm__(#name);          \
  int lacking_##name() { return casebook_lacks("the HIP call " #name); }
