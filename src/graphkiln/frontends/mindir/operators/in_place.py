"""Operators that overwrite their first input with the result of another operator."""

import inspect
from typing import Any

from graphkiln.frontends.mindir.registry import Ref, mindir_op
from graphkiln.graph import Value

_SAME_NAME = "AddExt SubExt SubScalar Mul Muls Div Divs DivMod DivMods ClampScalar ClampTensor MaskedFillScalar "
_SAME_NAME += "IndexAddExt ScatterValue ReLU SiLU Sigmoid Tanh Elu Hardtanh Exp Log Floor Sign"
_OTHER_NAME = {
    "AddsExt": "AddScalar",
    "FloorDivide": "FloorDiv",
    "FloorDivides": "FloorDiv",
    "MaskedFillTensor": "MaskedFill",
    "ScatterSrc": "Scatter",
    "ScatterAdd": "ScatterAddExt",
    "FillScalar": "FullLike",
    "FillTensor": "FullLike",
    "Zero": "ZerosLike",
}
_ADAPTERS = mindir_op.gather()


def _register(name: str, plain: str) -> None:
    function = _ADAPTERS[plain, None]

    @mindir_op(f"Inplace{name}")
    def adapter(x: Ref, *rest: Any) -> Value:
        return x.store(function(x.value, *rest))

    # The other inputs are converted and checked as for the plain operator.
    first, *others = inspect.signature(function).parameters.values()
    adapter.__signature__ = inspect.Signature([first.replace(annotation=Ref), *others])  # type: ignore[attr-defined]


for _name in [*_SAME_NAME.split(), *_OTHER_NAME]:
    _register(_name, _OTHER_NAME.get(_name, _name))


@mindir_op("InplaceCopy")
def copy(x: Ref, source: Value, *_: Any) -> Value:
    return x.store(source)
