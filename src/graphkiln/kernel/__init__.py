"""The kernel language: typed Python functions that build a small structured IR."""

from graphkiln.kernel.builder import Builder
from graphkiln.kernel.ir import ADDRESS, Function
from graphkiln.kernel.values import (
    Index,
    Operand,
    Pointer,
    Reg,
    Variable,
    ceil,
    copysign,
    floor,
    fma,
    maximum,
    minimum,
    rint,
    select,
    sqrt,
)

__all__ = [
    "ADDRESS",
    "Builder",
    "Function",
    "Index",
    "Operand",
    "Pointer",
    "Reg",
    "Variable",
    "ceil",
    "copysign",
    "floor",
    "fma",
    "maximum",
    "minimum",
    "rint",
    "select",
    "sqrt",
]
