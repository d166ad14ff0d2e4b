"""Made-up inputs, for timing a model when none are given."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphkiln import symbolic as sym
from graphkiln.base.dtypes import Array
from graphkiln.base.errors import OptionError, suggest
from graphkiln.runtime.model import Model


def sample_feed(
    model: Model,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int | tuple[int, int]] | None = None,
) -> dict[str, Array]:
    """Random floats, and ones for the rest: 1 is a valid index, a valid divisor and an open mask.

    A symbol that neither `shapes` nor `dims` fixes takes its upper bound, or else 1.
    """
    ports = {port.name: port for port in model._package.description.inputs if not port.default}
    symbols = sym.symbols(*(size for port in ports.values() for size in port.shape))
    sizes = {s.name: s.high if isinstance(s.high, int) else max(s.low or 0, 1) for s in symbols}
    for name, size in (dims or {}).items():
        if name not in sizes:
            raise OptionError(f"the model has no free size {name!r}. {suggest(name, sorted(sizes))}")
        sizes[name] = size if isinstance(size, int) else size[1]
    for name, shape in (shapes or {}).items():
        if name not in ports:
            raise OptionError(f"the model has no input {name!r}. {suggest(name, ports)}")
        declared = ports[name].shape
        if len(shape) != len(declared) or any(isinstance(a, int) and a != b for a, b in zip(declared, shape)):
            raise OptionError(f"input {name!r} has the shape {list(declared)}, so it cannot be {list(shape)}")
        sizes |= {s.name: n for size, n in zip(declared, shape) if isinstance(n, int) for s in sym.symbols(size)}

    random, feed = np.random.default_rng(0), {}
    for name, port in ports.items():
        extents = [sym.evaluate(size, sizes) for size in port.shape]
        try:
            values = random.standard_normal(extents, np.float32) if port.dtype.is_float else np.ones(extents, bool)
            feed[name] = np.asarray(values, port.dtype.numpy)
        except (MemoryError, ValueError) as error:
            raise OptionError(f"input {name!r} does not fit in memory with the shape {extents}") from error
    return feed
