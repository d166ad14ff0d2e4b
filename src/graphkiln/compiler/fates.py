"""What became of each node of the source model, and which buffer holds each of its tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from graphkiln.format.description import Fate, SourceReport, Step
from graphkiln.graph import Source
from graphkiln.plan import Buffer

# A size or a mask may serve every layer. A node that has no kernel lists only the first of those that it serves.
_MOST_USERS = 8


def describe_sources(
    sources: Sequence[Source], steps: Sequence[Step], buffers: Mapping[Buffer, str]
) -> tuple[SourceReport, ...]:
    """`buffers` has the name of each."""
    own, merged = defaultdict[str, set[int]](set), defaultdict[str, set[int]](set)
    for number, step in enumerate(steps):
        for found, names in ((own, step.nodes), (merged, step.absorbed)):
            for name in names:
                found[name].add(number)

    fates, places = list[Fate](), list[set[int]]()
    for source in sources:
        # The parts of a node come before it.
        inner = {step for part in source.parts if part < len(places) for step in places[part]}
        fate, place = _fate(source, own[source.name] | inner, merged[source.name])
        fates.append(fate)
        places.append(place)

    users = [set[int]() for _ in sources]
    for number, source in reversed([*enumerate(sources)]):
        for maker in source.reads:
            users[maker] = _first([*users[maker], *(places[number] or users[number])])
    # A view that only an output shows leads to the kernel that writes its elements.
    for number, source in enumerate(sources):
        if fates[number] == "view" and not users[number]:
            users[number] = _first(step for maker in source.reads for step in places[maker] or users[maker])

    homes = {tensor: name for buffer, name in buffers.items() if buffer.home != "weight" for tensor in buffer.tensors}
    return tuple(
        SourceReport(
            source.name,
            source.operator,
            fate,
            tuple(sorted(place or used)),
            tuple((tensor, homes.get((source.name, tensor))) for tensor in source.tensors),
        )
        for source, fate, place, used in zip(sources, fates, places, users, strict=True)
    )


def _fate(source: Source, own: set[int], merged: set[int]) -> tuple[Fate, set[int]]:
    """With the steps that do its work."""
    if source.role in ("given", "dead"):
        return source.role, set()
    if own:
        return "computed", own
    if source.role == "work":
        return ("merged", merged) if merged else ("removed", set())
    return source.role, set()


def _first(steps: Iterable[int]) -> set[int]:
    return set(sorted(set(steps))[:_MOST_USERS])
