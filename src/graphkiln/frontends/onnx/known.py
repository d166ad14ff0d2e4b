"""Operands whose values must be known at compile time."""

from graphkiln import ops
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.graph import Parameter, Value, walk
from graphkiln.symbolic import Shape


def not_known(x: Value, what: str) -> UnsupportedError:
    """The error for an operand that arrives too late, with the option that would fix it."""
    problem = f"`{what}` must be known at compile time"
    if inputs := [node.op.name for node in walk([x]) if isinstance(node.op, Parameter)]:
        entries = ", ".join(f"{name!r}: ..." for name in inputs)
        return UnsupportedError(f"{problem}, but depends on run-time data. Fix that with constants={{{entries}}}.")
    return UnsupportedError(f"{problem}, but depends on symbolic sizes. Fix them with shapes= or dims=.")


def known_sizes(x: Value, what: str) -> Shape:
    """The elements of an integer tensor, which may be symbolic."""
    if not x.dtype.is_integer:
        raise ModelError(f"`{what}` must hold integers, not {x.dtype}")
    if (items := () if x.size == 0 else ops.sizes_of(x)) is None:
        raise not_known(x, what)
    return items


def known_ints(x: Value, what: str) -> tuple[int, ...]:
    items = known_sizes(x, what)
    if len(ints := tuple(n for n in items if isinstance(n, int))) < len(items):
        raise not_known(x, what)
    return ints


def known_number(x: Value, what: str) -> float:
    if (array := ops.array_of(ops.reshape(x, ()))) is None:
        raise not_known(x, what)
    number: float = array.item()
    return number
