"""Starts a stack, talks to it and describes it."""

from casebook.stack.messages import Status
from casebook.stack.stack import Evidence, Inspection, Outcome, Probe, Stack, inspect_stack

__all__ = ["Evidence", "Inspection", "Outcome", "Probe", "Stack", "Status", "inspect_stack"]
