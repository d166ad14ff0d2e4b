"""RNN, GRU and LSTM."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypedDict, Unpack

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.onnx.operators.activations import leaky_relu
from graphkiln.frontends.onnx.registry import Floats, Strings, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.math.arranging import stack
from graphkiln.ops.nn.activations import elu, hard_sigmoid, relu, softplus, softsign
from graphkiln.ops.nn.recurrent import Activation, Cell, gru_cell, lstm_cell, recur, rnn_cell
from graphkiln.ops.primitives.movement import within
from graphkiln.symbolic import Shape

Direction = Literal["forward", "reverse", "bidirectional"]
_Tensors = tuple[Value, Value, Value, Value | None, Value | None]

# Each activation, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "relu": (relu, {}),
    "tanh": (ops.tanh, {}),
    "sigmoid": (ops.sigmoid, {}),
    "softsign": (softsign, {}),
    "softplus": (softplus, {}),
    "elu": (elu, {"alpha": 1.0}),
    "leakyrelu": (leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: ops.where(x >= alpha, x, 0), {"alpha": 1.0}),
    "hardsigmoid": (hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, {"alpha": 1.0, "beta": 1.0}),
}


class Recurrence(TypedDict, total=False):
    activations: Strings
    activation_alpha: Floats
    activation_beta: Floats
    direction: Direction
    hidden_size: int
    layout: Literal[0, 1]


@dataclass(frozen=True)
class Scaling:
    """For W and R that are codes: their product with floats, and its further operands for each, by direction."""

    product: Callable[..., Value] = ops.matmul
    w: tuple[Value, ...] = ()
    r: tuple[Value, ...] = ()


_UNSCALED = Scaling()


def _activations(given: Recurrence, defaults: Strings) -> list[list[Activation]]:
    """The functions of each direction. Only those that take an alpha or a beta use one up."""
    each, directions = len(defaults), 2 if given.get("direction") == "bidirectional" else 1
    if len(names := given.get("activations") or defaults * 2) not in (each * directions, each * 2):
        raise ModelError(f"it needs {each * directions} activations, not {len(names)}")
    supply = {"alpha": iter(given.get("activation_alpha", ())), "beta": iter(given.get("activation_beta", ()))}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        function, parameters = _ACTIVATIONS[name.lower()]
        functions.append(partial(function, **{key: next(supply[key], usual) for key, usual in parameters.items()}))
    return [functions[number * each : (number + 1) * each] for number in range(directions)]


def _clipped(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(ops.clip(x, -limit, limit))


def _shaped(x: Value, shape: Shape, name: str) -> Value:
    """`x` in at least float32, provided that it has this shape."""
    return ops.widen(ops.with_shape(x, shape, f"`{name}` must have the shape {list(shape)}, not {list(x.shape)}"))


def _layer(
    scope: ops.Scope,
    cells: Sequence[Cell],
    gates: int,
    tensors: _Tensors,
    initial: Sequence[Value | None],
    given: Recurrence,
    peepholes: Value | None = None,
    scaling: Scaling = _UNSCALED,
) -> list[Value]:
    """One cell for each direction, over the inputs (X, W, R, B, sequence_lens). Gives Y and each last state."""
    (x, w, r, bias, lengths), layout = tensors, given.get("layout", 0)
    if {x.rank, w.rank, r.rank} != {3}:
        raise ModelError(f"X, W and R must have three axes, not {list(x.shape)}, {list(w.shape)} and {list(r.shape)}")
    dtype, x = x.dtype, ops.widen(ops.move_axis(x, layout, 0))
    (steps, batch, _), count, size = x.shape, len(cells), given.get("hidden_size", r.shape[2])
    w, r = _shaped(w, (count, gates * size, w.shape[-1]), "W"), _shaped(r, (count, gates * size, size), "R")
    both_biases = (count, 2 * gates * size)
    bias = ops.full(both_biases, 0, x.dtype) if bias is None else _shaped(bias, both_biases, "B")
    lengths = None if lengths is None else within(_shaped(lengths, (batch,), "sequence_lens"), steps + 1)
    shape = (count, batch, size)
    states = [
        ops.full(shape, 0, x.dtype) if s is None else _shaped(ops.move_axis(s, layout, 0), shape, "the initial state")
        for s in initial
    ]
    results = []
    for number, cell in enumerate(cells):
        own = partial(ops.take, indices=ops.lift(number), axis=0)
        weights = [ops.transpose(own(r), (1, 0)), *map(own, scaling.r)]
        outer, inner = ops.split(own(bias), 0, [gates * size] * 2)
        if gates == 3:  # a GRU's reset gate may scale the last third of its recurrent bias
            inner, last = ops.split(inner, 0, [2 * size, size])
            inner, weights = ops.pad(inner, [(0, size)]), [*weights, last]
        if peepholes is not None:
            weights.append(own(_shaped(peepholes, (count, 3 * size), "P")))
        projected = scaling.product(x, ops.transpose(own(w), (1, 0)), *map(own, scaling.w)) + (outer + inner)
        reverse = given.get("direction") == "reverse" or number == 1
        results.append(recur(scope, cell, projected, [own(s) for s in states], weights, lengths, reverse))
    # The axis of directions comes just before the batch, unless the batch goes first.
    joined = (stack(parts, -3) for parts in zip(*results))
    return [ops.cast(ops.move_axis(y, -2, 0) if layout else y, dtype) for y in joined]


@onnx_op("RNN", since=7)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    clip: float | None = None,
    scope: ops.Scope,
    **given: Unpack[Recurrence],
) -> list[Value]:
    functions = _activations(given, ("Tanh",))
    cells = [rnn_cell(_clipped(f, clip)) for (f,) in functions]
    return _layer(scope, cells, 1, (x, w, r, b, sequence_lens), [initial_h], given)


@onnx_op("GRU", since=7)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    scope: ops.Scope,
    **given: Unpack[Recurrence],
) -> list[Value]:
    functions = _activations(given, ("Sigmoid", "Tanh"))
    cells = [gru_cell(_clipped(f, clip), _clipped(g, clip), bool(linear_before_reset)) for f, g in functions]
    return _layer(scope, cells, 3, (x, w, r, b, sequence_lens), [initial_h], given)


@onnx_op("LSTM", since=7)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    scope: ops.Scope,
    **given: Unpack[Recurrence],
) -> list[Value]:
    return lstm_layer(scope, (x, w, r, b, sequence_lens), [initial_h, initial_c], p, clip, input_forget, given)


def lstm_layer(
    scope: ops.Scope,
    tensors: _Tensors,
    initial: Sequence[Value | None],
    peepholes: Value | None,
    clip: float | None,
    coupled: int,
    given: Recurrence,
    scaling: Scaling = _UNSCALED,
) -> list[Value]:
    functions, product = _activations(given, ("Sigmoid", "Tanh", "Tanh")), (scaling.product, 1 + len(scaling.r))
    # As in ONNX Runtime, the gates are clipped and the memory is not.
    cells = [lstm_cell(_clipped(f, clip), _clipped(g, clip), h, bool(coupled), *product) for f, g, h in functions]
    return _layer(scope, cells, 4, tensors, initial, given, peepholes, scaling)
