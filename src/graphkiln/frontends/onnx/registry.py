"""The table of operators, and the binding of a node to the Python function that translates it.

A translation's signature is its whole declaration:

- Positional parameters are inputs, and one with a default is optional. Annotated `Value`, it is a tensor. Annotated
  `Ints`, it is the tensor's elements, known at compile time. Annotated `Shape`, or `Offsets` if they may be
  negative, the elements may be symbolic, and are measured if they come as data. Older opsets give such an input as
  an attribute of the same name, which is accepted too. Annotated `List`, it is a sequence, and `Item` is anything.
- Keyword-only parameters are attributes, annotated `int`, `float`, `str`, a `Literal`, `Ints`, `Floats`, `Array`,
  `Subgraph` or `TypeProto`. Any other attribute on a node is refused, unless it states the standard's default.
  `IntArray` and `FloatArray` give a list that may have millions of entries as an array.
- `**attributes: Unpack[SomeTypedDict]` declares attributes that several operators share. It gets those that are given.
- The keywords `opset`, `output_count` and `scope` receive the version of the node's domain, how many outputs it
  has, and the `ops.Scope` in which to measure sizes. An attribute of one of those names is declared as `opset_`.
  The keyword `decide` is for a result whose rank the feed decides: see `cases.py`.

It returns an item, usually a Value, or a sequence of them, of which the node may use fewer.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from graphkiln.base.dtypes import STRING, Array, DType
from graphkiln.base.errors import ModelError, UnsupportedError, last_resort
from graphkiln.base.once import once
from graphkiln.frontends.common.adapters import declared, load_modules
from graphkiln.frontends.common.files import Storage
from graphkiln.frontends.onnx.cases import Decide
from graphkiln.frontends.onnx.known import known_ints
from graphkiln.frontends.onnx.standard import (
    AttributeProto,
    GraphProto,
    NodeProto,
    TensorProto,
    TypeProto,
    attribute_value,
    input_types,
    whole_package,
)
from graphkiln.frontends.onnx.tensors import ELEMENT_TYPES, read_tensor
from graphkiln.graph import Value
from graphkiln.ops import Scope
from graphkiln.ops.control.items import Closure, Item, List, Pattern
from graphkiln.symbolic import Shape

# The newest version of the standard that the translations have been checked against.
NEWEST_OPSET = 29
# The keywords of a translation that are no attributes.
_FACTS = ("opset", "output_count", "scope", "decide")

# The operators that only move and compare strings, or that know them. Any other would compute with their codes.
_TAKE_STRINGS = frozenset(
    """ArrayFeatureExtractor Cast CastLike CategoryMapper CenterCropPad Compress Concat DepthToSpace Equal Expand
    ExpandDims Flatten Gather GatherElements GatherND Identity LabelEncoder Loop MurmurHash3 NonZero OneHot
    OneHotEncoder Optional OptionalGetElement OptionalHasElement Pad RegexFullMatch Reshape ReverseSequence Scan
    Scatter ScatterElements ScatterND SequenceConstruct SequenceInsert SequenceMap Shape Size Slice SpaceToDepth Split
    SplitToSequence Squeeze StringConcat StringNormalizer StringSplit TfIdfVectorizer Tile Tokenizer Transpose Trilu
    Unique Unsqueeze Where""".split()
)

Ints: TypeAlias = tuple[int, ...]
Offsets: TypeAlias = Annotated[Shape, "signed"]
Floats: TypeAlias = tuple[float, ...]
IntArray: TypeAlias = NDArray[np.int64]
FloatArray: TypeAlias = NDArray[np.float32]
Strings: TypeAlias = tuple[str, ...]
Translation: TypeAlias = Callable[..., Item | Sequence[Item]]
T = TypeVar("T", bound=Translation)


@dataclass(frozen=True)
class Subgraph(Closure):
    """A graph attribute, with the values that it captures, and what it declares of its outputs."""

    outputs: tuple[Pattern | None, ...] = ()


_ATTRIBUTE_TYPES: dict[object, tuple[int, ...]] = {
    int: (AttributeProto.INT,),
    float: (AttributeProto.FLOAT,),
    str: (AttributeProto.STRING,),
    Ints: (AttributeProto.INTS,),
    Shape: (AttributeProto.INTS,),
    Offsets: (AttributeProto.INTS,),
    Floats: (AttributeProto.FLOATS,),
    IntArray: (AttributeProto.INTS,),
    FloatArray: (AttributeProto.FLOATS,),
    Strings: (AttributeProto.STRINGS,),
    Array: (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR),
    Subgraph: (AttributeProto.GRAPH,),
    TypeProto: (AttributeProto.TYPE_PROTO,),
}


@dataclass(frozen=True)
class Operator:
    """One translation, for the opsets from `since` up to but not including `until`."""

    translation: Translation
    since: int
    until: int | None

    @once
    def parameters(self) -> dict[str, inspect.Parameter]:
        found = dict(inspect.signature(self.translation).parameters)
        for rest in [p for p in found.values() if p.kind is p.VAR_KEYWORD]:
            (group,) = get_args(found.pop(rest.name).annotation)
            for name, kind in get_type_hints(group).items():
                default = rest.empty if name in group.__required_keys__ else None
                found[name] = inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=kind)
        return found

    @once
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self.parameters.values() if p.kind is not p.KEYWORD_ONLY]

    @once
    def required_attributes(self) -> list[str]:
        return [name for name, p in self.parameters.items() if p.kind is p.KEYWORD_ONLY and p.default is p.empty]

    @once
    def float_defaults(self) -> dict[str, float]:
        """Attributes are float32, and leaving one out must mean the same as stating its default."""
        return {n: float(np.float32(p.default)) for n, p in self.parameters.items() if isinstance(p.default, float)}


_DECLARED: dict[tuple[str, str], list[Operator]] = {}


@cache
def operator_table() -> dict[tuple[str, str], list[Operator]]:
    """The translations by (domain, type), gathered from every module of `operators`."""
    load_modules("graphkiln.frontends.onnx.operators")
    return _DECLARED


def onnx_op(*op_types: str, since: int = 1, until: int | None = None, domain: str = "") -> Callable[[T], T]:
    def register(translation: T) -> T:
        for op_type in op_types:
            _DECLARED.setdefault((domain, op_type), []).append(Operator(translation, since, until))
        return declared(translation)

    return register


def canonical_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def find_operator(node: NodeProto, opset: int) -> Operator | None:
    versions = operator_table().get((canonical_domain(node.domain), node.op_type), [])
    return next((v for v in versions if v.since <= opset and (v.until is None or opset < v.until)), None)


def translate(
    node: NodeProto,
    inputs: Sequence[Item],
    opset: int,
    storage: Storage,
    scope: Scope,
    enclose: Callable[[GraphProto], Subgraph],
    decide: Decide,
) -> Sequence[Item]:
    """The values of a node whose operator is supported, at least as far as its last named output."""
    operator = find_operator(node, opset)
    assert operator is not None
    check_types(node, inputs, opset)
    output_count = max((i + 1 for i, name in enumerate(node.output) if name), default=0)
    facts = zip(_FACTS, (opset, output_count, scope, decide))
    given: dict[str, Any] = {name: fact for name, fact in facts if name in operator.parameters}
    for attribute in node.attribute:
        if (value := read_attribute(node, opset, attribute, storage)) is None:
            continue
        if _keyword(attribute) in given:
            raise ModelError(f"the attribute {attribute.name!r} is given twice")
        given[_keyword(attribute)] = enclose(value) if isinstance(value, GraphProto) else value
    positional = _bind_inputs(operator, list(inputs), given, scope)
    for name in operator.required_attributes:
        if name not in given:
            raise ModelError(f"the attribute {name.removesuffix('_')!r} is missing")
    with last_resort():
        results = operator.translation(*positional, **operator.float_defaults | given)
    results = results if isinstance(results, Sequence) else [results]
    if len(results) < output_count:
        raise ModelError(f"it has {output_count} outputs, but the operator gives {len(results)}")
    return results


def _keyword(attribute: AttributeProto) -> str:
    return f"{attribute.name}_" if attribute.name in _FACTS else str(attribute.name)


def read_attribute(node: NodeProto, opset: int, attribute: AttributeProto, storage: Storage) -> Any:
    """The value to pass to the translation, or None if the node means the same without the attribute."""
    operator = find_operator(node, opset)
    assert operator is not None
    parameter = operator.parameters.get(_keyword(attribute))
    if parameter is None or _kind(parameter) in (Value, List, Item):
        if _changes_nothing(attribute, find_schema(node, opset)):
            return None
        raise UnsupportedError(f"the attribute {attribute.name!r} is not supported")
    return _decode(attribute, _kind(parameter), storage)


def find_schema(node: NodeProto, opset: int) -> Any:
    """The standard's `OpSchema` for a node, or None."""
    defs = whole_package().defs
    try:
        return defs.get_schema(node.op_type, opset, canonical_domain(node.domain))
    except (defs.SchemaError, TypeError, UnicodeError):  # a name that is not UTF-8, or an opset beyond an int
        return None


def _changes_nothing(attribute: AttributeProto, schema: Any) -> bool:
    if schema is None or attribute.ref_attr_name or (formal := schema.attributes.get(attribute.name)) is None:
        return False
    if attribute.name == "consumed_inputs":  # the first opsets' hint about working in place
        return True
    default = formal.default_value
    return bool(0 != default.type == attribute.type and attribute_value(default) == attribute_value(attribute))


def _bind_inputs(operator: Operator, inputs: list[Item], attributes: dict[str, Any], scope: Scope) -> list[Any]:
    """The positional arguments. Those that came as attributes are taken out of `attributes`."""
    parameters = list(operator.inputs)
    # To a parameter that takes any item, None is an optional with nothing in it.
    while inputs and inputs[-1] is None and not (parameters and _kind(parameters[-1]) == Item):
        inputs.pop()
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        # Tensors come one or more at a time, and items may be none.
        variadic = parameters.pop()
        parameters += [variadic] * max(len(inputs) - len(parameters), _kind(variadic) != Item)
    if len(inputs) > len(parameters):
        raise ModelError(f"it has {len(inputs)} inputs, but the operator takes at most {len(parameters)}")
    arguments: list[Any] = []
    for number, parameter in enumerate(parameters):
        name, x = parameter.name, inputs[number] if number < len(inputs) else None
        if (kind := _kind(parameter)) == Item or (kind == List and isinstance(x, List)):
            arguments.append(x)
        elif x is not None:
            if kind == List or not isinstance(x, Value):
                raise ModelError(f"input {number} (`{name}`) must be a {'sequence' if kind == List else 'tensor'}")
            if name in attributes:
                raise ModelError(f"`{name}` is given both as an input and as an attribute")
            sizes = scope.measure(x, signed=kind == Offsets) if kind in (Shape, Offsets) else x
            arguments.append(known_ints(x, name) if kind == Ints else sizes)
        elif name in attributes or parameter.default is not parameter.empty:
            arguments.append(attributes.pop(name, parameter.default))
        else:
            raise ModelError(f"input {number} (`{name}`) is missing")
    return arguments


def _kind(parameter: inspect.Parameter) -> Any:
    """A parameter's annotation, less any `| None`."""
    if get_origin(kind := parameter.annotation) in (Union, UnionType) and kind not in (List, Item):
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    return kind


def _decode(attribute: AttributeProto, kind: Any, storage: Storage) -> Any:
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    accepted = _ATTRIBUTE_TYPES[type(choices[0]) if choices else kind]
    if attribute.ref_attr_name:
        raise ModelError(f"the attribute {attribute.name!r} refers to a function's, outside any function")
    if attribute.type not in accepted:
        wanted, found = (AttributeProto.AttributeType.Name(code) for code in (accepted[0], attribute.type))
        raise ModelError(f"the attribute {attribute.name!r} must be of type {wanted}, not {found}")
    if kind in (IntArray, FloatArray):
        return np.array(attribute.ints, np.int64) if kind == IntArray else np.array(attribute.floats, np.float32)
    value = attribute_value(attribute)
    if kind == Array:
        return read_tensor(value, storage)
    if kind == Strings:
        return tuple(map({text: text.decode(errors="replace") for text in set(value)}.get, value))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if choices and value not in choices:
        raise ModelError(f"the attribute {attribute.name!r} must be one of {list(choices)}, not {value!r}")
    return tuple(value) if isinstance(value, list) else value


def check_types(node: NodeProto, inputs: Sequence[Item], opset: int) -> None:
    """Hold inputs to the standard's types, so that no translation has to ask whether its 0.5 became an integer."""
    allowed = _input_types(canonical_domain(node.domain), node.op_type, opset)
    for name, x, dtypes in zip(node.input, inputs, allowed):
        if isinstance(x, Value) and x.dtype not in dtypes:
            raise ModelError(f"the input {name!r} cannot be {x.dtype} in opset {opset}")
    if node.op_type not in _TAKE_STRINGS and any(isinstance(x, Value) and x.dtype is STRING for x in inputs):
        raise UnsupportedError("strings are not supported for this operator")


@cache
def _input_types(domain: str, op_type: str, opset: int) -> tuple[frozenset[DType], ...]:
    known = {TensorProto.DataType.Name(code).lower(): dtype for code, dtype in ELEMENT_TYPES.items()}
    return tuple(frozenset(known[x] for x in names if x in known) for names in input_types(domain, op_type, opset))
