"""Starts an emulated stack: this Python, on a glibc that suits AMD's libraries, with the bridge beneath its torch."""

import hashlib
import importlib.util
import os
import platform
import shlex
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from casebook.emulator import toolchain
from casebook.emulator.builds import RELEASES, RocmBuild, find_build
from casebook.emulator.cards import CARDS, Card, find_card
from casebook.emulator.debian import Part, emulator_cache
from casebook.problems import CasebookError

_STILL_WORKS = "Runs on a CPU or a GPU, doctor, targets and the book all work without it."
_PLAIN_PYTHON = "CASEBOOK_PLAIN_PYTHON"


def python_command(target: str, rocm: str | None) -> str:
    """A command that starts the stack, as `--python` takes one. Raises CasebookError where there can be none."""
    card, build = _choose(target, rocm)
    if not importlib.util.find_spec("torch"):
        raise CasebookError("The emulator needs torch in the book's own Python. Any build will do: pip install torch")
    return shlex.join([sys.executable, "-m", "casebook.emulator", card.target, build.choice])


def with_target(command: str, target: str) -> str | None:
    """A command of `python_command`'s with another card. None for any other command, or a build without that card."""
    words = shlex.split(command) if " -m casebook.emulator " in command else []
    if len(words) != 5 or target not in RELEASES.get(words[4], CARDS):
        return None
    return python_command(target, words[4])


def prepare(target: str, rocm: str | None, libraries: Iterable[str]) -> None:
    """Fetch what these libraries need and compile the emulator, wherever the cache lacks it or has it damaged."""
    from casebook.emulator.program import instruction_library
    from casebook.emulator.stand_in import build_stand_in

    card, build = _choose(target, rocm)
    parts = [toolchain.glibc(), toolchain.compiler(), *build.parts_for("hip", *libraries)]
    if missing := {part: packages for part in parts if (packages := part.missing())}:
        from casebook.downloads import Unavailable

        size = sum(package.size for packages in missing.values() for package in packages)
        print(f"The emulator needs {size / 1e6:,.0f} MB of Debian's packages, once.", file=sys.stderr, flush=True)
        try:
            with ThreadPoolExecutor(2) as pool:  # one part unpacks while the next arrives
                list(pool.map(Part.unpack, missing))
        except Unavailable as error:
            raise CasebookError(f"The emulator cannot start. {error} {_STILL_WORKS}") from None
    with _writing_the_cache(), ThreadPoolExecutor() as pool:
        for job in (pool.submit(instruction_library, card.lanes), pool.submit(build_stand_in, build)):
            job.result()


def emulated_python(target: str, rocm: str | None) -> Path:
    """A script that takes Python's arguments. It is the stack's `sys.executable`, so its children are emulated too."""
    from casebook.emulator.stand_in import stand_in_folder

    prepare(target, rocm, ())
    card, build = _choose(target, rocm)
    python = os.environ.get(_PLAIN_PYTHON, sys.executable)
    name = hashlib.sha256(f"{python} {card.target} {stand_in_folder(build)} {__file__}".encode()).hexdigest()[:12]
    script = emulator_cache() / "pythons" / name
    settings = {
        "CASEBOOK_EMULATE": f"{card.target} {build.choice}",
        "CASEBOOK_EMULATED_PYTHON": str(script),
        _PLAIN_PYTHON: python,
    }
    lines = ["#!/bin/sh", *(f"export {variable}={shlex.quote(value)}" for variable, value in settings.items())]
    lines.append(
        f'export PYTHONPATH={shlex.quote(str(Path(__file__).with_name("startup")))}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    )
    lines.append(f'exec {shlex.join([*toolchain.loader(stand_in_folder(build), *build.folders), python])} "$@"\n')
    with _writing_the_cache():
        script.parent.mkdir(exist_ok=True)
        draft = script.with_suffix(f".{os.getpid()}")
        draft.write_text("\n".join(lines))
        draft.chmod(0o755)
        return draft.replace(script)


@contextmanager
def _writing_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CasebookError(
            f"The emulator cannot write to {emulator_cache()}: {error.strerror} "
            f"(CASEBOOK_CACHE chooses the cache folder). {_STILL_WORKS}"
        ) from None
    except toolchain.CompileError as error:
        from casebook.emulator.integrity import damage

        raise CasebookError(f"The emulator cannot be compiled: {damage() or error}. {_STILL_WORKS}") from None


def _choose(target: str, rocm: str | None) -> tuple[Card, RocmBuild]:
    card = find_card(target)
    build = find_build(rocm, card)
    if sys.platform != "linux" or platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc":
        raise CasebookError(
            f"The emulator runs Debian's builds of ROCm, so it needs Linux with glibc on x86-64, and this is "
            f"{platform.system()} on {platform.machine()}. On Windows, WSL will do. {_STILL_WORKS}"
        )
    for folder in (emulator_cache(), *build.folders):
        if {":", ";"} & set(str(folder)):  # they separate the folders of a library path, and cannot be quoted
            raise CasebookError(
                f"Libraries cannot be loaded from {folder}, since its path has a colon or a semicolon. "
                "CASEBOOK_CACHE chooses the cache folder, and --rocm the ROCm."
            )
    return card, build
