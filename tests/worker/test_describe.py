"""Which GPU a stack is given, and what is said of it."""

import pytest

from casebook.runs.records import StackFacts
from casebook.stack import inspect_stack
from casebook.worker.machine import driver_version, has_amd_gpu


@pytest.mark.parametrize(
    ("variables", "device", "chosen"),
    [
        ({"GPUS": "gfx1036 gfx1100 gfx1100"}, "auto", ("gfx1100", ["cuda:1", "cuda:2"])),
        ({"GPUS": "gfx1036 gfx1100"}, "cuda", ("gfx1100", ["cuda:1"])),
        ({"GPUS": "gfx1036 gfx1100"}, "cuda:0", ("gfx1036", ["cuda:0"])),
        ({"GPUS": "gfx1030 gfx1030", "APU": 0}, "auto", ("gfx1030", ["cuda:1"])),  # as under an override
        ({"GPUS": "gfx1151", "APU": 0}, "auto", ("gfx1151", ["cuda:0"])),
    ],
)
def test_a_card_is_preferred_to_an_integrated_gpu(quick_python, variables, device, chosen):
    found = inspect_stack(quick_python(**variables), device)
    assert (found.facts["arch"], found.devices) == chosen


@pytest.mark.parametrize(
    ("file", "is_amd"),
    [
        ("usr/lib/wsl/drivers/u0198633.inf_amd64_f6ca42135bb94c90/B025777/amdxc64.so", True),
        ("site/_rocm_sdk_core/__init__.py", True),
        ("opt/rocm/.info/version", True),
        ("usr/lib/wsl/drivers/nvlti.inf_amd64_70bff6400ff3c791/nvidia-smi", False),
    ],
)
def test_an_amd_gpu_under_wsl(tmp_path, monkeypatch, file, is_amd):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert not has_amd_gpu(tmp_path)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/dxg").touch()
    assert has_amd_gpu(tmp_path) == is_amd


@pytest.mark.parametrize("name", ["HSA_OVERRIDE_GFX_VERSION", "HSA_OVERRIDE_GFX_VERSION_1"])
def test_an_override_is_recorded_and_named_only_on_an_amd_gpu(quick_python, name):
    python = quick_python(GPUS="gfx1030", **{name: "10.3.0"})
    card, control = (StackFacts(**inspect_stack(python, device).facts) for device in ("auto", "cpu"))
    assert f"(gfx1030 under {name}=10.3.0)" in card.label
    assert not {"driver", "override"} & control.model_dump().keys()


def test_the_drivers_version(tmp_path):
    (tmp_path / "proc/sys/kernel").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/osrelease").write_text("6.8.0-alices-own\n")
    assert driver_version(tmp_path) is None
    (tmp_path / "sys/module/amdgpu").mkdir(parents=True)
    assert driver_version(tmp_path) == "from the kernel 6.8.0"
    (tmp_path / "sys/module/amdgpu/version").write_text("1.2.3\n")
    assert driver_version(tmp_path) == "1.2.3"
