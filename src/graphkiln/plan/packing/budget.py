"""How much work is left."""

import math
import time

# Native code returns after about this many steps, so that Python sees Ctrl-C and the clock.
SLICE = 10_000_000


class Budget:
    """Steps, which are about a nanosecond's work each and the same on every machine, and time by the clock."""

    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self.used = 0
        self._steps = math.inf if steps is None else steps
        self._deadline = math.inf if seconds is None else time.monotonic() + seconds

    @property
    def spent(self) -> bool:
        return self.used >= self._steps or time.monotonic() >= self._deadline
