"""The ATen adapters against eager PyTorch. Each line of a table is one case, and a whole table is one model."""

import numpy as np
import pytest

import graphkiln as gk

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from graphkiln.frontends.torch.decompositions import decompositions  # noqa: E402
from graphkiln.frontends.torch.operators.complex_numbers import find_complex_adapter  # noqa: E402
from graphkiln.frontends.torch.registry import find_adapter  # noqa: E402
from graphkiln.frontends.torch.tensors import to_array, to_tensor  # noqa: E402

NAMES = {"torch": torch, "F": torch.nn.functional, "aten": torch.ops.aten, "inf": torch.inf}

ELEMENTWISE = """
torch.stack([a.abs(), a.atan(), a.ceil(), a.erfc(), a.exp2(), a.round(decimals=1), a.trunc(), a.abs().log10()])
torch.stack([a.lgamma(), a.digamma(), a.tanh().erfinv()])
torch.stack([e.sign(), e.clamp(-1, 1), e.fmax(a[0]), e.atan2(e.flip(0)), e.nan_to_num(0, 9, -9), e.relu()])
torch.stack([e.isnan(), e.isinf(), e.signbit(), e >= 0, e.logical_xor(i[0])])
torch.stack([a % -0.7, a.fmod(0.7), a // 0.3, a.div(b, rounding_mode="trunc"), a.add(b, alpha=2), 2 - a, 2**a, a**-2])
torch.stack([i % -3, i.fmod(3), i // -2, i.div(2, rounding_mode="trunc"), i**2, ~i, i << 2, i >> 1, i & 5])
i / 2, i * 0.5, i.sqrt(), i > 0.5, i.byte() + 300, i.byte() < i.char(), i.int() + i[0, 0], a + a.double()[0, 0]
m + m.flip(0), m * m.flip(1), m + 1, m.sum(), torch.where(m, i, 0.5), a.masked_fill(m, -inf)
a.half() * 1e5, a.half() * 1e-5, a.bfloat16() + b.half(), a.bfloat16().sigmoid(), a.double().exp()
torch.stack([F.elu(a), F.selu(a), F.softplus(a, 2, 1), F.hardswish(a), F.mish(a), F.gelu(a, approximate="tanh")])
"""
SHAPES = """
x.permute(0, 2, 3, 1).reshape(2, -1)[:, -9::2], x[-1, :, None].squeeze(), a.t().expand(2, -1, -1), a[2:1]
*a.split(4, 1), *a.unbind(0), torch.cat([a, i, a[0, :0]]), a.repeat(2, 1, 2).flip(0, 2), a.roll(2, 1)
a.unfold(1, 3, 2), x.diagonal(1, 3, 1), a.t().as_strided((2, 2), (3, 2), 1), a.tril(1), a.view(torch.int16)
a.slice_scatter(b[:, :3], 1, 1, None, 2), a.select_scatter(b[0], 0, -2), a.diagonal_scatter(b[0, :4], 1)
F.pad(x, (1, -2, 0, 2), value=3), F.pad(x, (2, -1, 1, 1), "reflect"), F.pad(x, (1, 2, 3, 0), "replicate")
torch.arange(9, 0, -2) + i[0, 0], torch.arange(0.5, 2, 0.4), torch.full_like(i, 2.5), torch.eye(2), a.new_zeros(0, 2)
"""
REDUCTIONS = """
a.sum(), i.int().sum(0), x.mean((0, -1), True), a.prod(1), a[:0].sum(0), a[0, 0].sum(0), a.half().sum(1)
*e.max(0), *i.min(1, True), i.argmax(), x.amin((1, 2)), m.any(1), m.all(), a.logsumexp(0)
a.var(1), *torch.std_mean(x, (0, 2), correction=0), a.norm(), torch.cdist(a, b, 1)
m.cumsum(1), a.cumprod(0), *i.cummax(1), *i.sort(stable=True, descending=True), *a.topk(2, 0)
"""
INDEXING = """
x[:, k, :, -k], x[:, :, k[:, None], k], a[m], m.nonzero()
a.index_put((k,), b[0], True), a.index_put((m,), b[0, 0]), a.index_put((m[:, 0],), b[0]), a.masked_scatter(m, b)
a.gather(1, i[:3].abs()), a.index_select(1, k), a.scatter(1, k[:, None], 2), a.scatter_add(1, i.abs(), b)
a.scatter_reduce(1, i.abs(), b, "mean", include_self=False)
a.index_add(0, k, b, alpha=2), F.one_hot(k, 5), torch.bucketize(a, b[0].sort()[0])
i.unique()
"""
LAYERS = """
F.linear(x, a, b[:, 0]), a @ b[0], torch.addmm(e[:4], a, b.T, beta=0, alpha=2), torch.einsum("nchw,kw->nkh", x, a)
F.conv2d(x, w, a[0], padding="same", groups=2), a.bfloat16() @ b.T.bfloat16()
F.batch_norm(x, a[:, 0], b[:, 0].abs()), F.rms_norm(x, [6], a[0], 0.1), F.rms_norm(x * 1e-4, [5, 6])
*F.max_pool2d(x[0], 3, 2, 1, ceil_mode=True, return_indices=True), *F.adaptive_max_pool2d(x, (3, 4), True)
F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
F.scaled_dot_product_attention(a, x[0, :, :4], x[1, :, :4], m[:, :4] & m[:, :1], scale=0.3)
F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], dropout_p=1e-12, enable_gqa=True), F.rrelu(a)
F.interpolate(x, scale_factor=1.7), F.interpolate(x, (3, 4), mode="bilinear", antialias=True)
"""
# Each is also differentiated with respect to every float that it reads.
GRADIENTS = """
F.conv2d(x, w, a[0], 2, 1, groups=2).relu()
F.conv_transpose2d(x[:, :3].repeat(1, 2, 1, 1), w, None, 2, 1, 1)
F.batch_norm(x, None, None, a[:, 0], b[:, 0], True)
F.gelu(F.layer_norm(x, [6], a[0], b[0]))
F.rms_norm(x, [6], a[0])
F.silu(F.group_norm(x, 2, a[:, 0], b[:, 0]))
F.batch_norm(x, a[:, 1].detach(), b[:, 1].detach().abs(), a[:, 0], b[:, 0])
F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True)
F.max_pool2d(x, 3, 2, 1)
F.avg_pool2d(x, 3, 2, 1, True, False)
F.adaptive_avg_pool2d(x, (3, 4))
F.scaled_dot_product_attention(x[:, :, :4], x, x.flip(0), m[:, :5] & m[:, :1])
F.cross_entropy(a, k, b[0].detach().abs(), ignore_index=3)
F.binary_cross_entropy_with_logits(a, b.sigmoid()) + F.mse_loss(a.softmax(0), b)
F.embedding(k, a, 3, scale_grad_by_freq=True)[1::2, -1]
F.interpolate(x, (7, 4), mode="bicubic")
F.grid_sample(x, a.reshape(2, 2, 3, 2), padding_mode="reflection", align_corners=False)
"""
SYMBOLIC = """
x.flatten(2)[..., 1:-1].mean(2), x[:, :, -1], torch.arange(x.shape[2]) / x.shape[2], x.flip(2).var((0, 2))
F.max_pool2d(F.conv2d(x, w, padding=1, groups=2), 2, ceil_mode=True), F.adaptive_avg_pool2d(x, (3, 2))
F.interpolate(x, scale_factor=2, mode="bilinear"), F.scaled_dot_product_attention(x, x, x, is_causal=True)
"""


def tensors(batch=2, height=5):
    torch.manual_seed(0)
    shapes = {"a": (4, 6), "b": (4, 6), "x": (batch, 4, height, 6), "w": (6, 2, 3, 3)}
    return {name: torch.randn(shape) for name, shape in shapes.items()} | {
        "e": torch.tensor([-0.0, torch.inf, torch.nan, -2.5, -torch.inf, 0.0]),
        "i": torch.randint(-5, 6, (4, 6)),
        "k": torch.tensor([2, 0, 3, 2]),
        "m": torch.arange(24).reshape(4, 6) % 5 % 3 > 0,
    }


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def compiled(function, inputs, **options):
    return gk.Executor(gk.compile(torch.export.export(Module(function), tuple(inputs), **options)), threads=1)


def run(executor, inputs):
    return [to_tensor(y) for y in executor.run([to_array(x) for x in inputs]).values()]


def results(table, inputs, differentiate=False):
    """(line, tensor) for each result of each line."""
    for line in table.strip().splitlines():
        own = {
            n: x.detach().requires_grad_() if differentiate and n in "abxw" else x for n, x in zip(tensors(), inputs)
        }
        ys = eval(f"[{line}]", NAMES | own)
        if differentiate:
            dy = torch.arange(ys[0].numel()).reshape(ys[0].shape).cos()
            ys += torch.autograd.grad(ys[0], [own[name] for name in "abxw"], dy, allow_unused=True)
        yield from ((f"result {n} of {line}", y) for n, y in enumerate(ys) if y is not None)


def compare(actual, expected):
    for got, (label, wanted) in zip(actual, expected, strict=True):
        tolerance = dict.fromkeys(["rtol", "atol"], 1e-2 if wanted.itemsize == 2 else 1e-4)
        options = tolerance if wanted.is_floating_point() else {}
        torch.testing.assert_close(got, wanted, equal_nan=True, msg=f"{label}: {{}}".format, **options)


@pytest.mark.parametrize("name", ["ELEMENTWISE", "SHAPES", "REDUCTIONS", "INDEXING", "LAYERS"])
def test_operators_match_eager(name):
    table, inputs = globals()[name], list(tensors().values())
    with compiled(lambda *xs: [y for _, y in results(table, xs)], inputs) as executor:
        compare(run(executor, inputs), results(table, inputs))


@pytest.mark.slow
def test_gradients_match_autograd():
    inputs = list(tensors().values())
    traced = make_fx(lambda *xs: [y.detach() for _, y in results(GRADIENTS, xs, True)])(*inputs)
    with compiled(traced, inputs) as executor:
        compare(run(executor, inputs), results(GRADIENTS, inputs, True))


@pytest.mark.slow
def test_sizes_may_be_symbols():
    free = dict.fromkeys([0, 2], torch.export.Dim.DYNAMIC)
    shapes = [tuple(free if name == "x" else None for name in tensors())]
    function, example = lambda *xs: [y for _, y in results(SYMBOLIC, xs)], tensors().values()
    with compiled(function, example, dynamic_shapes=shapes) as executor:
        for inputs in (example, tensors(3, 8).values()):
            compare(run(executor, inputs), results(SYMBOLIC, inputs))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_recurrent_layers():
    x = tensors()["x"][0]
    lstm = torch.nn.LSTM(6, 4, 2, batch_first=True, proj_size=3)
    layers = torch.nn.ModuleList([lstm, torch.nn.GRU(6, 3, bidirectional=True), torch.nn.RNN(6, 3, bias=False)])
    layers.forward = lambda x: torch.utils._pytree.tree_leaves([layer(x) for layer in layers])
    with compiled(layers, [x]) as executor:
        compare(run(executor, [x]), enumerate(layers(x)))


@pytest.mark.slow
def test_random_operators_have_their_distributions():
    def draw(x):
        chosen = torch.multinomial(x[:3].cumsum(0) - 1, len(x), True)
        dropped = torch.nn.functional.dropout(x, 0.25)
        return dropped, torch.rand_like(x), torch.randn_like(x), torch.randint(2, 5, x.shape), chosen, torch.randperm(9)

    with compiled(draw, [x := torch.ones(20000)]) as executor:
        (*samples, order), again = run(executor, [x]), run(executor, [x])
    moments = [(y.double().mean(), y.double().var()) for y in samples]
    np.testing.assert_allclose(moments, [(1, 1 / 3), (0.5, 1 / 12), (0, 1), (3, 2 / 3), (5 / 3, 2 / 9)], atol=0.05)
    assert sorted(order.tolist()) == list(range(9))
    assert not torch.equal(samples[0], again[0])


def test_an_embedding_refuses_an_index_out_of_range():
    table = torch.ones(4, 2)
    with compiled(torch.nn.functional.embedding, [torch.tensor([0, 1]), table]) as executor:
        for index in (-1, 4):
            with pytest.raises(gk.RunError, match="out of range"):
                run(executor, [torch.tensor([0, index]), table])


def test_core_aten_is_covered():
    # Tracing replaces these with functional forms.
    in_place = {"_native_batch_norm_legit", "resize_"}
    table, missing = decompositions(), set()
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::"):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if (
                torch.Tag.core in op.tags
                and not (find_adapter(str(op)) or find_complex_adapter(str(op)))
                and op not in table
            ):
                missing.add(packet)
    assert missing == in_place
