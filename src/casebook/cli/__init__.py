"""The `casebook` command. Each module of `commands` parses arguments, calls one function and prints."""

from casebook.cli.application import app, main, run_command

__all__ = ["app", "main", "run_command"]
