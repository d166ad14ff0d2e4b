"""Read the text in a picture with RapidOCR, a library that was written for ONNX Runtime.

    pip install . rapidocr-onnxruntime
    python examples/read_text.py [PICTURE]

The first run compiles the library's three models, and later runs find them in the cache.
"""

import sys

import numpy as np
from PIL import Image, ImageDraw

import graphkiln.ort


def main() -> None:
    graphkiln.ort.install()
    from rapidocr_onnxruntime import RapidOCR  # after `install`, since it imports onnxruntime

    if len(sys.argv) > 1:
        picture = Image.open(sys.argv[1]).convert("RGB")
    else:
        picture = Image.new("RGB", (640, 240), "white")
        ImageDraw.Draw(picture).text((30, 30), "Invoice 114\nTotal due: 481.20", "black", font_size=48)
    lines, _ = RapidOCR()(np.asarray(picture))
    for _, text, confidence in lines or ():
        print(f"{confidence:.2f}  {text}")


if __name__ == "__main__":
    main()
