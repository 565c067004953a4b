"""Starts a stack, talks to it and describes it."""

from casebook.stack.stack import Evidence, Inspection, Outcome, Probe, Stack, inspect_stack
from casebook.worker.link.messages import Status

__all__ = ["Evidence", "Inspection", "Outcome", "Probe", "Stack", "Status", "inspect_stack"]
