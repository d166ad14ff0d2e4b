"""Export the MindIR fixtures for control flow, state and tuples, with MindSpore's own results.

pip install mindspore==2.10.0    # in an environment of its own
python scripts/mindir_fixtures/control.py [NAME ...]
"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

FOLDER = Path(__file__).resolve().parents[2] / "tests/frontends/mindir/fixtures"


class Counting(nn.Cell):
    def __init__(self):
        super().__init__()
        self.total = Parameter(Tensor(np.ones(3, np.float32)), name="total")
        self.calls = Parameter(Tensor(0, ms.int32), name="calls")
        self.gain = Parameter(Tensor([0.5, 0.25, -0.5], ms.float32), name="gain")


class AssignInBranch(Counting):
    def construct(self, x, n):
        before = self.total * 2
        if n > 2:
            ops.assign_add(self.total, x * self.gain)
            y = self.total + 1
        else:
            ops.assign_add(self.calls, Tensor(1, ms.int32))
            y = x - self.total
        return y + before, self.total * x


class AssignInLoop(Counting):
    def construct(self, x, n):
        while self.calls < n:
            ops.assign(self.total, self.total * self.gain + x)
            x = x + self.total
            ops.assign_add(self.calls, Tensor(1, ms.int32))
        return x + self.total


class NestedLoops(Counting):
    def construct(self, x, n):
        i = Tensor(0, ms.int32)
        while i < n:
            j = Tensor(0, ms.int32)
            while j < i:
                x = x * self.gain + 1
                j = j + 1
            if x.sum() > 3:
                x = x - 2
            else:
                ops.assign_add(self.total, x)
            i = i + 1
        return x, i


class BreakAndContinue(Counting):
    def construct(self, x, n):
        i = Tensor(0, ms.int32)
        while i < 20:
            i = i + 1
            if i == 2:
                continue
            x = x * self.gain + 1
            if i > n:
                break
            x = x + x
        return x - self.gain, i


class EarlyReturn(Counting):
    def construct(self, x, n):
        while n > 0:
            x = x + self.total
            if x.sum() > 8:
                return x * self.gain
            n = n - 1
        return x


class ForLoop(Counting):
    def construct(self, x, n):
        for i in range(4):
            if n > i:
                x = x * self.gain + i
            else:
                x = x + 1
        return x


class HostCounter(Counting):
    def construct(self, x, n):
        i = ms.mutable(0)
        while i < 3:
            x = x * self.gain + 1
            i += 1
        while n > 0:
            x, n = x + self.gain, n - 1
        return x


class TupleInputs(nn.Cell):
    def construct(self, pair, n):
        x, (y, z) = pair
        state = (x, y)
        while n > 0:
            state, n = (state[1], state[0] + z), n - 1
        return state, (x * y,)


class Printing(Counting):
    def construct(self, x, n):
        print("x is", x)
        return x * self.gain, n + 1


def power(x, n):
    if n < 1:
        return x
    return power(x, n - 1) * x


class Recursion(nn.Cell):
    def construct(self, x, n):
        return power(x, n)


class OnlyEffects(Counting):
    def add(self, x, n):
        while self.calls < n:
            ops.assign_add(self.total, x)
            ops.assign_add(self.calls, Tensor(1, ms.int32))

    def construct(self, x, n):
        self.add(x, n)
        return self.total * self.gain


class AugmentedAssignment(Counting):
    def construct(self, x, n):
        y, i = x * 2, n * 0
        while i < n:
            y += self.gain
            if y.sum() > 1:
                y -= x
            self.total += y
            i += 1
        return y + self.total


class DynamicRange(nn.Cell):
    def __init__(self):
        super().__init__()
        self.set_inputs(Tensor(shape=[None], dtype=ms.float32))

    def construct(self, x):
        for i in range(1, x.shape[0], 2):
            x = x + x[i]
        if x.shape[0] > 2:
            x = x * 2
        return x


class ChosenParameter(Counting):
    def construct(self, x, n):
        weight = self.gain if n > 2 else self.total
        return x * weight


class AssignByIndex(nn.Cell):
    def __init__(self):
        super().__init__()
        self.table = Parameter(Tensor(np.arange(12).reshape(4, 3), ms.float32), name="table")
        self.other = Parameter(Tensor(np.arange(12).reshape(4, 3), ms.float32), name="other")

    def construct(self, x, n):
        rows, two = ops.stack([n % 4, (n + 1) % 4]), ops.stack([x, x * x + 1])
        before = self.table * 1
        self.table[rows] = two
        self.table[1] = x
        self.table[rows, 2] += x[:2]
        self.table[:, :1] = 2.0
        twice = ops.stack([n % 4, n % 4])
        ops.scatter_add(self.other, twice, two)
        ops.scatter_max(self.other, rows, two * 9)
        ops.scatter_div(self.other, twice, two * two + 1)
        ops.scatter_nd_sub(self.other, rows[None] % 3, x[:1])
        ops.scatter_nd_mul(self.other, twice[:, None], two)
        ops.index_add(self.other, rows, two, 0)
        return before, ops.tensor_scatter_min(self.table, rows[:, None], -two), self.other * 1


class Gated(nn.Cell):
    def __init__(self):
        super().__init__()
        self.weight = Parameter(Tensor([0.5, 0.25, -0.5], ms.float32), name="weight")

    def construct(self, x, n):
        y = x * self.weight
        y = y * y if n > 2 else y + self.weight
        return (y * x).sum()


def train_gated():
    net = Gated()
    return nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9)).set_train()


def flatten(item):
    return [x for part in item for x in flatten(part)] if isinstance(item, tuple | list) else [item]


def export(name, make, feeds, run=True, **options):
    folder = FOLDER / name
    folder.mkdir(exist_ok=True)
    net = make()
    ms.export(net, *(net.get_inputs() or feeds[0]), file_name=str(folder / "model"), file_format="MINDIR", **options)
    if run:
        net, case = make(), {}
        for step, feed in enumerate(feeds):
            case |= {f"step{step}_in{i}": x.asnumpy().copy() for i, x in enumerate(flatten(feed))}
            case |= {f"step{step}_out{i}": x.asnumpy().copy() for i, x in enumerate(flatten(net(*feed)))}
        np.savez(folder / "case.npz", **case, **{f"param_{p.name}": p.asnumpy() for p in net.get_parameters()})


def main():
    ms.set_context(mode=ms.GRAPH_MODE)
    random = np.random.default_rng(0)

    def vector():
        return Tensor(random.standard_normal(3).astype(np.float32))

    feeds = [(vector(), Tensor(n, ms.int32)) for n in (3, 0, 1, 6, 25)]
    nested = [(ms.mutable((vector(), (vector(), vector()))), n) for _, n in feeds]
    cases = {
        "assign_in_branch": (AssignInBranch, feeds, {}),
        "assign_in_loop": (AssignInLoop, feeds, {}),
        "assign_by_index": (AssignByIndex, feeds, {}),
        "nested_loops": (NestedLoops, feeds, {}),
        "break_and_continue": (BreakAndContinue, feeds, {}),
        "early_return": (EarlyReturn, feeds, {}),
        "for_loop": (ForLoop, feeds, {}),
        "host_counter": (HostCounter, feeds, {}),
        "tuple_inputs": (TupleInputs, nested, {}),
        "printing": (Printing, feeds[:1], {}),
        "only_effects": (OnlyEffects, feeds, {}),
        "augmented_assignment": (AugmentedAssignment, feeds, {}),
        "dynamic_range": (DynamicRange, [(Tensor(np.arange(n, dtype=np.float32) + 1),) for n in (5, 2, 8)], {}),
        "chosen_parameter": (ChosenParameter, feeds, {}),
        "train_with_branch": (train_gated, feeds, {}),
        "recursion": (Recursion, feeds, {"run": False}),
        "encrypted": (Printing, feeds, {"run": False, "enc_key": b"0123456789abcdef", "enc_mode": "AES-GCM"}),
    }
    for name in sys.argv[1:] or cases:
        make, inputs, options = cases[name]
        export(name, make, inputs, **options)


if __name__ == "__main__":
    main()
