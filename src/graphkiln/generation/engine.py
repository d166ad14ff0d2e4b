"""Running the model one step at a time, for all the sequences that are waiting for a token."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.generation.pages import PagePool, Table
from graphkiln.runtime.core.executor import Executor

# The most tokens in one step. A longer prompt takes several, which bounds the memory for temporary tensors.
CHUNK = 512
# How many tokens a sequence may get before anyone asks for them, by taking part in the steps of others.
_AHEAD = 4


@dataclass(eq=False)
class Request:
    """`choose` gives the token that follows, from the logits, and says whether it is the last."""

    tokens: list[int]
    choose: Callable[[Array, Sequence[int]], tuple[int, bool]]
    ready: deque[int] = field(default_factory=deque)
    table: Table | None = None
    # Once it is set, whether by its last token or by its reader, the next step gives back its pages.
    ended: bool = False
    error: Exception | None = None
    # How many of its prompt's tokens were in the cache already.
    reused: int = 0


class Engine:
    """It has no thread of its own. Whoever needs a token makes the next step, for all."""

    def __init__(self, executor: Executor, pool: PagePool) -> None:
        self._executor, self._pool, self._requests = executor, pool, list[Request]()
        self._arrivals, self._lock = deque[Request](), threading.Lock()

    def add(self, request: Request) -> None:
        self._arrivals.append(request)

    def next_token(self, request: Request) -> int | None:
        while not (request.ready or request.ended):
            with self._lock:
                if not (request.ready or request.ended):
                    self._step()
        if request.ready:
            return request.ready.popleft()
        if request.error:
            raise request.error
        return None

    def logits(self, tokens: Sequence[int], vocabulary: int) -> Array:
        result, table = np.empty((len(tokens), vocabulary), np.float32), Table()
        with self._lock:
            try:
                for start in range(0, len(tokens), CHUNK):
                    count = len(rows := result[start : start + CHUNK])
                    self._run([(table, tokens, count)], range(count), rows)
            finally:
                self._pool.close(table)
        return result

    def close(self) -> None:
        with self._lock:
            for request in (*self._requests, *self._arrivals):
                if not request.ended:
                    request.error, request.ended = RunError("this generator is closed"), True
            self._executor.close()
            self._pool.memory = self._pool.memory[:0].copy()

    def _step(self) -> None:
        while self._arrivals:
            self._requests.append(self._arrivals.popleft())
        for request in [x for x in self._requests if x.ended]:
            self._pool.close(request.table or Table())
            self._requests.remove(request)
        batch, room = list[tuple[Request, Table, int]](), CHUNK
        # Those that are decoding go first, so that a long prompt holds up none of them for more than a step.
        for request in sorted(self._requests, key=lambda x: not x.table or len(x.tokens) - x.table.filled > 1):
            if room and len(request.ready) < _AHEAD:
                if request.table is None:  # The last token must be computed again, for its logits.
                    request.table = self._pool.open(request.tokens[:-1])
                    request.reused = request.table.filled
                batch.append((request, request.table, count := min(len(request.tokens) - request.table.filled, room)))
                room -= count
        ends = np.cumsum([count for _, _, count in batch]) - 1
        due = {end: x for end, (x, table, count) in zip(ends, batch) if table.filled + count == len(x.tokens)}
        try:
            logits = self._run([(table, x.tokens, count) for x, table, count in batch], list(due)) if batch else ()
            for request, row in zip(due.values(), logits):
                self._choose(request, row)
        except BaseException:
            # Ctrl-C may have come between a run and its tokens. Computing a last token again changes nothing.
            for request, table, _ in batch:
                if table.filled == len(request.tokens):
                    self._pool.close(table)
                    request.table = None
            raise

    def _choose(self, request: Request, logits: Array) -> None:
        try:
            token, is_last = request.choose(logits, request.tokens)
        except RunError as error:
            request.error, request.ended = error, True
            return
        request.tokens.append(token)
        request.ready.append(token)
        request.ended |= is_last

    def _run(
        self, batch: Sequence[tuple[Table, Sequence[int], int]], wanted: Sequence[int], out: Array | None = None
    ) -> Array:
        """Compute so many further tokens of each sequence."""
        for table, _, count in batch:
            self._pool.reserve(table, table.filled + count)
        width = max(len(table.pages) for table, _, _ in batch)
        lists = {
            "ids": [token for table, tokens, count in batch for token in tokens[table.filled : table.filled + count]],
            "positions": [n for table, _, count in batch for n in range(table.filled, table.filled + count)],
            "sequences": [number for number, (_, _, count) in enumerate(batch) for _ in range(count)],
            "tables": [table.pages + [-1] * (width - len(table.pages)) for table, _, _ in batch],
            "wanted": wanted,
        }
        feed = {name: np.array(items, np.int64) for name, items in lists.items()} | {"cache": self._pool.memory}
        logits = self._executor.run(feed, None if out is None else [out])["logits"]
        for table, tokens, count in batch:
            self._pool.advance(table, tokens, count)
        return logits
