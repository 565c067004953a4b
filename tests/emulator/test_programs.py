"""`casebook emulate`, on programs that know nothing of the book."""

import functools
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import msgpack
import pytest
import zstandard

from casebook.emulator import settings, toolchain
from casebook.emulator.builds import find_build
from casebook.emulator.cards import CARDS
from casebook.emulator.debian import LIBRARY_FOLDER

SOURCE = Path(__file__).with_name("kernels") / "program.hip"
CHECKS = re.findall(r"RUN\((\w+)\);", SOURCE.read_text())[:-3]
EMULATE = [sys.executable, "-m", "casebook", "emulate"]


@pytest.fixture(scope="module")
def emulate(need_rocm):
    def run(*command, target="gfx1100", rocm=None, **options):
        need_rocm(target=target)
        words = [*EMULATE, target, *["--rocm", rocm] * bool(rocm), "--", *map(str, command)]
        return subprocess.run(words, capture_output=True, text=True, timeout=600, **options)

    return run


def bundle(code, target):
    name = f"hipv4-amdgcn-amd-amdhsa--{target}".encode()
    head = b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<4Q", 1, 4096, len(code), len(name)) + name
    return head.ljust(4096, b"\0") + code


@pytest.fixture(scope="module")
def built(need_rocm, tmp_path_factory):
    """Builds kernels/program.hip against a real HIP runtime, as hipcc would."""
    folder, root = tmp_path_factory.mktemp("built"), toolchain.compiler().root
    common = ["-xhip", "-std=c++20", "-O1", "-w", "-nogpulib", "-fPIC", f"--hip-path={root}/usr", "-c", SOURCE]

    @functools.cache
    def device_code(target):
        linked, linker = folder / f"{target}.co", f"-B{settings.linker().parent}"
        toolchain.clang(
            *common, f"--offload-arch={target}", "--cuda-device-only", "--no-gpu-bundle-output", linker, "-o", linked
        )
        return linked.read_bytes()

    @functools.cache
    def build(target="gfx1100", rocm="7.2.4", image=None):
        need_rocm(target="gfx1100", rocm=rocm)
        place = tmp_path_factory.mktemp("program")
        (place / "image").write_bytes(image or bundle(device_code(target), target))
        embedding = ["-Xclang", "-fcuda-include-gpubinary", "-Xclang", place / "image"]
        toolchain.clang(*common, "--cuda-host-only", *embedding, "-o", place / "host.o")
        own, libc = root / LIBRARY_FOLDER, toolchain.glibc().root / LIBRARY_FOLDER
        libraries = [own / "libc_nonshared.a", libc / "libc.so.6", own / "libstdc++.so.6", own / "libgcc_s.so.1"]
        words = [own / "Scrt1.o", place / "host.o", find_build(rocm, CARDS["gfx1100"]).file("hip"), *libraries]
        linking = ["-pie", "--allow-shlib-undefined", "-dynamic-linker=/lib64/ld-linux-x86-64.so.2", "-o", "program"]
        subprocess.run([*toolchain.tool("lld"), "-flavor", "gnu", *words, *linking], cwd=place, check=True)
        return place / "program"

    build.device_code = device_code
    return build


def kernels_run(done):
    """The table that the command closes with."""
    rows = re.findall(r"^  (\S.*?)  +(\d+) kernels?, (\d+) launch", done.stderr, re.M)
    return {library: (int(kernels), int(launches)) for library, kernels, launches in rows}


@pytest.mark.parametrize("check", CHECKS)
def test_hips_calls_do_what_its_header_says(emulate, built, check):
    done = emulate(built(), check)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.parametrize(("rocm", "major"), [("7.2.4", 7), ("7.1.1", 6)])
def test_a_program_gets_the_hip_that_it_was_built_for(emulate, built, rocm, major):
    done = emulate(built(rocm=rocm), "launch", "captures", "last_error")
    assert (done.returncode, done.stdout) == (0, f"HIP {major}\n"), done.stderr


def test_another_hip_than_the_chosen_one_is_lacking(emulate, built):
    done = emulate(built(rocm="7.1.1"), "launch", rocm="7.2.4")
    assert done.returncode == 2 and "libamdhip64.so.6" in done.stderr and "--rocm 7.1.1" in done.stderr


def test_its_children_are_emulated_and_counted(emulate, built):
    done = emulate("sh", "-c", 'env "$0" launch && "$0" launch symbols', built())
    assert (done.returncode, kernels_run(done)) == (0, {"program": (2, 3)})


def test_a_program_that_runs_no_kernel_is_not_said_to_be_well(emulate):
    done = emulate("true")
    assert (done.returncode, kernels_run(done)) == (0, {}) and "No kernel ran" in done.stderr


@pytest.mark.parametrize(("check", "lack"), [("swallowed_call", "hipMallocArray"), ("swallowed_kernel", "printf")])
def test_what_the_emulator_lacked_gives_2_though_a_child_swallowed_it(emulate, built, check, lack):
    done = emulate("sh", "-c", f'"$0" {check}; echo $?', built())
    assert (done.returncode, done.stdout) == (2, "0\n")
    assert re.search(f"lacks .*{lack}", done.stderr) and "Memory access fault" not in done.stderr


def test_code_for_a_family_runs_and_code_for_another_card_fails_as_on_a_card(emulate, built):
    assert emulate(built("gfx11-generic"), "launch").returncode == 0
    done = emulate(built("gfx11-generic"), "launch", target="gfx1201")
    assert (done.returncode, kernels_run(done)) == (2, {}) and "lacks" not in done.stderr  # two checks failed
    assert "hipGetLastError" in done.stdout


@pytest.mark.parametrize("scheme", ["none", "zstd-per-kernel"])
def test_kernels_are_found_in_a_kpack_beside_the_program(emulate, built, tmp_path, scheme):
    reference = msgpack.packb({"kernel_name": "bin/program", "kpack_search_paths": ["../.kpack/a_@GFXARCH@.kpack"]})
    (program := tmp_path / "bin/program").parent.mkdir()
    program.write_bytes(built(image=reference).read_bytes().replace(b"FPIH\1\0\0\0", b"HIPK\1\0\0\0"))
    program.chmod(0o755)
    assert "hipGetLastError" in emulate(program, "launch").stdout, "without its archive it fails as on a card"

    codes = [b"another kernel", built.device_code("gfx1100")]
    table = {"compression_scheme": scheme, "gfx_arches": ["gfx1100"]}
    table["toc"] = {
        f"bin/program#{1 - ordinal}": {"gfx1100": {"type": "hsaco", "ordinal": ordinal, "original_size": len(code)}}
        for ordinal, code in enumerate(codes)
    }
    if scheme == "none":
        body = b"".join(codes)
        table["blobs"] = [{"offset": 64 + body.index(code), "size": len(code)} for code in codes]
    else:
        frames = map(zstandard.compress, codes)
        body = struct.pack("<I", 2) + b"".join(struct.pack("<I", len(frame)) + frame for frame in frames)
        table |= {"zstd_offset": 64, "zstd_size": len(body)}
    (tmp_path / ".kpack").mkdir()
    head = struct.pack("<4sIQ", b"KPAK", 1, 64 + len(body)).ljust(64, b"\0")
    (tmp_path / ".kpack/a_gfx1100.kpack").write_bytes(head + body + msgpack.packb(table))
    done = emulate(program, "launch", "symbols")
    assert (done.returncode, kernels_run(done)) == (0, {"program": (2, 2)}), done.stderr


def test_it_keeps_its_streams_its_files_its_environment_and_its_status(emulate, tmp_path):
    script = 'cat; echo "$LD_LIBRARY_PATH" "$1"; readlink /proc/$$/exe; cat <&3; echo said >&2; exit 37'
    (tmp_path / "third").write_text("third\n")
    wrapped = ["sh", "-c", '"$@" 3<third', "-", *EMULATE, "gfx1100", "--", "sh", "-c", script, "-", "--rocm"]
    emulate("true")
    environment = os.environ | {"LD_LIBRARY_PATH": "/nowhere"}
    done = subprocess.run(wrapped, input="typed\n", capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.stdout.splitlines() == ["typed", "/nowhere --rocm", str(Path(shutil.which("sh")).resolve()), "third"]
    assert (done.returncode, done.stderr.splitlines()[0]) == (37, "said")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_program_and_its_death_is_ours(emulate, number):
    code = f"import signal, sys; signal.signal({number:d}, lambda *_: sys.exit(9)); print(flush=True); signal.pause()"
    # A background job inherits an ignored SIGINT, which the program keeps too.
    dies = f"import signal; signal.signal({number:d}, signal.SIG_DFL); signal.raise_signal({number:d})"
    assert emulate(sys.executable, "-c", dies).returncode == -number
    with subprocess.Popen([*EMULATE, "gfx1100", "--", sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert process.wait(30) == 9


def test_the_program_does_not_outlive_a_kill(emulate):
    emulate("true")
    words = [*EMULATE, "gfx1100", "--", "sh", "-c", "echo; exec sleep 60"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.communicate(timeout=30) == (b"", b""), "the server has closed its stream too"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["gfx1100", "--", "no-such-program"], "cannot be started"),
        (["gfx1100"], "Missing"),
        (["gfx1", "true"], "gfx1100"),
    ],
)
def test_bad_input_gets_one_line(casebook, need_rocm, words, message):
    need_rocm(target="gfx1100")
    done = casebook("emulate", *words)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1) and message in done.stderr


LOADS = """
import ctypes, os, sys
library = ctypes.CDLL(sys.argv[1])
print(getattr(library, sys.argv[2])(*map(int, sys.argv[3:])))
print(*{line.split()[-1] for line in open("/proc/self/maps") if os.path.basename(sys.argv[1])[:10] in line})
"""


def test_a_library_that_it_brings_is_used(emulate, tmp_path):
    own = toolchain.shared_library(tmp_path / "librocblas.so.5", 'extern "C" int whose() { return 42; }')
    done = emulate("env", f"LD_LIBRARY_PATH={tmp_path}", sys.executable, "-c", LOADS, own.name, "whose")
    assert (done.returncode, done.stdout.split()) == (0, ["42", str(own)])


def test_a_runtime_that_it_brings_is_replaced_and_goes_on_record(emulate, tmp_path):
    (own := tmp_path / "_rocm_sdk_core/lib/libamdhip64.so.7").parent.mkdir(parents=True)
    (tmp_path / "rocm_sdk_core-7.9.0.dist-info").mkdir()
    emulate("true")
    shutil.copy(find_build(None, CARDS["gfx1100"]).file("hip"), own)
    code = LOADS + "import casebook_emulator as gpu; print(gpu.facts['rocm'], gpu.facts['origin'])"
    done = emulate(sys.executable, "-c", code, own, "hipSetDevice", 0)
    status, loaded, *facts = done.stdout.split()
    assert (status, facts) == ("0", ["7.9.0", "installed"]) and loaded != str(own)


def test_a_large_library_is_not_loaded_until_it_is_called(emulate, need_rocm):
    need_rocm("rocsolver")
    code = """
import ctypes
is_loaded = lambda: "librocsolver.so.0." in open("/proc/self/maps").read()
solver, text = ctypes.CDLL("librocsolver.so"), ctypes.create_string_buffer(80)
print(is_loaded(), solver.rocsolver_get_version_string(text, ctypes.c_size_t(80)), is_loaded(), text.value[:2])
"""
    assert emulate(sys.executable, "-c", code).stdout.split() == ["False", "0", "True", "b'3.'"]


@pytest.mark.parametrize(
    ("arguments", "lack"),
    [(["libmigraphx_c.so.3", "any"], "libmigraphx_c.so.3"), (["libhsa-runtime64.so.1", "hsa_init"], "hsa_init")],
)
def test_a_part_of_rocm_that_is_not_there_is_named(emulate, arguments, lack):
    done = emulate("sh", "-c", '"$@"; true', "-", sys.executable, "-c", LOADS, *arguments)
    assert done.returncode == 2 and f"lacks {lack}" in done.stderr and not done.stdout.startswith("0")


def test_a_supplied_library_knows_its_own_file_and_can_be_unloaded(emulate, need_rocm):
    """hipBLASLt finds the kernels of its other operators beside that file."""
    need_rocm("rocblas")
    code = """
import _ctypes, ctypes, os
for _ in range(70):
    library, about = ctypes.CDLL("libroctx64.so.4"), (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(library.roctxMarkA, about)
    print(os.path.realpath(about[0].decode()))
    _ctypes.dlclose(library._handle)
"""
    done = emulate(sys.executable, "-c", code)
    real = find_build(None, CARDS["gfx1100"]).folders[0] / "libroctx64.so.4"
    assert (done.returncode, set(done.stdout.splitlines())) == (0, {str(real.resolve())}), done.stderr


@pytest.mark.parametrize("brought", [False, True])
def test_rocms_monitor_finds_the_card_at_hips_address_and_lacks_its_readings(emulate, brought):
    """rocblas-bench and hipblaslt-bench abort unless the two addresses agree."""
    code = """
import ctypes, sys
monitor, hip = ctypes.CDLL(sys.argv[1]), ctypes.CDLL("libamdhip64.so.7")
count, place, address = ctypes.c_uint32(), ctypes.c_uint64(), ctypes.create_string_buffer(16)
statuses = [monitor.rsmi_init(0), monitor.rsmi_num_monitor_devices(ctypes.byref(count))]
statuses += [monitor.rsmi_dev_pci_id_get(device, ctypes.byref(place)) for device in (0, 1)]
hip.hipDeviceGetPCIBusId(address, 16, 0)
print(*statuses, count.value, f"{place.value >> 8:02x}" == address.value.decode().split(":")[1])
sys.argv[2:] and monitor.rsmi_dev_temp_metric_get(0, 0, 0, ctypes.byref(place))
"""
    name = "librocm_smi64.so.7"
    done = emulate(sys.executable, "-c", code, name)
    assert (done.returncode, done.stdout.split()) == (0, ["0", "0", "0", "1", "1", "True"]), done.stderr
    real = find_build(None, CARDS["gfx1100"]).folders[0] / name
    done = emulate(sys.executable, "-c", code, real if brought else name, "temperature")
    assert done.returncode == 2 and "lacks rsmi_dev_temp_metric_get" in done.stderr


def test_a_program_may_register_a_profiler_but_not_start_it(emulate, tmp_path):
    """XLA registers one as it starts, whether or not it will profile."""
    calls = "int rocprofiler_force_configure(void *tool){0} int rocprofiler_start_context(long context){0}"
    main = (
        "int main(int n, char **_) { return n > 1 ? !rocprofiler_start_context(0) : rocprofiler_force_configure(0); }"
    )
    library, program = tmp_path / "librocprofiler-sdk.so.1", tmp_path / "program"
    build = partial(subprocess.run, check=True, text=True)
    build(
        ["gcc", "-shared", f"-Wl,-soname,{library.name}", "-o", library, "-xc", "-"], input=calls.format("{return 9;}")
    )
    build(["gcc", "-o", program, "-xc", "-", "-xnone", library], input=calls.format(";") + main)
    library.unlink()
    assert emulate(program).returncode == 0
    done = emulate(program, "profile")
    assert done.returncode == 2 and "rocprofiler_start_context" in done.stderr


@pytest.mark.parametrize(("use", "status"), [("", 7), ("blas.rocblas_initialize()", 2)], ids=["unused", "used"])
def test_a_library_with_no_kernels_for_the_card_is_lacking_once_it_looks_for_them(
    emulate, need_rocm, tmp_path, use, status
):
    need_rocm("rocblas")
    (tmp_path / "lib/rocblas/library").mkdir(parents=True)
    for name in ("libamdhip64.so.7", "librocblas.so.5", "libroctx64.so.4"):
        (tmp_path / "lib" / name).symlink_to(find_build(None, CARDS["gfx1100"]).folders[0] / name)
    code = f"import ctypes; blas = ctypes.CDLL('librocblas.so.5'); blas.hipInit(0)\n{use}\nexit(7)"
    done = emulate(sys.executable, "-c", code, rocm=str(tmp_path))
    assert (done.returncode, "lacks kernels for gfx1100" in done.stderr) == (status, bool(use)), done.stderr


def test_another_missing_library_is_the_programs_own_affair(emulate):
    assert emulate(sys.executable, "-c", LOADS, "libcuda.so.77", "cuInit").returncode == 1


def test_a_python_keeps_its_own_path_and_sitecustomize_and_still_gets_the_bridge(emulate, need_rocm, tmp_path):
    need_rocm("rocblas")
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    code = "import torch; x = torch.ones(3, 3, device='cuda'); print((x @ x).relu().sum().item())"
    done = emulate("env", f"PYTHONPATH={tmp_path}", sys.executable, "-c", code)
    assert (done.returncode, done.stdout.split()) == (0, ["own", "27.0"])
    assert kernels_run(done) == {"rocBLAS 7.2.4 (Debian)": (1, 1)} and "not checked: relu, sum" in done.stderr


def test_what_runs_inside_the_programs_python_needs_nothing_but_its_standard_library(emulate):
    code = "import casebook_emulator as gpu; print(gpu.allocate(8) > 0, gpu.take_activity()['lacks'])"
    done = emulate(sys.executable, "-S", "-c", code)
    assert done.stdout == "True []\n", done.stderr


def test_a_rocm_build_of_torch_gets_no_bridge(emulate, tmp_path):
    (tmp_path / "torch.py").write_text("class version: hip = '7.2.0'")
    code = "import torch, casebook_emulator; print(casebook_emulator.has_bridge)"
    assert emulate(sys.executable, "-c", code, cwd=tmp_path).stdout == "False\n"


def test_a_stack_may_be_another_python_with_nothing_of_ours(casebook, need_rocm, tmp_path):
    need_rocm("rocblas", "hipblaslt", target="gfx1100")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    [packages], python = tmp_path.glob("other/lib/*/site-packages"), tmp_path / "other/bin/python"
    (tmp_path / "script.py").write_text("import torch\ntorch.ones(8, 4).cuda() @ torch.ones(4, 3).cuda()\n")
    hunt = ["hunt", "script.py", "--emulate", "gfx1100", "--python", python]
    done = casebook(*hunt, cwd=tmp_path)
    assert done.returncode == 2 and "cannot be emulated" in done.stderr
    import torch

    needed = ("torch", "functorch", "numpy", "typing_extensions", "sympy", "mpmath", "filelock", "networkx", "jinja2")
    for path in Path(torch.__file__).parents[1].iterdir():
        if path.name.startswith(needed):
            (packages / path.name).symlink_to(path)
    done = casebook(*hunt, cwd=tmp_path)
    assert done.returncode == 0 and "rocBLAS" in done.stdout, done.stderr
