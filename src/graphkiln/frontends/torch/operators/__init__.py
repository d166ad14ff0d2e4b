"""The adapters of ATen operators. Importing this fills the registry."""

from graphkiln.frontends.torch.operators import (
    activations,
    arithmetic,
    convolution,
    counting,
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
    strides,
    views,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "counting",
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
    "strides",
    "views",
]
