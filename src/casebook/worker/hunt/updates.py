"""Notices an update in place that never happened.

An optimiser's step is often smaller than the bound on its weight, so a kernel that skips the step would pass. But
however a kernel rounds, it cannot leave most values exactly as they were when they should move by several last bits.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from casebook.worker.hunt.call import Call

_UPDATES = re.compile(r"(_foreach_)?(add|sub|mul|div|addcmul|addcdiv|lerp)|_fused_(adamw?|sgd|adagrad)")
_LAST_BITS = 2  # how far a value must be due to move
_LEAST_SKIPPED = 2
_LEAST_SHARE = 0.25  # of those that are due; in a few, the terms of an update may cancel


def value_before(copies: Call, key: str) -> Any:
    """What an output held before the call, or None if the call is no update of it."""
    written = copies.written if _UPDATES.fullmatch(copies.family) and "out" not in copies.arguments else []
    before = copies.outputs(None).get(written[0] if key == "result" else key) if written else None
    return before if before is not None and before.is_floating_point() else None


def skipped_updates(before: Any, got: Any, wanted: Any, eps: float, floor: float) -> tuple[Any, Any] | None:
    """A mask of the values that were left as they were, and how far each could have moved unseen."""
    before = before.reshape(got.shape).to(got.device)
    unchanged = got == before
    if int(unchanged.sum()) < _LEAST_SKIPPED:
        return None
    unseen = _LAST_BITS * eps * torch.maximum(before.abs(), wanted.abs()) + floor
    due = (wanted - before).abs() > unseen
    skipped = due & unchanged
    return (skipped, unseen) if int(skipped.sum()) >= max(_LEAST_SKIPPED, _LEAST_SHARE * int(due.sum())) else None
