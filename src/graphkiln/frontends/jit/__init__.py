"""Graphs written in Python: arrays that record what NumPy is asked to do with them."""

from graphkiln.frontends.jit.array import Traced
from graphkiln.frontends.jit.builder import Graph, import_graph
