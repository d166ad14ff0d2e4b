"""ONNX and MindIR models that between them use every operator, and damage that survives parsing."""

import copy
import gzip
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
from contrib_cases import CASES, opset_for
from damaged.mutations import FLOATS, integer, messages_in, mutate_field, mutate_message, mutate_tensor, other_shape
from frontends.mindir.models import FIXTURES
from node_cases import load_cases
from onnx import AttributeProto, defs, helper, numpy_helper
from single_node import Fed, model_of
from small_models import floats, parse

from graphkiln.frontends.mindir.messages import Model
from graphkiln.frontends.onnx.registry import operator_table

_LARGEST_SAMPLE = 60_000


def _contributed():
    """ONNX Runtime's operators, for which the standard has no cases."""

    def f(*shape):
        return Fed(np.ones(shape, np.float32))

    def i(*shape, dtype=np.int32):
        return Fed(np.ones(shape, dtype))

    def u(*shape):
        return i(*shape, dtype=np.uint8)

    x, v, q, past, one = f(2, 3, 8), f(8), [f(), u()], f(2, 2, 1, 4), np.int32(4)
    nodes = [
        ("Attention", [x, f(8, 24), f(24), i(2), f(2, 2, 2, 1, 4), f(2, 2, 3, 4)], {"num_heads": 2}),
        ("MultiHeadAttention", [x, x, x, f(24), i(2, 4), None, past, past], {"num_heads": 2}),
        (
            "GroupQueryAttention",
            [x, x, x, past, past, i(2), one, f(8, 2), f(8, 2)],
            {"num_heads": 2, "kv_num_heads": 2, "do_rotary": 1},
        ),
        ("RotaryEmbedding", [x, i(2, 3, dtype=np.int64), f(8, 2), f(8, 2)], {"num_heads": 2}),
        *((name, [x, v], {}) for name in ("BiasGelu", "FastGelu")),
        ("QuickGelu", [x], {}),
        ("FusedMatMul", [x, x], {"transB": 1, "transBatchA": 0}),
        *((name, [x, x, v, v], {}) for name in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")),
        ("EmbedLayerNormalization", [i(2, 3), i(2, 3), f(4, 8), f(4, 8), f(2, 8), v, v, i(2, 3)], {}),
        ("QLinearAdd", [u(4), *q, u(4), *q, *q], {}),
        *((name, [u(1, 2, 4, 4), *q, *q], {}) for name in ("QLinearSigmoid", "QLinearGlobalAveragePool")),
        ("QLinearAveragePool", [u(1, 2, 4, 4), *q, *q], {"kernel_shape": [2, 2], "channels_last": 1}),
        ("QLinearConcat", [*q, u(2), *q, u(3), *q], {"axis": 0}),
        ("QGemm", [u(2, 3), *q, u(3, 4), *q, i(4), *q], {}),
        ("MatMulIntegerToFloat", [u(2, 3), u(3, 4), f(), f(4), u(), u(4), f(4)], {}),
        ("DynamicQuantizeMatMul", [f(2, 3), u(3, 4), f(4), u(4), f(4)], {}),
        ("MatMulNBits", [f(2, 32), u(4, 2, 8), f(8), u(4)], {"K": 32, "N": 4, "block_size": 16}),
    ]
    listed = [model_of(name, *cases[-1][:2], opset_for(name), cases[-1][2]) for name, cases in CASES.items()]
    return listed + [model_of(f"com.microsoft.{name}", operands, **attributes) for name, operands, attributes in nodes]


def _composed():
    """What no model of one node has: a function, a sparse weight, nested regions, and layers that fuse."""
    weights = {"w": floats(4, 2, 3, 3), "v": floats(4), "m": floats(36, 5), "s": np.array([0, -1])}
    network = """g (float[1, 2, 8, 8] x) => (float[1, 5] y) {
        c = Conv<strides = [1, 1], pads = [0, 0, 0, 0]>(x, w, v) a = Abs(v) n = BatchNormalization(c, v, v, v, a)
        r = Relu(n) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        f = Reshape(p, s) z = Gemm(f, m) y = Softmax(z)
    }"""
    nested = """g (float[n, 3] x, int64 k) => (float[n, 3] y, float[t, n, 3] all) {
        y, all = Loop(k, , x) <body = b (int64 i, bool go, float[n, 3] v) => (bool on, float[n, 3] w, float[n, 3] z) {
            on = Identity(go) odd = Cast<to = 9>(i) z = our.scale<by = 2.0>(v)
            w = If(odd) <then_branch = t () => (p) { p = Add(v, x) }, else_branch = e () => (q) { q = Mul(z, sparse) }>
        }>
    }
    <domain: "our", opset_import: ["" : 18]>
    scale <by> (a) => (b) { c = Constant<value_float: float = @by>() b = Mul(a, c) }
    """
    (model := parse(nested)).opset_import.add(domain="our", version=1)
    parts = numpy_helper.from_array(floats(2), "sparse"), numpy_helper.from_array(np.array([0, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    return [(parse(network, **weights), {"x": floats(1, 2, 8, 8)}), (model, {"x": floats(2, 3), "k": np.array(3)})]


@cache
def onnx_samples():
    """Models with their feeds, in one list for each operator."""
    found, groups = _contributed(), defaultdict(list)
    for case in load_cases():
        inputs = case.data_sets[0][0]
        arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in inputs]
        if "expanded" not in case.name and all(isinstance(x, np.ndarray | np.generic) for x in arrays):
            found.append((case.model, {port.name: np.asarray(x) for port, x in zip(case.model.graph.input, arrays)}))
    for model, feed in found:
        if sum(x.nbytes for x in feed.values()) < _LARGEST_SAMPLE and all(
            x.dtype.kind not in "OU" for x in feed.values()
        ):
            groups[model.graph.node[-1].domain, model.graph.node[-1].op_type].append((model, feed))
    # An operator with many cases has many attributes.
    return [group for _, group in sorted(groups.items()) for _ in range(min(len(group) // 4 + 1, 4))] + [
        _composed()
    ] * 30


def onnx_sample(random):
    """Some inputs become constants, as shapes and axes are in real models, and some sizes become symbols."""
    model, feed = random.choice(random.choice(onnx_samples()))
    model, symbolic, folded = copy.deepcopy(model), random.random() < 0.25, random.choice((0, 0, 0.4, 1))
    for port in list(model.graph.input):
        if random.random() < max(folded, 0.8 * ((array := feed[port.name]).dtype.kind == "i" or array.size < 5)):
            model.graph.initializer.append(numpy_helper.from_array(array, port.name))
            model.graph.input.remove(port)
        for size in port.type.tensor_type.shape.dim if symbolic else ():
            if random.random() < 0.6:
                size.dim_param = f"n{size.dim_value}{random.choice(('', port.name))}"
    for port in model.graph.output if random.random() < 0.7 else ():
        port.ClearField("type")
    return model, feed


def mutate_onnx(random, model):
    parts = defaultdict(list)
    for message in messages_in(model.graph):
        parts[message.DESCRIPTOR.name].append(message)
    action, tensors, nodes = random.random(), parts["TensorProto"], parts["NodeProto"]
    ports = [port.type.tensor_type for port in model.graph.input]
    if action < 0.3 and tensors:
        mutate_tensor(random, random.choice(tensors))
    elif action < 0.5 and ports:
        _mutate_port(random, random.choice(ports))
    elif action < 0.8 and nodes:
        _mutate_attribute(random, random.choice(nodes))
    elif action < 0.85 and nodes:
        node = random.choice(nodes)
        field = node.DESCRIPTOR.fields_by_name[random.choice(("input", "input", "output"))]
        mutate_field(random, node, field, ["", *node.input, *node.output])
    elif action < 0.89 and nodes:
        node = random.choice(nodes)
        node.op_type = random.choice(sorted(name for domain, name in operator_table() if domain in ("", node.domain)))
        del node.attribute[:]
    elif action < 0.92 and model.opset_import:
        model.opset_import[0].version = random.choice((random.randrange(1, 28), integer(random)))
    else:
        mutate_message(random, model)


def _mutate_port(random, port):
    if (action := random.random()) < 0.2:
        port.elem_type = random.randrange(1, 27)
    elif action < 0.3 and port.shape.dim:
        random.choice(port.shape.dim).dim_value = integer(random)
    else:
        shape = other_shape(random, [n.dim_param or n.dim_value for n in port.shape.dim])
        port.shape.CopyFrom(helper.make_tensor_type_proto(1, shape).tensor_type.shape)


def _mutate_attribute(random, node):
    """Change one that the node has, or add one that its operator takes."""
    if (not node.attribute or random.random() < 0.4) and defs.has(node.op_type, node.domain):
        formal = defs.get_schema(node.op_type, node.domain).attributes
        count = random.choice((0, 1, 2, 2, 3, 4))
        values = {
            AttributeProto.INT: integer(random),
            AttributeProto.FLOAT: random.choice(FLOATS),
            AttributeProto.INTS: [random.choice((1, 1, 2, integer(random))) for _ in range(count)],
            AttributeProto.FLOATS: random.choices(FLOATS, k=count),
        }
        absent = sorted(formal.keys() - {x.name for x in node.attribute})
        if absent := [(name, kind) for name in absent if (kind := formal[name].type.value) in values]:
            name, kind = random.choice(absent)
            return node.attribute.append(helper.make_attribute(name, values[kind], attr_type=kind))
    if node.attribute:
        _mutate_value(random, random.choice(node.attribute))


def _mutate_value(random, attribute):
    fields = [field for field, _ in attribute.ListFields() if field.name not in ("name", "type", "ref_attr_name")]
    mutate_field(random, attribute, random.choice(fields or attribute.DESCRIPTOR.fields))


@cache
def mindir_samples():
    """Whole models, and one small model for each node of the exports that hold a family of operators."""
    paths = [path for path in sorted(FIXTURES.glob("*/model.mindir")) if path.parent.name != "encrypted"]
    whole = [Model.FromString(path.read_bytes()) for path in paths if path.stat().st_size < _LARGEST_SAMPLE]
    families = [gzip.decompress(path.read_bytes()) for path in sorted(FIXTURES.parent.glob("packed/*/*.gz"))]
    groups = defaultdict(list)
    for model in (*map(Model.FromString, families), *whole):
        operators = {f"REF::{x.name}": x.op_type for x in model.primitives}
        for node in model.graph.node if not model.functions else ():
            if node.op_type in operators:
                groups[operators[node.op_type]].append((model, node))
    return whole, [group for _, group in sorted(groups.items())]


def mindir_sample(random):
    whole, groups = mindir_samples()
    return (
        copy.deepcopy(random.choice(whole)) if random.random() < 0.15 else _alone(*random.choice(random.choice(groups)))
    )


def _alone(source, last):
    """A node as a model. The tensors that other nodes gave it are inputs."""
    model, makers = Model(ir_version=source.ir_version), {node.output[0]: node for node in source.graph.node}
    ports, parameters = ({x.name: x for x in items} for items in (source.graph.input, source.graph.parameter))
    graph, seen = model.graph, set()

    def add(name):
        if name in seen:
            return
        seen.add(name)
        if name not in makers:
            return graph.input.append(ports[name]) if name in ports else graph.parameter.append(parameters[name])
        node = makers[name]
        recorded = [x.tensors[0] for x in node.attribute if x.name == "shape" and x.type == 19 and x.tensors]
        if recorded and name != last.output[0] and node.op_type != "Constant":
            return graph.input.add(name=name, tensor=recorded)
        for operand in node.input:
            add(operand)
        graph.node.append(node)

    add(last.output[0])
    graph.name = source.graph.name
    graph.output.add(name=last.output[0])
    used = {node.op_type for node in graph.node}
    model.primitives.extend(x for x in source.primitives if f"REF::{x.name}" in used)
    return model


def mutate_mindir(random, model):
    nodes = [node for graph in (model.graph, *model.functions) for node in graph.node]
    # A recorded type would catch most damage as soon as the node was translated.
    for node in nodes if random.random() < 0.7 else ():
        if node.op_type != "Constant":
            del node.attribute[:]
    literals = [x for owner in (*nodes, *model.primitives) for x in owner.attribute if not x.name.endswith("_names")]
    literals = [x for literal in literals if literal.name != "shape" for x in messages_in(literal)]
    ports = [tensor for port in model.graph.input for tensor in port.tensor]
    if (action := random.random()) < 0.45 and literals:
        literal = random.choice(literals)
        if literal.DESCRIPTOR.name == "Tensor":
            mutate_tensor(random, literal)
        elif random.random() < 0.15 and (others := [x for x in literals if type(x) is type(literal)]):
            name = getattr(literal, "name", "")
            literal.CopyFrom(copy.deepcopy(random.choice(others)))
            literal.MergeFrom(type(literal)(**{"name": name} if name else {}))
        else:
            _mutate_value(random, literal)
    elif action < 0.7 and ports:
        port = random.choice(ports)
        if random.random() < 0.25:
            port.data_type = random.choice((1, 2, 3, 6, 7, 9, 10, 11, 16))
        else:
            port.dims[:] = [random.choice((n,) * 12 + (-1,)) for n in other_shape(random, list(port.dims))]
    elif action < 0.85 and nodes:
        node, names = random.choice(nodes), [x.name for x in model.graph.input] + [x for n in nodes for x in n.output]
        mutate_field(random, node, node.DESCRIPTOR.fields_by_name["input"], names)
    else:
        mutate_message(random, model)
