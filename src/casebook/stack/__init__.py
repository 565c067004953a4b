"""Starts a stack, talks to it and describes it."""

from casebook.stack.probing import Inspection, Outcome, Probe, Stack, Status, inspect_stack

__all__ = ["Inspection", "Outcome", "Probe", "Stack", "Status", "inspect_stack"]
