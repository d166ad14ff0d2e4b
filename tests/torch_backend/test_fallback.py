"""What torch.compile leaves to PyTorch, against eager results."""

import pytest
import torch
from torch.testing import assert_close

import graphkiln as gk
from graphkiln.torch_backend import fallbacks


@torch.library.custom_op("fallback_tests::twist", mutates_args=())
def twist(x: torch.Tensor) -> torch.Tensor:
    return x.flip(0) * 2


twist.register_fake(torch.empty_like)
twist.register_autograd(lambda _, dy: twist(dy))


@torch.library.custom_op("fallback_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def compiled(function, dynamic=None, **options):
    return torch.compile(function, backend="graphkiln", fullgraph=True, dynamic=dynamic, options=options or None)


def left():
    return {x.operator: x.count for x in fallbacks()}


def test_independent_operators_share_one_gap(runs):
    def function(x):
        a = twist(x.sin().t()).cos()
        b = twist(x.exp()[1:]) + 1
        return a, b, a.sum() + b.sum(), twist(x)[1]

    x = torch.randn(3, 4)
    assert_close(compiled(function)(x), function(x), check_stride=True)
    assert len(runs) == 2
    (only,) = fallbacks(clear=True)
    assert (only.operator, only.reason, only.count) == (
        "fallback_tests.twist.default",
        "graphkiln does not implement it",
        3,
    )
    assert not fallbacks()


@pytest.mark.slow
def test_gradients_and_symbolic_sizes():
    def function(x):
        y = twist(torch.cat([x, x[1:].sin()]).flatten())
        return y.reshape(-1, x.shape[1])[: x.shape[0]] * x

    fast = compiled(function, dynamic=True)
    for shape in ((3, 4), (5, 2)):
        x = torch.randn(shape, requires_grad=True)
        assert_close(*((y := f(x), torch.autograd.grad(y.square().sum(), x)) for f in (fast, function)))
    assert left() == {"fallback_tests.twist.default": 2}


@pytest.mark.slow
def test_sizes_that_depend_on_data_cross_both_ways():
    def function(x):
        chosen = x[x > 0]
        doubled = twist(torch.cat([chosen, chosen]))
        return doubled * torch.cat([chosen, -chosen]), torch.bincount((chosen * 3).long()) + chosen.shape[0]

    fast = compiled(function)
    for x in (torch.randn(9), -torch.ones(9), torch.arange(9.0) - 7):
        assert_close(fast(x), function(x))
    assert set(left()) <= {"fallback_tests.twist.default", "aten.bincount.default"}


@pytest.mark.slow
def test_mutation_and_views():
    def function(x):
        x.add_(1)
        double_(x[1])
        y = twist(x)
        return x[1:], y, y[0], x * 3

    ours = torch.randn(3, 4)
    theirs = ours.clone()
    results = compiled(function)(ours)
    assert_close((results, ours), (function(theirs), theirs))
    assert results[0].data_ptr() == ours[1].data_ptr() and results[2].data_ptr() == results[1].data_ptr()
    assert set(left()) == {"fallback_tests.twist.default", "fallback_tests.double_.default"}


@pytest.mark.slow
def test_a_backward_pass_that_writes_to_a_buffer():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x, scale):
            context.save_for_backward(scale)
            return x.sin()

        @staticmethod
        def backward(context, dy):
            (scale,) = context.saved_tensors
            dx = twist(dy * 2) * scale
            scale.copy_(dy)
            return dx, None

    def step(function):
        x, scale = torch.ones(3, requires_grad=True), torch.arange(3.0)
        function(x, scale).backward(torch.tensor([5.0, 6, 7]))
        return x.grad, scale

    assert_close(step(compiled(lambda x, scale: Scaled.apply(x, scale))), step(Scaled.apply))
    assert "aten.copy_.default" in left()


@pytest.mark.slow
def test_other_devices_and_arguments_that_are_refused(runs):
    def function(x, meta):
        windows = [(x * 2)[:, n::2].as_strided((2, 2), (1, 2)) + n for n in range(2)]
        return x.sin(), meta.sin() + 1, windows

    x, meta = torch.randn(3, 4), torch.empty(2, device="meta")
    assert_close(compiled(function)(x, meta), function(x, meta))
    reasons = {x.operator: x.reason for x in fallbacks()}
    assert (
        "'meta'" in reasons["aten.sin.default"] and "no gaps" in reasons["aten.as_strided.default"] and len(runs) == 2
    )


@pytest.mark.slow
def test_as_strided_sees_the_whole_storage():
    def function(x, y):
        y[:, ::2].add_(1)
        return x.as_strided((2,), (1,), 5) * 2, y.as_strided((2,), (3,), 0) * 2

    fast, x, y = compiled(function), torch.randn(12), torch.randn(4, 4)
    for start in (4, 2):
        assert_close(fast(x[start : start + 4], y.clone()[1:]), function(x[start : start + 4], y.clone()[1:]))


@pytest.mark.slow
def test_a_branch_that_holds_such_an_operator():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: twist(x), lambda x: x.sin(), [x * 2]) + 1

    fast = compiled(function)
    for x in (torch.arange(3.0), -torch.arange(3.0)):
        assert_close(fast(x), (twist(x * 2) if x.sum() > 0 else (x * 2).sin()) + 1)
    assert left() == {"higher_order.cond": 1}


@pytest.mark.slow
def test_errors_are_those_of_eager_mode():
    fast, x = compiled(lambda x, rows: x[rows] + 1), torch.randn(3)
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        fast(x, torch.tensor([3]))
    assert_close(fast(x, torch.tensor([2])), x[2:] + 1)
    assert not fallbacks()
    for draw in (lambda p: torch.multinomial(p, 1), lambda p: torch.bernoulli(p)):
        with pytest.raises(RuntimeError, match=r"probability tensor|p_in"):
            compiled(draw)(torch.tensor([0.5, -0.5]))
    with pytest.raises(torch.linalg.LinAlgError):
        compiled(lambda x: torch.linalg.cholesky(-x) + 1)(torch.eye(2))


@pytest.mark.slow
def test_frozen_weights_on_both_sides():
    layer, x = torch.nn.Linear(4, 4), torch.randn(3, 4)

    def function(x):
        return layer(twist(layer(x))) + twist(layer.bias)

    fast = compiled(function, freeze=True)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(x), function(x))
            layer.bias.add_(1)


def test_refusing_instead():
    with pytest.raises(Exception, match=r"(?s)'fallback' is False.*twist.*nanmedian"):
        compiled(lambda x: twist(x).nanmedian(), fallback=False)(torch.ones(2))

    class Module(torch.nn.Module):
        def forward(self, x):
            return twist(x)

    with pytest.raises(gk.UnsupportedError, match="twist"):
        gk.compile(torch.export.export(Module(), (torch.ones(2),)))
