"""Says what a stack is, and picks its device."""

from __future__ import annotations

import contextlib
import glob
import importlib.util
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from casebook.worker.emulators import own_emulator, under_rocjitsu

_PACKAGES = re.compile(r"torch|numpy|keras|tensorflow(-cpu|-rocm|-gpu)?|onnxruntime(-\w+)?|rocm|rocm-sdk-core")
OVERRIDE = re.compile(r"HSA_OVERRIDE_GFX_VERSION(_\d+)?")
# The targets that exist only inside a processor. doctor/gpus.toml has their products and its sources.
INTEGRATED = {"gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1103", "gfx1150", "gfx1151", "gfx1152", "gfx1153"}


def describe(wanted: str) -> dict[str, Any]:
    packages = installed_packages(_PACKAGES)
    gpus: list[dict[str, Any]] = []
    if importlib.util.find_spec("torch"):
        import torch

        packages["torch"] = str(torch.__version__)
        gpus = [_emulated_gpu()] if own_emulator() else _torch_gpus() if wanted != "cpu" else []
    elif importlib.util.find_spec("tensorflow") and wanted != "cpu":
        gpus = _tensorflow_gpus("tensorflow-rocm" in packages)
    unseen = not gpus and wanted != "cpu" and (has_amd_gpu() or "+rocm" in packages.get("torch", ""))
    if unseen and "torch" not in packages and "tensorflow-rocm" in packages:
        # A TensorFlow that ignores its GPU is one of the cases, so the driver's word stands in for its own.
        gpus = [{"vendor": "amd", "device": "AMD GPU", "arch": arch} for arch in driver_archs()]
    cards = [number for number, gpu in enumerate(gpus) if not _is_integrated(gpu)]
    index = int(wanted.partition(":")[2] or next(iter(cards), 0))
    found = {"gpus": len(gpus), "unseen_amd_gpu": unseen and not gpus}
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        chosen, device = {"vendor": "cpu", "device": _cpu_name(), "arch": platform.machine()}, "cpu"
    elif index < len(gpus):
        chosen, device = gpus[index], f"cuda:{index}"
    else:
        return found
    stack = {
        "rocm": _rocm_version(packages) if chosen["vendor"] == "amd" else None,
        **{key: value for key, value in chosen.items() if key != "integrated"},
        "packages": packages,
        "python": platform.python_version(),
        "system": platform.system(),
    }
    if chosen["vendor"] == "amd" and not own_emulator() and under_rocjitsu():
        emulator = {"name": "rocjitsu", "target": chosen["arch"], "origin": "installed"}
        stack.update(device=f"emulated {chosen['arch'] or 'GPU'}", emulator=emulator)
    if chosen["vendor"] == "amd" and "emulator" not in stack and platform.system() == "Linux":
        stack.update(driver=driver_version(Path("/")), override=_override())
    # An integrated GPU beside the card is another stack, so it takes no share of the cases.
    alike = [f"cuda:{number}" for number, gpu in enumerate(gpus) if gpu == chosen]
    return {**found, "stack": stack, "devices": [device] if ":" in wanted else alike or [device]}


def _is_integrated(gpu: dict[str, Any]) -> bool:
    # HIP's own flag holds under an override, which falsifies the target. Older builds lack it.
    return bool(gpu.get("integrated")) or gpu["arch"] in INTEGRATED


def installed_packages(wanted: re.Pattern[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = (distribution.metadata["Name"] or "").lower().replace("_", "-")
        if wanted.fullmatch(name):
            versions.setdefault(name, distribution.version)
    return dict(sorted(versions.items()))


def _emulated_gpu() -> dict[str, Any]:
    """Named for its target, so that no reader of the facts takes it for the card that it presents."""
    facts = own_emulator().facts
    target = facts["target"]
    emulator = {"name": "casebook", "target": target, "origin": facts["origin"], "libraries": dict(facts["libraries"])}
    return {
        "vendor": "amd",
        "device": f"emulated {target}",
        "arch": target,
        "rocm": facts["rocm"],
        "emulator": emulator,
    }


def torch_gpu_properties() -> list[Any]:
    import torch

    if not torch.cuda.is_available():
        return []
    # Until then the count is amdsmi's, which can differ from HIP's: https://github.com/pytorch/pytorch/issues/186516
    torch.cuda.init()
    return [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]


def _torch_gpus() -> list[dict[str, Any]]:
    import torch

    gpus = []
    found = torch_gpu_properties()
    for gpu, driver_arch in zip(found, _archs_in_order(len(found))):
        if getattr(torch.version, "hip", None):
            # Older builds have no gcnArchName.
            arch = getattr(gpu, "gcnArchName", "").split(":")[0] or driver_arch
            integrated = getattr(gpu, "is_integrated", False)
            gpus.append({"vendor": "amd", "device": gpu.name, "arch": arch, "integrated": integrated})
        else:
            gpus.append({"vendor": "nvidia", "device": gpu.name, "arch": f"sm_{gpu.major}{gpu.minor}"})
    return gpus


def _tensorflow_gpus(rocm_build: bool) -> list[dict[str, Any]]:
    import tensorflow as tf

    gpus = []
    found = tf.config.list_physical_devices("GPU")
    for gpu, driver_arch in zip(found, _archs_in_order(len(found))):
        details: Any = getattr(tf.config.experimental, "get_device_details", lambda _: {})(gpu)
        if rocm_build or tf.test.is_built_with_rocm():
            vendor, arch = "amd", driver_arch
        else:
            capability = details.get("compute_capability")
            vendor, arch = "nvidia", "sm_{}{}".format(*capability) if capability else None
        gpus.append({"vendor": vendor, "device": details.get("device_name", "GPU"), "arch": arch})
    return gpus


def _archs_in_order(count: int) -> list[str | None]:
    """For a framework that names no targets. The driver's order is HIP's, unless some GPUs are hidden or reordered."""
    archs = driver_archs()
    if len(archs) == count and not any(os.environ.get(f"{who}_VISIBLE_DEVICES") for who in ("ROCR", "HIP", "CUDA")):
        return archs
    return [archs[0] if len(set(archs)) == 1 else None] * count


def read_or_empty(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_text(errors="replace").strip()
    return ""


def compute_node(node: Path) -> dict[str, Any] | None:
    """A GPU's properties, with its "arch" if the driver names it. None for a CPU, or a GPU that a container lacks."""
    properties = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", read_or_empty(node / "properties"))}
    version = properties.get("gfx_target_version")
    arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None
    return {**properties, "arch": arch} if properties.get("simd_count") else None


def driver_archs() -> list[str | None]:
    """One entry for each GPU that the amdgpu driver offers for compute. Old drivers do not name the target."""
    nodes = sorted(glob.glob("/sys/class/kfd/kfd/topology/nodes/*"), key=lambda node: (len(node), node))
    return [gpu["arch"] for node in nodes if (gpu := compute_node(Path(node)))]


def driver_version(top: Path) -> str | None:
    """AMD's own amdgpu module has a version. The one that comes with Linux has only the kernel's."""
    if not ((top / "sys/module/amdgpu").exists() or (top / "sys/class/kfd").exists()):
        return None
    # Only the numbers: a kernel that someone built may carry their name.
    kernel = re.match(r"[\d.]*", read_or_empty(top / "proc/sys/kernel/osrelease"))
    return read_or_empty(top / "sys/module/amdgpu/version") or f"from the kernel {kernel and kernel[0]}".strip()


def _override() -> str | None:
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if value and OVERRIDE.fullmatch(name)]
    return " ".join(settings)[:200] or None


def is_amd_adapter(device: Path) -> bool:
    # Class 03 is a display controller, and 12 an accelerator such as the MI300.
    return read_or_empty(device / "vendor") == "0x1002" and read_or_empty(device / "class")[:4] in ("0x03", "0x12")


def has_amd_gpu() -> bool:
    if platform.system() == "Windows":
        return bool(glob.glob(os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", "amdhip64*.dll")))
    if any(is_amd_adapter(Path(device)) for device in glob.glob("/sys/bus/pci/devices/*")):
        return True
    return os.path.exists("/dev/kfd") or wsl_has_amd_gpu(Path("/"))


def wsl_has_amd_gpu(top: Path) -> bool:
    """WSL shows every maker's GPU as one device file. So look for ROCm, or for AMD's driver among those of Windows."""
    if not (top / "dev/dxg").exists():
        return False
    drivers = top / "usr/lib/wsl/drivers"
    has_driver = any(any(drivers.glob(f"{folder}/amdxc64.so")) for folder in ("*", "*/B*"))
    return has_driver or (top / "opt/rocm").exists() or bool(importlib.util.find_spec("_rocm_sdk_core"))


def _rocm_version(packages: dict[str, str]) -> str | None:
    # A wheel brings its own ROCm, so the one in /opt is the last to be believed.
    suffix = re.search(r"\+rocm(\d[\w.]*?)(?:\.(?:lw|git)\S*)?$", packages.get("torch", ""))
    installed = read_or_empty(os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info", "version"))
    return (suffix and suffix[1]) or packages.get("rocm-sdk-core") or installed.split("-")[0] or None


def _cpu_name() -> str:
    name = re.search(r"model name\s*:\s*(.+)", read_or_empty("/proc/cpuinfo"))
    return name[1].strip() if name else platform.processor() or "CPU"
