"""Writing the tensors of a run to files."""

import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from graphkiln.base.calls import explain_calls
from graphkiln.base.dtypes import dtype_of
from graphkiln.base.errors import FileError, OptionError
from graphkiln.runtime.platform.files import local_path
from graphkiln.runtime.subscribers.events import KernelEvent, ModelEvent, Subscriber, Tensors

_LONGEST_NAME = 80


@contextmanager
def _adding(path: Path, mode: Literal["xb", "ab"]) -> Iterator[BinaryIO]:
    """A file to add to, which a failure puts back as it was. An atomic write would wait for the disk each time."""
    file = path.open(mode)
    before = file.tell()
    try:
        with file:
            yield file
    except BaseException:
        os.truncate(path, before) if before else path.unlink()
        raise


@explain_calls
class TensorDumper(Subscriber):
    """Gives each run a new folder, with its inputs, its outputs, and the results of the kernels that `when` accepts."""

    def __init__(self, folder: str | os.PathLike[str], when: Callable[[KernelEvent], object] | None = None) -> None:
        if not isinstance(folder, str | os.PathLike) or "\0" in str(folder):
            raise OptionError(f"a TensorDumper needs the path of a folder, not {folder!r}")
        if when is not None and not callable(when):
            raise OptionError(f"when= takes a function of a kernel's event, not {when!r}")
        self._root = self._folder = Path(local_path(folder)).absolute()
        self._when, self._runs, self._files, self._lock = when, 0, 0, threading.Lock()

    def on_model_start(self, event: ModelEvent) -> None:
        with self._writing():
            self._root.mkdir(parents=True, exist_ok=True)
            while True:
                self._folder, self._runs, self._files = self._root / f"run-{self._runs:04}", self._runs + 1, 0
                with suppress(FileExistsError):
                    self._folder.mkdir()
                    break
        self._dump("input", event.inputs)

    def on_kernel_end(self, event: KernelEvent) -> None:
        if self._when is None or self._when(event):
            self._dump(f"step{event.step}", event.outputs, step=event.step, nodes=event.nodes)

    def on_model_end(self, event: ModelEvent) -> None:
        self._dump("output", event.outputs)

    def _dump(self, role: str, tensors: Tensors, **details: object) -> None:
        for tensor in tensors:
            # The count keeps apart equal names, names that become equal here, and the rounds of a loop.
            plain = re.sub(r"[^A-Za-z0-9_-]+", "_", tensor.name)[-_LONGEST_NAME:]
            with self._writing():
                name, self._files = f"{self._files:05}-{role}-{plain}.npy", self._files + 1
                entry = {"file": name, "name": tensor.name, "dtype": tensor.dtype.name, "shape": tensor.shape}
                with _adding(self._folder / name, "xb") as file:
                    # .npy has no code for a type such as bfloat16.
                    np.save(file, tensor.array.astype(dtype_of(tensor.dtype).wide.numpy, copy=False))
                with _adding(self._folder / "index.jsonl", "ab") as index:
                    index.write(json.dumps(entry | details).encode() + b"\n")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except OSError as error:
            raise FileError(f"cannot dump tensors in {self._root}: {error.strerror or error}") from error
