"""Temporaries in the caller's memory."""

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.format import abi
from graphkiln.ops.control.measured_sizes import is_measured
from graphkiln.plan.aliases import Storage
from graphkiln.plan.conflicts import clocks_of, users_of
from graphkiln.plan.lifetimes import Lifetimes
from graphkiln.plan.options import Options
from graphkiln.plan.program import MAIN_POOL, Program, is_bounded, launches, planned_size
from graphkiln.plan.streams import Streams


def lend(storage: list[Storage], program: Program, lifetimes: Lifetimes, streams: Streams, options: Options) -> None:
    """Move temporaries into donated inputs after their last use, and into outputs before their first."""
    hosts = {b: users for b, users in lifetimes.users.items() if b.home == "input" and b.number in options.donated}
    if options.borrow_outputs:
        hosts |= {b: users for b, users in lifetimes.users.items() if b.home == "output" and not is_measured(b.size)}
        hosts |= {s.host: users_of(s, lifetimes) for s in storage if s.host}
        # An output of in_place= may lie on an input, so it is in use from the start. Its writer names that input too.
        for launch in launches(program.tasks):
            if any(b.home == "input" for b in launch.writes):
                hosts = {b: users for b, users in hosts.items() if b not in launch.writes}
    for s in storage:
        if s.host and s.is_private(program):
            hosts.pop(s.host, None)
    if not hosts:
        return
    movable = [s for s in storage if not s.host and s.pool == MAIN_POOL and s.pin is None and is_bounded(s.size)]
    # The caller's memory has no known alignment, so it cannot give more than the usual one, which is only for speed.
    movable = [s for s in movable if not s.is_private(program) and abi.ALIGNMENT % s.alignment == 0]
    load = np.zeros(lifetimes.end, np.int64)
    spans = {s: [r for b in s.offsets for r in lifetimes.ranges.get(b, ())] for s in movable}
    hulls = {s: slice(min(ranges)[0], max(end for _, end in ranges)) for s, ranges in spans.items()}
    for s, hull in hulls.items():
        load[hull] += planned_size(s.size)

    clocks = [clocks_of(users_of(s, lifetimes), streams, strict=True) for s in movable]
    first, last = (np.array([pair[n] for pair in clocks]).reshape(-1, streams.count) for n in range(2))
    # Which of them are wholly after each input's uses, or before each output's.
    welcome = {}
    for host, owners in hosts.items():
        begins, ends = clocks_of(owners, streams, strict=True)
        welcome[host] = np.asarray((ends <= first if host.home == "input" else last <= begins).all(1))
    lodged, taken = np.full(len(movable), -1), dict[int, tuple[int, int]]()
    # Those that are alive at the highest load first, since only they can lower it.
    for n, s in sorted(enumerate(movable), key=lambda x: (-load[hulls[x[1]]].max(), -planned_size(x[1].size))):
        rivals, size = ~((last[n] <= first).all(1) | (last <= first[n]).all(1)), planned_size(s.size)
        for number, host in enumerate(hosts):
            if welcome[host][n]:
                at = 0
                for start, end in sorted(taken[m] for m in np.flatnonzero(rivals & (lodged == number)).tolist()):
                    if at + size > start:
                        at = max(at, end + -end % s.alignment)
                if sym.nonnegative(host.size - at - s.size):
                    lodged[n], taken[n] = number, (at, at + size)
                    s.host, s.offsets = host, {buffer: offset + at for buffer, offset in s.offsets.items()}
                    break
