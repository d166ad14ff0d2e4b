"""Names for the flattened inputs and outputs of an exported program."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.export import ExportedProgram

Path = tuple[int | str, ...]


def _keys(tree: Any) -> Sequence[int | str]:
    """What a container calls its items. Each kind of container keeps that in its own way."""
    context = tree.context
    for keys in (getattr(context, "_fields", None), context, *(context if isinstance(context, list) else ())):
        if isinstance(keys, list | tuple) and len(keys) == tree.num_children and all(isinstance(k, str) for k in keys):
            return keys
    return range(tree.num_children)


def _paths(tree: Any, path: Path = ()) -> Iterator[Path]:
    if tree.is_leaf():
        yield path
    for key, child in zip(_keys(tree), tree.children()):
        yield from _paths(child, (*path, key))


def _join(path: Path) -> str:
    return "_".join(map(str, path))


def _distinct(names: list[str], otherwise: list[str]) -> list[str]:
    return names if len(set(names)) == len(names) == len(otherwise) else otherwise


def input_names(program: ExportedProgram, placeholders: list[str]) -> list[str]:
    """The arguments of `forward`, as it spells them, with the keys that lead to each tensor in a container."""
    signature = program.module_call_graph[0].signature
    if signature is None or not signature.forward_arg_names:
        return placeholders
    args, kwargs = signature.in_spec.children()
    positional = [path for name, x in zip(signature.forward_arg_names, args.children()) for path in _paths(x, (name,))]
    return _distinct([_join(path) for path in (*positional, *_paths(kwargs))], placeholders)


def output_names(program: ExportedProgram) -> list[str]:
    paths = list(_paths(program.call_spec.out_spec))
    numbered = [f"output{n}" for n in range(len(paths))]
    keyed = [_join(p if isinstance(p[0], str) else (f"output{p[0]}", *p[1:])) if p else "output0" for p in paths]
    return _distinct(keyed, numbered)
