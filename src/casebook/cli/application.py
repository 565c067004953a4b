"""Gathers the commands, and turns their errors into one line and exit status 2."""

import atexit
import gc
import importlib
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

import typer

from casebook.cli import commands
from casebook.problems import CasebookError
from casebook.terminal import plain

app = typer.Typer(
    help="Reproduce, find and explain ROCm machine-learning faults.\n\n"
    "Exit status: 0 nothing wrong was found, 1 something was found, 2 it could not tell, 130 interrupted.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _group() -> None:
    pass


for _module in pkgutil.iter_modules(commands.__path__):
    _code = importlib.import_module(f"{commands.__name__}.{_module.name}")
    app.command(_module.name.replace("_", "-"), context_settings=getattr(_code, "PARSING", None))(_code.command)


def main() -> None:
    # Start-up is most of a quick command's time, and the last collection of all that was imported is a tenth of it.
    atexit.register(gc.freeze)
    gc.set_threshold(50_000)  # the collections during those imports are another tenth
    # A polite kill cleans up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
    sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: list[str]) -> int:
    """Runs one command, and gives its exit status."""
    try:
        return int(app(arguments or ["--help"], prog_name="casebook", standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except (CasebookError, OSError) as error:
        message = str(error)
    except Exception as error:
        # typer carries its own copy of click, whose usage errors it does not export.
        if hasattr(error, "format_message"):
            message = f"{error.format_message().rstrip('.')}. See --help."
        else:  # Python's own status for this is 1, which would blame the stack
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}, line {place.lineno}"
            message = f"A failure of casebook itself, not of your stack: {type(error).__name__}: {error} ({where})."
    print("casebook:", plain(" ".join(message.splitlines())), file=sys.stderr)
    return 2
