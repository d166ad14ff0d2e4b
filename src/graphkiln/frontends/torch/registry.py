"""The table of adapters for PyTorch's operators.

A key is an overload ("aten.add.Tensor"), or an operator with all its overloads ("aten.add"). The overload wins.

An adapter's parameters follow the ATen schema. It gets a `Value` for a tensor, a `Dim` for a SymInt, a `DType` for a
dtype, and a `Value` of rank 0 for a SymFloat or SymBool that is not known at compile time. Arguments that only say
where or how a tensor is stored are dropped. It gives a `Value`, a `Dim`, or a sequence in which unused results may be
None. These keyword-only parameters are filled in if it declares them:

- `scope`: the `ops.Scope` in which to measure sizes.
- `draw`: a function that gives a new key for random numbers.
- `result`: the `DType`, or tuple of them, that torch gives the node's result. It settles type promotion.
- `node`, `context`: the FX node and the interpreter's `Context`, for operators on numbers and on graphs.

A node is in the mode "training" if its `training` or `train` argument is true.
"""

from graphkiln.frontends.common.adapters import OVERRIDES, Adapter, Mode, Registry

_MODULES = tuple(f"graphkiln.frontends.torch.{name}" for name in ("operators", "scalars", "control"))

aten_op = Registry(_MODULES, OVERRIDES["torch"])
# For the nodes that take or give a complex tensor, which is a `Complex`. Their `result` is the type of its parts.
complex_op = Registry(_MODULES)


def find_adapter(name: str, mode: Mode = "inference") -> Adapter | None:
    names = name, name.rpartition(".")[0]
    found = (find(key, mode) for find in (aten_op.find_override, aten_op.find) for key in names)
    return next(filter(None, found), None)
