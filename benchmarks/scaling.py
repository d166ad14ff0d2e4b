"""How compile time and memory grow with the number of nodes, and with the size of the weights.

    python benchmarks/scaling.py [--nodes 2000 20000] [--only chain wide] [--gib 2.25]

Each figure comes from a fresh process. Times are CPU seconds. The large model needs twice its size on disk for a while.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import graphkiln as gk


class Net:
    """An ONNX graph, a node at a time: `net.Relu(x)` gives the name of the result."""

    def __init__(self):
        self.nodes, self.weights, self.random = [], [], np.random.default_rng(0)

    def __getattr__(self, op_type):
        def add(*inputs, **attributes):
            self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(self.random.normal(0, 0.1, shape).astype(np.float32))

    def model(self, shape, y):
        x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, s) for name, s in (("x", shape), (y, None)))
        graph = helper.make_graph(self.nodes, "net", [x], [y], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def transformer(net, nodes, n):
    def linear(x, rows, columns):
        return net.Add(net.MatMul(x, net.weight(rows, columns)), net.weight(columns))

    def heads(x, order):
        return net.Transpose(net.Reshape(linear(x, 32, 32), net.constant([1, -1, 2, 16])), perm=order)

    x = "x"
    while len(net.nodes) < nodes:
        y = net.LayerNormalization(x, net.weight(32), net.weight(32))
        scores = net.Softmax(net.MatMul(heads(y, [0, 2, 1, 3]), heads(y, [0, 2, 3, 1])))
        y = net.Transpose(net.MatMul(scores, heads(y, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
        x = net.Add(x, linear(net.Reshape(y, net.Shape(x)), 32, 32))
        y = net.LayerNormalization(x, net.weight(32), net.weight(32))
        x = net.Add(x, linear(net.Gelu(linear(y, 32, 64)), 64, 32))
    return net.model([1, n, 32], x)


def chain(net, nodes, n):
    x = "x"
    while len(net.nodes) < nodes:
        x = net.Abs(net.Neg(net.Add(net.Mul(x, net.weight(32)), net.weight(32))))
    return net.model([n, 32], x)


def wide(net, nodes, n):
    """Every branch is needed twice, the second time after a sum of all of them, so all are alive at once."""
    branches = [net.Relu(net.MatMul("x", net.weight(32, 32))) for _ in range(nodes // 4)]
    x = net.Sum(*branches)
    for branch in branches:
        x = net.Mul(net.Add(x, branch), branch)
    return net.model([n, 32], x)


def dense(net, nodes, n):
    """Blocks of 12 layers, each of which reads all that came before it in its block."""
    x = "x"
    while len(net.nodes) < nodes:
        for channels in range(16, 208, 16):
            y = net.Relu(net.Add(net.Mul(x, net.weight(channels, 1, 1)), net.weight(channels, 1, 1)))
            x = net.Concat(x, net.Conv(y, net.weight(16, channels, 1, 1)), axis=1)
        x = net.Conv(x, net.weight(16, 208, 1, 1))
    return net.model([1, 16, n, 4], x)


# Each with the size of its first free axis, and its streams.
GRAPHS = {
    "transformer": (transformer, 16, 1),
    "transformer, symbolic": (transformer, "n", 1),
    "chain": (chain, 16, 1),
    "wide, symbolic": (wide, "n", 1),
    "wide, 2 streams": (wide, 16, 2),
    "dense": (dense, 4, 1),
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def compile_graph(name, nodes):
    build, size, streams = GRAPHS[name]
    source, marks = build(Net(), nodes, size), []
    gk.compile(chain(Net(), 1, 1))  # so that imports are not counted
    gk.compile(
        source, streams=streams, cache=False, progress=lambda stage, *_: marks.append((stage, time.process_time()))
    )
    ends = [*(start for _, start in marks[1:]), time.process_time()]
    return {"stages": {stage: end - start for (stage, start), end in zip(marks, ends)}, "peak": peak_mib()}


_WIDTH = 4096


def layer(folder, number):
    return np.memmap(folder / "weights.bin", np.float32, "r", 4 * _WIDTH**2 * number, (_WIDTH, _WIDTH))


def write_large(folder, layers):
    net, x, size = Net(), "x", 4 * _WIDTH**2
    base = net.random.standard_normal((_WIDTH, _WIDTH), np.float32) / _WIDTH**0.5
    with open(folder / "weights.bin", "wb") as file:
        for number in range(layers):
            np.roll(base, number, 0).tofile(file)
            weight = TensorProto(name=f"w{number}", data_type=TensorProto.FLOAT, dims=base.shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", "weights.bin"), ("offset", number * size), ("length", size)):
                weight.external_data.add(key=key, value=str(value))
            net.weights.append(weight)
            x = net.Tanh(net.MatMul(x, weight.name))
    onnx.save(net.model([2, _WIDTH], x), folder / "large.onnx")


def compile_large(folder):
    start, model = time.process_time(), gk.compile(folder / "large.onnx", cache=False)
    compiled = time.process_time() - start, peak_mib()
    start = time.process_time()
    model.save(folder / "large.kiln")
    return {"compile": compiled, "save": (time.process_time() - start, peak_mib())}


def run_large(folder, layers):
    x = np.random.default_rng(1).standard_normal((2, _WIDTH), np.float32)
    start, model = time.process_time(), gk.load(folder / "large.kiln")
    loaded, start = (time.process_time() - start, peak_mib()), time.process_time()
    (y,) = model.run([x]).values()
    ran = time.process_time() - start, peak_mib()
    for number in range(layers):
        x = np.tanh(x @ layer(folder, number))
    np.testing.assert_allclose(y, x, atol=1e-4 * np.abs(x).max())
    return {"load": loaded, "first run": ran}


def in_child(function, *arguments):
    command = [sys.executable, __file__, "--child", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def report_graphs(names, counts):
    for number, (name, nodes) in enumerate((name, nodes) for name in names for nodes in counts):
        found = in_child(compile_graph, name, nodes)
        stages, total = found["stages"], sum(found["stages"].values())
        if not number:
            row("Graph", "Nodes", *map(str.capitalize, stages), "Total, s", "ms a node", "Peak, MiB")
            row(*["---"] * (len(stages) + 5))
        times = (f"{seconds:.1f}" for seconds in (*stages.values(), total))
        row(name, f"{nodes:,}", *times, f"{1000 * total / nodes:.2f}", f"{found['peak']:,.0f}")


def report_large(gib):
    layers = round(gib * 2**30 / (4 * _WIDTH**2))
    with tempfile.TemporaryDirectory() as folder:
        in_child(write_large, folder, layers)
        found = in_child(compile_large, folder) | in_child(run_large, folder, layers)
    print()
    row(f"{layers * 64:,} MiB of weights", "CPU, s", "Peak, MiB")
    row(*["---"] * 3)
    for step, (seconds, peak) in found.items():
        row(step.capitalize(), f"{seconds:.2f}", f"{peak:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[2000, 20000])
    parser.add_argument("--only", nargs="*", choices=GRAPHS, default=list(GRAPHS), metavar="GRAPH")
    parser.add_argument("--gib", type=float, default=2.25, help="the size of the large model, or 0 for none")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        name, first, *rest = options.child
        print(json.dumps(globals()[name](first if name == "compile_graph" else Path(first), *rest)))
        return
    report_graphs(options.only, options.nodes)
    if options.gib:
        report_large(options.gib)


if __name__ == "__main__":
    main()
