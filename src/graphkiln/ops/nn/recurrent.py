"""Recurrent cells, and the native loop that runs one along a sequence.

A cell takes one step's input, already projected and biased as [batch, gates * hidden], with its state and its
weights. It gives the next state, of which the first tensor is the step's output. Recurrent weights are
[hidden, gates * hidden].
"""

from collections.abc import Callable, Sequence

from graphkiln.graph import Value
from graphkiln.ops.control.flow import scan
from graphkiln.ops.control.items import Closure
from graphkiln.ops.control.measured_sizes import Scope
from graphkiln.ops.primitives.contractions import matmul
from graphkiln.ops.primitives.elementwise import where
from graphkiln.ops.primitives.views import iota, narrow, split, unsqueeze

Activation = Callable[[Value], Value]
Cell = Callable[[Value, Sequence[Value], Sequence[Value]], Sequence[Value]]


def _gates(x: Value, count: int) -> list[Value]:
    return split(x, -1, [x.shape[-1] // count] * count)


def rnn_cell(f: Activation) -> Cell:
    return lambda x, state, weights: [f(x + matmul(state[0], weights[0]))]


def gru_cell(f: Activation, g: Activation, linear_before_reset: bool) -> Cell:
    """The gates are update, reset and hidden. The second weight is the recurrent bias of the last."""

    def step(x: Value, state: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
        (h,), (recurrent, bias), size = state, weights, state[0].shape[-1]
        product = matmul(h, recurrent if linear_before_reset else narrow(recurrent, 1, 0, 2 * size))
        update, reset = (f(narrow(x, 1, at, size) + narrow(product, 1, at, size)) for at in (0, size))
        if linear_before_reset:
            recalled = reset * (narrow(product, 1, 2 * size, size) + bias)
        else:
            recalled = matmul(reset * h, narrow(recurrent, 1, 2 * size, size)) + bias
        return [(1 - update) * g(narrow(x, 1, 2 * size, size) + recalled) + update * h]

    return step


def lstm_cell(
    f: Activation,
    g: Activation,
    h: Activation,
    coupled: bool,
    product: Callable[..., Value] = matmul,
    operands: int = 1,
) -> Cell:
    """The gates are input, output, forget and cell.

    `product` multiplies the hidden state by the first `operands` weights. One more is the first three gates' peepholes.
    """

    def step(x: Value, state: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
        (hidden, memory), peepholes = state, weights[operands:]
        gates = _gates(x + product(hidden, *weights[:operands]), 4)

        def gate(number: int, seen: Value) -> Value:
            return f(gates[number] + _gates(peepholes[0], 3)[number] * seen if peepholes else gates[number])

        admitted = gate(0, memory)
        memory = (1 - admitted if coupled else gate(2, memory)) * memory + admitted * g(gates[3])
        return [gate(1, memory) * h(memory), memory]

    return step


def recur(
    scope: Scope,
    cell: Cell,
    inputs: Value,
    state: Sequence[Value],
    weights: Sequence[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """The outputs [steps, batch, hidden] for inputs [steps, batch, gates * hidden], and then the last state.

    Past its int64 length, a sequence keeps its state and gives zeros.
    """
    steps = inputs.shape[0]

    def ordered(x: Value) -> Value:
        return narrow(x, 0, steps - 1, steps, -1) if reverse else x

    def step(_: Scope, *operands: Value) -> list[Value]:
        old, (x, *rest) = operands[: len(state)], operands[len(state) :]
        if lengths is None:
            new = cell(x, old, rest)
            return [*new, new[0]]
        live, new = rest[0], cell(x, old, rest[1:])
        return [*(where(live, a, b) for a, b in zip(new, old, strict=True)), where(live, new[0], 0)]

    scanned = [inputs] if lengths is None else [inputs, iota((steps, 1, 1), lambda t, *_: t) < unsqueeze(lengths, [1])]
    last, (outputs,) = scan(scope, Closure(step, weights), state, [ordered(x) for x in scanned])
    return [ordered(outputs), *last]
