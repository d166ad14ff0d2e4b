"""Small questions about how a value was made."""

from collections.abc import Iterator

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.graph import Value
from graphkiln.symbolic import Shape


def operands(x: Value, function: str) -> tuple[Value, ...]:
    """The operands of `x` if this elementwise function made it, and otherwise none."""
    return x.node.inputs if type(x.op) is ops.Elementwise and x.op.function == function else ()


def either_way(x: Value, function: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative function, in both orders."""
    if pair := operands(x, function):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def unscaled(x: Value, depth: int = 4) -> tuple[Value, float]:
    """(y, factor) such that x is y multiplied or divided by up to `depth` constants that come to `factor`."""
    if not depth:
        return x, 1.0
    for y, other in either_way(x, "mul"):
        if (factor := ops.scalar_of(other)) is not None:
            y, inner = unscaled(y, depth - 1)
            return y, inner * factor
    if (pair := operands(x, "div")) and (divisor := ops.scalar_of(pair[1])):
        y, inner = unscaled(pair[0], depth - 1)
        return y, inner / divisor
    return x, 1.0


def rebroadcast(x: Value, shape: Shape) -> Value:
    """The reverse of `unbroadcast`. The shape is one that the graph has already, so it needs no Require."""
    return ops.reindex(x, shape, lambda *i: [0 if size == 1 else at for size, at in zip(x.shape, i, strict=True)])


def unreshaped(x: Value) -> Value:
    """The value that `x` is a mere reshape of: itself, if there is none."""
    source, view = ops.as_view(x)
    return source if view.is_reshape and source.size == x.size else x


def as_halves(x: Value) -> Value | None:
    """The constant of float16 or bfloat16 that `x` was widened from, if there is one."""
    if isinstance(x.op, ops.View):
        return (source := as_halves(x.node.inputs[0])) and ops.view(source, x.op)
    return ops.constant(x.op.halves) if isinstance(x.op, ops.Constant) and x.op.halves is not None else None


def unbroadcast(x: Value) -> Value:
    """`x` with size 1 along each axis that it merely repeats along."""
    source, view = ops.as_view(x)
    return ops.view(source, ops.View(distinct_shape(x), view.offset))


def distinct_shape(x: Value) -> Shape:
    """That of `unbroadcast(x)`."""
    free = sym.symbols(ops.as_view(x)[1].offset)
    return tuple([size if axis in free else 1 for size, axis in zip(x.shape, ops.axes_of(x.shape))])
