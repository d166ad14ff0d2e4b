"""The source model's nodes, for the page."""

from collections import defaultdict
from typing import Any

from graphkiln.format.description import Fate, SourceReport, Variant


def list_sources(variant: Variant) -> list[dict[str, Any]]:
    """Those that the front end recorded, and then those known only by name, such as the updates of an optimiser."""
    known, named = {source.name for source in variant.sources}, defaultdict[tuple[str, Fate], list[int]](list)
    for number, step in enumerate(variant.steps):
        for name in step.nodes:
            named[name, "computed"].append(number)
        for name in step.absorbed:
            named[name, "merged"].append(number)
    others = (SourceReport(name, "", fate, tuple(at), ()) for (name, fate), at in named.items() if name not in known)
    return [
        {"name": x.name, "operator": x.operator, "fate": x.fate, "steps": x.steps, "tensors": x.tensors}
        for x in (*variant.sources, *others)
    ]
