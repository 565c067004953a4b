"""The classifier, on messages in the forms that upstream's source gives them. Each group names that source."""

import pytest

from casebook.stack import Stack
from casebook.worker.errors import classify_error, classify_exception

# What c10/cuda/CUDAException.cpp adds to every error of the runtime.
ADVICE = (
    "\nHIP kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be"
    " incorrect.\nFor debugging consider passing AMD_SERIALIZE_KERNEL=3"
    "\nCompile with `TORCH_USE_HIP_DSA` to enable device-side assertions.\n"
)
MESSAGES = [
    # c10/cuda/CUDAException.cpp, with the strings of hipGetErrorString
    ("device", f"HIP error: invalid configuration argument{ADVICE}"),
    ("device", f"HIP error: an illegal memory access was encountered{ADVICE}"),
    ("device", f"HIP error: invalid device function{ADVICE}"),
    ("device", "CUDA error: unspecified launch failure"),
    ("memory", f"HIP error: out of memory{ADVICE}"),
    ("refusal", f"HIP error: device-side assert triggered{ADVICE}"),
    ("refusal", f"HIP error: invalid device ordinal{ADVICE}"),
    ("refusal", f"HIP error: operation not permitted when stream is capturing{ADVICE}"),
    # ATen/cuda/Exceptions.h
    ("device", "CUDA driver error: 1"),
    ("library", "CUDA error: HIPBLAS_STATUS_INTERNAL_ERROR when calling `hipblasSgemm(handle, opa, opb, m, n, k)`"),
    ("library", "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm(handle)`"),
    ("library", "CUDA error: rocblas_status_internal_error when calling `rocblas_gemm_ex(handle)`"),
    ("library", "CUDA error: internal error when calling `hipsparseSpMM(handle)`"),
    ("library", "cusolver error: CUSOLVER_STATUS_EXECUTION_FAILED, when calling `cusolverDnSgetrf(handle)`"),
    ("library", "hipsolver error: HIPSOLVER_STATUS_INTERNAL_ERROR, when calling `hipsolverDnSgetrf(handle)`"),
    ("library", "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    ("library", "CUDA NVRTC error: NVRTC_ERROR_BUILTIN_OPERATION_FAILURE"),
    ("memory", "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`"),
    ("memory", "cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    (
        "refusal",
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED",
    ),
    ("library", "CUDA error: HIPBLAS_STATUS_NOT_SUPPORTED when calling `hipblasLtMatmulAlgoGetHeuristic(handle)`"),
    # ATen/miopen/Exceptions.h, and MIOpen's own errors.hpp
    ("library", "miopenStatusUnknownError"),
    ("library", "miopenStatusBadParm"),
    ("library", "MIOpen Error: No suitable algorithm was found to execute the required convolution"),
    ("memory", "miopenStatusAllocFailed"),
    ("refusal", "miopenStatusNotImplemented. This error may appear if you passed in a non-contiguous input."),
    # ATen/cuda/tunable/GemmHipblaslt.h, and Transformer Engine's rocm_gemm
    ("library", "hipblaslt error: HIPBLAS_STATUS_INVALID_VALUE when calling `hipblasLtMatmul(handle)`"),
    ("library", "hipblaslt_gemm: HIPBLASLT Error: 6"),
    # ATen/native/cuda/CuFFTUtils.h
    ("library", "cuFFT error: HIPFFT_EXEC_FAILED"),
    ("library", "HIPFFT_EXEC_FAILED"),
    ("memory", "cuFFT error: HIPFFT_ALLOC_FAILED"),
    # c10d/NCCLUtils.cpp
    ("library", "NCCL error in: NCCLUtils.cpp:92, unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function"),
    ("memory", "NCCL error in: NCCLUtils.cpp:92, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"),
    (
        "refusal",
        "NCCL error in: NCCLUtils.cpp:92, invalid usage\nncclInvalidUsage",
    ),
    # Triton's driver.c and errors.py
    ("device", "Triton Error [HIP]:  Code: 1, Messsage: invalid argument"),
    ("library", "PassManager::run failed"),
    ("refusal", "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 65536."),
    # TensorFlow's matmul_op_impl.h and op_kernel.cc
    ("library", "InternalError: Blas xGEMM launch failed : a.shape=[1,3,3], b.shape=[1,3,16384], m=3, n=16384, k=3"),
    ("memory", "ResourceExhaustedError: OOM when allocating tensor with shape[4096,4096] and type float"),
    # The allocators of torch, C++ and Python
    ("memory", "OutOfMemoryError: HIP out of memory. Tried to allocate 20.00 GiB."),
    ("memory", "DefaultCPUAllocator: can't allocate memory: you tried to allocate 40000000000000 bytes."),
    ("memory", "std::bad_alloc"),
    ("memory", "MemoryError: "),
    # torch's complaints about a call, and a script's own errors
    ("refusal", "mat1 and mat2 shapes cannot be multiplied (2x3 and 4x5)"),
    (
        "refusal",
        "more than one element of the written-to tensor refers to a single memory location",
    ),
    ("refusal", "required rank 4 tensor to use channels_last format"),
    ("refusal", "Could not run 'aten::foo' with arguments from the 'CUDA' backend."),
    ("refusal", "KeyError: 'JOB_STATUS_FAILED'"),
    ("refusal", "ValueError: relationship error"),
]


@pytest.mark.parametrize(("kind", "message"), MESSAGES, ids=[message[:50] for _, message in MESSAGES])
def test_each_message_has_its_kind(kind, message):
    assert classify_error(message) == kind


def test_the_gravest_error_of_a_chain_decides():
    outer, inner = ValueError("the step failed"), RuntimeError("HIP error: invalid argument")
    assert classify_exception(outer) == "refusal"
    outer.__cause__, inner.__context__ = inner, MemoryError()
    assert classify_exception(outer) == "device"


def fail(message):
    if message:
        raise RuntimeError(message)


def test_an_outcome_carries_the_kind():
    with Stack(preload=()) as stack:
        outcomes = [stack.probe(fail, message=text) for text in ("", "miopenStatusBadParm", "out of memory", "no")]
    assert [(it.status, it.error_kind) for it in outcomes] == [
        ("ok", None),
        ("error", "library"),
        ("out of memory", "memory"),
        ("error", "refusal"),
    ]
