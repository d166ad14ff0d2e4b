"""The `graphkiln` command."""

from collections.abc import Sequence

from graphkiln.base.errors import KilnError
from graphkiln.cli.commands import app
from graphkiln.cli.terminal import print_error


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 if it worked, 1 for a KilnError, 2 for arguments that cannot be read."""
    try:
        app(arguments, prog_name="graphkiln")
    except KilnError as error:
        print_error(str(error))
        raise SystemExit(1) from None
