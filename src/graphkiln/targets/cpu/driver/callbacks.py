"""How generated code reaches the C library and Python: through the pool's table of imports."""

from graphkiln.base.dtypes import I32, I64
from graphkiln.format import abi
from graphkiln.format.abi import Frame, Gate, Pool
from graphkiln.kernel import ADDRESS, Builder, Operand, Pointer, Reg

_CLOCK_MONOTONIC = 1
# Looking for signals takes the GIL, so a run shorter than this never does.
_SIGNAL_NANOSECONDS = 100_000_000


def follow(word: Reg) -> Pointer:
    return Pointer(word.bitcast(ADDRESS), I64)


def call_import(pool: Pointer, name: str, *arguments: Operand | Pointer) -> Reg:
    return pool.address.k.call(pool[Pool.IMPORTS + abi.IMPORTS.index(name)], *arguments)


def clock(pool: Pointer) -> Reg:
    time = pool.address.k.local(I64, 2)
    call_import(pool, "clock_gettime", _CLOCK_MONOTONIC, time)
    return time[0] * 1_000_000_000 + time[1]


def watch(k: Builder, frame: Pointer, seat: Reg) -> None:
    """Unless the run has committed, stop it if its time is up or if a signal's handler, as for Ctrl-C, raises."""
    pool = follow(frame[Frame.POOL])
    deadline = frame[Frame.DEADLINE]
    signals = (frame[Frame.SIGNALS] != 0) & (seat == 0)
    with k.when((deadline != 0) | signals):
        now, due = clock(pool), frame[Frame.NEXT_LOOK]
        late, look = (deadline != 0) & (now >= deadline), signals & (now >= due) & (frame[Frame.RAISED] == 0)
        with k.when(look):
            frame[Frame.NEXT_LOOK] = now + _SIGNAL_NANOSECONDS
        look &= due != 0
        # No other stream can commit meanwhile, so a handler finds the variables whole.
        with k.when(late | look), k.when(frame.compare_exchange(Frame.GATE, Gate.OPEN, Gate.HELD)):
            with k.when(late):
                frame.compare_exchange(Frame.STATUS, 0, abi.TIMED_OUT)
            with k.when(look):
                state = call_import(pool, "PyGILState_Ensure")
                with k.when(call_import(pool, "PyErr_CheckSignals").to(I32) != 0):
                    _stop_for_exception(k, frame)
                call_import(pool, "PyGILState_Release", state)
            frame.atomic_store(Frame.GATE, Gate.OPEN)


def _stop_for_exception(k: Builder, frame: Pointer) -> None:
    """Keep this thread's exception for the caller, unless another came first. The thread must hold the GIL."""
    pool = follow(frame[Frame.POOL])
    with k.when(frame[Frame.RAISED] == 0):
        call_import(pool, "PyErr_Fetch", *(frame + (Frame.RAISED + n) for n in range(3)))
    call_import(pool, "PyErr_Clear")
    frame.atomic_store(Frame.STATUS, abi.STOPPED)


def call_python(k: Builder, frame: Pointer, function: Frame | Reg, a: Operand, b: Operand, c: Operand) -> Reg:
    """Call the Python object in a field of the frame or at an address, and say whether it raised, which stops the run.

    Not through a ctypes callback, which would swallow a Ctrl-C that arrived before its first line.
    """
    pool, three_integers = follow(frame[Frame.POOL]), k.local(I64, 1)
    three_integers[0] = int.from_bytes(b"LLL", "little")
    state = call_import(pool, "PyGILState_Ensure")
    callee = function if isinstance(function, Reg) else frame[function]
    result = call_import(pool, "PyObject_CallFunction", callee, three_integers, a, b, c)
    with k.when(result == 0):
        _stop_for_exception(k, frame)
    call_import(pool, "Py_DecRef", result)
    call_import(pool, "PyGILState_Release", state)
    return result == 0
