"""If, Loop and Scan."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Ints, Subgraph, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.control.items import Closure, Item


@onnx_op("If")
def if_(cond: Value, *, then_branch: Subgraph, else_branch: Subgraph, scope: ops.Scope) -> Sequence[Item]:
    return ops.choose(scope, cond, [else_branch, then_branch])


@onnx_op("Loop")
def loop(
    count: Value | None = None, cond: Value | None = None, *carried: Item, body: Subgraph, scope: ops.Scope
) -> Sequence[Item]:
    if len(body.outputs) < 1 + len(carried):
        raise ModelError(f"its body has {len(body.outputs)} outputs, for a condition and {len(carried)} carried values")
    if count is None and cond is None:  # Only the body's condition can end it.
        cond = ops.constant(True)
    # A body that runs has been told to go on. Knowing that shows when only the count ends the loop.
    go = ops.full((1,) * (cond.rank if cond else 0), True, BOOL)
    step = Closure(lambda inner, trip, *items: body.body(inner, trip, go, *items), body.captured)
    finals, stacked = ops.repeat(scope, step, carried, count, cond, body.outputs[1 + len(carried) :])
    return [*finals, *stacked]


@onnx_op("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    scope: ops.Scope,
) -> Sequence[Value]:
    states = _state_count(inputs, body, num_scan_inputs)
    axes, directions = (_each(x, num_scan_inputs) for x in (scan_input_axes, scan_input_directions))
    scanned = [_directed(ops.move_axis(x, a, 0), back) for x, a, back in zip(inputs[states:], axes, directions)]
    finals, stacked = ops.scan(scope, body, inputs[:states], scanned, body.outputs[states:])
    axes, directions = (_each(x, len(stacked)) for x in (scan_output_axes, scan_output_directions))
    return [*finals, *(ops.move_axis(_directed(x, back), 0, a) for x, a, back in zip(stacked, axes, directions))]


@onnx_op("Scan", since=8, until=9)
def scan_batches(
    lengths: Value | None = None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Ints | None = None,
    scope: ops.Scope,
) -> Sequence[Value]:
    """A scan over the batch, each step of which scans one sequence."""
    states, backward = _state_count(inputs, body, num_scan_inputs), _each(directions, num_scan_inputs)

    def sequence(inner: ops.Scope, *items: Value) -> Sequence[Value]:
        scanned, captured = items[states : len(inputs)], items[len(items) - len(body.captured) :]
        if any(x.rank == 0 for x in scanned):
            raise ModelError("a scan input needs a batch axis and a sequence axis")
        length = longest = scanned[0].shape[0]
        if lengths is not None:
            (length,) = inner.measure(ops.reshape(items[len(inputs)], ()))
            fits = [sym.at_most(length, x.shape[0]) for x in scanned]
            scanned = tuple(
                ops.narrow(ops.require(x, fit, "a sequence is too long"), 0, 0, length) for x, fit in zip(scanned, fits)
            )
        step = Closure(body.body, captured)
        finals, stacked = ops.scan(inner, step, items[:states], list(map(_directed, scanned, backward)))
        # The view gives back the size that the padded length is known to have.
        padded = (ops.pad(x, [(0, sym.maximum(longest - length, 0))]) for x in stacked)
        return [*finals, *(ops.narrow(x, 0, 0, longest) for x in padded)]

    batches = inputs if lengths is None else (*inputs, lengths)
    return ops.scan(scope, Closure(sequence, body.captured), (), batches)[1]


def _state_count(inputs: Sequence[Value], body: Subgraph, scanned: int) -> int:
    if not 0 < scanned <= len(inputs) or len(body.outputs) < len(inputs) - scanned:
        raise ModelError(f"it cannot scan {scanned} of {len(inputs)} inputs with a body of {len(body.outputs)} outputs")
    return len(inputs) - scanned


def _each(values: Ints | None, count: int) -> Ints:
    if values is not None and len(values) != count:
        raise ModelError(f"the axes or directions {list(values)} are for {count} tensors")
    return (0,) * count if values is None else values


def _directed(x: Value, backward: int) -> Value:
    if backward not in (0, 1):
        raise ModelError(f"a direction is 0 or 1, not {backward}")
    return ops.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if backward else x
