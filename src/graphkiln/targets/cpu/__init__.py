"""The CPU back end: layouts, tiling, the tuned kernels, and the code that runs them on threads."""

from graphkiln.targets.cpu.driver import build_entries, label_kernels
from graphkiln.targets.cpu.lower import Lowered, lower
from graphkiln.targets.cpu.select import select_kernels
from graphkiln.targets.cpu.target import Target, find_target, find_targets
from graphkiln.targets.cpu.weights import Weights

__all__ = [
    "Lowered",
    "Target",
    "Weights",
    "build_entries",
    "find_target",
    "find_targets",
    "label_kernels",
    "lower",
    "select_kernels",
]
