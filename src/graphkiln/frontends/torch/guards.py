"""What export assumed of the sizes when it chose a way through the module's Python, such as that one is even.

A program keeps these as Python source. It is parsed, and never run.
"""

import ast
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import I64
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.torch.scalars import as_tensor, both, either, negation, on_numbers
from graphkiln.frontends.torch.symbols import expression_of, to_dim
from graphkiln.ops.primitives.checks import demand, insist
from graphkiln.symbolic import Condition, Dim

_OPERATORS = {"Mult": "mul", "Div": "truediv", "NotEq": "ne", "LtE": "le", "GtE": "ge", "USub": "neg", "UAdd": "pos"}
_FUNCTIONS = {"min": "torch.sym_min", "max": "torch.sym_max", "abs": "operator.abs", "round": "builtins.round"}
_BITWISE = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor}
_PROBLEM = "the program was exported for other sizes"


def demand_guards(
    program: ExportedProgram, examples: Sequence[Any], values: Sequence[Any], known: Mapping[Any, Dim], scope: ops.Scope
) -> None:
    """`examples` and `values` have PyTorch's form and ours of each input."""
    used: list[Dim] = []

    def read(source: ast.expr, axis: int | None) -> Any:
        number = _input_at(source, program, len(examples))
        if axis is None:
            used.append(values[number])
            return values[number]
        size = expression_of(examples[number].shape[axis])
        used.extend(known[symbol] for symbol in getattr(size, "free_symbols", ()) if symbol in known)
        return values[number].shape[axis] if (found := to_dim(size, known)) is None else found

    def excused(guard: ast.expr) -> list[Dim]:
        """The symbols for whose sizes of 0 and 1 a guard need not hold, since it only repeats what export assumes."""
        match guard:
            case ast.Compare(_, [ast.NotEq()], [ast.Constant(1)]):  # This decides strides, and so nothing here.
                return used
            case ast.Compare(ast.Constant(2), [ast.LtE()], [size]) | ast.Compare(size, [ast.GtE()], [ast.Constant(2)]):
                return used if _evaluate(size, read) in used else []
        return []

    # How an input lies in memory makes no difference to a model.
    for guard in (x for x in program._guards_code if ".stride()" not in x and ".storage_offset()" not in x):
        used.clear()
        try:
            condition = _evaluate(tree := ast.parse(guard, mode="eval").body, read)
        except (LookupError, AttributeError, TypeError, ValueError, SyntaxError):
            raise UnsupportedError(f"the program holds only if {guard}, which a model cannot check") from None
        except ZeroDivisionError:  # by a size that the options fix at 0
            continue
        if isinstance(condition, Condition):
            ways = sym.one_of(condition, *(sym.at_most(n, 1) for n in excused(tree))).alternatives
            demand(scope, Condition(ways, condition.text), _PROBLEM)
        else:
            insist(scope, as_tensor(condition), f"{_PROBLEM}: it needs {guard}")


def _evaluate(node: ast.expr, read: Callable[[ast.expr, int | None], Any]) -> Any:
    def each(*operands: ast.expr) -> list[Any]:
        return [_evaluate(x, read) for x in operands]

    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(tensor, "size")), ast.Constant(int(axis))):
            return read(tensor, axis)
        case ast.Subscript() | ast.Attribute():
            return read(node, None)
        case ast.BinOp(left, op, right) if type(op) in _BITWISE:
            return _BITWISE[type(op)](*(ops.cast(as_tensor(x), I64) for x in each(left, right)))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return on_numbers(_operator(op), *each(left, right))
        case ast.UnaryOp(ast.Not(), operand):
            return negation(*each(operand))
        case ast.UnaryOp(op, operand):
            return on_numbers(_operator(op), *each(operand))
        case ast.IfExp(test, if_true, if_false):
            return on_numbers("torch.sym_ite", *each(test, if_true, if_false))
        case ast.Call(function, operands):
            name = _FUNCTIONS.get(name := ast.unparse(function), name)
            if len(operands) > 2 and name != "torch.sym_ite":
                return functools.reduce(functools.partial(on_numbers, name), each(*operands))
            return on_numbers(name, *each(*operands))
        case ast.BoolOp(join, parts):
            return functools.reduce(both if isinstance(join, ast.And) else either, each(*parts))
    raise LookupError(node)


def _operator(op: ast.AST) -> str:
    kind = type(op).__name__
    return f"operator.{_OPERATORS.get(kind, kind.lower())}"


def _input_at(source: ast.expr, program: ExportedProgram, count: int) -> int:
    """The number of the input that `L['a'][0].b` is."""
    signature: Any = program.module_call_graph[0].signature
    args, kwargs = signature.in_spec.unflatten(range(count))
    named = dict(zip(signature.forward_arg_names or (), args)) | kwargs
    rest = {"flat_args": range(count), "args": args}

    def find(node: ast.expr) -> Any:
        match node:
            case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant(name)), ast.Constant(key)) if (
                name not in named
            ):
                # One of *args, which the signature numbers, or of **kwargs.
                if f"{name!s}_{key!s}" in named:
                    return named[f"{name!s}_{key!s}"]
                return kwargs[key] if isinstance(key, str) else rest[str(name)][key]
            case ast.Subscript(ast.Name("L"), ast.Constant(name)):
                return named[name]
            case ast.Subscript(inner, key):
                return find(inner)[ast.literal_eval(key)]
            case ast.Attribute(inner, name):
                return getattr(find(inner), name)
        raise LookupError(node)

    return operator.index(find(source))
