"""What a tuned kernel hands its results to."""

from dataclasses import dataclass

from graphkiln import ops
from graphkiln.fusion import Anchor, Nest
from graphkiln.kernel import Reg
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.points import Point, along
from graphkiln.targets.cpu.shell import Context, Shell


class Tuned(Anchor):
    """An op with a kernel of its own."""

    def flops(self, views: tuple[ops.View, ...]) -> Dim:
        raise NotImplementedError

    def kernel(self, views: tuple[ops.View, ...], epilogue: Nest, context: Context) -> Kernel:
        """Operand n of the epilogue's nest holds what `views[n]` shows."""
        raise NotImplementedError


@dataclass(frozen=True)
class Epilogue:
    shell: Shell
    nest: Nest

    def __call__(self, row: Dim, column: Dim, result: Reg, count: Dim) -> None:
        """Finish and store the first `count` lanes of a vector of results that starts at this row and column."""
        rows, columns = self.nest.axes
        known = {number: result for number, term in enumerate(self.nest.terms) if term.kind == "result"}
        lanes = along(columns, result.lanes, count)
        point = Point(self.shell.k, self.nest, self.shell.operands, {rows: row, columns: column}, lanes, known=known)
        point.write(self.nest.stores)
