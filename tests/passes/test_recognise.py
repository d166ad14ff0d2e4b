"""`recognise` finds composites among elementary operators, and `decompose` spells them out again."""

import numpy as np
import pytest
from oracle import normal
from passes.structure import leaves_alone, nodes, run, work

from graphkiln import ops, passes

RECOGNISE = [passes.simplify, passes.recognise]


@pytest.mark.parametrize(
    ("function", "label"),
    [
        (lambda x: x * (0.5 * (ops.erf(x / 2**0.5) + 1)), "gelu"),
        (lambda x: (x * (1 + ops.erf(x * 0.5**0.5))) * 0.5, "gelu"),
        (lambda x: (x * 0.5) * (ops.tanh((x + x**3 * 0.044715) * 0.7978845608) + 1), "gelu_tanh"),
    ],
)
def test_gelu(function, label):
    assert work(run(RECOGNISE, function, 3 * normal(50))) == {label: 1}


def test_hard_swish():
    x = np.float32([-np.inf, -4, -3, -1, 0, 2.5, 3, 9, np.inf, np.nan])
    assert work(run(RECOGNISE, lambda x: ops.clip(x + 3, 0, 6) * x / 6, x)) == {"hard_swish": 1}
    assert "hard_swish" not in work(run(RECOGNISE, lambda x: ops.clip(x + 2, 0, 6) * x / 6, x))


def softmax(x, peak_axis=1, keepdims=True):
    weights = ops.exp(x - ops.reduce("max", x, [peak_axis], keepdims))
    return weights / ops.reduce("add", weights, [1], keepdims)


def layer_norm(x, axes=(1,), variance_axes=None, keepdims=True):
    centred = x - ops.mean(x, axes, keepdims)
    return centred / ops.sqrt(ops.mean(centred**2, variance_axes or axes, keepdims) + 1e-3)


def test_softmax():
    graph = run(RECOGNISE, softmax, normal(3, 9, 4))
    assert work(graph).total() == 1 and graph.outputs[0].op == ops.Softmax(1)


@pytest.mark.parametrize("axes", [(1,), (1, 2)])
def test_layer_norm(axes):
    graph = run(RECOGNISE, lambda x: layer_norm(x, axes), normal(3, 9, 4))
    (norm,) = nodes(graph, ops.LayerNorm)
    assert work(graph).total() == 1 and (norm.op.axes, norm.op.epsilon) == (axes, pytest.approx(1e-3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (0.5 * (ops.erf(x / 1.4) + 1)),
        lambda x: x * (0.6 * (ops.erf(x / 2**0.5) + 1)),
        lambda x: x * (0.5 * (ops.erf(ops.sin(x) / 2**0.5) + 1)),
        lambda x: (x * 0.5) * (ops.tanh((x + x**3 * 0.045) * 0.7978845608) + 1),
        lambda x: softmax(x, peak_axis=0),
        lambda x: softmax(x, keepdims=False),
        lambda x: layer_norm(x, keepdims=False),
        lambda x: layer_norm(x, variance_axes=(0,)),
    ],
)
def test_a_near_miss_is_not_taken_for_it(function):
    assert not work(run(RECOGNISE, function, normal(9, 9))).keys() & {"gelu", "gelu_tanh", "softmax", "layernorm"}


def scores(q, k):
    return ops.matmul(q, ops.move_axis(k, -1, -2))


QKV = normal(2, 5, 4), normal(2, 7, 4), normal(2, 7, 3)
SEEN, BIAS = np.tril(np.ones((5, 7), bool)), normal(2, 1, 7)


@pytest.mark.parametrize(
    ("adjust", "expected"),
    [
        (lambda s: s, {"scale": 1, "fills": ()}),
        (lambda s: s / 4, {"scale": 0.25, "fills": ()}),
        (lambda s: s * 0.5 + ops.constant(BIAS), {"scale": 0.5, "fills": (None,)}),
        (lambda s: ops.where(ops.constant(SEEN), s, -np.inf), {"fills": (-np.inf,)}),
        (lambda s: ops.where(ops.constant(~SEEN), -1e4, s) + ops.constant(BIAS), {"fills": (-1e4, None)}),
        (lambda s: s + ops.constant(0 * BIAS), {"fills": ()}),
        (lambda s: ops.tanh(s / 8) * 2, {"scale": 0.125, "cap": 2}),
    ],
)
def test_attention_takes_in_scales_masks_and_caps(adjust, expected):
    graph = run(RECOGNISE, lambda q, k, v: ops.matmul(ops.softmax(adjust(scores(q, k))), v), *QKV)
    (attention,) = nodes(graph, ops.Attention)
    assert work(graph).total() == 1 and {name: getattr(attention.op, name) for name in expected} == expected


def test_attention_with_a_guard_for_rows_that_see_no_key():
    def function(q, k, v):
        weights = ops.softmax(ops.where(ops.constant(np.tril(SEEN, -1)), scores(q, k), -np.inf))
        return ops.matmul(ops.where(ops.is_nan(weights), 0, weights), v)

    (attention,) = nodes(run(RECOGNISE, function, *QKV), ops.Attention)
    assert attention.op.zero_nan


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: ops.softmax(s, -2),
        lambda s: ops.softmax(ops.sin(s)),
        lambda s: ops.softmax(s * np.inf),
        lambda s: ops.softmax(s) ** 2,
    ],
)
def test_what_is_nearly_attention_stays_two_matmuls(weights):
    assert leaves_alone(passes.recognise, lambda q, k, v: ops.matmul(weights(scores(q, k)), v), *QKV)


def test_no_composite_is_left_after_decompose_even_in_a_region():
    def function(index, x):
        return ops.branch(index, [lambda y: [ops.layer_norm(y, [1], 1e-5)], lambda y: [y]], [ops.softmax(x, 0)])

    graph = run([passes.decompose], function, np.array(0), normal(4, 6))
    assert not nodes(graph, ops.Composite) and len(nodes(graph, ops.Reduce)) == 4
