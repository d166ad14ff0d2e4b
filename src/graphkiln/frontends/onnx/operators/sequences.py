"""Sequences and optionals. An optional whose presence is known is just its content, or None."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import ModelError
from graphkiln.frontends.onnx.registry import Subgraph, onnx_op
from graphkiln.frontends.onnx.standard import TensorProto, TypeProto
from graphkiln.frontends.onnx.tensors import element_type
from graphkiln.graph import Value
from graphkiln.ops.control import lists
from graphkiln.ops.control.items import Closure, Item, List, Maybe
from graphkiln.ops.primitives.checks import insist


@onnx_op("Identity")
def identity(x: Item) -> Item:
    return x


@onnx_op("SequenceEmpty")
def sequence_empty(*, dtype: int = TensorProto.FLOAT) -> List:
    return lists.listed(element_type(dtype), ())


@onnx_op("SequenceConstruct")
def sequence_construct(*tensors: Value) -> List:
    return lists.listed(tensors[0].dtype, tensors)


@onnx_op("SequenceLength")
def sequence_length(sequence: List) -> Value:
    return ops.sizes([lists.length(sequence)], ())


@onnx_op("SequenceAt")
def sequence_at(sequence: List, position: Value, *, scope: ops.Scope) -> Value:
    return lists.at(scope, sequence, position)


@onnx_op("SequenceInsert")
def sequence_insert(sequence: List, tensor: Value, position: Value | None = None) -> List:
    return lists.insert(sequence, tensor, position)


@onnx_op("SequenceErase")
def sequence_erase(sequence: List, position: Value | None = None, *, scope: ops.Scope) -> List:
    return lists.erase(scope, sequence, -1 if position is None else position)


@onnx_op("ConcatFromSequence")
def concat_from_sequence(sequence: List, *, axis: int, new_axis: int = 0, scope: ops.Scope) -> Value:
    return lists.concatenate(scope, sequence, axis, bool(new_axis))


@onnx_op("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1, scope: ops.Scope
) -> List:
    size = x.shape[axis := ops.normalize_axis(axis, x.rank)]
    if split is None:

        def single(inner: ops.Scope, i: Value, x: Value) -> Sequence[Value]:
            return [ops.take(x, ops.reshape(i, [1] * bool(keepdims)), axis)]

        return lists.build(scope, size, Closure(single, [x]))[0] if size != 0 else lists.listed(x.dtype, ())
    if split.rank > 1:
        raise ModelError(f"`split` must be a scalar or a vector, not {list(split.shape)}")
    if split.rank == 1 and isinstance(split.size, int):
        return lists.listed(x.dtype, ops.split(x, axis, scope.measure(split)))
    if split.rank == 0:
        (step,) = scope.measure(split)
        x = ops.require(x, sym.at_most(1, step), "`split` must be positive")
        count = sym.ceildiv(size, step)
        if isinstance(count, int) and isinstance(size, int) and isinstance(step, int):
            return lists.listed(x.dtype, ops.split(x, axis, [min(step, size - i * step) for i in range(count)]))
        starts = ops.iota([count], lambda i: i * step)
        parts = ops.minimum(ops.lift(size) - starts, ops.lift(step))
    else:
        count, parts = split.size, ops.cast(split, I64)
        starts = ops.cumulate("add", parts, 0, exclusive=True)
        total = ops.reduce("add", parts, keepdims=False)
        insist(scope, ops.equal(total, ops.lift(size)), "the parts in `split` do not add up to the size of the axis")

    def piece(inner: ops.Scope, i: Value, x: Value, bounds: Value) -> Sequence[Value]:
        start, extent = inner.measure(ops.take(bounds, i, 1))
        x = ops.require(x, sym.at_most(start + extent, size), "a part lies outside the tensor")
        return [ops.narrow(x, axis, start, extent)]

    bounds = ops.concat([ops.unsqueeze(starts, [0]), ops.unsqueeze(parts, [0])], 0)
    return lists.build(scope, count, Closure(piece, [x, bounds]))[0]


@onnx_op("SequenceMap")
def sequence_map(sequence: List, *others: Item, body: Subgraph, scope: ops.Scope) -> Sequence[List]:
    count, inputs = lists.length(sequence), (sequence, *others)
    for other in others:
        if isinstance(other, List):
            same, problem = sym.equal(lists.length(other), count), "the sequences differ in length"
            if same.refuted:
                raise ModelError(problem)
            if not same.proved:
                insist(scope, ops.equal(ops.lift(lists.length(other)), ops.lift(count)), problem)
    if count == 0:
        return [lists.listed(output.dtype if output else sequence.dtype, ()) for output in body.outputs]

    def member(inner: ops.Scope, i: Value, *items: Item) -> Sequence[Item]:
        arguments = [lists.at(inner, x, i) if isinstance(x, List) else x for x in items[: len(inputs)]]
        return body.body(inner, *arguments, *items[len(inputs) :])

    return lists.build(scope, count, Closure(member, (*inputs, *body.captured)))


@onnx_op("Optional")
def optional(x: Item = None, *, type: TypeProto | None = None) -> Item:
    if x is None and type is None:
        raise ModelError("it needs an input or a `type`")
    return x


@onnx_op("OptionalHasElement")
def optional_has_element(x: Item = None) -> Value:
    return x.present if isinstance(x, Maybe) else ops.constant(x is not None)


@onnx_op("OptionalGetElement")
def optional_get_element(x: Item, *, scope: ops.Scope) -> Item:
    if x is None:
        raise ModelError("the optional is empty")
    if not isinstance(x, Maybe):
        return x
    insist(scope, x.present, "the optional is empty")
    return x.content
