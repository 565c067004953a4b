"""Which AMD GPUs a library, wheel or folder holds code for."""

from casebook.targets.inventory import GpuFile, Inventory, Unreadable
from casebook.targets.scanner import scan
from casebook.targets.target_ids import parse_gpu, runs_on, sorted_targets

__all__ = ["GpuFile", "Inventory", "Unreadable", "parse_gpu", "runs_on", "scan", "sorted_targets"]
