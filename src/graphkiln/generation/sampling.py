"""Choosing the next token from the logits. The rules apply in the order that transformers has them in."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, RunError
from graphkiln.format.language import Sampling

_RULES: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number from 0 on"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number, or 0 for all tokens"),
    "top_p": (Real, lambda x: 0 < x <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda x: 0 <= x <= 1, "from 0 to 1"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a positive number"),
}


def with_choices(defaults: Sampling, given: Mapping[str, Any]) -> Sampling:
    """None stands for the model's default. Asking for a rule of sampling turns sampling on, if that is off."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        kind, is_valid, wanted = _RULES[name]
        if not isinstance(value, kind) or isinstance(value, bool) or not is_valid(value):
            raise OptionError(f"{name}= must be {wanted}, not {value!r}")
    samples = not given.keys().isdisjoint(("top_k", "top_p", "min_p"))
    return replace(defaults, **{"temperature": defaults.temperature or float(samples), **given})


def sample(logits: Array, earlier: Sequence[int], rules: Sampling, random: "np.random.Generator | None") -> int:
    """It may change the logits."""
    if rules.repetition_penalty != 1:
        own = logits[seen := np.unique(earlier)]
        logits[seen] = np.where(own < 0, own * rules.repetition_penalty, own / rules.repetition_penalty)
    if not np.isfinite(logits[best := int(logits.argmax())]):
        raise RunError("the model gave logits that are NaN or infinite")
    if not rules.temperature or random is None:
        return best
    count = len(logits)
    tokens = (
        np.flatnonzero(logits >= np.partition(logits, -rules.top_k)[-rules.top_k])
        if 0 < rules.top_k < count
        else np.arange(count)
    )
    with np.errstate(over="ignore"):
        weights = np.exp((logits[tokens] - logits[best]).astype(np.float64) / rules.temperature)
    if rules.top_p < 1:
        # Those below this cannot add up to what is cut off, so they need not be sorted.
        total = weights.sum()
        order = np.flatnonzero(weights >= total * (1 - rules.top_p) / len(weights))
        order = order[np.argsort(-weights[order], kind="stable")]
        order = order[: np.searchsorted(np.cumsum(weights[order]), rules.top_p * total) + 1]
        tokens, weights = tokens[order], weights[order]
    sums = np.cumsum(np.where(weights >= rules.min_p, weights, 0))
    return int(tokens[np.searchsorted(sums, random.random() * sums[-1], "right")])
