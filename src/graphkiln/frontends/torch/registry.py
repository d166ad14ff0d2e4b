"""The table of adapters for PyTorch's operators.

A key is an overload ("aten.add.Tensor"), or an operator with all its overloads ("aten.add"). The overload wins.

An adapter's parameters follow the ATen schema. It gets a `Value` for a tensor, a `Dim` for a SymInt, a `DType` for a
dtype, and a `Value` of rank 0 for a SymFloat or SymBool that is not known at compile time. Arguments that only say
where or how a tensor is stored are dropped. It gives a `Value`, a `Dim`, or a sequence in which unused results may be
None. These keyword-only parameters are filled in if it declares them:

- `scope`: the `ops.Scope` in which to measure sizes.
- `draw`: a function that gives a new key for random numbers.
- `seed`: the seed that goes with those keys.
- `result`: the `DType`, or tuple of them, that torch gives the node's result. It settles type promotion.

A node is in the mode "training" if its `training` or `train` argument is true.
"""

from graphkiln.frontends.adapters import Adapter, Mode, Registry

aten_op = Registry()


def find_adapter(name: str, mode: Mode = "inference") -> Adapter | None:
    return aten_op.find(name, mode) or aten_op.find(name.rpartition(".")[0], mode)
