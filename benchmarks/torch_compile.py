"""Time torch.compile(backend="graphkiln") against eager PyTorch, by default and with `freeze`.

    python benchmarks/torch_compile.py [--threads 2] [--rounds 5] [--modes eager,default,freeze] [NAME ...]

Needs the `bench` dependencies. Each model runs in a process of its own for each mode, at each of its shapes in turn.

    first   seconds for the first call at a shape, which includes any compiling
    ms      the median of the rounds, once every shape has been compiled
    MB      the process's peak resident memory, and what is resident at the end
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from training_models import resnet18

Cases = dict[str, Callable[[], torch.Tensor]]
Compiler = Callable[[Any], Any]
NEW_TOKENS = 32


def generate(name: str, prepare: Compiler) -> Cases:
    import transformers as tf

    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    model.forward = prepare(model.forward)
    text = "Explain how a compiler turns a program into machine code, and why the order of its passes matters. " * 5
    tokens = tf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    run = partial(model.generate, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=0)
    return {f"{n} + {NEW_TOKENS} tokens": partial(run, tokens[:, :n]) for n in (16, 80)}


def cnn(prepare: Compiler) -> Cases:
    model = prepare(resnet18(1000).eval())
    return {
        f"{n} x {side} x {side}": partial(model, torch.randn(n, 3, side, side))
        for n, side in ((1, 224), (1, 96), (8, 224))
    }


def encoder(prepare: Compiler) -> Cases:
    layer = nn.TransformerEncoderLayer(512, 8, 2048, activation="gelu", batch_first=True)
    model = prepare(nn.TransformerEncoder(layer, 6).eval())
    return {
        f"{n} x {tokens}": partial(model, torch.randn(n, tokens, 512)) for n, tokens in ((1, 16), (1, 128), (8, 128))
    }


MODELS: dict[str, Callable[[Compiler], Cases]] = {
    "smollm2": partial(generate, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": partial(generate, "openai-community/gpt2"),
    "resnet18": cnn,
    "encoder": encoder,
}
MODES: dict[str, Compiler] = {
    "eager": lambda function: function,
    "default": partial(torch.compile, backend="graphkiln", options={"fallback": False}),
    "freeze": partial(torch.compile, backend="graphkiln", options={"fallback": False, "freeze": True}),
}


def seconds(case: Callable[[], torch.Tensor]) -> float:
    began = time.perf_counter()
    case()
    return time.perf_counter() - began


def measure(name: str, mode: str, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.no_grad():
        cases = MODELS[name](MODES[mode])
        first = {shape: seconds(case) for shape, case in cases.items()}
        results = {shape: case().flatten()[-NEW_TOKENS:].tolist() for shape, case in cases.items()}
        times = {shape: statistics.median(seconds(case) for _ in range(rounds)) for shape, case in cases.items()}
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak, resident = (int(status[key].split()[0]) // 1024 for key in ("VmHWM", "VmRSS"))
    return {"first": first, "times": times, "results": results, "peak": peak, "resident": resident}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        torch.set_num_threads(options.threads)
        return print(json.dumps(measure(options.names[0], options.modes, options.rounds)))
    for name in options.names:
        reference = None
        for mode in options.modes.split(","):
            settings = [f"--threads={options.threads}", f"--rounds={options.rounds}", f"--modes={mode}", "--child"]
            child = subprocess.run([sys.executable, __file__, name, *settings], stdout=subprocess.PIPE, check=True)
            found = json.loads(child.stdout.splitlines()[-1])
            reference = reference or found
            print(f"{name} {mode}: peak {found['peak']:,} MB, resident {found['resident']:,} MB", flush=True)
            for shape, taken in found["times"].items():
                gap = max(abs(a - b) for a, b in zip(found["results"][shape], reference["results"][shape], strict=True))
                print(
                    f"    {shape:18} first {found['first'][shape]:6.1f} s  {1e3 * taken:9.1f} ms  "
                    f"ratio {taken / reference['times'][shape]:.2f}  difference {gap:.0e}"
                )


if __name__ == "__main__":
    main()
