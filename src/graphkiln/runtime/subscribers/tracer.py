"""A line of text for each event."""

import sys
from typing import TextIO

from graphkiln.base.calls import explain_calls
from graphkiln.base.errors import OptionError
from graphkiln.runtime.subscribers.events import KernelEvent, ModelEvent, Subscriber, Tensors


@explain_calls
class Tracer(Subscriber):
    """Writes to `file`, or to standard error. Each line is flushed, so the last shows where a run hangs."""

    def __init__(self, file: TextIO | None = None) -> None:
        if file is not None and not all(hasattr(file, name) for name in ("write", "flush")):
            raise OptionError(f"a Tracer writes to an open text file, not to {file!r}")
        self._file = file

    def on_model_start(self, event: ModelEvent) -> None:
        self._write(f"run start: {_listed(event.inputs)}")

    def on_kernel_start(self, event: KernelEvent) -> None:
        self._write(f"  stream {event.stream} {event} start: {_listed(event.inputs)}")

    def on_kernel_end(self, event: KernelEvent) -> None:
        took = f"{event.nanoseconds / 1e3:.1f} us"
        self._write(f"  stream {event.stream} step {event.step} end after {took}: {_listed(event.outputs)}")

    def on_model_end(self, event: ModelEvent) -> None:
        self._write(f"run end: {_listed(event.outputs)}" if event.error is None else f"run failed: {event.error!r}")

    def _write(self, line: str) -> None:
        file = self._file or sys.stderr
        file.write(line + "\n")  # in one piece, since streams write at once
        file.flush()


def _listed(tensors: Tensors) -> str:
    return ", ".join(f"{x.name!r} {x.dtype.name}{list(x.shape)}" for x in tensors)
