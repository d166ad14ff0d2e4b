"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from graphkiln.cli.options import AnyModel, AsJson, Inputs, Threads, with_compile_options
from graphkiln.cli.syntax import parse_inputs
from graphkiln.cli.terminal import compile_progress, print_json, print_line
from graphkiln.tools.arrays import read_feed
from graphkiln.tools.models import Options, check_destination
from graphkiln.tools.pictures import is_picture


@with_compile_options
def report(
    path: AnyModel,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.html", help="The page to write.")],
    options: Options,
    inputs: Inputs = None,
    threads: Threads = None,
    no_profile: Annotated[bool, typer.Option("--no-profile", help="Do not run the model.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write one offline page with the graph, the memory map, the streams and the profile."""
    from graphkiln.tools.report import write_report  # no other command needs it

    files = parse_inputs(inputs or [])
    check_destination(output)
    pictures = [(name, file) for name, file in files if is_picture(file)]
    feed = read_feed(file for file in files if file not in pictures) if files else None
    with compile_progress() as progress:
        found = write_report(
            path, output, feed, options, pictures=pictures, threads=threads, profile=not no_profile, progress=progress
        )
    if as_json:
        print_json(found)
        return
    print_line(f"Wrote {output}. Open it in a browser.")
    if found.no_profile and not no_profile:
        print_line(f"The page has no profile. {found.no_profile}", "yellow")
