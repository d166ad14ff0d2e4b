"""Ending a whole MPI job when this process fails. Left alone, the other ranks would wait for it for ever."""

import os
import sys
import time
from contextlib import suppress
from functools import cache
from types import TracebackType


def launched_ranks() -> int:
    """How many processes mpiexec says it has started, or 0."""
    sizes = (os.environ.get(name, "") for name in ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"))
    return max(int(size) if size.isdecimal() else 0 for size in sizes)


@cache
def end_job_on_exceptions() -> None:
    previous, pid = sys.excepthook, os.getpid()

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if os.getpid() == pid:
            end_job(f"failed with {kind.__name__}: {error}")

    sys.excepthook = hook


def end_job(what_happened: str) -> None:
    from graphkiln.runtime.platform.threads import die_by_signal

    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_finalized():
        return
    world = mpi.COMM_WORLD if mpi and mpi.Is_initialized() else None
    rank = os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK", "?")) if world is None else world.Get_rank()
    with suppress(OSError, ValueError):
        print(f"graphkiln: ending the job, since rank {rank} {what_happened}", file=sys.stderr, flush=True)
        sys.stdout.flush()
    # The launcher drops any output that it has yet to pass on.
    time.sleep(0.2)
    if world is not None:
        world.Abort(1)
    # Before MPI has started, MPICH's launcher overlooks an exit status. It ends the job only for a signal.
    die_by_signal()


def guard_launched_job() -> None:
    """From the first compile or load on, since a rank may fail before it has made its executor."""
    if launched_ranks() > 1:
        end_job_on_exceptions()
