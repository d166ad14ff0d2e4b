"""Runs of kernels that go through their rows together, a band at a time.

What one link hands to the next then stays in a thread's L2, and no thread waits for another in between. The links
are ordinary kernels: each is given an address for its band that is so shifted that its usual offsets land there.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64, U8
from graphkiln.format import abi
from graphkiln.fusion import Group
from graphkiln.fusion.nest import Argument
from graphkiln.graph import Value
from graphkiln.kernel import Pointer, Reg, maximum
from graphkiln.lowering.backend import Chain
from graphkiln.plan import Buffer, Kernel, Launch
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.epilogue import Banding, Tuned
from graphkiln.targets.cpu.kernel_frame import Context, KernelFrame
from graphkiln.targets.cpu.target import Target

# Each chunk computes again the rows that it shares with the one before. It has this many lines for each of those.
_LINES_PER_OVERLAP = 6


@dataclass(frozen=True)
class _Link:
    group: Group
    banding: Banding

    @property
    def row_bytes(self) -> int:
        return sym.nominal(self.group.outputs[0].nbytes) // self.banding.rows


@dataclass(frozen=True)
class _Bands:
    """The last link's rows go in bands of `band` lines of `line` rows. `room` is the most rows that the others hold."""

    links: tuple[_Link, ...]
    line: int
    band: int
    chunks: int
    room: tuple[int, ...]


def find_chains(groups: Sequence[Group], pinned: Collection[Value], context: Context) -> list[Chain]:
    target, readers = context.target, Counter(ops.source_of(x) for group in groups for x in group.inputs)
    open_ends: dict[Value, _Bands] = {}
    for group in groups:
        if not (link := _link(group)) or not (alone := _chain((link,), target)):
            continue
        x, longer = group.inputs[0], None
        if x in open_ends and readers[x] == 1 and x not in pinned and sym.nominal(x.nbytes) > target.l2_bytes:
            links = open_ends[x].links
            longer = _chain((*links, link), target) if links[-1].banding.rows == link.banding.operand_rows else None
        if longer:
            del open_ends[x]
        open_ends[group.outputs[0]] = longer or alone
    found = (bands for bands in open_ends.values() if len(bands.links) > 1)
    return [Chain([link.group for link in bands.links], partial(_kernel, bands, context)) for bands in found]


def _link(group: Group) -> _Link | None:
    if not group.anchor or not isinstance(op := group.anchor.op, Tuned):
        return None
    if sym.symbols(*(size for x in (*group.anchor.inputs, *group.inputs, *group.outputs) for size in x.shape)):
        return None
    banding = op.banding(tuple(ops.as_view(x)[1] for x in group.anchor.inputs))
    if not banding or group.anchor.inputs[0].size != group.inputs[0].size or banding.rows >> 31:
        return None
    # An epilogue that reads the first operand too would find only the band of it.
    assert group.nest is not None
    return None if any(t.kind == "load" and t.detail == 0 for t in group.nest.terms) else _Link(group, banding)


def _chain(links: tuple[_Link, ...], target: Target) -> _Bands | None:
    """With the longest band at which all that it keeps fits in most of L2."""
    rows, fewest = links[-1].banding.rows, max(link.banding.fewest for link in links)
    line = next((link.banding.line for link in reversed(links) if link.banding.line > 1), 0)
    line = needed = line or next((n for n in range(fewest, 8 * fewest) if rows % n == 0), 1)
    for banding in (link.banding for link in reversed(links)):
        if needed < banding.fewest or banding.line not in (1, needed):
            return None
        needed = needed if banding.line == 1 and banding.window.size == 1 else banding.operand_line
    weights = sum(sym.nominal(x.nbytes) for link in links for x in link.group.inputs[1:2])
    lines, spare = rows // line, target.l2_bytes * 3 // 4 - weights
    overlap = sum(max(sym.nominal(x.banding.window.reach) - x.banding.window.stride, 0) for x in links[1:])
    chunks = min(max(lines // max(_LINES_PER_OVERLAP * overlap, 1), 1), 4 * target.cores)
    chunks = 1 << chunks.bit_length() - 1
    for band in (n for n in (8, 4, 2, 1) if len(links) == 1 or chunks >= target.cores):
        spans = (_ranges(links, n * line, min(n + band, lines) * line) for n in range(lines if len(links) > 1 else 1))
        room = tuple(map(max, zip(*([sym.nominal(end - first) for first, end in span[:-1]] for span in spans))))
        if sum(count * link.row_bytes for count, link in zip(room, links)) <= spare:
            return _Bands(links, line, band, chunks, room)
    return None


def _ranges(links: Sequence[_Link], first: Dim, end: Dim) -> list[tuple[Dim, Dim]]:
    """The rows of each link that go into these of the last."""
    ranges = [(first, end)]
    for link in reversed(links[1:]):
        ranges.insert(0, link.banding.reads(*ranges[0]))
    return ranges


def _kernel(
    chain: _Bands, context: Context, parts: Sequence[Launch], arguments: Sequence[Buffer], failures: Sequence[str]
) -> Kernel:
    handed = [part.writes[0] for part in parts[:-1]]
    kernel = KernelFrame("chain", [Argument(U8, buffer.size) for buffer in arguments], context)
    k, lines, sizes = kernel.k, chain.links[-1].banding.rows // chain.line, [link.row_bytes for link in chain.links]
    for text in failures:  # so that they have the step's numbers
        k.require(k.value(True), text)
    bands = [kernel.tile(U8, rows * size + abi.ALIGNMENT) for rows, size in zip(chain.room, sizes)]
    scratch = kernel.tile(U8, max(sym.nominal(part.kernel.scratch_bytes) for part in parts))
    table = k.local(I64, 1 + max(len(part.arguments) for part in parts))
    words = k.local(I64, 1 + max(len(part.kernel.sizes) for part in parts))
    table[0], words[0] = words.address.bitcast(I64), kernel.frame.address.bitcast(I64)
    for (chunk,) in kernel.items([chain.chunks]):
        held = [(k.variable(0), k.variable(0)) for _ in handed]
        stop = k.index((chunk + 1) * lines // chain.chunks)
        for start in k.range(k.index(chunk * lines // chain.chunks), stop, chain.band):
            places = dict(zip(arguments, kernel.operands))
            ranges = _ranges(
                chain.links, start * chain.line, k.index(sym.minimum(start + chain.band, stop), 1) * chain.line
            )
            for number, (part, (low, high)) in enumerate(zip(parts, ranges)):
                fresh, end = k.value(low), k.value(high)
                if number < len(handed):
                    (was_low, was_high), band, size = held[number], bands[number], sizes[number]
                    # Rows that the last band needed too move to the front.
                    _move(band + (fresh - was_low.value) * size, band, (was_high.value - fresh) * size)
                    places[handed[number]] = band + fresh * -size
                    was_low.value, was_high.value, fresh = fresh, end, maximum(fresh, was_high.value)
                for slot, buffer in enumerate(part.arguments, 1):
                    table[slot] = places[buffer].address.bitcast(I64)
                for slot, value in enumerate(part.kernel.sizes, 1):
                    words[slot] = value
                status = k.call(part.kernel.function, table, fresh << 32 | end, scratch)
                for code, text in enumerate(part.work.failures, 1):
                    k.require(status != code, text)
    return kernel.finish(f"a chain of {len(parts)} kernels, in bands of {chain.band * chain.line} rows")


def _move(source: Pointer, destination: Pointer, size: Reg) -> None:
    k = source.address.k
    with k.when(source.address.bitcast(I64) != destination.address.bitcast(I64)):
        for at in k.range(0, size, abi.ALIGNMENT):
            destination.store(at, source.load(at, abi.ALIGNMENT))
