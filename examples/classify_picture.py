"""Say what a picture shows, with ResNet-50.

    pip install ".[examples]"
    python examples/classify_picture.py PICTURE

The first run downloads the model, exports it to ONNX and compiles it. Later runs load the .kiln file.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import graphkiln as gk

REPOSITORY = "microsoft/resnet-50"
CACHE = Path.home() / ".cache" / "graphkiln-examples"
SIDE = 224


def export(path: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained(REPOSITORY).eval()
    example = (torch.zeros(1, 3, SIDE, SIDE),)
    program = torch.onnx.export(network, example, output_names=["logits"], opset_version=18, verbose=False)
    # Renamed once it is whole, so that an interrupted export is not taken for a model.
    partial = path.with_suffix(".partial.onnx")
    program.save(partial, external_data=False)
    partial.replace(path)


def open_model() -> gk.Model:
    source, compiled = CACHE / "resnet50.onnx", CACHE / "resnet50.kiln"
    try:
        return gk.load(compiled)
    except gk.FileError:  # not there yet, or compiled for another processor
        CACHE.mkdir(parents=True, exist_ok=True)
    if not source.exists():
        export(source)
    model = gk.compile(source)
    model.save(compiled)
    return model


def read_picture(path: Path) -> np.ndarray:
    """The middle of the picture, scaled and normalised as in training."""
    picture = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    square = ImageOps.fit(picture, (256, 256), Image.Resampling.BICUBIC)
    pixels = np.asarray(ImageOps.crop(square, (256 - SIDE) // 2)) / 255
    normal = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return normal.transpose(2, 0, 1)[None].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", type=Path)
    try:
        pixels = read_picture(parser.parse_args().picture)
    except OSError as error:
        parser.error(str(error))

    logits = open_model().run({"pixel_values": pixels})["logits"][0]

    labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())["id2label"]
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-odds)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
