"""The limits on what a model may ask for, all far above real models. docs/limits.md states them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from graphkiln.base.errors import RunError, UnsupportedError

# NumPy's own.
RANK = 64
# Of any tensor, even one that never reaches memory. An empty axis counts as 1. Sums of offsets then fit in 64 bits.
ELEMENTS = 1 << 48
# Of one tensor in memory, and of all temporaries together at their largest.
TENSOR_BYTES, ARENA_BYTES = 1 << 40, 1 << 56
# The source's nodes, once its functions are expanded, and the primitives that they become.
NODES, PRIMITIVES = 250_000, 2_000_000
# The pieces of one split, and the sizes in one list.
PARTS = 1 << 16
# The levels of a decision tree.
TREE_DEPTH = 1 << 16
# Each level takes a few frames of Python's stack.
REGION_DEPTH, CALL_DEPTH = 40, 200
# The operations in the formula of a symbolic size, and how deep they nest.
FORMULA_LENGTH, FORMULA_DEPTH = 1000, 50
# A constant is generated if it is this many times the size of the model's own data that went into it.
EXPANSION = 64
# Of one generated constant, and of all in one compilation.
GENERATED_BYTES, ALL_GENERATED_BYTES = 1 << 28, 1 << 30
# Protobuf's own.
MESSAGE_BYTES = 1 << 31
THREADS, STREAMS = 1024, 64

# Constants this small are the arithmetic of shapes, which must always fold.
_FREE_BYTES = 4096


def exceeded(what: str, limit: int, advice: str = "") -> UnsupportedError:
    return UnsupportedError(f"{what}, and graphkiln's limit is {limit:,}{'. ' * bool(advice)}{advice}")


def check_rank(rank: int) -> None:
    if rank > RANK:
        raise exceeded(f"a tensor has rank {rank:,}", RANK)


def parts(count: int) -> int:
    """The number of pieces or sizes that something is about to be taken apart into."""
    if count > PARTS:
        raise exceeded(f"it asks for {count:,} separate parts or sizes", PARTS)
    return count


class _Spent:
    nodes = primitives = generated_bytes = 0

    def __init__(self, reading: bool = False) -> None:
        self.reading = reading


# Values do not know what graph they will end up in, so the totals go with the thread that compiles.
_spent: ContextVar[_Spent | None] = ContextVar("spent", default=None)


@contextmanager
def counting(reading: bool) -> Iterator[None]:
    """Hold what happens inside to the limits on totals. Passes remake nodes, so those count only while `reading`."""
    token = _spent.set(_Spent(reading))
    try:
        yield
    finally:
        _spent.reset(token)


def check_nodes(count: int) -> None:
    if count > NODES:
        raise exceeded(f"with functions expanded and loops unrolled the model has at least {count:,} nodes", NODES)


def check_depth(calls: int = 0, regions: int = 0) -> None:
    if calls > CALL_DEPTH:
        raise exceeded(f"calls of functions are nested {calls} deep", CALL_DEPTH)
    if regions > REGION_DEPTH:
        raise exceeded(f"branches and loops are nested {regions} deep", REGION_DEPTH)


def count_node() -> None:
    if spent := _spent.get():
        spent.nodes += 1
        check_nodes(spent.nodes)


def count_primitive() -> None:
    if (spent := _spent.get()) and spent.reading:
        spent.primitives += 1
        if spent.primitives > PRIMITIVES:
            raise exceeded("the model's nodes expand into too many primitive operations", PRIMITIVES)


def may_generate(size: int, stored: int) -> bool:
    """Whether `size` bytes of constants may be made from `stored` bytes of the model's data. If so, they count."""
    if size <= max(EXPANSION * stored, _FREE_BYTES):
        return True
    spent = _spent.get() or _Spent()
    if size > GENERATED_BYTES or spent.generated_bytes + size > ALL_GENERATED_BYTES:
        return False
    spent.generated_bytes += size
    return True


def generate(size: int, stored: int) -> None:
    """Likewise, for a constant that cannot be left to run time."""
    if not may_generate(size, stored):
        if size > GENERATED_BYTES:
            raise exceeded(f"it would make a constant of {size:,} bytes from {stored:,}", GENERATED_BYTES)
        raise exceeded("the constants that the model generates come to too many bytes", ALL_GENERATED_BYTES)


def no_memory(job: str, error: BaseException) -> RunError:
    return RunError(f"there is not enough memory to {job}{f': {error}' * bool(str(error))}")


@contextmanager
def needing_memory(job: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise no_memory(job, error) from None
