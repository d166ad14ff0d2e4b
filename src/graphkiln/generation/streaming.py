"""The text of each new token, such that the pieces add up to the tokenizer's decoding of them all."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphkiln.base.records import record


@record
class Piece:
    """A token's text, and all that the next token's depends on."""

    # Decoding starts some way back, since a token's text may depend on those before it, as its leading space does.
    start: int
    # The latest length of the sequence at which no character was open.
    boundary: int
    # The part of the decoding from `start` that has been dealt with.
    seen: str
    text: str = ""
    # Text that may be the start of a stop string.
    held: str = ""
    # What is to be added to `text` if no token follows.
    rest: str = ""
    has_stopped: bool = False


def first_piece(tokenizer: Any, tokens: Sequence[int], start: int, length: int) -> Piece:
    """For text that goes on from `tokens[start:length]`."""
    return Piece(start, start, tokenizer.decode(tokens[start:length]))


def next_piece(tokenizer: Any, tokens: list[int], length: int, last: Piece, stops: Sequence[str]) -> Piece:
    """For the token that makes the sequence so long."""
    whole, token = tokenizer.decode(window := tokens[last.start : length]), window[-1:]
    done = _shared_length(last.seen, whole)
    # Special tokens have no text, so a stop string that names one is matched apart.
    if stops and not tokenizer.decode(token) and tokenizer.decode(token, skip_special_tokens=False) in stops:
        return replace(last, text=last.rest, rest="", has_stopped=True)
    sure = _settled(tokenizer, window, whole)
    text, unsure = last.held + whole[done:sure], whole[max(done, sure) :]
    if found := [at for stop in stops if (at := (text + unsure.rstrip("\ufffd")).find(stop)) >= 0]:
        return replace(last, text=(text + unsure)[: min(found)], rest="", has_stopped=True)
    cut = next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))
    seen = whole[:sure] if sure > done else last.seen
    piece = Piece(last.start, last.boundary, seen, text[:cut], text[cut:], text[cut:] + unsure)
    if sure == len(whole) and (recent := tokenizer.decode(tokens[last.boundary : length])):
        return replace(piece, start=last.boundary, boundary=length, seen=recent)
    return piece


def _settled(tokenizer: Any, window: list[int], text: str) -> int:
    """How much of the text no further token can change.

    Half a character is decoded as U+FFFD. With byte fallback, a single stray byte turns the whole run of
    byte tokens that it is in into U+FFFD, so nothing in a run is settled until the run ends.
    """
    if (stray := tokenizer.token_to_id("<0xFF>")) is not None:
        text = text[: _shared_length(text, tokenizer.decode([*window, stray]))]
    return len(text.rstrip("\ufffd"))


def _shared_length(a: str, b: str) -> int:
    return len(a) if b.startswith(a) else next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), len(b))
