"""Recurrent layers, as native loops, so that the length of a sequence may be a symbol."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.frontends.torch.operators.operands import Ints, aten
from graphkiln.frontends.torch.operators.products import linear
from graphkiln.frontends.torch.operators.randomness import Draw, dropout
from graphkiln.graph import Value
from graphkiln.ops.nn.activations import relu
from graphkiln.ops.nn.recurrent import Cell, gru_cell, lstm_cell, recur, rnn_cell

_GRU = gru_cell(ops.sigmoid, ops.tanh, linear_before_reset=True)


def _lstm(x: Value, state: Sequence[Value], weights: Sequence[Value]) -> list[Value]:
    """A second weight projects the output."""
    hidden, memory = lstm_cell(ops.sigmoid, ops.tanh, ops.tanh, coupled=False)(x, state, weights[:1])
    return [linear(hidden, weights[1]) if weights[1:] else hidden, memory]


def _operands(cell: Cell, order: Ints, x: Value, parameters: Sequence[Value], biased: bool) -> list[Value]:
    """The projected input and then the cell's weights. `order` lists torch's gates as the cell has them."""
    size, count = parameters[0].shape[0] // len(order), 4 if biased else 2
    inner, outer, *biases = (
        ops.concat([ops.narrow(p, 0, n * size, size) for n in order], 0) for p in parameters[:count]
    )
    first, second = biases or [ops.full(inner.shape[:1], 0, x.dtype)] * 2
    rest = parameters[count:]
    if cell is _GRU:
        early, late = ops.split(second, 0, [2 * size, size])
        second, rest = ops.pad(early, [(0, size)]), [late]
    return [linear(x, inner, first + second), ops.transpose(outer, (1, 0)), *rest]


def _register(name: str, cell: Cell, order: Ints) -> None:
    @aten(f"{name}.input")
    def layers(
        x: Value,
        initial: Value | Sequence[Value],
        parameters: Sequence[Value],
        biased: bool,
        depth: int,
        chance: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        scope: ops.Scope,
        draw: Draw,
    ) -> list[Value]:
        states = [initial] if isinstance(initial, Value) else initial
        directions = 2 if bidirectional else 1
        each = len(parameters) // (depth * directions)
        y, lasts = ops.move_axis(ops.widen(x), int(batch_first), 0), []
        for layer in range(depth):
            if layer:
                y, _ = dropout(y, chance, train, draw=draw)
            outputs = []
            for number in range(layer * directions, (layer + 1) * directions):
                own = [ops.widen(p) for p in parameters[number * each : (number + 1) * each]]
                inputs, *weights = _operands(cell, order, y, own, biased)
                state = [ops.widen(ops.take(s, ops.lift(number), 0)) for s in states]
                output, *last = recur(scope, cell, inputs, state, weights, None, number % directions == 1)
                outputs.append(output)
                lasts.append([ops.unsqueeze(s, [0]) for s in last])
            y = ops.concat(outputs, 2)
        results = [ops.move_axis(y, 0, int(batch_first)), *(ops.concat(parts, 0) for parts in zip(*lasts))]
        return [ops.cast(result, x.dtype) for result in results]


_register("lstm", _lstm, (0, 3, 1, 2))
_register("gru", _GRU, (1, 0, 2))
_register("rnn_tanh", rnn_cell(ops.tanh), (0,))
_register("rnn_relu", rnn_cell(relu), (0,))
