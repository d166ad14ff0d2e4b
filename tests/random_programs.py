"""Programs built by hand, with kernels that never run, and seeded random ones that use all of the planner."""

import random

from graphkiln.plan import Buffer, Kernel, Launch, Options, Program, Switch, While, Work
from graphkiln.plan.contiguous import Groups, clear_together, side_by_side
from graphkiln.plan.program import Traits

_KERNEL = Kernel(None, 1, 0, "none")


def launch(reads, writes, in_place=(), shares=(), flops=10**6):
    """Its node is called after its first result."""
    work = Work(writes[0].name, "none", (writes[0].name,), flops)
    return Launch(_KERNEL, (*reads, *writes), tuple(reads), tuple(writes), work, tuple(in_place), tuple(shares))


def buffers(names, size=64):
    return [Buffer(name, size) for name in names.split()]


def ends(size=64):
    return Buffer("x", size, "input"), Buffer("y", size, "output")


def random_program(seed, scale=1):
    """A program and options for it. Every third size is a multiple of `scale`, which may be symbolic."""
    maker = _Maker(random.Random(seed), scale)
    rng = maker.rng
    known = [Buffer(f"x{n}", rng.choice([256, 4096]), "input", n) for n in range(2)]
    tasks = maker.block(known, rng.randint(3, 14), 0)
    tasks.append(launch(rng.sample(known, 2), [Buffer("y0", 4096, "output", 0)]))
    if rng.random() < 0.4:
        tasks += maker.group(known, "output")[1]
    program = Program(tuple(tasks), (), tuple(maker.groups.accepted), maker.traits)
    options = Options(
        streams=rng.randint(1, 4),
        priority="memory" if rng.random() < 0.1 and len(tasks) < 12 else "speed",
        reuse_memory=rng.random() < 0.95,
        donated=[n for n in range(2) if rng.random() < 0.3],
        borrow_outputs=rng.random() < 0.3,
    )
    return clear_together(program, lambda buffer: launch([], [buffer])), options


class _Maker:
    def __init__(self, rng, scale):
        self.rng, self.scale, self.groups, self.traits, self.count = rng, scale, Groups(), {}, 0
        # Pins and kept buffers need bounded sizes.
        self.free_pin = 0 if isinstance(scale, int) else None

    def new(self, size=None, plain=False):
        rng, self.count = self.rng, self.count + 1
        if size is None:
            size = rng.choice([0, 1, 12, 64, 64, 100, 256, 256, 256, 1000]) * rng.choice([1, 1, self.scale])
        buffer, kind = Buffer(f"b{self.count}", size), 99 if plain else rng.randrange(30)
        if kind < 3:
            self.traits[buffer] = Traits(alignment=rng.choice([1, 4, 48, 256, 4096]))
        elif kind < 5:
            self.traits[buffer] = Traits(pool=rng.choice(["fast", "slow"]))
        elif kind == 5:
            self.traits[buffer] = Traits("private")
        elif kind == 6 and self.free_pin is not None:
            self.traits[buffer] = Traits(pin=self.free_pin)
            self.free_pin += size + -size % 64 + 64 * rng.randrange(3)
        return buffer

    def pick(self, known, most=2):
        recent = known[-3:] if self.rng.random() < 0.5 else known
        return self.rng.sample(recent, self.rng.randint(1, min(most, len(recent))))

    def block(self, known, length, depth):
        """Tasks that read what is known, and add their results to it."""
        tasks, steps = [], [self.plain] * 3 + [self.in_place] * 3 + [self.group] * 2 + [self.shared, self.workspace]
        for _ in range(length):
            if depth < 2 and self.rng.random() < 0.15:
                results, more = self.rng.choice([self.branch, self.loop])(known, depth + 1)
            else:
                results, more = self.rng.choice(steps)(known)
            known += results
            tasks += more
        return tasks

    def plain(self, known):
        results = [self.new() for _ in range(self.rng.randint(1, 2))]
        return results, [launch(self.pick(known), results, flops=10 ** self.rng.randint(3, 8))]

    def in_place(self, known):
        reads = self.pick(known)
        results = [self.new(reads[0].size) for _ in range(self.rng.choice([1, 1, 2]))]
        return results, [launch(reads, results, [(result, operand) for result in results for operand in reads])]

    def shared(self, known):
        """Launches that each write a part of one buffer. The first also writes all of another."""
        whole, other = self.new(), self.new()
        return [other, whole], [launch(self.pick(known), [whole, *more], shares=[whole]) for more in ([other], [], [])]

    def workspace(self, known):
        space, result = self.new(plain=True), self.new()
        kinds = [Traits(zeroed=True), Traits(zeroed=True, pool="fast"), Traits(zeroed=True, alignment=256)]
        self.traits[space] = self.rng.choice(kinds + [Traits("kept")] * (self.free_pin is not None))
        return [result], [launch([*self.pick(known), space], [result, space])]

    def group(self, known, home="arena"):
        def movable(buffer):
            return self.traits.get(buffer, Traits()).pool == "main" and self.traits.get(buffer, Traits()).pin is None

        wanted = [b for _ in range(2) for b in self.pick(known) if movable(b)] or known[:1]
        alignment, self.count = self.rng.choice([1, 64]), self.count + 1
        whole = Buffer(f"g{self.count}", side_by_side([b.size for b in wanted], alignment)[1], home, 1)
        members = self.groups.join(whole, wanted, alignment)
        return [whole], [launch([b], [member]) for b, member in zip(wanted, members) if b is not member]

    def branch(self, known, depth):
        control, result, arms = self.new(8), self.new(), []
        for _ in range(self.rng.randint(1, 3)):
            inner = list(known)
            tasks, reads = self.block(inner, self.rng.randrange(4), depth), self.pick(inner)
            arms.append((*tasks, launch(reads, [result], [(result, reads[0])])))
        return [result], [launch(self.pick(known), [control]), Switch(control, tuple(arms))]

    def loop(self, known, depth):
        control, carried = self.new(1), self.new()
        inner, following = [*known, carried], self.new(carried.size)
        body = self.block(inner, self.rng.randrange(4), depth)
        body += [
            launch(list({carried: 0, inner[-1]: 0}), [following], [(following, carried)]),
            launch([following], [carried, control], [(carried, following)]),
        ]
        return [carried], [launch(self.pick(known), [control, carried]), While(control, tuple(body))]
