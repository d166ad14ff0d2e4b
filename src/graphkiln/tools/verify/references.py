"""The evaluations of a source model that a compiled one is held against."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError, suggest
from graphkiln.compiler.sources import front_end_of
from graphkiln.ops.control.variables import SEED
from graphkiln.tools.arrays import as_arrays
from graphkiln.tools.peers import check_peer, evaluate_with_onnxruntime
from graphkiln.tools.verify.anatomy import Anatomy, feed_for

# By format, with the default first.
_REFERENCES = {"onnx": ("onnx", "onnxruntime", "numpy"), "torch": ("torch", "numpy"), "mindir": ("numpy",)}
_TITLES = {
    "onnx": "onnx.reference",
    "onnxruntime": "ONNX Runtime",
    "torch": "PyTorch",
    "numpy": "the NumPy meaning of the imported graph",
}


@dataclass(frozen=True)
class Reference:
    """`results` are the model's outputs and, where they are known, its variables after the run."""

    title: str
    results: Mapping[str, Array]
    tensors: Mapping[str, Array]
    note: str = ""


def check_reference(name: str | None, source: Path) -> None:
    """Refuse a comparison that cannot be made, before time goes into compiling."""
    known = _REFERENCES[front_end_of(str(source))]
    if name is not None and name not in known:
        raise OptionError(f"cannot verify {source} against {name!r}. {suggest(name, known)}")
    if name == "onnxruntime":
        check_peer(name, source)


def evaluate_source(name: str | None, source: Path, anatomy: Anatomy, feed: Mapping[str, Array]) -> Reference:
    """If the default reference cannot run the model, NumPy takes its place."""
    try:
        reference = _evaluate(name or _REFERENCES[front_end_of(str(source))][0], source, anatomy, feed)
        if name is None and (tensor := _overflowed(reference, anatomy, feed)):
            raise RunError(f"{reference.title} rounds to float16 after each operator, and overflows in {tensor!r}")
        return reference
    except RunError as error:
        if name is not None or front_end_of(str(source)) == "mindir":
            raise
        note = f"{error}. NumPy stands in, which checks every stage but reading."
        return replace(_evaluate("numpy", source, anatomy, feed), note=note)


def _overflowed(reference: Reference, anatomy: Anatomy, feed: Mapping[str, Array]) -> str | None:
    """A float16 tensor that is infinite in the reference only by rounding, so that its readers were misled."""
    suspects = [
        name
        for name, x in reference.tensors.items()
        if name in anatomy.values and x.dtype == np.float16 and np.isinf(x).any()
    ]
    if not suspects:
        return None
    graph = replace(anatomy.graph, outputs=tuple(ops.widen(anatomy.values[name]) for name in suspects))
    for name, wide in zip(suspects, ops.evaluate(graph, feed_for(graph, feed))):
        rounded = reference.tensors[name]
        if wide.shape == rounded.shape and (np.isinf(rounded) & np.isfinite(wide)).any():
            return name
    return None


def _evaluate(name: str, source: Path, anatomy: Anatomy, feed: Mapping[str, Array]) -> Reference:
    graph = anatomy.graph
    if name == "torch":
        from graphkiln.frontends.torch.reference import evaluate_program

        return Reference(_TITLES[name], *evaluate_program(source, feed))
    if name == "numpy":
        variables, every = graph.first_values(), replace(graph, outputs=(*graph.outputs, *anatomy.values.values()))
        arrays = [np.asarray(x) for x in ops.evaluate(every, feed_for(graph, feed), variables)]
        results = dict(zip(graph.output_names, arrays))
        results |= {f"variable {key}": np.asarray(x) for key, x in variables.items() if key != SEED}
        return Reference(_TITLES[name], results, dict(zip(anatomy.values, arrays[len(graph.outputs) :])))
    tensors = {key: x for key, x in _evaluate_onnx(name, source, feed).items() if isinstance(x, np.ndarray)}
    for key in (key for key in graph.output_names if key not in tensors):
        raise RunError(f"{_TITLES[name]} gives no tensor for the output {key!r}")
    return Reference(_TITLES[name], {key: tensors[key] for key in graph.output_names}, tensors)


def evaluate_outputs(name: str | None, source: Path, outputs: Sequence[str], feed: Mapping[str, Array]) -> Reference:
    """For a model with strings, sequences or maps, of which onnx.reference knows few and our own evaluator none."""
    if (name := name or ("onnxruntime" if find_spec("onnxruntime") else "onnx")) == "numpy":
        raise OptionError("a model with strings, sequences or maps cannot be verified against 'numpy'")
    values = _evaluate_onnx(name, source, feed)
    return Reference(_TITLES[name], as_arrays({key: values[key] for key in outputs}), {})


def _evaluate_onnx(name: str, source: Path, feed: Mapping[str, Array]) -> dict[str, Any]:
    from graphkiln.frontends.onnx.reference import evaluate_model, with_every_output

    if name == "onnx":
        return evaluate_model(source, feed)
    return evaluate_with_onnxruntime(with_every_output(source), source, feed)
