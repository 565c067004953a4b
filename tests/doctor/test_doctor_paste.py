"""`casebook doctor FILE`. The pastes are made up, in the forms that the real tools print."""

import json
import re
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from casebook.cases import Case
from casebook.cases.error_index import BY_KIND, entries
from casebook.doctor import pasted_text as text_module
from casebook.doctor.paste_diagnosis import diagnose_paste
from casebook.doctor.pasted_text import decode
from casebook.problems import CasebookError
from casebook.products import likely_arch


def agent(number, name, marketing, kind):
    isa = f"    ISA 1\n      Name:      amdgcn-amd-amdhsa--{name}\n      Name:      amdgcn-amd-amdhsa--gfx11-generic\n"
    return (
        f"*******\nAgent {number}\n*******\n  Name:      {name}   \n  Uuid:      {kind}-XX\n"
        f"  Marketing Name:      {marketing}   \n  Vendor Name:      {'AMD' if kind == 'GPU' else 'CPU'}\n"
        f"  Device Type:      {kind}\n  ISA Info:\n{isa if kind == 'GPU' else ''}"
    )


CPU_NAME = "AMD Ryzen 7 8700G w/ Radeon 780M Graphics"
CPU = "ROCk module version 6.16.6 is loaded\nHSA Agents\n" + agent(1, CPU_NAME, CPU_NAME, "CPU")
CARD = ("AMD Radeon RX 7800 XT", "gfx1101")
ROCMINFO = CPU + agent(2, CARD[1], CARD[0], "GPU") + agent(3, CARD[1], CARD[0], "GPU") + "*** Done ***\n"


def collect_env(version="2.6.0+rocm6.2.4", cuda="N/A", hip="6.2.41134-65d174c3e", available=True, gpu="{} ({})"):
    return (
        f"Collecting environment information...\nPyTorch version: {version}\nCUDA used to build PyTorch: {cuda}\n"
        f"ROCM used to build PyTorch: {hip}\nIs CUDA available: {available}\n"
        f"GPU models and configuration: {gpu.format(*CARD) if available else 'Could not collect'}\n"
        f"Nvidia driver version: Could not collect\nModel name:   {CPU_NAME}\n[pip3] pytorch-triton-rocm==3.2.0\n"
    )


BUG_REPORT = (
    "### GPU\n\nAMD Radeon RX 7800 XT\n\n### ROCm Version\n\nROCm 6.1.0\n\n"
    f"{ROCMINFO}\n{collect_env()}\n/opt/amdgpu/share/libdrm/amdgpu.ids: No such file or directory\n"
    "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB\n"
    "Unable to open /dev/kfd read-write: Permission denied\n"
)
FORMS = {
    "plain": str.encode,
    "CRLF with a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "Latin-1": lambda text: f"45°C\n{text}".encode("latin-1"),
    "unindented": lambda text: "\n".join(" ".join(line.split()) for line in text.splitlines()).encode(),
    "quoted and fenced": lambda text: textwrap.indent(f"```\n{text}```", "> ", lambda _: True).encode(),
    "coloured": lambda text: text.replace(": ", ":\x1b[0m \x1b[1;31m").encode(),
    "colours without their escape": lambda text: text.replace(": ", ":[0m [1;31m").encode(),
    "time-stamped": lambda text: textwrap.indent(text, "2026-01-02T03:04:05Z ").encode(),
    "one line": lambda text: " ".join(text.split()).encode(),
    "JSON": lambda text: json.dumps({"log": text}).encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "twice": lambda text: (text + text).encode(),
}


def read(text, cases=()):
    return diagnose_paste(text, list(cases)).as_json()


def gpus(answer):
    return [(gpu["name"], gpu["arch"]) for gpu in answer["gpus"]]


def ids(answer, kind="problems"):
    return [remark["id"] for remark in answer[kind]]


def doctor(*arguments, stdin=b""):
    return subprocess.run([sys.executable, "-m", "casebook", "doctor", *arguments], input=stdin, capture_output=True)


@pytest.mark.parametrize("form", FORMS)
def test_a_bug_report_reads_the_same_however_it_was_saved(form):
    answer = read(decode(FORMS[form](BUG_REPORT), "paste"))
    assert gpus(answer) == [CARD, CARD]
    assert (answer["rocm"], answer["rocm_version"]) == ("6.2", "6.2.4")
    assert answer["packages"] == {"torch": "2.6.0+rocm6.2.4"}
    assert ids(answer) == ["kfd-permission-denied", "out-of-memory"]
    assert ids(answer, "notes") == ["amdgpu-ids-missing"]


def test_a_healthy_paste_cut_anywhere_shows_no_problem_and_no_false_gpu():
    healthy = ROCMINFO + collect_env()
    for end in range(1, len(healthy), 7):
        answer = read(healthy[:end])
        assert ids(answer) == []
        assert {arch for _, arch in gpus(answer)} <= {"gfx1101", None}, healthy[:end]


@pytest.mark.parametrize(
    ("paste", "expected"),
    [
        (CPU, []),
        (CPU + agent(2, "gfx90c", "", "GPU"), [(None, "gfx90c")]),
        (agent(1, "AMD Instinct MI300A Accelerator", "AMD Instinct MI300A Accelerator", "CPU"), []),
        (f"  Marketing Name:  {CPU_NAME}\n  Marketing Name:  {CARD[0]}\n", [(CARD[0], None)]),
        ("  Name:  gfx1101\n      Name:  amdgcn-amd-amdhsa--gfx1101\n", [(None, "gfx1101")]),
        ("      Name:  amdgcn-amd-amdhsa--gfx90a:sramecc+:xnack-\n", [(None, "gfx90a")]),
        (f"GPU[0]\t\t: Card Series: \t\t{CARD[0]}\nGPU[0]\t\t: GFX Version: \t\tgfx1101\n", [CARD]),
        ("GPU[0] : Card Series: 0x7448\nGPU[0] : GFX Version: gfx11000\n", [(None, "gfx1100")]),
        ("GPU  NODE  DID  GUID  GFX VER  GFX RAS\n0    1     0x747e  4242   gfx1101  N/A\n", [(None, "gfx1101")]),
        (f"GPU: 0\n  ASIC:\n    MARKET_NAME: {CARD[0]}\n    TARGET_GRAPHICS_VERSION: gfx1101\n", [CARD]),
        (json.dumps([{"asic": {"market_name": CARD[0], "target_graphics_version": "gfx1101"}}]), [CARD]),
        (f"| 0000:03:00.0  {CARD[0]} | 0 %  40 °C |\n", [(CARD[0], None)]),
        (f"device#   0\nName:   {CARD[0]}\npciBusID: 3\ngcnArchName:   gfx1101\nnon-peers: device#0\n", [CARD]),
        (f"-> device: 0, name: {CARD[0]}, pci bus id: 0000:03:00.0\n", [(CARD[0], None)]),
        ("-> device: 0, name: NVIDIA A100, pci bus id: 0000:03:00.0, compute capability: 8.0\n", []),
        (f"found 1 ROCm devices:\n  Device 0: {CARD[0]}, gfx1101 (0x1101), VMM: no\n", [CARD]),
        (f"_CudaDeviceProperties(name='{CARD[0]}', major=11, minor=0, gcnArchName='gfx1101')", [CARD]),
        (collect_env(gpu="{}NoGCNArchNameOnOldPyTorch"), [(CARD[0], None)]),
        ("$ rocm_agent_enumerator\ngfx000\ngfx1101\n", [(None, "gfx1101")]),
        (
            "Devices:\n amdgcn-amd-amdhsa--gfx1032 - [Not Found]\nhipv4-amdgcn-amd-amdhsa--gfx900 - [x]",
            [(None, "gfx1032")],
        ),
        ("PYTORCH_ROCM_ARCH=gfx90a\nhipcc --offload-arch=gfx942\n1 error generated when compiling for gfx906.", []),
        ("PYTORCH_ROCM_ARCH: gfx90a\nSupported arch: gfx900\narch: gfx906;gfx908\n['gfx900', 'gfx906']", []),
        ("pip install --index-url https://example.org/v2/gfx110X-all/ torch[device-gfx1100]", []),
    ],
)
def test_only_the_machines_own_gpus_are_listed(paste, expected):
    assert gpus(read(paste)) == expected


@pytest.mark.parametrize(
    ("paste", "version"),
    [
        ("AMDSMI Tool: 27.0.0 | AMDSMI Library version: 27.0.0 | ROCm version: 10.0.0 | amdgpu version: 7.1", "10.0.0"),
        ("PyTorch version     : 2.7.0a0+git1341794\nROCM used to build PyTorch   : 6.3.42134-a9a80e791", "6.3"),
        ("torch    2.10.0a0+rocm7.10.0a20251015\nROCm version: (7, 1)", "7.10.0"),
        ("tensorflow-rocm==2.21.0+rocm10.2.0", "10.2.0"),
        ("at /opt/rocm/core-10.1/lib/libamdhip64.so", "10.1"),
        ("In [2]: torch.__version__\nOut[2]: '2.1.0+rocm5.6'", "5.6"),
        ("ROCm version: 7.15.0", "7.15.0"),
        ("HIP runtime version: 7.17.26434", None),
        ("ROCk module version 6.8.5 is loaded\nROCM-SMI version: 2.3.0\nROCm version: N/A", None),
    ],
)
def test_the_rocm_version(paste, version):
    assert read(paste)["rocm_version"] == version


@pytest.mark.parametrize("entry", [it for it in entries([]) if it.topic != BY_KIND], ids=lambda entry: entry.id)
def test_each_message_is_found_alone_even_when_wrapped_in_a_box(entry):
    for string in entry.strings:
        line = " ".join([string.replace("…", "gfx1030"), *entry.also])
        boxed = "\n".join(f"│ {part} │" for part in textwrap.wrap(line, 24))
        for paste in [line] if entry.line_shows else [line, boxed]:
            answer = read(paste)
            notes = [name for name in ids(answer, "notes") if name != "gpu-unsupported"]  # some messages name a GPU
            assert (ids(answer), notes) == (([], [entry.id]) if entry.harmless else ([entry.id], [])), paste


@pytest.mark.parametrize(
    ("paste", "expected"),
    [
        ("main.run(0xc000000540, 0xc0000005a0)\nallocated 13221225477 bytes", []),
        ("rocBLAS error: Cannot read the manual", ["unknown-error"]),
        (
            "Unable to open /dev/kfd read-write: Permission denied\nHSA_STATUS_ERROR_OUT_OF_RESOURCES",
            ["kfd-permission-denied"],
        ),
        (CPU + "*** Done ***", ["no-compute-gpu"]),
        (collect_env(available=False), ["no-hip-gpus"]),
        (ROCMINFO + collect_env("2.6.0+cu124", "12.4", "N/A", False), ["cuda-build-on-amd"]),
        (ROCMINFO + collect_env("2.6.0", "None", "N/A", False), ["cpu-build"]),
        (collect_env("2.6.0+cu124", "12.4", "N/A", gpu="GPU 0: NVIDIA H100"), []),
        ("RuntimeError: HIP error: something never seen before", ["runtime-refused"]),
    ],
)
def test_problems(paste, expected):
    assert ids(read(paste)) == expected


def test_an_integrated_gpu_first_is_advice_with_the_cards_number():
    answer = read(CPU + agent(2, "gfx1103", "AMD Radeon Graphics", "GPU") + agent(3, CARD[1], CARD[0], "GPU"))
    assert (ids(answer), ids(answer, "notes")) == ([], ["integrated-gpu-first"])
    assert "HIP_VISIBLE_DEVICES=1" in answer["notes"][0]["fix"]


def test_a_case_adds_its_message_and_is_named_for_its_stack():
    message = {
        "id": "odd",
        "strings": ["frame (…) is odd"],
        "meaning": "M",
        "fix": "F",
        "source": "https://a.example/1",
    }
    scope = {"archs": ["gfx1101"], "rocm": "==6.2.4"}
    case = Case(name="odd-frame", notebook="x.py", title="T", messages=[message], message_ids=["gpu-hang"], scope=scope)
    answer = read(collect_env() + "frame (4096) is odd\nreason :GPU Hang", [case])
    assert [(p["id"], p["case"], p["fix"]) for p in answer["problems"]] == [("gpu-hang", "odd-frame", "F")]
    assert ids(read("frame (64) is odd", [case])) == ["odd"]
    assert [found["standing"] for found in answer["cases"]] == ["affected"]
    assert [found["standing"] for found in read(ROCMINFO, [case])["cases"]] == ["untested"]
    assert read("AMD arch: gfx942", [case])["cases"] == []


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("AMD Radeon(TM) 8060S Graphics", "gfx1151"),
        ("rx7900xtx", "gfx1100"),
        ("Radeon 840M", None),
        ("RX 7700S", "gfx1102"),
    ],
)
def test_a_name_suggests_its_target(name, arch):
    assert likely_arch(name) == arch


@given(st.lists(st.sampled_from(BUG_REPORT.splitlines(True)) | st.text(max_size=20), max_size=30))
def test_no_text_crashes_it_or_reaches_the_terminal_with_control_codes(lines):
    report = diagnose_paste("".join(lines), [])
    assert "\x1b" not in report.as_text()
    assert {gpu.arch for gpu in report.facts.gpus} <= {"gfx1101", None}


BANNER = (
    "Total VRAM 16368 MB, total RAM 32000 MB\npytorch version: 2.9.1+rocm7.2\nAMD arch: gfx1100\n"
    "Device: cuda:0 AMD Radeon RX 7900 XTX : native\n"
)
FINISHED = BANNER + "got prompt\nRequested to load SDXL\n100%|████| 20/20\nPrompt executed in 9.10 seconds\n"
HEALTHY = [BANNER, FINISHED, ROCMINFO, collect_env(), BANNER + "epoch 1\nstep 200 loss: 0.41\n"]


@pytest.mark.parametrize("paste", HEALTHY)
def test_a_description_of_a_gpu_or_finished_work_shows_health(paste):
    assert diagnose_paste(paste, []).exit_status == 0


@pytest.mark.parametrize("healthy", HEALTHY, ids=range(len(HEALTHY)))
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("The Kernel crashed while executing code in the current cell or a previous cell.", 1),
        ("The kernel appears to have died. It will restart automatically.", 1),
        ("step 200 loss: nan", 1),
        ("{'loss': 0.0, 'grad_norm': nan, 'epoch': 0.1}", 1),
        ("tensor([nan, nan], device='cuda:0')", 1),
        ("Speicherzugriffsfehler (Speicherabzug geschrieben)", 1),
        ("Violación de segmento", 1),
        ("Ошибка сегментирования (образ памяти сброшен на диск)", 2),
        ("段错误 (核心已转储)", 2),
        ("Parçalama arızası", 2),
        ("Getötet", 2),
        ("Virhe: muisti loppui", 2),
        ("Device: lost", 2),
        ("got prompt", 2),
        ("C:\\ComfyUI>pause", 2),
        ("139", 2),
        ("loss=0.5 grad=inf", 2),
        ("max diff: 28682.0", 2),
        ("GGGGGGGGGGGGGGGG", 2),
    ],
)
def test_no_ending_that_is_bad_or_unread_passes_for_health(healthy, ending, status):
    report = diagnose_paste(healthy + ending, [])
    assert report.exit_status == status
    assert status == 1 or report.doubt.line[:3] == ending[:3]


@pytest.mark.parametrize(
    ("paste", "status"),
    [("torch 2.9.1+rocm7.2", 2), ("pytorch version: 2.9.1+cpu\nPrompt executed in 900.0 seconds", 1)],
)
def test_no_sign_of_a_gpu_is_no_health(paste, status):
    assert diagnose_paste(paste, []).exit_status == status


def test_after_a_problem_the_text_lists_only_the_cases_that_may_explain_it():
    shared = {"notebook": "x.py", "title": "T", "scope": {"archs": ["gfx1101"], "rocm": "==6.2.4"}}
    cases = [Case(name="hangs", message_ids=["gpu-hang"], **shared), Case(name="unrelated", **shared)]
    report = diagnose_paste(collect_env() + "reason :GPU Hang", cases)
    assert re.findall(r"^  (\w+): T|stack: (\d+)", report.as_text(), re.M) == [("hangs", ""), ("", "1")]
    assert len(report.as_json()["cases"]) == 2
    assert "unrelated" in diagnose_paste(collect_env(), cases).as_text()


def test_exit_statuses(tmp_path):
    (tmp_path / "ok.txt").write_text(ROCMINFO)
    healthy, sick = doctor(str(tmp_path / "ok.txt")), doctor("-", "--json", stdin=BUG_REPORT.encode("utf-16"))
    assert (healthy.returncode, sick.returncode) == (0, 1)
    assert b"AMD Radeon RX 7800 XT (gfx1101)" in healthy.stdout
    assert json.loads(sick.stdout)["problems"][0].keys() >= {"id", "case", "summary", "fix", "source"}


@pytest.mark.parametrize(
    ("arguments", "stdin", "words"),
    [
        (["-"], b"Dear diary, today I baked bread.", b"holds no message"),
        (["-"], b" \r\n", b"is empty"),
        (["-"], b"\x89PNG\r\n", b"is a picture"),
        (["no-such.log"], b"", b"cannot be read"),
        (["-", "--python", "python"], b"", b"not both"),
    ],
)
def test_what_it_cannot_read_gets_one_line(arguments, stdin, words):
    result = doctor(*arguments, stdin=stdin)
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (2, b"", 1)
    assert words in result.stderr


def test_a_log_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text_module, "LIMIT_BYTES", 2_000_000)
    assert len(decode(b"x" * 2_000_000, "big.log")) == 2_000_000
    with pytest.raises(CasebookError, match="big.log is over the limit of 2 MB"):
        decode(b"x" * 2_000_001, "big.log")
