"""Models with many results, one for each family of operators: `python scripts/mindir_fixtures/families.py [NAME ...]`.

Each family has its inputs, functions that are only run, and functions that are differentiated too.
"""

import mindspore as ms
import numpy as np
from exporting import Family, integers, main, members, normal, save
from mindspore import mint, ops
from mindspore.mint.nn import functional as mf

FAMILIES = {}

FAMILIES["arithmetic"] = (
    [normal(2, 3), normal(3), integers(9, 2, 3) - 4],
    [
        lambda x, y, i: (x == y, x != y, x >= y, x <= 0.5, i > 0.5, mint.greater_equal(x, 0.1), ops.isclose(x, y)),
        lambda x, y, i: (ops.logical_and(x > 0, y > 0), ops.logical_or(x > 0, y > 0), ops.logical_not(x > 0)),
        lambda x, y, i: (ops.logical_xor(x > 0, y > 0), i & 3, i | 4, i ^ 5),
        lambda x, y, i: (i // 3, i % 3, i / 2, i * 0.5, i + x, 2 - i, x // 0.3, x % 0.7, (x > 0) * 2, i**2),
        lambda x, y, i: (i.astype(ms.uint8) + i.astype(ms.int8), x.half() * 2, x.half() + y, i.long() + i, x.int()),
        lambda x, y, i: (ops.div(x, y, rounding_mode="floor"), ops.div(x, y, rounding_mode="trunc"), ops.fmod(x, y)),
        lambda x, y, i: (mint.div(x, y, rounding_mode="floor"), mint.div(x, 0.3, rounding_mode="trunc")),
        lambda x, y, i: (ops.floor(x), ops.ceil(x), ops.round(x), ops.trunc(x), ops.sign(x), ops.sign(i)),
        lambda x, y, i: (ops.isnan(ops.log(x)), ops.isinf(x / i), ops.isfinite(x / i), ops.nan_to_num(x / i, 1, 2, 3)),
        lambda x, y, i: (ops.DivNoNan()(x, i.float()), ops.stop_gradient(x), ops.Mod()(i, 3), ops.TruncateDiv()(i, 3)),
    ],
    [
        lambda x, y, i: (x + y) * (x - y) / (y * y + 1) - 2 / (x * x + 1) + (-x) / 3,
        lambda x, y, i: mint.add(x, y, alpha=2) * mint.sub(x, y, alpha=3),
        lambda x, y, i: mint.add(x, 2) * mint.sub(y, 3) + mint.mul(x, 2) + mint.div(y, 2),
        lambda x, y, i: ops.maximum(x, y) + ops.minimum(x, y * 2),
        lambda x, y, i: ops.exp(x) + ops.log(x.abs()) + ops.log1p(y.square()) + ops.expm1(y),
        lambda x, y, i: ops.sqrt(x * x + 1) + ops.rsqrt(y * y + 1) + ops.reciprocal(y * y + 1),
        lambda x, y, i: x**3 + (x * x + 1) ** y + 2**y,
        lambda x, y, i: mint.pow(x, 2) + mint.pow(2, y),
        lambda x, y, i: ops.sin(x) + ops.cos(y) + ops.tan(x / 4) + ops.erf(x) + ops.erfc(y),
        lambda x, y, i: ops.asin(x / 4) + ops.acos(y / 4) + ops.atan(x) + ops.atan2(x, y),
        lambda x, y, i: ops.sinh(x) + ops.cosh(y) + ops.asinh(x) + ops.acosh(y + 5) + ops.atanh(x / 4),
        lambda x, y, i: ops.clamp(x, -0.5, 0.5) + ops.clip_by_value(y, -0.2, 0.7),
        lambda x, y, i: mint.clamp(x, min=y) + mint.clamp(x, max=0.3),
        lambda x, y, i: ops.where(i > 0, x, y) + x.masked_fill(i < 0, 2.0),
        lambda x, y, i: ops.addn([x, x * y, x]) + ops.SquaredDifference()(x, y),
        lambda x, y, i: ops.lerp(x, y, 0.3) + ops.xlogy(x, y * y),
        lambda x, y, i: ops.addcmul(x, x, y, 0.5) + ops.addcdiv(x, y, x * x + 1, 0.5),
        lambda x, y, i: ops.log2(x * x) + ops.log10(y * y),
        lambda x, y, i: ops.RealDiv()(x, y * y + 1),
    ],
)

FAMILIES["activations"] = (
    [normal(2, 3, 4) * 3, normal(3)],
    [],
    [
        lambda x, w: ops.relu(x),
        lambda x, w: ops.relu6(x * 2),
        lambda x, w: ops.sigmoid(x),
        lambda x, w: ops.tanh(x),
        lambda x, w: ops.gelu(x),
        lambda x, w: ops.gelu(x, "tanh"),
        lambda x, w: ops.fast_gelu(x),
        lambda x, w: ops.silu(x),
        lambda x, w: ops.elu(x),
        lambda x, w: ops.selu(x),
        lambda x, w: ops.celu(x, 1.0),
        lambda x, w: ops.leaky_relu(x, 0.1),
        lambda x, w: ops.prelu(x, w),
        lambda x, w: ops.hardswish(x),
        lambda x, w: ops.hardsigmoid(x),
        lambda x, w: ops.hardtanh(x),
        lambda x, w: ops.hardshrink(x, 1.0),
        lambda x, w: ops.softshrink(x, 1.0),
        lambda x, w: ops.Softplus()(x),
        lambda x, w: ops.softsign(x),
        lambda x, w: ops.mish(x),
        lambda x, w: ops.logsigmoid(x),
        lambda x, w: ops.glu(x),
        lambda x, w: ops.softmax(x, 1),
        lambda x, w: mf.softmax(x, -1),
        lambda x, w: ops.log_softmax(x, 1),
        lambda x, w: mf.log_softmax(x, -1),
    ],
)

FAMILIES["reductions"] = (
    [normal(2, 3, 4)],
    [
        lambda x: (ops.all(x > -1, 1), ops.any(x > 1), (x > 0).sum()),
        lambda x: (ops.argmax(x, 1), ops.argmin(x, 2), x.argmax(), ops.Argmax(0)(x), x.argmin(1)),
        lambda x: (ops.max(x, 1), ops.min(x, 2, True), ops.sort(x, 1, True), ops.topk(x, 2, 1, False), x.argsort()),
        lambda x: (mint.max(x, 1), mint.min(x, 2, True)),
        lambda x: (ops.CumSum(True, True)(x, 1), ops.cumprod(x, 2)),
    ],
    [
        lambda x: x.sum(1) + ops.ReduceSum(True)(x, (0, 1))[0] + x.sum(),
        lambda x: x.mean(1) + ops.mean(x),
        lambda x: mint.mean(x, (0, 2), True),
        lambda x: ops.amax(x, 1) + ops.amin(x, 1) * 2,
        lambda x: x.max() + x.min(),
        lambda x: mint.max(x) + mint.min(x),
        lambda x: ops.max(x, 1)[0] + ops.min(x, 1)[0],
        lambda x: ops.prod(x, 1),
        lambda x: mint.prod(x, 1),
        lambda x: ops.logsumexp(x, 1),
        lambda x: x.var(1) + x.std(1),
        lambda x: ops.var(x, 1, True) + ops.std(x, 1, True),
        lambda x: ops.norm(x) + ops.norm(x, 1, 2) + ops.norm(x, dim=2),
        lambda x: ops.LpNorm([1], 3)(x),
        lambda x: ops.L2Normalize(1)(x) + 1,
        lambda x: ops.cumsum(x, 1),
        lambda x: ops.topk(x, 2)[0],
        lambda x: ops.sort(x, 1)[0],
        lambda x: ops.clip_by_norm(x, 1.0)[0] + 1,
    ],
)


def assigned(x, i):
    x = x * 2
    x[0, 1:] = 5.0
    x[:, 0] += 1
    return x


def in_place(x, i):
    x = x * 2
    x += 1
    x *= x
    x -= 3
    x /= 2
    return x


FAMILIES["movement"] = (
    [normal(2, 3, 4), integers(3, 2, 2, dtype=np.int64)],
    [
        lambda x, i: (ops.ones_like(x), ops.zeros_like(i), ops.zeros((2, 2), ms.int32), ops.full((2,), 3.0)),
        lambda x, i: (ops.eye(2, 3), ops.arange(1, 8, 3), ops.linspace(0, 1, 4), ops.full_like(x, 2), x.new_ones(2)),
        lambda x, i: (mint.ones((2,)), mint.zeros((2,)), mint.ones_like(i), mint.zeros_like(x, dtype=ms.int32)),
        lambda x, i: mint.arange(0, 5, 2),
        lambda x, i: (ops.one_hot(i, 3), ops.one_hot(i, 4, 2.0, -1.0, 1)),
        lambda x, i: (ops.TensorShape()(x), ops.dyn_shape(i)),
        lambda x, i: ops.meshgrid(i[0], i[1], indexing="xy"),
        # MindSpore's gradient of a slice with a negative step is wrong on a CPU.
        lambda x, i: ops.strided_slice(x, (1, 0, 3), (2, 0, 0), (1, 1, -2), 0, 4, 2, 0, 1),
        lambda x, i: x[-1, 0, :0:-1],
        assigned,
        in_place,
    ],
    [
        lambda x, i: x[1, ::2, -3:] + x[..., None, 0][0, 0],
        lambda x, i: ops.slice(x, (0, 1, 1), (2, 2, 3)) + x.narrow(2, 1, 3)[:, 1:],
        lambda x, i: mint.narrow(x, 1, 1, 2),
        lambda x, i: mint.select(x, 1, 2),
        lambda x, i: x[:, i],
        lambda x, i: x[i[0] % 2, i[1]],
        lambda x, i: ops.gather(x, i, 2),
        lambda x, i: ops.gather(x, i, 1, 1),
        lambda x, i: ops.index_select(x, 1, i[0]),
        lambda x, i: ops.gather_elements(x[0, :2, :2], 1, i % 2),
        lambda x, i: mint.gather(x[0], 1, i),
        lambda x, i: ops.gather_nd(x, i % 2),
        lambda x, i: ops.scatter_nd(i, x[0, :2], (3, 3, 4)),
        lambda x, i: ops.tensor_scatter_add(x, i % 2, x[0, :2]),
        lambda x, i: ops.TensorScatterUpdate()(x, i[:1] % 2, x[0, :1]),
        lambda x, i: ops.tensor_scatter_elements(x[0], i, x[1, :2, :2], 1, "add"),
        lambda x, i: ops.scatter(x[0], 0, i[:1], x[1, :1, :2]),
        lambda x, i: ops.unsorted_segment_sum(x, i[0], 4),
        lambda x, i: ops.tril(x, 1) + ops.triu(x, -1),
        lambda x, i: ops.cat([x, x[:, :1] * 2], 1),
        lambda x, i: ops.stack([x, x * 2], -1),
        lambda x, i: ops.unstack(x, 1)[2] + ops.unbind(x, 1)[0],
        lambda x, i: ops.split(x, 2, 2)[1] + ops.split(x, [1, 3], 2)[0] + ops.chunk(x, 2, 2)[0],
        lambda x, i: mint.split(x, 3, 2)[1] + mint.split(x, [1, 3], 2)[1],
        lambda x, i: mint.chunk(x, 2, 1)[1],
        lambda x, i: ops.tile(x[0], (2, 1, 2)),
        lambda x, i: ops.repeat_interleave(x, 2, 1),
        lambda x, i: x[:, :1].broadcast_to((2, -1, 2, 4)) + x[0, 0].expand_as(x[:, :2]),
        lambda x, i: x.unsqueeze(1).squeeze(1).flatten(start_dim=1).T + ops.expand_dims(x, 0).squeeze()[0, 0, 0],
        lambda x, i: mint.transpose(mint.permute(x, (2, 0, 1)), 0, 1),
        lambda x, i: mint.flatten(mint.squeeze(mint.unsqueeze(mint.reshape(x, (4, 6)), 0), 0)),
        lambda x, i: x.view(6, 4).contiguous().t(),
        lambda x, i: ops.flip(x, (0, 2)),
        lambda x, i: ops.Pad(((0, 0), (1, 0), (1, 2)))(x),
        lambda x, i: ops.pad(x, (1, 2, 0, 1), value=1.5),
        lambda x, i: ops.pad(x, (1, 2), "reflect"),
        lambda x, i: ops.pad(x, (1, 2), "replicate"),
        lambda x, i: ops.pad(x, (1, 2), "circular"),
        lambda x, i: ops.MirrorPad("SYMMETRIC")(x, ms.Tensor([[0, 0], [1, 0], [1, 2]])),
        lambda x, i: ops.MirrorPad("REFLECT")(x, ms.Tensor([[0, 0], [1, 0], [1, 2]])),
    ],
)

FAMILIES["layers"] = (
    [normal(2, 4, 3, 4), normal(4), normal(4), normal(5, 4)],
    [
        lambda x, g, b, w: (ops.dropout(x, 0.5, False), ops.Dropout(1.0)(x)[0], ops.dropout2d(x, 0.0)),
    ],
    [
        lambda x, g, b, w: ops.dense(x, w, w[:, 0]),
        lambda x, g, b, w: mf.linear(x[0, 0], w),
        lambda x, g, b, w: ops.matmul(x, w.T) + ops.matmul(w, g),
        lambda x, g, b, w: mint.matmul(x, w.T) + mint.matmul(w, g),
        lambda x, g, b, w: ops.bmm(x[0], x[1].swapaxes(1, 2)) + ops.BatchMatMul(False, True)(x, x),
        lambda x, g, b, w: mint.bmm(x[0], x[1].swapaxes(1, 2)),
        lambda x, g, b, w: ops.addmm(g, w.T, w, beta=0.5, alpha=2),
        lambda x, g, b, w: ops.outer(g, b),
        lambda x, g, b, w: ops.LayerNorm(-1, -1, 1e-3)(x, g, b)[0],
        lambda x, g, b, w: ops.LayerNorm(2, 3, 1e-5)(x, g, b)[0],
        lambda x, g, b, w: ops.group_norm(x, 2, g, b, 1e-3),
        lambda x, g, b, w: ops.BatchNorm(False, 1e-3)(x, g, b, w[0], w[1] * w[1] + 1)[0],
        lambda x, g, b, w: ops.Dropout(1.0)(x)[0],
        lambda x, g, b, w: ops.LRN(1, 1.0, 0.5, 0.75)(x),
    ],
)

FAMILIES["windows"] = (
    [normal(1, 4, 5, 6), normal(4, 2, 2, 3) / 4],
    [
        lambda x, w: ops.max_pool2d(x, 2, 2, 1, return_indices=True),
        lambda x, w: ops.adaptive_max_pool2d(x, (2, 4), True),
    ],
    [
        lambda x, w: ops.conv2d(x, w, w[:, 0, 0, 0], (2, 1), "pad", (1, 2), (1, 2), 2),
        lambda x, w: ops.conv2d(x, w[:, :1], None, 2, "same", groups=4),
        lambda x, w: ops.conv1d(x[:, :, 0], w[:, :, 0], None, 2, "pad", 1, groups=2),
        lambda x, w: ops.Conv2DTranspose(4, (2, 3), "pad", (0, 0, 1, 1), stride=2)(x, w, (1, 2, 10, 11)),
        lambda x, w: ops.Conv2DTranspose(4, (2, 3), "same", stride=2)(x, w, (1, 2, 10, 12)),
        lambda x, w: ops.conv3d(x[None], w[:2, None], None, (1, 2, 2), "same"),
        lambda x, w: ops.conv3d(x[None], w[:2, None], None, 2, "pad", (1, 0, 1)),
        lambda x, w: ops.Conv3DTranspose(1, 2, (2, 2, 3), 1, "pad", 1, 2, output_padding=1)(x[None], w[None, :2]),
        lambda x, w: ops.MaxPool((3, 2), (2, 1), "same")(x),
        lambda x, w: ops.AvgPool((3, 2), (2, 1), "same")(x),
        lambda x, w: ops.AvgPool(2, 2)(x),
        lambda x, w: ops.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x, w: ops.avg_pool2d(x, 3, 2, 1, True, False),
        lambda x, w: ops.avg_pool2d(x, 3, 2, 1, True, True),
        lambda x, w: ops.avg_pool2d(x, 2, 2, divisor_override=3),
        lambda x, w: ops.avg_pool1d(x[0], 2, 2),
        lambda x, w: ops.MaxPool3D(2, (1, 2, 2), "same")(x[None]),
        lambda x, w: ops.MaxPool3D(3, 2, "pad", 1, True)(x[None]),
        lambda x, w: ops.max_pool3d(x[None], 2, 2, 1),
        lambda x, w: ops.AvgPool3D(2, (1, 2, 2), "same")(x[None]),
        lambda x, w: ops.adaptive_avg_pool2d(x, 1),
        lambda x, w: ops.adaptive_avg_pool2d(x, (3, None)),
        lambda x, w: ops.adaptive_avg_pool3d(x[None], (2, 2, 4)),
        lambda x, w: ops.adaptive_max_pool2d(x, (2, 4)),
        lambda x, w: ops.interpolate(x[:, :1], (10, 9)),
        lambda x, w: ops.ResizeNearestNeighbor((7, 4), True)(x[:, :1]),
        lambda x, w: ops.interpolate(x[:, :1], (8, 4), mode="bilinear"),
        lambda x, w: ops.interpolate(x[:, :1], (8, 4), mode="bilinear", align_corners=True),
        lambda x, w: ops.interpolate(x[:, :1], (8, 4), mode="bicubic"),
        lambda x, w: ops.interpolate(x[0, :1], (9,), mode="linear"),
        lambda x, w: ops.interpolate(x[None], (2, 6, 3), mode="trilinear"),
        lambda x, w: ops.interpolate(x[None], (2, 6, 3)),
        lambda x, w: mf.interpolate(x[:, :1], scale_factor=2.0),
        lambda x, w: ops.pixel_shuffle(x, 2),
    ],
)

FAMILIES["losses"] = (
    [normal(4, 3), np.abs(np.tanh(normal(4, 3))), np.int32([2, 0, 1, 2])],
    [],
    [
        lambda x, p, i: ops.cross_entropy(x, i),
        lambda x, p, i: ops.cross_entropy(x, i, ops.stop_gradient(p[0]), 1, "sum", 0.1),
        lambda x, p, i: ops.cross_entropy(x, p),
        lambda x, p, i: ops.nll_loss(x, i, reduction="none"),
        lambda x, p, i: ops.NLLLoss("mean", 1)(x, i, ops.stop_gradient(p[0]))[0],
        lambda x, p, i: ops.NLLLoss("none")(x, i, ops.stop_gradient(p[0]))[0],
        lambda x, p, i: ops.SoftmaxCrossEntropyWithLogits()(x, ops.stop_gradient(p))[0],
        lambda x, p, i: ops.SparseSoftmaxCrossEntropyWithLogits()(x, i),
        lambda x, p, i: ops.mse_loss(x, p) + ops.l1_loss(x, p),
        lambda x, p, i: ops.binary_cross_entropy(ops.sigmoid(x), p),
        lambda x, p, i: ops.binary_cross_entropy(ops.sigmoid(x), p, p, "none"),
        lambda x, p, i: ops.binary_cross_entropy_with_logits(x, p),
        lambda x, p, i: ops.binary_cross_entropy_with_logits(x, p, p[0], p[1], "sum"),
        lambda x, p, i: ops.SigmoidCrossEntropyWithLogits()(x, p),
        lambda x, p, i: ops.smooth_l1_loss(x, p, 0.7),
        lambda x, p, i: ops.smooth_l1_loss(x, p, 0.7, "mean"),
        lambda x, p, i: ops.huber_loss(x, p),
        lambda x, p, i: ops.kl_div(x, p, "batchmean"),
        lambda x, p, i: ops.kl_div(x, p, "mean"),
        lambda x, p, i: ops.kl_div(x, p, "none"),
        lambda x, p, i: ops.L2Loss()(x),
        lambda x, p, i: ops.cosine_similarity(x, p),
    ],
)


def updated(x, i):
    x = x * 2
    y = x + 5
    x *= 2
    x /= y
    x -= y
    x += y * y
    x //= 0.7
    return x


def masked(x, i):
    y, z = x + 1, x * 3
    y[y > 1] = 0.0
    z[i] = x[:2]
    return y, z


FAMILIES["assorted"] = (
    [normal(3, 4), np.int64([2, 0])],
    [
        updated,
        masked,
        lambda x, i: (ops.masked_select(x, x > 0), ops.nonzero(x > 0)),
        lambda x, i: (x.to(ms.float16), x.type_as(i), x.copy(), ~(x > 0), ~i, ops.FloorMod()(x, 0.3), x.new_zeros(2)),
        lambda x, i: (ops.ReduceProd()(x, 1), ops.Identity()(x), ops.Inv()(x)),
        lambda x, i: ops.dropout3d(x.view(1, 3, 1, 2, 2), 0.0),
    ],
    [
        lambda x, i: mint.where(x > 0, x, 2.0) + mint.broadcast_to(x[0], (3, 4)),
    ],
)


FAMILIES["edges"] = (
    [np.float32([[np.inf, -np.inf, 7, 0], [25, -35, 0.5, 6]]), normal(1, 1, 2, 2, 2)],
    [
        lambda x, w: (ops.atan2(x, x[:, ::-1] * x), ops.atan2(x, -x), ops.log(ops.erfc(x[0, 2:]))),
        lambda x, w: (ops.lgamma(w), ops.digamma(w), ops.erfinv(w / 4)),
        lambda x, w: ops.Conv3DTranspose(1, 1, 2, pad_mode="same", stride=3)(w, w),
    ],
    [],
)


def export(name):
    inputs = FAMILIES[name][0]
    save(f"family_{name}", Family(members(*FAMILIES[name])), inputs)


if __name__ == "__main__":
    main(dict.fromkeys(FAMILIES, export))
