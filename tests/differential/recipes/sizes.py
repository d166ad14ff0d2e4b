"""Arithmetic on sizes, which the compiler does symbolically, and chains of views over symbolic shapes."""

from differential.arrays import BOOL, F32, I8, I32, I64, U8, code_of
from differential.recipes import grow, recipe
from differential.undefined import require

_VIEWS = """Transpose Reshape Slice Concat Pad Expand Split Tile Flatten Unsqueeze Squeeze Gather DepthToSpace
SpaceToDepth CenterCropPad ReduceSum Add""".split()


@recipe("views", 2)
def views(g, op):
    grow(g, g.randint(2, 4), _VIEWS)
    require(g.nodes)


@recipe("tangle", 0.5)
def tangle(g, op):
    """Values with several readers, for the grouping and the planner."""
    for _ in range(g.randint(5, 8)):
        g.pool += g.sample(g.pool, min(len(g.pool), 1))  # the latest is the likeliest operand
        grow(g, 1, ["Add", "Mul", "Exp", "Where", "Concat", "Split", "Transpose", "ReduceMax", "ReduceSum", "Softmax"])
    require(g.nodes)


def _number(g, x, depth):
    """A vector of one integer that is worked out from the shape of `x`."""
    if not depth:
        if g.chance(0.35):
            return g.known([g.one(0, 1, 1, 2, 2, 3, 4, 7, -1, -2, -3, 100)])
        shape, axis = g.op("Shape", x, hidden=True), g.randrange(x.rank)
        if g.chance():
            return g.op("Gather", shape, g.known([g.signed(axis, x.rank)]), hidden=True)
        return g.op("Slice", shape, g.known([axis]), g.known([axis + 1]), hidden=True)
    a, b = _number(g, x, depth - 1), _number(g, x, g.randrange(depth))
    op = g.one(
        "Add", "Sub", "Sub", "Mul", "Div", "Div", "Mod", "Max", "Min", "Neg", "Abs", "Where", "Cast", "real", "all"
    )
    if op == "Where":
        test = g.op(g.one("Less", "Equal", "Greater", "GreaterOrEqual"), a, b, hidden=True)
        return g.op(
            op, g.op("Not", test, hidden=True) if g.chance(0.2) else test, g.one(a, b), _number(g, x, 0), hidden=True
        )
    if op == "Cast":
        return g.op(
            op, g.op(op, a, to=code_of(g.one(I32, I32, F32, I8, U8, BOOL)), hidden=True), to=code_of(I64), hidden=True
        )
    if op == "real":
        y = g.op(
            g.one("Mul", "Div"),
            g.op("Cast", a, to=code_of(F32), hidden=True),
            g.known(g.one(0.5, 2, 3, 1.5), F32),
            hidden=True,
        )
        return g.op("Cast", g.op(g.one("Floor", "Ceil", "Identity"), y, hidden=True), to=code_of(I64), hidden=True)
    if op == "all":
        return g.op(
            g.one("ReduceProd", "ReduceSum", "ReduceMax", "ReduceMin"),
            g.op("Concat", a, b, axis=0, hidden=True),
            hidden=True,
        )
    return g.op(op, a, *[b] * (op not in ("Neg", "Abs")), fmod=g.maybe(0, 1), hidden=True)


@recipe("size_arithmetic", 2)
def arithmetic(g, op):
    require(g.opset >= 12 and g.feeds > 1)
    x = g.pick("Shape", (1, 2, 3), lambda x: x.size < 1000)
    n, axis = _number(g, x, g.one(1, 2, 2, 3)), g.randrange(x.rank)
    use = g.one("Identity", "Slice", "Slice", "Pad", "Range", "Expand", "Tile", "Gather", "Trilu", "Reshape")
    require(use in ("Identity", "Slice") or all(abs(array.item()) < 70 for array in n.arrays))
    if use in ("Expand", "Tile", "Reshape"):
        require(all(array.item() >= (use == "Reshape") for array in n.arrays))

    def among(before, filler, after):
        return g.op("Concat", g.known([filler] * before), n, g.known([filler] * after), axis=0, hidden=True)

    def scalar(y):
        return g.op("Reshape", y, g.known([]), hidden=True)

    if use == "Slice":
        start, end = g.sample([n, _number(g, x, g.one(0, 1))], 2)
        g.op(use, x, start, end, g.known([axis]), g.known([g.one(1, 1, 2, -1, -3)]))
    elif use == "Pad":
        mode, place = g.one("constant", "constant", "edge"), axis + g.one(0, x.rank)
        require(all(-array.shape[axis] * (mode == "constant") <= k.item() for array, k in zip(x.arrays, n.arrays)))
        g.op(use, x, among(place, 0, 2 * x.rank - place - 1), mode=mode)
    elif use == "Range":
        g.op(use, *g.sample([scalar(n), scalar(_number(g, x, 0))], 2), g.known(g.one(1, 2, -1, -3)))
    elif use == "Expand":
        g.op(use, x, among(0, 1, x.rank))
    elif use == "Tile":
        g.op(use, x, among(axis, 1, x.rank - axis - 1))
    elif use == "Reshape":
        g.op(use, x, g.op("Concat", *g.sample([n, g.known([-1])], 2), axis=0, hidden=True))
    elif use == "Gather":
        require(all(-array.shape[axis] <= k.item() < array.shape[axis] for array, k in zip(x.arrays, n.arrays)))
        g.op(use, x, g.one(n, scalar(n)), axis=axis)
    else:
        g.op(use, *[x, scalar(n)] if use == "Trilu" else [n])
