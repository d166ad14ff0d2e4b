"""Applying a user's schedule to a nest, and writing a nest out for people."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.errors import OptionError, suggest
from graphkiln.format.schedule import Schedule
from graphkiln.fusion.nest import Nest, Term
from graphkiln.symbolic import Dim, Symbol


def axis_name(axis: Symbol) -> str:
    # The mark keeps axes apart from the model's own symbols, and means nothing to a reader.
    return axis.name.removeprefix("#")


def tileable(nest: Nest) -> tuple[Symbol, ...]:
    """The axes at which tiles can be cut. A reduction is cut by its shape alone, so that its sums never change."""
    return nest.kept[-1:] if nest.reduced else nest.axes[-2:]


def apply_schedule(nest: Nest, schedule: Schedule) -> Nest:
    axes = {axis_name(axis): axis for axis in nest.axes}

    def refuse(reason: str) -> OptionError:
        return OptionError(f"the schedule of group {schedule.group!r} is illegal: {reason}")

    for name in (*schedule.order, *filter(None, [schedule.tile])):
        if name not in axes:
            raise refuse(f"the group has no axis {name!r}. {suggest(name, axes)}")
    if sorted(schedule.order) != sorted(axes):
        raise refuse(f"the order must name each of {', '.join(axes)} exactly once")
    nest = replace(nest, axes=tuple(axes[name] for name in schedule.order), tile=axes.get(schedule.tile or ""))
    runs = [(reduced, len(list(run))) for reduced, run in groupby(nest.axes, nest.reduced.__contains__)]
    if sum(reduced for reduced, _ in runs) > 1:
        raise refuse("a kept axis lies between reduced ones, so a sum would be used before it is complete")
    if nest.reduced and runs[-1] > (False, 1) and not runs[-1][0]:
        raise refuse("only one kept axis can lie inside the reduced ones, since its totals are held in one tile")
    if nest.tile and nest.tile not in tileable(nest):
        allowed = " or ".join(map(axis_name, tileable(nest))) or "no axis"
        raise refuse(f"in this order tiles can be cut at {allowed}, not at {schedule.tile}")
    return nest


def listing(nest: Nest) -> tuple[str, ...]:
    """The axes, and each term with its execution condition."""
    loops = (f"{axis_name(a)} < {_text(sym.extent(a))}{' reduced' * (a in nest.reduced)}" for a in nest.axes)
    lines = ["for " + ", ".join(loops)] if nest.axes else []
    for number, (term, depends) in enumerate(zip(nest.terms, nest.depends)):
        along = ", ".join(axis_name(axis) for axis in nest.axes if axis in depends)
        condition = (
            "every iteration" if len(depends) == len(nest.axes) else f"once for each {along}" if along else "once"
        )
        lines.append(f"t{number} = {_term(term)}  [{condition}]")
    return (*lines, *(f"buffer{store.operand}[{_text(store.offset)}] = t{store.term}" for store in nest.stores))


def _text(dim: Dim) -> str:
    return str(dim).replace("#", "")


def _term(term: Term) -> str:
    args = ", ".join(f"t{arg}" for arg in term.args)
    match term.kind:
        case "number":
            return str(np.frombuffer(term.detail, term.dtype.numpy)[0])
        case "index":
            return _text(term.dims[0])
        case "load":
            return f"buffer{term.detail}[{_text(term.dims[0])}]"
        case "pick":
            return f"{term.detail} = checked({args})"
        case "choose":
            return f"piece of ({args}) at {_text(term.dims[0])}"
    return {"apply": f"{term.detail}({args})", "reduce": f"reduce {term.detail}({args})"}.get(
        term.kind, f"{term.dtype}({args or 'accumulator'})"
    )
