"""The public builder."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkiln import graph as ir
from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base import limits
from graphkiln.base.calls import explain_calls
from graphkiln.base.errors import ModelError
from graphkiln.frontends.common.provenance import INPUT, Provenance
from graphkiln.frontends.common.signature import Declared, Signature, bind_inputs
from graphkiln.frontends.jit import layers
from graphkiln.frontends.jit.array import Traced, record
from graphkiln.frontends.jit.operands import Rule, element_type
from graphkiln.frontends.jit.shapes import as_array
from graphkiln.frontends.jit.tape import Recording, Slot, Tape
from graphkiln.ops.nn import activations
from graphkiln.symbolic import Dim

# One number for all spatial axes, or one for each. An entry of a padding may also be (before, after).
PerAxis = int | Sequence[Any]


@explain_calls
class Graph:
    """A model written in Python, for `compile`. Its values take NumPy's operators and functions.

    g = gk.Graph()
    x = g.input("x", "float32", ("batch", 8))
    g.output("y", g.softmax(np.tanh(x) * 2))
    """

    def __init__(self) -> None:
        self._tape = Tape()
        self._inputs: dict[Declared, Slot] = {}
        self._outputs: dict[str, Slot] = {}

    @explain_calls
    def input(self, name: str, dtype: Any, shape: Sequence[int | str]) -> Traced:
        """A string in place of a size names a symbol, whose value each run takes from its arrays."""
        return self._input(name, dtype, shape)

    @explain_calls
    def constant(self, array: Any, dtype: Any = None) -> Traced:
        """A copy of an array."""
        return self._apply("constant", as_array, array, dtype)

    @explain_calls
    def output(self, name: str, value: Any) -> None:
        self._check_name("output", name, list(self._outputs))
        self._outputs[name] = self._slot(value)

    def arange(self, size: Dim) -> Traced:
        """np.arange, for a size that may be symbolic."""
        return self._apply("arange", layers.arange, size)

    def erf(self, x: Traced) -> Traced:
        return self._apply("erf", layers.erf, x)

    def sigmoid(self, x: Traced) -> Traced:
        return self._apply("sigmoid", layers.sigmoid, x)

    def relu(self, x: Traced) -> Traced:
        return self._apply("relu", activations.relu, x)

    @explain_calls
    def gelu(self, x: Traced, *, approximate: bool = False) -> Traced:
        """With `approximate`, the form that uses tanh."""
        return self._apply("gelu", activations.gelu, x, approximate)

    @explain_calls
    def softmax(self, x: Traced, axis: int = -1) -> Traced:
        return self._apply("softmax", ops.softmax, x, axis)

    @explain_calls
    def log_softmax(self, x: Traced, axis: int = -1) -> Traced:
        return self._apply("log_softmax", ops.log_softmax, x, axis)

    @explain_calls
    def layer_norm(
        self, x: Traced, gain: Any = None, bias: Any = None, *, axis: int | Sequence[int] = -1, epsilon: float = 1e-5
    ) -> Traced:
        return self._apply("layer_norm", layers.layer_norm, x, gain, bias, axis, epsilon)

    @explain_calls
    def conv(
        self,
        x: Traced,
        weights: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Traced:
        """`x` is [batch, channels, *space], and the weights are [outputs, channels / groups, *window]."""
        return self._apply("conv", layers.conv, x, weights, bias, stride, padding, dilation, groups)

    @explain_calls
    def max_pool(
        self, x: Traced, size: PerAxis, *, stride: PerAxis | None = None, padding: PerAxis = 0, dilation: PerAxis = 1
    ) -> Traced:
        """`x` is [batch, channels, *space]. The stride is the window's size unless given."""
        return self._apply("max_pool", layers.max_pool, x, size, stride, padding, dilation)

    def cond(self, predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
        """Run one of two functions on the operands. Both must return the same types: a value, or a tuple of them."""
        slots = [self._slot(x) for x in operands]
        arms, captured, single = self._trace([if_true, if_false], slots)
        results = record(self._tape, "cond", layers.cond, (predicate, arms, [*map(Traced, slots)], captured), {})
        return results[0] if single else results

    def while_loop(self, condition: Callable[..., Any], body: Callable[..., Any], *carried: Any) -> Any:
        """`while condition(*carried): carried = body(*carried)`, where the body keeps their types and shapes."""
        slots = [self._slot(x) for x in carried]
        regions, captured, single = self._trace([condition, body], slots)
        if len(regions[0].outputs) != 1:
            raise ModelError("the condition of a while_loop must return one value")
        results = record(self._tape, "while_loop", layers.while_loop, (*regions, [*map(Traced, slots)], captured), {})
        return results[0] if single else results

    def __str__(self) -> str:
        return ir.print_graph(_play(self, Signature()))

    def __repr__(self) -> str:
        return f"<graphkiln.Graph ({', '.join(x.name for x in self._inputs)}) -> ({', '.join(self._outputs)})>"

    def _input(self, name: str, dtype: Any, shape: Sequence[int | str], weak: bool = False) -> Traced:
        self._check_name("input", name, [x.name for x in self._inputs])
        if not isinstance(shape, tuple | list) or not all(map(_is_size, shape)):
            raise ModelError(f"the shape of input {name!r} must be a tuple of sizes and symbol names, not {shape!r}")
        declared = Declared(name, element_type(dtype), tuple(n if isinstance(n, str) else int(n) for n in shape))
        self._inputs[declared] = self._tape.slot(bind_inputs([declared], Signature())[name], weak)
        return Traced(self._inputs[declared])

    def _check_name(self, role: str, name: str, taken: Sequence[str]) -> None:
        if not name or not isinstance(name, str):
            raise ModelError(f"the name of an {role} must be a string that is not empty, not {name!r}")
        if name in taken:
            raise ModelError(f"the graph already has an {role} named {name!r}. Choose another name.")
        if len(self._tape.scopes) > 1:
            raise ModelError(f"the {role} {name!r} is inside a cond or while_loop. Declare it outside.")

    def _apply(self, name: str, rule: Rule, *args: Any) -> Traced:
        return Traced(self._tape.record(name, rule, args, {}))

    def _slot(self, x: Any) -> Slot:
        return self._tape.read(x if isinstance(x, Traced) else self.constant(x))

    def _trace(
        self, functions: Sequence[Callable[..., Any]], operands: Sequence[Slot]
    ) -> tuple[list[Recording], list[Traced], bool]:
        """Regions that take the operands and then all that any of them captures, those captures, and whether the last
        function returns a bare value."""
        traces, captured = [], dict[Slot, None]()
        for function in functions:
            with self._tape.region() as scope:
                inputs = [self._tape.slot(ir.parameter("", x.value.dtype, x.value.shape)) for x in operands]
                results = function(*map(Traced, inputs))
                single = not isinstance(results, tuple | list)
                traces.append((inputs, scope.steps, [self._slot(x) for x in ([results] if single else results)]))
            captured |= scope.captured
        regions = [Recording([*inputs, *captured], steps, outputs) for inputs, steps, outputs in traces]
        return regions, [*map(Traced, captured)], single


def _is_size(n: object) -> bool:
    return n != "" if isinstance(n, str) else isinstance(n, int | np.integer) and 0 <= int(n) <= limits.ELEMENTS


def number_input(graph: Graph, name: str) -> Traced:
    """An input that behaves as a Python float does."""
    return graph._input(name, np.float64, (), weak=True)


def import_graph(graph: Graph, signature: Signature) -> ir.Graph:
    """The graph for these shapes and constants. The builder stays as it was."""
    if not graph._outputs:
        raise ModelError("the graph has no outputs. Name them with g.output(name, value).")
    return _play(graph, signature)


def _play(graph: Graph, signature: Signature) -> ir.Graph:
    inputs = bind_inputs(list(graph._inputs), signature)
    sizes, provenance = dict[sym.Symbol, Dim](), Provenance()
    for slot, (name, value) in zip(graph._inputs.values(), inputs.items()):
        ir.label_new_nodes([value], name)
        provenance.add_given(name, INPUT, [value])
        for old, new in zip(slot.value.shape, value.shape):
            for symbol in sym.symbols(old):
                sizes.setdefault(symbol, new)
    whole = Recording([*graph._inputs.values()], graph._tape.scopes[0].steps, [*graph._outputs.values()])
    parameters = tuple(x for x in inputs.values() if isinstance(x.op, ir.Parameter))
    outputs = tuple(whole.play(sizes, provenance, *inputs.values()))
    return provenance.attach(ir.Graph(parameters, outputs, tuple(graph._outputs)))
