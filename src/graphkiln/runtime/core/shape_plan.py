"""All that follows from the sizes of a run: the variant to call, where its buffers lie, the shapes of its outputs."""

from collections.abc import Mapping, Sequence

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import InputError
from graphkiln.base.records import record
from graphkiln.format import abi
from graphkiln.format.description import Check, Description, Variant
from graphkiln.runtime.core.feed import measure
from graphkiln.runtime.core.loaded import Loaded


@record
class Geometry:
    """An output whose shape depends on data has None for it, and so does its pool's arena."""

    loaded: Loaded
    sizes: dict[str, int]
    offsets: dict[int, int]
    arena_bytes: list[int | None]
    scratch_bytes: int
    output_shapes: list[tuple[int, ...] | None]
    # How far below its first element each input's lowest address lies.
    input_origins: list[int]


def find_geometry(
    inputs: Sequence[Array], overridden: bool, description: Description, variants: Sequence[Loaded]
) -> Geometry:
    sizes, sources = measure(inputs, description)
    loaded = variants[variant_for([one.variant for one in variants], sizes, overridden)]
    variant = loaded.variant
    if problem := broken(variant.checks, sizes, sources):
        raise InputError(problem)
    late_pools, late_outputs = {p.pool for p in variant.phases}, {n for p in variant.phases for n in p.outputs}
    offsets, arenas = dict[int, int](), list[int | None]()
    for number, pool in enumerate(variant.memory.pools):
        late = pool.name in late_pools and pool.arena_bytes is None
        arenas.append(None if late else pool.arena_bytes or stack(variant, number, sizes, offsets))
    shapes = [None if n in late_outputs else shape_of(shape, sizes) for n, shape in enumerate(variant.output_shapes)]
    origins = [
        sizes[abi.stride_symbols(port.name, 0)[1].name] * port.dtype.itemsize if port.layout == "strided" else 0
        for port in description.inputs
    ]
    return Geometry(loaded, sizes, offsets, arenas, sym.evaluate(variant.scratch_bytes, sizes), shapes, origins)


def variant_for(variants: Sequence[Variant], sizes: Mapping[str, int], overridden: bool) -> int:
    """The place of the most specialised one that suits a run. The general one takes anything."""
    fitting = (
        number
        for number, variant in enumerate(variants)
        if variant.overridable >= overridden and all(sizes.get(gear.symbol) == gear.size for gear in variant.gears)
    )
    return max(fitting, key=lambda number: (len(variants[number].gears), not variants[number].overridable))


def shape_of(shape: sym.Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(max(sym.evaluate(size, sizes), 0) for size in shape)


def stack(variant: Variant, pool: int, sizes: Mapping[str, int], offsets: dict[int, int]) -> int:
    """Lay out one pool: note each placement's offset by its number, and give the bytes of the arena."""
    ends: dict[int, int] = {}
    for number, placement in enumerate(variant.placements):
        if placement.pool == pool:
            start = max([ends[below] for below in placement.rests_on], default=0)
            offsets[number] = start = start + -start % placement.alignment
            ends[number] = start + max(sym.evaluate(placement.size, sizes), 0)
    return max(ends.values(), default=0)


def broken(checks: Sequence[Check], sizes: Mapping[str, int], sources: Mapping[str, str]) -> str | None:
    """What is wrong, if some check fails. `sources` says which input each symbol came from."""
    for check in checks:
        if not sym.holds(check.condition, sizes):
            used = sorted(s.name for s in sym.symbols(*(m for ms in check.condition.alternatives for m in ms)))
            values = (f"{n} is {sizes[n]}" + (f" (input {sources[n]!r})" if n in sources else "") for n in used)
            problem = f" ({check.problem})" if check.problem else ""
            return f"node {check.node!r} needs {check.condition.text}, but {', '.join(values)}{problem}"
    return None
