"""The operands for which the standard gives an operator no one result. No generated graph holds such a node."""

import numpy as np
from differential.arrays import BOOL, F64, is_float, limits
from onnx import helper

# The standard does not say where NaN goes in their order.
_ORDERING = set("ArgMax ArgMin TopK Hardmax Unique MaxPool GlobalMaxPool MaxRoiPool".split())
# Sums and products of many terms: whether huge ones overflow, or tiny ones vanish, depends on the order.
_ACCUMULATING = set(
    """ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum CumSum CumProd Sum Mean MatMul
    Gemm Conv AveragePool GlobalAveragePool LpPool GlobalLpPool LRN LpNormalization
    BatchNormalization LayerNormalization InstanceNormalization GroupNormalization RMSNormalization
    MeanVarianceNormalization RotaryEmbedding""".split()
)
# Formulas that are equal for finite operands, such as a weight of 0 and no term, differ for others.
_FINITE = set(
    """Resize Upsample GridSample RoiAlign DeformConv AffineGrid Det DFT STFT RNN GRU LSTM Attention LinearAttention
    FlexAttention DynamicQuantizeLinear NonMaxSuppression Range NegativeLogLikelihoodLoss
    SoftmaxCrossEntropyLoss Adam Adagrad Momentum CausalConvWithState GroupedMatMul OneHot MaxRoiPool Einsum""".split()
)
# References work these out in floats, so only small integers have one result.
_SMALL_INTEGERS = set(
    """ReduceMean ReduceL2 ReduceLogSum ReduceLogSumExp ReduceProd ReduceSumSquare ReduceL1 ReduceSum Pow Gemm Shrink
    Erf Resize Upsample""".split()
)


class UndefinedError(Exception):
    """The node is invalid, or has no one result."""


def require(condition, reason="the operands do not suit"):
    if not condition:
        raise UndefinedError(reason)


def _moderate(x):
    sizes = np.abs(x[np.isfinite(x) & (x != 0)])
    return not sizes.size or (sizes.min() > 1e-15 and sizes.max() < 1e12)


def _fits(values, dtype):
    info = limits(dtype)
    return np.all((np.trunc(values) >= info.min) & (np.trunc(values) < info.max + 1))


def check_defined(op, arrays, attributes, opset):
    given = [x for x in arrays if x is not None]
    floats = [x.astype(F64) for x in given if is_float(x.dtype)]
    if op in _ORDERING:
        require(not any(np.isnan(x).any() for x in floats), "NaN has no order")
    if op in _ACCUMULATING or op in _FINITE:
        require(all(map(_moderate, floats)), "overflow depends on the order")
    if op in _FINITE:
        require(
            all(np.isfinite(x).all() for x in floats[: 3 if op == "Attention" else None]), "it needs finite operands"
        )
    if op in _SMALL_INTEGERS and not is_float(given[0].dtype):
        largest = max(np.abs(x.astype(F64)).max(initial=0) for x in given[: 3 if op == "Gemm" else 1])
        require(largest < 1 << 12, "references round large integers")
    if rule := _RULES.get(op):
        require(rule(*arrays, **attributes), f"{op} is undefined here")


def _cast(x, like=None, to=None, **_):
    dtype = like.dtype if to is None else helper.tensor_dtype_to_np_dtype(to)
    if "e8m0" in dtype.name:
        return np.all((x.astype(F64) > 1e-30) & (x.astype(F64) < 1e30))
    if "fnuz" in dtype.name:  # what infinity gives has changed, and onnx.reference knows only the new rule
        return not np.isinf(x.astype(F64)).any()
    if dtype.name == "float4_e2m1fn":
        return not np.isnan(x.astype(F64)).any()
    return is_float(dtype) or dtype == BOOL or not is_float(x.dtype) or _fits(x.astype(F64), dtype)


def _divide(a, b, **_):
    return is_float(a.dtype) or (
        b.all() and not (a.dtype.kind == "i" and np.any((a == limits(a.dtype).min) & (b == -1)))
    )


def _power(a, b):
    if is_float(a.dtype):
        return is_float(b.dtype) or np.abs(b.astype(F64)).max(initial=0) < 1 << 53
    exponent = b.astype(F64)
    return np.all((exponent >= 0) & (exponent % 1 == 0) & (np.abs(a.astype(F64)) ** exponent < 1 << 24))


def _product(x, *_, **__):
    sizes = np.abs(x.astype(F64))
    return np.abs(np.log2(sizes[np.isfinite(sizes) & (sizes > 0)])).sum() < (120 if is_float(x.dtype) else 30)


def _covers(kernel_shape, auto_pad=b"", strides=(), **_):
    """With gaps between its windows, SAME may ask for negative padding, on which runtimes differ."""
    return not auto_pad.startswith(b"SAME") or all(stride <= size for stride, size in zip(strides, kernel_shape))


def _pools(x, dilations=(), **given):
    """A dilated window could step over a short axis, and hold nothing but padding."""
    return _covers(**given) and all(step <= size for step, size in zip(dilations, x.shape[2:]))


def _has_no_minus_infinity(x, *_, **__):
    return not np.isneginf(x.astype(F64)).any()


_RULES = {
    "Cast": _cast,
    "CastLike": _cast,
    "QuantizeLinear": lambda x, *_, **__: not np.isnan(x.astype(F64)).any(),
    "Div": _divide,
    "Mod": _divide,
    "Pow": _power,
    "Shrink": lambda x, bias=0.0, lambd=0.5: x.dtype.kind != "u" or not np.any((x > lambd) & (x < bias)),
    "ConvTranspose": lambda x, w, *_, **given: _covers(**given | {"kernel_shape": w.shape[2:]}),
    **dict.fromkeys(["LpPool", "AveragePool"], _pools),
    # The references start from the lowest finite number.
    "MaxPool": lambda x, **given: _pools(x, **given) and _has_no_minus_infinity(x),
    "GlobalMaxPool": _has_no_minus_infinity,
    "BitCast": lambda x, **_: not is_float(x.dtype) or not np.isnan(x.astype(F64)).any(),
    **dict.fromkeys(["ArgMax", "ArgMin"], lambda x, axis=0, **_: x.shape[axis]),
    "ReduceProd": _product,
    "CumProd": _product,
    "ReduceMean": lambda x, *_, **__: x.size,
    "ReduceLogSum": lambda x, *_, **__: is_float(x.dtype) or (x.size and np.all(x > 0)),
    "ReduceLogSumExp": lambda x, *_, **__: is_float(x.dtype),
}
