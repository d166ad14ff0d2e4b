"""The arguments and options that commands share. A new compile option needs only its lines in `_compile_options`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from graphkiln.cli.syntax import (
    parse_constants,
    parse_dims,
    parse_gears,
    parse_pairs,
    parse_pins,
    parse_pools,
    parse_shapes,
)
from graphkiln.tools.models import Options

AnyModel = Annotated[Path, typer.Argument(metavar="MODEL", help="A .kiln file, or a source model to compile first.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", metavar="[NAME=]FILE", help="An .npz, .npy or picture file. May be repeated."),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Threads to run on. The default is one for each core.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def _option(flag: str, text: str, metavar: str | None = None) -> Any:
    return typer.Option(flag, help=text, metavar=metavar, rich_help_panel="Compile options")


Shapes = Annotated[
    list[str] | None, _option("--shape", "Fix an input's shape: x=1,3,224,224 or x=batch,128.", "[NAME=]SIZES")
]
Dims = Annotated[list[str] | None, _option("--dim", "Fix a symbol, or bound it: seq=128 or seq=1:512.", "NAME=SIZE")]
Constants = Annotated[
    list[str] | None, _option("--constant", "Fix an input's value, as JSON or an .npy file.", "NAME=VALUE")
]


def _compile_options(
    shape: Shapes = None,
    dim: Dims = None,
    gear: Annotated[
        list[str] | None, _option("--gear", "Also compile a variant for these sizes: batch=1,seq=32.", "NAME=SIZE,...")
    ] = None,
    constant: Constants = None,
    precision: Annotated[
        str | None, _option("--precision", "f32 (the default), or bf16 for weights and products.", "NAME")
    ] = None,
    target: Annotated[
        list[str] | None,
        _option("--target", "native (the default), x86-64-v3, x86-64-v4, aarch64 and others. May be repeated.", "NAME"),
    ] = None,
    strided: Annotated[
        list[str] | None, _option("--strided", "Read an input in place, through its strides.", "NAME")
    ] = None,
    mapped: Annotated[list[str] | None, _option("--mapped", "An input lies in slow mapped memory.", "NAME")] = None,
    schedules: Annotated[Path | None, _option("--schedules", "Loop orders for fused groups, as JSON.", "FILE")] = None,
    aipp: Annotated[Path | None, _option("--aipp", "Take raw frames, as an AIPP file describes.", "FILE")] = None,
    streams: Annotated[int | None, _option("--streams", "How many streams independent branches may use.", "N")] = None,
    priority: Annotated[
        str | None, _option("--priority", "What to order kernels for: speed (the default) or memory.", "NAME")
    ] = None,
    memory_limit: Annotated[int | None, _option("--memory-limit", "Fail if the arena needs more.", "BYTES")] = None,
    in_place: Annotated[
        list[str] | None, _option("--in-place", "Let an output be given an input's address.", "INPUT=OUTPUT")
    ] = None,
    donate: Annotated[list[str] | None, _option("--donate", "Let runs write over an input.", "NAME")] = None,
    borrow_outputs: Annotated[bool, _option("--borrow-outputs", "Keep temporaries in unwritten outputs.")] = False,
    no_reuse: Annotated[list[str] | None, _option("--no-reuse", "Give a node's result its own memory.", "NODE")] = None,
    pool: Annotated[list[str] | None, _option("--pool", "Put a node's result in a named arena.", "NAME=NODE")] = None,
    pin: Annotated[list[str] | None, _option("--pin", "Put a node's result at a fixed offset.", "NODE=OFFSET")] = None,
    tune: Annotated[bool, _option("--tune", "Time a few forms of each heavy kernel, and keep the best.")] = False,
    no_fuse: Annotated[bool, _option("--no-fuse", "Do not fuse operators, to find faults.")] = False,
    no_reuse_memory: Annotated[bool, _option("--no-reuse-memory", "Give each tensor its own memory.")] = False,
    variables: Annotated[bool, _option("--variables", "Make parameters and buffers variables.")] = False,
    checked: Annotated[bool, _option("--checked", "Check the bounds of every access. Slow.")] = False,
    dump_ir: Annotated[Path | None, _option("--dump-ir", "Write every stage, down to assembly, there.", "DIR")] = None,
    no_cache: Annotated[bool, _option("--no-cache", "Neither read nor fill the compile cache.")] = False,
) -> Options:
    """The keyword arguments of `compile` that were asked for. The others keep their defaults."""
    values = {
        "shapes": parse_shapes(shape) if shape else None,
        "dims": parse_dims(dim) if dim else None,
        "gears": parse_gears(gear) if gear else None,
        "constants": parse_constants(constant) if constant else None,
        "precision": precision,
        "target": target or None,
        "strided": strided or None,
        "mapped": mapped or None,
        "schedules": schedules,
        "image_inputs": aipp,
        "streams": streams,
        "priority": priority,
        "memory_limit": memory_limit,
        "in_place": parse_pairs(in_place) if in_place else None,
        "donate": donate or None,
        "borrow_outputs": True if borrow_outputs else None,
        "no_reuse": no_reuse or None,
        "pools": parse_pools(pool) if pool else None,
        "pins": parse_pins(pin) if pin else None,
        "tune": True if tune else None,
        "fuse": False if no_fuse else None,
        "reuse_memory": False if no_reuse_memory else None,
        "variables": True if variables else None,
        "checked": True if checked else None,
        "dump_ir": dump_ir,
        "cache": False if no_cache else None,
    }
    return {name: value for name, value in values.items() if value is not None}


def with_compile_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer every compile option in place of the command's `options` parameter, and gather them into it."""
    shared = inspect.signature(_compile_options).parameters
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "options"]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *shared.values())]

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        options = _compile_options(**{name: arguments.pop(name) for name in shared})
        command(options=options, **arguments)

    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gather
