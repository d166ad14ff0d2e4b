"""A packing as an SVG picture."""

import html
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphkiln.base.text import visible
from graphkiln.tools.buffers.buffer import Buffer
from graphkiln.tools.buffers.check import uses

_WIDTH, _HEIGHT = 1100, 560
_LEFT, _RIGHT, _TOP, _BOTTOM = 130, 1050, 60, 505
_COLOURS = ("#8ecae6", "#ffcf7d", "#a7d7a0", "#f4a9a8", "#c5b3e6", "#f6e58d", "#8fd6cc", "#d9b99b")
_LETTER_WIDTH, _LETTER_HEIGHT = 7.5, 14
# With more boxes than this, outlines hide the fills.
_MOST_OUTLINED = 2000


class Panel(NamedTuple):
    pool: str
    buffers: Sequence[Buffer]
    arena: int
    lower_bound: int
    capacity: int | None


def draw(panels: Sequence[Panel], offsets: Mapping[str, int]) -> str:
    height = _HEIGHT * max(len(panels), 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
    ]
    for number, panel in enumerate(panels):
        parts += f'<g transform="translate(0 {number * _HEIGHT})">', *_panel(panel, offsets), "</g>"
    return "\n".join([*parts, "</svg>\n"])


def _panel(panel: Panel, offsets: Mapping[str, int]) -> Iterator[str]:
    begin = min(buffer.lower for buffer in panel.buffers)
    end = max(begin + 1, max(buffer.upper for buffer in panel.buffers))
    # A capacity far above the arena would flatten the packing, so it then appears in the legend alone.
    top = max(panel.arena, min(panel.capacity or 0, 2 * panel.arena), 1)

    def x(time: int) -> float:
        return _LEFT + (time - begin) / (end - begin) * (_RIGHT - _LEFT)

    def y(offset: int) -> float:
        return _BOTTOM - offset / top * (_BOTTOM - _TOP)

    pool = f"Pool {panel.pool}: " if panel.pool else ""
    yield _text(_LEFT, 24, f"{pool}{len(panel.buffers):,} buffers in {panel.arena:,} bytes", 'font-size="16"')
    for offset in _ticks(0, top):
        yield _line(_LEFT - 5, y(offset), _RIGHT, y(offset), 'stroke="#ddd"')
        yield _text(_LEFT - 8, y(offset) + 4, f"{offset:,}", 'text-anchor="end"')
    for time in _ticks(begin, end):
        yield _line(x(time), _BOTTOM, x(time), _BOTTOM + 5, 'stroke="#555"')
        yield _text(x(time), _BOTTOM + 19, f"{time:,}", 'text-anchor="middle"')
    yield _text(_LEFT - 8, _TOP - 16, "offset (bytes)", 'text-anchor="end"')
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 40, "time", 'text-anchor="middle"')

    boxes = uses(panel.buffers)
    outline = ' stroke="#444" stroke-width="0.5"' if len(boxes) <= _MOST_OUTLINED else ""
    for lower, upper, first, last, buffer in boxes:
        offset = offsets[buffer.id]
        left, roof = x(lower), y(offset + last)
        width, height = x(upper) - left, y(offset + first) - roof
        colour = _COLOURS[zlib.crc32(buffer.id.encode(errors="replace")) % len(_COLOURS)]
        tip = _escape(f"{buffer.id}: {buffer.size:,} bytes at {offset:,}, time [{buffer.lower}, {buffer.upper})")
        yield (
            f'<rect x="{left:.2f}" y="{roof:.2f}" width="{width:.4g}" height="{height:.4g}" fill="{colour}"{outline}>'
            f"<title>{tip}</title></rect>"
        )
        if height >= _LETTER_HEIGHT and width >= _LETTER_WIDTH * (len(buffer.id) + 1):
            yield _text(left + width / 2, roof + height / 2 + 4, buffer.id, 'text-anchor="middle"')

    yield _line(_LEFT, _BOTTOM, _RIGHT, _BOTTOM, 'stroke="#555"')
    # The capacity comes first, so that both show when they are equal.
    levels = [
        ("capacity", panel.capacity, _LEFT + 280, 'stroke="#e5484d" stroke-width="2"'),
        ("lower bound", panel.lower_bound, _LEFT, 'stroke="#14213d" stroke-width="2" stroke-dasharray="6 4"'),
    ]
    for name, level, left, style in levels:
        if level is not None:
            yield _line(left, 40, left + 26, 40, style)
            yield _text(left + 32, 44, f"{name} {level:,}{' (off the scale)' * (level > top)}")
            if level <= top:
                yield _line(_LEFT, y(level), _RIGHT, y(level), style)


def _ticks(low: int, high: int) -> range:
    """At most nine round numbers."""
    unit: int = 10 ** max(len(str(high - low)) - 2, 0)
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if high - low <= 8 * unit * factor)
    return range(low + -low % step, high + 1, step)


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.2f}" y1="{y1:.2f}" x2="{x2:.2f}" y2="{y2:.2f}" {style}/>'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.2f}" y="{y:.2f}" {style}>{_escape(words)}</text>'


def _escape(words: str) -> str:
    return html.escape(visible(words))
