"""The builder that a kernel's Python function runs against.

    k = Builder("axpy")
    x, y, n = k.pointer(F32), k.pointer(F32), k.index(k.parameter(I64))
    for start, count in k.tiles(n, 8):
        y.store(start, fma(2.0, x.load(start, 8, count), y.load(start, 8, count)), count)
    function = k.finish()

A Python loop over `range` unrolls; one over `k.range` or `k.tiles` runs at run time. Indices are symbolic
expressions, so what their ranges prove costs nothing.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import BOOL, F32, I32, I64, U64, DType
from graphkiln.kernel import ir
from graphkiln.kernel.values import Index, Operand, Pointer, Reg, Variable, maximum, minimum, select
from graphkiln.symbolic import Dim, Expr, Symbol


def _identity(x: ir.Operand) -> object:
    if isinstance(x, ir.Register):
        return x.number
    # Numbers go by their text, since 0.0 == -0.0.
    return x.type, x.value if isinstance(x.value, ir.Function) else repr(x.value)


class Builder:
    """Builds one function. In `checked` mode every access through a bounded pointer is tested first."""

    def __init__(self, name: str, *, checked: bool = False) -> None:
        self.name, self.checked = name, checked
        self._parameters: list[ir.Register] = []
        self._body: ir.Block = []
        self._block = self._body
        self._registers = 0
        self._failures: list[Any] = []
        # Results that can be used again here: those of this block and the blocks round it.
        self._known: dict[Any, Reg] = {}
        # For symbols that nothing has bound: how to load one, where in the body that goes, and those that have been.
        self._load: Callable[[Symbol], Reg] | None = None
        self._loads_end, self._loaded = 0, dict[Symbol, Reg]()
        # What symbols were bound to before this block bound them again.
        self._hidden: dict[Symbol, Reg] = {}

    def finish(self, *, shared: bool = False) -> ir.Function:
        return ir.Function(self.name, tuple(self._parameters), self._body, tuple(self._failures), shared)

    # Values

    def parameter(self, dtype: DType) -> Reg:
        self._parameters.append(self._register(ir.Type(dtype)))
        return Reg(self, self._parameters[-1])

    def pointer(self, dtype: DType) -> Pointer:
        """The next parameter, as a pointer."""
        return Pointer(self.parameter(ir.ADDRESS), dtype)

    def constant(self, value: float | Sequence[float], dtype: DType, lanes: int = 1) -> Reg:
        if isinstance(value, Sequence):
            return Reg(self, ir.Literal(ir.Type(dtype, len(value)), tuple(value) if len(value) > 1 else value[0]))
        return Reg(self, ir.Literal(ir.Type(dtype, lanes), value))

    def value(self, x: Operand, dtype: DType | None = None, lanes: int = 1) -> Reg:
        """`x` in a register of this type, stretched to at least `lanes`. A register's own type must match."""
        if isinstance(x, Expr):
            x = self.compute(x, {}).to(dtype or I64)
        if not isinstance(x, Reg):
            return self.constant(
                x, dtype or (BOOL if isinstance(x, bool) else I64 if isinstance(x, int) else F32), lanes
            )
        assert dtype in (None, x.dtype), f"expected {dtype}, got {x.dtype}"
        if lanes in (1, x.lanes):
            return x
        assert x.lanes == 1, f"expected {lanes} lanes, got {x.lanes}"
        if isinstance(x.operand, ir.Literal):
            return self.constant(x.operand.value, x.dtype, lanes)
        return self.pure("splat", ir.Type(x.dtype, lanes), x)

    def unify(self, *operands: Operand, lanes: int = 1) -> list[Reg]:
        types = [x.operand.type for x in operands if isinstance(x, Reg)] or [self.value(operands[0]).operand.type]
        common = ir.Type(types[0].dtype, max(lanes, *[type_.lanes for type_ in types]))
        return [x if isinstance(x, Reg) and x.operand.type == common else self.value(x, *common) for x in operands]

    def variable(self, first: Operand, dtype: DType | None = None, lanes: int = 1) -> Variable:
        return Variable(self.value(first, dtype, lanes))

    def local(self, dtype: DType, elements: int) -> Pointer:
        """A small array on the stack."""
        address = self.emit("variable", ir.Type(ir.ADDRESS), detail=elements * dtype.itemsize)
        return Pointer(address, dtype).within(elements)

    def index(self, x: Index, low: int | None = 0, high: Dim | None = None) -> Dim:
        """Compute `x` here, once, and give it as a symbol that the caller promises is in [low, high]."""
        if isinstance(x, int):
            return x
        register = self.value(x).to(I64)
        name = Symbol(f"%{self._register(ir.Type(I64)).number}", low, high)
        self.bind(name, register)
        return name.expr

    def bind(self, name: Symbol, value: Reg) -> None:
        if name in self._known:
            self._hidden.setdefault(name, self._known[name])
        self._known[name] = value

    def bind_lazily(self, load: Callable[[Symbol], Reg]) -> None:
        """Load here, outside any block, whichever unbound symbols later code uses. A model may have thousands."""
        self._load, self._loads_end = load, len(self._body)

    def _symbol(self, name: Symbol) -> Reg:
        if name in self._known or not self._load:
            return self._known[name]
        if name not in self._loaded:
            outer, self._block, self._known = (self._block, self._known), [], {}
            self._loaded[name] = self._load(name)
            self._body[self._loads_end : self._loads_end] = self._block
            self._loads_end += len(self._block)
            self._block, self._known = outer
        return self._loaded[name]

    def compute(self, x: Dim, values: Mapping[Symbol, Reg]) -> Reg:
        """The value of an expression. `values`, which may be vectors, take precedence over bound symbols."""
        if not isinstance(x, Expr):
            return self.constant(x, I64)
        total = None
        for monomial, factor in x.ordered():
            term = None
            for atom in monomial:
                part = self._atom(atom, values)
                term = part if term is None else term * part
            term = self.constant(factor, I64) if term is None else term if factor == 1 else term * factor
            total = term if total is None else total + term
        assert total is not None
        return total

    def _atom(self, atom: sym.Atom, values: Mapping[Symbol, Reg]) -> Reg:
        if isinstance(atom, Symbol):
            return values[atom] if atom in values else self._symbol(atom)
        assert isinstance(atom, sym.Call)
        a, b = self.compute(atom.a, values), self.compute(atom.b, values)
        if atom.op in ("min", "max"):
            return minimum(a, b) if atom.op == "min" else maximum(a, b)
        if not sym.nonnegative(atom.b - 1):
            b = maximum(b, 1)
        if sym.nonnegative(atom.a):
            return self.arithmetic("div" if atom.op == "floordiv" else "rem", a.bitcast(U64), b.bitcast(U64)).bitcast(
                I64
            )
        quotient, remainder = a // b, a % b
        if atom.op == "floordiv":
            return select(remainder < 0, quotient - 1, quotient)
        return select(remainder < 0, remainder + b, remainder)

    # Vectors

    def iota(self, lanes: int, dtype: DType = I32) -> Reg:
        return self.constant(builtins.range(lanes), dtype)

    def first_lanes(self, count: Index, lanes: int) -> Reg:
        """A mask of the lanes below `count`."""
        if isinstance(count, int):
            return self.constant([lane < count for lane in builtins.range(lanes)], BOOL)
        return self.iota(lanes) < minimum(self.value(count), lanes).to(I32)

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        """The listed lanes of `a` followed by `b`."""
        if len(picks) == 1:
            return self.lane((a, b)[picks[0] // a.lanes], picks[0] % a.lanes)
        if a.lanes == 1:
            return self.vector([(a, b)[pick] for pick in picks])
        return self.pure("shuffle", ir.Type(a.dtype, len(picks)), a, b, detail=tuple(picks))

    def lane(self, vector: Reg, lane: int) -> Reg:
        return vector if vector.lanes == 1 else self.pure("extract", ir.Type(vector.dtype), vector, detail=lane)

    def vector(self, scalars: Sequence[Reg]) -> Reg:
        result = self.value(scalars[0], lanes=len(scalars))
        for lane, scalar in enumerate(scalars):
            if scalar is not scalars[0]:
                result = self.pure("insert", result.operand.type, result, scalar, detail=lane)
        return result

    def fold(self, combine: Callable[[Reg, Reg], Reg], vector: Reg, lanes: int = 1) -> Reg:
        """Combine the lanes, a power of two of them, as a tree, until only `lanes` are left."""
        while (half := vector.lanes // 2) >= lanes:
            low, high = (self.shuffle(vector, vector, builtins.range(at, at + half)) for at in (0, half))
            vector = combine(low, high)
        return vector

    def transpose(self, rows: Sequence[Reg]) -> list[Reg]:
        """Transpose a square of vectors, with the in-lane shuffles that x86 does fastest."""
        size, vectors = len(rows), list(rows)
        step = size // 2
        while step:
            # Swap the off-diagonal blocks of side `step`.
            low = [i if not i & step else size + i - step for i in builtins.range(size)]
            high = [i + step if not i & step else size + i for i in builtins.range(size)]
            for i in (i for i in builtins.range(size) if not i & step):
                a, b = vectors[i], vectors[i + step]
                vectors[i], vectors[i + step] = self.shuffle(a, b, low), self.shuffle(a, b, high)
            step //= 2
        return vectors

    # Control flow

    def range(self, start: Index, stop: Index | None = None, step: int = 1) -> Iterator[Dim]:
        """A run-time loop upward. The Python body runs once, to build it."""
        start, stop = (0, start) if stop is None else (start, stop)
        start, stop = (self.index(x, None) if isinstance(x, Reg) else x for x in (start, stop))
        if sym.nonnegative(start - stop):
            return
        if isinstance(span := stop - start, int):
            stop = start + (span - 1) // step * step + 1
            if span <= step:
                yield start
                return
        low = sym.bounds(start)[0]
        counter, end = self.variable(start), self.value(stop)
        with self.loop():
            position = counter.value
            self.break_if(position >= end)
            yield self.index(position, low if isinstance(low, int) else None, stop - 1)
            counter.value = position + step

    def tiles(self, size: Dim, tile: int) -> Iterator[tuple[Dim, Dim]]:
        """(start, count) of the whole tiles of range(size), in a loop, and then of the rest if there can be one."""
        for number in self.range(size // tile):
            yield number * tile, tile
        rest = size % tile
        if isinstance(rest, int):
            if rest:
                yield size - rest, rest
        else:
            with self.when(self.value(rest) > 0):
                yield size // tile * tile, self.index(rest, 1, tile - 1)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Repeat until `break_if` or `leave`."""
        self._block.append(statement := ir.Loop())
        with self._inside(statement.body):
            yield

    def break_if(self, condition: Reg) -> None:
        with self.when(condition):
            self.effect("break")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        self._block.append(statement := ir.If(condition.operand))
        with self._inside(statement.then):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other arm of the `when` that has just ended."""
        statement = self._block[-1]
        assert isinstance(statement, ir.If)
        with self._inside(statement.otherwise):
            yield

    def leave(self, result: Operand = 0) -> None:
        self.effect("return", self.value(result, I64))

    def require(self, condition: Reg, failure: Any) -> None:
        """Unless every lane of `condition` holds, return the number of `failure` in the function's list."""
        if failure not in self._failures:
            self._failures.append(failure)
        with self.when(~self.fold(Reg.__and__, condition)):
            self.leave(self._failures.index(failure) + 1)

    def call(self, function: ir.Function | Reg, *arguments: Operand | Pointer) -> Reg:
        """Call another function, or the code at an address."""
        callee = self.address_of(function) if isinstance(function, ir.Function) else function.bitcast(ir.ADDRESS)
        values = [x.address if isinstance(x, Pointer) else self.value(x) for x in arguments]
        return self.emit("call", ir.Type(I64), callee, *values)

    def address_of(self, function: ir.Function) -> Reg:
        return Reg(self, ir.Literal(ir.Type(ir.ADDRESS), function))

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        self.effect("pause")

    def float_mode(self) -> Reg:
        """This thread's floating-point control register, which is not negative."""
        return self.emit("float_mode", ir.Type(I64), self.local(I32, 1).address)

    def swap_float_mode(self, mode: Reg) -> Reg:
        """Set that register, and give what it was."""
        old = self.float_mode()
        self.effect("set_float_mode", self.local(I32, 1).address, mode)
        return old

    # Instructions

    def arithmetic(self, op: str, *operands: Operand) -> Reg:
        registers = self.unify(*operands)
        return self.pure(op, registers[0].operand.type, *registers)

    def compare(self, predicate: str, a: Operand, b: Operand) -> Reg:
        x, y = self.unify(a, b)
        return self.pure("compare", ir.Type(BOOL, x.lanes), x, y, detail=predicate)

    def pure(self, op: str, type_: ir.Type, *operands: Reg, detail: Any = None) -> Reg:
        """An instruction whose result depends on its operands alone, so that an earlier one can stand in."""
        key = (op, type_, detail, *[_identity(x.operand) for x in operands])
        if (result := self._known.get(key)) is None:
            result = self._known[key] = self.emit(op, type_, *operands, detail=detail)
        return result

    def emit(self, op: str, type_: ir.Type, *operands: Reg, detail: Any = None) -> Reg:
        result = self._register(type_)
        self._block.append(ir.Instruction(op, result, tuple([x.operand for x in operands]), detail))
        return Reg(self, result)

    def effect(self, op: str, *operands: Reg, detail: Any = None) -> None:
        self._block.append(ir.Instruction(op, None, tuple([x.operand for x in operands]), detail))

    def _register(self, type_: ir.Type) -> ir.Register:
        self._registers += 1
        return ir.Register(type_, self._registers)

    @contextmanager
    def _inside(self, block: ir.Block) -> Iterator[None]:
        outer, count = (self._block, self._hidden), len(self._known)
        self._block, self._hidden = block, {}
        yield
        self._known.update(self._hidden)
        while len(self._known) > count:
            self._known.popitem()
        self._block, self._hidden = outer
