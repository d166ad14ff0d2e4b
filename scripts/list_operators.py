"""Write docs/operators.md from the registry of translations and the standard's function bodies.

It also writes the table of the types that the standard allows for each input.
"""

import json
import re
from itertools import groupby
from pathlib import Path
from textwrap import fill

from onnx import NodeProto, defs

from graphkiln.frontends.mindir.interpreter import STRUCTURAL
from graphkiln.frontends.mindir.registry import mindir_op
from graphkiln.frontends.onnx.functions import has_body
from graphkiln.frontends.onnx.registry import NEWEST_OPSET, find_operator, operator_table
from graphkiln.frontends.onnx.standard import INPUT_TYPES
from graphkiln.frontends.torch.registry import aten_op, complex_op

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
OLDEST_OPSET = 7

INTRODUCTION = f"""\
# Operators

This page lists the operators that graphkiln supports, for [ONNX](#aionnx), [PyTorch](#aten) and [MindSpore](#mindir).
To test a whole model against it, run [`graphkiln check`](commands.md#check). You can
[supply a missing operator yourself](extending.md).

For ONNX it covers opsets {OLDEST_OPSET} to {NEWEST_OPSET} of the default domain. "Translation" means that graphkiln \
has its own
implementation. "Function body" means that it uses the standard's definition in terms of other operators. A model's own
functions are inlined. Any other operator raises an error that names it, and so does an attribute or element type that
a translation does not implement. `tests/frontends/node_failures.txt` lists the standard's test cases that do not pass,
with the reasons.

`python scripts/list_operators.py` writes this page from the source.
"""


ATEN = """\
## ATen

graphkiln translates these PyTorch operators directly. Any other goes through PyTorch's own decomposition, or raises an
error if it has none. That covers all of core ATen. [Some operators](pytorch.md#complex-numbers) take complex numbers.

- Matrix factorisations and solvers, CTC loss, fractional pooling, packed sequences, and the Bessel, polygamma and
  incomplete gamma functions are not supported.
- Random operators follow PyTorch's distributions, but not its sequence of numbers. They take no `torch.Generator`.
- `empty` and its relatives give zeros.
- `as_strided` needs an operand with no gaps or overlaps, and cannot reach outside it.

"""

MINDIR = """\
## MindIR

These are the primitives of MindSpore 2.10 that [the MindIR front end](mindir.md) translates.

"""


def support(domain: str, name: str, opset: int) -> str | None:
    """How one version of a standard operator is imported. None if there is no such version."""
    if not defs.has(name, opset, domain):
        return None
    if find_operator(NodeProto(domain=domain, op_type=name), opset):
        return "translation"
    schema = defs.get_schema(name, opset, domain)
    return None if schema.deprecated else "function body" if has_body(schema) else "refused"


def describe(domain: str, name: str, opsets: range) -> str:
    spans = []
    for how, run in groupby(opsets, lambda opset: support(domain, name, opset)):
        first, *rest = run
        if how:
            spans.append(f"{first}{f'-{rest[-1]}' if rest else ''}: {how}")
    return "; ".join(spans)


def _is_built_in(rule: object) -> bool:
    return ".operators." in rule.__module__ or rule.__module__.startswith(
        ("graphkiln.ops.", "graphkiln.frontends.torch.complexes")
    )


def aten_section() -> str:
    # Operators on sizes, and a user's own, join the registry from elsewhere.
    own = [
        name
        for (name, _), rule in [*aten_op.adapters.items(), *complex_op.adapters.items()]
        if _is_built_in(getattr(rule, "func", rule))
    ]
    names = sorted({name.split(".")[1] for name in own if name.startswith("aten.")}, key=lambda n: (n.lstrip("_"), n))
    return ATEN + fill(", ".join(f"`{name}`" for name in names), 120) + "\n"


def mindir_section() -> str:
    own = {name for (name, _), rule in mindir_op.adapters.items() if _is_built_in(rule)}
    names = sorted(own | set(STRUCTURAL), key=str.lower)
    return MINDIR + fill(", ".join(f"`{name}`" for name in names), 120) + "\n"


def page() -> str:
    newest: dict[str, int] = {}
    standard = set()
    for schema in defs.get_all_schemas_with_history():
        newest[schema.domain] = max(newest.get(schema.domain, 1), schema.since_version)
        standard.add((schema.domain, schema.name))
    lines = [INTRODUCTION]
    for domain, members in groupby(sorted(standard | set(operator_table())), lambda key: key[0]):
        opsets = range(1, newest.get(domain, 1) + 1) if domain else range(OLDEST_OPSET, NEWEST_OPSET + 1)
        rows = {key[1]: describe(*key, opsets) if key in standard else "any: translation" for key in members}
        refused = [name for name, text in rows.items() if "translation" not in text and "body" not in text]
        lines += [f"## {domain or 'ai.onnx'}", ""]
        if len(refused) < len(rows):
            table = [f"| {name} | {text} |" for name, text in rows.items() if name not in refused]
            lines += ["| Operator | Opsets |", "|---|---|", *table, ""]
        if refused:
            lines += [f"Refused: {', '.join(refused)}.", ""]
    return "\n".join([*lines, mindir_section(), aten_section()])


def input_types() -> str:
    """By operator and version, for each input the number of a set of element types."""
    sets: dict[str, int] = {}
    operators: dict[str, dict[int, list[int]]] = {}
    for schema in sorted(defs.get_all_schemas_with_history(), key=lambda x: (x.domain, x.name, x.since_version)):
        # An optional that is known to hold a tensor is just that tensor.
        found = (re.findall(r"^(?:optional\()?tensor\((\w+)", "\n".join(x.types), re.M) for x in schema.inputs)
        numbers = [sets.setdefault(" ".join(sorted(set(names))), len(sets)) for names in found]
        operators.setdefault(f"{schema.domain}.{schema.name}".lstrip("."), {})[schema.since_version] = numbers
    rows = ",\n".join(f'"{name}": {json.dumps(versions)}' for name, versions in operators.items())
    return f'{{"sets": {json.dumps(list(sets), indent=0)},\n"operators": {{\n{rows}\n}}}}\n'


if __name__ == "__main__":
    INPUT_TYPES.write_text(input_types())
    PAGE.write_text(page())
