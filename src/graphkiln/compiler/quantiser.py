"""Rounding weights to a few bits, in blocks of 32 that share a scale. The search runs as generated code."""

import numpy as np

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F16, F32, I8, U8, Array
from graphkiln.base.errors import ModelError
from graphkiln.compiler.entry import compile_with
from graphkiln.compiler.options import Options
from graphkiln.graph import Graph, Value, parameter
from graphkiln.ops.nn.block_formats import GROUP, LONGEST_STRETCH, BlockFormat, BlockMatrix
from graphkiln.runtime.core.executor import Executor
from graphkiln.runtime.platform.memory import drop_pages

_TRIALS = 16


class Quantiser:
    """It compiles the search once for each format."""

    def __init__(self, options: Options) -> None:
        self._options, self._executors = options, dict[BlockFormat, Executor]()

    def __call__(self, weights: Array, bits: int) -> BlockMatrix:
        # Scales of one byte cost 4-bit codes next to no accuracy, and save a twenty-fourth of their size.
        nested = bits < 8 and weights.shape[1] % LONGEST_STRETCH == 0
        format_ = BlockFormat(bits, zero=1 << bits - 1, scales=I8 if nested else F16)
        if format_ not in self._executors:
            self._executors[format_] = Executor(compile_with(_rounding(format_), self._options))
        matrix = BlockMatrix.empty(format_, *weights.shape)
        for rows in matrix.slabs(1 << 19):
            slab = np.zeros((rows.stop - rows.start, matrix.words.shape[1] * format_.stretch), np.float32)
            slab[:, : matrix.depth] = weights[rows]
            drop_pages(weights[rows])
            parts = self._executors[format_].run([slab.reshape(-1, format_.stretch)])
            if not np.isfinite(parts["factors" if nested else "scales"]).all():
                raise ModelError("a weight is NaN, infinite or too large to be quantised")
            matrix.fill(rows, **{name: part.reshape(len(slab), -1) for name, part in parts.items()})
        return matrix


def _rounding(format_: BlockFormat) -> Graph:
    """From stretches of weights to the format's fields."""
    given = parameter("weights", F32, [stretches := sym.symbol("stretches"), format_.stretch])
    x = ops.reshape(given, (stretches * (blocks := format_.stretch // GROUP), GROUP))
    best = _best_scales(x, format_.zero)
    if format_.scales is I8:
        best = ops.reshape(best, (stretches, blocks))
        factors = ops.convert(ops.reduce("max", abs(best), [1]) / I8.highest, F16)
        multiples = _steps(best, _inverse(ops.cast(factors, F32)), -I8.lowest)
        fields = {"factors": factors, "scales": ops.cast(multiples, I8)}
        scales = ops.reshape(multiples * ops.cast(factors, F32), (x.shape[0], 1))
    else:
        fields = {"scales": ops.convert(best, F16)}
        scales = ops.cast(fields["scales"], F32)
    fields["codes"] = ops.cast(_steps(x, _inverse(scales), format_.zero) + format_.zero, U8)
    return Graph((given,), tuple(fields.values()), tuple(fields))


def _best_scales(x: Value, middle: int) -> Value:
    """Each trial sends a block's largest weight to about the lowest code, which has no opposite and so is spare.

    The scale that then fits the codes best is the one of least squares, and the trial with the least error wins.
    Large weights count for more, since a model depends on them more.
    """
    high, low = ops.reduce("max", x, [1]), ops.reduce("min", x, [1])
    reaches = np.linspace(middle - (1.4 if middle < 16 else 3), middle + 0.85, _TRIALS)
    inverses = _inverse(ops.where(high > -low, high, low)) * ops.constant(-reaches, F32)
    importance = ops.copy(ops.sqrt(x * x + ops.mean(x * x, [1])))
    tried = _steps(ops.unsqueeze(x, [2]), ops.unsqueeze(inverses, [1]), middle)
    weighted = tried * ops.unsqueeze(importance, [2])
    products, squares = (ops.reduce("add", weighted * y, [1], keepdims=False) for y in (ops.unsqueeze(x, [2]), tried))
    gains = (scales := products * _inverse(squares)) * products
    return ops.reduce("max", ops.where(gains < ops.reduce("max", gains, [1]), -np.inf, scales), [1])


def _steps(x: Value, inverse: Value, middle: float) -> Value:
    return ops.clip(ops.rint(x * inverse), -middle, middle - 1)


def _inverse(x: Value) -> Value:
    return ops.where(abs(x) > 1e-30, 1 / x, 0)
