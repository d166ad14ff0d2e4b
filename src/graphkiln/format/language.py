"""What a compiled language model has besides its code, and the names of its inputs.

A run takes a ragged batch: `ids`, `positions` and `sequences` have an entry for each token. `tables` has a row for
each sequence, with the pages of `cache` that hold its keys and values. The output `logits` has a row for each token
that `wanted` numbers.
"""

from graphkiln.base.records import record

# The attachments. The first is a `LanguageModel` as JSON. The second is a tokenizer.json, compressed by zlib.
SETTINGS, TOKENIZER = "language model", "tokenizer"


@record
class Sampling:
    """A temperature of 0 is greedy. The other defaults here turn their rules off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    # The model's further rules, which we do not have, such as "num_beams=4".
    unsupported: tuple[str, ...] = ()


@record
class LanguageModel:
    architecture: str
    # The most tokens in one sequence.
    context: int
    # The tokens that end an answer.
    end_ids: tuple[int, ...]
    sampling: Sampling
    chat_template: str | None
    # What a template may mention, such as ("bos_token", "<s>").
    special_tokens: tuple[tuple[str, str], ...]
    # With LongRoPE, all of a longer sequence has other angles. The input `long` then has a bool for each sequence.
    short_context: int | None = None
