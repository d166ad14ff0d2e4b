"""Segments as SubRip or WebVTT text."""

import html
from collections.abc import Iterable, Iterator
from typing import Literal

from graphkiln.generation.transcriber import Segment


def clock(seconds: float, point: str = ".") -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"


def cues(segments: Iterable[Segment], form: Literal["srt", "vtt"]) -> Iterator[str]:
    """The pieces of the file, each as soon as its segment has come."""
    if form == "vtt":
        yield "WEBVTT\n\n"
    for number, segment in enumerate(segments, 1):
        # A blank line would end the cue, and an arrow would look like the times of the next.
        text, times = " ".join(segment.text.split()), (segment.start, segment.end)
        text, point = (html.escape(text, quote=False), ".") if form == "vtt" else (text.replace("-->", "->"), ",")
        yield f"{number}\n{' --> '.join(clock(time, point) for time in times)}\n{text}\n\n"
