"""Streaming, stop strings and chat templates, against the tokenizer and transformers."""

import json
import pickle

import numpy as np
import pytest
import transformers
from tiny_language_models import TEXT, VOCABULARY, tokenizer_json
from tokenizers import Tokenizer, decoders, models, normalizers, processors

import graphkiln as gk

END = 2
MESSAGES = [
    {"role": "system", "content": " Be <brief> "},
    {"role": "user", "content": "Größe?"},
    {"role": "assistant", "content": "日本語"},
    {"role": "user", "content": "Why?"},
]
TEMPLATE = """{{- bos_token }}
{%- if messages[0].role == 'tool' %}{{ raise_exception('no tools first') }}{% endif %}
{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{% if documents is not none or strftime_now('%Y') | int < 2000 %}wrong{% endif %}
{% for message in messages %}
    {% if message.role == 'system' and quiet %}{% continue %}{% endif %}
    {% if message.role == 'assistant' %}
        {%- generation -%} {{ message['content'] }}{{ eos_token }} {%- endgeneration %}
    {% else %}
[{{ message.role.upper() }}] {{ message.content | trim | tojson }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}[ANSWER]{% endif %}
"""


def byte_level():
    return Tokenizer.from_str(tokenizer_json())


def sentence_piece():
    """As Llama 2 has it: a space before the text, a token before that, and a token for each byte that has no other."""
    words = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁abcdefghijklmnopqrstuvwxyzT.é"]
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz▁"]
    words += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(
        models.BPE({x: n for n, x in enumerate(words)}, merges, unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(words[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(params=["byte_level", pytest.param("sentence_piece", marks=pytest.mark.slow)])
def pair(request, generator, variant):
    """A tokenizer, and a generator that has it."""
    if request.param == "byte_level":
        return byte_level(), generator
    return sentence_piece(), gk.Generator(variant(tokenizer=json.loads(sentence_piece().to_str())), 1)


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).ids


def test_no_character_is_split(pair, dictate):
    tokenizer, generator = pair
    dictate([*encode(tokenizer, text := TEXT + "𠜎𠜱 한국어 \ufffd 👨\u200d👩\u200d👧 end"), END])
    answer = generator.chat(MESSAGES)
    pieces = [token.text for token in answer]
    assert "".join(pieces) == answer.text == text
    assert sum(map(bool, pieces)) > len(pieces) / 2


def test_the_pieces_add_up_to_the_tokenizers_decoding(pair, dictate):
    """Of any tokens at all: stray bytes, characters that are cut off, special tokens, and ids with no token."""
    (tokenizer, generator), random = pair, np.random.default_rng(0)
    real, prompt = encode(tokenizer, "é 日本語 🙂🙂  한국 a\n" * 3), encode(tokenizer, "The sky")
    for trial in range(60):
        tokens = real[(start := random.integers(20)) : start + random.integers(1, 20)]
        for _ in range(trial % 4):
            tokens.insert(random.integers(len(tokens)), int(random.choice([0, 1, *random.integers(3, VOCABULARY, 3)])))
        dictate([*tokens, END])
        limit = {"max_tokens": len(tokens)} if trial % 3 else {}
        if trial % 2:
            assert "".join(x.text for x in generator.chat(MESSAGES[1:2], **limit)) == tokenizer.decode(tokens)
        else:  # The text is read only afterwards.
            found = list(generator.generate(prompt, **limit))
            assert "The sky" + "".join(x.text for x in found) == tokenizer.decode(prompt + tokens)


def test_a_character_that_the_prompt_began_is_given_whole(pair, dictate):
    tokenizer, generator = pair
    tokens = encode(tokenizer, "a 한")
    dictate([*tokens[-1:], END])
    assert [token.text for token in generator.generate(tokens[:-1])] == ["한"]


def test_the_text_ends_before_the_first_stop_string(pair, dictate):
    tokenizer, generator = pair
    tokens = encode(tokenizer, text := "The sky is blue: aaab 日本語 🙂\n\nand so o")
    for stops in (
        ["y is b"],
        ["aab"],
        ["本"],
        ["🙂\n"],
        ["\n"],
        ["T"],
        ["blue", "is bl"],
        ["so on"],
        ["sky was"],
        ["o o"],
    ):
        dictate([*tokens, END])
        found = list(answer := generator.chat(MESSAGES[1:2], stop=stops))
        ends = [text.index(stop) for stop in stops if stop in text]
        assert "".join(token.text for token in found) == text[: min(ends, default=None)]
        assert answer.finish_reason == ("stop" if ends else "eos")
        prefixes = (n for n in range(len(tokens)) if any(stop in tokenizer.decode(tokens[:n]) for stop in stops))
        assert [token.id for token in found] == tokens[: next(prefixes, None)]


def test_special_tokens_have_no_text_and_can_be_stop_strings(generator, dictate):
    for options, text, reason in (
        ({}, "ab", "eos"),
        ({"ignore_eos": True}, "abc", "length"),
        ({"stop": ["<|im_start|>", "ax"]}, "a", "stop"),
    ):
        dictate(encode(byte_level(), "a<|im_start|>b<|im_end|>c"))
        list(answer := generator.generate("The", max_tokens=5, **options))
        assert (answer.text, answer.finish_reason) == (text, reason)


def test_tokens_are_plain_values(generator):
    tokens = list(generator.generate("The", max_tokens=3))
    assert pickle.loads(pickle.dumps(tokens)) == tokens == list(generator.generate("The", max_tokens=3))
    assert repr(tokens[0]) == f"Token(id={tokens[0].id}, text={tokens[0].text!r})"


@pytest.mark.slow
def test_prompts_are_those_of_transformers(variant, tmp_path, steps):
    (tokenizer := sentence_piece()).enable_truncation(4)
    words = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "eos_token": "</s>", "chat_template": TEMPLATE}
    generator = gk.Generator(variant(tokenizer=json.loads(tokenizer.to_str()), tokenizer_config=words))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)

    def prompt_of(answer):
        next(answer)
        return steps[-1]["ids"].tolist(), answer.reused_tokens

    assert prompt_of(generator.generate(TEXT[:99], ignore_eos=True)) == (theirs(TEXT[:99]).input_ids, 0)
    tools = [{"name": "größe", "parameters": {"<x>": 1}}]
    for variables in {}, {"quiet": True}, {"tools": tools}, {"add_generation_prompt": False}:
        expected = theirs.apply_chat_template(MESSAGES, **{"add_generation_prompt": True, **variables})["input_ids"]
        found, reused = prompt_of(generator.chat(MESSAGES, template=variables, ignore_eos=True))
        assert found == expected[reused:]
    with pytest.raises(gk.InputError, match="no tools first"):
        generator.chat([{"role": "tool", "content": ""}])


@pytest.mark.slow
def test_a_template_runs_in_the_sandbox(variant):
    template = """{% if case == 0 %}{{ ''.__class__.__mro__ }}{% elif case == 1 %}{{ messages.append(1) }}
        {% elif case == 2 %}{{ raise_exception.__globals__.keys() }}{% else %}{% include 'config.json' %}{% endif %}"""
    generator = gk.Generator(variant(tokenizer_config={"chat_template": template}))
    for case, problem in enumerate(["SecurityError"] * 3 + ["no loader"]):
        with pytest.raises(gk.InputError, match=problem):
            generator.chat(MESSAGES, template={"case": case})


@pytest.mark.slow
def test_a_model_with_no_tokenizer_takes_ids(generator, variant):
    bare = gk.Generator(variant(tokenizer=None, tokenizer_config=None))
    expected = [(token.id, "") for token in generator.generate([7, 8], max_tokens=4)]
    assert [(token.id, token.text) for token in bare.generate([7, 8], max_tokens=4)] == expected
    with pytest.raises(gk.InputError, match="no tokenizer"):
        bare.generate("The")
    with pytest.raises(gk.OptionError, match="needs a tokenizer"):
        bare.generate([7], stop="a")
    with pytest.raises(gk.InputError, match="no chat template"):
        bare.chat(MESSAGES)
