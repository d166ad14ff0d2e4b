"""If, Loop and Scan."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F32
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.format.description import Case
from graphkiln.frontends.onnx.cases import Decide
from graphkiln.frontends.onnx.registry import Ints, Subgraph, onnx_op
from graphkiln.graph import Value
from graphkiln.ops.control.flow import known_scalar
from graphkiln.ops.control.items import Closure, Item, Pattern
from graphkiln.ops.control.measured_sizes import ArmsDifferError, NotKnownError
from graphkiln.ops.control.region_values import RankError, stand_in
from graphkiln.ops.primitives.checks import demand, insist

# As many as a value could need that gains an axis in each.
_MOST_PEELED = 8


@onnx_op("If")
def if_(
    cond: Value, *, then_branch: Subgraph, else_branch: Subgraph, scope: ops.Scope, decide: Decide
) -> Sequence[Item]:
    try:
        return ops.choose(scope, cond, [else_branch, then_branch])
    except ArmsDifferError as error:
        # PyTorch writes `squeeze` so, and means its first arm.
        return (then_branch if _assume(cond, decide(error, ""), scope) else else_branch).inline(scope)


def _assume(condition: Value, case: Case, scope: ops.Scope) -> bool:
    """Case 0 is that a condition holds. Any run for which the case is wrong fails."""
    flag = ops.cast(ops.reshape(condition, ()), BOOL)
    if (known := known_scalar(flag)) is not None:
        demand(scope, sym.equal(known, 1 - case.taken), case.problem)
    else:
        insist(scope, ~flag if case.taken else flag, case.problem)
    return not case.taken


@onnx_op("Loop")
def loop(
    count: Value | None = None,
    cond: Value | None = None,
    *carried: Item,
    body: Subgraph,
    scope: ops.Scope,
    decide: Decide,
) -> Sequence[Item]:
    if len(body.outputs) < 1 + len(carried):
        raise ModelError(f"its body has {len(body.outputs)} outputs, for a condition and {len(carried)} carried values")
    if count is None and cond is None:  # Only the body's condition can end it.
        cond = ops.constant(True)
    # A body that runs has been told to go on. Knowing that shows when only the count ends the loop.
    go = ops.full((1,) * (cond.rank if cond else 0), True, BOOL)
    declared, peeled = body.outputs[1 + len(carried) :], list[Sequence[Item]]()

    def step(inner: ops.Scope, trip: Value, *items: Item) -> Sequence[Item]:
        return body.body(inner, trip + len(peeled) if peeled else trip, go, *items)

    # A carried value may gain rank in the first trips, as a sum that starts from a scalar does. Those are written out.
    while True:
        try:
            finals, stacked = ops.repeat(scope, Closure(step, body.captured), carried, count, cond, declared)
            break
        except RankError as error:
            if len(peeled) == _MOST_PEELED:
                raise UnsupportedError(str(error)) from None
            goes_on = ops.reshape(ops.lift(True if cond is None else cond), ())
            goes_on &= True if count is None else ops.reshape(count, ()) > 0
            doubt = NotKnownError(f"{error}, so the number of trips must be known at compile time", [goes_on])
        if (known := ops.scalar_of(goes_on)) is None:
            known = _assume(goes_on, decide(doubt, f"trip {len(peeled)}"), scope)
        if not known:
            finals = list(carried)
            stacked = [stand_in(Pattern(x.dtype if x else F32, (0, *((x and x.shape) or ())))) for x in declared]
            break
        again, *results = body.inline(scope, ops.lift(len(peeled)), go, *carried)
        count, cond = count and count - 1, cond and _tensor(again)
        carried = tuple(results[: len(carried)])
        peeled.append(results[len(carried) :])
    for number, rest in enumerate(stacked if peeled else ()):
        firsts = [ops.unsqueeze(_tensor(trip[number]), [0]) for trip in peeled]
        stacked[number] = ops.concat(firsts if rest.shape[0] == 0 else [*firsts, rest], 0)
    return [*finals, *stacked]


def _tensor(x: Item) -> Value:
    if not isinstance(x, Value):
        raise ModelError("its condition and its scan outputs must be tensors")
    return x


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
