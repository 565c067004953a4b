"""The `casebook` command. Each module of `commands` parses arguments, calls one function and prints."""

from casebook.cli.application import app, main

__all__ = ["app", "main"]
