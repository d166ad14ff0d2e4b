"""Growing a valid ONNX graph.

Each node is evaluated on every feed as it is added, so recipes see real shapes and values, and a node that is invalid
or undefined on any feed is refused. A size is an int, or a tuple of what it is in each feed.
"""

import itertools
import math
import random
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import onnx
from differential.arrays import BF16, DTYPES, F16, F32, F64, I64, NARROW, code_of, random_array
from differential.meaning import run_node, schema_of
from differential.undefined import require
from onnx import helper, numpy_helper

# Round the widths of vectors, and the edges of tiles.
_SIZES = (
    (1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8),
    (9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 97, 130, 257),
    (500, 513, 1024, 1030, 2049, 4100, 9001),
)
_MOST_ELEMENTS = 400_000
# Inputs that a compiled model must know, since they decide a rank or what a kernel is.
_NEVER_FED = {"axes", "axis", "training_mode"}


def sizes_of(size):
    return size if isinstance(size, tuple) else (size,)


def in_feed(size, feed):
    return size[feed] if isinstance(size, tuple) else size


def is_fixed(*sizes):
    return not any(isinstance(size, tuple) for size in sizes)


def merged(sizes):
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def least(size):
    return min(sizes_of(size))


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    arrays: tuple  # one for each feed

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def size(self):
        return max(array.size for array in self.arrays)

    @property
    def is_full(self):
        return all(array.size for array in self.arrays)

    @cached_property
    def shape(self):
        return [merged(sizes) for sizes in zip(*(array.shape for array in self.arrays))]


@cache
def allowed_types(op_type, opset, slot=0, domain=""):
    require(schema := schema_of(op_type, opset, domain), "the opset lacks it")
    formal = schema.outputs[0] if slot == "result" else schema.inputs[slot]
    return [dtype for name, dtype in DTYPES.items() if name in formal.types]


class Builder(random.Random):
    def __init__(self, seed, opsets):
        super().__init__(seed)
        self.numpy, self.opset = np.random.default_rng(seed), self.choice(opsets)
        self.feeds = self.choice([1, 1, 1, 1, 3, 4])
        self.theme = self.choice(
            [F32] * 24 + [F16, F64, BF16, I64] * 2 + list(DTYPES.values())[:9] + [self.choice(NARROW)]
        )
        self.has_specials, self.has_empties = self.chance(0.35), self.chance(0.25)
        # Large tensors cost little more to compile, and only they span tiles and chunks.
        self.is_large = self.chance(0.3)
        self.nodes, self.inputs, self.stored, self.pool, self.symbols = [], [], [], [], []
        self.values, self._numbers = {}, itertools.count()

    def chance(self, probability=0.5):
        return self.random() < probability

    def one(self, *choices):
        return self.choice(choices)

    def maybe(self, *choices):
        return self.choice(choices) if self.chance() else None

    def each(self, function, *sizes):
        """The size that is a function of other sizes."""
        return merged([function(*(in_feed(size, feed) for size in sizes)) for feed in range(self.feeds)])

    def size(self, most=300, low=None, fixed=False):
        low = (0 if self.has_empties else 1) if low is None else low

        odds = (3, 4, 3 * (most > 1000)) if self.is_large else (2, 1, 0)

        def draw():
            size = 0 if self.chance(0.15) and not low else self.choice(self.choices(_SIZES, odds)[0])
            return max(low, size if size <= most else self.randint(1, max(most, 1)))

        if fixed or self.feeds == 1 or self.chance(0.55):
            return draw()
        old = [size for size in self.symbols if low <= least(size) and max(sizes_of(size)) <= most]
        self.symbols.append(self.choice(old) if old and self.chance() else merged([draw() for _ in range(self.feeds)]))
        return self.symbols[-1]

    def shape(self, rank, most=None, low=None):
        shape, most = [], most or (40_000 if self.is_large else 1500)
        for _ in range(rank):
            shape.append(self.size(most // math.prod(max(*sizes_of(size), 1) for size in shape), low))
        return self.sample(shape, rank)

    def axis(self, rank):
        return self.signed(self.randrange(rank), rank)

    def signed(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance(0.4) else axis

    def axes(self, rank, low=1):
        return [self.signed(axis, rank) for axis in self.sample(range(rank), self.randint(low, rank))]

    def dtype(self, op_type, slot=0, domain=""):
        allowed = allowed_types(op_type, self.opset, slot, domain)
        usual = [dtype for dtype in (self.theme, F32) if dtype in allowed]
        return usual[0] if usual and self.chance(0.9) else self.choice(allowed)

    def define(self, arrays, prefix="t"):
        tensor = Tensor(f"{prefix}{next(self._numbers)}", tuple(arrays))
        self.values[tensor.name] = tensor
        return tensor

    def given(self, make, fed=None):
        """An operand whose array in each feed is `make(feed)`: an input, or perhaps a constant."""
        arrays = [np.asarray(make(feed)) for feed in range(self.feeds)]
        require(max(array.size for array in arrays) <= _MOST_ELEMENTS, "it is too large")
        if len({array.shape for array in arrays}) > 1 or (self.chance() if fed is None else fed):
            self.inputs.append(self.define(arrays, "x"))
            return self.inputs[-1]
        self.stored.append(self.define(arrays[:1] * self.feeds, "w"))
        return self.stored[-1]

    def known(self, value, dtype=I64, fed=False):
        return self.given(lambda _: np.array(value, dtype), fed)

    def sizes(self, sizes, dtype=I64):
        """A vector of sizes, read where that is possible from the shapes of values, as exporters do."""
        sources = {size: (x, axis) for x in self.pool + self.inputs for axis, size in enumerate(x.shape)}
        if is_fixed(*sizes) or dtype != I64 or self.chance(0.15) or not all(is_fixed(n) or n in sources for n in sizes):
            fed = not is_fixed(*sizes) or self.chance(0.06)
            return self.given(lambda feed: np.array([in_feed(size, feed) for size in sizes], dtype), fed)

        def read(x, axis):
            return self.op("Gather", self.op("Shape", x, hidden=True), self.known([axis]), hidden=True)

        return self.op(
            "Concat", *(self.known([n]) if is_fixed(n) else read(*sources[n]) for n in sizes), axis=0, hidden=True
        )

    def fresh(self, dtype, shape, style=None, fed=None, scale=None):
        style = style or self.choice(["plain"] * 5 + ["coarse", "positive"] + ["special"] * 6 * self.has_specials)

        def make(feed):
            array = random_array(self.numpy, dtype, [in_feed(size, feed) for size in shape], style)
            return array if scale is None else (array * scale).astype(dtype)

        return self.given(make, fed)

    def integers(self, shape, low, high, dtype=I64, fed=None):
        """From `low` up to `high`, which are sizes."""
        shapes = [[in_feed(size, feed) for size in shape] for feed in range(self.feeds)]
        ends = [(in_feed(low, feed), in_feed(high, feed)) for feed in range(self.feeds)]
        require(all(a < b or 0 in sizes for (a, b), sizes in zip(ends, shapes)), "there is no index")
        return self.given(
            lambda feed: self.numpy.integers(ends[feed][0], max(ends[feed][1], ends[feed][0] + 1), shapes[feed]).astype(
                dtype
            ),
            fed if is_fixed(low, high) else True,
        )

    def pick(self, op_type, ranks=(0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5), where=None, slot=0, shape=None, domain=""):
        """A value that the operator takes: most often the latest, or else a new one, of `shape` if that is given."""
        allowed = allowed_types(op_type, self.opset, slot, domain)
        found = [x for x in self.pool if x.dtype in allowed and x.rank in ranks and (not where or where(x))]
        if found and self.chance(0.93):
            return found[-1] if self.chance(0.7) else self.choice(found)
        shape = self.shape(self.choice(ranks)) if shape is None else shape
        self.pool.append(x := self.fresh(self.dtype(op_type, slot, domain), shape, fed=self.chance(0.93)))
        require(not where or where(x))
        return x

    def partner(self, x, dtype=None, style=None, widen=True):
        """A value that broadcasts with `x`."""
        dtype = dtype or x.dtype

        def suits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1])
            return (widen or y.rank <= x.rank) and all(b in (a, 1) or (widen and a == 1) for a, b in pairs)

        found = [y for y in self.pool if y.dtype == dtype and suits(y) and (y is not x or self.chance(0.3))]
        if found and not style and self.chance(0.6):
            return self.choice(found)
        if not style and self.chance(0.15):
            return self.known(np.array(self.one(0, 1, 1, 2, 3, -1, -0.0, 0.5, -2)).astype(dtype), dtype)
        shape = [1 if self.chance(0.25) else size for size in x.shape[self.one(0, 0, self.randint(0, x.rank)) :]]
        shape = [
            self.size(5)
            if size == 1 and widen and x.size < 500 and self.chance(0.1) and x.shape[n - len(shape)] == 1
            else size
            for n, size in enumerate(shape)
        ]
        # Another symbol, which is 1 in some feeds.
        shape = [self.each(lambda n: self.one(n, 1), size) if self.chance(0.05) else size for size in shape]
        return self.fresh(dtype, shape, style)

    def op(self, op_type, *inputs, outputs=1, domain="", hidden=False, **named):
        """Add a node. A keyword is an attribute or an input, whichever this opset makes it, or else is dropped."""
        schema = schema_of(op_type, self.opset, domain)
        require(schema or not onnx.defs.has(op_type, domain), "the opset lacks it")
        inputs, attributes = list(inputs), {}
        slots = [formal.name for formal in schema.inputs] if schema else []
        for name, value in named.items():
            if value is not None and (not schema or name in schema.attributes):
                attributes[name] = value
            elif value is not None and name in slots:
                inputs += [None] * (slots.index(name) + 1 - len(inputs))
                fed = name not in _NEVER_FED and self.chance(0.1)
                inputs[slots.index(name)] = (
                    value if isinstance(value, Tensor) else self.known(value, getattr(value, "dtype", I64), fed)
                )
        while inputs and inputs[-1] is None:
            inputs.pop()
        names = [f"t{next(self._numbers)}" for _ in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, domain=domain)
        for name, value in attributes.items():
            value = value.tolist() if isinstance(value, np.ndarray) else value
            node.attribute.append(
                helper.make_attribute(
                    name, value, attr_type=schema.attributes[name].type.value if value == [] else None
                )
            )
        scopes = ({name: x.arrays[feed] for name, x in self.values.items()} for feed in range(self.feeds))
        results = [Tensor(*pair) for pair in zip(names, zip(*(run_node(node, scope, self.opset) for scope in scopes)))]
        tensors = [y for y in results if isinstance(y.arrays[0], np.ndarray)]
        require(
            all(len({a.ndim for a in y.arrays}) == 1 and y.size <= _MOST_ELEMENTS for y in tensors), "it is too large"
        )
        self.nodes.append(node)
        self.values |= {y.name: y for y in results}
        self.pool += [] if hidden else tensors
        return results[0] if outputs == 1 else results

    @contextmanager
    def attempt(self):
        """Take back all that was added, if it fails."""
        lists = self.nodes, self.inputs, self.stored, self.pool
        lengths = [len(items) for items in lists]
        try:
            yield
        except BaseException:
            for items, length in zip(lists, lengths):
                del items[length:]
            raise

    def region(self, arguments, build):
        """A subgraph, whose outputs are `build(*parameters)`. `arguments` has their arrays on its first trip."""
        outer = self.nodes, self.pool
        parameters = [self.define(arrays, "p") for arrays in arguments]
        self.nodes, self.pool = [], self.pool + [x for x in parameters if isinstance(x.arrays[0], np.ndarray)]
        try:
            results = build(*parameters)
            made = {name for node in self.nodes for name in node.output}
            results = [y if y.name in made and results.count(y) == 1 else self.op("Identity", y) for y in results]
            return helper.make_graph(self.nodes, "body", list(map(_loosely, parameters)), list(map(_loosely, results)))
        finally:
            self.nodes, self.pool = outer


def _loosely(x):
    if isinstance(x.arrays[0], list):
        return helper.make_empty_tensor_value_info(x.name)
    return helper.make_tensor_value_info(x.name, code_of(x.dtype), None)


def initializer(x):
    return numpy_helper.from_array(x.arrays[0], x.name)
