"""Nodes of ONNX Runtime's own operators, over their attributes, types, optional inputs and broadcasts.

A case is (operator, operands, number of outputs, attributes). ONNX Runtime has a CPU kernel for each.
"""

from itertools import product

import ml_dtypes
import numpy as np
from single_node import Fed, noise

U8, I8, F32 = np.uint8, np.int8, np.float32


def ints(low, high, *shape, dtype=np.int32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape)).astype(dtype)


def codes(dtype, *shape, seed=0):
    """Signed ones take 7 bits: with AVX2, ONNX Runtime saturates sums of their products."""
    return ints(*((0, 256) if dtype is U8 else (-64, 64)), *shape, dtype=dtype, seed=seed)


def scales(*shape, size=0.01, seed=0):
    return np.asarray((np.abs(noise(*shape, seed=seed)) + 0.5) * size, F32)


def case(name, *operands, outputs=1, **attributes):
    """A name that starts with a dot is in the default domain."""
    operator = name[1:] if name.startswith(".") else f"com.microsoft.{name}"
    return operator, operands, outputs, {key: value for key, value in attributes.items() if value is not None}


IMAGE = Fed(noise(2, 4, 7, 6), "b.hw")


def fused():
    filters, pair = noise(6, 2, 3, 2) / 3, [0.3, 0.6]
    settings = {"Relu": None, "Tanh": None, "Sigmoid": None, "LeakyRelu": pair[:1], "Clip": pair, "HardSigmoid": pair}
    for name, given in settings.items():
        yield case("FusedConv", IMAGE, filters, noise(6), activation=name, activation_params=given, group=2)
    addend, sliding = Fed(noise(2, 6, 4, 3)), {"strides": [2, 2], "auto_pad": "SAME_UPPER", "group": 2}
    yield case("FusedConv", IMAGE, filters, None, addend, activation="Relu", **sliding)
    yield case("FusedConv", Fed(noise(2, 4, 9), "b.n"), noise(3, 4, 2), pads=[1, 2], dilations=[2])
    a, alpha, beta = Fed(noise(5, 7), "b"), {"activation_alpha": 0.7}, {"activation_beta": 0.4}
    settings = {name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")}
    settings |= dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], alpha) | {
        "Selu": alpha | {"activation_gamma": 2.0}
    }
    settings |= dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], alpha | beta)
    for name, given in settings.items():
        yield case("FusedGemm", a, noise(3, 7), noise(3), activation=name, transB=1, alpha=0.5, beta=2.0, **given)
    yield case("FusedGemm", a, noise(5, 3), activation="Relu", transA=1)
    yield case("TransposeMatMul", Fed(noise(2, 5, 7), "b"), noise(5, 3), transA=1, alpha=0.5)
    yield case("FusedMatMul", Fed(noise(5, 2, 7), "b"), noise(3, 2, 7), transB=1, transBatchA=1, transBatchB=1)
    for padding, bias in ((np.int64([1, 0, 1, 2]), noise(6)), (np.int64([0] * 4), None)):
        attributes = {"strides": [2, 3], "output_padding": [1, 0], "group": 2}
        yield case("ConvTransposeWithDynamicPads", IMAGE, noise(4, 3, 3, 3), padding, bias, **attributes)
    yield case("ScaledSiLU", IMAGE, alpha=0.7)
    yield case("ScaledSiLU", IMAGE, F32(1.3), alpha=0.7)
    yield case("GatedAdd", IMAGE, noise(2, 4, 7, 6, seed=1), noise(2, 4, 7, 1))


def retired():
    yield case(".Affine", IMAGE, alpha=0.5, beta=2.0)
    yield case(".Scale", IMAGE, scale=0.5)
    yield case(".ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0])
    yield case(".ScaledTanh", IMAGE, alpha=0.5, beta=2.0)
    yield case(".ParametricSoftplus", IMAGE, alpha=0.5, beta=2.0)
    yield case(".Crop", IMAGE, border=[1, 2, 0, 3])
    yield case(".Crop", IMAGE, border=[1, 2, 0, 0], scale=[3, 4])
    yield case(".DynamicSlice", IMAGE, Fed(np.int32([1, -3])), np.int32([2, 99]))
    yield case(".DynamicSlice", IMAGE, np.int64([2]), np.int64([-1]), np.int64([3]))
    for across, divided in product((0, 1), (0, 1)):
        yield case(".MeanVarianceNormalization", IMAGE, across_channels=across, normalize_variance=divided)
    yield case(".MemcpyFromHost", IMAGE)
    yield case(".MemcpyToHost", IMAGE)


def tensors():
    yield case("ExpandDims", IMAGE, np.int32(-2))
    yield case("GatherND", IMAGE, Fed(ints(-2, 2, 3, 2), "n"))
    yield case("GridSample", IMAGE, noise(2, 3, 5, 2), padding_mode="border", align_corners=1)
    yield case("GridSample", IMAGE, noise(2, 3, 5, 2), mode="nearest")
    yield case("Trilu", IMAGE, np.int64(1), upper=0)
    yield case("Pad", IMAGE, np.int64([0, 0, 1, 2, 0, 0, -1, 3]), F32([2.5]))
    yield case("Pad", IMAGE, np.int64([[0, 0, 1, 2, 0, 0, 1, 3]]), mode="reflect")
    yield case("Range", Fed(np.array(2, np.int16)), np.int16(9))
    yield case("Range", F32(2), Fed(np.array(-1, F32)), F32(-0.5))
    yield case("Unique", Fed(ints(0, 6, 20, dtype=F32), "n"), outputs=3)
    yield case("UnfoldTensor", IMAGE, size=3)
    yield case("UnfoldTensor", IMAGE, size=2, dim=2, step=3)
    for dtype in (F32, np.float64):
        yield case("Inverse", Fed((noise(3, 5, 5) / 4 + np.eye(5)[::-1]).astype(dtype), "bnn"))
        for metric in ("sqeuclidean", "euclidean"):
            yield case("CDist", Fed(noise(5, 9).astype(dtype), "n"), noise(4, 9).astype(dtype), metric=metric)
    for size, length in ((1, 4), (2, 12), (3, 30), (3, 2), (5, 2)):
        tokens = Fed(ints(0, 3, 2, length, dtype=np.int64), "bn")
        yield case("NGramRepeatBlock", tokens, Fed(noise(2, 5), "b"), ngram_size=size)
    boxes = Fed(F32([[0, 0, 1, 1], [0.13, 0.21, 0.77, 0.93], [0.9, 1.3, -0.23, 0.11]]), "n")
    for mode, size in product(("bilinear", "nearest"), ([4, 3], [1, 2])):
        operands = IMAGE, boxes, Fed(np.int32([1, 0, 1]), "n"), np.int32(size)
        yield case("CropAndResize", *operands, mode=mode, extrapolation_value=7.0)
    for number, dtype in enumerate((np.int32, np.uint32, np.int64, np.uint64, F32, np.float64)):
        yield case("MurmurHash3", Fed(ints(-(2**40), 2**40, 9, dtype=dtype), "n"), positive=number % 2, seed=number - 2)


def linear_codes():
    for dtype in (U8, I8):
        x, zero, step = Fed(codes(dtype, 2, 4, 7, 6), "b"), dtype(11), F32(0.01713)
        yield case("QLinearLeakyRelu", x, F32(0.0231), zero, step, dtype(90), alpha=0.21)
        yield case("QLinearLeakyRelu", x, F32(0.0231), None, step, None)
        for opset, axis, scale in ((13, -1, 1 / 256), (13, 1, 0.0051), (11, 2, 1 / 256)):
            lowest = dtype(np.iinfo(dtype).min)
            yield case("QLinearSoftmax", x, F32(0.0231), zero, F32(scale), lowest, axis=axis, opset=opset)
        mask, other = Fed(noise(4, 1, 6) > 0), codes(dtype, 7, 1)
        yield case("QLinearWhere", mask, x, F32(0.0231), zero, other, step, dtype(3), step, dtype(3))
        yield case("NhwcMaxPool", x, kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1], ceil_mode=1)
        yield case("NhwcMaxPool", x, kernel_shape=[2, 2], dilations=[1, 2])
    for (dtype, kind), last in product(((U8, U8), (U8, I8), (I8, I8)), (0, 1)):
        x, filters = Fed(codes(dtype, 2, 4, 7, 4), "b"), (codes(kind, 6, 2, 3, 2), scales(6), kind(5 * (kind is U8)))
        operands = x, F32(0.0231), dtype(11), *filters, F32(0.4713), dtype(20), ints(-999, 999, 6) if last else None
        yield case("QLinearConv", *operands, channels_last=last, group=2, pads=[1, 0, 1, 1])
    yield case(
        "MatMulInteger16", Fed(ints(-9999, 9999, 2, 3, 7, dtype=np.int16), "b"), ints(-9999, 9999, 7, 5, dtype=np.int16)
    )


def quantised_layers():
    x = Fed(codes(U8, 2, 5, 16), "bs")
    for kind, columns in product((U8, I8), ((), (48,))):
        zero = np.full(columns, 120 * (kind is U8), kind)
        start = x, codes(kind, 16, 48), noise(48), F32(0.01), scales(*columns, size=0.003)
        yield case("QAttention", *start, Fed(np.int32([5, 3]), "b"), U8(128), zero, num_heads=2)
    yield case("QAttention", *start, Fed(np.int32([[1] * 5, [1, 1, 0, 0, 0]]), "bs"), num_heads=4, scale=0.1)
    past = Fed(noise(2, 2, 2, 3, 8), ".b.p")
    yield case("QAttention", *start, None, U8(128), None, past, outputs=2, num_heads=2, unidirectional=1)
    for kind, segments in ((U8, True), (I8, False)):
        shapes = [(11, 8), (9, 8), (2, 8) * segments, (8,), (8,)]
        tables = [codes(kind, *shape, seed=n) if shape else None for n, shape in enumerate(shapes)]
        factors = [F32(0.01 + n / 300) if shape else None for n, shape in enumerate(shapes)]
        zeros = [kind(9 * n) if shape else None for n, shape in enumerate(shapes)]
        kinds, mask = (
            Fed(x, "bs") if segments else None for x in (ints(0, 2, 2, 5), np.int32([[1] * 5, [1, 1, 0, 0, 0]]))
        )
        words = Fed(ints(0, 11, 2, 5), "bs")
        yield case("QEmbedLayerNormalization", words, kinds, *tables, mask, *factors, *zeros, outputs=2, epsilon=0.01)
    for kind, direction, columns in ((U8, "forward", ()), (I8, "bidirectional", (20,)), (U8, "reverse", (20,))):
        count = 1 + (direction == "bidirectional")
        zero = np.full((count, *columns), 120 * (kind is U8), kind)
        start = Fed(noise(4, 2, 7), "sb"), codes(kind, count, 7, 20), codes(kind, count, 5, 20)
        end = scales(count, *columns, size=0.003), zero, scales(count, *columns, size=0.004, seed=1), zero
        states = [Fed(state, ".b") for state in noise(2, count, 2, 5)]
        attributes = {"outputs": 3, "hidden_size": 5, "direction": direction}
        yield case("DynamicQuantizeLSTM", *start, *[None] * 5, *end, **attributes)
        middle = noise(count, 40), Fed(np.int32([4, 4]), "b"), *states, noise(count, 15)
        yield case("DynamicQuantizeLSTM", *start, *middle, *end, clip=0.9, input_forget=count - 1, **attributes)


def few_bits():
    a = Fed(noise(2, 3, 40), "b")
    for bits, zeros in product((2, 4, 8), ("none", "packed", "float")):
        zero = {"packed": codes(U8, 5, -(-3 * bits // 8)), "float": scales(5, 3, size=2)}.get(zeros)
        if (bits, zeros) != (8, "float"):
            operands = a, codes(U8, 5, 3, 2 * bits), scales(5, 3), zero, None, noise(5) if zero is None else None
            yield case("MatMulNBits", *operands, K=40, N=5, bits=bits, block_size=16)
    operands = Fed(noise(3, 48), "b"), codes(U8, 5, 3, 8), scales(5, 3), None, ints(0, 3, 48)
    yield case("MatMulNBits", *operands, K=48, N=5, block_size=16)
    yield case("MatMulNBits", a, codes(U8, 0, 3, 8), scales(0, 3), None, None, noise(5), K=40, N=5, block_size=16)
    for kind, (rows, depth) in product((0, 1), ((5, 40), (3, 7))):
        operands = (
            Fed(noise(2, 3, depth), "b"),
            codes(U8, -(-rows * depth // 2)),
            scales(-(-rows * depth // 16), size=1),
        )
        yield case("MatMulBnb4", *operands, K=depth, N=rows, block_size=16, quant_type=kind)
    picks = Fed(np.int64([[0, 4, -1], [2, -5, 4]]), "bs")
    for bits, has_zeros in product((2, 4, 8), (False, True)):
        zeros = codes(U8, 5, -(-3 * bits // 8)) if has_zeros else None
        yield case("GatherBlockQuantized", codes(U8, 5, 5 * bits), picks, scales(5, 3), zeros, bits=bits, block_size=16)
    for (dtype, low), (axis, blocked) in product(
        ((ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)), ((0, 2), (1, 0), (-1, 2))
    ):
        grid = [-(-n // 16) if number == blocked else n for number, n in enumerate((20, 5, 36))]
        data, zeros = ints(low, low + 16, 20, 5, 36, dtype=dtype), ints(low, low + 16, *grid, dtype=dtype)
        attributes = {"gather_axis": axis, "quantize_axis": blocked, "block_size": 16}
        yield case("GatherBlockQuantized", data, picks, scales(*grid), zeros if axis else None, **attributes)
    outside = Fed(np.int32([1, 5, -6]), "n")
    yield case("GatherBlockQuantized", codes(U8, 5, 16), outside, scales(5, 1).astype(np.float16), block_size=32)
    table = noise(5, 20).astype(ml_dtypes.float8_e4m3fn)
    yield case("GatherBlockQuantized", table, picks, scales(1, 1), block_size=0)
    yield case("GatherBlockQuantized", table, picks, scales(5, 2), block_size=16)


def experts():
    x, logits = Fed(noise(2, 3, 32), "bs"), Fed(noise(6, 5), "t")
    gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}
    for number, name in enumerate(("relu", "gelu", "silu", "identity")):
        biases = (noise(5, 16), noise(5, 32)) if number % 2 else (None, None)
        operands = x, logits, noise(5, 16, 32) / 6, biases[0], noise(5, 32, 16) / 4, biases[1]
        yield case("MoE", *operands, activation_type=name, k=1 + number, normalize_routing_weights=number // 2)
    operands = noise(5, 32, 32) / 6, noise(5, 32), noise(5, 32, 16) / 4
    yield case("MoE", x, logits, *operands, k=2, swiglu_limit=0.8, **gated)
    yield case("MoE", Fed(noise(6, 32), "t"), Fed(np.round(noise(6, 5)), "t"), *operands, k=2, **gated)
    for bits, block, has_zeros in (
        (4, None, False),
        (8, None, False),
        (4, 16, False),
        (4, 16, True),
        (2, 16, True),
        (4, None, True),
    ):
        first, second = (
            (codes(U8, 5, rows, 4 * bits), scales(5, rows, *[2] * bool(block), size=0.4 / 2**bits), noise(5, rows))
            for rows in (64, 32)
        )
        zeros = [
            codes(U8, 5, *([rows, 1] if block else [rows * bits // 8])) if has_zeros else None for rows in (64, 32)
        ]
        operands = x, logits, *first, *second, None, None, None, *zeros
        yield case("QMoE", *operands, k=2, expert_weight_bits=bits, block_size=block, swiglu_limit=7.0, **gated)
    for normalised in (0, 1):
        shares = None, Fed(scales(6, 5, size=1), "t")
        yield case("QMoE", *operands, *shares, k=2, normalize_routing_weights=normalised, **gated)


def states():
    for activation, dilation, past in (("none", 1, False), ("silu", 2, True)):
        operands = Fed(noise(2, 6, 5), "b.s"), noise(6, 1, 3), noise(6), Fed(noise(2, 6, 4), "b") if past else None
        yield case("CausalConvWithState", *operands, outputs=2, activation=activation, dilation=dilation)
    operands = Fed(noise(2, 1, 3, 2), "bs"), noise(6, 1, 4), None, Fed(noise(2, 3, 3, 2), "b")
    yield case("CausalConvWithState", *operands, outputs=2, channels_last=1)
    for rule, (queries, keys, values), decays, rates in (
        ("linear", (2, 2, 2), 0, 0),
        ("gated", (4, 2, 2), 8, 0),
        ("delta", (2, 4, 4), 0, 1),
        ("gated_delta", (2, 2, 4), 4, 4),
    ):
        q, k, v = (Fed(noise(2, 5, n, seed=i) / 2, "bs") for i, n in enumerate((4 * queries, 4 * keys, 3 * values)))
        gates = [Fed(sign * scales(2, 5, n, size=0.3), "bs") if n else None for sign, n in ((-1, decays), (1, rates))]
        past = Fed(noise(2, values, 4, 3), "b") if decays else None
        attributes = {"q_num_heads": queries, "kv_num_heads": values, "scale": 0.3 if rates else None}
        yield case("LinearAttention", q, k, v, past, *gates, outputs=2, update_rule=rule, **attributes)
    x, gate = (Fed(noise(2, 3, 8, seed=n), "bs") for n in range(2))
    yield case("LinearAttentionGate", x, noise(8), noise(8, seed=1))
    yield case("LinearAttentionGate", x, noise(8), noise(8, seed=1), gate, outputs=2)
    yield case("GatedRMSNorm", x, noise(4), gate, epsilon=0.1)
    yield case("GatedRMSNorm", x, noise(8), gate, activation="sigmoid")
    tables, positions = (noise(20, 8), noise(20, 8, seed=1)), Fed(ints(0, 20, 3, 2, 5, dtype=np.int64), ".bs")
    for layout in (0, 1):
        attributes = {"mrope_section": [4, 3, 1], "mrope_layout": layout, "interleaved": layout, "num_heads": 2}
        yield case("MRotaryEmbedding", Fed(noise(2, 5, 32), "bs"), positions, *tables, scale=0.5, **attributes)
        attributes |= {"rotary_embedding_dim": 16}
        yield case("MRotaryEmbedding", Fed(noise(2, 2, 5, 24), "b.s"), positions, *tables, **attributes)


def opset_for(operator):
    """ONNX Runtime knows the retired operators only in early opsets."""
    return 21 if "." in operator else 8


CASES = {}
for family in (fused, retired, tensors, linear_codes, quantised_layers, few_bits, experts, states):
    for found in family():
        CASES.setdefault(found[0], []).append(found[1:])
