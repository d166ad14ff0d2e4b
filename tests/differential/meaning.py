"""What a model means, worked out a node at a time by onnx.reference or ONNX Runtime."""

import os
from functools import cache, lru_cache, partial

import numpy as np
import onnx
from differential.arrays import BF16, F16, F32, F64, FLOATS, code_of
from differential.flow import FLOW
from differential.spec import BY_THE_SPEC
from differential.undefined import UndefinedError, check_defined, require
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from graphkiln.frontends.onnx.casts import closing_casts

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.set_default_logger_severity(4)

# onnx.reference is slow at these, or often wrong.
_RUNTIME_FIRST = set(
    """AveragePool MaxPool LpPool LRN ConvTranspose Resize Upsample RNN GRU LSTM GridSample RoiAlign MaxRoiPool
    GlobalLpPool GlobalMaxPool MaxUnpool Col2Im TreeEnsemble NonMaxSuppression DeformConv
    Normalizer FeatureVectorizer LinearClassifier LinearRegressor SVMClassifier SVMRegressor""".split()
)
# Even for float64, a reference works these out in float32: it has no other kernel, or `stash_type` tells it to.
SINGLE_PRECISION = _RUNTIME_FIRST | set(
    """GroupNormalization RMSNormalization LayerNormalization MeanVarianceNormalization HannWindow HammingWindow
    BlackmanWindow MelWeightMatrix LinearAttention AffineGrid""".split()
)
# Their results depend on the operands' own types. All others are worked out in a wider type, and rounded once.
_TYPED = set(
    """Cast CastLike BitCast QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul
    DequantizePacked GatherBlockQuantized Range Optional OptionalGetElement OptionalHasElement Identity""".split()
)
_OTHER_DOMAINS = {"ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1, "com.microsoft": 1}


def opset_imports(opset, nodes):
    domains = {node.domain for node in nodes} - {""}
    return [helper.make_opsetid("", opset), *(helper.make_opsetid(d, _OTHER_DOMAINS[d]) for d in sorted(domains))]


@cache
def schema_of(op_type, opset, domain=""):
    version = _OTHER_DOMAINS.get(domain, opset)
    found = onnx.defs.has(op_type, version, domain) and onnx.defs.get_schema(op_type, version, domain)
    return found if found and not (found.deprecated and op_type != "GroupNormalization") else None


def attributes_of(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def single_node(node, arrays, opset, version=None):
    """A model of the node alone, and its feed."""
    feed = {f"x{number}": array for number, array in enumerate(arrays) if array is not None}
    inputs = [helper.make_tensor_value_info(name, code_of(x.dtype), x.shape) for name, x in feed.items()]
    graph = helper.make_graph([node], "node", inputs, [onnx.ValueInfoProto(name=y) for y in node.output if y])
    graph.node[0].input[:] = ["" if array is None else f"x{number}" for number, array in enumerate(arrays)]
    return helper.make_model(graph, opset_imports=opset_imports(version or opset, [node]), ir_version=10), feed


def _widened(node, arrays, wider):
    if node.op_type in _TYPED:
        return arrays
    return [x if x is None or x.dtype not in wider else x.astype(wider[x.dtype]) for x in arrays]


def by_reference(node, arrays, opset):
    if node.op_type in ("RNN", "GRU", "LSTM"):
        ignored = {"clip", "activations", "input_forget"} & set(attributes_of(node))
        require(not ignored and all(x is None for x in arrays[4:5]), "onnx.reference ignores these, and lengths")
    arrays = _widened(node, arrays, dict.fromkeys(FLOATS, F64))
    if node.op_type == "Attention" and not node.domain and arrays[3:] and arrays[3] is not None:
        # It takes the number of queries for the causal mask from this one.
        arrays[3] = np.broadcast_to(arrays[3], (*arrays[3].shape[:-2], arrays[0].shape[-2], arrays[3].shape[-1]))
    if not node.domain and (own := BY_THE_SPEC.get(node.op_type)):
        results = own(opset, *arrays, **attributes_of(node))
        if results is not None:
            return list(results) if isinstance(results, tuple) else [results]
    model, feed = single_node(node, arrays, opset)
    return ReferenceEvaluator(model).run(None, {name: x.copy() for name, x in feed.items()})


@lru_cache(32)
def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def by_runtime(node, arrays, opset):
    wider = {F16: F32, BF16: F32} | ({F64: F32} if node.op_type in _RUNTIME_FIRST else {})
    # The oldest opset with this version of the operator, since ONNX Runtime lags behind the standard.
    schema = not node.domain and schema_of(node.op_type, opset)
    version = max(schema.since_version, 7) if schema else opset
    model, feed = single_node(node, _widened(node, arrays, wider), opset, min(version, 25))
    return _session(model.SerializeToString()).run(None, {name: np.array(x, order="C") for name, x in feed.items()})


def _inferred(node, arrays, opset):
    """The dtype and sizes of each result by the standard's type rule, which also refuses an invalid node."""
    if not (schema := schema_of(node.op_type, opset, node.domain)):
        return [(None, None)] * len(node.output)
    given = {name: x for name, x in zip(node.input, arrays) if name}
    types = {name: helper.make_tensor_type_proto(code_of(x.dtype), x.shape) for name, x in given.items()}
    data = {name: numpy_helper.from_array(x) for name, x in given.items() if x.ndim < 2 and x.size < 12}
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, opset_imports(opset, [node]))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
        raise UndefinedError(f"{node.op_type} is invalid: {error}") from None
    tensors = [
        found[name].tensor_type if name in found else onnx.TypeProto().tensor_type for name in node.output if name
    ]
    return [
        (
            helper.tensor_dtype_to_np_dtype(y.elem_type) if y.elem_type else arrays[0].dtype,
            [n.dim_value if n.HasField("dim_value") else None for n in y.shape.dim] if y.HasField("shape") else None,
        )
        for y in tensors
    ]


def opinions(node, arrays, opset):
    """Yields (engine, results) for each engine that can run the node, and gives what the type rule demands."""
    check_defined(node.op_type, arrays, attributes_of(node), opset)
    types, engines = _inferred(node, arrays, opset), [by_reference, by_runtime]
    for engine in reversed(engines) if node.op_type in _RUNTIME_FIRST else engines:
        try:
            results = [np.asarray(y) for y in engine(node, arrays, opset)][: len(types)]
        except Exception:  # both have gaps, and no one way to say so
            continue
        if node.op_type == "ConvTranspose":
            require(all(results[0].shape[2:]), "runtimes refuse padding that leaves nothing")
        if len(results) == len(types) and all(_fits(y.shape, shape) for y, (_, shape) in zip(results, types)):
            yield engine.__name__, [y.astype(dtype or y.dtype) for y, (dtype, _) in zip(results, types)]


def _fits(shape, inferred):
    return inferred is None or (len(shape) == len(inferred) and all(b in (a, None) for a, b in zip(shape, inferred)))


def first_opinion(node, arrays, opset):
    for _, results in opinions(node, arrays, opset):
        return results
    raise UndefinedError(f"no reference can run {node.op_type}")


def without_rounding(graph, feed, opset):
    """A decorator for steps, which keeps 16-bit floats in float32 and rounds them only where docs/onnx.md says."""
    declared, closing = {}, {}

    def record(node, arrays, opset):
        declared.update((name, x.dtype) for name, x in zip(node.input, arrays) if name)
        return first_opinion(node, arrays, opset)

    def find_pairs(graph):
        closing.update(closing_casts(graph))
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            find_pairs(attribute.g)

    def wide(x):
        return x.astype(F32) if x is not None and x.dtype in (F16, BF16) else x

    def unrounded_step(step, node, arrays, opset):
        op, given = node.op_type, [wide(x) for x in arrays]
        stored = [x if x is None else x.astype(declared.get(name, x.dtype)) for name, x in zip(node.input, arrays)]
        if op in ("BitCast", "IsInf", "QuantizeLinear", "DequantizeLinear"):
            given = stored
        elif op == "CastLike":
            given[1:] = stored[1:]
        results = step(node, given, opset)
        if op in ("Cast", "CastLike") and results[0].dtype in (F16, BF16):
            opening = declared.get(closing.get(node.output[0]), F32)
            results = [given[0].astype(F32)] if results[0].dtype in (stored[0].dtype, opening) else results
        return list(map(wide, results))

    evaluate(graph, feed, opset, record)
    find_pairs(graph)
    return lambda step: partial(unrounded_step, step)


def evaluate(graph, known, opset, step=first_opinion):
    """Every value of a graph by name, from those of its inputs and of the graphs round it."""
    values = known | {x.name: numpy_helper.to_array(x) for x in graph.initializer if x.name not in known}
    for node in graph.node:
        values.update(zip(filter(None, node.output), run_node(node, values, opset, step)))
    return values


def run_node(node, values, opset, step=first_opinion):
    arrays = [values[name] if name else None for name in node.input]

    def call(body, *arguments):
        inner = evaluate(body, values | {x.name: array for x, array in zip(body.input, arguments)}, opset, step)
        return [inner[y.name] for y in body.output]

    with np.errstate(all="ignore"):
        if node.op_type in FLOW:
            return FLOW[node.op_type](call, *arrays, **attributes_of(node))
        return step(node, arrays, opset)
