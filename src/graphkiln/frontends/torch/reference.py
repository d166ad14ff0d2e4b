"""An exported program as PyTorch itself runs it, to check a compiled one against."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import fx
from torch.export.graph_signature import InputKind, OutputKind

from graphkiln.base.dtypes import Array
from graphkiln.base.errors import RunError
from graphkiln.frontends.common.signature import Signature
from graphkiln.frontends.torch.names import output_names
from graphkiln.frontends.torch.programs import example_inputs, make_functional, stored_tensors
from graphkiln.frontends.torch.reader import read_program
from graphkiln.frontends.torch.tensors import to_array, to_tensor


def evaluate_program(path: Path, feed: Mapping[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
    """The outputs by name, and the tensor of each node."""
    source = read_program(path)
    program, given = make_functional(source, Signature({name: x.shape for name, x in feed.items()})), []
    for name, example in example_inputs(source).items():
        is_tensor = isinstance(example, torch.Tensor)
        given.append(to_tensor(feed[name].copy()) if is_tensor else feed[name].item() if name in feed else example)
    specs, stored, inputs = program.graph_signature, stored_tensors(program), iter(given)
    arguments = [next(inputs) if x.kind is InputKind.USER_INPUT else stored[str(x.target)] for x in specs.input_specs]
    interpreter = fx.Interpreter(program.graph_module, garbage_collect_values=False)
    try:
        with torch.no_grad():
            results = interpreter.run(*arguments)
    except Exception as error:  # PyTorch has no one class for these.
        reason = str(error).strip().partition("\n")[0]
        raise RunError(f"PyTorch cannot run the program: {reason}") from error
    own = [x for spec, x in zip(specs.output_specs, results) if spec.kind is OutputKind.USER_OUTPUT]
    named = ((name, x) for name, x in zip(output_names(source), own) if not isinstance(x, str | None))
    tensors = {
        node.name: to_array(x)
        for node, x in interpreter.env.items()
        if isinstance(x, torch.Tensor) and not x.is_complex()
    }
    return {name: to_array(torch.as_tensor(x)) for name, x in named}, tensors
