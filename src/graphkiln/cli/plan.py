"""The `plan` command: the memory planner alone."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphkiln.base.errors import OptionError
from graphkiln.cli.options import AsJson
from graphkiln.cli.terminal import print_json, print_line, print_table
from graphkiln.tools.models import check_destination

if TYPE_CHECKING:
    from graphkiln.tools.buffers import BufferPlan


def plan(
    source: Annotated[Path, typer.Argument(metavar="BUFFERS.csv", help="A table of id, lower, upper and size.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.csv", help="Write the rows with their offsets.")
    ] = None,
    capacity: Annotated[
        list[str] | None,
        typer.Option(metavar="[POOL=]BYTES", help="The most that an arena may take. May be repeated, by pool."),
    ] = None,
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", help="How long to search for.")] = 5.0,
    plot: Annotated[Path | None, typer.Option(metavar="OUT.svg", help="Draw offset against time.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Validate the file's own offsets instead.")] = False,
    as_json: AsJson = False,
) -> None:
    """Pack buffers with known lifetimes into a small arena."""
    from graphkiln.tools.buffers import check_buffers, plan_buffers  # no other command needs it

    if check and output:
        raise OptionError("--check only validates the offsets that the file has. Leave out -o, or --check.")
    for path in filter(None, (output, plot)):
        check_destination(path)
    limit = _parse_capacity(capacity or [])
    found = (
        check_buffers(source, capacity=limit) if check else plan_buffers(source, capacity=limit, time_limit=time_limit)
    )
    if plot:
        found.write_svg(plot)
    if output:
        found.write_csv(output)
    if as_json:
        files = {"output": output and str(output), "plot": plot and str(plot)}
        sizes = {"arena_bytes": found.arena_bytes, "lower_bound_bytes": found.lower_bound_bytes}
        print_json({**files, "buffers": len(found.offsets), **sizes, "pools": dict(found.pools), "notes": found.notes})
    else:
        title = "The offsets are valid" if check else f"Wrote {output}" if output else "Plan (save it with -o)"
        _print_plan(title, found)


def _parse_capacity(items: list[str]) -> int | dict[str, int] | None:
    from graphkiln.tools.buffers.numbers import whole_number

    by_pool = {}
    for item in items:
        pool, equals, text = item.rpartition("=")
        try:
            size = whole_number(text.strip())
        except ValueError as error:
            raise OptionError(f"--capacity takes bytes, such as 1048576, but {text!r} {error}") from None
        if not equals and len(items) == 1:
            return size
        if not equals or pool in by_pool:
            raise OptionError("give --capacity BYTES once, or --capacity POOL=BYTES once for each pool")
        by_pool[pool] = size
    return by_pool or None


def _print_plan(title: str, found: "BufferPlan") -> None:
    rows = []
    for name, pool in found.pools.items():
        bound = pool.lower_bound_bytes
        excess = f"{pool.arena_bytes / bound - 1:.2%}" if bound else "-"
        rows.append((name, f"{pool.buffers:,}", f"{pool.arena_bytes:,}", f"{bound:,}", excess, pool.outcome))
    header = ("pool", "buffers", "arena bytes", "lower bound", "excess", "outcome")
    first = 0 if any(found.pools) else 1
    print_table(title, [row[first:] for row in rows], header[first:], range(1 - first, 5 - first))
    if not rows:
        print_line(f"{title}: there are no buffers.")
    for note in found.notes:
        print_line(note, "yellow")
