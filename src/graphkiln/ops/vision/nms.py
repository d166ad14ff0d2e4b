"""Greedy non-maximum suppression of overlapping boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F32, I64, Array
from graphkiln.graph import Type, Value
from graphkiln.kernel import Pointer, Reg, maximum, minimum
from graphkiln.ops.primitives.core import concrete
from graphkiln.ops.primitives.routines import KernelContext, Routine, Tensor
from graphkiln.ops.primitives.sorting import Entries, sort_key
from graphkiln.symbolic import Dim


@dataclass(frozen=True)
class Suppress(Routine):
    """(boxes, scores, overlap[, threshold]) -> the numbers of at most `count` boxes for each class, and then -1.

    All are float32. `boxes` is [images, n, 4], lower corner first, and `scores` is [images, classes, n]. Boxes that
    score above the threshold are taken best first, unless their intersection over union with one that has been taken
    exceeds `overlap`.
    """

    count: Dim

    def infer(self, *inputs: Value) -> Type:
        return Type(I64, (*inputs[1].shape[:2], self.count))

    def evaluate(self, sizes: Mapping[str, int], *arrays: Array) -> Array:
        (boxes, scores, overlap, *threshold), (count,) = arrays, concrete([self.count], sizes)
        result = np.full((*scores.shape[:2], count), -1, np.int64)
        for image, label in np.ndindex(scores.shape[:2]):
            row, low, high = scores[image, label], boxes[image, :, :2], boxes[image, :, 2:]
            areas, left = (high - low).prod(1), len(row) - 1 - np.argsort(row[::-1], kind="stable")[::-1]
            left = left[row[left] > threshold[0]] if threshold else left
            for slot in range(count):
                if not left.size:
                    break
                result[image, label, slot], best, left = left[0], left[0], left[1:]
                common = np.maximum(np.minimum(high[left], high[best]) - np.maximum(low[left], low[best]), 0).prod(1)
                left = left[~(common / (areas[left] + areas[best] - common) > overlap)]
        return result

    def emit(self, context: KernelContext, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        k, (boxes, scores, overlap, *threshold), count = context.k, inputs, self.count
        images, classes, size = scores.shape
        entries = Entries.allocate(context, size)
        kept = [context.tile(F32, count) for _ in range(4)]
        for image, label in context.items([images, classes], 16 * size):
            row, candidates, taken = image * classes + label, k.variable(0), k.variable(0)
            for i in k.range(size):
                score = scores.data[row * size + i]
                with k.when(score > threshold[0].data[0] if threshold else k.value(True)):
                    entries.keys[candidates.value], entries.positions[candidates.value] = ~sort_key(score), i
                    candidates.value += 1
            entries.sort(candidates.value)
            result, rank = outputs[0].data + row * count, k.variable(0)
            with k.loop():
                k.break_if((rank.value >= candidates.value) | (taken.value >= count))
                number = entries.positions[rank.value]
                box = [(boxes.data + image * size * 4)[number * 4 + side] for side in range(4)]
                with k.when(~_overlaps(box, kept, k.index(taken.value), overlap.data[0], context.lanes)):
                    for sides, side in zip(kept, box):
                        sides[taken.value] = side
                    result[taken.value] = number
                    taken.value += 1
                rank.value += 1
            for slot in k.range(taken.value, count):
                result[slot] = -1


def _overlaps(box: Sequence[Reg], kept: Sequence[Pointer], total: Dim, limit: Reg, lanes: int) -> Reg:
    """Whether a box overlaps any of `total` others by more than the limit."""
    k = limit.k
    found, done = k.variable(False, BOOL), k.variable(0)
    with k.loop():
        k.break_if(found.value | (done.value >= total))
        start = k.index(done.value)
        live = k.index(sym.minimum(total - start, lanes), 1, lanes)
        other = [sides.load(start, lanes, live) for sides in kept]
        height, width = (maximum(minimum(box[a + 2], other[a + 2]) - maximum(box[a], other[a]), 0) for a in (0, 1))
        first, second = ((b[2] - b[0]) * (b[3] - b[1]) for b in (box, other))
        over = height * width / (first + second - height * width) > limit
        found.value, done.value = k.any(over & k.first_lanes(live, lanes)), start + lanes
    return found.value
