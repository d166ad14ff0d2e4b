"""The variants of a model that suit this processor, ready to call."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError
from graphkiln.format.description import Package, Variant
from graphkiln.runtime import native


@dataclass(frozen=True)
class Loaded:
    variant: Variant
    code: native.Code
    main: Callable[[int], int]
    weight_table: Array


def load_variants(package: Package, origin: str) -> tuple[Loaded, ...]:
    """Map those of the most demanding target that this machine can run, the most specialised first."""
    flags, variants = native.processor_flags(), package.description.variants
    if not (usable := [variant for variant in variants if flags.issuperset(variant.features)]):
        easiest = min(variants, key=lambda variant: len(variant.features))
        raise FileError(
            f"{origin} was compiled for {easiest.target}, and this processor lacks "
            f"{', '.join(feature for feature in easiest.features if feature not in flags)}. "
            "Compile it again on this machine, or for a target that this processor supports."
        )
    target = max(usable, key=lambda variant: len(variant.features)).target
    table = np.array([native.address_of(weight) for weight in package.weights], np.int64)
    codes = [
        (variant, native.Code(image)) for variant, image in zip(variants, package.images) if variant.target == target
    ]
    codes.sort(key=lambda pair: (-len(pair[0].gears), pair[0].overridable))
    return tuple(Loaded(variant, code, code.function("main", 1), table) for variant, code in codes)
