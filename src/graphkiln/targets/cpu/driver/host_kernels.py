"""The kernels that work with the frame or the host: on sizes from data, cells, ranks and random seeds."""

from collections.abc import Sequence

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64, U8, DType
from graphkiln.format import abi
from graphkiln.format.abi import Cell, Frame, Request
from graphkiln.format.description import Check
from graphkiln.fusion.nest import Argument
from graphkiln.kernel import Operand as Number
from graphkiln.kernel import Pointer, maximum, select
from graphkiln.plan import Kernel
from graphkiln.symbolic import Dim, Symbol
from graphkiln.targets.cpu.driver.callbacks import call_python, follow
from graphkiln.targets.cpu.driver.threads import waiting
from graphkiln.targets.cpu.kernel_frame import Context, KernelFrame

_POSITION = Argument(I64, 1)


def _ask_host(shell: KernelFrame, request: Request, number: Number, size: Number = 0) -> None:
    with shell.k.when(call_python(shell.k, shell.frame, Frame.HOST, int(request), number, size)):
        shell.k.leave()


def measure_kernel(symbols: Sequence[Symbol], phase: int, context: Context) -> Kernel:
    shell = KernelFrame("measure", [Argument(I64, len(symbols))], context)
    for number, symbol in enumerate(symbols):
        follow(shell.frame[Frame.MEASURED])[context.measured.index(symbol)] = shell.operands[0][number]
    _ask_host(shell, Request.LAY_OUT, phase)
    return shell.finish("sizes from data, then memory from the host")


def check_kernel(checks: Sequence[Check], context: Context) -> Kernel:
    """For a region: its conditions bind only if it runs."""
    shell = KernelFrame("check", [], context)
    for check in checks:
        holds = shell.k.value(False)
        for margins in check.condition.alternatives:
            met = shell.k.value(True)
            for margin in margins:
                met &= shell.k.value(margin) >= 0
            holds |= met
        shell.k.require(holds, f"node {check.node!r} needs {check.condition.text} ({check.problem})")
    return shell.finish("conditions on sizes")


def _cell(shell: KernelFrame, number: int) -> Pointer:
    return follow(shell.frame[Frame.CELLS]) + number * len(Cell)


def _copy(shell: KernelFrame, source: Pointer, destination: Pointer, size: Dim) -> None:
    for at, count in shell.k.tiles(size, abi.ALIGNMENT):
        if count == abi.ALIGNMENT:
            destination.store(at, source.load(at, abi.ALIGNMENT))
        else:
            for byte in shell.k.range(count):
                destination[at + byte] = source[at + byte]


def put_kernel(number: int, size: Dim, context: Context) -> Kernel:
    """Takes the position, the tensor's bytes and the resulting position."""
    shell = KernelFrame("put", [_POSITION, Argument(U8, size), _POSITION], context)
    (wanted, source, result), cell = shell.operands, _cell(shell, number)
    result[0] = position = select(wanted[0] < 0, cell[Cell.USED], wanted[0])
    with shell.k.when((end := position + size) > cell[Cell.CAPACITY]):
        _ask_host(shell, Request.GROW, number, end)
    cell[Cell.USED] = maximum(cell[Cell.USED], end)
    _copy(shell, source, follow(cell[Cell.ADDRESS]).viewed(U8) + position, sym.maximum(size, 0))
    return shell.finish("copy into a cell")


def get_kernel(number: int, size: Dim, context: Context) -> Kernel:
    shell = KernelFrame("get", [_POSITION, Argument(U8, size)], context)
    (wanted, destination), cell = shell.operands, _cell(shell, number)
    inside = (wanted[0] >= 0) & (wanted[0] <= cell[Cell.USED] - size)
    shell.k.require(inside | (shell.k.value(size) == 0), "a value is read that was never made")
    _copy(shell, follow(cell[Cell.ADDRESS]).viewed(U8) + wanted[0], destination, sym.maximum(size, 0))
    return shell.finish("copy out of a cell")


def all_reduce_kernel(dtype: DType, size: Dim, context: Context) -> Kernel:
    """Takes the addend, the sum and the number of ranks."""
    shell = KernelFrame("all_reduce", [Argument(dtype, size), Argument(dtype, size), _POSITION], context)
    (source, destination, ranks), wish = shell.operands, shell.k.local(I64, len(abi.Sum))
    wish[abi.Sum.SOURCE], wish[abi.Sum.DESTINATION] = source.address.bitcast(I64), destination.address.bitcast(I64)
    wish[abi.Sum.ELEMENTS], wish[abi.Sum.DTYPE] = shell.k.value(size), ord(dtype.numpy.char)
    _ask_host(shell, Request.ALL_REDUCE, wish.address.bitcast(I64))
    ranks[0] = wish[abi.Sum.RANKS]
    return shell.finish("a sum over the ranks, by the host")


def entropy_kernel(number: int, seeded: bool, context: Context) -> Kernel:
    shell = KernelFrame("entropy", [_POSITION], context)
    cell = _cell(shell, number)
    shell.operands[0][0] = cell[Cell.DRAWS] + (0 if seeded else shell.frame[Frame.SEED] + (number << 40))
    cell[Cell.DRAWS] += 1
    return shell.finish("a count of draws")


def rank_kernel(context: Context) -> Kernel:
    shell = KernelFrame("rank", [_POSITION], context)
    shell.operands[0][0] = shell.frame[Frame.RANK]
    return shell.finish("this process's rank")


def commit_kernel(context: Context) -> Kernel:
    shell = KernelFrame("commit", [], context)
    with waiting(shell.k, follow(shell.frame[Frame.POOL])):
        shell.k.break_if(shell.frame.compare_exchange(Frame.GATE, abi.Gate.OPEN, abi.Gate.COMMITTED))
        # After a stop, another thread may take up the stream once more before it notices.
        shell.k.break_if(shell.frame.atomic_load(Frame.STATUS) != 0)
    return shell.finish("from here on the run finishes")
