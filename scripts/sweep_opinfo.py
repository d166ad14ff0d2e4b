"""Run PyTorch's own float32 OpInfo samples under torch.compile(backend="graphkiln"), and compare with eager mode.

    python scripts/sweep_opinfo.py RESULTS.jsonl [--samples 3] [--only REGEX] [--gradients] [--dynamic]

It appends a line for each sample, and skips those that the file has, so it can be stopped and started again. It exits
with 1 if any sample is wrong or fails. PyTorch's samples need the package expecttest.
"""

import argparse
import copy
import json
import logging
import random
import re
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
from torch._dynamo.utils import same
from torch.testing._internal import common_methods_invocations as opinfo
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.utils._pytree import tree_leaves, tree_map_only

from graphkiln.torch_backend import fallbacks

WHOLE, PARTLY, BROKEN = "compiled whole", "partly in PyTorch", "split by Dynamo"
WRONG, FAILED, INVALID = "wrong", "failed", "fails in eager mode"
# Wrong or failed in the same way with PyTorch's backend aot_eager, which runs the traced graph in eager mode.
TRACING = "changed by PyTorch's tracing"
UNINITIALISED = re.compile(r"(new_)?empty|resize_")
# So many samples go into one graph, since a graph costs far more than an operator in it.
BATCH = 24


def operators():
    foreach = (getattr(opinfo, name) for name in dir(opinfo) if re.fullmatch("foreach_.*op_db", name))
    return [op for ops in (opinfo.op_db, *foreach) for op in ops if torch.float32 in op.supported_dtypes("cpu")]


def samples_of(op, most, gradients=False):
    """Some samples by their numbers. A larger choice includes a smaller one."""
    torch.manual_seed(0)
    samples = list(enumerate(op.sample_inputs("cpu", torch.float32, requires_grad=gradients)))
    random.Random(op.full_name).shuffle(samples)
    return {number: ((x.input, *x.args), x.kwargs) for number, x in samples[:most]}


def tensors_in(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def fresh(sample):
    """A copy, with the same strides and offsets."""

    def duplicate(x):
        plain = copy.deepcopy(x.detach()) if x.layout is torch.strided else x.detach().clone()
        return plain.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, duplicate, sample, is_leaf=lambda x: isinstance(x, torch.Size))


def observe(function, samples, **settings):
    """For each sample: its results, its operands afterwards, their gradients, and which results are views of them."""
    samples, seen = [fresh(sample) for sample in samples], []

    def run_all(samples):
        return [function(*args, **kwargs) for args, kwargs in samples]

    def run_one(samples):  # Dynamo cannot resume inside a loop.
        args, kwargs = samples[0]
        return [function(*args, **kwargs)]

    run = run_one if len(samples) == 1 else run_all
    torch.compiler.reset() if settings else None
    results = (torch.compile(run, **settings) if settings else run)(samples)
    ends = [y for result in results for y in tensors_in(result) if y.requires_grad]
    if ends:
        sum(_weighted(y) for y in ends).backward()
    for result, sample in zip(results, samples):
        operands = tensors_in(sample)
        views = [any(_storage(x) == _storage(y) != 0 for x in operands) for y in tensors_in(result)]
        grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in operands if x.requires_grad and x.is_leaf]
        seen.append([*tree_leaves(result), *operands, *grads, *views])
    return seen


def _weighted(y):
    y = torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.to_dense()
    return (y * torch.arange(y.numel()).reshape(y.shape).cos()).sum()


def _storage(x):
    return x.untyped_storage().data_ptr() if x.layout is torch.strided and x.numel() else 0


def tolerances(op):
    """The defaults of `assert_close`, or the widest that the OpInfo gives for float32 on the CPU."""
    rtol, atol = 1.3e-6, 1e-5
    for entry in (x for x in op.decorators if getattr(x, "device_type", None) in (None, "cpu")):
        for x in getattr(entry, "decorators", [entry]):
            if isinstance(x, toleranceOverride) and torch.float32 in x.d:
                rtol, atol = max(rtol, x.d[torch.float32].rtol), max(atol, x.d[torch.float32].atol)
            elif isinstance(x, precisionOverride):
                atol = max(atol, x.d.get(torch.float32, 0))
    return {"rtol": rtol, "atol": atol}


def difference(op, sample, got, want, is_definite):
    """What is wrong, if anything. Of random and uninitialised results, only the types and shapes can be."""
    if [_kind(x) for x in got] != [_kind(x) for x in want]:
        return f"it gives {[_kind(x) for x in got]}, not {[_kind(x) for x in want]}"
    for number, (ours, theirs) in enumerate(zip(got, want) if is_definite else ()):
        if not isinstance(ours, torch.Tensor | float | complex):
            if ours != theirs:
                return f"item {number} is {ours}, not {theirs}"
            continue
        exact = isinstance(ours, torch.Tensor) and not (ours.is_floating_point() or ours.is_complex())
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **({} if exact else tolerances(op)))
        except AssertionError as error:
            if exact or not _is_as_accurate(op, sample, number, ours, theirs):
                return f"item {number}: {' '.join(str(error).split())}"
    return None


def _kind(x):
    return (str(x.dtype), *x.shape, x.requires_grad) if isinstance(x, torch.Tensor) else type(x).__name__


def _is_as_accurate(op, sample, number, ours, theirs):
    """Dynamo's own test for results that round differently: the error from float64 must be like that of eager mode."""
    wide = tree_map_only(torch.Tensor, _widened, sample, is_leaf=lambda x: isinstance(x, torch.Size))
    try:
        exact = observe(op.get_op(), [wide])[0][number]
    except Exception:
        return False
    parts = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (theirs, ours, exact)]
    finite = parts[0].isfinite()
    alike = parts[0][~finite].nan_to_num().equal(parts[1][~finite].nan_to_num()) and parts[1][finite].isfinite().all()
    return bool(alike and same(*(x.detach()[finite] for x in parts), tol=1e-5, log_error=lambda *_: None))


def _widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.dtype is torch.float32 else x


def _strides(items):
    dense = (x for x in tensors_in(items) if x.layout is torch.strided and x.numel())
    return [[step for step, n in zip(x.stride(), x.shape) if n > 1] for x in dense]


def sweep(op, samples, other_strides, dynamic=False):
    """(number, verdict, detail) for each sample. `other_strides` gains those whose results have other strides."""
    function, expected = op.get_op(), {}
    for number, sample in samples.items():
        state = torch.get_rng_state()
        try:
            (want,) = observe(function, [sample])
        except Exception as error:
            yield number, INVALID, _summary(error)
            continue
        expected[number] = want, state.equal(torch.get_rng_state()) and not UNINITIALISED.match(op.name)

    def attempt(numbers, backend="graphkiln", fullgraph=True):
        fallbacks(clear=True)
        settings = {"options": {"cache": False, "threads": 1}} if backend == "graphkiln" else {}
        chosen = [samples[n] for n in numbers]
        seen = observe(function, chosen, backend=backend, fullgraph=fullgraph, dynamic=dynamic, **settings)
        if backend == "graphkiln":
            other_strides.update(n for n, got in zip(numbers, seen) if _strides(got) != _strides(expected[n][0]))
        return [difference(op, samples[n], got, *expected[n]) for n, got in zip(numbers, seen)]

    def alone(number, **settings):
        try:
            (problem,) = attempt([number], **settings)
        except Exception as error:
            return FAILED, _summary(error)
        return (WRONG, problem) if problem else (PARTLY if fallbacks() else WHOLE, _left())

    def judge(number):
        verdict, detail = alone(number)
        # Dynamo needs a graph break, whatever the backend.
        if verdict == FAILED and (detail.startswith("Unsupported") or alone(number, backend="eager")[0] == FAILED):
            verdict, detail = alone(number, fullgraph=False)
            verdict = BROKEN if verdict in (WHOLE, PARTLY) else verdict
        if verdict in (WRONG, FAILED) and alone(number, backend="aot_eager", fullgraph=False) == (verdict, detail):
            verdict = TRACING
        return number, verdict, detail

    numbers = list(expected)
    for batch in (numbers[first : first + BATCH] for first in range(0, len(numbers), BATCH)):
        try:
            problems = attempt(batch) if len(batch) > 1 else [True]
        except Exception:
            problems = [True] * len(batch)
        # With a fallback for each sample, all count as having one. With fewer, each is tried alone.
        most, detail = max((x.count for x in fallbacks()), default=0), _left()
        for number, problem in zip(batch, problems):
            yield judge(number) if problem or 0 < most < len(batch) else (number, PARTLY if most else WHOLE, detail)


def _left():
    return "; ".join(f"{x.operator}: {x.reason}" for x in fallbacks())


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def report(lines):
    counts, faults = Counter(line["verdict"] for line in lines), defaultdict(list)
    for line in (line for line in lines if line["verdict"] in (WRONG, FAILED, TRACING)):
        faults[line["operator"], line["verdict"]].append(line)
    for (name, verdict), found in faults.items():
        print(f"{name}: {len(found)} {verdict}, such as sample {found[0]['sample']}: {found[0]['detail']}")
    print(f"{len(lines):,} samples of {len({line['operator'] for line in lines})} operators")
    for verdict in (WHOLE, PARTLY, BROKEN, TRACING, WRONG, FAILED, INVALID):
        print(f"{counts[verdict]:8,} {counts[verdict] / max(len(lines), 1):6.1%}  {verdict}")
    print(f"{sum(line['other_strides'] for line in lines):,} have results with other strides than in eager mode")
    return bool(counts[WRONG] or counts[FAILED])


def call_without_seed(function, *args, **kwargs):
    return function(*args, **kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--samples", type=int, help="at most this many for each operator")
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    parser.add_argument("--gradients", action="store_true", help="compare the gradients too")
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    opinfo.wrapper_set_seed = call_without_seed  # Dynamo cannot trace the seeding, and it would hide what is random.
    lines = [json.loads(line) for line in options.results.read_text().splitlines()] if options.results.exists() else []
    done = {(line["operator"], line["sample"]) for line in lines}
    with options.results.open("a", buffering=1) as file:
        for op in operators():
            if not re.search(options.only, op.full_name) or (options.gradients and not op.supports_autograd):
                continue
            samples = samples_of(op, options.samples, options.gradients)
            wanted = {number: x for number, x in samples.items() if (op.full_name, number) not in done}
            for number, verdict, detail in sweep(op, wanted, other_strides := set(), options.dynamic):
                lines.append({"operator": op.full_name, "sample": number, "verdict": verdict, "detail": detail})
                lines[-1]["other_strides"] = number in other_strides
                print(json.dumps(lines[-1]), file=file)
    return report(lines)


if __name__ == "__main__":
    sys.exit(main())
