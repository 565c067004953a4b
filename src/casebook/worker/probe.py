"""What a probe may call while it runs."""

from __future__ import annotations

from typing import Any, Callable

_listeners: list[Callable[[Any], None]] = []


def report(note: Any) -> None:
    """Send plain data to the caller's `on_report` while a probe runs. It arrives even if the probe then dies."""
    for listener in _listeners:
        listener(note)


def send_reports_to(listener: Callable[[Any], None]) -> None:
    _listeners[:] = [listener]
