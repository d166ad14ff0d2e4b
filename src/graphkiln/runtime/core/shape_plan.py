"""A variant's formulas, worked out in Python: for tools, for files of format 1, and to say why sizes were refused."""

from collections.abc import Mapping, Sequence

from graphkiln import symbolic as sym
from graphkiln.format.description import Check, Phase, Variant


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


def broken_phase(variant: Variant, phase: Phase, sizes: Mapping[str, int]) -> str | None:
    for symbol in (variant.measured[number] for number in phase.symbols):
        if symbol.low is not None and sizes[symbol.name] < symbol.low:
            return f"node {phase.node!r}: a size cannot be {sizes[symbol.name]}"
    return broken(phase.checks, sizes, {})
