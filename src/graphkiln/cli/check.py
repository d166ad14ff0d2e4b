"""The `check` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphkiln.base.errors import OptionError
from graphkiln.cli.options import AsJson
from graphkiln.cli.terminal import print_json, print_line
from graphkiln.tools.models import Options, is_compiled, refuse_language_source

if TYPE_CHECKING:
    from graphkiln.compiler.check import Verdict

_TITLES = {
    "opset": "Unsupported opset",
    "operator": "Unsupported operators",
    "type": "Unsupported element types",
    "attribute": "Unsupported attributes",
    "other": "Other problems",
}


def check(
    source: Annotated[Path, typer.Argument(metavar="MODEL", help="The source model.")],
    options: Options,
    as_json: AsJson = False,
) -> None:
    """List every unsupported operator, type and attribute, without compiling or reading the weights."""
    if is_compiled(source):
        raise OptionError(
            f"{source} is a .kiln file, so it is already compiled. `graphkiln inspect` describes it, and "
            "`graphkiln verify` tests its checksums. Give `check` the model that it came from."
        )
    refuse_language_source(source, "check", "`graphkiln compile` names whatever in one is not supported.")
    from graphkiln.compiler.check import check  # here, so that commands on a .kiln file never load the compiler

    verdict = check(source, **options)
    if as_json:
        print_json(verdict)
    else:
        _print_verdict(source, verdict)
    raise typer.Exit(0 if verdict.supported else 1)


def _print_verdict(source: Path, verdict: "Verdict") -> None:
    nodes = f"{verdict.nodes:,} node{'s' * (verdict.nodes != 1)}"
    if verdict.supported:
        print_line(f"{source} ({nodes}) uses nothing that is unsupported.", "green")
    else:
        print_line(f"{source} ({nodes}) cannot be compiled as it is.", "bold red")
    for kind, title in _TITLES.items():
        if problems := [problem for problem in verdict.problems if problem.kind == kind]:
            print_line(title, "bold")
        for problem in problems:
            print_line(f"  {problem.what.removesuffix('.')}: {problem.places}")
    if any(problem.kind == "operator" for problem in verdict.problems):
        print_line("graphkiln.register_op can supply an operator.")
    if verdict.untried:
        print_line(
            f"{verdict.untried:,} of the nodes could only be looked up, since too little is known of their inputs. "
            "Compiling may find more in those.",
            "yellow",
        )
    for note in verdict.notes:
        print_line(f"Before compiling: {note}", "yellow")
