"""Print what the memory planner reaches, and what streams and reordering gain on a branching model.

    python benchmarks/memory.py [--threads 2] [--seconds 3] [FOLDER ...]

For each model folder (model.onnx and inputs.npz) it gives, in bytes, the arena, its lower bound and the size without
reuse. Then it builds a network with GoogLeNet's shapes and seeded weights, and times it with 1, 2 and 4 streams and
with priority="memory". They take turns, so drift in the machine's speed reaches all alike.

    ms        median latency
    speed-up  the time on one stream over this time: the median of each round's ratio
"""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import graphkiln as gk
from graphkiln.tools.timing import latency, speed_up, time_rounds

PICTURE = (1, 3, 224, 224)
# The channels of each module's 1x1, 3x3 reduction, 3x3, 5x5 reduction, 5x5 and pool projection, stage by stage.
STAGES = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)
SETTINGS: tuple[dict[str, Any], ...] = ({"streams": 1}, {"streams": 2}, {"streams": 4}, {"priority": "memory"})
HEADER = f"{'':24}{'arena':>14}{'lower bound':>14}{'ratio':>8}{'without reuse':>16}"


def inception() -> onnx.ModelProto:
    """GoogLeNet without its local response normalisation and auxiliary classifiers."""
    rng, nodes, weights, channels = np.random.default_rng(0), [], [], {"x": PICTURE[1]}

    def node(op: str, inputs: Sequence[str], width: int, **attributes: Any) -> str:
        name = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        channels[name] = width
        return name

    def weight(*shape: int) -> str:
        array = rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        weights.append(numpy_helper.from_array(array.astype(np.float32), f"w{len(weights)}"))
        return weights[-1].name

    def conv(x: str, width: int, size: int = 1, stride: int = 1) -> str:
        inputs = [x, weight(width, channels[x], size, size), weight(width)]
        return node("Relu", [node("Conv", inputs, width, pads=[size // 2] * 4, strides=[stride] * 2)], width)

    def pool(x: str, stride: int) -> str:
        return node("MaxPool", [x], channels[x], kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2)

    x = conv(conv(pool(conv("x", 64, 7, 2), 2), 64), 192, 3)
    for stage in STAGES:
        x = pool(x, 2)
        for one, before_three, three, before_five, five, pooled in stage:
            towers = [conv(x, one), conv(conv(x, before_three), three, 3), conv(conv(x, before_five), five, 5)]
            x = node("Concat", [*towers, conv(pool(x, 1), pooled)], one + three + five + pooled, axis=1)
    x = node("Flatten", [node("GlobalAveragePool", [x], channels[x])], channels[x])
    y = node("Gemm", [x, weight(1000, channels[x])], 1000, transB=1)
    ports = (
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape)] for n, shape in (("x", PICTURE), (y, (1, 1000)))
    )
    graph = helper.make_graph(nodes, "inception", *ports, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def figures(name: str, model: gk.Model) -> str:
    memory = model.memory
    if memory.arena_bytes is None:
        return f"{name:24}the arena's size is not known until a run"
    arena, bound = memory.arena_bytes, memory.lower_bound_bytes
    return f"{name:24}{arena:14,}{bound:14,}{arena / bound if bound else 1:8.3f}{memory.without_reuse_bytes:16,}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time each setting for")
    arguments = parser.parse_args()

    print(f"{HEADER}{'ms':>10}{'speed-up':>10}")
    for folder in arguments.folders:
        with np.load(folder / "inputs.npz") as feed:
            shapes = {name: feed[name].shape for name in feed}
        print(figures(folder.name, gk.compile(folder / "model.onnx", shapes=shapes)), flush=True)

    source, picture = inception(), np.random.default_rng(1).standard_normal(PICTURE, np.float32)
    models = [gk.compile(source, **options) for options in SETTINGS]
    calls = [partial(gk.Executor(model, arguments.threads).run, [picture]) for model in models]
    if len({result.tobytes() for call in calls for result in call().values()}) > 1:
        raise SystemExit("the settings give different results")
    times = time_rounds(calls, arguments.seconds)
    print(f"Inception, threads={arguments.threads}")
    for options, model, rounds in zip(SETTINGS, models, times):
        name = "  " + ", ".join(f"{option}={value}" for option, value in options.items())
        print(f"{figures(name, model)}{latency(rounds).p50_ms:10.2f}{speed_up(times[0], rounds):10.3f}")


if __name__ == "__main__":
    main()
