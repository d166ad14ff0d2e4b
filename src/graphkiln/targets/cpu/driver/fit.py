"""The second entry of a model that has variables: a loop that takes its inputs from a queue."""

from graphkiln.base.dtypes import I32, I64, U8
from graphkiln.format.abi import Frame, Gate, Queue, Slots
from graphkiln.kernel import Builder, Function, Pointer, Reg
from graphkiln.targets.cpu.driver.callbacks import call_import, call_python, follow

_CLOCK_REALTIME = 0
# While it waits, the loop keeps everyone else from the executor. The data's source may be one of them.
_PATIENCE_SECONDS = 1


def fit_entry(main: Function, slots: Slots) -> Function:
    """fit(frame, queue): run a step on the batch at the head, which the caller has claimed, and on those that follow.

    It gives the status of a step that fails, and otherwise 0, however few steps it has made.
    """
    k = Builder("fit")
    frame, queue = k.pointer(I64), k.pointer(I64)
    pool, first, size = follow(frame[Frame.POOL]), queue[Queue.HEAD], queue[Queue.LOSS_BYTES]
    with k.loop():
        head = queue[Queue.HEAD]
        for number in k.range(slots.outputs - slots.inputs):
            frame[slots.inputs + number] = _at_head(queue, slots)[1 + number]
        frame[Frame.GATE] = Gate.OPEN
        with k.when((status := k.call(main, frame)) != 0):
            k.leave(status)
        loss, record = (follow(x).viewed(U8) for x in (frame[slots.outputs], queue[Queue.LOSSES]))
        for byte in k.range(size):
            record[(head - first) * size + byte] = loss[byte]
        queue.atomic_store(Queue.HEAD, head + 1)
        call_import(pool, "sem_post", queue + Queue.FREE)
        k.break_if(head + 1 == queue[Queue.UNTIL])
        _get_next(k, pool, queue, slots)
        with k.when((begin := queue[Queue.BEGIN]) != 0), k.when(call_python(k, frame, begin, 0, 0, 0)):
            k.leave(frame[Frame.STATUS])
    return k.finish()


def _get_next(k: Builder, pool: Pointer, queue: Pointer, slots: Slots) -> None:
    """Sleep until there is a batch, and claim it. Leave the function if there is none for this call."""
    time = k.local(I64, 2)
    call_import(pool, "clock_gettime", _CLOCK_REALTIME, time)
    time[0] += _PATIENCE_SECONDS
    with k.when(k.call(queue[Queue.TIMED_WAIT], queue + Queue.FILLED, time).to(I32) != 0):
        k.leave()
    with k.when(_is_stopped(queue) | (_at_head(queue, slots)[0] != 0)):
        call_import(pool, "sem_post", queue + Queue.FILLED)
        k.leave()


def _is_stopped(queue: Pointer) -> Reg:
    return queue.atomic_load(Queue.STOP) != 0


def _at_head(queue: Pointer, slots: Slots) -> Pointer:
    return queue + (queue[Queue.HEAD] % queue[Queue.CAPACITY] * (1 + slots.outputs - slots.inputs) + Queue.PLACES)
