"""What this machine can do at best, and how near each kernel comes to it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import BF16, F32, I8, I16, U8
from graphkiln.compiler import compile
from graphkiln.format.description import Step
from graphkiln.graph import Graph, Type, Value, parameter
from graphkiln.kernel import fma
from graphkiln.ops.routines import Tensor, Workshop
from graphkiln.runtime.executor import Executor
from graphkiln.runtime.subscribers.profiler import KernelTime
from graphkiln.targets.cpu.microkernel import Run, multiply, tile_rows
from graphkiln.targets.cpu.products import FLOATS, Product
from graphkiln.targets.cpu.target import Target, find_target

_STEPS, _RUN, _ITEMS = 16_384, 32, 64
# Larger than the last cache of most processors.
_STREAM_BYTES = 256 << 20


@dataclass(frozen=True)
class Limit:
    """A kernel's rate as a share of the machine's, and for how long an average thread had nothing to do in it."""

    step: int
    of_peak: float
    of_bandwidth: float
    waiting_ms: float


@dataclass(frozen=True)
class Roofline:
    """The peaks are in billions of operations a second, by the type of the left operand."""

    peaks: dict[str, float]
    gigabytes_per_second: float
    kernels: tuple[Limit, ...]


@dataclass(frozen=True)
class _Spin(ops.Routine):
    """Nothing but products, from operands that stay in L1."""

    product: Product
    rows: int
    foldable = False

    def infer(self, *inputs: Value) -> Type:
        return Type(self.product.total, (_ITEMS, 16))

    def emit(self, workshop: Workshop, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, lanes, product = workshop.k, workshop.lanes, self.product
        left, right = (inputs[0].data.viewed(dtype.storage) for dtype in (product.left, product.right))
        for (item,) in workshop.items([_ITEMS]):
            sums = [[k.variable(2 * i + j, product.total, lanes) for j in range(2)] for i in range(self.rows)]
            factor = left.load(0, lanes)
            for _ in k.range(_STEPS // _RUN):
                if product == FLOATS:
                    for total in _RUN * [total for row in sums for total in row]:
                        total.value = fma(factor, factor, total.value)
                else:
                    # From memory, or LLVM would multiply integers only once.
                    rows = [left + row * product.pack for row in range(self.rows)]
                    multiply(sums, rows, [Run(_RUN, product.pack)], right, 2 * lanes * product.pack, None, product)
            totals = [total.value for row in sums for total in row]
            outputs[0].data.store(item * 16, sum(totals[1:], totals[0]))


class Gauges:
    """Models that run at the machine's limits. Sample them between a model's runs, since its speed drifts."""

    def __init__(self, steps: Sequence[Step], target: str, threads: int) -> None:
        self._target, self._threads = find_target(target), threads
        self._products = [_product(step, self._target) for step in steps]
        x, ones = parameter("x", F32, [_STREAM_BYTES // 4]), parameter("ones", F32, [1024])
        self._probes: dict[Product | None, tuple[Executor, list[np.ndarray], float]] = {
            None: (self._open(x, ops.reduce("max", x)), [np.ones(_STREAM_BYTES // 4, np.float32)], _STREAM_BYTES)
        }
        for product in {FLOATS, *self._products}:
            rows = tile_rows(2, self._target, product)
            operations = 2 * _ITEMS * _STEPS * 2 * rows * self._target.lanes * product.pack
            self._probes[product] = (
                self._open(ones, ops.apply(_Spin(product, rows), ones)),
                [np.ones(1024, np.float32)],
                operations,
            )
        self._rates: dict[Product | None, list[float]] = {key: [] for key in self._probes}

    def _open(self, x: Value, y: Value) -> Executor:
        return Executor(compile(Graph((x,), (y,), ("y",)), target=self._target.name), self._threads)

    def sample(self) -> None:
        for key, (executor, feed, amount) in self._probes.items():
            start = time.perf_counter_ns()
            executor.run(feed)
            self._rates[key].append(amount / (time.perf_counter_ns() - start))

    def roofline(self, kernels: Sequence[KernelTime]) -> Roofline:
        rates: Mapping[Product | None, float] = {key: median(samples) for key, samples in self._rates.items()}
        limits = (
            Limit(
                step=kernel.step,
                of_peak=kernel.gflops_per_second / rates[self._products[kernel.step]],
                of_bandwidth=kernel.gigabytes_per_second / rates[None],
                waiting_ms=max(kernel.ms - kernel.busy_ms / self._threads, 0.0),
            )
            for kernel in kernels
        )
        return Roofline({key.left.name: rate for key, rate in rates.items() if key}, rates[None], tuple(limits))


def _product(step: Step, target: Target) -> Product:
    left = step.inputs[0].dtype if step.inputs and {"conv", "matmul"} & {*step.kind.split()} else F32
    if left is BF16 and "bf16" in target.extensions:
        return Product(BF16, BF16, target.lowering("bf16"))
    return Product(left, I8 if left is U8 else I16, target.lowering("vnni")) if left in (U8, I16) else FLOATS
