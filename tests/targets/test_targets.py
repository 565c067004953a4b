import glob
import hashlib
import io
import json
import os
import random
import re
import shutil
import struct
import subprocess
import tarfile
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import msgpack
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from casebook.downloads import Unavailable, fetch
from casebook.problems import CasebookError
from casebook.targets import parse_gpu, runs_on, scan
from rocm_packages import PACKAGES, TENSORFLOW_ROCM

DEBIAN = ["gfx803", "gfx900:xnack-", "gfx906:xnack-", "gfx908:xnack-", "gfx90a:xnack+", "gfx90a:xnack-", "gfx1030"]


def bundle(*targets, code=b"code", prefix="hipv4-amdgcn-amd-amdhsa--"):
    names = [b"host-x86_64-unknown-linux--", *((prefix + target).encode() for target in targets)]
    start = 32 + sum(24 + len(name) for name in names)
    entries = b"".join(
        struct.pack("<QQQ", start, len(code) * (i > 0), len(name)) + name for i, name in enumerate(names)
    )
    return b"__CLANG_OFFLOAD_BUNDLE__" + struct.pack("<Q", len(names)) + entries + code


def compressed(plain, version=2, method=1):
    packed = zstandard.compress(plain) if method else zlib.compress(plain)
    sizes = {1: ("<I", len(plain)), 2: ("<II", 24 + len(packed), len(plain)), 3: ("<QQ", 32 + len(packed), len(plain))}
    head = b"CCOB" + struct.pack("<HH", version, method) + struct.pack(*sizes[version])
    return head + hashlib.md5(plain).digest()[:8] + packed


def elf(sections=None, machine=62, flags=0):
    names, body, table = b"\0", b"", bytes(64)
    for name, data in (sections or {}).items():
        table += struct.pack("<II16xQQ24x", len(names), 1, 64 + len(body), len(data))
        names, body = names + name.encode() + b"\0", body + data
    table += struct.pack("<II16xQQ24x", 0, 3, 64 + len(body), len(names))
    count, table_at = len(table) // 64, 64 + len(body) + len(names)
    header = struct.pack("<2xH20xQI6xHHH", machine, table_at, flags, 64, count, count - 1)
    return b"\x7fELF\x02\x01\x01\x40\x02".ljust(16, b"\0") + header + body + names + table


def library(*bundles):
    return elf({".hip_fatbin": b"".join(data + bytes(-len(data) % 4096) for data in bundles)})


def kpack(units):
    return (
        b"KPAK"
        + struct.pack("<IQ", 1, 16)
        + msgpack.packb({"toc": {u: dict.fromkeys(t, {}) for u, t in units.items()}})
    )


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def wheel(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def found(path):
    inventory = scan(path)
    assert inventory.unreadable == []
    return {Path(file.path).name: file.targets for file in inventory.files}


def missing(path, gpu):
    return [os.path.relpath(name, path) for name in scan(path).missing(gpu)]


def llvm_tools(name):
    tools = sorted(glob.glob(f"/usr/lib/llvm-*/bin/{name}"), key=lambda path: int(re.search(r"\d+", path)[0]))
    return tools or list(filter(None, [shutil.which(name)])) or pytest.skip(f"LLVM's {name} is not installed")


@pytest.mark.parametrize(
    ("code", "gpu", "loads"),
    [
        ("gfx1030", "gfx1030", True),
        ("gfx1030", "gfx1031", False),
        ("gfx90a", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack-", "gfx90a:sramecc+:xnack-", True),
        ("gfx90a:xnack+", "gfx90a:sramecc+:xnack-", False),
        ("gfx906:sramecc-:xnack-", "gfx906:sramecc+:xnack-", False),
        ("gfx90a:xnack-", "gfx90a", True),
        ("gfx11-generic", "gfx1151", True),
        ("gfx11-generic", "gfx1200", False),
        ("gfx9-generic", "gfx90a", False),
        ("gfx9-4-generic:xnack+", "gfx942:xnack-", False),
        ("amdgcnspirv", "gfx1201", True),
    ],
)
def test_hips_matching_rule(code, gpu, loads):
    assert runs_on(code, gpu) is loads


def test_a_gpu_as_people_write_it():
    assert parse_gpu(" amdgcn-amd-amdhsa--GFX90A:xnack-:sramecc+\r\n") == "gfx90a:sramecc+:xnack-"
    for text in ("", "1100", "gfx110", "RX 7900", "gfx90a:xnack", "gfx90a:xnack+:xnack-", "gfx1030gfx1100"):
        with pytest.raises(CasebookError, match="is not a GPU target"):
            parse_gpu(text)


@pytest.mark.parametrize("method", [0, 1])
@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("size", [10, 2_000_000])
def test_every_form_of_compressed_bundle(tmp_path, version, method, size):
    code = random.Random(0).randbytes(size)
    data = library(compressed(bundle("gfx1100", "gfx90a:xnack-", code=code), version, method), bundle("gfx803"))
    write(tmp_path, {"a.so": data, "b.whl": wheel({"b.so": data})})
    assert found(tmp_path) == dict.fromkeys(["a.so", "b.so"], ["gfx803", "gfx90a:xnack-", "gfx1100"])


@given(st.lists(st.integers(0, 50_000) | st.integers(8080, 8230), min_size=1, max_size=4))
def test_bundles_among_the_constants_are_found_wherever_they_lie(tmp_path_factory, gaps):
    data = elf({".rodata": b"".join(b"x" * gap + bundle("gfx900") for gap in gaps)})
    folder = write(tmp_path_factory.mktemp("gaps"), {"a.so": data, "b.whl": wheel({"b.so": data})})
    assert [file.bundles for file in scan(folder).files] == [len(gaps)] * 2


def test_names_end_where_the_header_says_and_mere_text_is_no_bundle(tmp_path):
    text = b"text: __CLANG_OFFLOAD_BUNDLE__\0hipv4-amdgcn-amd-amdhsa--gfx1100\0CCOB\0kpack_search_paths"
    old = bundle("gfx803", code=b"0:xnack+", prefix="hip-amdgcn-amd-amdhsa-")
    nvidia = bundle("sm_80", prefix="openmp-nvptx64-nvidia-cuda--")
    write(
        tmp_path, {"hip.so": elf({".rodata": text}), "old.so": library(old), "cuda.so": library(nvidia), "notes": text}
    )
    assert found(tmp_path) == {"old.so": ["gfx803"]}


def test_windows_libraries_static_libraries_and_tarballs(tmp_path):
    code = bundle("gfx1201")
    head = b"MZ".ljust(60, b"\0") + struct.pack("<I4s2xH12xH2x", 64, b"PE", 1, 0)
    dll = (head + struct.pack("<16xII16x", len(code), 512)).ljust(512, b"\0") + code
    folder = write(tmp_path / "files", {"a.dll": dll, "b.a": b"!<arch>\n" + library(code)})
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(folder, "files")
    assert found(folder) == found(tmp_path / "all.tar.gz") == dict.fromkeys(["a.dll", "b.a"], ["gfx1201"])
    assert "cut short" in scan(write(tmp_path, {"cut.dll": dll[:520]}) / "cut.dll").unreadable[0].reason


def test_tensile_files_are_judged_as_a_folder_and_need_their_index(tmp_path):
    files = {
        "TensileLibrary_lazy_gfx1030.dat": b"index",
        "TensileLibrary_Type_SS_Contraction_gfx1030.co": compressed(bundle("gfx1030")),
        "TensileLibrary_Type_SS_Contraction_fallback.dat": b"logic",
        "TensileLibrary_lazy_gfx90a.dat": b"index",
        "Kernels.so-000-gfx90a-xnack-.hsaco": elf(machine=224, flags=0x63F),
        "Kernels.so-000-gfx1010.hsaco": elf(machine=224, flags=0x33),
        "gfx942/TensileLibrary_lazy_gfx942.dat": b"index",
        "gfx942/Kernels.so-000-gfx942.hsaco": elf(machine=224, flags=0x54C),
    }
    write(tmp_path / "rocblas/library", files)
    assert found(tmp_path)["Kernels.so-000-gfx90a-xnack-.hsaco"] == ["gfx90a:xnack-"]
    for gpu in ("gfx1030", "gfx90a:xnack-", "gfx942"):
        assert missing(tmp_path, gpu) == []
    for gpu in ("gfx1100", "gfx90a:xnack+", "gfx1010"):
        assert missing(tmp_path, gpu) == ["rocblas/library"]


def test_a_split_library_has_the_targets_of_the_kpacks_beside_it(tmp_path):
    reference = {"kpack_search_paths": ["../.kpack/blas_@GFXARCH@.kpack"], "kernel_name": "lib/librocblas.so"}
    host = {"lib/librocblas.so": elf({".rocm_kpack_ref": msgpack.packb(reference)})}
    root = write(tmp_path / "sdk[1]", host)
    assert missing(root, "gfx1100") == ["lib/librocblas.so"]
    write(root, {".kpack/blas_gfx1100.kpack": kpack({"lib/librocblas.so#0": ["gfx1100"]})})
    write(root, {".kpack/blas_gfx942.kpack": kpack({"lib/another.so#0": ["gfx942"]})})
    assert missing(root, "gfx1100") == []
    assert missing(root, "gfx942") == ["lib/librocblas.so"]
    assert missing(root, "gfx1030") == [".kpack/blas_gfx*.kpack", "lib/librocblas.so"]
    packed = scan(write(tmp_path, {"host.whl": wheel(host)}) / "host.whl")
    assert packed.missing("gfx1100") == []
    assert packed.undecided("gfx1100") == [packed.files[0].path]


def test_bundles_behind_a_more_specific_kpack_are_named(casebook, tmp_path):
    reference = {"kpack_search_paths": ["torch_@GFXARCH@.kpack"], "kernel_name": "hip.so"}
    files = {
        "hip.so": elf({".rocm_kpack_ref": msgpack.packb(reference)}),
        "torch_gfx90a.kpack": kpack({"hip.so#0": ["gfx90a"], "hip.so#57": ["gfx90a"]}),
        "torch_gfx90a:xnack-.kpack": kpack({"hip.so#0": ["gfx90a:xnack-"]}),
    }
    inventory = scan(write(tmp_path, files))
    assert [len(inventory.partial(gpu)) for gpu in ("gfx90a:xnack-", "gfx90a", "gfx90a:xnack+")] == [1, 1, 0]
    done = casebook("targets", tmp_path, "--need", "gfx90a:sramecc+:xnack-")
    assert done.returncode == 2
    assert inventory.undecided("gfx90a:xnack-") == [str(tmp_path / "hip.so")]


def test_code_that_needs_xnack_serves_only_a_gpu_that_is_said_to_have_it(casebook, tmp_path):
    write(tmp_path, {"a.so": library(bundle("gfx90a:xnack+"))})
    needs = ["gfx90a:xnack+", "gfx90a:xnack-", "gfx90a"]
    assert [casebook("targets", tmp_path, "--need", gpu).returncode for gpu in needs] == [0, 1, 2]


@pytest.mark.parametrize(
    ("variable", "targets"), [("ROCM_KPACK_PATH", ["gfx942"]), ("ROCM_KPACK_PATH_PREFIX", ["gfx942", "gfx1100"])]
)
def test_the_loaders_variables_are_followed(tmp_path, monkeypatch, variable, targets):
    reference = {"kpack_search_paths": ["near.kpack"], "kernel_name": "a.so"}
    files = {"lib/a.so": elf({".rocm_kpack_ref": msgpack.packb(reference)})}
    write(tmp_path, files | {"lib/near.kpack": kpack({"a.so#0": ["gfx1100"]}), "far": kpack({"a.so#0": ["gfx942"]})})
    monkeypatch.setenv(variable, str(tmp_path / "far"))
    assert found(tmp_path / "lib/a.so") == {"a.so": targets}


def test_an_install_is_healthy_without_a_library_that_is_not_made_for_the_gpu(casebook, tmp_path):
    indexes = [("rocblas", "gfx1201"), ("rocblas", "gfx950"), ("hipsparselt", "gfx942")]
    root = write(tmp_path, {f"{name}/library/TensileLibrary_lazy_{gpu}.dat": b"x" for name, gpu in indexes})
    done = casebook("targets", root, "--need", "gfx1201")
    assert done.returncode == 0 and scan(root).not_offered("gfx1201") == [str(root / "hipsparselt/library")]
    assert missing(root, "gfx950") == ["hipsparselt/library"]
    assert scan(root / "hipsparselt").missing("gfx1201")


def test_links_pipes_and_loops(tmp_path):
    root = write(tmp_path / "env", {"lib/libz.so.1.0": library(bundle("gfx900"))})
    write(tmp_path, {"store/far.so": library(bundle("gfx906")), "beside.so": library(bundle("gfx908"))})
    for name, target in {"lib/a.so": "libz.so.1.0", "lib64": "lib", "up": "..", "me": "me", "far": "../store"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    assert found(root) == {"libz.so.1.0": ["gfx900"], "far.so": ["gfx906"]}
    with pytest.raises(CasebookError, match="neither a regular file"):
        scan(root / "pipe")


SOUND = library(bundle("gfx900", "gfx906"), compressed(bundle("gfx900")))
PACKED = compressed(bundle("gfx900", code=random.Random(0).randbytes(500)))
DAMAGED = {
    "cut.so": SOUND[:5000],
    "stub.so": SOUND[:20],
    "wiped.so": SOUND.replace(b"__CLANG", b"garbage"),
    "count.so": SOUND.replace(b"BUNDLE__\x03\0\0\0\0", b"BUNDLE__\xff\xff\xff\xff\xff", 1),
    "cut.co": bundle("gfx900")[:-1],
    "cut-packed.co": PACKED[:-9],
    "flipped.co": PACKED[:-50] + b"spoilt" + PACKED[-44:],
    "future.co": PACKED[:4] + b"\x09" + PACKED[5:],
    "empty.hsaco": b"",
    "cut.kpack": kpack({"a#0": ["gfx900"]})[:-3],
    "cut.whl": wheel({"a.so": SOUND})[:-30],
    "inner.whl": wheel({"cut.so": SOUND[:5000]}),
    "junk.deb": b"!<arch>\njunk",
}


def test_each_damaged_file_gets_one_line_and_the_scan_goes_on(casebook, tmp_path):
    ended = casebook("targets", write(tmp_path, {**DAMAGED, "sound.so": SOUND}), "--json")
    assert ended.returncode == 1
    assert [Path(file["path"]).name for file in json.loads(ended.stdout)["files"]] == ["sound.so"]
    named = [re.match(rf"casebook: {tmp_path}/([^/ ]+)\S* is ", line)[1] for line in ended.stderr.splitlines()]
    assert sorted(named) == sorted(DAMAGED)
    alone = casebook("targets", tmp_path / "cut.so")
    assert (alone.returncode, alone.stdout, alone.stderr.count("\n")) == (2, "", 1)


def test_no_corruption_raises(tmp_path):
    draw = random.Random(0)
    small = elf({".hip_fatbin": bundle("gfx900") + PACKED})
    samples = {"a.so": small, "a.co": PACKED, "a.kpack": kpack({"a#0": ["gfx900"]}), "a.whl": wheel({"a.so": small})}
    for number in range(1200):
        name, sound = draw.choice(list(samples.items()))
        data = bytearray(sound)
        for _ in range(draw.randint(1, 4)):
            data[draw.randrange(len(data))] = draw.choice([0, 255, draw.randrange(256)])
        (tmp_path / f"{number}{name}").write_bytes(data[: draw.choice([None, None, draw.randrange(len(data))])])
    inventory = scan(tmp_path)
    assert len(inventory.unreadable) > 500
    assert len(inventory.files) > 20


def test_a_large_library_in_a_wheel_is_never_held_in_memory(tmp_path):
    write(tmp_path, {"a.whl": wheel({"a.so": library(bundle("gfx900", code=bytes(60_000_000)), bundle("gfx906"))})})
    tracemalloc.start()
    targets = found(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert targets == {"a.so": ["gfx900", "gfx906"]}
    assert peak < 15_000_000


def test_the_command_names_the_library(casebook, tmp_path):
    both, old = bundle("gfx803", "gfx1100"), bundle("gfx803")
    write(tmp_path, {"all.so": library(both), "some.so": library(both, old), "[red]\x1b.so": library(old)})
    assert casebook("targets", tmp_path, "--need", "gfx803").returncode == 0
    text = casebook("targets", ".", "--need", "gfx1100", cwd=tmp_path)
    assert text.returncode == 1
    assert (
        "No code for gfx1100 in 1 of 3:\n    [red]\\x1b.so\nOnly 1 of 2 bundles have gfx1100 in some.so" in text.stdout
    )
    document = json.loads(casebook("targets", ".", "--need", "gfx803,gfx1100", "--json", cwd=tmp_path).stdout)
    assert (document["missing"], document["partial"]) == (["[red]\x1b.so"], ["some.so"])
    assert {file["path"]: file["targets"] for file in document["files"]}["all.so"] == ["gfx803", "gfx1100"]
    for arguments in ([tmp_path / "absent"], [tmp_path, "--need", "7900"]):
        refused = casebook("targets", *arguments)
        assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("version", [None, "2", "3"])
def test_it_agrees_with_llvms_bundler(tmp_path, version):
    bundler = llvm_tools("clang-offload-bundler")[-1]
    flag = "--compress" if version else "--input="
    if flag not in subprocess.run([bundler, "--help"], capture_output=True, text=True).stdout:
        pytest.skip(f"this clang-offload-bundler is too old for {flag}")
    targets = ["gfx90a:xnack+", "gfx90a:xnack-", "gfx906:sramecc+:xnack-", "gfx1100"]
    ids = ["host-x86_64-unknown-linux-gnu", *(f"hipv4-amdgcn-amd-amdhsa--{target}" for target in targets)]
    made, code = tmp_path / "made.co", write(tmp_path, {"code": b"code" * 1000}) / "code"
    command = [bundler, "-type=bc", f"-targets={','.join(ids)}", *[f"-input={code}"] * len(ids), f"-output={made}"]
    environment = os.environ | {"COMPRESSED_BUNDLE_FORMAT_VERSION": version or "2"}
    subprocess.run(command + ["-compress"] * bool(version), check=True, env=environment)
    listed = subprocess.check_output([bundler, "-type=bc", "-list", f"-input={made}"], text=True)
    assert made.read_bytes().startswith(b"CCOB") == bool(version)
    assert sorted(found(made)["made.co"]) == sorted(re.findall(r"amdhsa--(\S+)", listed)) == sorted(targets)
    for gpu in ("gfx906:sramecc+:xnack-", "gfx906:sramecc-:xnack-", "gfx90a:sramecc+:xnack+", "gfx1101"):
        take = [bundler, "-type=bc", "-unbundle", f"-targets=hipv4-amdgcn-amd-amdhsa--{gpu}", f"-input={made}"]
        refused = subprocess.run([*take, f"-output={tmp_path / 'out'}"], capture_output=True).returncode
        assert bool(scan(made).missing(gpu)) == bool(refused), gpu


def test_it_reads_the_target_of_each_code_object_that_clang_makes(tmp_path):
    clang = [llvm_tools("clang")[-1], "--target=amdgcn-amd-amdhsa", "-nogpulib"]
    listing = subprocess.run([*clang, "--print-supported-cpus"], capture_output=True, text=True)
    # A later clang may know GPUs that the table does not.
    targets = re.findall(r"gfx(?:[6-9]\w\w|1[01]\d\d|120\d)\b", listing.stdout + listing.stderr)
    targets += ["gfx90a:sramecc-:xnack+", "gfx906:xnack-"]
    for number, target in enumerate(targets):
        subprocess.run([*clang, f"-mcpu={target}", "-c", "-xc", os.devnull, "-o", tmp_path / f"{number}.o"], check=True)
    assert len(targets) > 30
    assert found(tmp_path) == {f"{number}.o": [target] for number, target in enumerate(targets)}


@pytest.mark.parametrize(
    ("download", "bundles", "check"),
    [
        (PACKAGES["librocrand1 5.3.3"], [1], lambda targets: targets == DEBIAN),
        (PACKAGES["librocsparse0 5.3.0"], [111], lambda targets: targets == DEBIAN),
        (PACKAGES["onnxruntime-rocm 1.22.2"], [95], lambda targets: "gfx1201" in targets and "gfx906" not in targets),
        (PACKAGES["jax-rocm7-plugin 0.10.2"], [1, 1, 2], lambda targets: len(targets) == 27 and "gfx1151" in targets),
        (TENSORFLOW_ROCM["2.14.0.600"]["library"], [1], lambda targets: targets[-2:] == ["gfx1030", "gfx1100"]),
    ],
    ids=["rocrand", "rocsparse", "onnxruntime", "jax", "tensorflow"],
)
def test_real_packages(download, bundles, check):
    try:
        inventory = scan(fetch(download))
    except Unavailable as reason:
        pytest.skip(str(reason))
    assert inventory.unreadable == []
    assert [file.bundles for file in inventory.files] == bundles
    assert all(check(file.targets) for file in inventory.files)


@pytest.mark.slow
def test_a_real_rocblas_with_its_tensile_folder():
    try:
        inventory = scan(fetch(PACKAGES["librocblas0 5.5.1"], large_downloads=True))
    except Unavailable as reason:
        pytest.skip(str(reason))
    targets = {Path(file.path).name: file.targets for file in inventory.files}
    assert (len(targets), inventory.unreadable) == (22, [])
    assert targets["Kernels.so-000-gfx90a-xnack+.hsaco"] == ["gfx90a:xnack+"]
    assert inventory.missing("gfx1100") == inventory.missing("gfx803") == []
    assert [Path(path).name for path in inventory.missing("gfx1151")] == ["librocblas.so.0.1", "library"]
