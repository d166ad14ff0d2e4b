"""The masks of dropout."""

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F64, U32
from graphkiln.graph import Type, Value
from graphkiln.graph.ir import Operand
from graphkiln.ops.math.randomness import Uniform
from graphkiln.ops.primitives.core import apply
from graphkiln.ops.primitives.elementwise import cast, lift, shift_right
from graphkiln.ops.primitives.views import iota, narrow, squeeze
from graphkiln.symbolic import Shape

# The shifts and factors of the 32-bit hash "lowbias32" (Wellons, 2018).
_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B))


def keep_mask(shape: Shape, keep: Operand, key: Value, seed: int = 0) -> Value:
    """Bools, each true with the chance `keep`. They are a hash of their position, and so fuse with what reads them."""
    salts = cast(apply(Uniform(Type(F64, (2,)), seed), key) * 2.0**32, U32)
    bits = cast(iota(shape, lambda *i: sym.flatten(i, shape)), U32)
    for number in range(2):
        bits ^= squeeze(narrow(salts, 0, number, 1), [0])
        for shift, factor in _ROUNDS:
            bits = (bits ^ shift_right(bits, shift)) * factor
    # The top 31 bits, so that a chance of 1 has a limit that fits.
    return shift_right(bits, 1) < cast(cast(lift(keep, F64), F64) * 2.0**31, U32)
