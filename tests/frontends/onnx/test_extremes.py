"""Valid operands at the ends of their ranges: the largest integers, and empty tensors with very long axes."""

import numpy as np
import pytest
from single_node import Fed, close, compiled, model_of, noise

import graphkiln as gk

LOWEST, HIGHEST, LONG = -(2**63), 2**63 - 1, 2**40


def run(op_type, *operands, **attributes):
    return compiled(*model_of(op_type, operands, **attributes))[0]


@pytest.mark.parametrize("step", [LOWEST, HIGHEST])
def test_a_step_longer_than_any_axis_takes_one_element(step):
    x, (start, end, axis, steps) = noise(4, 3), np.int64([[1], [step], [0], [step]])
    np.testing.assert_array_equal(run("Slice", Fed(x, "nm"), start, end, axis, steps), x[1:2])


def test_a_range_may_span_all_of_int64():
    model = gk.compile(model_of("Range", [Fed(np.array(0))] * 3)[0])
    for numbers in [(LOWEST, HIGHEST, 2**62), (HIGHEST, -2, 1), (5, 0, LOWEST), (HIGHEST, LOWEST, LOWEST), (7, 0, -3)]:
        assert model.run(list(numbers))["y0"].tolist() == list(range(*numbers))
    with pytest.raises(gk.KilnError, match="too many steps"):
        model.run([LOWEST, HIGHEST, 1])


@pytest.mark.parametrize(("mask", "opset"), [([0, 2], 23), (1, 24)])
def test_an_integer_mask_is_added_to_the_scores(mask, opset):
    q = noise(1, 1, 2, 4)
    weights = np.exp(q @ q.swapaxes(2, 3) / 2 + mask)
    y = run("Attention", Fed(q), Fed(q), Fed(q), Fed(np.array(mask)), opset=opset)
    close([y], [weights / weights.sum(-1, keepdims=True) @ q])


def empty(*shape, dtype=np.float32):
    return Fed(np.empty(shape, dtype), "".join("n" if size else "z" for size in shape))


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "shape"),
    [
        ("CumSum", [empty(LONG, 0), np.array(1)], {}, (LONG, 0)),
        ("Softmax", [empty(LONG, 0)], {}, (LONG, 0)),
        ("MatMul", [empty(LONG, 0), empty(0, 0)], {}, (LONG, 0)),
        ("Unique", [empty(0, LONG)], {"axis": 0}, (0, LONG)),
        ("ScatterElements", [noise(2, 3), empty(LONG, 0, dtype=np.int64), empty(LONG, 0)], {}, (2, 3)),
    ],
)
def test_the_long_axis_of_an_empty_tensor_is_not_looped_over(op_type, operands, attributes, shape):
    assert run(op_type, *operands, **attributes).shape == shape


def test_scattering_into_an_empty_tensor_is_out_of_range():
    with pytest.raises(gk.KilnError, match="out of range"):
        run("ScatterElements", empty(0), Fed(np.int64([0])), Fed(noise(1)))
