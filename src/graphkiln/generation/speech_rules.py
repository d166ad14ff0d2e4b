"""Whisper's rules for the tokens of one window: which may come next, and how timestamps divide them into segments."""

from collections.abc import Sequence

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.format.speech import STRIDE, SpeechModel

# A loop is so many tokens, and at least three rounds, of one phrase. Half a minute of quick speech is about as long.
_LOOP_TOKENS, _LOOP_ROUNDS = 128, 3


def log_sum_exp(logits: Array) -> float:
    highest = float(logits.max())
    return highest + float(np.log(np.exp(logits - highest).sum())) if np.isfinite(highest) else highest


def restrict(logits: Array, chosen: Sequence[int], model: SpeechModel, timestamps: bool) -> None:
    """Rule out what cannot follow the tokens so far. A segment is a timestamp, some text, and a later timestamp."""
    logits[list(model.suppressed if chosen else model.suppressed + model.suppressed_first)] = -np.inf
    if not timestamps:
        return
    first = model.no_timestamps + 1
    others, times = logits[:first], logits[first:]
    others[model.no_timestamps] = -np.inf
    if not chosen:
        others[:] = times[model.latest_start + 1 :] = -np.inf
    elif chosen[-1] < first:
        times[: max(chosen) - first + 1] = -np.inf
    elif len(chosen) == 1 or chosen[-2] >= first:  # a segment has just started
        times[:] = -np.inf
    else:
        others[: model.end] = times[: chosen[-1] - first] = -np.inf
    if log_sum_exp(times) > others.max():
        others[:] = -np.inf


def without_loop(tokens: Sequence[int]) -> list[int] | None:
    """If they end in a loop, the tokens up to the end of its first round."""
    for period in range(1, len(tokens) // _LOOP_ROUNDS + 1):
        start = len(tokens) - max(_LOOP_TOKENS, _LOOP_ROUNDS * period)
        if start >= 0 and tokens[-1] == tokens[-1 - period] and tokens[start:-period] == tokens[start + period :]:
            while start and tokens[start - 1] == tokens[start - 1 + period]:
                start -= 1
            return list(tokens[: start + period])
    return None


def divide(tokens: list[int], frames: int, model: SpeechModel) -> tuple[list[tuple[int, int, list[int]]], int]:
    """The first frame, end and tokens of each whole segment in a window, and the frame where the next window starts."""
    times = [STRIDE * (token - model.no_timestamps - 1) for token in tokens]
    cuts = [n for n in range(1, len(tokens)) if times[n - 1] >= 0 and times[n] >= 0]
    if not cuts:
        return [(0, next((time for time in reversed(times) if time > 0), frames), tokens)], frames
    # A lone timestamp at the end says that no speech follows. Otherwise the window may have cut a segment short.
    is_whole = times[-2] < 0 <= times[-1]
    cuts += [len(tokens)] * is_whole
    segments = [(max(times[a], 0), times[b - 1], tokens[a:b]) for a, b in zip([0, *cuts], cuts)]
    return segments, frames if is_whole else segments[-1][1] or frames
