"""What a compiled model takes, gives, runs and needs, as plain data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from graphkiln.format.description import Container, Memory, Port, Refusal, Step
from graphkiln.format.language import LanguageModel
from graphkiln.format.schedule import Schedule
from graphkiln.runtime.core.attachments import language_of
from graphkiln.runtime.core.compiled import package_of
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.core.ports import public_inputs, public_outputs
from graphkiln.symbolic import Dim

_KINDS = {"nothing": "none", "listed": "sequence", "table": "sequence", "map": "map", "maps": "sequence of maps"}


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Kernel:
    """One step of the model. A figure that depends on symbols is a formula in them."""

    group: str
    kind: str
    strategy: str
    nodes: tuple[str, ...]
    flops: int | str
    bytes_moved: int | str
    schedule: Schedule | None
    loops: tuple[str, ...]
    refusals: tuple[Refusal, ...]
    stream: int
    absorbed: tuple[str, ...]


@dataclass(frozen=True)
class Temporary:
    """A buffer, alive from one kernel to another, both included. It has no offset if the arena is laid out at entry."""

    name: str
    memory: str
    offset: int | str | None
    size: int | str
    first_step: int
    last_step: int
    streams: tuple[int, ...]
    note: str


@dataclass(frozen=True)
class Summary:
    target: str
    targets: tuple[str, ...]
    features: tuple[str, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    variables: tuple[Tensor, ...]
    bounds: dict[str, tuple[int | str, int | str]]
    kernels: tuple[Kernel, ...]
    memory: Memory
    code_bytes: int
    language: LanguageModel | None = None


def summarise(model: Model) -> Summary:
    """Describe the first variant that this processor would run, or the first of all if it can run none."""
    description = package_of(model).description
    variant, border = model._variants[0], description.border
    return Summary(
        target=variant.target,
        targets=model.description.targets,
        features=variant.features,
        inputs=_tensors(public_inputs(description), border.inputs if border else ()),
        outputs=_tensors(public_outputs(description), border.outputs if border else ()),
        variables=tuple(_tensor(variable.port) for variable in description.variables),
        bounds={s.name: (s.low or 0, _plain(s.high)) for s in description.symbols if s.high is not None},
        kernels=tuple(map(_kernel, variant.steps)),
        memory=model.memory,
        code_bytes=len(package_of(model).images[description.variants.index(variant)].code),
        language=language_of(model),
    )


def list_temporaries(model: Model) -> tuple[Temporary, ...]:
    return tuple(
        Temporary(
            row.name,
            row.memory,
            _plain(row.offset) if row.placement is None else None,
            _plain(row.size),
            row.first_step,
            row.last_step,
            row.streams,
            row.note,
        )
        for row in model._variants[0].buffers
    )


def _plain(size: Dim) -> int | str:
    return size if isinstance(size, int) else str(size)


def _tensor(port: Port) -> Tensor:
    return Tensor(port.name, port.dtype.name, tuple(map(_plain, port.shape)))


def _tensors(ports: Sequence[Port], containers: Sequence[Container]) -> tuple[Tensor, ...]:
    kinds = {x.name: _KINDS[x.kind] for x in containers if x.kind != "tensor"}
    return tuple(Tensor(x.name, kinds[x.name], ()) if x.name in kinds else _tensor(x) for x in ports)


def _kernel(step: Step) -> Kernel:
    shown = {field.name: getattr(step, field.name) for field in fields(Kernel)}
    return replace(Kernel(**shown), flops=_plain(step.flops), bytes_moved=_plain(step.bytes_moved))
