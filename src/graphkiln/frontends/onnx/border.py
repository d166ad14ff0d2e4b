"""A model's inputs and outputs, and the tensors that stand for those which are sequences, maps or optionals."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from graphkiln import ops
from graphkiln.base.dtypes import BOOL, I64, U8
from graphkiln.base.errors import ModelError, OptionError, UnsupportedError, within
from graphkiln.format.description import Container
from graphkiln.frontends.common.signature import Declared, Signature
from graphkiln.frontends.onnx.standard import TypeProto
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.control import lists
from graphkiln.ops.control.items import Item, Listed, Map, Maybe, Pattern, Table, tensors_in
from graphkiln.ops.control.measured_sizes import END, HEAP
from graphkiln.ops.control.region_values import form_of
from graphkiln.ops.primitives.checks import checked


@dataclass(frozen=True)
class Input:
    """An input, and the tensors that stand for it. `element` describes the tensors of a table."""

    container: Container
    parts: Sequence[Declared]
    element: Pattern | None = None


def declare(name: str, type_: TypeProto) -> Declared:
    if (kind := type_.WhichOneof("value")) is None:
        raise ModelError("it has no type")
    if kind != "tensor_type":
        raise UnsupportedError(f"the {kind.replace('_', ' ')} is not supported here")
    tensor = type_.tensor_type
    sizes = (n.dim_value if n.HasField("dim_value") else str(n.dim_param) for n in tensor.shape.dim)
    # Exporters write -1 or "?" for sizes that are unknown, and that need not equal one another.
    shape = tuple(None if (n < 0 if isinstance(n, int) else n in ("", "?")) else n for n in sizes)
    return Declared(name, element_type(tensor.elem_type), shape if tensor.HasField("shape") else None)


def declare_input(name: str, type_: TypeProto, signature: Signature) -> Input:
    """For a sequence, `shapes=` may give the shape of all its tensors, or of each as "name[0]" and so on."""
    with within(f"input {name!r}"):
        if not name or not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
            raise ModelError("that is not a valid name")
        if optional := type_.HasField("optional_type"):
            type_ = type_.optional_type.elem_type
        present = [Declared(f"{name}[present]", BOOL, ())] * optional

        def made_of(kind: str, parts: Sequence[Declared], element: Pattern | None = None) -> Input:
            ports = tuple(x.name for x in (*present, *parts))
            container = Container(name, kind, ports, optional, element and element.dtype)  # type: ignore[arg-type]
            return Input(container, [*present, *parts], element)

        if type_.HasField("map_type") and not optional:
            dtypes = element_type(type_.map_type.key_type), declare(name, type_.map_type.value_type).dtype
            parts = (Declared(f"{name}[{x}]", t, (f"{name}.length",)) for x, t in zip(("keys", "values"), dtypes))
            return made_of("map", list(parts))
        if not type_.HasField("sequence_type"):
            return made_of("tensor", [_unnamed(declare(name, type_)) if optional else declare(name, type_)])
        each = _unnamed(declare(name, type_.sequence_type.elem_type))
        if listed := _numbered(name, {*signature.shapes, *signature.constants}):
            return made_of("listed", [replace(each, name=part, shape=None) for part in listed])
        if not isinstance(shape := signature.shapes.get(name, each.shape), list | tuple):
            raise OptionError(f"the model does not give the rank of the tensors of {name!r}. Give it with shapes=.")
        rows, heap = Declared(f"{name}[rows]", I64, (None, 1 + len(shape))), Declared(f"{name}[heap]", U8, (None,))
        return made_of("table", [rows, heap], Pattern(each.dtype, tuple(map(_fixed, shape))))


def _fixed(size: object) -> int | None:
    return size if isinstance(size, int) else None


def _unnamed(x: Declared) -> Declared:
    """The tensors of a sequence share no sizes with others, and nor does the stand-in for an empty optional."""
    return replace(x, shape=x.shape and tuple(map(_fixed, x.shape)))


def _numbered(name: str, known: Collection[str]) -> list[str]:
    found: list[str] = []
    while (part := f"{name}[{len(found)}]") in known:
        found.append(part)
    return found


def item_of(x: Input, bound: Mapping[str, Value]) -> Item:
    tensors, content = [bound[name] for name in x.container.ports[x.container.optional :]], x.container.kind
    if content == "map":
        return Map(*tensors)
    item = _table(x.element, *tensors) if x.element else Listed(tensors[0].dtype, (*tensors,))
    whole = tensors[0] if content == "tensor" else item
    return Maybe(bound[x.container.ports[0]], whole) if x.container.optional else whole


def _table(element: Pattern, rows: Value, heap: Value) -> Table:
    positions, *sizes = ops.split(rows, 1, [1] * len((0, *(element.shape or ()))))
    positions += ops.put(HEAP, END, heap)
    for axis, (given, wanted) in enumerate(zip(sizes, element.shape or ())):
        if wanted is not None:
            wrong = ops.reduce("add", abs(given - wanted), keepdims=False)
            positions = checked(positions, ops.equal(wrong, 0), f"axis {axis} of each tensor must have size {wanted}")
    return Table(element, ops.concat([positions, *sizes], 1))


def flatten_output(name: str, y: Item, scope: ops.Scope) -> tuple[Container, dict[str, Value]]:
    """A table comes with the heap that it points into."""
    if isinstance(y, Value):
        return Container(name, "tensor", (name,)), {name: y}
    content = y.content if isinstance(y, Maybe) else y
    heaps = [lists.heap_of(scope, content)] if isinstance(content, Table) else []
    tensors = {f"{name}[{number}]": x for number, x in enumerate([*tensors_in([y]), *heaps])}
    if isinstance(y, Map):
        return Container(name, "maps" if y.values.rank > 1 else "map", (*tensors,)), tensors
    form, dtype = form_of(y), content.dtype if isinstance(content, Table) else None
    return Container(name, form.kind, (*tensors,), form.optional, dtype), tensors
