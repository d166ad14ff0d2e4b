"""Users' own operators. Their functions work on traced arrays, so nothing of the graph's insides becomes public."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any, TypeVar

import numpy as np

from graphkiln import ops
from graphkiln.base.calls import explain_calls
from graphkiln.base.dtypes import DType
from graphkiln.base.errors import ModelError, OptionError, suggest
from graphkiln.frontends.common.adapters import OVERRIDES, Mode
from graphkiln.frontends.jit.array import Traced, record
from graphkiln.frontends.jit.operands import Like, element_type, tensor
from graphkiln.frontends.jit.tape import Tape
from graphkiln.graph import Type, Value
from graphkiln.ops.primitives.user_kernels import UserKernel, blaming, sizes_from
from graphkiln.symbolic import Expr

F = TypeVar("F", bound=Callable[..., Any])


@explain_calls
def register_op(frontend: str, name: str, *, domain: str = "", mode: Mode | None = None) -> Callable[[F], F]:
    """A decorator that makes a function the meaning of an operator, in every later compilation.

    `frontend` is "onnx", "mindir" or "torch". docs/extending.md is the guide.
    """
    key = _key(frontend, name, domain, mode)

    def register(function: F) -> F:
        try:
            OVERRIDES[frontend][key] = UserAdapter(function, inspect.signature(function))
        except (TypeError, ValueError):
            raise OptionError(f"register_op takes a Python function for {name!r}, not {function!r}") from None
        return function

    return register


@explain_calls
def unregister_op(frontend: str, name: str, *, domain: str = "", mode: Mode | None = None) -> None:
    """Undo `register_op` with the same arguments. A built-in operator of that name comes back."""
    key = _key(frontend, name, domain, mode)
    if OVERRIDES[frontend].pop(key, None) is None:
        in_mode = f" in {mode} mode" if mode else ""
        raise OptionError(f"nothing is registered for {key[0]!r} of {frontend}{in_mode}")


def _key(frontend: str, name: str, domain: str, mode: Mode | None) -> tuple[str, Mode | None]:
    if not isinstance(frontend, str) or frontend not in OVERRIDES:
        raise OptionError(f"there is no front end {frontend!r}. {suggest(frontend, OVERRIDES)}")
    if not name or not isinstance(name, str):
        raise OptionError(f"an operator's name is a string that is not empty, not {name!r}")
    if not isinstance(domain, str) or (domain and frontend != "onnx"):
        raise OptionError(f"domain= takes a string, and only for ONNX: {domain!r} cannot be one for {frontend}")
    if mode not in (None, "inference", "training"):
        raise OptionError(f"mode= is 'inference' or 'training', not {mode!r}")
    if frontend == "onnx":
        if mode:
            raise OptionError("ONNX has no modes. Let the function look at the node's attributes.")
        return onnx_name(domain, name), None
    if frontend == "torch" and "." not in (name := name.replace("::", ".")):
        raise OptionError(f"a PyTorch operator is named with its library, as in 'mylib.{name}'")
    return name, mode


def onnx_name(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


@dataclass(frozen=True, eq=False)
class UserAdapter:
    function: Callable[..., Any]
    signature: inspect.Signature

    def names(self, keyword: str) -> bool:
        """Whether the function has a parameter that this keyword can fill."""
        parameter = self.signature.parameters.get(keyword)
        return parameter is not None and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)

    def takes(self, keyword: str) -> bool:
        return self.names(keyword) or any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())

    def has_place(self, position: int) -> bool:
        kinds = [p.kind for p in self.signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        return position < len(kinds) or inspect.Parameter.VAR_POSITIONAL in kinds

    def __call__(self, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Any:
        """A Value, or a tuple of results."""
        tape = Tape(labels=False)
        args, kwargs = _lend(tape, tuple(inputs)), {name: _lend(tape, x) for name, x in attributes.items()}
        try:
            self.signature.bind(*args, **kwargs)
        except TypeError as error:
            given = f"{len(args)} input{'s' * (len(args) != 1)} and the attributes {list(kwargs)}"
            raise ModelError(f"its {given} do not fit the registered function {self.signature}: {error}") from None
        with blaming(self.function):
            return _take_back(tape, self.function(*args, **kwargs))


def _lend(tape: Tape, x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(_lend(tape, item) for item in x)
    return Traced(tape.slot(x)) if isinstance(x, Value) else x.numpy if isinstance(x, DType) else x


def _take_back(tape: Tape, x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(_take_back(tape, item) for item in x)
    if isinstance(x, Traced):
        return tape.read(x).value
    if not isinstance(x, np.ndarray | np.generic | Expr):
        raise ModelError(f"the registered function must return arrays, not {type(x).__name__}")
    return tensor(x) if isinstance(x, Expr) else ops.constant(np.array(x))


@explain_calls
def call_kernel(
    emit: Callable[..., object],
    inputs: Sequence[Any],
    outputs: Sequence[tuple[Any, Any]],
    *,
    reference: Callable[..., Any] | None = None,
    checked: bool = True,
) -> Any:
    """Apply the kernel that `emit(k, *inputs, *outputs)` builds to traced arrays. Each output is (dtype, shape).

    It gives an array, or a tuple of them if there are several outputs. docs/extending.md is the guide.
    """
    if not callable(emit) or not (reference is None or callable(reference)):
        raise ModelError("call_kernel takes functions as `emit` and `reference`")
    if not isinstance(inputs, list | tuple) or not (traced := [x for x in inputs if isinstance(x, Traced)]):
        raise ModelError(
            "call_kernel takes a list of inputs, of which at least one is traced. "
            "Call it under gk.jit, on the values of a gk.Graph, or in a function given to register_op."
        )
    try:
        types = [(element_type(dtype), sizes_from(shape)) for dtype, shape in outputs]
    except (TypeError, ValueError):
        types = []
    if not types:
        raise ModelError(f"call_kernel takes a list of (dtype, shape) as its outputs, not {outputs!r}")
    arguments = _bound_now(emit), inputs, types, _bound_now(reference), checked
    results = record(traced[0]._slot.tape, "kernel", _apply_kernel, arguments, {})
    return results[0] if len(types) == 1 else results


def _bound_now(function: Any, depth: int = 8) -> Any:
    """A copy that keeps the present values of its variables. It is called later, when a loop has moved them on."""
    if not isinstance(function, FunctionType) or not depth:
        return function
    cells = []
    for cell in function.__closure__ or ():
        try:
            cells.append(CellType(_bound_now(cell.cell_contents, depth - 1)))
        except ValueError:  # not assigned yet
            cells.append(cell)
    copy = FunctionType(function.__code__, dict(function.__globals__), None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _apply_kernel(emit: Any, inputs: Like, types: Any, reference: Any, checked: bool) -> tuple[Value, ...]:
    op = UserKernel(emit, tuple(Type(dtype, shape) for dtype, shape in types), reference, bool(checked))
    return ops.apply_many(op, *map(tensor, inputs))
