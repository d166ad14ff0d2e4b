"""Receiving generated code's requests through ctypes, which would swallow whatever a callback raises."""

import threading
import weakref
from collections.abc import Callable, Generator
from functools import partial
from operator import attrgetter

import numpy as np

from graphkiln.format.abi import Message, Request
from graphkiln.runtime.platform.memory import memory_at

_Answer = weakref.WeakMethod[Callable[..., int]]


class Listener(threading.local):
    """Calling it with the address of a message answers that message. What an answer raises goes into `errors`.

    On the main thread Ctrl-C can be raised before a function's first line. So there the call resumes a generator, which
    is inside its `try` already, and no Python runs on the way to it.
    """

    __slots__ = ("_answer", "errors")
    __call__ = property(attrgetter("_send"))

    def connect(self, answer: Callable[..., int]) -> None:
        # Weakly, so that the memory goes as soon as its executor does.
        self._answer, self.errors = weakref.WeakMethod(answer), list[BaseException]()

    def guard_this_thread(self) -> None:
        next(server := _serve(self._answer, self.errors))
        self._send = server.send

    def __getattr__(self, name: str) -> Callable[[int], None]:
        if name != "_send":
            raise AttributeError(name)
        return partial(_answer_once, self._answer, self.errors)


def _reply(answer: _Answer, errors: list[BaseException], address: int) -> None:
    message = memory_at(address, 8 * (Message.RESULT + 1)).view(np.int64)
    # After an error the run is to stop, but memory can always be given back.
    if (method := answer()) and (not errors or message[Message.REQUEST] == Request.FREE):
        message[Message.RESULT] = method(*message[: Message.RESULT].tolist())


def _answer_once(answer: _Answer, errors: list[BaseException], address: int) -> None:
    try:
        _reply(answer, errors, address)
    except BaseException as error:
        errors.append(error)


def _serve(answer: _Answer, errors: list[BaseException]) -> Generator[None, int, None]:
    while True:
        try:
            while True:
                _reply(answer, errors, (yield))
        except GeneratorExit:
            raise
        except BaseException as error:
            errors.append(error)
