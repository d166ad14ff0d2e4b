"""The public interface, a line for each thing that a program may rely on. Run this file to write the snapshot again."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer

import graphkiln as gk
from graphkiln import onnx_backend, ort, torch_backend
from graphkiln.cli.commands import app

SNAPSHOT = Path(__file__).with_suffix(".txt")
NOT_CALLED = ("gk.Allocator", "gk.Model", "gk.TensorSpec", "onnx_backend.PreparedModel")
# Classes that users get and never name, by the module that has them today.
RETURNED = {
    "compiler.check": ["Verdict"],
    "compiler.jit": ["Jitted"],
    "format.description": ["Memory", "Pool"],
    "frontends.common.findings": ["Problem"],
    "generation.tokens": ["Generation", "Token"],
    "runtime.core.frames": ["ImageSpec"],
    "runtime.core.compiled": ["ModelDescription"],
    "runtime.training.progress": ["Progress"],
    "runtime.subscribers.detector": ["Finding"],
    "runtime.subscribers.events": ["KernelEvent", "ModelEvent", "Span", "Tensor"],
    "runtime.subscribers.profiler": ["KernelTime"],
    "tools.buffers": ["BufferPlan"],
}


def call(function):
    """Without annotations. Each keyword has a line of its own, so that a new one changes no other."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    yield str(inspect.Signature([p for p in parameters if p.kind is not p.KEYWORD_ONLY and p.name != "self"]))
    yield from (f"(*, {p})" for p in parameters if p.kind is p.KEYWORD_ONLY)


def members(name, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    inherited = (member for base in kind.__mro__ if base.__module__.startswith("graphkiln") for member in vars(base))
    for member in (member for member in {*fields, *inherited} if not member.startswith("_")):
        found = getattr(kind, member, None)
        yield from (f"{name}.{member}{part}" for part in (call(found) if inspect.isfunction(found) else [""]))


def python_lines():
    named = {f"gk.{name}": getattr(gk, name) for name in gk.__all__}
    named |= {f"onnx_backend.{name}": getattr(onnx_backend, name) for name in onnx_backend.__all__}
    named |= {f"torch_backend.{name}": getattr(torch_backend, name) for name in torch_backend.__all__}
    yield from (f"ort.{name}" for name in ort.__all__)  # Their signatures are tested against ONNX Runtime.
    for name, thing in named.items():
        if inspect.isclass(thing) and issubclass(thing, Exception):
            yield from (f"{name} is a {base.__name__}" for base in thing.__bases__)
            continue
        yield from (name + part for part in ([""] if name in NOT_CALLED else call(thing)))
        yield from members(name, thing) if inspect.isclass(thing) else ()
    for module, names in RETURNED.items():
        for name in names:
            yield from members(name, getattr(import_module(f"graphkiln.{module}"), name))


def command_lines():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            flags = parameter.opts if parameter.param_type_name == "option" else [parameter.metavar]
            yield from (f"graphkiln {name} {flag}" for flag in flags)


def lines():
    return sorted({*python_lines(), *command_lines()})


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()))
