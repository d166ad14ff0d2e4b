"""Modules import each other in one direction, and none needs another to have been imported first."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp


def test_no_module_is_in_an_import_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("graphkiln", cache_dir=None)
    TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in graph.modules}).prepare()


def test_tables_are_whole_whatever_was_imported_before():
    script = """
from graphkiln.base.dtypes import F32
from graphkiln.graph import parameter
assert (parameter("x", F32, [2]) + 1).op.label == "add"

import graphkiln.frontends.mindir.operators.in_place
from graphkiln.frontends.mindir.registry import mindir_op
assert mindir_op.find("InplaceReLU") and mindir_op.find("Conv2D")

from graphkiln.frontends.onnx.registry import operator_table
assert ("", "Conv") in operator_table()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
