"""Names that would break out of a page, a picture, a table or a folder if they were not kept as text."""

from oracle import normal

from graphkiln import ops
from graphkiln import symbolic as sym
from graphkiln.base.dtypes import F32
from graphkiln.graph import Graph, label_new_nodes, parameter

NAMES = [
    "</script><script>window.hacked=1</script>",
    "<img src=x onerror=window.hacked=1>",
    "<!--<script>",
    "a\"'`${b}$data\\&amp;]]>",
    "line\u2028break\u202e",
    "\0\x1b[2J\r\n\x7f",
    "\ud800 lone \udfff",
    "__proto__",
    "constructor",
    "../../=1+1",
    "名前 😀",
    "long" * 50_000,
]


def hostile_graph():
    """A chain with a kernel for each name. Its input and its output have such names too."""
    y = x = parameter(NAMES[1], F32, [sym.symbol(NAMES[2]), 16])
    for number, name in enumerate(NAMES):
        label_new_nodes([y := ops.matmul(y, ops.constant(normal(16, 16, seed=number)))], name)
    return Graph((x,), (y,), (NAMES[0],))
