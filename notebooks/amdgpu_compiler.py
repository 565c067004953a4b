"""Drives the AMDGPU back end of an LLVM shared library through its C API. It needs no GPU."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
from typing import Any

TRIPLE = b"amdgcn-amd-amdhsa"


def compile_kernel(library: str, source: str, target: str) -> list[str]:
    """Compile LLVM IR to a code object for `target`, and return the compiler's errors."""
    pointer = ctypes.c_void_p
    llvm = _load_llvm(library)
    errors = []

    def note(diagnostic: int, _: int) -> None:
        if llvm.LLVMGetDiagInfoSeverity(pointer(diagnostic)) == 0:  # LLVMDSError
            text = ctypes.string_at(_made(llvm.LLVMGetDiagInfoDescription, pointer(diagnostic))).decode()
            errors.append(text.replace("<unknown>:0:0: ", ""))

    # Without a handler, LLVM ends the process at the first error.
    handler = ctypes.CFUNCTYPE(None, pointer, pointer)(note)
    context, machine = _made(llvm.LLVMContextCreate), _target_machine(llvm, target)
    llvm.LLVMContextSetDiagnosticHandler(context, handler, None)
    data = source.encode()
    text = _made(llvm.LLVMCreateMemoryBufferWithMemoryRangeCopy, data, ctypes.c_size_t(len(data)), b"kernel")
    module, code, complaint = pointer(), pointer(), ctypes.c_char_p()
    if llvm.LLVMParseIRInContext(context, text, ctypes.byref(module), ctypes.byref(complaint)):
        raise ValueError(f"LLVM cannot parse the kernel: {complaint.value!r}")
    llvm.LLVMSetTarget(module, TRIPLE)
    llvm.LLVMSetModuleDataLayout(module, _made(llvm.LLVMCreateTargetDataLayout, machine))
    object_file = 1
    if llvm.LLVMTargetMachineEmitToMemoryBuffer(
        machine, module, object_file, ctypes.byref(complaint), ctypes.byref(code)
    ):
        raise RuntimeError(f"LLVM cannot emit code: {complaint.value!r}")
    llvm.LLVMDisposeMemoryBuffer(code)
    llvm.LLVMDisposeTargetMachine(machine)
    llvm.LLVMContextDispose(context)
    return errors


def known_targets(library: str) -> list[str]:
    """Every gfx target of this compiler. LLVM lists them once in a process, on standard error."""
    llvm = _load_llvm(library)
    with tempfile.TemporaryFile() as listing:
        saved = os.dup(2)
        os.dup2(listing.fileno(), 2)
        try:
            _target_machine(llvm, "help")
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        listing.seek(0)
        return re.findall(r"Select the (gfx\S+) processor", listing.read().decode())


def _load_llvm(library: str) -> Any:
    llvm = ctypes.CDLL(library)
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
        llvm["LLVMInitializeAMDGPU" + part]()
    return llvm


def _made(function: Any, *arguments: Any) -> Any:
    function.restype = ctypes.c_void_p
    return ctypes.c_void_p(function(*arguments))


def _target_machine(llvm: Any, target: str) -> Any:
    back_end, complaint = ctypes.c_void_p(), ctypes.c_char_p()
    if llvm.LLVMGetTargetFromTriple(TRIPLE, ctypes.byref(back_end), ctypes.byref(complaint)):
        raise RuntimeError(f"this LLVM has no AMDGPU back end: {complaint.value!r}")
    optimized, default = 2, 0
    return _made(llvm.LLVMCreateTargetMachine, back_end, TRIPLE, target.encode(), b"", optimized, default, default)
