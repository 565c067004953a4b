"""Choosing a ROCm, and fetching Debian's packages: here tiny ones, from a server on the loopback interface."""

import hashlib
import io
import os
import platform
import subprocess
import tarfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from casebook import CasebookError, downloads
from casebook.downloads import Unavailable
from casebook.emulator import debian, launcher, toolchain
from casebook.emulator.builds import find_build
from casebook.emulator.cards import CARDS, find_card
from casebook.emulator.debian import Package, Part
from casebook.emulator.integrity import damage
from casebook.emulator.library_cache import LibraryCache


def deb(files):
    """A value that is text is a link's target."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:xz") as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(contents, str):
                member.type, member.linkname, contents = tarfile.SYMTYPE, contents, b""
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    members = {"debian-binary": b"2.0\n", "data.tar.xz": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:16}{0:<12}{0:<6}{0:<6}{644:<8}{len(body):<10}`\n".encode() + body for name, body in members.items()
    )


TINY = deb({"./usr/lib/a.so.1": b"code", "./usr/lib/a.so": "/usr/lib/a.so.1", "./usr/share/doc/a": b"notes"})
PACKAGE = Package("1", "main/a_1.deb", len(TINY), hashlib.sha256(TINY).hexdigest(), hashlib.sha1(TINY).hexdigest())
IN_POOL, IN_SNAPSHOT = "/pool/main/a_1.deb", f"/snapshot/{PACKAGE.sha1}/a_1.deb"


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if self.path not in server.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(TINY)))
            self.end_headers()
            return self.wfile.write(server.files[self.path])

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.asked = {}, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(debian, "POOL", f"http://127.0.0.1:{server.server_port}/pool/")
    monkeypatch.setattr(debian, "SNAPSHOT", f"http://127.0.0.1:{server.server_port}/snapshot/")
    monkeypatch.setattr(downloads, "_unreachable", set())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("CASEBOOK_CACHE", str(tmp_path / "cache"))
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def part(tmp_path):
    return Part("tiny", (PACKAGE,), tmp_path / "cache/emulator/root")


def test_the_pool_is_asked_first_and_only_once(server, part, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(downloads, "_SMALL", 0)  # a small download is not announced
    server.files = {IN_POOL: TINY, IN_SNAPSHOT: TINY}
    part.unpack()
    part.unpack()
    assert server.asked == [IN_POOL]
    assert "Downloading a_1.deb (0.0 MB)" in capsys.readouterr().err
    assert (part.root / "usr/lib/a.so").resolve() == part.root / "usr/lib/a.so.1"
    assert (part.root / "usr/lib/a.so").read_bytes() == b"code"
    assert not (part.root / "usr/share").exists()
    assert not list(tmp_path.rglob("*.deb"))


@pytest.mark.parametrize("pool", [{}, {IN_POOL: TINY[:100]}, {IN_POOL: TINY[::-1]}], ids=["gone", "cut", "damaged"])
def test_the_snapshot_archive_is_the_second_source(server, part, pool):
    server.files = pool | {IN_SNAPSHOT: TINY}
    part.unpack()
    assert server.asked == [IN_POOL, IN_SNAPSHOT]
    assert (part.root / "usr/lib/a.so.1").read_bytes() == b"code"


@pytest.mark.parametrize(
    ("body", "reason"),
    [(TINY[:-1], "broke off"), (TINY.replace(b"2.0", b"2.1"), "does not match its checksum")],
    ids=["cut", "damaged"],
)
def test_a_bad_download_is_never_unpacked(server, part, body, reason):
    server.files = {IN_POOL: body, IN_SNAPSHOT: body}
    with pytest.raises(Unavailable, match=reason):
        part.unpack()
    assert part.missing()
    assert not (part.root / "usr").exists()
    server.files = {IN_POOL: TINY}
    part.unpack()
    assert not part.missing()


def test_an_interrupted_unpacking_is_done_again(server, part, monkeypatch):
    server.files, extract = {IN_POOL: TINY}, debian._extract

    def interrupted(archive, root):
        extract(archive, root)
        (root / "usr/lib/a.so.1").write_bytes(b"co")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(debian, "_extract", interrupted)
        part.unpack()
    assert part.missing()
    part.unpack()
    assert (part.root / "usr/lib/a.so").read_bytes() == b"code"
    assert server.asked == [IN_POOL]


def alter_unseen(path):
    """With its size and its time kept."""
    status, contents = path.stat(), bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.unlink()
    path.write_bytes(contents)
    path.chmod(status.st_mode)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


HARMS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "rewritten": lambda path: path.write_bytes(path.read_bytes()[::-1]),
    "made a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["a.so.1", "a.so"])
def test_the_quick_check_mends_a_damaged_file(server, part, harm, name):
    server.files = {IN_POOL: TINY}
    part.unpack()
    HARMS[harm](part.root / "usr/lib" / name)
    assert part.missing()[PACKAGE].startswith("usr/lib/a.so")
    part.unpack()
    assert (part.root / "usr/lib/a.so").read_bytes() == b"code"
    assert (part.missing(), damage()) == ({}, "")


def test_damage_that_cannot_be_mended_is_named(server, part):
    server.files = {IN_POOL: TINY}
    part.unpack()
    server.files = {}
    (part.root / "usr/lib/a.so.1").unlink()
    with pytest.raises(Unavailable, match="usr/lib/a.so.1 is missing"):
        part.unpack()


def test_a_file_that_was_only_touched_is_sound_and_a_damaged_manifest_is_not(server, part):
    server.files = {IN_POOL: TINY}
    part.unpack()
    (part.root / "usr/lib/a.so.1").touch()
    assert not part.missing()
    alter_unseen(next(part.root.glob(".manifests/*")))
    assert part.missing()


def test_the_thorough_check_finds_the_rest_and_doubts_all_that_had_begun(server, part):
    server.files = {IN_POOL: TINY}
    part.unpack()
    (compiled := part.root.with_name("compiled-1")).mkdir()
    assert damage() == ""
    time.sleep(0.02)  # a file system's clock ticks slowly
    alter_unseen(part.root / "usr/lib/a.so.1")
    assert not part.missing()
    assert "usr/lib/a.so.1" in damage() and not compiled.exists()
    part.unpack()
    assert (part.root / "usr/lib/a.so").read_bytes() == b"code"
    assert "usr/lib/a.so.1" in damage()
    os.utime(part.root.with_name("last-damage"), (0, 0))  # as a later process sees it
    assert damage() == ""


@pytest.mark.parametrize("harm", [HARMS["emptied"], alter_unseen], ids=["emptied", "altered"])
def test_a_damaged_library_of_our_own_is_compiled_again(need_rocm, tmp_path, harm):
    need_rocm()
    sound = toolchain.shared_library(tmp_path / "seven.so", "int seven = 7;").read_bytes()
    harm(tmp_path / "seven.so")
    assert toolchain.shared_library(tmp_path / "seven.so", "int seven = 7;").read_bytes() == sound


@pytest.mark.parametrize("harm", [None, HARMS["emptied"], HARMS["cut short"], alter_unseen])
def test_miopen_gets_its_kernels_back_whole_or_not_at_all(tmp_path, monkeypatch, harm):
    monkeypatch.setenv("CASEBOOK_CACHE", str(tmp_path))
    first = LibraryCache("card")
    (folder := Path(first.variables["MIOPEN_CUSTOM_CACHE_DIR"])).mkdir(parents=True)
    (folder / "a.ukdb").write_bytes(b"kernel" * 100)
    first.save()
    if harm:
        harm(tmp_path / "emulator/miopen/card.zip")
    second = Path(LibraryCache("card").variables["MIOPEN_CUSTOM_CACHE_DIR"])
    assert second != folder
    assert [path.read_bytes() for path in second.glob("*")] == ([] if harm else [b"kernel" * 100])


def test_no_network_says_why_and_what_still_works(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(CasebookError, match="cannot be reached.*all work without it"):
        launcher.prepare("gfx1201", None, ["rocblas"])


def test_another_platform_says_why_and_what_still_works(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    with pytest.raises(CasebookError, match="x86-64.*aarch64.*all work without it"):
        launcher.python_command("gfx1201", None)


@pytest.mark.parametrize(
    ("target", "rocm", "message"),
    [
        ("gfx942", None, 'no target "gfx942". Choose from: gfx803, gfx906, gfx1100, gfx1151, gfx1200, gfx1201'),
        ("gfx1201", "9.9", 'no ROCm "9.9". Choose from: 7.2.4, 7.1.1, 5.5.1, or the folder'),
        ("gfx1201", "x" * 300, "Choose from: 7.2.4"),
        ("gfx1201", "~no-such-user/rocm", "Choose from: 7.2.4"),
        *((it, "5.5.1", f"no kernels for {it}. Choose from: 7.2.4, 7.1.1.") for it in ("gfx1151", "gfx1201")),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_we_do_not_have_is_refused_with_the_list(target, rocm, message):
    with pytest.raises(CasebookError, match=message):
        launcher.python_command(target, rocm)


def test_the_oldest_build_has_rocblas_for_gfx1100():
    build = find_build("5.5.1", find_card("GFX1100"))
    assert (build.origin, list(build.versions())) == ("Debian", ["rocBLAS", "rocSOLVER"])


@pytest.mark.parametrize(
    ("folder", "stating", "release"),
    [("lib", ".info/version", "7.0.2"), ("_rocm_sdk_core/lib", "rocm_sdk_core-7.9.0a1.dist-info/RECORD", "7.9.0a1")],
)
def test_a_path_takes_an_installed_rocm(tmp_path, folder, stating, release):
    for name in (f"{folder}/libamdhip64.so.7", f"{folder}/librocblas.so.5.1", stating):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("7.0.2-56\n")
    build = find_build(str(tmp_path), CARDS["gfx1201"])
    assert (build.origin, build.release, build.versions()) == ("installed", release, {"rocBLAS": "librocblas.so.5.1"})
    assert build.parts_for("rocblas") == []


@pytest.mark.parametrize("files", [[], ["libamdhip64.so"], ["librocblas.so"]])
def test_a_folder_with_no_rocm_is_refused(tmp_path, files):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(CasebookError, match="holds no ROCm"):
        find_build(str(tmp_path), CARDS["gfx1201"])


@pytest.mark.slow
def test_a_cache_path_may_have_a_space_and_other_awkward_letters(need_rocm, tmp_path, monkeypatch):
    need_rocm("miopen")
    (cache := tmp_path / "my cache é'\"$HOME (1)[2]*#%,=" / "emulator").mkdir(parents=True)
    for folder in debian.emulator_cache().glob("*-*"):
        if not folder.name.startswith("compiled-"):
            (cache / folder.name).symlink_to(folder)
    monkeypatch.setenv("CASEBOOK_CACHE", str(cache.parent))
    toolchain.compiled_folder.cache_clear()
    code = "import torch; x = torch.ones(1, 4, 8, 8).cuda(); print(torch.conv2d(x, x[..., :3, :3]).mean().item())"
    try:
        done = subprocess.run([launcher.emulated_python("gfx1201", None), "-c", code], capture_output=True, text=True)
    finally:
        toolchain.compiled_folder.cache_clear()
    assert done.stdout.split() == ["36.0"], done.stderr


@pytest.mark.parametrize(
    ("folder", "message"), [("a:b", "has a colon.*CASEBOOK_CACHE"), ("file/below", "Not a directory.*CASEBOOK_CACHE")]
)
def test_a_cache_that_cannot_be_used_gets_a_clear_error(server, tmp_path, monkeypatch, folder, message):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CASEBOOK_CACHE", str(tmp_path / folder))
    with pytest.raises(CasebookError, match=message):
        launcher.prepare("gfx1201", None, ())
    assert server.asked == []


def test_a_filled_cache_that_cannot_be_written_gets_a_clear_error(need_rocm, tmp_path, monkeypatch):
    need_rocm()
    (tmp_path / "emulator").mkdir()
    for folder in debian.emulator_cache().glob("*-*"):
        (tmp_path / "emulator" / folder.name).symlink_to(folder)
    (tmp_path / "emulator/pythons").touch()  # permissions would not stop root
    monkeypatch.setenv("CASEBOOK_CACHE", str(tmp_path))
    with pytest.raises(CasebookError, match="cannot write to.*CASEBOOK_CACHE"):
        launcher.emulated_python("gfx1201", None)
