"""`IOBinding`: the inputs of a run, and the memory for its outputs, given ahead of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.ort import errors
from graphkiln.ort.values import OrtValue, content_of, numpy_type, require_cpu
from graphkiln.runtime.platform.memory import memory_at


class _Session(Protocol):
    def get_inputs(self) -> Sequence[Any]: ...

    def get_outputs(self) -> Sequence[Any]: ...

    def get_overridable_initializers(self) -> Sequence[Any]: ...


class IOBinding:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self._takes = {x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())}
        self._types = {x.name: x.type for x in session.get_outputs()}
        self._inputs: dict[str, Any] = {}
        # None for an output that gets new memory in each run.
        self._outputs: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._takes:
            raise RuntimeError(f"the model has no input {name!r}")
        self._inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, content_of(ortvalue))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif element_type is None or shape is None:
            raise ValueError("`element_type` and `shape` are needed with `buffer_ptr`")
        else:
            self._outputs[name] = OrtValue(_array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        """In the order in which they were bound."""
        return [given or self._results.get(name, OrtValue(None)) for name, given in self._outputs.items()]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [np.array(x) if x.is_tensor() else content_of(x) for x in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is no device to wait for."""

    synchronize_outputs = synchronize_inputs

    def _run(self, run: Callable[[list[str], dict[str, Any], Mapping[str, Array]], list[Any]]) -> None:
        if not self._outputs:
            raise errors.InvalidArgument("no output has been bound")
        buffers = {name: x.numpy() for name, x in self._outputs.items() if x}
        # A buffer that is also an input, as a key-value cache may be, gets a copy of its result.
        arrays = [x for x in (*self._inputs.values(), *buffers.values()) if isinstance(x, np.ndarray)]
        apart = {name: x for name, x in buffers.items() if sum(np.may_share_memory(x, y) for y in arrays) == 1}
        results = dict(zip(self._outputs, run(list(self._outputs), self._inputs, apart)))
        for name, buffer in buffers.items():
            if (result := results.pop(name)) is not buffer:
                if (getattr(result, "dtype", None), np.shape(result)) != (buffer.dtype, buffer.shape):
                    raise errors.InvalidArgument(
                        f"output {name!r} is a {self._types[name]} of shape {list(np.shape(result))}, "
                        f"and its buffer is {buffer.dtype}{list(buffer.shape)}"
                    )
                buffer[...] = result
        self._results = {name: OrtValue(x, self._types[name]) for name, x in results.items()}


def _array_at(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = numpy_type(element_type)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address or min(shape, default=0) < 0 or dtype.hasobject:
        raise RuntimeError(f"{dtype}{list(shape)} at the address {address} cannot be bound")
    return memory_at(address, size).view(dtype).reshape(shape)
