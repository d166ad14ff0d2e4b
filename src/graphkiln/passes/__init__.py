"""Graph rewrites that hold for every target."""

from graphkiln.passes.folding import fold_scales
from graphkiln.passes.halves import widen_halves
from graphkiln.passes.inputs import set_input_layouts
from graphkiln.passes.layout import propagate_layouts
from graphkiln.passes.projections import join_projections
from graphkiln.passes.quantised import multiply_codes
from graphkiln.passes.recognise import decompose, recognise
from graphkiln.passes.rewrite import rewrite
from graphkiln.passes.settle import settle_views
from graphkiln.passes.simplify import simplify

__all__ = [
    "decompose",
    "fold_scales",
    "join_projections",
    "multiply_codes",
    "propagate_layouts",
    "recognise",
    "rewrite",
    "set_input_layouts",
    "settle_views",
    "simplify",
    "widen_halves",
]
