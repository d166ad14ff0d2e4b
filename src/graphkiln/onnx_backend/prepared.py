"""A model that is ready to run."""

from collections.abc import Callable, Mapping
from typing import Any

from onnx import ModelProto, TensorProto, numpy_helper
from onnx.backend.base import BackendRep, namedtupledict

from graphkiln.base.errors import InputError
from graphkiln.compiler.options import Options
from graphkiln.compiler.specialiser import Specialiser


class PreparedModel(BackendRep):
    """One compiled model serves every feed, unless the feed decides axes or a rank."""

    def __init__(self, model: ModelProto, options: Options) -> None:
        # Later versions must not see changes that the caller makes to their model.
        (copy := ModelProto()).CopyFrom(model)
        self._specialiser, fixed = Specialiser(copy, options), options.constants or ()
        inputs = {x.name: x for x in self._specialiser.interface.inputs if x.name not in fixed}
        self._names = [x.name for x in model.graph.input if x.name in inputs]
        self._required = [name for name in self._names if not inputs[name].has_default]
        self._outputs = [x.name for x in model.graph.output]
        self._named: Callable[..., tuple[Any, ...]] = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs are a dict by name, a list in the graph's order, or one array. Outputs index by number or name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(self._required) and len(given) != len(self._names):
                raise InputError(f"the model takes {len(self._required)} inputs, not {len(given)}")
            inputs = dict(zip(self._names if len(given) == len(self._names) else self._required, given))
        results = self._specialiser.run({name: _plain(name, x) for name, x in inputs.items()})
        return self._named(*(results[name] for name in self._outputs))


def _plain(name: str, x: Any) -> Any:
    if isinstance(x, list) and x and isinstance(x[0], TensorProto):
        return [_plain(name, each) for each in x]
    try:
        return numpy_helper.to_array(x) if isinstance(x, TensorProto) else x
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array: {error}") from None
