"""What `casebook doctor` looks at in a stack. It only reads, and each framework gets a process of its own."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import sys
from importlib import util
from pathlib import Path
from typing import Any

from casebook.worker.describe import (
    OVERRIDE,
    compute_node,
    driver_version,
    installed_packages,
    is_amd_adapter,
    read_or_empty,
    torch_gpu_properties,
)
from casebook.worker.probe import report

_PACKAGES = re.compile(r"torch(vision)?|(tensorflow|tf-nightly)(-[cg]pu|-rocm)?|onnxruntime(-\w+)?|rocm(-sdk-[\w-]+)?")
_VARIABLES = re.compile(rf"{OVERRIDE.pattern}|(ROCR|HIP|CUDA)_VISIBLE_DEVICES")
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


def examine_machine(root: str = "/") -> dict[str, Any]:
    """Everything that needs no framework. `root` is where /sys, /dev and /opt are."""
    top = Path(root)
    system = {"Linux": "linux", "Windows": "windows"}.get(platform.system(), "other")
    if "microsoft" in read_or_empty(top / "proc/sys/kernel/osrelease").lower():
        system = "wsl"
    names = _product_names(top)
    nodes = [node for node in (top / "sys/class/kfd/kfd/topology/nodes").glob("*") if node.name.isdigit()]
    gpus = [_compute_gpu(top, node, names) for node in sorted(nodes, key=lambda node: int(node.name))]
    return {
        "system": system,
        "container": any((top / mark).exists() for mark in (".dockerenv", "run/.containerenv", ".singularity.d")),
        "adapters": _windows_adapters() if system == "windows" else _pci_adapters(top, names),
        "driver": driver_version(top),
        "gpus": [gpu for gpu in gpus if gpu],
        "kfd": _device_file(top / "dev/kfd"),
        "dxg": (top / "dev/dxg").exists(),
        "variables": {name: value for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name)},
        "installed_rocm": _installed_rocm(top),
        "packages": installed_packages(_PACKAGES),
        "frameworks": [name for name in ("torch", "tensorflow") if util.find_spec(name)],
    }


def examine_torch() -> None:
    """Reports each step as it ends, since the next may abort the process."""
    import torch

    build = "rocm" if getattr(torch.version, "hip", None) else "cuda" if torch.version.cuda else "cpu"
    # The public get_arch_list() is empty when no GPU is seen, which is when it is wanted most.
    targets = getattr(torch._C, "_cuda_getArchFlags", lambda: "")() if build == "rocm" else ""
    report({"version": str(torch.__version__), "build": build, "hip": getattr(torch.version, "hip", None)})
    report({"targets": re.split(r"[\s;]+", targets.strip()) if targets else []})
    if build != "rocm":
        return
    found = torch_gpu_properties()
    report({"gpus": [{"name": gpu.name, "arch": getattr(gpu, "gcnArchName", None) or None} for gpu in found]})
    if found:
        report({"sum": float(torch.arange(1, 101, dtype=torch.float32, device="cuda:0").sum())})


def examine_tensorflow() -> None:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "0"  # it tells why it ignores a GPU at the lowest level only
    import tensorflow as tf

    build = "rocm" if tf.test.is_built_with_rocm() else "cuda" if tf.test.is_built_with_cuda() else "cpu"
    report({"version": tf.__version__, "build": build})
    if build != "rocm":
        return
    details: Any = getattr(tf.config.experimental, "get_device_details", lambda _: {})
    found = tf.config.list_physical_devices("GPU")
    report({"gpus": [{"name": details(gpu).get("device_name"), "arch": None} for gpu in found]})
    if found:
        tf.config.set_soft_device_placement(False)
        with tf.device("/GPU:0"):
            report({"sum": float(tf.reduce_sum(tf.constant([float(number) for number in range(1, 101)])))})


def _compute_gpu(top: Path, node: Path, names: dict[tuple[str, str], str]) -> dict[str, Any] | None:
    if not (properties := compute_node(node)):
        return None
    render = f"renderD{properties.get('drm_render_minor')}"
    return {
        "name": _name(top / "sys/class/drm" / render / "device", names),
        "arch": properties["arch"],
        "render": _device_file(top / "dev/dri" / render),
    }


def _product_names(top: Path) -> dict[tuple[str, str], str]:
    """libdrm's table, by device and revision."""
    table = (
        read_or_empty(top / "usr/share/libdrm/amdgpu.ids")
        + "\n"
        + read_or_empty(top / "opt/amdgpu/share/libdrm/amdgpu.ids")
    )
    rows = re.findall(r"^(\w{4}),\s*(\w\w),\s*(.+)$", table, re.M)
    return {(f"0x{device.lower()}", f"0x{revision.lower()}"): name for device, revision, name in rows}


def _name(device: Path, names: dict[tuple[str, str], str]) -> str | None:
    return (
        names.get((read_or_empty(device / "device"), read_or_empty(device / "revision")))
        or read_or_empty(device / "product_name")
        or None
    )


def _pci_adapters(top: Path, names: dict[tuple[str, str], str]) -> list[str | None]:
    return [
        _name(device, names) for device in sorted((top / "sys/bus/pci/devices").glob("*")) if is_amd_adapter(device)
    ]


def _windows_adapters() -> list[str | None]:
    names: list[str | None] = []
    if sys.platform == "win32":
        import winreg

        for index in range(32):
            path = f"{_DISPLAY_ADAPTERS}\\{index:04}"
            with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                if "ven_1002" in winreg.QueryValueEx(key, "MatchingDeviceId")[0].lower():
                    names.append(winreg.QueryValueEx(key, "DriverDesc")[0])
    return names


def _device_file(path: Path) -> dict[str, Any] | None:
    if not os.path.exists(path):
        return None
    import grp

    number, group, listed = path.stat().st_gid, None, False
    with contextlib.suppress(KeyError):
        entry = grp.getgrgid(number)
        group, listed = entry.gr_name, os.environ.get("LOGNAME") in entry.gr_mem
    return {
        "usable": os.access(path, os.R_OK | os.W_OK),
        "group": group,
        "gid": number,
        "needs_login": listed and number not in os.getgroups(),
    }


def _installed_rocm(top: Path) -> str | None:
    homes = [top / "opt/rocm", top / "opt/rocm/core"]
    if os.environ.get("ROCM_PATH"):
        homes.insert(0, Path(os.environ["ROCM_PATH"]))
    return next(filter(None, (read_or_empty(home / ".info/version").split("-")[0] for home in homes)), None)
