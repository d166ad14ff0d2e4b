"""A model's graphs in Graphviz's language."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from graphkiln.base.text import visible
from graphkiln.runtime.core.model import Model
from graphkiln.runtime.platform.files import make_folder, write_atomically
from graphkiln.tools.graphs import Diagram, Vertex, diagrams

_STYLES = {
    "input": 'shape=ellipse fillcolor="#d5e8d4"',
    "output": 'shape=ellipse fillcolor="#f8cecc"',
    "variable": 'shape=cylinder fillcolor="#fff2cc"',
    "weight": 'shape=note fillcolor="#f5f5f5"',
    "kernel": 'shape=box fillcolor="#dae8fc"',
    "host": 'shape=box fillcolor="#e1d5e7"',
    "control": 'shape=diamond fillcolor="#ffe6cc"',
}
_MOST_LINES, _LONGEST_LINE = 8, 120
# Graphviz reads escapes and HTML entities inside quotes.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def dot_paths(folder: Path) -> list[Path]:
    return [folder / f"{name}.dot" for name in ("main", "init", "checkpoint", "broadcast")]


def write_dot(model: Model, folder: Path) -> list[Path]:
    """Write a file for each graph, and give their paths."""
    make_folder(folder)
    for path, diagram in zip(paths := dot_paths(folder), diagrams(model), strict=True):
        with write_atomically(path) as file:
            file.write(to_dot(diagram).encode())
    return paths


def to_dot(diagram: Diagram) -> str:
    title = diagram.name if diagram.vertices else f"{diagram.name}: this model has no variables"
    lines = [
        f"label={_quote(title)} labelloc=t fontname=Helvetica rankdir={'TB' if diagram.name == 'main' else 'LR'}",
        "node [style=filled fontname=Helvetica fontsize=11]",
        "edge [fontname=Helvetica fontsize=9]",
        *_nested(diagram.vertices, 0),
    ]
    for edge in diagram.edges:
        style = " style=dashed constraint=false" * edge.carried
        lines.append(f"{_quote(edge.source)} -> {_quote(edge.target)} [label={_quote(edge.label)}{style}]")
    return "\n".join([f"digraph {diagram.name} {{", *(f"  {line}" for line in lines), "}\n"])


def _nested(vertices: Sequence[Vertex], depth: int) -> Iterator[str]:
    for vertex in (vertex for vertex in vertices if len(vertex.within) == depth):
        shown, hidden = vertex.details[:_MOST_LINES], len(vertex.details) - _MOST_LINES
        label = _quote(vertex.title, *shown, *[f"and {hidden} more"] * (hidden > 0))
        yield f"{_quote(vertex.key)} [label={label} {_STYLES[vertex.role]}]"
    for block in dict.fromkeys(vertex.within[depth] for vertex in vertices if len(vertex.within) > depth):
        yield f"subgraph cluster_{block.number}_{block.arm or 0} {{"
        yield f"  label={_quote('loop' if block.arm is None else f'arm {block.arm}')} style=rounded"
        inside = [vertex for vertex in vertices if vertex.within[depth : depth + 1] == (block,)]
        yield from (f"  {line}" for line in _nested(inside, depth + 1))
        yield "}"


def _quote(*lines: str) -> str:
    """A string that shows these lines as they are, whatever characters a model's names hold."""
    cut = (line if len(line) <= _LONGEST_LINE else f"...{line[-_LONGEST_LINE:]}" for line in lines)
    return '"' + "\\n".join(visible(line).translate(_ESCAPES) for line in cut) + '"'
