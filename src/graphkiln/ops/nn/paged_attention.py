"""Causal attention over a cache of keys and values in pages, for a ragged batch of tokens from several sequences.

The cache is [pages, layers, heads, 2, PAGE * features]. A head's keys in one page are [features, PAGE], so that a
kernel can have keys in its lanes, and its values are [PAGE, features]. Each token has a position and the number of
its sequence, and `tables[sequence, position // PAGE]` is its page.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F16, F32, I64, Array
from graphkiln.base.errors import ModelError
from graphkiln.format.abi import PAGE
from graphkiln.graph import Parameter, Type, Value
from graphkiln.kernel import Builder, Reg, maximum, minimum
from graphkiln.ops.primitives.core import SeesStorage, apply
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.symbolic import Dim

OUTSIDE = "a token's sequence, position or page is out of range"


@dataclass(frozen=True)
class Cache:
    """The inputs of a graph that say where each token's keys and values are."""

    pages: Value
    tables: Value
    sequences: Value
    positions: Value


@dataclass(frozen=True)
class Append(Routine, SeesStorage):
    """(pages, tables, sequences, positions, keys, values) -> 0, once the last two are in their places.

    Alone of all primitives, it writes into an operand, which must be an input of the model. To read what it wrote, a
    node takes its result as an operand too.
    """

    layer: int
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, ())

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        pages, tables, sequences, positions, keys, values = arrays
        for page, slot, key, value in zip(tables[sequences, positions // PAGE], positions % PAGE, keys, values):
            own = pages[page, self.layer]
            own[:, 0, slot::PAGE], own[:, 1, slot * key.shape[1] : (slot + 1) * key.shape[1]] = key, value
        return np.zeros((), np.int64)

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (pages, tables, sequences, positions, keys, values) = context.k, inputs
        (tokens, heads, features), outputs[0].data[0] = keys.shape, 0
        for token, head in context.items([tokens, heads], 4 * features):
            position = positions.data[token]
            page, slot = page_of(k, pages, tables, sequences.data[token], position), k.index(position & PAGE - 1)
            place = pages.data + sym.flatten([page, self.layer, head, 0, 0], pages.shape)
            for start, count in k.tiles(features, context.lanes):
                at = (token * heads + head) * features + start
                key, value = (_stored(x.data.load(at, context.lanes, count), pages) for x in (keys, values))
                for lane in range(sym.nominal(count)):
                    place[(start + lane) * PAGE + slot] = k.lane(key, lane)
                place.store((PAGE + slot) * features + start, value, count)


def _stored(x: Reg, pages: Tensor) -> Reg:
    """A number that is too large for float16 becomes its largest, since one infinity would make NaN of all after it."""
    return minimum(maximum(x, -65504.0), 65504.0).to(F16) if pages.data.dtype is F16 else x


def page_of(k: Builder, pages: Tensor, tables: Tensor, sequence: Reg, position: Reg) -> Dim:
    rows, columns = tables.shape
    k.require((sequence >= 0) & (sequence < rows) & (position >= 0) & (position < columns * PAGE), OUTSIDE)
    page = tables.data[sequence * columns + position // PAGE]
    k.require((page >= 0) & (page < pages.shape[0]), OUTSIDE)
    return k.index(page)


@dataclass(frozen=True)
class PagedAttention(SeesStorage):
    """(pages, tables, sequences, positions, queries [tokens, heads, features], *after) -> the same shape.

    A query sees the positions up to its own, or with a `window` only the last so many. Scores are multiplied by
    `scale`, and then with a `cap` become cap * tanh(score / cap). Each back end has a kernel for it.
    """

    layer: int
    scale: float
    window: int | None = None
    cap: float | None = None
    foldable = False

    @property
    def label(self) -> str:
        return "attention"

    def infer(self, *inputs: Value) -> Type:
        return inputs[4].type

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        pages, tables, sequences, positions, queries = arrays[:5]
        heads, features, result = pages.shape[2], queries.shape[2], np.empty_like(queries)
        for token, (sequence, position) in enumerate(zip(sequences, positions)):
            own = pages[tables[sequence, : position // PAGE + 1], self.layer].astype(np.float64).swapaxes(0, 1)
            keys = own[:, :, 0].reshape(heads, -1, features, PAGE).swapaxes(2, 3).reshape(heads, -1, features)
            seen = slice(max(position + 1 - (self.window or position + 1), 0), position + 1)
            scores = queries[token].reshape(heads, -1, features) @ keys[:, seen].swapaxes(1, 2) * self.scale
            scores = np.tanh(scores / self.cap) * self.cap if self.cap else scores
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            values = own[:, :, 1].reshape(heads, -1, features)[:, seen]
            result[token] = (weights @ values / weights.sum(-1, keepdims=True)).reshape(-1, features)
        return result


def append(cache: Cache, layer: int, keys: Value, values: Value) -> Value:
    """Store float32s of [tokens, heads, features], and give the value that readers must come after."""
    _, layers, heads, _, size = cache.pages.shape
    if not keys.type == values.type == Type(
        F32, (cache.positions.size, heads, size // PAGE)
    ) or not layer < sym.nominal(layers):
        raise ModelError(f"cannot keep {keys.type} and {values.type} in layer {layer} of a cache of {cache.pages.type}")
    assert isinstance(cache.pages.op, Parameter)
    return apply(Append(layer), cache.pages, cache.tables, cache.sequences, cache.positions, keys, values)


def attend(cache: Cache, op: PagedAttention, queries: Value, *after: Value) -> Value:
    """Consecutive heads of the queries share a head of the cache."""
    _, _, heads, _, size = cache.pages.shape
    if queries.type != Type(F32, (cache.positions.size, queries.shape[1], size // PAGE)) or queries.shape[1] % heads:
        raise ModelError(f"{queries.type} cannot attend to a cache of {cache.pages.type}")
    return apply(op, cache.pages, cache.tables, cache.sequences, cache.positions, queries, *after)
