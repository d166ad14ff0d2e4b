"""The calling convention. Every structure is an array of 64-bit words, and these are the indices into them.

A run is one call of an image's `main(frame)`. A kernel is `kernel(arguments, chunk, scratch) -> status`.
Words that different threads write lie on different cache lines.

Saved files have these numbers compiled into them, so none may change: docs/format.md says what can be added.
"""

from enum import IntEnum

from graphkiln.base.records import record
from graphkiln.format.description import Description
from graphkiln.format.weights import ALIGNMENT as ALIGNMENT
from graphkiln.symbolic import Symbol

# About how much the ranks of a job exchange in one call.
BUCKET_BYTES = 25 << 20
# The pool whose arena starts as zeros, and holds its contents from run to run.
KEPT_POOL = "kept"
# Words in two cache lines: processors fetch lines in pairs.
LINE = 16
# The functions of the C library and of Python that generated code may call, in the order of the pool's table.
IMPORTS = (
    "sem_wait",
    "sem_post",
    "sched_yield",
    "clock_gettime",
    "usleep",
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyErr_CheckSignals",
    "PyErr_Fetch",
    "PyErr_Clear",
    "PyObject_CallFunction",
    "Py_DecRef",
)


class Frame(IntEnum):
    """The state of one run. The slots follow it."""

    STATUS = 0  # 0 while all is well. Any thread may set it, and the run ends at the next step.
    HOOK = 1  # null, or a Python function, called as hook(step, ended, arguments) before and after each step
    WEIGHTS = 2  # a table with the address of each weight
    POOL = 3
    THREADS = 4
    SCRATCH = 5  # each seat has SCRATCH_BYTES of its own from here on
    SCRATCH_BYTES = 6
    TEAMS = 7  # one for each stream
    ARENAS = 8  # a table with the address of each pool's arena
    ASSIST = 9  # assist(frame): what a worker calls to join this run
    RECRUITED = 10
    HOST = 11  # a Python object: host(request, number, size)
    MEASURED = 12  # a table with the value of each symbol that comes from data
    CELLS = 13
    SEED = 14  # fresh random bits for each run
    TIMES = 15  # null, or [step][seat][2]: when a seat began and ended its part. The reader clears them.
    FINISHED = LINE
    SEATED = 2 * LINE  # how many workers have joined
    DEADLINE = 3 * LINE  # nanoseconds on the monotonic clock, or 0 for none
    SIGNALS = 3 * LINE + 1  # whether the caller is Python's main thread, which must see to signals now and then
    NEXT_LOOK = 3 * LINE + 2  # when it will
    RAISED = 3 * LINE + 3  # three words: the exception from a signal's handler or the hook
    GUESTS = 3 * LINE + 6  # seats kept for the caller's own threads. If there are any, the caller has reset the frame.
    GATE = 3 * LINE + 7  # a Gate
    FLOAT_MODE = 3 * LINE + 8  # the caller's floating-point control register, which all who help take on
    RANK = 3 * LINE + 9  # this process's number in a data-parallel job
    SLOTS = 4 * LINE


class Gate(IntEnum):
    """A run can be stopped only until it commits, and it writes no variable before that."""

    OPEN = 0
    HELD = 1  # some thread is deciding whether to stop the run
    COMMITTED = 2
    DONE = 3


class Team(IntEnum):
    """The step that a stream is running. A seat holds (next chunk << 32 | end) for one thread, a LINE apart."""

    KERNEL = 0
    ARGUMENTS = 1
    STEP = 2
    UPCOMING = 3  # two words: the address and size of the next large weight, for idle threads to start fetching
    PENDING = LINE  # chunks not yet done
    PROGRESS = 2 * LINE  # the stream's tasks that are done: what other streams wait on
    DRIVEN = 2 * LINE + 1  # 1 while some thread is advancing the stream
    SEATS = 3 * LINE


class Pool(IntEnum):
    """The workers of the process. Their mailboxes follow, a LINE apart."""

    WORKERS = 0
    SPIN_NANOSECONDS = 1
    IMPORTS = 2  # with room for the table to grow
    MAILBOXES = 8 * LINE


class Mailbox(IntEnum):
    STATE = 0  # IDLE, ASLEEP, the address of a frame that invites the worker, or that plus one once it has come
    POOL = 1
    SEMAPHORE = 2


class Request(IntEnum):
    LAY_OUT = 0  # the numbered phase has measured its symbols
    GROW = 1  # the numbered cell needs this size
    ALL_REDUCE = 8  # sum over the ranks: the number is the address of a Sum


class Sum(IntEnum):
    """What to sum over the ranks. The source may be the destination."""

    SOURCE = 0
    DESTINATION = 1
    ELEMENTS = 2
    DTYPE = 3  # NumPy's character code
    RANKS = 4  # the host's answer


class Cell(IntEnum):
    """Growable memory. The cells lie one after another."""

    ADDRESS = 0
    CAPACITY = 1
    USED = 2  # bytes written in this run
    DRAWS = 3  # a cell that is a source of random numbers counts its uses, over all runs


class Queue(IntEnum):
    """The batches for `fit(frame, queue)`, the second entry of a model that has variables.

    Each place holds a word that is 1 if the running call must leave it alone, and then the address of each input.
    """

    CAPACITY = 0
    HEAD = 1  # batches used so far. The next is in place HEAD % CAPACITY.
    UNTIL = 2  # the HEAD at which this call ends
    STOP = 3  # any thread may set it, and the call ends after its current step
    LOSSES = 4  # room for the first output of each step of this call
    LOSS_BYTES = 5
    BEGIN = 6  # null, or a Python function that makes the host ready for another step
    TIMED_WAIT = 7  # the address of sem_timedwait
    FILLED = LINE  # two semaphores
    FREE = 2 * LINE
    PLACES = 3 * LINE


IDLE, ASLEEP = 0, 1
# A status is STOPPED, TIMED_OUT, or (step << FAILURE_BITS | the kernel's own status).
STOPPED, TIMED_OUT = -1, -2
FAILURE_BITS = 16


def team_words(threads: int) -> int:
    return Team.SEATS + threads * LINE


@record
class Slots:
    """Where each run of slots starts in a frame: values of symbols, then addresses, then arena offsets."""

    symbols: int
    inputs: int
    outputs: int
    variables: int
    offsets: int


def slots(description: Description) -> Slots:
    inputs = Frame.SLOTS + len(description.symbols)
    outputs = inputs + len(description.inputs)
    variables = outputs + len(description.outputs)
    return Slots(int(Frame.SLOTS), inputs, outputs, variables, variables + len(description.variables))


def stride_symbols(name: str, rank: int) -> tuple[Symbol, Symbol, tuple[Symbol, ...]]:
    """How a strided input arrives, in elements: the span from its lowest address, its origin there, its strides."""
    strides = tuple(Symbol(f"{name}.stride{axis}", None) for axis in range(rank))
    return Symbol(f"{name}.span"), Symbol(f"{name}.origin"), strides
