"""An NV12 1080p frame to a normalised 224 x 224 input: graphkiln against OpenCV and NumPy, in interleaved rounds.

python benchmarks/image_input.py [--threads N] [--seconds S]
"""

import argparse

import cv2
import numpy as np
from onnx import TensorProto, helper

import graphkiln as gk
from graphkiln.tools.timing import latency, speed_up, time_rounds

WIDTH, HEIGHT, SIDE = 1920, 1080, 224
MEAN, SCALE = np.float32([123.675, 116.28, 103.53]), 1 / np.float32([58.395, 57.12, 57.375])


def compile_preprocessing(settings: gk.ImageInput) -> gk.Model:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 3, SIDE, SIDE)) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y])
    return gk.compile(helper.make_model(graph), image_inputs={"x": settings})


def with_opencv(frame: np.ndarray) -> np.ndarray:
    small = cv2.resize(cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12), (SIDE, SIDE), interpolation=cv2.INTER_LINEAR)
    # Channels first before the arithmetic, since NumPy is slow along an axis of three.
    planes = np.ascontiguousarray(small.transpose(2, 0, 1), np.float32)
    planes -= MEAN[:, None, None]
    planes *= SCALE[:, None, None]
    return planes[None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each contestant")
    arguments = parser.parse_args()
    cv2.setNumThreads(arguments.threads)
    frame = np.random.default_rng(0).integers(16, 236, (HEIGHT * 3 // 2, WIDTH), np.uint8)
    settings = gk.ImageInput(format="nv12", size=(WIDTH, HEIGHT), resize="bilinear", mean=MEAN, scale=SCALE)
    static, dynamic = (
        gk.Executor(compile_preprocessing(one), arguments.threads)
        for one in (settings, gk.ImageInput(max_src_image_size=frame.size))
    )
    calls = {
        "OpenCV and NumPy": lambda: with_opencv(frame),
        "graphkiln, static": lambda: static.run({"x": frame})["y"],
        "graphkiln, dynamic": lambda: dynamic.run({"x": gk.Frame(frame, settings)})["y"],
    }
    rounds = time_rounds(list(calls.values()), arguments.seconds)
    print(f"OpenCV {cv2.__version__}, threads: {arguments.threads}")
    print(f"{'':20}{'median ms':>10}{'speed-up':>10}{'largest difference, of 255':>30}")
    for (name, call), own in zip(calls.items(), rounds):
        difference = np.abs((call() - with_opencv(frame)) / SCALE[:, None, None]).max()
        print(f"{name:20}{latency(own).p50_ms:10.3f}{speed_up(own, rounds[0]):10.2f}{difference:30.1f}")


if __name__ == "__main__":
    main()
