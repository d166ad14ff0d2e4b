"""Buffers that have fixed places relative to each other, and so are placed as one."""

import math
from dataclasses import dataclass, field

from graphkiln import symbolic as sym
from graphkiln.base.errors import OptionError
from graphkiln.plan.contiguous import Groups, Layout
from graphkiln.plan.lifetimes import Lifetimes
from graphkiln.plan.program import MAIN_POOL, Buffer, Launch, Program, Traits, launches
from graphkiln.plan.streams import Streams
from graphkiln.symbolic import Dim


@dataclass(eq=False)
class Storage:
    """A contiguous group, a chain of results computed in place, or a single buffer.

    If `host` is set, it lies in that input's or output's memory, and the offsets count from there.
    """

    offsets: Layout
    size: Dim
    pool: str = MAIN_POOL
    alignment: int = 1
    pin: int | None = None
    host: Buffer | None = None
    # The buffer that each result overwrites.
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)

    def is_private(self, program: Program) -> bool:
        """One member that shares its bytes with nothing keeps all of them from doing so."""
        return not self.overwrites and any(program.traits_of(b).sharing != "reusable" for b in self.offsets)


def find_storage(program: Program, lifetimes: Lifetimes, streams: Streams) -> list[Storage]:
    layouts, found = Groups(program.groups).layouts, dict[Buffer, Storage]()
    for buffer in lifetimes.ranges:
        if buffer.home == "arena" and buffer not in found:
            storage = _storage(layouts.get(buffer, {buffer: 0}), program)
            found |= dict.fromkeys(storage.offsets, storage)

    for number, task in enumerate(program.tasks):
        for launch in launches([task]):
            taken = set[Buffer]()
            for result, operand in launch.in_place:
                free = all(b.home == "arena" and b not in layouts and b not in taken for b in (result, operand))
                if free and _may_overwrite(program, lifetimes, launch, result, operand):
                    if all(streams.precedes(user, number) for user in lifetimes.users[operand]):
                        found[result] = storage = found[operand]
                        storage.offsets[result], storage.overwrites[result] = 0, operand
                        taken |= {result, operand}
    return list(dict.fromkeys(found.values()))


def _may_overwrite(program: Program, lifetimes: Lifetimes, launch: Launch, result: Buffer, operand: Buffer) -> bool:
    traits = program.traits_of(result)
    if traits != program.traits_of(operand) or traits != Traits(alignment=traits.alignment, pool=traits.pool):
        return False
    life = lifetimes.ranges[result][0][0], lifetimes.ranges[operand][-1][1]
    return result.size == operand.size and life == lifetimes.spans[launch] and result not in launch.shares


def _storage(layout: Layout, program: Program) -> Storage:
    host = next((buffer for buffer in layout if buffer.home != "arena"), None)
    origin, end = layout[host] if host else next(iter(layout.values())), sym.product([0])
    for at in () if host else layout.values():
        origin = sym.minimum(origin, at)
    offsets = {buffer: at - origin for buffer, at in layout.items()}
    for buffer, at in offsets.items():
        end = sym.maximum(end, at + buffer.size)
    traits = {buffer: program.traits_of(buffer) for buffer in layout}
    pools = {own.pool for own in traits.values()} - {MAIN_POOL}
    pins = {own.pin - offsets[buffer] for buffer, own in traits.items() if own.pin is not None}
    pin = next(iter(pins), None)
    if len(pools) > 1 or len(pins) > 1 or isinstance(pin, sym.Expr) or (pin or 0) < 0 or (host and (pools or pins)):
        names = ", ".join(repr(buffer.name) for buffer in layout)
        raise OptionError(
            f"{names} lie side by side{' in an output' * bool(host)}, which their pins or pools contradict"
        )
    # A tightly packed member gives up its own alignment.
    alignment = math.lcm(*(own.alignment for buffer, own in traits.items() if offsets[buffer] % own.alignment == 0))
    return Storage(offsets, end, next(iter(pools), MAIN_POOL), math.gcd(alignment, pin or 0), pin, host)
