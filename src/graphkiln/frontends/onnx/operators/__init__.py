"""The translation of each operator into ops. Importing a module registers its operators."""

from graphkiln.frontends.onnx.operators import (
    activations,
    arithmetic,
    attention,
    indexing,
    losses,
    microsoft_attention,
    microsoft_layers,
    nn,
    randomness,
    recurrent,
    reductions,
    scattering,
    selection,
    shapes,
    windows,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "indexing",
    "losses",
    "microsoft_attention",
    "microsoft_layers",
    "nn",
    "randomness",
    "recurrent",
    "reductions",
    "scattering",
    "selection",
    "shapes",
    "windows",
]
