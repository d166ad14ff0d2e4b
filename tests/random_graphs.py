"""Seeded random graphs of the operators that fuse, each built twice: from `ops`, and in plain NumPy."""

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import F32, I32

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33]
_UNARY = [
    (ops.tanh, np.tanh),
    (abs, abs),
    (lambda x: x * 0.5 + 1, lambda x: x * 0.5 + 1),
    (lambda x: ops.exp(-abs(x)), lambda x: np.exp(-abs(x))),
    (lambda x: ops.maximum(x, 0), lambda x: np.maximum(x, 0)),
]
_BINARY = [
    (lambda a, b: a + b, np.add),
    (lambda a, b: a - b, np.subtract),
    (lambda a, b: a * ops.tanh(b), lambda a, b: a * np.tanh(b)),
    (lambda a, b: a / (abs(b) + 1), lambda a, b: a / (abs(b) + 1)),
    (lambda a, b: ops.where(a < b, a, b), np.minimum),
]


def random_view(rng, array):
    """The same values, laid out in memory in some awkward way."""
    order = rng.permutation(array.ndim)
    steps = [slice(None, None, int(rng.choice([1, 1, 2, -1, -3]))) for _ in order]
    room = np.zeros([array.shape[axis] * abs(step.step) for axis, step in zip(order, steps)], array.dtype)
    view = room[(*steps, ...)].transpose(np.argsort(order))
    view[...] = array
    return view


def random_inputs(rng):
    while np.prod(shape := [int(rng.choice(SIZES)) for _ in range(rng.integers(1, 5))]) > 20_000:
        pass
    shapes = [shape, *([n if rng.random() < 0.6 else 1 for n in shape[rng.integers(len(shape)) :]] for _ in range(2))]
    return [rng.standard_normal(s).astype(np.float32) for s in shapes]


def random_graph(seed, values, arrays):
    """Outputs as a list of values, and as a list of float64 arrays."""
    rng = np.random.default_rng(seed)
    pool = [(x, a.astype(np.float64)) for x, a in zip(values, arrays)]
    for _ in range(rng.integers(2, 14)):
        first = pool[-1] if rng.random() < 0.6 else pool[rng.integers(len(pool))]
        result = _STEPS[rng.integers(len(_STEPS))](rng, *first, pool)
        if result is not None and 0 < np.size(result[1]) <= 100_000:
            pool.append((result[0], np.asarray(result[1])))
    chosen = [pool[-1], *(pool[n] for n in rng.integers(len(pool), size=rng.integers(3)))]
    return [x for x, _ in chosen], [a for _, a in chosen]


def _unary(rng, x, a, pool):
    ours, theirs = _UNARY[rng.integers(len(_UNARY))]
    return ours(x), theirs(a)


def _binary(rng, x, a, pool):
    fitting = [p for p in pool if all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], p[1].shape[::-1]))]
    (y, b), (ours, theirs) = fitting[rng.integers(len(fitting))], _BINARY[rng.integers(len(_BINARY))]
    return (ours(x, y), theirs(a, b)) if np.prod(np.broadcast_shapes(a.shape, b.shape)) < 100_000 else None


def _reduce(rng, x, a, pool):
    axes, keep = tuple(axis for axis in range(a.ndim) if rng.random() < 0.5), bool(rng.random() < 0.7)
    if rng.random() < 0.6:
        return ops.mean(x, axes, keep), a.mean(axes, keepdims=keep)
    return ops.reduce("max", x, axes, keep), a.max(axes, keepdims=keep)


def _normalise(rng, x, a, pool):
    axes = tuple(axis for axis in range(a.ndim) if rng.random() < 0.5)
    return x / ops.sqrt(ops.mean(x * x, axes) + 1), a / np.sqrt((a * a).mean(axes, keepdims=True) + 1)


def _transpose(rng, x, a, pool):
    order = rng.permutation(a.ndim).tolist()
    return ops.transpose(x, order), a.transpose(order)


def _reshape(rng, x, a, pool):
    shape, left = [], a.size
    for _ in range(rng.integers(3)):
        shape.append(int(rng.choice([n for n in range(1, min(left, 64) + 1) if left % n == 0])))
        left //= shape[-1]
    shape.insert(rng.integers(len(shape) + 1), left)
    return ops.reshape(x, shape), a.reshape(shape)


def _index(rng, x, a, pool):
    index = np.arange(a.size).reshape(a.shape) % 5
    ours = ops.cast(ops.cast(ops.reshape(ops.iota([a.size], lambda i: i % 5), a.shape), I32), F32)
    return x + ours, a + index


def _along_an_axis(step):
    return lambda rng, x, a, pool: step(rng, x, a, pool, int(rng.integers(a.ndim))) if a.ndim else None


@_along_an_axis
def _slice(rng, x, a, pool, axis):
    start, step = int(rng.integers(-a.shape[axis], a.shape[axis])), int(rng.choice([1, 1, 2, -1]))
    return ops.slice(x, axis, start, None, step), a[(slice(None),) * axis + (slice(start, None, step),)]


@_along_an_axis
def _concat(rng, x, a, pool, axis):
    others = [
        p for p in pool if p[1].ndim == a.ndim and (np.delete(p[1].shape, axis) == np.delete(a.shape, axis)).all()
    ]
    parts = [(x, a), *(others[n] for n in rng.integers(len(others), size=rng.integers(1, 3)))]
    return ops.concat([p[0] for p in parts], axis), np.concatenate([p[1] for p in parts], axis)


@_along_an_axis
def _pad(rng, x, a, pool, axis):
    widths = [
        tuple(rng.integers(3, size=2).tolist()) if n == axis or rng.random() < 0.3 else (0, 0) for n in range(a.ndim)
    ]
    mode = str(rng.choice(["constant", "constant", "edge", "reflect", "wrap"]))
    return ops.pad(x, widths, mode), np.pad(a, widths, mode)


@_along_an_axis
def _gather(rng, x, a, pool, axis):
    indices = rng.integers(-a.shape[axis], a.shape[axis], rng.choice(SIZES))
    return ops.take(x, ops.constant(indices), axis), np.take(a, indices, axis)


@_along_an_axis
def _matmul(rng, x, a, pool, axis):
    weights = (rng.standard_normal((a.shape[-1], rng.choice(SIZES))) / a.shape[-1]).astype(np.float32)
    return ops.matmul(x, ops.constant(weights)), a @ weights


_STEPS = [_unary, _unary, _binary, _binary, _binary, _reduce, _normalise, _transpose, _reshape, _index]
_STEPS += [_slice, _concat, _pad, _gather, _matmul]
