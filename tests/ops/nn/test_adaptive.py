"""Adaptive pools over symbolic sizes."""

import pytest
from oracle import check, normal

import graphkiln as gk
from graphkiln.ops.nn import adaptive_pooling


def test_an_axis_that_turns_out_to_be_empty_is_refused():
    model = check(lambda x: adaptive_pooling.average_pool(x, (2,)), normal(3, 5), shapes=[(3, "n")])
    with pytest.raises(gk.KilnError, match="empty axis"):
        model.run([normal(3, 0)])
