"""The variant of a model that suits this processor, ready to call."""

from dataclasses import dataclass

import numpy as np

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import FileError
from graphkiln.format.description import Package, Variant
from graphkiln.runtime import native


@dataclass(frozen=True)
class Loaded:
    package: Package
    variant: Variant
    code: native.Code
    weight_table: Array


def load_variant(package: Package, origin: str) -> Loaded:
    """Map the most demanding variant that this machine can run."""
    flags = native.processor_flags()
    candidates = sorted(zip(package.description.variants, package.images), key=lambda pair: -len(pair[0].features))
    for variant, image in candidates:
        if not (missing := [feature for feature in variant.features if feature not in flags]):
            table = np.array([native.address_of(weight) for weight in package.weights], np.int64)
            return Loaded(package, variant, native.Code(image), table)
    raise FileError(
        f"{origin} was compiled for {variant.target}, and this processor lacks {', '.join(missing)}. "
        "Compile it again on this machine, or for a target that this processor supports."
    )
