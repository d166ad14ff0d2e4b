"""What an ONNX model says of itself, which the compile cache keeps so that a program can start without reading it."""

from graphkiln.base.records import record


@record
class Size:
    """A number, a name, or neither. Its `denotation` says what the axis is for, such as DATA_BATCH."""

    value: int | None
    name: str
    denotation: str


@record
class Argument:
    """An input or output. Its `type` is as in "seq(tensor(float))", and `sizes` are those of its tensors."""

    name: str
    type: str
    sizes: tuple[Size, ...] | None
    has_default: bool = False

    @property
    def shape(self) -> list[int | str | None]:
        return [n.value if n.value is not None else n.name or None for n in self.sizes or ()]


@record
class Interface:
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    has_external_data: bool
    producer_name: str
    domain: str
    version: int
    description: str
    graph_name: str
    graph_description: str
    metadata: tuple[tuple[str, str], ...]
