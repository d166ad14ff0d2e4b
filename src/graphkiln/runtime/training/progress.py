"""How far `fit` has come, and the line that shows it."""

import sys
import time

from graphkiln.base.records import record


@record
class Progress:
    """`step` counts the steps done, and `total` is None if unknown. `rate` is per second. `loss` is the last step's."""

    step: int
    total: int | None
    rate: float
    loss: float

    def __str__(self) -> str:
        total = "" if self.total is None else f"/{self.total}"
        return f"step {self.step}{total}  {self.rate:,.1f} steps/s  loss {self.loss:.4g}"


def is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


class Line:
    """On standard error. A terminal has one line that changes, and a log gets a new one every few seconds."""

    def __init__(self) -> None:
        self._terminal, self._due, self._text, self._step = is_terminal(), 0.0, "", 0

    def show(self, progress: Progress, last: bool = False) -> None:
        if not last and time.monotonic() < self._due:
            return
        if progress.step == self._step and not self._terminal:
            return
        self._step, self._due = progress.step, time.monotonic() + (0.1 if self._terminal else 5)
        old, self._text = self._text, str(progress)
        text = "\r" + self._text.ljust(len(old)) if self._terminal else self._text
        print(text, end="\n" * (last or not self._terminal), file=sys.stderr, flush=True)
