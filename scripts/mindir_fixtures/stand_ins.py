"""Operators that MindSpore exports but cannot run on a CPU: `python scripts/mindir_fixtures/stand_ins.py`.

The functions come in pairs. The first is exported, and the second, which means the same, gives the results.
"""

import numpy as np
from exporting import Family, members, normal, save
from mindspore import mint, ops
from mindspore.mint.nn import functional as mf

INPUTS = [normal(1, 2, 3, 4), normal(4), normal(2, 2, 2, 3), np.int64([[2, 0], [1, 2]])]

PLAIN = [
    lambda x, g, w, i: (mint.argmax(x, 2, True), mint.argmin(x), mint.arange(1, 7, 2), mint.full((2,), 1.5)),
    lambda x, g, w, i: (ops.argmax(x, 2, True), ops.argmin(x).long(), ops.arange(1, 7, 2), ops.ones((2,)) * 1.5),
    lambda x, g, w, i: (mint.all(x > -1, 1), mint.any(x > 1, 1), mint.any(x > 1), mf.one_hot(i, 3)),
    lambda x, g, w, i: (ops.all(x > -1, 1), ops.any(x > 1, 1), ops.any(x > 1), ops.one_hot(i, 3)),
    lambda x, g, w, i: (mint.floor_divide(x, 0.3), mint.remainder(x, g), mint.fmod(x, g), mint.fmod(x, 0.3)),
    lambda x, g, w, i: (ops.floor_divide(x, 0.3), ops.remainder(x, g), ops.fmod(x, g), ops.fmod(x, 0.3)),
    lambda x, g, w, i: (mint.topk(x, 2, 2, False)[0], mint.sort(x, dim=2)[0], mint.argsort(x)),
    lambda x, g, w, i: (ops.topk(x, 2, 2, False)[0], ops.sort(x, 2)[0], ops.argsort(x).long()),
]

DIFFERENTIATED = [
    lambda x, g, w, i: mf.conv2d(x, w, g[:2], 2, 1),
    lambda x, g, w, i: ops.conv2d(x, w, g[:2], 2, "pad", 1),
    lambda x, g, w, i: mf.conv_transpose2d(x, w, None, 2, 1, 1),
    lambda x, g, w, i: ops.Conv2DTranspose(2, (2, 3), "pad", (1, 1, 1, 1), stride=2)(x, w, (1, 2, 5, 8)),
    lambda x, g, w, i: mf.max_pool2d(x, 2, 2, 1),
    lambda x, g, w, i: ops.max_pool2d(x, 2, 2, 1),
    lambda x, g, w, i: mf.avg_pool2d(x, 2, 2, 1),
    lambda x, g, w, i: ops.avg_pool2d(x, 2, 2, 1),
    lambda x, g, w, i: mf.adaptive_avg_pool2d(x, (2, 3)),
    lambda x, g, w, i: ops.adaptive_avg_pool2d(x, (2, 3)),
    lambda x, g, w, i: mf.interpolate(x, (5, 3), mode="bilinear"),
    lambda x, g, w, i: ops.interpolate(x, (5, 3), mode="bilinear"),
    lambda x, g, w, i: mf.layer_norm(x, (4,), g, g, 1e-3),
    lambda x, g, w, i: ops.LayerNorm(-1, -1, 1e-3)(x, g, g)[0],
    lambda x, g, w, i: mf.batch_norm(x, g[:2], g[2:] * g[2:], g[:2], g[2:]),
    lambda x, g, w, i: ops.BatchNorm()(x, g[:2], g[2:], g[:2], g[2:] * g[2:])[0],
    lambda x, g, w, i: ops.rms_norm(x, g, 1e-3)[0],
    lambda x, g, w, i: x * ops.rsqrt((x * x).mean(-1, True) + 1e-3) * g,
    lambda x, g, w, i: mf.gelu(x) + mf.gelu(g, approximate="tanh"),
    lambda x, g, w, i: ops.gelu(x) + ops.gelu(g, "tanh"),
    lambda x, g, w, i: mf.elu(x, 0.5) + mf.leaky_relu(g, 0.1),
    lambda x, g, w, i: ops.where(x > 0, x, 0.5 * ops.expm1(x)) + ops.leaky_relu(g, 0.1),
    lambda x, g, w, i: mf.softplus(x, 2, 15) + mf.mish(g),
    lambda x, g, w, i: ops.Softplus()(2 * x) / 2 + ops.mish(g),
    lambda x, g, w, i: mf.selu(x) + mf.hardtanh(g, -0.5, 0.5),
    lambda x, g, w, i: 1.050701 * ops.where(x > 0, x, 1.673263 * ops.expm1(x)) + ops.hardtanh(g, -0.5, 0.5),
    lambda x, g, w, i: mf.glu(x) + mf.logsigmoid(g[:2]),
    lambda x, g, w, i: ops.glu(x) + ops.logsigmoid(g[:2]),
    lambda x, g, w, i: mf.mse_loss(x, x * g) + mf.l1_loss(x, x * g, "sum"),
    lambda x, g, w, i: ops.mse_loss(x, x * g) + ops.l1_loss(x, x * g, "sum"),
    lambda x, g, w, i: mf.cross_entropy(x[0, 0, :2], i[0]),
    lambda x, g, w, i: ops.cross_entropy(x[0, 0, :2], i[0].int()),
    lambda x, g, w, i: mf.nll_loss(x[:, :, :2, :2], i[None] % 2),
    lambda x, g, w, i: ops.nll_loss(x[:, :, :2, :2], i[None].int() % 2),
    lambda x, g, w, i: mf.embedding(i, x[0, 0]),
    lambda x, g, w, i: ops.gather(x[0, 0], i, 0),
    lambda x, g, w, i: mint.index_select(x, 2, i[0]),
    lambda x, g, w, i: ops.index_select(x, 2, i[0]),
    lambda x, g, w, i: mint.scatter_add(x[0, 0], 1, i, x[0, 1, :2, :2]),
    lambda x, g, w, i: ops.tensor_scatter_elements(x[0, 0], i, x[0, 1, :2, :2], 1, "add"),
    lambda x, g, w, i: mint.stack([mint.tril(x), mint.cumsum(x, 2)], 1),
    lambda x, g, w, i: ops.stack([ops.tril(x), ops.cumsum(x, 2)], 1),
    lambda x, g, w, i: mint.roll(x, 1, 2),
    lambda x, g, w, i: ops.cat([x[:, :, 2:], x[:, :, :2]], 2),
    lambda x, g, w, i: mint.repeat_interleave(x, 2, 1) + x.repeat(1, 2, 1, 1),
    lambda x, g, w, i: ops.repeat_interleave(x, 2, 1) + ops.tile(x, (1, 2, 1, 1)),
    lambda x, g, w, i: mf.pad(x, (1, 2, 0, 1), value=2.0),
    lambda x, g, w, i: ops.pad(x, (1, 2, 0, 1), value=2.0),
    lambda x, g, w, i: mf.pad(x, (1, 2, 0, 1), "reflect") + mf.pad(x, (1, 2, 0, 1), "replicate"),
    lambda x, g, w, i: ops.pad(x, (1, 2, 0, 1), "reflect") + ops.pad(x, (1, 2, 0, 1), "replicate"),
    lambda x, g, w, i: mint.var(x, 2) + mint.std(x, 2, correction=0) + mint.logsumexp(x, 2),
    lambda x, g, w, i: ops.var(x, 2, True) + ops.std(x, 2) + ops.logsumexp(x, 2),
    lambda x, g, w, i: mint.norm(x, 2, 2) + mint.linalg.vector_norm(x, 1, 2),
    lambda x, g, w, i: ops.norm(x, dim=2) + x.abs().sum(2),
    lambda x, g, w, i: mint.mm(x[0, 0], x[0, 1].T) + mint.addmm(g[:3], x[0, 0], x[0, 1].T, beta=2, alpha=3),
    lambda x, g, w, i: 4 * ops.matmul(x[0, 0], x[0, 1].T) + 2 * g[:3],
    lambda x, g, w, i: mint.baddbmm(g[:3], x[0], x[0].swapaxes(1, 2), beta=2, alpha=3),
    lambda x, g, w, i: 3 * ops.bmm(x[0], x[0].swapaxes(1, 2)) + 2 * g[:3],
    lambda x, g, w, i: mint.log2(x * x) + mint.log10(g * g) + mint.atan2(x, g) + mint.asin(x / 4),
    lambda x, g, w, i: ops.log2(x * x) + ops.log10(g * g) + ops.atan2(x, g) + ops.asin(x / 4),
]

if __name__ == "__main__":
    exported, oracle = (Family(members(INPUTS, PLAIN[side::2], DIFFERENTIATED[side::2])) for side in (0, 1))
    save("family_stand_ins", exported, INPUTS, oracle=oracle)
