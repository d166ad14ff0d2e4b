"""The angles of rotary position embeddings, with the ways of stretching them for a longer context."""

import math
from collections.abc import Callable

import numpy as np

from graphkiln import ops
from graphkiln.base.dtypes import F32, I64, Array
from graphkiln.base.errors import ModelError, UnsupportedError
from graphkiln.frontends.language.checkpoint import LARGEST, Settings
from graphkiln.frontends.language.decoder import Angles, Decoder, named

_ORIGINAL = "original_max_position_embeddings"


def rope_settings(settings: Settings, own: Settings | None = None) -> Settings:
    """transformers 5 has them in one section. Earlier releases have some beside the others, and call it otherwise."""
    own = own or settings.section("rope_scaling" if settings.entries.get("rope_scaling") else "rope_parameters")
    if nested := [name for name, x in own.entries.items() if isinstance(x, dict)]:
        raise UnsupportedError(f"RoPE's settings cannot have a section {nested[0]!r} in this architecture")
    beside = {x: settings.entries.get(x) for x in ("rope_theta", "partial_rotary_factor", "max_position_embeddings")}
    original = next((each.entries[_ORIGINAL] for each in (settings, own) if each.has(_ORIGINAL)), None)
    lengths = {_ORIGINAL: settings.size("max_position_embeddings") if original is None else original}
    return Settings({**beside, "rope_type": own.entries.get("type", "default"), **own.entries, **lengths})


def angles(decoder: Decoder, rope: Settings, features: int, may_be_partial: bool = False) -> Angles:
    """In float32, as transformers computes them, since far into a sequence its rounding is part of the model."""
    if not may_be_partial:
        rope.require(partial_rotary_factor=1)
    turning, theta = int(features * rope.number("partial_rotary_factor", 1)), rope.number("rope_theta", 1e4)
    if not 2 <= turning <= features or turning % 2 or theta <= 1:
        raise ModelError(f"RoPE cannot turn {turning} of {features} features with a base of {theta}")
    plain = 1 / np.float32(theta) ** (np.arange(0, turning, 2, dtype=np.float32) / np.float32(turning))
    frequencies, gain = rope.choice("rope_type", _SCALINGS)(plain, rope)
    speeds = ops.constant(frequencies, F32)
    if frequencies.ndim == 2:  # one row for short sequences, and one for long ones
        decoder.short_context = rope.size(_ORIGINAL)
        speeds = ops.take(speeds, ops.cast(ops.take(decoder.are_long, decoder.sequences, 0), I64), 0)
    if rope.entries["rope_type"] == "yarn":  # Qwen's way to turn it on leaves max_position_embeddings as it was.
        stretched = min(rope.size(_ORIGINAL) * rope.number("factor", 1), LARGEST)
        decoder.context = max(decoder.context, int(stretched))
    turns = ops.unsqueeze(ops.cast(decoder.positions, F32), [0, 2]) * speeds
    return named(ops.cos(turns) * gain, "rope"), named(ops.sin(turns) * gain, "rope")


def _llama3(plain: Array, rope: Settings) -> tuple[Array, float]:
    """Slow waves are stretched, fast ones are kept, and those between are blended."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.size(_ORIGINAL) * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1) if high != low else turns > high
    return (1 - kept) * plain / rope.positive("factor") + kept * plain, 1


def _stretch(rope: Settings) -> float:
    return rope.positive("factor", rope.size("max_position_embeddings") / rope.size(_ORIGINAL))


def _yarn(plain: Array, rope: Settings) -> tuple[Array, float]:
    original, factor, size = rope.size(_ORIGINAL), _stretch(rope), 2 * len(plain)

    def pair_that_turns(name: str, usual: float) -> float:
        times = rope.positive(name) if rope.number(name, 0) else usual
        return size * math.log(original / (times * 2 * math.pi)) / (2 * math.log(rope.number("rope_theta", 1e4)))

    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    low, high = (math.floor(low), math.ceil(high)) if rope.flag("truncate", True) else (low, high)
    low, high = max(low, 0), min(high, size - 1)
    stretched = np.clip((np.arange(len(plain), dtype=np.float32) - low) / (high - low or 0.001), 0, 1)
    weights = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    usual = gain(weights[0]) / gain(weights[1]) if all(weights) else gain(1)
    return plain / factor * stretched + plain * (1 - stretched), rope.number("attention_factor", usual)


def _longrope(plain: Array, rope: Settings) -> tuple[Array, float]:
    """Each wave has a factor of its own, and another once its sequence has outgrown the original length."""
    short, long = (rope.items(name, float, len(plain)) for name in ("short_factor", "long_factor"))
    if not all(1e-30 < factor < 1e30 for factor in short + long):
        raise ModelError("RoPE's short_factor and long_factor must be positive")
    usual = math.sqrt(1 + math.log(max(_stretch(rope), 1)) / math.log(rope.size(_ORIGINAL, least=2)))
    factors = np.array(short if short == long else [short, long], np.float32)
    return plain / factors, rope.number("attention_factor", usual)


_SCALINGS: dict[str, Callable[[Array, Settings], tuple[Array, float]]] = {
    "default": lambda plain, rope: (plain, 1),
    "linear": lambda plain, rope: (plain / rope.positive("factor"), 1),
    # It changes the angles only past the model's limit, which no sequence reaches here.
    "dynamic": lambda plain, rope: (plain, 1),
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}
