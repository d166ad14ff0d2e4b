"""A model that is ready to run, and the variants of it that particular inputs call for."""

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.backend.base import BackendRep, namedtupledict

from graphkiln import compiler
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError, UnsupportedError, suggest
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.common.signature import Declared, Signature, bind_inputs
from graphkiln.frontends.onnx.importer import declare, import_outputs, open_model, optional_inputs
from graphkiln.frontends.onnx.names import initializers
from graphkiln.graph import Graph, Parameter, Value, label_new_nodes
from graphkiln.onnx_backend import flat
from graphkiln.ops.control.items import Item
from graphkiln.ops.control.region_values import Form, form_of
from graphkiln.runtime.core.model import Model

# The most variants kept. A feed whose deciding input never repeats must not fill the memory.
_VARIANT_LIMIT = 64


@dataclass(frozen=True)
class _Variant:
    model: Model
    forms: Mapping[str, Form]


class PreparedModel(BackendRep):
    """One compiled model serves every feed, unless the feed decides axes, a rank, or the length of a sequence."""

    def __init__(self, model: ModelProto, signature: Signature, options: Mapping[str, Any]) -> None:
        open_model(model, Storage(None))
        self._model, self._signature, self._options = model, signature, options
        stored, inputs = initializers(model.graph), model.graph.input
        optional = {x.name for x in optional_inputs(model)}
        self._types = {x.name: x.type for x in inputs if x.name not in stored or x.name in optional}
        self._required = [name for name in self._types if name not in stored and name not in signature.constants]
        self._outputs: Callable[..., tuple[Any, ...]] = namedtupledict("Outputs", [x.name for x in model.graph.output])
        self._variants: dict[Hashable, _Variant] = {}
        self._lock = threading.Lock()
        # What the compiler has asked for so far: the values of some arrays, and perhaps all shapes.
        self._deciding: set[str] = set()
        self._exact = False
        elements = [flat.element_of(name, self._types[name]) for name in self._required]
        if all(x.shape is not None and self._types[x.name].HasField("tensor_type") for x in elements):
            self._compile_ahead(elements)
        # Later variants must not see changes that the caller makes to their model.
        self._model = ModelProto()
        self._model.CopyFrom(model)
        self._types = {x.name: x.type for x in self._model.graph.input if x.name in self._types}

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Inputs are a dict by name, a list in the graph's order, or one array. Outputs index by number or name."""
        feed = {name: flat.read_argument(name, self._types[name], x) for name, x in self._by_name(inputs).items()}
        arrays = {part: x for name, argument in feed.items() for part, x in flat.arrays_of(name, argument).items()}
        with self._lock:
            variant = self._variant(feed, arrays)
            results = iter(variant.model.run({x.name: arrays[x.name] for x in variant.model.inputs}).values())
        outputs = {name: flat.result_of(form, results) for name, form in variant.forms.items()}
        return self._outputs(*(outputs[x.name] for x in self._model.graph.output))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        names = [name for name in self._types if name not in self._signature.constants]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) > len(self._required) and len(given) != len(names):
                raise InputError(f"the model takes {len(self._required)} inputs, not {len(given)}")
            inputs = dict(zip(names if len(given) == len(names) else self._required, given))
        for name in inputs:
            if name not in names:
                raise InputError(f"{name!r} is not an input. {suggest(name, names)}")
        for name in self._required:
            if name not in inputs and not self._types[name].HasField("optional_type"):
                raise InputError(f"input {name!r} is missing")
        return {name: inputs.get(name) for name in names if name in inputs or name in self._required}

    def _compile_ahead(self, declared: Sequence[Declared]) -> None:
        # Only the ranks of these are looked at.
        feed = {x.name: np.empty([0] * len(x.shape or ())) for x in declared}
        key = self._key(feed, feed)
        try:
            self._variants[key] = self._compile(feed, feed)
        except UnsupportedError as error:
            if not self._learn(error):
                raise

    def _variant(self, feed: Mapping[str, flat.Argument], arrays: Mapping[str, Array]) -> _Variant:
        while (key := self._key(feed, arrays)) not in self._variants:
            try:
                self._variants[key] = self._compile(feed, arrays)
            except UnsupportedError as error:
                if not self._learn(error):
                    raise
        self._variants[key] = variant = self._variants.pop(key)
        if len(self._variants) > _VARIANT_LIMIT:
            del self._variants[next(iter(self._variants))]
        return variant

    def _key(self, feed: Mapping[str, flat.Argument], arrays: Mapping[str, Array]) -> Hashable:
        def facts(name: str, x: Array) -> Hashable:
            return (x.dtype, x.shape, x.tobytes()) if name in self._deciding else x.shape if self._exact else x.ndim

        absent = tuple((name, x is None) for name, x in feed.items())
        return absent, tuple((name, facts(name, x)) for name, x in arrays.items())

    def _learn(self, error: UnsupportedError) -> bool:
        """Whether knowing more about the feed might get past an error."""
        if not self._deciding.issuperset(error.inputs):
            self._deciding.update(error.inputs)
            return True
        if self._exact or not error.needs_shapes:
            return False
        self._exact = True
        return True

    def _compile(self, feed: Mapping[str, flat.Argument], arrays: Mapping[str, Array]) -> _Variant:
        given = self._signature
        declared = [
            x for name, argument in feed.items() for x in flat.declare_arrays(name, self._types[name], argument)
        ]
        fixed = [name for name in given.constants if name in self._types]
        exact = {x.name: arrays[x.name] for x in declared if self._exact or x.name in self._deciding}
        for x in declared:
            _check_exact(x, exact.get(x.name))
        signature = replace(
            given,
            shapes={**given.shapes, **{name: x.shape for name, x in exact.items()}},
            constants={**given.constants, **{name: x for name, x in exact.items() if name in self._deciding}},
        )
        bound = bind_inputs([*declared, *(declare(name, self._types[name]) for name in fixed)], signature)
        inputs: dict[str, Item] = {name: flat.item_of(name, self._types[name], x, bound) for name, x in feed.items()}
        context = open_model(self._model, Storage(None))
        results = import_outputs(self._model, inputs | {name: bound[name] for name in fixed}, context)
        outputs: dict[str, Value] = {}
        for name, y in results.items():
            tensors = flat.tensors_of(y, context.scope)
            label_new_nodes([*tensors, *context.scope.measures], name)
            outputs |= {name if x is y else f"{name}[{number}]": x for number, x in enumerate(tensors)}
        parameters = tuple(x for x in bound.values() if isinstance(x.op, Parameter))
        graph = Graph(parameters, tuple(outputs.values()), tuple(outputs), measures=tuple(context.scope.measures))
        return _Variant(compiler.compile(graph, **self._options), {name: form_of(y) for name, y in results.items()})


def _check_exact(x: Declared, array: Array | None) -> None:
    """An array that is compiled in never meets the checks of a run."""
    if array is not None and x.shape is not None:
        if len(x.shape) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(x.shape, array.shape)):
            raise InputError(f"input {x.name!r} must have the shape {list(x.shape)}, not {list(array.shape)}")
