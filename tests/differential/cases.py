"""From a seed to a case: a model, its feeds, what each should give, and how to compile and run it."""

from dataclasses import dataclass

import numpy as np
import onnx
from differential.arrays import code_of
from differential.builder import Builder, initializer, is_fixed, sizes_of
from differential.meaning import opset_imports
from differential.recipes import ALL, HEAVY, LIGHT, RECIPES, grow
from differential.undefined import UndefinedError
from onnx import helper

INPUT_OPTIONS = ("strided", "mapped", "donate")
_SKIPS_OUTPUTS = ("RNN", "GRU", "LSTM")
_OPSETS = [*range(7, 30), *range(13, 30), *range(18, 30)]


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: list
    expected: list
    options: dict

    @property
    def opset(self):
        return self.model.opset_import[0].version


def all_nodes(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def names_read(nodes):
    return {name for node in all_nodes(nodes) for name in node.input}


def needed_nodes(nodes, outputs):
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(node)
            wanted |= names_read([node])
    return kept[::-1]


def featured(seed):
    """The recipes take turns. One seed in four has a heavy one."""
    turn, place = divmod(seed, 4)
    return LIGHT[(3 * turn + place) % len(LIGHT)] if place < 3 else HEAVY[turn % len(HEAVY)]


def seeds_for_all_recipes():
    return 4 * max(len(HEAVY), -(-len(LIGHT) // 3))


@np.errstate(all="ignore")
def generate(seed):
    """A graph with the seed's featured recipe, among others that are random."""
    name = featured(seed)
    for attempt in range(300):
        g = Builder(seed * 1000 + attempt, _OPSETS)
        names = ALL if g.chance(0.15) else LIGHT
        try:
            if g.chance(0.7 if attempt < 3 else 0.2):
                grow(g, g.one(1, 1, 1, 2), names)
            RECIPES[name][0](g)
        except UndefinedError:
            continue
        if g.pool and (len(g.nodes) < 3 or g.chance(0.4)):
            grow(g, g.one(1, 1, 1, 2, 3), names)
        return _finish(g)
    raise AssertionError(f"the recipe for {name} never works")


def _finish(g):
    read, made = names_read(g.nodes), {name for node in g.nodes for name in node.output}
    results = [y for y in dict.fromkeys(g.pool) if y.name in made]
    outputs = [y for y in results if (y.name not in read and g.chance(0.85)) or y is results[-1] or g.chance(0.08)]
    outputs += [x for x in g.inputs + g.stored if g.chance(0.01)]
    if g.chance(0.05):
        outputs.append(g.op("Identity", g.choice(outputs)))
    needed = read | {y.name for y in outputs}
    for node in (node for node in g.nodes if node.op_type in _SKIPS_OUTPUTS and needed & set(node.output)):
        node.output[:] = [name if name in needed else "" for name in node.output]
    names, ranges = {}, {}

    def declare(x):
        # Equal sizes most often share a symbol, but a model need not say so.
        shape = [n if is_fixed(n) else names.setdefault((n, g.chance(0.1)), f"n{len(names)}") for n in x.shape]
        ranges.update({name: sizes_of(n) for name, n in zip(shape, x.shape) if not is_fixed(n)})
        return helper.make_tensor_value_info(x.name, code_of(x.dtype), shape)

    typed = [helper.make_tensor_value_info(y.name, code_of(y.dtype), [None] * y.rank) for y in outputs]
    graph = helper.make_graph(g.nodes, "random", list(map(declare, g.inputs)), typed, list(map(initializer, g.stored)))
    model = helper.make_model(graph, opset_imports=opset_imports(g.opset, list(all_nodes(g.nodes))), ir_version=10)
    uses = {x.name: g.choice(INPUT_OPTIONS) for x in g.inputs if x.rank and g.chance(0.25)}
    options = {
        "wide": g.chance(),
        "caches": g.one(None, None, (4096, 32768), (8192, 16384), (49152, 1 << 21)),
        "threads": g.one(1, 1, 2, 3),
        "flush_end": g.chance(0.7),
        "give_out": g.chance(),
        "streams": g.one(1, 1, 1, 1, 2, 3),
        "borrow_outputs": g.chance(0.2),
        "priority": g.one("speed", "speed", "memory"),
        **{way: [name for name in uses if uses[name] == way] for way in INPUT_OPTIONS},
        "dims": {name: (min(n), max(n) + g.one(0, 100)) for name, n in ranges.items() if g.chance(0.3)},
    }
    feeds = [{x.name: x.arrays[feed] for x in g.inputs} for feed in range(g.feeds)]
    return Case(model, feeds, [[y.arrays[feed] for y in outputs] for feed in range(g.feeds)], options)
