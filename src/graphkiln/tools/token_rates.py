"""How fast a language model reads a prompt (prefill) and writes its answer (decode)."""

import time
from dataclasses import dataclass

import numpy as np

from graphkiln.base.errors import OptionError
from graphkiln.runtime.core.model import Model

_PROMPT_TOKENS, _NEW_TOKENS = 512, 64


@dataclass(frozen=True)
class TokenRates:
    """The rates are tokens a second, as medians over the rounds."""

    prompt_tokens: int
    new_tokens: int
    prefill: float
    decode: float
    rounds: int


def measure_rates(
    model: Model, threads: int | None, seconds: float, prompt_tokens: int | None, new_tokens: int | None
) -> TokenRates:
    """Each round has another random prompt, so that it finds nothing in the cache."""
    from graphkiln.generation.generator import Generator  # no other model needs it

    with Generator(model, threads) as generator:
        new = min(_NEW_TOKENS, generator.context // 4) if new_tokens is None else new_tokens
        length = min(_PROMPT_TOKENS, generator.context - new - 1) if prompt_tokens is None else prompt_tokens
        if min(new, length) < 1 or length + new >= generator.context:
            raise OptionError(
                "--prompt-tokens and --new-tokens must be positive, and add up to less than the model's context, "
                f"{generator.context:,}"
            )
        random, vocabulary = np.random.default_rng(0), int(model.outputs[0].shape[1])

        def one_round(length: int, new: int) -> tuple[float, float]:
            prompt = random.integers(vocabulary, size=length).tolist()
            tokens = generator.generate(prompt, max_tokens=new + 1, temperature=0, ignore_eos=True)
            began, *times = [time.perf_counter(), *(time.perf_counter() for _ in tokens)]
            return length / (times[0] - began), new / (times[-1] - times[0])

        one_round(1, 1)  # starts the threads
        deadline, rounds = time.perf_counter() + seconds, [one_round(length, new)]
        while time.perf_counter() < deadline:
            rounds.append(one_round(length, new))
    prefill, decode = np.median(rounds, 0).tolist()
    return TokenRates(length, new, prefill, decode, len(rounds))
