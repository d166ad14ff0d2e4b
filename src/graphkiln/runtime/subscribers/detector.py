"""Finding where NaN or infinity first appears."""

from dataclasses import dataclass

import numpy as np

from graphkiln.base.calls import explain_calls
from graphkiln.base.dtypes import dtype_of
from graphkiln.base.errors import RunError
from graphkiln.runtime.subscribers.events import KernelEvent, ModelEvent, Subscriber, Tensors

_NAN, _INFINITY = "NaN", "infinity"


@dataclass(frozen=True)
class Finding:
    """`step` is None if the tensor is an input of the model."""

    message: str
    tensor: str
    step: int | None = None
    nodes: tuple[str, ...] = ()


@explain_calls
class NanDetector(Subscriber):
    """Sets `finding` afresh in each run, and unless `stop` is false raises it as a RunError.

    With `infinity` false it looks for NaN alone, as suits a model that masks with -inf.
    """

    def __init__(self, *, stop: bool = True, infinity: bool = True) -> None:
        self.finding: Finding | None = None
        self._stop, self._sought = stop, (_NAN, _INFINITY) if infinity else (_NAN,)
        # By stream, and noted at the start, since a kernel may write over its input.
        self._given: dict[int, dict[str, str]] = {}

    def on_model_start(self, event: ModelEvent) -> None:
        self.finding, given = None, _holders(event.inputs)
        if value := next((value for value in self._sought if value in given), None):
            self._report(Finding(f"the model's input {given[value]!r} already holds {value}", given[value]))

    def on_kernel_start(self, event: KernelEvent) -> None:
        if not self.finding:
            self._given[event.stream] = _holders(event.inputs)

    def on_kernel_end(self, event: KernelEvent) -> None:
        if self.finding:
            return
        given, made = self._given[event.stream], _holders(event.outputs)
        value = next((value for value in self._sought if value in made), None)
        # An infinity that is only passed on comes from a constant, such as a mask.
        if value is None or (value == _INFINITY and _INFINITY in given):
            return
        source = next((f"{x} in its input {given[x]!r}" for x in (_NAN, _INFINITY) if x in given), "finite inputs")
        message = f"{event} produced {value} in {made[value]!r} from {source}"
        self._report(Finding(message, made[value], event.step, event.nodes))

    def _report(self, finding: Finding) -> None:
        self.finding = self.finding or finding
        if self._stop:
            raise RunError(self.finding.message)


def _holders(tensors: Tensors) -> dict[str, str]:
    """The name of the first tensor that holds NaN, and of the first that holds infinity, if there are such."""
    found: dict[str, str] = {}
    for tensor in tensors:
        if dtype_of(tensor.dtype).is_float and not np.isfinite(tensor.array).all():
            for value, test in ((_NAN, np.isnan), (_INFINITY, np.isinf)):
                if test(tensor.array).any():
                    found.setdefault(value, tensor.name)
    return found
