"""Reads how a user starts their program: as a script or a module, alone or under torchrun."""

import re
from dataclasses import dataclass
from pathlib import Path

from casebook.problems import CasebookError

# torchrun's other options each take a value.
_TORCHRUN_SWITCHES = ("--standalone", "--virtual-local-rank", "--run-path")


@dataclass(frozen=True)
class Launch:
    module: str | None = None
    launcher: list[str] | None = None  # torchrun's own options, if it runs under that


@dataclass(frozen=True)
class Command:
    script: Path  # for a module, its file in the working folder, which need not exist
    arguments: list[str]
    launch: Launch

    @property
    def name(self) -> str:
        return self.launch.module or str(self.script)


def read_command(words: list[str], after_dashes: int = 0, ranks: str | None = None) -> Command:
    """Parse what follows `python`, or a whole command that begins with `python` or `torchrun`.

    The last `after_dashes` of them came after `--`. `ranks` is torchrun's --nproc-per-node.
    """
    before_dashes, launcher = words[: len(words) - after_dashes], None
    is_whole = len(words) > 1 and re.fullmatch(r"python[\d.]*", words[0]) and not Path(words[0]).is_file()
    words = words[1:] if is_whole else words
    if words[:2] == ["-m", "torch.distributed.launch"]:
        raise CasebookError("torch.distributed.launch cannot be followed. Name torchrun, which has taken its place.")
    if words and Path(words[0]).name == "torchrun":
        launcher, words = _split_torchrun(words[1:])
    elif words[:2] == ["-m", "torch.distributed.run"]:
        launcher, words = _split_torchrun(words[2:])
    elif not is_whole and words[:1] != ["-m"] and (flags := [word for word in before_dashes if word.startswith("-")]):
        # A slip in one of the hunt's own options must not pass for one of the script's.
        raise CasebookError(f"No such option: {flags[0]}. The script's own flags follow --. See --help.")
    if ranks is not None:
        if not re.fullmatch(r"[1-9]\d*|auto|[a-z]pu", ranks):
            raise CasebookError(f"--nproc-per-node must be a number above 0, auto, cpu or gpu, not {ranks!r}.")
        launcher = [*(launcher or []), f"--nproc_per_node={ranks}"]
    if not words or words == ["-m"]:
        raise CasebookError("Name a script, or a module after -m. See --help.")
    if words[0] != "-m":
        return Command(Path(words[0]), words[1:], Launch(None, launcher))
    module = words[1]
    if not all(re.fullmatch(r"[\w-]+", part) for part in module.split(".")) or module.endswith(".py"):
        raise CasebookError(f"{module} is no module's name. Write it as in `python -m package.train`, or leave out -m.")
    return Command(_file_of(module), words[2:], Launch(module, launcher))


def _split_torchrun(words: list[str]) -> tuple[list[str], list[str]]:
    """Split torchrun's own options from the rest, which is as `python` would take it."""
    options: list[str] = []
    as_module: list[str] = []
    while words and words[0].startswith("-"):
        option, *words = words
        if option in ("-m", "--module"):
            as_module = ["-m"]
        elif option.replace("_", "-") == "--no-python":
            raise CasebookError("With --no-python, torchrun starts no script that can be watched. Name the script.")
        elif "=" in option or option.replace("_", "-") in _TORCHRUN_SWITCHES:
            options.append(option)
        else:
            options, words = [*options, option, *words[:1]], words[1:]
    # That one runs the script in a process that torchrun has started for itself.
    return [option for option in options if option.replace("_", "-") != "--run-path"], [*as_module, *words]


def _file_of(module: str) -> Path:
    path = Path(*module.split("."))
    return path / "__main__.py" if (path / "__main__.py").is_file() else path.with_name(f"{path.name}.py")
