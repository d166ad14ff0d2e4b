"""Run a model for AArch64 under qemu-user, as a static program with no C library: an image, its data and an entry."""

import struct
import subprocess

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.format import abi
from graphkiln.format.abi import Frame, Mailbox, Pool
from graphkiln.kernel import Builder
from graphkiln.llvm import BASELINES, build_image
from graphkiln.runtime.core.shape_plan import shape_of, stack

BASE, PAGE, STACK = 0x400000, 4096, 1 << 20
WRITE, EXIT_GROUP, CLOCK_GETTIME, SCHED_YIELD, CLONE = 64, 94, 113, 124, 220
THREAD = 0x50F00  # CLONE_VM, FS, FILES, SIGHAND, THREAD and SYSVSEM
RETURN = (0xD65F03C0,)
# cbz x0, +8; ret; mov x0, x3; br x2: after clone(flags, stack, function, argument), the child calls the function.
FORK = (0xB4000040, *RETURN, 0xAA0303E0, 0xD61F0040)


class Program:
    def __init__(self):
        self.memory = bytearray(PAGE)  # the headers go here

    def place(self, data):
        address = BASE + len(self.memory)
        self.memory += bytes(data)
        self.memory += bytes(-len(self.memory) % PAGE)
        return address

    def words(self, values):
        return self.place(np.array(values, np.int64).tobytes())

    def poisoned(self, size):
        return self.place(b"\xff" * size)

    def system_call(self, number, then=RETURN):
        """A function: mov x8, number; svc 0."""
        return self.place(np.array([0xD2800008 | number << 5, 0xD4000001, *then], np.uint32).tobytes())

    def elf(self, entry):
        size = len(self.memory)
        header = struct.pack("<16sHHIQQQIHHH6x", b"\x7fELF\2\1\1", 2, 183, 1, entry, 64, 0, 0, 64, 56, 1)
        header += struct.pack("<IIQQQQQQ", 1, 7, 0, BASE, BASE, size, size, PAGE)
        return header + self.memory[len(header) :]


def place_pool(program, workers):
    """With no semaphores and no naps, a thread that would wait only yields."""
    pool, address = [0] * (Pool.MAILBOXES + workers * abi.LINE), BASE + len(program.memory) + 2 * PAGE
    clock, wait = program.system_call(CLOCK_GETTIME), program.system_call(SCHED_YIELD)
    pool[Pool.WORKERS] = workers
    for number, name in enumerate(abi.IMPORTS):
        pool[Pool.IMPORTS + number] = clock if name == "clock_gettime" else wait
    for worker in range(workers):
        pool[Pool.MAILBOXES + worker * abi.LINE + Mailbox.POOL] = address
    return program.words(pool)


def emulate(model, inputs, path, threads=1, sizes=None):
    """The outputs of one run. `sizes` gives the value of each symbol."""
    package, program, sizes, offsets = model._package, Program(), sizes or {}, {}
    (variant,), (image,), slots = package.description.variants, package.images, abi.slots(package.description)
    code, pool = program.place(image.code), place_pool(program, threads - 1)
    arenas = [p.arena_bytes or stack(variant, n, sizes, offsets) for n, p in enumerate(variant.memory.pools)]
    outputs = [np.empty(shape_of(s, sizes), spec.dtype) for s, spec in zip(variant.output_shapes, model.outputs)]
    results = [program.poisoned(output.nbytes) for output in outputs]
    scratch = -(-sym.evaluate(variant.scratch_bytes, sizes) // PAGE) * PAGE
    fields = {
        Frame.WEIGHTS: program.words([program.place(weight.tobytes()) for weight in package.weights]),
        Frame.ARENAS: program.words([program.poisoned(size) for size in arenas]),
        Frame.TEAMS: program.words([0] * variant.streams * abi.team_words(threads)),
        Frame.SCRATCH: program.poisoned(threads * scratch),
        Frame.SCRATCH_BYTES: scratch,
        Frame.THREADS: threads,
        Frame.POOL: pool,
        **dict(enumerate((sizes[symbol.name] for symbol in package.description.symbols), slots.symbols)),
        **dict(enumerate((program.place(x.tobytes()) for x in inputs), slots.inputs)),
        **dict(enumerate(results, slots.outputs)),
        **{slots.offsets + number: offset for number, offset in offsets.items()},
    }
    frame = program.words([fields.get(n, 0) for n in range(slots.offsets + len(variant.placements))])

    k = Builder("start")
    for worker in range(threads - 1):
        mailbox, top = pool + 8 * (Pool.MAILBOXES + worker * abi.LINE), program.poisoned(STACK) + STACK
        k.call(k.value(program.system_call(CLONE, FORK)), THREAD, top, code + image.entries["worker"], mailbox)
    status = k.call(k.value(code + image.entries["main"]), frame)
    for address, output in zip(results, outputs):
        k.call(k.value(program.system_call(WRITE)), 1, address, output.nbytes)
    k.call(k.value(program.system_call(EXIT_GROUP)), status)
    start = build_image([k.finish()], BASELINES["aarch64"])
    path.write_bytes(program.elf(program.place(start.code) + start.entries["start"]))
    path.chmod(0o700)

    with path.with_suffix(".out").open("w+b") as file:
        subprocess.run(["qemu-aarch64", path], stdout=file, check=True, timeout=120, cwd=path.parent)
        file.seek(0)
        return [np.frombuffer(file.read(x.nbytes), x.dtype).reshape(x.shape) for x in outputs]
