"""Small ONNX models for the tests of the runtime, the file format and the commands."""

import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import onnx.parser

import graphkiln as gk


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


WEIGHT, BIAS, TABLE = floats(8, 300, seed=1), floats(300, seed=2), floats(10, 4, seed=3)


def dense():
    text = "dense (float[batch, 8] x) => (float[batch, 300] y) { p = MatMul(x, w) s = Add(p, b) y = Relu(s) }"
    return parse(text, w=WEIGHT, b=BIAS)


def dense_reference(x):
    return np.maximum(x @ WEIGHT + BIAS, 0)


def pair():
    """Its outputs are not in alphabetical order."""
    text = "pair (float[n] a, float[n] b) => (float[n] total, float[n] gap) { total = Add(a, b) gap = Sub(a, b) }"
    return parse(text)


def lookup():
    return parse("lookup (int64[n] ids) => (float[n, 4] rows) { [embed] rows = Gather(table, ids) }", table=TABLE)


@cache
def compiled(build):
    return gk.compile(build())


def packages_imported_by(program, *arguments):
    """What a fresh interpreter imports to run the program: graphkiln's folders, and packages outside Python's own."""
    script = f"import sys\nbefore = set(sys.modules)\n{program}\nprint('\\n', *set(sys.modules) - before)"
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    modules = [name.split(".") for name in done.stdout.splitlines()[-1].split()]
    outside = {parts[0] for parts in modules} - sys.stdlib_module_names - {"graphkiln"}
    return {parts[1] for parts in modules if parts[0] == "graphkiln" and len(parts) > 1}, outside
