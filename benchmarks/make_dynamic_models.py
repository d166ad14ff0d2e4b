"""Build real models with dynamic sizes: one folder each, holding model.onnx and feeds of several sizes.

    python benchmarks/make_dynamic_models.py [--out DIR] [NAME ...]

GPT-2 and the voices come from the Hugging Face hub. The detector and the tagger have seeded random weights.
"""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as tf
from huggingface_hub import hf_hub_download
from make_zoo import main
from torch import nn


def save_feeds(folder: Path, feeds: Sequence[Mapping[str, Any]]) -> None:
    # inputs.npz comes last, since it marks the folder as complete.
    for number, feed in reversed(list(enumerate(feeds))):
        np.savez(folder / f"inputs{number or ''}.npz", **{name: np.asarray(x) for name, x in feed.items()})


def trace(folder: Path, model: nn.Module, feeds: Sequence[dict[str, torch.Tensor]], axes: Mapping[str, Any]) -> None:
    """Export by tracing, which keeps LSTM and NonMaxSuppression as single operators."""
    options = {"input_names": list(feeds[0]), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
    torch.onnx.export(model.eval(), tuple(feeds[0].values()), folder / "model.onnx", **options)
    save_feeds(folder, feeds)


class Suppress(torch.autograd.Function):
    """ONNX's NonMaxSuppression. Tracing needs only the type of its result."""

    @staticmethod
    def forward(ctx: Any, boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros(5, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any) -> Any:
        limits = (g.op("Constant", value_t=torch.tensor([x])) for x in (50, 0.45, 0.85))
        return g.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)


class Detector(nn.Module):
    """A single-stage detector: a backbone, a feature pyramid, boxes decoded on a grid, and suppression."""

    def __init__(self, classes: int = 20) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
            conv = nn.Conv2d(inputs, outputs, 3, stride, 1)
            nn.init.kaiming_normal_(conv.weight)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())

        self.fine = nn.Sequential(block(3, 16, 2), block(16, 32, 2), block(32, 32), block(32, 64, 2), block(64, 64))
        self.coarse = nn.Sequential(block(64, 128, 2), block(128, 128), nn.MaxPool2d(5, 1, 2))
        self.merge = block(192, 64)
        self.heads = nn.ModuleList(nn.Conv2d(channels, 4 + classes, 1) for channels in (64, 128))

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        coarse = self.coarse(fine := self.fine(image))
        fine = self.merge(torch.cat([nn.functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        found = []
        for head, features, stride in zip(self.heads, (fine, coarse), (8, 16)):
            raw = (2 * head(features)).permute(0, 2, 3, 1).sigmoid()
            ys, xs = torch.meshgrid(torch.arange(raw.shape[1]), torch.arange(raw.shape[2]), indexing="ij")
            centres = (raw[..., :2] + torch.stack([xs, ys], -1)) * stride
            found.append(torch.cat([centres, raw[..., 2:4] * 8 * stride, raw[..., 4:]], -1).flatten(1, 2))
        every = torch.cat(found, 1)
        boxes, scores = every[..., :4], every[..., 4:].transpose(1, 2)
        batch, label, box = Suppress.apply(boxes, scores).unbind(1)
        return boxes[batch, box], scores[batch, label, box], label


def detector(folder: Path) -> None:
    feeds = [{"image": torch.randn(shape)} for shape in [(1, 3, 320, 320), (2, 3, 128, 224), (1, 3, 640, 480)]]
    trace(folder, Detector(), feeds, {"image": {0: "batch", 2: "height", 3: "width"}})


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.tags = nn.Embedding(5000, 128), nn.Linear(512, 17)
        self.lstm = nn.LSTM(128, 256, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.tags(self.lstm(self.embed(words))[0]).log_softmax(-1)


def lstm_tagger(folder: Path) -> None:
    feeds = [{"words": torch.randint(5000, shape)} for shape in [(1, 40), (1, 1), (8, 23)]]
    trace(folder, Tagger(), feeds, {"words": {0: "batch", 1: "length"}})


class DecoderStep(nn.Module):
    """Logits and the new keys and values, from tokens and the past ones."""

    def __init__(self) -> None:
        super().__init__()
        self.model = tf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, past: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        cache = tf.DynamicCache(list(zip(past[::2], past[1::2])))
        result = self.model(input_ids=tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))


def gpt2_step(folder: Path) -> None:
    def feed(batch: int, new: int, old: int) -> dict[str, torch.Tensor]:
        past = {f"past{n}": torch.randn(batch, 12, old, 64) for n in range(24)}
        mask = torch.ones(batch, old + new, dtype=torch.int64)
        return {"tokens": torch.randint(1000, 20000, (batch, new)), "mask": mask, **past}

    tokens, mask, *past = (example := feed(2, 3, 5)).values()
    axes = ({0: "batch", 1: "new"}, {0: "batch", 1: "total"}, [{0: "batch", 2: "old"}] * 24)
    options = {"input_names": list(example), "dynamic_shapes": axes, "opset_version": 18, "verbose": False}
    torch.onnx.export(DecoderStep().eval(), (tokens, mask, past), folder / "model.onnx", **options)
    save_feeds(folder, [feed(1, 1, 63), feed(2, 7, 5), feed(1, 16, 0)])


def piper_voice(folder: Path) -> None:
    """Text to speech, whose length follows from predicted durations. Its noise is off, so that engines can agree."""
    file = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    shutil.copyfile(file, folder / "model.onnx")
    feeds = [
        {"input": torch.randint(3, 120, (1, n)), "input_lengths": [n], "scales": np.array([0, pace, 0], np.float32)}
        for n, pace in [(40, 1.0), (7, 1.3), (90, 0.9)]
    ]
    save_feeds(folder, feeds)


def kokoro(folder: Path, file: str = "model.onnx") -> None:
    """Text to speech, from the phonemes of "hello world" and "how could I know". A seeded vector is the voice."""
    shutil.copyfile(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", f"onnx/{file}"), folder / "model.onnx")
    hello = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4]
    question = [50, 157, 43, 135, 16, 53, 135, 46, 16, 43, 102, 16, 56, 156, 57, 135, 6]
    style = 0.1 * torch.randn(1, 256)
    feeds = [
        {"input_ids": [[0, *phonemes, 0]], "style": style, "speed": np.float32([speed])}
        for phonemes, speed in [(hello, 1.0), (question, 1.2)]
    ]
    save_feeds(folder, feeds)


def kokoro_int8(folder: Path) -> None:
    kokoro(folder, "model_quantized.onnx")


if __name__ == "__main__":
    main({f.__name__: f for f in (detector, lstm_tagger, gpt2_step, piper_voice, kokoro, kokoro_int8)})
