"""The facts in a paste. Nothing here relies on indentation or on where a line starts."""

import re

from casebook.doctor.facts import Facts
from casebook.doctor.paste_gpus import read_gpus
from casebook.doctor.pasted_text import Paste
from casebook.worker.machine import Build, rocm_of_hip, rocm_of_wheel

# What shows that a paste holds a tool's output, even if it was cut before anything of use.
_TOOLS = {
    "rocminfo": ["hsa system attributes", "hsa agents", "rock module", "marketing name", "alloc granule", "fbarrier"],
    "rocm-smi": ["rocm system management interface", "rocm smi log", "concise info", "vram%"],
    "amd-smi": ["amd-smi", "amdsmi", "market_name", "kfd_id", "gfx_activity", "oam-id", "gfx_clk", "gfx_util"],
    "hipInfo": ["pcidomainid", "gcnarchname:"],
    "collect_env": ["collecting environment information", "used to build pytorch", "is xnnpack available"],
    "a TensorFlow log": ["tensorflow/", "gpu_device.cc", "local_xla/"],
    "a kernel log": ["amdgpu 0000:", "] amdgpu:", "kfd kfd:"],
    "an RCCL log": ["rccl version"],
}

_VERSION = r"(\d{1,2}\.\d{1,2}(?:\.\d{1,5})?)(?!\d)"
_PACKAGE_VERSION = r"v?(\d{1,2}\.\d{1,2}\.\d[\w.+]{0,60})"
_PACKAGES = {
    "torch": r"torch(?:(?<=pytorch)|(?<![\w-]torch))",
    "torchvision": "torchvision",
    "tensorflow": "tensorflow",
    "tensorflow-rocm": "tensorflow[-_]rocm",
    "onnxruntime-rocm": "onnxruntime[-_]rocm",
    "bitsandbytes": "bitsandbytes",
}
# The first that is found wins, after the version that a framework's wheel carries.
_ROCM_VERSIONS = [
    rf"rocm version[ :=\n>|]{{1,40}}(?:rocm ?|v)?{_VERSION}",
    rf"rocm(?<![\w-]rocm)(?:[-_]sdk[-_]core|-core|-libs)?(?:==| {{2,60}}){_VERSION}",
    rf"rocm(?<=\d\+rocm){_VERSION}",  # any other wheel, such as JAX's plugin
    rf"rocm: version={_VERSION}",
    rf"rocm-(?:core|libs)[\s>]{{1,9}}version: {_VERSION}",
    rf"info/version[\s>]{{1,9}}{_VERSION}",
    rf"rocm used to build pytorch *: *{_VERSION}",
    rf"/opt/rocm(?:-|/core-){_VERSION}",
    rf"rocm(?<=amd[\\/]rocm)[\\/]{{1,2}}{_VERSION}",
    rf"hip (?:runtime )?version *: *{_VERSION}",
    r"rocm version: \((\d{1,2}, \d{1,2})\)",
    rf"compute-rocm-rel-{_VERSION}",
    rf"migraphx-rocm-{_VERSION}",
    rf"rocm(?<![\w-]rocm): {{1,9}}v?{_VERSION}",
]


def read_facts(text: Paste) -> Facts:
    packages = {name: version for name, word in _PACKAGES.items() if (version := _package(text, word))}
    override = text.first(r"hsa_override_gfx_version['\"]?(?:=|: ?|\] ?= ?)['\"]?(\d{1,2}\.\d{1,2}\.\d{1,2})")
    return Facts(
        gpus=read_gpus(text),
        rocm=_rocm(text, packages),
        packages=packages,
        variables={"HSA_OVERRIDE_GFX_VERSION": override[1]} if override else {},
        torch_build=_torch_build(text, packages.get("torch", "")),
    )


def tools_in(text: Paste) -> list[str]:
    return [tool for tool, phrases in _TOOLS.items() if any(text.place_of(phrase) >= 0 for phrase in phrases)]


def _package(text: Paste, word: str) -> str | None:
    # A line that states the version beats a list of packages, and a build's own suffix beats a bare requirement.
    between = r"['\")]?(?:==|-|[ :=|\n>]{1,60}(?:out\[\d+\]: )?)['\"]?"
    pattern = rf"{word}(?P<stated> version|\.__version__)?{between}{_PACKAGE_VERSION}"
    found = [match for match in text.find(pattern) if match["stated"] or "\n" not in match[0]]
    best = max(
        found,
        key=lambda match: ("+" in match[2] and bool(match["stated"]), "+" in match[2], bool(match["stated"])),
        default=None,
    )
    return text.as_written(best, 2).rstrip(".").removesuffix(".dist") if best else None


def _rocm(text: Paste, packages: dict[str, str]) -> str | None:
    for version in packages.values():
        if numbers := re.match(_VERSION, rocm_of_wheel(version) or ""):
            return numbers[0]  # a paste may cut a nightly's date short
    for pattern in _ROCM_VERSIONS:
        if (found := text.first(pattern)) and (release := rocm_of_hip(found[1])):
            return release
    return None


def _torch_build(text: Paste, version: str) -> Build | None:
    if "rocm" in version or text.first(r"rocm used to build pytorch *: *\d"):
        return "rocm"
    if "+cu" in version or text.first(r"cuda used to build pytorch *: *\d"):
        return "cuda"
    if "+cpu" in version or text.first(r"cuda used to build pytorch *: *none"):
        return "cpu"
    return None
