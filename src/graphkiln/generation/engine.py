"""Running the model one step at a time, for all the sequences that are waiting for a token."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.generation.pages import PagePool, Table
from graphkiln.runtime.core.executor import Executor
from graphkiln.runtime.platform.forks import renew_after_fork

T = TypeVar("T")
# The most tokens in one step. A longer prompt takes several, which bounds the memory for temporary tensors.
CHUNK = 512
# How many tokens a sequence may get before anyone asks for them, by taking part in the steps of others.
_AHEAD = 4
_CLOSED = "this generator is closed. Make a new one to generate again."


@dataclass(eq=False)
class Request:
    """A sequence, which grows from the `start` tokens of its prompt to at most `end`, or to one of `end_ids`."""

    tokens: list[int]
    start: int
    end: int
    end_ids: Collection[int] = ()
    # Gives the next token from the logits and the tokens so far, and gives the same one if it is asked again.
    choose: Callable[[Array, Sequence[int]], int] | None = None
    # The length that its reader has asked for.
    wanted: int = 0
    table: Table | None = None
    # How many of its prompt's tokens were in the cache already.
    reused: int = 0
    # A weak reference. Nothing more is computed for a reader that has gone, or that has dropped it.
    reader: Callable[[], object] = object
    is_dropped: bool = False
    error: str | None = None

    @property
    def is_complete(self) -> bool:
        return len(self.tokens) >= self.end or (len(self.tokens) > self.start and self.tokens[-1] in self.end_ids)

    @property
    def is_over(self) -> bool:
        """If so, the next step gives back its pages."""
        return self.is_dropped or self.reader() is None or self.error is not None or self.is_complete


class Engine:
    """It has no thread of its own. Whoever needs a token makes the next step, for all.

    Ctrl-C or a fork may cut a step short anywhere. So a sequence gains a token by one append, and what was computed but
    not noted is computed again. If the pool's books were left half written, they start again from nothing.
    """

    def __init__(
        self,
        executor: Executor,
        pool: PagePool,
        further_inputs: Mapping[str, Array] | None = None,
        short_context: int | None = None,
    ) -> None:
        self._further_inputs, self._short_context = dict(further_inputs or {}), short_context
        self._executor, self._pool, self._requests = executor, pool, deque[Request]()
        self._is_torn = self._is_closed = False
        self.renew()
        renew_after_fork(self.renew)

    def renew(self) -> None:
        self._lock, self._latest_ticket = threading.RLock(), threading.RLock()

    def add(self, request: Request) -> None:
        if self._is_closed:
            raise RunError(_CLOSED)
        self._requests.append(request)

    def extend(self, request: Request, length: int) -> None:
        """Make steps until the sequence is so long, or is over."""

        def is_waiting() -> bool:
            return len(request.tokens) < length and not request.is_over

        request.wanted = max(request.wanted, length)
        while is_waiting():
            self._in_turn(lambda: self._step() if is_waiting() else None)
        if request.error is not None and len(request.tokens) < length:
            raise RunError(request.error)

    def logits(self, tokens: list[int], vocabulary: int) -> Array:
        return self._in_turn(partial(self._logits, tokens, np.empty((len(tokens), vocabulary), np.float32)))

    def forget(self) -> None:
        """Reuse no page that was computed before now, since one of the further inputs has changed."""
        self._is_torn = True

    def close(self) -> None:
        self._is_closed = True
        self._in_turn(self._release)

    def _in_turn(self, work: Callable[[], T]) -> T:
        """First come, first served. Under a bare lock, one thread would make step after step while the others slept."""
        with (ticket := threading.RLock()):
            earlier, self._latest_ticket = self._latest_ticket, ticket
            with earlier, self._lock:
                return work()

    def _release(self) -> None:
        self._executor.close()
        self._pool.release()

    def _logits(self, tokens: list[int], result: Array) -> Array:
        self._sweep()
        # It is over from the start, so that the next step gives back its pages however this ends.
        self._requests.append(
            Request(tokens, len(tokens), len(tokens), table=(table := Table(is_long=self._is_long(tokens))))
        )
        for start in range(0, len(tokens), CHUNK):
            count = len(rows := result[start : start + CHUNK])
            self._keep_books(partial(self._pool.reserve, table, start + count))
            self._run([(table, tokens, count)], range(count), rows)
            self._keep_books(partial(self._pool.advance, table, tokens, count))
        return result

    def _step(self) -> None:
        self._sweep()
        if not (batch := self._keep_books(lambda: list(self._next_batch()))):
            return
        ends = np.cumsum([count for _, _, count in batch]) - 1
        due = {end: x for end, (x, table, count) in zip(ends, batch) if table.filled + count == len(x.tokens)}
        for request, row in zip(due.values(), self._run([(table, x.tokens, n) for x, table, n in batch], list(due))):
            assert request.choose
            try:
                request.tokens.append(request.choose(row, request.tokens))
            except RunError as error:
                request.error = str(error)
        for request, table, count in batch:
            self._keep_books(partial(self._pool.advance, table, request.tokens, count))

    def _keep_books(self, change: Callable[[], T]) -> T:
        self._is_torn = True
        result = change()
        self._is_torn = False
        return result

    def _sweep(self) -> None:
        if self._is_closed:
            raise RunError(_CLOSED)
        if self._is_torn:
            for request in self._requests.copy():
                request.table = None
            self._keep_books(self._pool.forget)
        for request in self._requests.copy():
            if request.is_over:
                self._keep_books(partial(self._pool.close, request.table or Table()))
                self._requests.remove(request)

    def _next_batch(self) -> Iterator[tuple[Request, Table, int]]:
        """The sequences of the next step, each with its pages and with how many of its tokens to compute."""
        waiting = [x for x in self._requests.copy() if len(x.tokens) < max(x.wanted, x.start) + _AHEAD]
        room, chosen = CHUNK, []
        # Those that are decoding go first, so that a long prompt holds up none of them for more than a step.
        for request in sorted(waiting, key=lambda x: not x.table or len(x.tokens) - x.table.filled > 1):
            if room and not request.is_over:
                if request.table and request.table.is_long != self._is_long(request.tokens):
                    self._pool.close(request.table)
                    request.table = None
                if request.table is None:  # The last token must be computed again, for its logits.
                    request.table = self._pool.open(request.tokens[:-1], self._is_long(request.tokens))
                    request.reused = min(request.table.filled, request.start)
                chosen.append((request, request.table, count := min(len(request.tokens) - request.table.filled, room)))
                room -= count
        # Only now, or one sequence might evict the pages that another was about to find.
        for request, table, count in chosen:
            try:
                self._pool.reserve(table, table.filled + count)
            except RunError as error:
                request.error = str(error)
            else:
                yield request, table, count

    def _is_long(self, tokens: Sequence[int]) -> bool:
        return self._short_context is not None and len(tokens) > self._short_context

    def _run(
        self, batch: Sequence[tuple[Table, Sequence[int], int]], wanted: Sequence[int], out: Array | None = None
    ) -> Array:
        """Compute so many further tokens of each sequence."""
        width = max(len(table.pages) for table, _, _ in batch)
        lists = {
            "ids": [token for table, tokens, count in batch for token in tokens[table.filled : table.filled + count]],
            "positions": [n for table, _, count in batch for n in range(table.filled, table.filled + count)],
            "sequences": [number for number, (_, _, count) in enumerate(batch) for _ in range(count)],
            "tables": [table.pages + [-1] * (width - len(table.pages)) for table, _, _ in batch],
            "wanted": wanted,
        }
        feed = {name: np.array(items, np.int64) for name, items in lists.items()} | {"cache": self._pool.memory}
        if self._short_context:
            feed["long"] = np.array([table.is_long for table, _, _ in batch])
        return self._executor.run(self._further_inputs | feed, None if out is None else {"logits": out})["logits"]
