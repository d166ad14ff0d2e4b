"""The adapters of MindIR's operators, one family a file. Importing this package registers them."""

from graphkiln.frontends.mindir.operators import basics, collectives, windows

__all__ = ["basics", "collectives", "windows"]
