"""gk.compile of exported programs, against PyTorch's eager results."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import graphkiln as gk


class Function(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def export(forward, *args, **options):
    return torch.export.export(Function(forward), args, **options)


def agree(model, function, *args):
    found = list(model.run([x.numpy() if isinstance(x, torch.Tensor) else x for x in args]).values())
    expected = torch.utils._pytree.tree_leaves(function(*args))
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        np.testing.assert_allclose(a, torch.as_tensor(b).detach().numpy(), rtol=1e-4, atol=1e-5, strict=False)
        assert a.shape == torch.as_tensor(b).shape


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("offset", torch.ones(4), persistent=False)

    def forward(self, X, extra, double, *, scale):
        self.total.add_(X.sum(0))
        X.mul_(2 if double else 3)
        with torch.no_grad():
            y = self.second(self.first(X)) + self.offset + self.total
        return {"logits": y * scale, "none": None, "more": [extra["a"] + extra["b"][0]]}


def test_state_containers_and_names():
    module, x, ones = Counter(), torch.randn(3, 4), torch.ones(2)
    program = torch.export.export(module, (x.clone(), {"a": ones, "b": [ones * 2]}, True), {"scale": torch.tensor(2.0)})
    before, model = str(program), gk.compile(program)
    assert [port.name for port in model.inputs] == ["X", "extra_a", "extra_b_0", "scale"]
    assert [port.name for port in model.outputs] == ["logits", "more_0", "X.updated"]
    assert str(program) == before and not module.total.any()
    with gk.Executor(model) as executor:
        for _ in range(2):
            results = executor.run([x.numpy(), ones.numpy(), ones.numpy(), 2.0])
            expected = module(x.clone(), {"a": ones, "b": [ones]}, True, scale=2.0)
            np.testing.assert_allclose(results["logits"], expected["logits"], rtol=1e-4, atol=1e-5)
            np.testing.assert_array_equal(results["X.updated"], x * 2)
        assert list(executor.variables) == ["total"]
        np.testing.assert_allclose(executor.variables["total"], module.total, rtol=1e-5)


def test_model_keeps_the_weights_that_it_was_compiled_with():
    module, ids = nn.Embedding(500, 8), torch.tensor([3, 499])
    model, expected = gk.compile(torch.export.export(module, (ids,))), module(ids).detach()
    module.weight.data.zero_()
    np.testing.assert_array_equal(model.run({"input": ids.numpy()})["output0"], expected)


def sized(x, longer, twice):
    n = x.shape[0]
    return x + longer[1:] + twice.reshape(n, 2).sum(1), x * (n / 3), n // 2 + 1


@pytest.fixture(scope="module")
def dynamic():
    n = Dim("batch", max=16)
    return export(sized, *sized_inputs(4), dynamic_shapes=({0: n}, {0: n + 1}, {0: 2 * n}))


def sized_inputs(n):
    return torch.randn(n), torch.randn(n + 1), torch.randn(2 * n)


def test_dynamic_and_derived_sizes(dynamic):
    model = gk.compile(dynamic, gears=[{"batch": 8}])
    assert str(model.inputs[0].shape[0]) == "batch"
    for n in (1, 5, 8):
        agree(model, sized, *sized_inputs(n))
    with pytest.raises(gk.InputError, match="exported for batch from 0 to 16"):
        model.run([x.numpy() for x in sized_inputs(17)])
    with pytest.raises(gk.InputError, match="'longer' must have the size"):
        model.run([np.ones(n, np.float32) for n in (3, 5, 6)])


def test_options_fix_sizes_within_the_exported_range(dynamic):
    model = gk.compile(dynamic, shapes={"x": (1,)}, constants={"longer": [1.0, 2.0]})
    assert [tuple(port.shape) for port in model.inputs] == [(1,), (2,)]
    np.testing.assert_array_equal(model.run([[1.0], [3.0, 4.0]])["output0"], [10])
    with pytest.raises(gk.OptionError, match="exported for batch from 0 to 16"):
        gk.compile(dynamic, dims={"batch": 17})


@pytest.mark.slow
def test_sizes_for_which_python_would_go_another_way_are_refused():
    def forward(x):
        return x + 1 if x.shape[0] % 2 == 0 else x - 1

    model = gk.compile(export(forward, torch.ones(4), dynamic_shapes=({0: Dim.AUTO},)))
    agree(model, forward, torch.ones(6))
    with pytest.raises(gk.InputError, match="exported for other sizes"):
        model.run([np.ones(5, np.float32)])
    with pytest.raises(gk.InputError, match="exported for other sizes"):
        model.run([np.ones(1, np.float32)])


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_conditions_on_floats_numbers_and_containers_are_checked(strict):
    class Picky(nn.Module):
        def forward(self, x, more, n):
            a, b = x.shape[0], more[3].shape[0]
            return x + n if n % 2 == 0 and a / b > 1.1 and abs(a - b) < 5 else x - n

    shapes = {0: Dim.AUTO}, {3: {0: Dim.AUTO}}, Dim.AUTO
    example = torch.ones(6), {3: torch.ones(5)}, 4
    model = gk.compile(torch.export.export(Picky(), example, dynamic_shapes=shapes, strict=strict))
    assert model.run([torch.ones(4), torch.ones(2), 8])["output0"].tolist() == [9] * 4
    for a, b, n in [(6, 5, 3), (6, 6, 4), (12, 5, 4)]:
        with pytest.raises(gk.KilnError, match="exported for other sizes"):
            model.run([torch.ones(a), torch.ones(b), n])


def small(x):
    whole = x * 1
    whole.t().contiguous().add_(1)  # a copy, unless one size is 1
    return x.squeeze().softmax(0), whole, x[:2].sum(0) / x[-2:].mean(0)


@pytest.mark.slow
def test_sizes_of_one_give_what_the_program_gives(tmp_path):
    program = export(small, torch.ones(4, 3), dynamic_shapes=({0: Dim("rows"), 1: Dim("columns")},))
    model = gk.compile(program)
    for shape in [(1, 3), (3, 1), (1, 1), (2, 3)]:
        agree(model, small, torch.rand(shape))
    torch.export.save(program, tmp_path / "small.pt2")
    agree(gk.compile(tmp_path / "small.pt2", dims={"x.0": 1}), small, torch.rand(1, 5))
    agree(gk.compile(program, shapes={"x": (0, 3)}), small, torch.rand(0, 3))
    with pytest.raises(gk.InputError, match="sizes of 2 and more"):
        model.run([np.ones((0, 3), np.float32)])


@pytest.mark.slow
def test_a_size_of_one_from_a_number_or_from_data():
    def forward(x, n):
        return x.nonzero().squeeze(), torch.ones(n, 2).squeeze()

    program = export(forward, torch.ones(4), 3, dynamic_shapes=({0: Dim.DYNAMIC}, Dim.DYNAMIC))
    model = gk.compile(program, constants={"n": 1})
    assert [x.shape for x in model.run([[1.0, 0, 2]]).values()] == [(2,), (2,)]
    with pytest.raises(gk.KilnError, match="sizes of 2 and more"):
        model.run([[1.0, 0, 0]])


def test_python_arithmetic_on_items():
    def forward(x, count):
        k = count.item()
        return x * round(x[0].item(), 1), x[: k >> 1], x[: k & 3]

    x = torch.tensor([1.26, 2, 3, 4])
    agree(gk.compile(export(forward, x, torch.tensor(5))), forward, x, torch.tensor(7))


def test_sizes_from_data_and_assertions():
    def forward(x, count, n):
        k = count.item()
        torch._check(k >= 0)
        torch._check(k <= 5)
        return x[x > 0] * n, torch.nonzero(x > 0), torch.ones(k) * x.sum()

    x = torch.randn(6)
    model = gk.compile(export(forward, x, torch.tensor(3), 4, dynamic_shapes=(None, None, Dim.DYNAMIC)))
    agree(model, forward, x, torch.tensor(5), 7)
    agree(model, forward, -x.abs(), torch.tensor(0), 2)
    with pytest.raises(gk.KilnError, match="<= 5"):
        model.run([x.numpy(), 6, 2])


def test_control_flow():
    from torch._higher_order_ops import map as map_rows
    from torch._higher_order_ops import scan

    def forward(x, y):
        by_data = torch.cond(x.sum() > 0, lambda a: a + y, lambda a: a * x.shape[0], (x,))
        by_size = torch.cond(x.shape[0] > 3, lambda a: a + 1, lambda a: a - 1, (x,))
        trips, grown = torch.while_loop(lambda i, a: a.abs().sum() < 100, lambda i, a: (i + 1, a * 2 + y), (0, x))
        last, steps = scan(lambda total, row: (total + row, total * y), y * 2, x)
        return by_data, by_size, trips, grown, last, steps, map_rows(lambda row, b: row * b, x, y)

    def expected(x, y):
        trips, grown, totals = 0, x, y * 2 + x.cumsum(0)
        while grown.abs().sum() < 100:
            trips, grown = trips + 1, grown * 2 + y
        by_data, by_size = x + y if x.sum() > 0 else x * len(x), x + (1 if len(x) > 3 else -1)
        return by_data, by_size, trips, grown, totals[-1], (totals - x) * y, x * y

    y = torch.tensor([0.5, 0.25])
    model = gk.compile(export(forward, torch.ones(5, 2), y, dynamic_shapes=({0: Dim.DYNAMIC}, None)))
    for x in (torch.ones(5, 2), -torch.ones(2, 2), torch.full((3, 2), 50.0)):
        agree(model, expected, x, y)


def test_files(tmp_path, dynamic):
    path = tmp_path / "model.pt2"
    torch.export.save(dynamic, path)
    agree(gk.compile(path, dims={"x.0": (1, 8)}), sized, *sized_inputs(3))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(gk.ModelError, match=r"model\.pt2: it is cut short"):
        gk.compile(path)
    torch.save(nn.Linear(2, 2).state_dict(), path)
    with pytest.raises(gk.ModelError, match="checkpoint"):
        gk.compile(path)
    with pytest.raises(gk.FileError, match=r"absent\.pt2"):
        gk.compile(tmp_path / "absent.pt2")


@pytest.mark.slow
def test_command_line_without_pytorch(tmp_path):
    (path := tmp_path / "model.pt2").write_bytes(b"PK")
    script = "import sys; sys.modules['torch'] = None; from graphkiln.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "inspect", path], capture_output=True, text=True)
    assert done.returncode and "pip install torch" in done.stderr and "Traceback" not in done.stderr


def test_refusals():
    with pytest.raises(gk.ModelError, match=r"torch\.export\.export"):
        gk.compile(nn.Linear(2, 2))
    with pytest.raises(gk.UnsupportedError, match=r"input 'x'.*'meta'"):
        gk.compile(export(lambda x: x + 1, torch.ones(2, device="meta")))

    def forward(x):
        inner = torch.cond(x.sum() > 0, lambda a: torch.linalg.eigvalsh(a), lambda a: a[0] * 2, (x,))
        return inner, torch.linalg.qr(x)[0]

    with pytest.raises(gk.UnsupportedError, match=r"(?s)(?=.*linalg_eigh)(?=.*linalg_qr)"):
        gk.compile(export(forward, torch.eye(3)))
