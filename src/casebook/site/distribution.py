"""How a reader gets the book's command: a wheel to download, and the address of the source where it is known."""

import csv
import io
import re
import shlex
import shutil
import subprocess
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from casebook.project import ROOT

# https://token@host/team/book.git, ssh://git@host:22/team/book or git@host:team/book.git. A folder does not match.
_REMOTE = re.compile(r"(?:(https?)://(?:[^/]*@)?([\w.:-]+)/|(?:ssh://)?\w+@([\w.-]+)(?::\d+/|[:/]))([\w./~-]+)")
_INSTALLERS_OWN = ("INSTALLER", "REQUESTED", "direct_url.json")


def write_wheel(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if not (ROOT / "pyproject.toml").is_file():
        return _repack_installed(folder)
    from hatchling.builders.wheel import WheelBuilder

    return Path(next(WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])))


def _repack_installed(folder: Path) -> Path:
    """Make a wheel from the files that pip installed, where there is no project to build from."""
    installed = distribution("rocm-casebook")
    name = f"rocm_casebook-{installed.version}"
    files = [it for it in installed.files or [] if it.hash and ".." not in it.parts and it.name not in _INSTALLERS_OWN]
    rows = [(it.as_posix(), f"{it.hash.mode}={it.hash.value}", it.size) for it in files if it.hash]
    csv.writer(record := io.StringIO()).writerows([*rows, (f"{name}.dist-info/RECORD", "", "")])
    with zipfile.ZipFile(wheel := folder / f"{name}-py3-none-any.whl", "w", zipfile.ZIP_DEFLATED) as archive:
        for file in files:
            archive.writestr(file.as_posix(), file.read_binary())
        archive.writestr(f"{name}.dist-info/RECORD", record.getvalue())
    return wheel


def public_address(remote: str) -> str | None:
    """A git remote as a web address, without the user name or token that it may hold."""
    if not (parts := _REMOTE.fullmatch(remote.strip())):
        return None
    return f"{parts[1] or 'https'}://{parts[2] or parts[3]}/{parts[4].strip('/').removesuffix('.git')}"


def source_address(configured: str) -> str | None:
    """The source's address, from `repository.url` in _config.yml or else the checkout's remote."""
    if configured:
        return public_address(configured)
    if not ((ROOT / ".git").exists() and shutil.which("git")):
        return None
    asked = subprocess.run(["git", "-C", ROOT, "remote", "get-url", "origin"], capture_output=True, text=True)
    return public_address(asked.stdout)


def download_section(wheel: Path, site: str, source: str | None) -> str:
    """The Markdown that offers the wheel, for a page of the guide or the manual."""
    link = f'<a download href="../../downloads/{wheel.name}">{wheel.name}</a>'
    blocks = [f"Download {link} ({wheel.stat().st_size / 1e6:.1f} MB) into your `Downloads` folder."]
    if site:
        command = f"wget -P ~/Downloads {shlex.quote(f'{site}/downloads/{wheel.name}')}"
        blocks[0] += f" On a machine with no browser, run `{command}`."
    if source:
        blocks.append(f"The source is at <{source}>. To work on it, run `git clone {source}`.")
    return "\n\n".join(blocks)


def reply_section(address: str | None) -> str:
    """The Markdown that says where a result can be sent."""
    if not address:
        return (
            "**This copy of the book names no repository, so it has no address for results.** Give yours to "
            "whoever gave you the book, or post it in the upstream thread under the chapter's *Sources*. "
            "Whoever publishes the book can set `repository.url` in `_config.yml`."
        )
    form = f"{address}/issues" + "/new?template=card-result.yml" * address.startswith("https://github.com/")
    return f"Paste the block, or attach a zipped run, in [an issue]({form}). Or fork <{address}> for a pull request."
