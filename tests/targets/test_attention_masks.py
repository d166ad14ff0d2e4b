"""Keys that masks hide are skipped, and the projections before attention are one matmul."""

import numpy as np
import pytest
from oracle import both_widths, check, kinds, normal, steps

from graphkiln import ops
from graphkiln.ops.attention import attend, band, merge_heads, split_heads

LOWEST = np.finfo(np.float32).min


def heads(length, seed):
    return normal(2, 3, length, 8, seed=seed)


@both_widths
def test_causal_attention_at_any_length(target):
    def function(q, k, v):
        return attend(q, k, v, [band(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], None, 0)]).output

    feeds = [[heads(s, 0), heads(t, 1), heads(t, 2)] for s, t in ((210, 210), (1, 100), (37, 230), (3, 3))]
    shapes = [(2, 3, n, 8) for n in "stt"]
    check(function, *feeds[0], also=feeds[1:], shapes=shapes, target=target)


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST, -10_000])
def test_padding_and_rows_that_see_nothing(hidden):
    mask = np.zeros((2, 1, 150, 150), np.float32)
    mask[0, ..., 70:] = mask[1, ..., :20] = mask[1, ..., 101:] = mask[1, :, 40] = hidden
    mask[0, :, 7, 140] = np.nan
    check(
        lambda q, k, v, m: attend(q, k, v, [m]).output,
        heads(150, 0),
        heads(150, 1),
        heads(150, 2),
        mask,
        tolerance=1e-3,
    )


def test_hidden_keys_are_not_read():
    q, k, v = (heads(200, seed) for seed in range(3))
    model = check(lambda q, k, v, m: attend(q, k, v, [m]).output, q, k, v, seen := np.arange(200) < 90)
    expected = model.run([q, k, v, seen])["y0"]
    v[:, :, 90:] = np.nan
    np.testing.assert_array_equal(model.run([q, k, v, seen])["y0"], expected)


@pytest.mark.parametrize("also_an_output", [False, True])
def test_projections_are_joined(also_an_output):
    def function(x):
        q, k, v = (ops.matmul(x, ops.constant(normal(24, n, seed=seed) / 5)) for seed, n in enumerate((32, 32, 48)))
        q, v = q + ops.constant(normal(32)), v + 0.5
        return [merge_heads(attend(*(split_heads(y, 4) for y in (q, k, v))).output), *[k] * also_an_output]

    model = check(function, normal(2, 11, 24), shapes=[(2, "s", 24)])
    assert sum("matmul" in kind for kind in kinds(model)) == 1 + also_an_output
    assert len(steps(model)) == 2 + also_an_output
