"""From the vocabulary in a GGUF file to a tokenizer.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphkiln.base.errors import ModelError
from graphkiln.frontends.language.checkpoint import Settings

# GGUF's types of tokens.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_SPACE = "▁"
# A file has room for one end token, but a chat model may end its turn with another. llama.cpp knows those by name too.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")


@dataclass(frozen=True)
class _Splitter:
    """How a byte-level BPE cuts its text into words. A file only names it."""

    patterns: tuple[str, ...]
    # Whether a word that is a token is taken as it is, even if the merges would not lead to it.
    whole_words: bool = False
    adds_bos: bool = False
    nfc: bool = False


def _words(letters: str, digits: str, after_symbols: str = r"\r\n") -> tuple[str]:
    """The patterns that descend from GPT-4's."""
    return (rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+",)


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LETTERS, _CASED = _SUFFIX + "|" + _LEAD + r"\p{L}+", f"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SPLITTERS = {
    name: splitter
    for names, splitter in {
        "gpt-2": _Splitter((_GPT2,)),
        "smollm starcoder refact": _Splitter((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _Splitter(_words(_LETTERS, r"\p{N}{1,3}"), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": _Splitter(_words(_LETTERS, r"\p{N}{1,3}")),
        "qwen2 deepseek-r1-qwen": _Splitter(_words(_LETTERS, r"\p{N}"), nfc=True),
        "tekken": _Splitter(_words(_CASED, r"\p{N}", r"\r\n/"), whole_words=True, adds_bos=True),
        "gpt-4o": _Splitter(_words(f"{_CASED}{_SUFFIX}?", r"\p{N}{1,3}", r"\r\n/")),
        "deepseek-coder": _Splitter(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
        ),
        "default": _Splitter((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: bytes | None
    end_ids: tuple[int, ...]
    special_tokens: Mapping[str, str]


def read_vocabulary(metadata: Settings, architecture: str) -> Vocabulary:
    kinds = {"gpt2": _byte_level, "llama": _sentencepiece, "none": None, "no_vocab": None}
    build = metadata.choice("tokenizer.ggml.model", kinds, "none")
    tokens = metadata.items("tokenizer.ggml.tokens", str) if build else []
    usual = {"unknown": 0, "bos": 1, "eos": 2} if build is _sentencepiece else {}
    ids = dict[str, int]()
    for role in "bos", "eos", "eot", "eom", "unknown", "padding":
        # Some converters write -1 for a token that the model does not have.
        if type(id_ := metadata.entries.get(f"tokenizer.ggml.{role}_token_id", usual.get(role))) is int:
            ids |= {role: id_} if 0 <= id_ < (len(tokens) or 1 << 24) else {}
    ends = [ids[role] for role in ("eos", "eot", "eom") if role in ids]
    if not build:
        return Vocabulary(None, tuple(ends), {})
    metadata.require(**{"tokenizer.ggml.remove_extra_whitespaces": False, "tokenizer.ggml.suppress_tokens": []})
    types = list(metadata.items("tokenizer.ggml.token_type", int, len(tokens), [_NORMAL] * len(tokens)))
    numbers = {token: number for number, token in enumerate(tokens)}
    for number in (numbers[token] for token in _ENDS if token in numbers):
        ends.append(number)
        types[number] = _CONTROL  # Some files have them as ordinary tokens, which no text would give.

    parts, adds_bos = build(metadata, numbers, types)
    parts["model"] |= {
        "type": "BPE",
        "vocab": numbers,
        "unk_token": tokens[ids["unknown"]] if "unknown" in ids else None,
    }
    # Phi-3's markers swallow the white space after them, which no key says.
    strips = architecture == "phi3" and build is _sentencepiece
    parts["added_tokens"] = [
        {"id": number, "content": token, "special": kind != _USER_DEFINED}
        | {"rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>")}
        | dict.fromkeys(("lstrip", "single_word", "normalized"), False)
        for number, (token, kind) in enumerate(zip(tokens, types))
        if token and kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    added = {"bos": adds_bos, "eos": False}
    added = {role: metadata.flag(f"tokenizer.ggml.add_{role}_token", usually) for role, usually in added.items()}
    if missing := [role for role in added if added[role] and role not in ids]:
        raise ModelError(f"the tokenizer adds a token to each prompt, but has no tokenizer.ggml.{missing[0]}_token_id")
    parts["post_processor"] = _bracketing({role: ids[role] for role in added if added[role]}, tokens)
    names = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    special = {name: tokens[ids[role]] for role, name in names.items() if role in ids}
    return Vocabulary(json.dumps(parts, ensure_ascii=False).encode(), tuple(dict.fromkeys(ends)), special)


def _byte_level(metadata: Settings, numbers: Mapping[str, int], types: Sequence[int]) -> tuple[dict[str, Any], bool]:
    if not metadata.has("tokenizer.ggml.pre"):
        raise ModelError("it lacks tokenizer.ggml.pre, which says how text is cut into words. Convert the model again.")
    how = metadata.choice("tokenizer.ggml.pre", _SPLITTERS)
    merges = [merge.split(" ") for merge in metadata.items("tokenizer.ggml.merges", str)]
    # llama.cpp does not mind a merge of tokens that the vocabulary lacks, but `tokenizers` does.
    merges = [x for x in merges if len(x) == 2 and x[0] in numbers and x[1] in numbers and x[0] + x[1] in numbers]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [{"type": "Split", "pattern": {"Regex": x}, "behavior": "Isolated", "invert": False} for x in how.patterns]
    parts = {
        "normalizer": {"type": "NFC"} if metadata.flag("tokenizer.ggml.normalizer.nfc", how.nfc) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        "model": {"merges": merges, "ignore_merges": how.whole_words},
        "decoder": to_bytes,
    }
    return parts, how.adds_bos


def _sentencepiece(metadata: Settings, numbers: Mapping[str, int], types: Sequence[int]) -> tuple[dict[str, Any], bool]:
    """It joins the neighbours that make the token with the best score, so each way to cut a token is a merge."""
    scores = metadata.items("tokenizer.ggml.scores", float, len(types), [0.0] * len(types))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(numbers, key=lambda token: -scores[numbers[token]])
        if types[numbers[token]] == _NORMAL and len(token) < 256
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in numbers and token[cut:] in numbers
    ]
    prefixed = metadata.flag("tokenizer.ggml.add_space_prefix", True)
    into: list[object] = [{"type": "Prepend", "prepend": _SPACE}] * prefixed
    into += [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    back: list[object] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    back += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    back += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefixed
    parts = {
        "normalizer": {"type": "Sequence", "normalizers": into},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": back},
    }
    return parts, True


def _bracketing(ids: Mapping[str, int], tokens: Sequence[str]) -> dict[str, Any]:
    """What puts "bos" before a prompt and "eos" after it, if they are among the `ids`."""
    before, after = ([{"SpecialToken": {"id": role, "type_id": 0}}] * (role in ids) for role in ("bos", "eos"))
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*before, first, *after],
        "pair": [*before, first, second, *after],
        "special_tokens": {role: {"id": role, "ids": [id_], "tokens": [tokens[id_]]} for role, id_ in ids.items()},
    }
