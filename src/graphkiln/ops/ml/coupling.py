"""The probabilities of classes from those of pairs of them, by the second method of Wu, Lin and Weng (2004)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln.base.dtypes import F32, Array
from graphkiln.graph import Type, Value
from graphkiln.kernel import maximum
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor

# When libsvm stops. That is well short of the exact answer, so agreeing with it takes the very same steps.
_SWEEPS, _TOLERANCE = 100, 0.005


@dataclass(frozen=True)
class CouplePairs(Routine):
    """[rows, pairs] -> [rows, classes], in float32. For each i < j, a row has the chance r[i, j] that i beats j.

    It minimises p Q p, where Q[i, j] is -r[i, j] r[j, i] and Q[i, i] is the sum of the squares of r[:, i], by
    improving one class at a time and scaling p to a sum of 1.
    """

    classes: int

    def infer(self, *inputs: Value) -> Type:
        return Type(F32, (inputs[0].shape[0], self.classes))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (chances,), n = arrays, self.classes
        result, (first, second) = np.full((len(chances), n), 1 / n, np.float32), np.triu_indices(n, 1)
        for row, p in zip(chances, result):
            r = np.zeros((n, n), np.float32)
            r[first, second], r[second, first] = row, 1 - row
            q = np.diag(np.square(r).sum(0)) - r * r.T
            for _ in range(_SWEEPS):
                if not np.abs(q @ p - p @ q @ p).max() >= _TOLERANCE / n:
                    break
                for i in range(n):
                    p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
                    p /= p.sum()
        return result

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (chances,), n = context.k, inputs, self.classes
        q, slopes = context.tile(F32, n * n), context.tile(F32, n)
        for (row,) in context.items([chances.shape[0]], 128 * n * n):
            p, pair = outputs[0].data + row * n, k.variable(row * chances.shape[1])
            for i in k.range(n):
                p[i], q[i * n + i] = 1 / n, 0
            for i in k.range(n):
                for j in k.range(i + 1, n):
                    r = chances.data[pair.value]
                    q[i * n + j] = q[j * n + i] = -r * (1 - r)
                    q[i * n + i] += (1 - r) * (1 - r)
                    q[j * n + j] += r * r
                    pair.value += 1
            for _ in k.range(_SWEEPS):
                cost, error = k.variable(0.0), k.variable(0.0)
                for i in k.range(n):
                    slope = k.variable(0.0)
                    for j in k.range(n):
                        slope.value += q[i * n + j] * p[j]
                    slopes[i], cost.value = slope.value, cost.value + p[i] * slope.value
                for i in k.range(n):
                    error.value = maximum(error.value, abs(slopes[i] - cost.value))
                k.break_if(~(error.value >= _TOLERANCE / n))
                for i in k.range(n):
                    step = (cost.value - slopes[i]) / q[i * n + i]
                    p[i] += step
                    cost.value = (cost.value + step * (step * q[i * n + i] + 2 * slopes[i])) / (1 + step) / (1 + step)
                    for j, live in k.tiles(n, 4):
                        slopes.store(
                            j, (slopes.load(j, 4, live) + step * q.load(i * n + j, 4, live)) / (1 + step), live
                        )
                        p.store(j, p.load(j, 4, live) / (1 + step), live)
