"""Rounding weights to a few bits, in blocks of 32 that share a float16 scale. The search runs as generated code."""

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F16, F32, U8, Array
from graphkiln.base.errors import ModelError
from graphkiln.compiler.entry import compile_with
from graphkiln.compiler.options import Options
from graphkiln.graph import Graph, Value, parameter
from graphkiln.ops.nn.block_formats import GROUP, BlockFormat, BlockMatrix
from graphkiln.runtime.core.executor import Executor
from graphkiln.runtime.platform.memory import drop_pages

_TRIALS = 16


class Quantiser:
    """It compiles the search once for each number of bits."""

    def __init__(self, options: Options) -> None:
        self._options, self._executors = options, dict[int, Executor]()

    def __call__(self, weights: Array, bits: int) -> BlockMatrix:
        if bits not in self._executors:
            self._executors[bits] = Executor(compile_with(_search(bits), self._options))
        matrix = BlockMatrix.empty(BlockFormat(bits, zero=1 << bits - 1), *weights.shape)
        for rows in matrix.slabs(1 << 19):
            slab = np.zeros((rows.stop - rows.start, matrix.words.shape[1] * GROUP), np.float32)
            slab[:, : matrix.depth] = weights[rows]
            drop_pages(weights[rows])
            codes, scales = self._executors[bits].run([slab.reshape(-1, GROUP)]).values()
            if not np.isfinite(scales).all():
                raise ModelError("a weight is NaN, infinite or too large to be quantised")
            matrix.fill(rows, codes=codes.reshape(slab.shape), scales=scales.reshape(len(slab), -1))
        return matrix


def _search(bits: int) -> Graph:
    """Each trial sends a block's largest weight to about the lowest code, which has no opposite and so is spare.

    The scale that then fits the codes best is the one of least squares, and the trial with the least error wins.
    """
    x, middle = parameter("blocks", F32, [sym.symbol("blocks"), GROUP]), 1 << bits - 1

    def steps(x: Value, inverse: Value) -> Value:
        return ops.clip(ops.rint(x * inverse), -middle, middle - 1)

    def inverse_of(x: Value) -> Value:
        return ops.where(abs(x) > 1e-30, 1 / x, 0)

    high, low = ops.reduce("max", x, [1]), ops.reduce("min", x, [1])
    reach = (
        np.linspace(middle - 1.4, middle + 0.85, _TRIALS)
        if bits < 6
        else np.linspace(middle - 3, middle + 0.75, _TRIALS)
    )
    inverses = inverse_of(ops.where(high > -low, high, low)) * ops.constant(-reach, F32)
    tried = steps(ops.unsqueeze(x, [2]), ops.unsqueeze(inverses, [1]))
    products, squares = (ops.reduce("add", tried * y, [1], keepdims=False) for y in (ops.unsqueeze(x, [2]), tried))
    scales = products * inverse_of(squares)
    gains = scales * products
    best = ops.reduce("max", ops.where(gains < ops.reduce("max", gains, [1]), -np.inf, scales), [1])
    scale = ops.convert(best, F16)
    codes = ops.cast(steps(x, inverse_of(ops.cast(scale, F32))) + middle, U8)
    return Graph((x,), (codes, scale), ("codes", "scales"))
