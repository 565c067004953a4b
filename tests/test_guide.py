"""A newcomer types the Linux guide's commands, in order, into one shell.

The driver's commands and AMD's downloads are replaced. The stand-ins for AMD's wheels lead to this environment's
frameworks, so the machine looks like one whose GPU does not work yet.
"""

import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from casebook.cache import cache_folder
from casebook.current_release import ROCM
from casebook.project import ROOT
from casebook.runs.store import load_runs
from casebook.site.distribution import download_section, public_address, source_address, write_wheel
from casebook.site.outline import Outline

PAGES = ["index", "linux", "pytorch", "tensorflow"]
AMD_WHEELS = {"torch": f"0+rocm{ROCM}", "rocm": ROCM, "tensorflow_rocm": f"0+rocm{ROCM}"}
NEEDS_A_GPU = re.compile(r"casebook doctor|get_device_name")


def blocks_of(page, language="bash"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / f"book/guide/{page}.md").read_text(), re.M | re.S)


def write_amd_index(index):
    for name, version in AMD_WHEELS.items():
        (folder := index / name.replace("_", "-")).mkdir(parents=True)
        with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            info = f"{name}-{version}.dist-info"
            wheel.writestr(f"{name}.pth", sysconfig.get_path("purelib"))
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        (folder / "index.html").write_text(f'<!DOCTYPE html><a href="{path.name}">{path.name}</a>')


def write_system_commands(folder):
    folder.mkdir()
    python = f'exec "{Path(sys.executable).resolve()}" "$@"'
    for name, body in {"sudo": "", "wget": "", "gpg": "", "python3": python, "python3.12": python}.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)


def test_the_linux_guide_runs_in_one_shell(tmp_path):
    home = tmp_path / "home"
    write_wheel(home / "Downloads")
    write_amd_index(tmp_path / "amd")
    write_system_commands(tmp_path / "bin")
    blocks = [block for page in PAGES for block in blocks_of(page)]
    script = "set -e\n" + "".join(
        f'{{ {block}}} || echo "without a GPU: $?"\n' if NEEDS_A_GPU.search(block) else block for block in blocks
    )
    script = re.sub(r"(?<=index-url )https://\S+amd\.com\S+", (tmp_path / "amd").as_uri(), script)
    script = re.sub(r"==[\d.]+\+rocm", "==0+rocm", script)
    environment = {name: value for name, value in os.environ.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}
    environment |= {"HOME": str(home), "PATH": f"{tmp_path / 'bin'}:/usr/bin:/bin", "PIP_COMPILE": "0"}
    environment |= {"XDG_CONFIG_HOME": str(Path.home() / ".config"), "XDG_CACHE_HOME": str(Path.home() / ".cache")}
    environment |= {"CASEBOOK_CACHE": str(cache_folder())}

    done = subprocess.run(
        ["bash", "-xc", script], cwd=home, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr[-3000:]
    assert set(re.findall(r"without a GPU: (\d+)", done.stdout)) <= {"1"}
    tested = re.findall(r"Testing the activated environment, \S+/envs/(\w+)", done.stderr)
    assert tested == ["torch"] * 3 + ["tensorflow"] * 2
    findings = [found for run in load_runs([home / "runs"])[0] for found in run.findings if found.evidence == "device"]
    passed = {found.case for found in findings if found.verdict == "clean"}
    assert passed == {"hello-torch", "mlp-large-batch", "hello-tensorflow"}


def test_the_windows_steps_have_python_and_no_posix_path():
    commands = re.sub(r"https://\S+", "", "".join(blocks_of("windows", "bat")))
    assert not re.search(r"~|/|\bsource\b|python3", commands)
    steps = ["Python.Python", "pipx install", "activate", "torch[", "casebook doctor", "casebook run"]
    assert sorted(steps, key=commands.index) == steps


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@example.org:team/book.git\n", "https://example.org/team/book"),
        ("ssh://git@example.org:2222/team/book", "https://example.org/team/book"),
        ("https://ada:s3cret@example.org/team/book.git", "https://example.org/team/book"),
        ("http://example.org:3000/team/book/", "http://example.org:3000/team/book"),
        ("/home/ada/book", None),
        ("file:///home/ada/book", None),
        ("https://example.org/a>`<script>", None),
        ("", None),
    ],
)
def test_a_remote_becomes_an_address_with_no_secret(remote, address):
    assert public_address(remote) == address


def test_the_address_comes_from_the_settings_then_the_remote_and_is_never_made_up(tmp_path, monkeypatch):
    monkeypatch.setattr("casebook.site.distribution.ROOT", tmp_path)
    (wheel := tmp_path / "book.whl").touch()
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert source_address("") is None and "://" not in download_section(wheel, "", None)
    subprocess.run(["git", "-C", tmp_path, "remote", "add", "origin", "git@example.org:fork/book.git"], check=True)
    assert "`git clone https://example.org/fork/book`" in download_section(wheel, "", source_address(""))
    settings = {
        "repository": {"url": "https://example.org/team/book"},
        "html": {"baseurl": "https://example.org/book/"},
    }
    outline = Outline({}, settings, is_teams=False)
    assert source_address(outline.repository) == "https://example.org/team/book"
    offer = download_section(wheel, outline.address, None)
    assert "wget -P ~/Downloads https://example.org/book/downloads/book.whl" in offer
