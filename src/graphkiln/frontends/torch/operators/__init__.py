"""The adapters of ATen operators. Importing this fills the registry."""

from graphkiln.frontends.torch.operators import (
    activations,
    arithmetic,
    convolution,
    creation,
    embeddings,
    indexing,
    losses,
    norms,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    special,
    strides,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "creation",
    "embeddings",
    "indexing",
    "losses",
    "norms",
    "pooling",
    "products",
    "recurrent",
    "reductions",
    "resampling",
    "special",
    "strides",
    "views",
]
