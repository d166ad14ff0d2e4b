"""The corners of ONNX Runtime's own operators, against its CPU kernels."""

import os

import numpy as np
import pytest
from onnx import defs, helper
from single_node import Fed, close, compiled, evaluated, model_of, noise

import graphkiln as gk
from graphkiln.frontends.onnx.registry import find_operator, operator_table, read_attribute

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnxruntime = pytest.importorskip("onnxruntime")
COS, SIN = np.cos(noise(40, 8) * 3), np.sin(noise(40, 8) * 3)


def node(op_type, operands, outputs=1, **attributes):
    return model_of(f"com.microsoft.{op_type}", operands, outputs, opset=21, **attributes)


def expected(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def agrees(model, feed):
    close(evaluated(model, feed), expected(model, feed))


def codes(*shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8))


def step(length, fresh, held, totals, position_ids=False, outputs=3, **attributes):
    """GroupQueryAttention for `length` queries, `fresh` new keys, and a cache of `held` rows."""
    batch = len(totals)
    operands = [Fed(noise(batch, length, 64), "bs"), *(Fed(x, "bk") for x in noise(2, batch, fresh, 32))]
    operands += [*(Fed(x, "b.p") for x in noise(2, batch, 2, held, 16)), Fed(np.int32(totals) - 1, "b")]
    operands += [Fed(np.array(max(totals), np.int32)), COS, SIN]
    operands += [Fed(np.int64(codes(batch, length) % 30), "bs")] * position_ids
    return node("GroupQueryAttention", operands, outputs, num_heads=4, kv_num_heads=2, **attributes)


STEPS = {
    "a padded first prompt": (5, 5, 0, [5, 2]),
    "a first token": (1, 1, 0, [1, 1]),
    "a later token": (1, 1, 8, [7, 3]),
    "a later chunk": (3, 3, 4, [7]),
    "a prompt over a shared cache": (5, 0, 9, [5, 4]),
    "a token over a shared cache": (1, 0, 8, [6, 3]),
    "a chunk over a shared cache": (3, 0, 6, [6]),
}


@pytest.mark.parametrize(
    "options",
    [
        {"do_rotary": 1, "local_window_size": 2},
        {"do_rotary": 1, "position_ids": True, "k_quant_type": "NONE", "sliding_window_cache": 0},
    ],
    ids=["window", "positions"],
)
def test_one_compiled_attention_serves_every_kind_of_step(options):
    program = gk.compile(step(1, 1, 1, [2], **options)[0])
    for sizes in STEPS.values():
        model, feed = step(*sizes, **options)
        close(list(program.run(feed).values()), expected(model, feed))


@pytest.mark.parametrize("attributes", [{"local_window_size": 0}, {"causal": 0}, {"do_rotary": 2, "smooth_softmax": 1}])
@pytest.mark.parametrize("kind", STEPS)
def test_group_query_attention(kind, attributes):
    agrees(*step(*STEPS[kind], **attributes))


def test_a_shared_cache_with_fixed_sizes():
    operands = [Fed(noise(2, 1, 64)), *map(Fed, noise(2, 2, 0, 32)), *map(Fed, noise(2, 2, 2, 6, 16))]
    operands += [np.int32([5, 3]), np.int32(6), COS, SIN]
    model, feed = node("GroupQueryAttention", operands, 3, num_heads=4, kv_num_heads=2, do_rotary=1)
    close(compiled(model, feed), expected(model, feed))


def test_keys_number_as_many_as_the_queries_or_none():
    with pytest.raises(gk.KilnError, match="as many keys or with none"):
        evaluated(*step(3, 2, 4, [6]))


def test_a_quantised_cache_is_refused():
    with pytest.raises(gk.UnsupportedError, match="k_quant_type"):
        evaluated(*step(1, 1, 1, [2], k_quant_type="PER_TENSOR"))


def test_the_past_counts_without_a_present():
    """ONNX Runtime drops it or takes it for zeros, depending on the release. So it is asked for the present too."""
    operands = [*map(Fed, noise(3, 2, 3, 16)), None, None, None, *map(Fed, noise(2, 2, 2, 4, 8))]
    alone, with_present = (node("MultiHeadAttention", operands, count, num_heads=2) for count in (1, 3))
    close(evaluated(*alone), expected(*with_present)[:1])
    close(evaluated(*step(1, 1, 8, [7, 3], outputs=1)), expected(*step(1, 1, 8, [7, 3]))[:1])


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 5), (4, 2), (3, 3)])
def test_causal_attention_to_another_number_of_keys(queries, keys):
    operands = [Fed(noise(2, queries, 16), "bs"), *(Fed(x, "bk") for x in noise(2, 2, keys, 16))]
    operands += [None, None, None, *(Fed(x, "b.p") for x in noise(2, 2, 2, 2, 8))]
    agrees(*node("MultiHeadAttention", operands, 3, num_heads=2, unidirectional=1))


@pytest.mark.parametrize("attributes", [{"num_heads": 4, "rotary_embedding_dim": 8}, {"scale": 2.0}])
@pytest.mark.parametrize("shape", [(2, 3, 64), (2, 4, 3, 16)])
def test_rotary_embedding(shape, attributes):
    agrees(
        *node(
            "RotaryEmbedding", [Fed(noise(*shape), "b"), Fed(np.int64(codes(2, 3) % 40), "b"), COS, SIN], **attributes
        )
    )


@pytest.mark.parametrize("shapes", [((8,), ()), ((8,), (8, 1)), ((1, 8), (8, 1)), ((2, 8, 1), (2, 1, 8))])
def test_the_scales_of_an_integer_product_come_in_either_order(shapes):
    scales = [np.asarray(noise(*shape, seed=n)) / 100 for n, shape in enumerate(shapes)]
    for order in (scales, scales[::-1]):
        agrees(*node("MatMulIntegerToFloat", [Fed(codes(2, 8, 16)), codes(16, 8), *order, codes(), codes(8)]))


@pytest.mark.parametrize("pads", [[0, 0, 0, 0], [1, 0, 1, 2]])
@pytest.mark.parametrize("count_include_pad", [0, 1])
@pytest.mark.parametrize("channels_last", [0, 1])
def test_a_quantised_pool_that_hangs_over_the_end(channels_last, count_include_pad, pads):
    operands = [Fed(codes(1, 6, 7, 8)), np.float32(0.0131), codes(), np.float32(0.01713), np.uint8(128)]
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "pads": pads}
    attributes |= {"channels_last": channels_last, "count_include_pad": count_include_pad}
    agrees(*node("QLinearAveragePool", operands, **attributes))


def stated_defaults():
    """(node, opset, attribute) for each default in the schemas of the standard and of ONNX Runtime."""
    schemas = [(s, [a.default_value for a in s.attributes.values()]) for s in defs.get_all_schemas_with_history()]
    for s in onnxruntime.capi._pybind_state.get_all_operator_schema():
        if not defs.has(s.name, s.domain):
            schemas.append((s, [helper.AttributeProto.FromString(a._default_value) for a in s.attributes.values()]))
    for schema, defaults in schemas:
        proto = helper.make_node(schema.name, [], [], domain=schema.domain)
        if (schema.domain, schema.name) in operator_table() and find_operator(proto, schema.since_version):
            yield from ((proto, schema.since_version, default) for default in defaults if default.type)


def test_every_default_may_be_stated():
    refused, cases = [], list(stated_defaults())
    for proto, opset, default in cases:
        try:
            read_attribute(proto, opset, default, None)
        except gk.KilnError as error:
            refused.append(f"{proto.op_type} {opset}: {error}")
    assert len(cases) > 500 and not refused


def test_attributes_of_the_first_opsets():
    operands = [Fed(noise(2, 3)), noise(2, 3, seed=1)]
    model, feed = model_of("Add", operands, opset=1, broadcast=0, consumed_inputs=[0, 0])
    assert gk.check(model).supported
    close(evaluated(model, feed), [noise(2, 3) + noise(2, 3, seed=1)])
    with pytest.raises(gk.UnsupportedError, match="'broadcast' is not supported"):
        evaluated(*model_of("Add", operands, opset=6, broadcast=1))
