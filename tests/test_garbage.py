"""Compiling leaves the interpreter's settings as it found them."""

import gc
import sys

import pytest

import graphkiln as gk


@pytest.mark.parametrize("thresholds", [(700, 10, 10), (0, 5, 5), (90_000, 3, 4)])
def test_thresholds_are_put_back_after_a_failure(thresholds, tmp_path):
    usual = gc.get_threshold()
    gc.set_threshold(*thresholds)
    try:
        before = gc.get_threshold(), sys.getswitchinterval()
        with pytest.raises(gk.FileError):
            gk.compile(tmp_path / "missing.onnx")
        assert (gc.get_threshold(), sys.getswitchinterval()) == before
    finally:
        gc.set_threshold(*usual)
