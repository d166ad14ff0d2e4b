"""Train a small CNN on scikit-learn's digits, with each step as native code.

    pip install ".[examples]"
    python examples/train.py [--epochs N] [--seed N] [--checkpoint FILE]
    mpiexec -n 2 python examples/train.py          # needs ".[mpi]"

Several ranks share each batch out, and average their gradients.
"""

import argparse
import math
import sys
from collections.abc import Iterator

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import graphkiln as gk

# For each rank.
BATCH = 32
PEAK_RATE = 0.005


def network() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(*stage(1, 16), *stage(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 4 * 4, 10))


def batches(images: np.ndarray, labels: np.ndarray, rank: int, ranks: int, seed: int) -> Iterator[list[np.ndarray]]:
    """Epoch after epoch. Every rank shuffles alike, and takes as many whole batches."""
    random, count = np.random.default_rng(seed), len(images) // (BATCH * ranks)
    while True:
        for chosen in random.permutation(len(images))[: count * ranks * BATCH].reshape(count, ranks, BATCH)[:, rank]:
            yield [images[chosen], labels[chosen]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", default="digits.safetensors")
    arguments = parser.parse_args()

    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target.astype(np.int64)
    images, test_images, labels, test_labels = train_test_split(images, labels, stratify=labels, random_state=0)

    torch.manual_seed(arguments.seed)
    module = network()
    optimizer = torch.optim.AdamW(module.parameters(), lr=PEAK_RATE)
    example = torch.from_numpy(images[:BATCH]), torch.from_numpy(labels[:BATCH])
    step = gk.compile_training(module, nn.functional.cross_entropy, optimizer, example, data_parallel=True)

    with gk.Executor(step) as executor:
        per_epoch = len(images) // (BATCH * executor.ranks)

        def after_epoch(progress) -> None:
            executor.assign({"optimizer.lr": PEAK_RATE * (1 + math.cos(math.pi * progress.step / progress.total)) / 2})
            if executor.rank == 0:
                print(progress, file=sys.stderr)

        data = batches(images, labels, executor.rank, executor.ranks, arguments.seed)
        executor.fit(data, iterations_per_loop=per_epoch, steps=arguments.epochs * per_epoch, progress=after_epoch)
        executor.save_checkpoint(arguments.checkpoint)
        if executor.rank != 0:
            return
        variables = executor.variables
        module.load_state_dict({name: torch.from_numpy(variables[name]) for name in module.state_dict()})

    model = gk.compile(torch.export.export(module.eval(), (torch.from_numpy(test_images),)))
    (scores,) = model.run([test_images]).values()
    print(f"accuracy on {len(test_labels)} held-out images: {np.mean(scores.argmax(1) == test_labels):.2%}")
    print(f"checkpoint: {arguments.checkpoint}")


if __name__ == "__main__":
    main()
