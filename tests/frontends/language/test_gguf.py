"""GGUF files against transformers, the gguf package's own decoders and `tokenizers`."""

import itertools
import json

import gguf
import numpy as np
import pytest
import tokenizers
from tiny_gguf_files import Kind, bpe_metadata, convert, write
from tiny_language_models import IDS, TEXT, assert_close, logits_of, reference_logits, save_model, tokenizer_json

import graphkiln as gk
from graphkiln.frontends.language.checkpoint import Settings
from graphkiln.frontends.language.gguf import read_gguf
from graphkiln.frontends.language.gguf.blocks import KINDS, repack
from graphkiln.frontends.language.gguf.tokenizer import read_vocabulary

ORIGINAL = {"original_max_position_embeddings": 40}
SHORT, LONG = np.linspace(1, 2, 6, dtype=np.float32), np.linspace(2, 9, 6, dtype=np.float32)
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT.tolist(), "long_factor": LONG.tolist()}
LINEAR = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("llama"))
    return model, *convert(model)


def random_blocks(kind, rows, depth, seed=0):
    """Every field is random, but no byte makes a float16 that is infinite or NaN."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(seed).integers(0, 256, (4 * rows * depth // elements, size), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(gguf.quants.dequantize(blocks, kind)).all(1)
    return blocks[finite][: rows * depth // elements].reshape(rows, -1)


def test_every_kind_is_repacked_with_its_exact_values():
    for name in KINDS:
        data = random_blocks(Kind[name], 37, 512)
        expected = gguf.quants.dequantize(data, Kind[name])
        np.testing.assert_array_equal(repack(name, data, 512).dense().astype(np.float32), expected, name)


@pytest.mark.parametrize(
    ("architecture", "settings", "keys", "extra"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}, {}),
        ("mistral", {}, {"attention.sliding_window": 20}, {}),
        ("smollm3", {}, {"attention.rope_pattern": [True, False]}, {}),
        (
            "qwen2",
            {"use_sliding_window": False, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}},
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 40},
            {},
        ),
        ("qwen3", {}, {}, {}),
        ("qwen3_moe", {"norm_topk_prob": True}, {"expert_shared_feed_forward_length": 0}, {}),
        (
            "gemma3_text",
            {"query_pre_attn_scalar": 32, "rope_parameters": LINEAR},
            {"attention.sliding_window": 20, "attention.sliding_window_pattern": 2, "rope.scaling.factor": 8.0},
            {},
        ),
        (
            "phi3",
            {"rope_parameters": LONGROPE | {"attention_factor": 1.25}, "partial_rotary_factor": 0.75, **ORIGINAL},
            {"rope.dimension_count": 12, "rope.scaling.attn_factor": 1.25, "rope.scaling.original_context_length": 40},
            {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG},
        ),
        ("gpt2", {}, {}, {}),
    ],
)
@pytest.mark.slow
def test_each_architecture_has_the_logits_of_transformers(tmp_path, architecture, settings, keys, extra):
    model = save_model(tmp_path, architecture, **json.loads(json.dumps(settings)))
    name, metadata, tensors = convert(model)
    path = write(tmp_path / "a.gguf", name, metadata | {f"{name}.{x}": y for x, y in keys.items()}, tensors | extra)
    assert_close(logits_of(path, None), reference_logits(model, IDS))


def test_a_split_file_with_factors_for_rope(tmp_path):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
    name, metadata, tensors = convert(model := save_model(tmp_path, rope_parameters=llama3))
    tensors["rope_freqs.weight"] = (1e4 ** -np.linspace(0, 7 / 8, 8) / model.model.rotary_emb.inv_freq.numpy()).astype(
        "f4"
    )
    write(tmp_path / "a.gguf", name, metadata, tensors, split_max_tensors=9)
    assert_close(logits_of(tmp_path / "a-00002-of-00003.gguf", None), reference_logits(model, IDS))
    (tmp_path / "a-00003-of-00003.gguf").unlink()
    with pytest.raises(gk.KilnError, match=r"a-00003-of-00003\.gguf is missing"):
        gk.compile_language_model(tmp_path / "a-00001-of-00003.gguf")
    with pytest.raises(gk.KilnError, match="split into 3 parts"):
        gk.compile_language_model((tmp_path / "a-00001-of-00003.gguf").rename(tmp_path / "b.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe"])
def test_a_file_of_mixed_kinds_runs_as_its_dequantised_twin(tmp_path, architecture):
    name, metadata, tensors = convert(save_model(tmp_path, architecture, num_hidden_layers=1))
    kinds = itertools.cycle([Kind.Q8_0, Kind.Q4_1, Kind.Q5_0, Kind.BF16])
    packed = {x: (gguf.quants.quantize(y, kind := next(kinds)), kind) for x, y in tensors.items() if y.ndim > 1}
    twin = tensors | {x: gguf.quants.dequantize(*y) for x, y in packed.items()}
    expected = logits_of(write(tmp_path / "twin.gguf", name, metadata, twin))
    path = write(tmp_path / "a.gguf", name, metadata, tensors | packed)
    np.testing.assert_array_equal(logits_of(path, "f32"), expected)
    assert np.median(np.abs(logits_of(path, None) - expected).max(1)) < 0.03 * np.abs(expected).max()
    with pytest.raises(gk.KilnError, match="quantised already"):
        gk.compile_language_model(path, "int4")


def test_the_template_the_end_tokens_and_the_sampling_come_from_the_file(tmp_path, llama):
    _, name, metadata, tensors = llama
    rules = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.1}
    checkpoint = read_gguf([write(tmp_path / "a.gguf", name, metadata | rules, tensors)])
    assert (checkpoint.chat_template, checkpoint.end_ids) == (metadata["tokenizer.chat_template"], (2, 0))
    assert checkpoint.special_tokens == {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    sampling = checkpoint.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty) == (0.6, 20, 1, 1.1)


@pytest.mark.slow
def test_a_chat_is_the_same_as_from_the_folder(tmp_path):
    path, answers = write(tmp_path / "a.gguf", *convert(save_model(tmp_path))), []
    for source in tmp_path, path:
        with gk.Generator(gk.compile_language_model(source)) as generator:
            answers.append(
                [(x.id, x.text) for x in generator.chat([{"role": "user", "content": "Größe?"}], max_tokens=9)]
            )
    assert len(answers[0]) == 9 and answers[0] == answers[1]


def tokenizer_of(metadata, architecture="llama"):
    return tokenizers.Tokenizer.from_buffer(read_vocabulary(Settings(metadata), architecture).tokenizer)


def test_byte_level_tokens_are_the_publishers():
    text, publisher = f"<|im_start|>{TEXT}  x<|im_end|> \n", tokenizers.Tokenizer.from_str(tokenizer_json())
    ours = tokenizer_of(bpe_metadata())
    assert ours.encode(text).ids == publisher.encode(text).ids
    assert ours.decode(ours.encode(text).ids, skip_special_tokens=False) == text
    assert tokenizer_of(bpe_metadata() | {"tokenizer.ggml.add_bos_token": True}).encode(text).ids[:2] == [0, 1]


def test_each_pre_tokenizer_cuts_words_in_its_own_way():
    for name, words in {
        "gpt-2": "HE|'|S| iPhone| 12345|!|\n| x",
        "smollm": "HE|'|S| iPhone| |1|2|3|4|5|!|\n| x",
        "llama-bpe": "HE|'S| iPhone| |123|45|!\n| x",
        "qwen2": "HE|'S| iPhone| |1|2|3|4|5|!\n| x",
        "tekken": "HE|'S| i|Phone| |1|2|3|4|5|!\n| x",
        "gpt-4o": "HE'S| i|Phone| |123|45|!\n| x",
    }.items():
        text, splitter = (
            words.replace("|", ""),
            tokenizer_of(bpe_metadata() | {"tokenizer.ggml.pre": name}).pre_tokenizer,
        )
        assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words.split("|")


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁ab": -5, "cc": -1}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.scores": [0.0] * 259 + list(pieces.values()),
    }
    encoding = (tokenizer := tokenizer_of(metadata)).encode("abc abccé</s>b")
    assert [tokens[x] for x in encoding.ids] == ["<s>", "▁a", "bc", "▁ab", "cc", "<0xC3>", "<0xA9>", "</s>", "▁", "b"]
    assert tokenizer.decode(encoding.ids[:7]) == "abc abccé"
    bare = metadata | {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}
    assert tokenizer_of(bare).encode("ab").ids == [tokens.index("ab")]


def test_what_cannot_be_followed_is_refused_by_name(tmp_path, llama):
    _, name, metadata, tensors = llama
    for keys, more, words in [
        ({"tokenizer.ggml.pre": "viking"}, {}, "tokenizer.ggml.pre='viking'"),
        ({"tokenizer.ggml.pre": None}, {}, "lacks tokenizer.ggml.pre"),
        ({"tokenizer.ggml.model": "bert"}, {}, "'bert'"),
        ({"tokenizer.ggml.token_type": [1, 1]}, {}, "must have 384 entries"),
        ({"general.type": "adapter"}, {}, "'adapter'"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count=8"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 8}, {}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "other"}, {}, "'other'"),
        ({"llama.block_count": None}, {}, "'llama.block_count' is missing"),
        ({"llama.block_count": 1 << 23}, {}, "8,388,608 layers"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, "must be a whole number"),
        ({}, {"output.weight": (np.zeros((384, 66), np.uint8), Kind.IQ2_XXS)}, "'output.weight' is IQ2_XXS"),
        ({}, {"blk.0.novel.weight": np.ones(3, np.float32)}, "novel"),
        ({}, {"blk.0.attn_q.weight": np.ones((60, 64), np.float32)}, "60 rows"),
    ]:
        with pytest.raises(gk.KilnError, match=words):
            gk.compile_language_model(write(tmp_path / "a.gguf", name, metadata | keys, tensors | more))
    with pytest.raises(gk.KilnError, match="architecture 'mamba' is not supported"):
        gk.compile_language_model(write(tmp_path / "a.gguf", "mamba", metadata, tensors))
    with pytest.raises(gk.KilnError, match="big-endian"):
        gk.compile_language_model(write(tmp_path / "a.gguf", name, metadata, tensors, endianess=gguf.GGUFEndian.BIG))


@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused(tmp_path, llama):
    whole, random = write(path := tmp_path / "a.gguf", *llama[1:]).read_bytes(), np.random.default_rng(0)
    header = gguf.GGUFReader(path).data_offset
    for length in 0, 3, 20, 300, header - 50, len(whole) - 100:
        path.write_bytes(whole[:length])
        with pytest.raises(gk.KilnError, match=r"not a GGUF file|cut short"):
            gk.compile_language_model(path)
    refused = 0
    for place in [*random.integers(0, 700, 150), *random.integers(header - 1300, header, 150)]:
        path.write_bytes(whole[:place] + bytes([random.choice([0, 1, 9, 127, 255])]) + whole[place + 1 :])
        try:
            for read in read_gguf([path]).tensors.values():
                read()
        except gk.KilnError:
            refused += 1
    assert refused > 100
