"""What a tuned kernel hands its results to."""

from dataclasses import dataclass

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.fusion import Anchor, Nest
from graphkiln.kernel import Reg
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim
from graphkiln.targets.cpu.points import Point, along
from graphkiln.targets.cpu.shell import Context, Shell


_ONE_LINE = ops.Window(1)


@dataclass(frozen=True)
class Banding:
    """How a range of a kernel's result rows depends on the rows of its first operand.

    Both come in lines of so many rows and images of so many lines, under a window that slides down each image.
    A range has whole lines, and at least `fewest` rows.
    """

    rows: int
    operand_rows: int
    line: int = 1
    operand_line: int = 1
    images: int = 1
    window: ops.Window = _ONE_LINE
    fewest: int = 1

    def reads(self, first: Dim, end: Dim) -> tuple[Dim, Dim]:
        height, depth = self.rows // self.images // self.line, self.operand_rows // self.images // self.operand_line

        def row(line: Dim, tap: Dim) -> Dim:
            at = line % height * self.window.stride - self.window.before + tap
            return (line // height * depth + sym.minimum(sym.maximum(at, 0), depth)) * self.operand_line

        return row(first // self.line, 0), row(end // self.line - 1, self.window.reach)


class Tuned(Anchor):
    """An op with a kernel of its own."""

    def flops(self, views: tuple[ops.View, ...]) -> Dim:
        raise NotImplementedError

    def banding(self, views: tuple[ops.View, ...]) -> Banding | None:
        """For fixed shapes, if its kernel can compute just a range of rows, in a `banded` context."""
        return None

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
