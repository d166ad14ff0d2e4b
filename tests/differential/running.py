"""Compiling a case, and running it with guard pages round its inputs, outputs, weights, arenas and scratch."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
from differential.guards import Guards
from oracle import NARROW, WIDE

import graphkiln as gk
from graphkiln import ops
from graphkiln.compiler.pipeline import graph_passes
from graphkiln.frontends.onnx import import_model
from graphkiln.frontends.signature import Signature
from graphkiln.graph import verify
from graphkiln.runtime import workspace

_COMPILE_OPTIONS = ("streams", "priority", "strided", "dims")


@contextmanager
def _without_llvm_optimising():
    """Less than half the time to compile, and a path through LLVM that shares little with the usual one."""
    tuning, machine = llvm.create_pipeline_tuning_options, llvm.Target.create_target_machine
    with (
        mock.patch.object(llvm, "create_pipeline_tuning_options", lambda **_: tuning(speed_level=0)),
        mock.patch.object(
            llvm.Target, "create_target_machine", lambda own, **given: machine(own, **given | {"opt": 0})
        ),
    ):
        yield


def run_compiled(case, optimised):
    """The outputs for each feed."""
    options, guards = case.options, Guards(case.options.get("flush_end", True))
    chosen = {name: options[name] for name in _COMPILE_OPTIONS if name in options}
    plain = {"fuse": False, "reuse_memory": False, "checked": True}
    with nullcontext() if optimised and not options.get("hasty") else _without_llvm_optimising():
        model = gk.compile(case.model, target=WIDE if options.get("wide") else NARROW, **chosen if optimised else plain)
    weights = tuple(guards.read_only(weight, 64) for weight in model._package.weights)
    model, results = gk.Model(replace(model._package, weights=weights)), []
    # The unoptimised model's own checks would not see a race, so it runs on one thread.
    threads = options.get("threads", 1) if optimised else 1
    with (
        mock.patch.object(workspace, "allocate", guards.allocate),
        gk.Executor(model, threads, allocator=guards) as executor,
    ):
        for feed, expected in zip(case.feeds, case.expected):
            strided = options.get("strided", ()) if optimised else ()
            feed = {name: (_scattered if name in strided else Guards.read_only)(guards, x) for name, x in feed.items()}
            out = None
            if optimised and options.get("give_out"):
                known = (all(isinstance(size, int) or "#" not in size for size in y.shape) for y in model.outputs)
                out = [guards.empty_like(y) if fits else None for y, fits in zip(expected, known)]
            results.append(list(executor.run(feed, out=out).values()))
    return results


def run_interpreted(case):
    """The outputs by the NumPy evaluator, after the passes. It makes no code, so it tries far more graphs an hour."""
    graph = import_model(case.model, Signature(dims=case.options.get("dims", {})))
    for feed in case.feeds:
        ops.evaluate(graph, list(feed.values()))  # for its conditions on sizes, which the passes take out
    for name, rewrite in graph_passes(NARROW):
        # Tuned kernels have no meaning but their code.
        graph = graph if name == "select_kernels" else rewrite(graph)
    verify(graph)
    return [list(map(np.asarray, ops.evaluate(graph, list(feed.values())))) for feed in case.feeds]


def _scattered(guards, array):
    """The same elements with the axes in reverse order in memory, gaps along one, and one running backwards."""
    spread = np.repeat(array[::-1].T, 2, axis=0)
    return guards.read_only(spread)[::2].T[::-1]
