"""Operators on complex tensors. Those that are linear, or are products, reuse their real adapters on the parts."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from graphkiln import ops
from graphkiln.base.dtypes import DType
from graphkiln.base.errors import UnsupportedError
from graphkiln.frontends.common.adapters import A, Adapter
from graphkiln.frontends.torch.complexes import Complex, from_pairs, to_pairs
from graphkiln.frontends.torch.operators.operands import typed
from graphkiln.frontends.torch.operators.products import einsum, linear, matmul
from graphkiln.frontends.torch.operators.reductions import vector_norm
from graphkiln.frontends.torch.registry import aten_op, complex_op
from graphkiln.graph import Value
from graphkiln.ops.math.arithmetic import atan2, hypot
from graphkiln.symbolic import Shape

# The operators that treat both parts alike, by the positions of the arguments that hold elements.
_GROUPS = {
    (0,): "alias clone detach lift_fresh_copy _to_copy view _unsafe_view _reshape_alias permute t transpose expand "
    "squeeze unsqueeze slice select split.Tensor split_with_sizes unbind cat stack flip repeat unfold diagonal "
    "as_strided index index_select gather slice_backward select_backward neg sum mean cumsum "
    "zeros_like empty_like sym_size.int sym_numel _assert_tensor_metadata",
    (0, 1): "add sub rsub copy slice_scatter select_scatter full_like fill",
    (0, 2): "constant_pad_nd masked_fill index_put",
    (0, 3): "index_add scatter_add",
    (1, 2): "where.self",
    (1,): "full",
    (): "zeros _efficientzerotensor empty empty_strided empty_permuted",
}
_LINEAR = {f"aten.{name}": positions for positions, names in _GROUPS.items() for name in names.split()}


def _complex(names: str) -> Callable[[A], A]:
    return complex_op(*(f"aten.{name}" for name in names.split()))


def _as_complex(x: Any, dtype: DType) -> Complex:
    """A tensor or a number, with parts of this type."""
    if isinstance(x, Complex | complex):
        return Complex(typed(x.real, dtype), typed(x.imag, dtype))
    real = typed(x, dtype)
    return Complex(real, ops.full(real.shape, 0, dtype))


def _part(x: Any, name: str) -> Any:
    """The "real" or the "imag" of an argument that holds elements."""
    if isinstance(x, list):
        return [_part(item, name) for item in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    if name == "real":
        return x
    return ops.full(x.shape, 0, x.dtype) if isinstance(x, Value) else 0


@functools.cache
def _on_each_part(adapter: Adapter, positions: tuple[int, ...]) -> Adapter:
    """The complex form of the adapter of a linear operator."""

    @functools.wraps(adapter)  # so that it asks the interpreter for the same keywords
    def both(*args: Any, **options: Any) -> Any:
        if any(isinstance(x, complex) for x in options.values()):
            raise UnsupportedError("a complex `alpha` is not supported. Multiply by it first.")
        real, imag = (
            adapter(*(_part(x, part) if n in positions else x for n, x in enumerate(args)), **options)
            for part in ("real", "imag")
        )
        if isinstance(real, list):
            return list(map(Complex, real, imag))
        return Complex(real, imag) if isinstance(real, Value) else real

    return both


def find_complex_adapter(name: str) -> Adapter | None:
    """For a node that takes or gives a complex tensor."""
    for key in (name, name.rpartition(".")[0]):
        if adapter := complex_op.find(key):
            return adapter
        if key in _LINEAR and (adapter := aten_op.adapters.get((key, None))):
            return _on_each_part(adapter, _LINEAR[key])
    return None


_complex("view_as_complex")(from_pairs)
_complex("view_as_real")(to_pairs)


@_complex("complex")
def from_parts(real: Value, imag: Value) -> Complex:
    shape = ops.broadcast_shapes(real.shape, imag.shape)
    return Complex(ops.broadcast_to(real, shape), ops.broadcast_to(imag, shape))


@_complex("polar")
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * ops.cos(angle), size * ops.sin(angle))


@_complex("scalar_tensor")
def scalar_tensor(x: Any, *, result: DType, **_: Any) -> Complex:
    return _as_complex(x, result)


@_complex("ones ones_like")
def ones(like: Complex | Shape, *, result: DType, **_: Any) -> Complex:
    return _as_complex(ops.full(like.real.shape if isinstance(like, Complex) else like, 1, result), result)


@_complex("_conj _conj_physical conj_physical")
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


@_complex("abs")
def modulus(z: Complex) -> Value:
    return hypot(z.real, z.imag)


@_complex("linalg_vector_norm")
def norm(z: Complex, *settings: Any, result: DType, **_: Any) -> Value:
    return vector_norm(modulus(z), *settings, result=result)


@_complex("angle")
def angle(z: Complex) -> Value:
    return atan2(z.imag, z.real)


@_complex("sgn")
def direction(z: Complex) -> Complex:
    size = modulus(z)
    return z.map(lambda part: ops.where(ops.equal(size, 0), 0, part / size))


@_complex("exp")
def exp(z: Complex) -> Complex:
    return polar(ops.exp(z.real), z.imag)


@_complex("log")
def log(z: Complex) -> Complex:
    return Complex(ops.log(modulus(z)), angle(z))


@_complex("pow.Tensor_Scalar")
def power(z: Complex, exponent: Any, *, result: DType) -> Complex:
    if isinstance(exponent, complex):
        return exp(multiply(log(z), exponent, result=result))
    return multiply(z, z, result=result) if exponent == 2 else polar(modulus(z) ** exponent, angle(z) * exponent)


@_complex("sqrt")
def square_root(z: Complex) -> Complex:
    return polar(ops.sqrt(modulus(z)), angle(z) * 0.5)


def _product(real_product: Callable[..., Value], factors: Sequence[Any], dtype: DType) -> Complex:
    """The sum of a term for each way to choose one part of every factor. A real factor has only one part."""

    def parts(x: Any) -> list[Value]:
        z = _as_complex(x, dtype)
        return [z.real, z.imag] if isinstance(x, Complex | complex) else [z.real]

    terms: tuple[list[Value], list[Value]] = [], []
    for choice in itertools.product(*(enumerate(parts(x)) for x in factors)):
        turns, term = sum(number for number, _ in choice), real_product(*(part for _, part in choice))
        # The term is multiplied by i to the power of `turns`.
        terms[turns % 2].append(term if turns % 4 < 2 else -term)
    return Complex(*(functools.reduce(operator.add, each) for each in terms))


@_complex("mul")
def multiply(a: Any, b: Any, *, result: DType) -> Complex:
    return _product(operator.mul, [a, b], result)


@_complex("mm bmm mv dot matmul")
def matrix_product(a: Complex, b: Complex, *, result: DType) -> Complex:
    return _product(functools.partial(matmul, result=result), [a, b], result)


@_complex("linear")
def dense(x: Complex, weights: Complex, bias: Complex | None = None, *, result: DType) -> Complex:
    y = _product(linear, [x, weights], result)
    return y if bias is None else Complex(y.real + bias.real, y.imag + bias.imag)


@_complex("einsum")
def contract(equation: str, operands: Sequence[Any], *, path: object = None, result: DType) -> Complex:
    return _product(lambda *parts: einsum(equation, parts, result=result), operands, result)


@_complex("div.Tensor div.Scalar")
def divide(a: Any, b: Any, *, result: DType) -> Complex:
    if not isinstance(b, Complex | complex):
        return _as_complex(a, result).map(lambda part: part / typed(b, result))
    # Twice by the modulus, since its square may overflow.
    divisor = _as_complex(b, result)
    size = modulus(divisor)
    turned = multiply(a, conjugate(divisor).map(lambda part: part / size), result=result)
    return turned.map(lambda part: part / size)


@_complex("reciprocal")
def reciprocal(z: Complex, *, result: DType) -> Complex:
    return divide(1, z, result=result)
