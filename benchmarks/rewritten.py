"""Put models through each of ONNX Runtime's tools, compile what they write, and compare it with ONNX Runtime.

    python benchmarks/rewritten.py [--check] [--only PATTERN ...] [--keep DIR] FOLDER ...

Each folder holds model.onnx and inputs.npz. Models are compiled with no options, so their sizes stay open. A file is
skipped if the tool cannot write it or ONNX Runtime cannot run it. `--check` only looks for refusals.

The error is the root mean square of the difference from ONNX Runtime, with its optimiser off, over that of the result.
Where activations are rounded, a value that falls on the other side of a step changes all that follows, so two right
engines differ by about as much as the rounding costs. There the limit is 1.5 times the loss, which is how far
ONNX Runtime's result has moved from that of the original model. That alone would hide small faults, so the model is
then cut at each rounding, and each piece gets ONNX Runtime's inputs. Its codes may be off by one step, and its floats
by the usual limit.
"""

import argparse
import contextlib
import io
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization as q
from onnxruntime.transformers.onnx_model import OnnxModel

import graphkiln as gk

Feed = dict[str, np.ndarray]
Tool = Callable[[Path, Path, Feed], None]
LEVELS, TYPES, LIMIT = ort.GraphOptimizationLevel, q.QuantType, 2e-3


def session(path: Path | bytes, level: Any = LEVELS.ORT_DISABLE_ALL, save_to: Path | str = "") -> Any:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(save_to)
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")  # Its optimiser then avoids saturation too.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # float32, and not int8
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _opset(path: Path) -> int:
    return max(x.version for x in onnx.load(path, load_external_data=False).opset_import if not x.domain)


def optimised(source: Path, result: Path, feed: Feed, level: Any) -> None:
    # From a path, it would leave the result pointing at weights in the folder of the source.
    session(onnx.load(source).SerializeToString(), level, result)


def fused(source: Path, result: Path, feed: Feed) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    kind = next((kind for kind in ("gpt2", "vit") if kind in source.parent.name), "bert")
    optimize_model(str(source), "bart" if "whisper" in source.parent.name else kind).save_model_to_file(str(result))


def halved(source: Path, result: Path, feed: Feed) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True)).save_model_to_file(str(result))


def dynamic(source: Path, result: Path, feed: Feed, **options: Any) -> None:
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT, "EnableSubgraph": True}
    q.quantize_dynamic(source, result, extra_options=extra, **options)


def static(source: Path, result: Path, feed: Feed, **options: Any) -> None:
    class Samples(q.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    if _opset(source) < 13 and options["quant_format"] == _QDQ and options["weight_type"] == TYPES.QInt8:
        options["per_channel"] = False  # Its DequantizeLinear has no axis yet.
    q.quantize_static(source, result, Samples(), **options)


def few_bits(source: Path, result: Path, feed: Feed, config: str = "Default", **options: Any) -> None:
    from onnxruntime.quantization import matmul_nbits_quantizer as n_bits

    algorithm = getattr(n_bits, f"{config}WeightOnlyQuantConfig")(**options)
    model = onnx.load(source)
    if _opset(source) < 21 and options.keys() & {"op_types_to_quantize", "quant_format"}:
        model = onnx.version_converter.convert_version(model, 21)  # The tool would only raise the number, for int4.
    quantiser = n_bits.MatMulNBitsQuantizer(model, algo_config=algorithm)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result))


def bnb4(source: Path, result: Path, feed: Feed, kind: int) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(onnx.load(source), kind, 64)
    quantiser.process()
    quantiser.model.save_model_to_file(str(result))


def _static(form: Any, activations: Any, weights: Any, **options: Any) -> Tool:
    return partial(static, quant_format=form, activation_type=activations, weight_type=weights, **options)


# Signed weights take 7 bits, because without VNNI ONNX Runtime saturates sums of their products.
_QDQ, _OPERATOR, _SIGNED = q.QuantFormat.QDQ, q.QuantFormat.QOperator, {"per_channel": True, "reduce_range": True}
_WITH_GATHER = {"block_size": 32, "op_types_to_quantize": ("MatMul", "Gather")}
ROUNDING: dict[str, Tool] = {
    "float16": halved,
    "dynamic_u8": partial(dynamic, weight_type=TYPES.QUInt8),
    "dynamic_s8": partial(dynamic, weight_type=TYPES.QInt8, **_SIGNED),
    "qdq_u8": _static(_QDQ, TYPES.QUInt8, TYPES.QUInt8),
    "qdq_s8": _static(_QDQ, TYPES.QInt8, TYPES.QInt8, **_SIGNED),
    "qdq_16": _static(_QDQ, TYPES.QUInt16, TYPES.QInt16),
    "qdq_4": _static(_QDQ, TYPES.QUInt8, TYPES.QInt4, per_channel=True),
    "operator_u8": _static(_OPERATOR, TYPES.QUInt8, TYPES.QUInt8),
    "operator_u8s8": _static(_OPERATOR, TYPES.QUInt8, TYPES.QInt8, **_SIGNED),
    "operator_s8": _static(_OPERATOR, TYPES.QInt8, TYPES.QInt8, reduce_range=True),
}
TOOLS: dict[str, Tool] = ROUNDING | {
    "basic": partial(optimised, level=LEVELS.ORT_ENABLE_BASIC),
    "extended": partial(optimised, level=LEVELS.ORT_ENABLE_EXTENDED),
    "fused": fused,
    "rtn_4": partial(few_bits, **_WITH_GATHER),
    "rtn_4_symmetric": partial(few_bits, is_symmetric=True, **_WITH_GATHER),
    "rtn_4_qdq": partial(few_bits, quant_format=_QDQ),
    "rtn_2": partial(few_bits, bits=2),
    "rtn_8": partial(few_bits, bits=8),
    "hqq": partial(few_bits, config="HQQ"),
    "fp4": partial(bnb4, kind=0),
    "nf4": partial(bnb4, kind=1),
}
# A name with a plus is one tool after another.
VARIANTS = [
    *TOOLS,
    *(f"{name}+extended" for name in ("float16", "dynamic_s8", "qdq_u8", "qdq_s8", "qdq_4", "rtn_4_qdq")),
    *("fused+float16", "fused+dynamic_s8", "basic+qdq_s8", "basic+operator_u8", "basic+dynamic_u8"),
]


def written(folder: Path, variant: str, feed: Feed, store: Path) -> Path:
    earlier, _, last = variant.rpartition("+")
    if not (path := store / folder.name / f"{variant}.onnx").exists():
        source = written(folder, earlier, feed, store) if earlier else folder / "model.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            TOOLS[last](source, path, feed)
    return path


def _operators(path: Path) -> set[str]:
    return {node.op_type for node in onnx.load(path, load_external_data=False).graph.node} - {"Constant"}


def error(outputs: Sequence[np.ndarray], reference: Sequence[np.ndarray]) -> float:
    if [(o.shape, o.dtype) for o in outputs] != [(r.shape, r.dtype) for r in reference]:
        return float("inf")
    pairs = [(o.astype(float), r.astype(float)) for o, r in zip(outputs, reference)]
    # The engines agree where both give NaN, as they do after a quantiser has met an infinite mask.
    pairs = [(o[kept], r[kept]) for o, r in pairs for kept in [~(np.isnan(o) & np.isnan(r))]]
    gaps = [np.linalg.norm(o - r) / max(np.linalg.norm(r), 1e-30) for o, r in pairs]
    return float(np.nan_to_num(np.max(gaps), nan=np.inf, posinf=np.inf))


def in_pieces(path: Path, feed: Feed) -> tuple[int, float]:
    """The worst error of any code, in steps, and that of the outputs, when no difference gets past a rounding."""
    graph = (model := onnx.load(path)).graph
    outputs, constants = [y.name for y in graph.output], {x.name for x in graph.initializer}
    rounding = (node for node in graph.node if node.op_type.startswith(("Q", "DynamicQuantize")))
    cuts = [y for node in rounding for y in node.output if y and y not in outputs and set(node.input) - constants]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in cuts)
    expected = dict(zip([*outputs, *cuts], session(model.SerializeToString()).run(None, feed)))
    given = {f"{name} given": expected[name] for name in cuts}
    for node in graph.node:
        node.input[:] = [f"{name} given" if f"{name} given" in given else name for name in node.input]
    for name, x in given.items():
        graph.input.append(
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        )
    got = gk.compile(model, shapes={name: x.shape for name, x in feed.items()}, cache=False).run(feed | given)
    draws = {y for node in graph.node if node.op_type.startswith("Random") for y in node.output}
    random = {y for node in graph.node if draws.intersection(node.input) for y in node.output}
    expected = {name: x for name, x in expected.items() if name not in random}
    codes = {name for name in cuts if name in expected and expected[name].dtype.kind in "iu"}
    steps = max((np.abs(got[name].astype(int) - expected[name]).max(initial=0) for name in codes), default=0)
    return steps, max(error([got[name]], [x]) for name, x in expected.items() if name not in codes)


def judge(folder: Path, variant: str, store: Path, only_check: bool) -> tuple[str, str]:
    """The verdict, and its grounds."""
    feed = dict(np.load(folder / "inputs.npz"))
    try:
        path = written(folder, variant, feed, store)
        expected = session(path).run(None, feed)
        if variant.startswith(("rtn", "hqq", "fp4", "nf4")) and _operators(path) == _operators(folder / "model.onnx"):
            return "skipped", "it has no weights that the tool quantises"
    except Exception as problem:
        return "skipped", f"{type(problem).__name__}: {problem}"
    try:
        if only_check:
            verdict = gk.check(path)
            return "ok" if verdict.supported else "REFUSED", "; ".join(problem.what for problem in verdict.problems)
        gap = error(list(gk.compile(path, cache=False).run(feed).values()), expected)
    except gk.KilnError as problem:
        return "REFUSED", str(problem)
    if gap <= LIMIT or not ROUNDING.keys() & variant.split("+"):
        return "ok" if gap <= LIMIT else "WRONG", f"error {gap:.1e}"
    loss = error(expected, session(folder / "model.onnx").run(None, feed))
    steps, rest = (0, 0.0) if "float16" in variant else in_pieces(path, feed)
    # The loss is infinite if rounding changes the length of a result. Then only the pieces can tell.
    right = gap <= 1.5 * loss and (gap < np.inf or "float16" not in variant) and steps <= 1 and rest <= LIMIT
    pieces = f"; in pieces, {steps} steps and {rest:.1e}" * ("float16" not in variant)
    return "ok" if right else "WRONG", f"error {gap:.1e}, loss {loss:.1e}{pieces}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--only", action="append", metavar="PATTERN", help=", ".join(VARIANTS))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the rewritten files here, and use them again")
    args, failures = parser.parse_args(), 0
    logging.disable(logging.ERROR)
    ort.set_default_logger_severity(4)
    for folder in args.folders:
        with tempfile.TemporaryDirectory() as scratch:
            for variant in (v for v in VARIANTS if any(fnmatch(v, pattern) for pattern in args.only or ["*"])):
                verdict, grounds = judge(folder, variant, args.keep or Path(scratch), args.check)
                failures += verdict.isupper()
                print(f"{folder.name:22} {variant:20} {verdict:8} {' '.join(grounds.split())[:300]}", flush=True)
    if failures:
        raise SystemExit(f"{failures} refused or wrong")


if __name__ == "__main__":
    main()
