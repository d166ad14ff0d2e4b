"""Elementwise operators."""

import numpy as np
from differential.arrays import BOOL, F32, NARROW, code_of, is_float
from differential.builder import allowed_types
from differential.recipes import recipe
from differential.undefined import require


@recipe("Relu Neg Abs Sigmoid Tanh Exp Sqrt", 2)
@recipe("Ceil Floor Round Sign Not BitwiseNot IsNaN Identity Reciprocal Log Erf Softplus HardSwish")
@recipe("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Expm1 Log1p Mish Softsign", 0.4)
def unary(g, op):
    g.op(op, g.pick(op))


@recipe("LeakyRelu Elu Celu Selu HardSigmoid ThresholdedRelu Swish Shrink Gelu IsInf", 0.7)
def activation(g, op):
    numbers = {name: g.maybe(0.25, 0.5, 1.0, 2.0) for name in ("alpha", "beta", "gamma", "bias", "lambd")}
    flags = {name: g.maybe(0, 1) for name in ("detect_negative", "detect_positive")}
    g.op(op, g.pick(op), approximate=g.maybe("none", "tanh"), **numbers, **flags)


@recipe("Add Mul", 8)
@recipe("Sub Div", 4)
@recipe("Equal Less Greater LessOrEqual GreaterOrEqual And Or Xor BitwiseAnd BitwiseOr BitwiseXor Mod")
def binary(g, op):
    x = g.pick(op)
    y = g.partner(x, style="positive" if op in ("Div", "Mod") and g.chance(0.3) else None)
    fmod = 1 if is_float(x.dtype) and g.opset < 28 else g.maybe(0, 1)
    g.op(op, *g.sample([x, y], 2), fmod=fmod)


@recipe("Max Min Sum Mean")
def variadic(g, op):
    x = g.pick(op)
    others = [g.partner(x, widen=False) if g.opset > 7 else g.fresh(x.dtype, x.shape) for _ in range(g.one(0, 1, 1, 2))]
    g.op(op, *g.sample([x, *others], len(others) + 1))


@recipe("Pow", 2)
def power(g, op):
    x = g.pick(op)
    dtype = g.choice(allowed_types(op, g.opset, 1)) if g.opset >= 12 and g.chance(0.3) else x.dtype
    exponent = np.array(g.one(2, 2, 3, 0.5, -1, -0.5, 1, 0, 4, -2, 1.5)).astype(dtype)
    g.op(op, x, g.known(exponent, dtype) if g.chance(0.6) else g.partner(x, dtype, g.maybe("coarse")))


@recipe("BitShift")
def shift(g, op):
    x = g.pick(op)
    # From opset 28, every count has a meaning.
    counts = (
        g.partner(x)
        if g.opset >= 28 and g.chance()
        else g.integers(g.one([], x.shape), 0, 8 * x.dtype.itemsize, x.dtype)
    )
    g.op(op, x, counts, direction=g.one("LEFT", "RIGHT"))


@recipe("PRelu")
def prelu(g, op):
    x = g.pick(op)
    g.op(op, x, g.partner(x, widen=False))


@recipe("Where", 3)
def where(g, op):
    x = g.pick(op, slot=1)
    test = g.op("Less", x, g.partner(x, widen=False)) if x.dtype != BOOL and g.chance(0.3) else g.partner(x, BOOL)
    g.op(op, test, *g.sample([x, g.partner(x, widen=False)], 2))


@recipe("Clip", 2)
def clip(g, op):
    x = g.pick(op)
    low, high = g.maybe(-1.0, 0.0, 0.0, 2.0), g.maybe(1.0, 6.0, 0.5)
    ends = [end if end is None or g.opset < 11 else np.array(end).astype(x.dtype) for end in (low, high)]
    g.op(op, x, min=ends[0], max=ends[1])


@recipe("Cast", 6)
@recipe("CastLike")
def cast(g, op):
    x, allowed = g.pick(op), allowed_types(op, g.opset, "result")
    dtype = g.choice([dtype for dtype in allowed if dtype not in NARROW or g.chance(0.4)] + [F32] * 3)
    like = [g.fresh(dtype, g.shape(1))] if op == "CastLike" else []
    rounding = g.maybe("up", "down", "nearest") if "e8m0" in dtype.name else None
    y = g.op(op, x, *like, to=code_of(dtype), saturate=g.maybe(0, 1), round_mode=rounding)
    if dtype in NARROW and g.chance(0.7):
        g.op("Cast", y, to=code_of(F32))


@recipe("BitCast")
def bitcast(g, op):
    x = g.pick(op, where=lambda x: x.dtype != BOOL and (x.dtype not in NARROW or "float8" in x.dtype.name))
    allowed = allowed_types(op, g.opset, "result")
    require(same := [dtype for dtype in allowed if dtype.itemsize == x.dtype.itemsize and dtype != BOOL])
    g.op(op, x, to=code_of(g.choice(same)))


@recipe("Dropout", 0.5)
def dropout(g, op):
    ratio, training = g.maybe(0.0, 0.5), g.maybe(np.array(False))
    ratio = ratio if ratio is None or g.opset < 12 else np.array(ratio, F32)
    g.op(op, g.pick(op), ratio=ratio, training_mode=training, outputs=g.one(1, 2) if g.opset >= 12 else 1)
