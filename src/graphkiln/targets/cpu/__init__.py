"""The CPU back end: layouts, tiling, the tuned kernels, and the code that runs them on threads."""

from graphkiln.lowering.program import Lowered, lower
from graphkiln.lowering.weights import Weights
from graphkiln.targets.cpu.driver.main import build_entries, label_kernels
from graphkiln.targets.cpu.select import select_kernels
from graphkiln.targets.cpu.target import Target, find_target, find_targets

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
