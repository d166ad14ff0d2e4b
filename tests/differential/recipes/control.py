"""If, Loop, Scan, sequences and optionals."""

import numpy as np
from differential.arrays import BF16, BOOL, F32, I64, NARROW, code_of
from differential.builder import least
from differential.recipes import ALL, LIGHT, grow, recipe
from differential.undefined import require
from onnx import helper

# Their shapes follow from their operands', so a body of them suits every trip that the first one does.
_STEADY = """Add Sub Mul Neg Abs Relu Tanh Sigmoid Max Where Cast Transpose Softmax ReduceSum ReduceMax CumSum MatMul
Concat Slice Gather If""".split()


def _like(g, x, names=_STEADY):
    """Grow the graph, and give a value of the type of `x`: if possible, a new one."""
    g.pool.append(x)
    grow(g, g.one(1, 1, 2), names)
    return next(y for y in reversed(g.pool) if (y.dtype, y.shape) == (x.dtype, x.shape))


def _carried(g, ranks=(0, 1, 2, 2, 3, 4), where=lambda x: True):
    """A value of a type that every version of these operators takes."""
    return g.pick("Identity", ranks, lambda x: x.dtype not in (BF16, *NARROW) and x.size < 2000 and where(x))


def _condition(g):
    x = g.pool[-1] if g.pool else None
    if x and x.rank and g.opset >= 11 and g.chance(0.3):
        size = g.op("Gather", g.op("Shape", x, hidden=True), g.known(0), hidden=True)
        return g.op("Greater", size, g.known(least(x.shape[0])), hidden=True)
    return g.fresh(BOOL, g.one([], [1]), fed=g.chance(0.85))


@recipe("If", 2)
def branch(g, op):
    x = _carried(g)
    test, free, count = _condition(g), g.opset >= 11 and g.chance(0.4), g.one(1, 1, 2)

    def arm():
        if not free:
            return [_like(g, x) for _ in range(count)]
        g.pool.append(x)
        grow(g, 1, ALL if g.chance(0.3) else LIGHT)
        return g.choices([y for y in g.pool if (y.dtype, y.rank) == (x.dtype, x.rank)][-2:], k=count)

    g.op(op, test, then_branch=g.region([], arm), else_branch=g.region([], arm), outputs=count)


@recipe("Loop", 2)
def loop(g, op):
    x = _carried(g)
    state = [x, g.fresh(x.dtype, x.shape)][: g.one(1, 1, 2)]
    stacked, early = g.one(0, 0, 1, 2), g.opset >= 9 and g.chance(0.4)
    grows = x.rank and g.opset >= 11 and g.chance(0.25)

    def body(trip, going, *carried):
        results = [_like(g, y) for y in carried]
        if g.chance(0.3):
            results[0] = g.op("Add", results[0], g.op("Cast", trip, to=code_of(x.dtype), hidden=True))
        rows = g.choices([trip, *([] if grows else [*carried, *results])], k=stacked)
        if grows:
            results[0] = g.op("Concat", results[0], g.one(x, carried[0]), axis=0)
        elif g.chance(0.3):
            results = [results[-1], carried[0]][-len(results) :]
        return [g.op("Less", trip, g.known(g.randint(0, 3))) if early else going, *results, *rows]

    first = [[np.array(0, I64)] * g.feeds, [np.array(True)] * g.feeds, *(y.arrays for y in state)]
    most = None if early and g.chance(0.3) else g.integers([], min(stacked, 1), 5)
    going = g.known(True, BOOL, g.chance(0.3)) if early or g.chance() else None
    g.op(op, most, going, *state, body=g.region(first, body), outputs=len(state) + stacked)


@recipe("Scan", 1.5)
def scan(g, op):
    require(g.opset >= 9)
    x = _carried(g, (1, 2, 3), lambda x: any(0 < least(n) and g.each(lambda n: n < 10, n) is True for n in x.shape))
    axis = g.choice([axis for axis, n in enumerate(x.shape) if least(n) and g.each(lambda n: n < 10, n) is True])
    state = g.fresh(x.dtype, x.shape[:axis] + x.shape[axis + 1 :])
    scanned, stacked = [x, g.fresh(x.dtype, x.shape)][: g.one(1, 1, 2)], g.one(0, 1, 1, 2)

    def body(carried, *slices):
        total = _like(g, g.op(g.one("Add", "Sub", "Mul"), carried, slices[-1]))
        return [total, *g.choices([total, carried, *slices], k=stacked)]

    first = [state.arrays, *([np.asarray(np.take(array, 0, axis)) for array in y.arrays] for y in scanned)]
    g.op(
        op,
        state,
        *scanned,
        body=g.region(first, body),
        num_scan_inputs=len(scanned),
        scan_input_axes=[g.signed(axis, x.rank) for _ in scanned],
        scan_input_directions=g.maybe([g.one(0, 1) for _ in scanned]),
        scan_output_axes=g.maybe([g.axis(x.rank) for _ in range(stacked)] or None),
        scan_output_directions=g.maybe([g.one(0, 1) for _ in range(stacked)] or None),
        outputs=1 + stacked,
    )


@recipe("SequenceEmpty SequenceConstruct SplitToSequence SequenceInsert SequenceErase SequenceMap", 0.25)
@recipe("SequenceAt SequenceLength ConcatFromSequence sequence_loop", 0.25)
def sequence(g, op):
    x = _carried(g, (1, 2, 3), lambda x: x.is_full)
    axis = g.axis(x.rank)

    def position(items, extra=0):
        count = min(map(len, items.arrays))
        return g.integers([], -count, count + extra, fed=g.chance(0.3))

    if op == "SplitToSequence" or g.chance(0.2):
        split = g.maybe(np.array(g.one(1, 2, 5)))
        items = g.op("SplitToSequence", x, split=split, axis=axis, keepdims=g.maybe(0, 1) if split is None else None)
        require(max(map(len, items.arrays)) < 20)
    elif op == "SequenceEmpty":
        items = g.op("SequenceInsert", g.op(op, dtype=code_of(x.dtype)), x)
    else:
        items = g.op("SequenceConstruct", x, *(g.one(x, g.fresh(x.dtype, x.shape)) for _ in range(g.one(1, 2))))
    if op == "SequenceInsert":
        items = g.op(op, items, g.op("SequenceAt", items, position(items)), g.maybe(position(items, 1)))
    elif op == "SequenceErase":
        items = g.op(op, items, g.maybe(position(items)))
    elif op == "SequenceMap":
        items = g.op(
            op, items, body=g.region([[item[0] for item in items.arrays]], lambda y: [_like(g, y, _STEADY[:8])])
        )
    elif op == "sequence_loop":
        require(g.opset >= 13)

        def body(trip, going, carried):
            last = g.op("SequenceAt", carried, g.known(-1))
            return [going, g.op("SequenceInsert", carried, _like(g, last, _STEADY[:8]))]

        first = [[np.array(0, I64)] * g.feeds, [np.array(True)] * g.feeds, items.arrays]
        items = g.op("Loop", g.integers([], 0, 4), None, items, body=g.region(first, body))
    end = (
        op
        if op in ("SequenceAt", "SequenceLength", "ConcatFromSequence")
        else g.one("SequenceAt", "ConcatFromSequence")
    )
    g.op(end, items, position(items) if end == "SequenceAt" else None, axis=axis, new_axis=g.maybe(0, 1))


@recipe("Optional OptionalHasElement OptionalGetElement", 0.15)
def optional(g, op):
    if op == "OptionalHasElement" and g.chance():
        g.op(op, g.op("Optional", type=helper.make_tensor_type_proto(code_of(F32), [2])))
    else:
        wrapped = g.op("Optional", _carried(g), hidden=True)
        g.op("OptionalGetElement" if op == "Optional" else op, wrapped)
