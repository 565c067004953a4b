"""What is wrong with the way that ROCm and its driver were installed. AMD's `rocm diagnose` asks the same."""

from collections.abc import Iterator, Mapping

from casebook.cases.facts import KnownError
from casebook.doctor.report import Diagnosis
from casebook.worker.machine.installation import LinuxInstallation, WindowsInstallation

Index = Mapping[str, KnownError]


def driver_not_loaded(linux: LinuxInstallation, index: Index) -> Diagnosis:
    """Why amdgpu is not loaded, if the machine shows it."""
    entry = index["rock-module-not-loaded"]
    if files := linux["blacklists"]:
        summary = f"The amdgpu driver is not loaded, because `{'` and `'.join(files)}` keeps it out."
        fix = "Remove its `blacklist amdgpu` line, rebuild the initramfs (`sudo update-initramfs -u`), and reboot."
        if "/proc/cmdline" in files:
            fix = "Take `nomodeset` and any blacklist of amdgpu off the kernel's command line, and reboot."
        return Diagnosis.from_error(entry, summary=summary, fix=fix)
    if linux["dkms_lacks_kernel"]:
        summary = f"The amdgpu driver is not loaded, and `amdgpu-dkms` was not built for Linux {linux['kernel']}."
        return Diagnosis.from_error(index["dkms-build-failed"], summary=summary)
    if linux["secure_boot"]:
        summary = "The amdgpu driver is not loaded, and Secure Boot is on, which refuses a module that DKMS built."
        fix = "Run `sudo modprobe amdgpu`. If its key is rejected, enrol DKMS's key with `mokutil`, and reboot."
        return Diagnosis.from_error(entry, summary=summary, fix=fix)
    return Diagnosis.from_error(entry)


def on_linux(linux: LinuxInstallation, cards: int, index: Index) -> Iterator[Diagnosis]:
    """What is amiss, though the GPU may work all the same."""
    if packages := linux["unfinished_packages"]:
        summary = f"An install was left half done: {', '.join(packages[:5])}."
        fix = "Run `sudo apt --fix-broken install`. If that fails, remove those packages, and install one release."
        yield Diagnosis.from_error(index["system-packages-broken"], summary=summary, fix=fix)
    if len(releases := linux["repository_releases"]) > 1:
        named = " and ".join(f"{release} (`{file}`)" for release, file in releases.items())
        summary = f"The package manager has sources for several releases of ROCm, and may mix them: {named}."
        fix = "Remove all but one of them, unless you installed those releases side by side on purpose."
        yield Diagnosis("repositories-differ", summary, fix, index["system-packages-broken"].source)
    if folder := linux["tools_off_path"]:
        summary = f"ROCm's tools are in `{folder}`, which is not on `PATH`. Some packages run `rocminfo`."
        fix = f"Add `export PATH=$PATH:{folder}` to `~/.bashrc`."
        yield Diagnosis.from_error(index["tool-not-found"], summary=summary, fix=fix)
    if cards > 1 and linux["iommu_translates"]:
        summary = f"The IOMMU translates the addresses of these {cards} GPUs, which can hang a job that uses several."
        yield Diagnosis.from_error(index["iommu-not-passthrough"], summary=summary)


def on_windows(windows: WindowsInstallation, sees_no_gpu: bool, index: Index) -> Iterator[Diagnosis]:
    """What may keep HIP from starting, most basic first. `sees_no_gpu` is said of a ROCm framework."""
    if missing := windows["missing_runtime"]:
        summary = f"Microsoft's Visual C++ runtime lacks {', '.join(missing)}, and ROCm's DLLs need it."
        yield Diagnosis.from_error(index["msvc-runtime-missing"], summary=summary)
    elif windows["hip_info_fails"] or sees_no_gpu:
        who = "The HIP SDK's `hipInfo`" if windows["hip_info_fails"] else "ROCm"
        version = f"version {windows['driver']}" if windows["driver"] else "of unknown version"
        summary = (
            f"{who} finds no GPU, though Windows has one. Its driver, {version}, is probably too old for this ROCm."
        )
        yield Diagnosis.from_error(index["driver-too-old"], summary=summary)
    if windows["sdk"] and not windows["sdk_has_tools"]:
        summary = "`HIP_PATH` names a folder that holds no HIP SDK."
        fix = "Unset it if you use AMD's wheels, which need no SDK. Otherwise install the SDK again."
        yield Diagnosis.from_error(index["hip-sdk-missing"], summary=summary, fix=fix)
