"""The `graphkiln` command."""

import io
import sys
from collections.abc import Sequence

from graphkiln.base.errors import KilnError
from graphkiln.cli.commands import app
from graphkiln.cli.terminal import print_error


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 if it worked, 1 for a KilnError, 2 for arguments that cannot be read."""
    # A name from a model may not be writable in the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="graphkiln")
    except KilnError as error:
        print_error(str(error))
        raise SystemExit(1) from None
