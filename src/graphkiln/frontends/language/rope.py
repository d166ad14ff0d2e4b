"""The angles of rotary position embeddings, with the ways of stretching them for a longer context."""

import math
from collections.abc import Callable

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import F32, Array
from graphkiln.base.errors import ModelError
from graphkiln.frontends.language.checkpoint import Settings
from graphkiln.frontends.language.decoder import Angles, Decoder, named


def rope_settings(settings: Settings) -> Settings:
    """transformers 5 has them in one section. Earlier releases have some beside the others, and call it otherwise."""
    own = settings.section("rope_parameters" if settings.has("rope_parameters") else "rope_scaling").entries
    return Settings({**settings.entries, "rope_type": own.get("type", "default"), **own})


def angles(decoder: Decoder, rope: Settings, features: int, theta: float = 1e4) -> Angles:
    """In float32, as transformers computes them, since far into a sequence its rounding is part of the model."""
    turning, theta = int(features * rope.number("partial_rotary_factor", 1)), rope.number("rope_theta", theta)
    if not 2 <= turning <= features or theta <= 1:
        raise ModelError(f"RoPE cannot turn {turning} of {features} features with a base of {theta}")
    plain = 1 / np.float32(theta) ** (np.arange(0, turning, 2, dtype=np.float32) / np.float32(turning))
    frequencies, gain = rope.choice("rope_type", _SCALINGS)(plain, rope)
    turns = ops.unsqueeze(ops.cast(decoder.positions, F32), [0, 2]) * ops.constant(frequencies, F32)
    return named(ops.cos(turns) * gain, "rope"), named(ops.sin(turns) * gain, "rope")


def _factor(rope: Settings, default: float | None = None) -> float:
    if not (factor := rope.number("factor", default)):
        raise ModelError("the factor of RoPE's scaling cannot be 0")
    return factor


def _llama3(plain: Array, rope: Settings) -> tuple[Array, float]:
    """Slow waves are stretched, fast ones are kept, and those between are blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns > high
    return (1 - kept) * plain / _factor(rope) + kept * plain, 1


def _yarn(plain: Array, rope: Settings) -> tuple[Array, float]:
    longest = rope.size("max_position_embeddings")
    original = rope.size("original_max_position_embeddings", longest)
    factor, size = _factor(rope, longest / original), 2 * len(plain)

    def pair_that_turns(times: float) -> float:
        return size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(rope.number("rope_theta", 1e4)))

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    low, high = pair_that_turns(rope.number("beta_fast", 0) or 32), pair_that_turns(rope.number("beta_slow", 0) or 1)
    low, high = (math.floor(low), math.ceil(high)) if rope.flag("truncate", True) else (low, high)
    low, high = max(low, 0), min(high, size - 1)
    stretched = np.clip((np.arange(len(plain), dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    weights = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)
    return plain / factor * stretched + plain * (1 - stretched), rope.number("attention_factor", usual)


_SCALINGS: dict[str, Callable[[Array, Settings], tuple[Array, float]]] = {
    "default": lambda plain, rope: (plain, 1),
    "linear": lambda plain, rope: (plain / _factor(rope), 1),
    # It changes the angles only past the model's limit, which no sequence reaches here.
    "dynamic": lambda plain, rope: (plain, 1),
    "llama3": _llama3,
    "yarn": _yarn,
}
