"""Control flow, sequences and optionals by the spec, so that each node inside them is judged by itself.

Each function takes `call(body, *arguments)`, then the node's inputs and attributes, and gives a list of results.
"""

import itertools

import numpy as np
from differential.undefined import UndefinedError, require


def _stack(parts, axis=0):
    require(parts and len({part.shape for part in parts}) == 1, "a scan output has no shape")
    return np.stack(parts, axis)


def _loop(call, most, going, *state, body):
    state, rows, test = list(state), [], going is not None
    going = np.array(True) if going is None else going
    for trip in itertools.count() if most is None else range(most.item()):
        if test and not going.item():
            break
        require(trip < 20, "the loop is too long")
        going, *results = call(body, np.array(trip, np.int64), going, *state)
        require(test or going.item(), "runtimes differ on a condition that the loop was not given")
        state, rows = results[: len(state)], [*rows, results[len(state) :]]
    return state + [_stack([row[n] for row in rows]) for n in range(len(body.output) - 1 - len(state))]


def _scan(call, *arrays, body, num_scan_inputs, **given):
    def each(name):
        return given.get(f"scan_{name}", itertools.repeat(0))

    state, scanned, rows = list(arrays[:-num_scan_inputs]), arrays[-num_scan_inputs:], []
    scanned = [np.moveaxis(x, axis, 0) for x, axis in zip(scanned, each("input_axes"))]
    scanned = [x[::-1] if back else x for x, back in zip(scanned, each("input_directions"))]
    for slices in zip(*scanned, strict=True):
        results = call(body, *state, *map(np.asarray, slices))
        require(all(x.shape == y.shape for x, y in zip(state, results)), "the state changes shape")
        state, rows = results[: len(state)], [*rows, results[len(state) :]]
    ways = zip(range(len(body.output) - len(state)), each("output_axes"), each("output_directions"))
    return state + [_stack([row[n] for row in rows][:: -1 if back else 1], axis) for n, axis, back in ways]


def _position(items, at, extra=0):
    require(-len(items) <= at < len(items) + extra, "the position is out of range")
    return int(at) + len(items) if at < 0 else int(at)


def _insert(call, items, x, at=None):
    at = len(items) if at is None else _position(items, at, 1)
    return [[*items[:at], x, *items[at:]]]


def _erase(call, items, at=None):
    at = _position(items, -1 if at is None else at)
    return [items[:at] + items[at + 1 :]]


def _split(call, x, split=None, axis=0, keepdims=1):
    size = x.shape[axis]
    require(size, "runtimes differ on splitting nothing")
    if split is None:
        return [[np.asarray(np.take(x, [at] if keepdims else at, axis)) for at in range(size)]]
    require(split.ndim == 0 or split.sum() == size, "the parts are not the whole")
    return [np.split(x, np.cumsum(split)[:-1] if split.ndim else range(split, size, split), axis)]


def _join(call, items, axis, new_axis=0):
    try:
        return [(np.stack if new_axis else np.concatenate)(items, axis)]
    except ValueError as error:
        raise UndefinedError(str(error)) from None


def _map(call, items, *others, body):
    rows = [call(body, x, *(y[n] if isinstance(y, list) else y for y in others)) for n, x in enumerate(items)]
    return [[row[n] for row in rows] for n in range(len(body.output))]


FLOW = {
    "If": lambda call, test, then_branch, else_branch: call(then_branch if test.item() else else_branch),
    "Loop": _loop,
    "Scan": _scan,
    "SequenceEmpty": lambda call, dtype=None: [[]],
    "SequenceConstruct": lambda call, *items: [list(items)],
    "SequenceLength": lambda call, items: [np.array(len(items), np.int64)],
    "SequenceAt": lambda call, items, at: [items[_position(items, at)]],
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SplitToSequence": _split,
    "ConcatFromSequence": _join,
    "SequenceMap": _map,
    "Optional": lambda call, x=None, type=None: [x],
    "OptionalHasElement": lambda call, x=None: [np.array(x is not None)],
    "OptionalGetElement": lambda call, x: [x],
}
