"""A whole training step as one graph. PyTorch's autograd is traced for the backward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree as pytree

from graphkiln import ops
from graphkiln.base.errors import KilnError, ModelError, OptionError, within
from graphkiln.frontends.signature import Declared, Signature, bind_inputs
from graphkiln.frontends.torch.complexes import Complex, constant_of
from graphkiln.frontends.torch.interpreter import Context, decompositions, interpret, refuse_unsupported
from graphkiln.frontends.torch.optimisers import apply_gradients, check_optimiser, clip_by_norm
from graphkiln.frontends.torch.tensors import check_tensor, element_type, to_array, to_tensor
from graphkiln.graph import Graph, Parameter, Value, label_new_nodes
from graphkiln.ops.collectives import all_reduce
from graphkiln.ops.state import State


@dataclass(frozen=True)
class _Trace:
    """A graph from (*the module's tensors, *the batch) to (loss, *new buffers, *gradients)."""

    graph: fx.GraphModule
    buffers: list[str]
    # The parameters that the loss depends on, in the order in which their gradients are made.
    trained: list[str]


def import_step(
    module: Any, loss: Any, optimizer: Any, example: Any, seed: int, data_parallel: bool, max_grad_norm: float | None
) -> Graph:
    if not isinstance(module, torch.nn.Module):
        raise OptionError(f"compile_training takes a torch.nn.Module, not {type(module).__name__}")
    if not callable(loss):
        raise OptionError(f"loss must be a function of (output, target), not {type(loss).__name__}")
    check_optimiser(optimizer)
    tensors = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    for name, tensor in tensors.items():
        with within(f"the module's {name!r}"):
            check_tensor(tensor)
    names, (batch, layout) = {id(tensor): name for name, tensor in tensors.items()}, _flatten(example)
    optimised = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if strangers := sum(id(parameter) not in names for parameter in optimised):
        raise OptionError(f"the optimizer has {strangers} parameters that are not the module's. Build it from those.")
    trace = _trace(module, loss, tensors, [names[id(p)] for p in optimised if p.requires_grad], batch, layout)
    refuse_unsupported(trace.graph)

    state, scope = State(), ops.Scope()
    values = _declare(module, tensors, trace.buffers, state)
    inputs = bind_inputs([Declared(n, element_type(x.dtype), tuple(x.shape)) for n, x in batch.items()], Signature())
    for name, x in inputs.items():
        label_new_nodes([x], name)
    context = Context(scope, state, seed)
    result, *rest = interpret(trace.graph, [*values, *inputs.values()], context)
    for name, value in zip(trace.buffers, rest):
        state[name] = value
    found: Sequence[Value] = rest[len(trace.buffers) :]
    if data_parallel:
        result, *found = all_reduce([result, *found])
        label_new_nodes([result, *found], "all_reduce")
    gradients = dict(zip(trace.trained, found, strict=True))
    apply_gradients(optimizer, names, clip_by_norm(gradients, max_grad_norm) if max_grad_norm else gradients, state)
    parameters = tuple(x for x in inputs.values() if isinstance(x.op, Parameter))
    graph = Graph(parameters, (result,), ("loss",), measures=tuple(scope.measures))
    return context.provenance.attach(state.close(graph))


def _flatten(example: Any) -> tuple[dict[str, torch.Tensor], pytree.TreeSpec]:
    """The tensors of a batch by name, as "input", "target", or "input.mask" for one inside a tuple or dict."""
    if not isinstance(example, list | tuple) or len(example) != 2:
        raise OptionError(f"example must be a pair (input, target), not {type(example).__name__}")
    leaves, layout = pytree.tree_flatten_with_path(dict(zip(("input", "target"), example)))
    batch = {}
    for path, leaf in leaves:
        name = ".".join(str(step).strip(".[]'") for step in path)
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            raise OptionError(f"the example's {name} must be a tensor or an array, not {type(leaf).__name__}")
        with within(f"the example's {name}"):
            batch[name] = to_tensor(np.array(to_array(leaf) if isinstance(leaf, torch.Tensor) else leaf, order="C"))
    return batch, layout


def _declare(
    module: torch.nn.Module, tensors: Mapping[str, Any], changed: Sequence[str], state: State
) -> list[Value | Complex]:
    """A variable for each entry of the state dict and each buffer that changes, and a constant for the others."""
    saved, first_names = module.state_dict(keep_vars=True), {id(tensor): name for name, tensor in tensors.items()}
    values = [
        state.declare(name, to_array(x)) if name in saved or name in changed else constant_of(x)
        for name, x in tensors.items()
    ]
    for name, x in saved.items():
        if name not in tensors and first_names.get(id(x), "") in state:
            state.alias(name, first_names[id(x)])
    return values


def _trace(
    module: torch.nn.Module,
    loss: Callable[..., Any],
    tensors: Mapping[str, torch.Tensor],
    wanted: Sequence[str],
    batch: Mapping[str, torch.Tensor],
    layout: pytree.TreeSpec,
) -> _Trace:
    buffers, reached = [name for name, _ in module.named_buffers()], list[str]()

    def step(*flat: torch.Tensor) -> list[torch.Tensor]:
        own = {name: x.detach().requires_grad_() if name in wanted else x for name, x in zip(tensors, flat)}
        own |= {name: own[name].clone() for name in buffers}
        given = pytree.tree_unflatten([x.clone() for x in flat[len(tensors) :]], layout)
        x = given["input"]
        args, kwargs = ((), x) if isinstance(x, dict) else (tuple(x) if isinstance(x, list | tuple) else (x,), {})
        value = loss(torch.func.functional_call(module, own, args, kwargs), given["target"])
        if not isinstance(value, torch.Tensor) or value.numel() != 1:
            kind = f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
            raise OptionError(f"the loss must be a tensor with one element, not {kind}")
        if not value.requires_grad:
            raise OptionError("the loss does not depend on any parameter that the optimizer trains")
        gradients = dict(zip(wanted, torch.autograd.grad(value, [own[name] for name in wanted], allow_unused=True)))
        reached[:] = [name for name, gradient in gradients.items() if gradient is not None]
        return [value.reshape(()), *(own[name] for name in buffers), *(gradients[name] for name in reached)]

    # Attributes are put back afterwards: a forward pass may keep tensors in them, which are the tracer's stand-ins.
    attributes = [(part, dict(vars(part))) for part in module.modules()]
    try:
        for part in module.modules():
            if isinstance(part, _BatchNorm) and part.momentum is None and part.training and part.track_running_stats:
                _average_in_the_graph(part)
        with torch.inference_mode(False), torch.enable_grad(), enable_python_dispatcher():
            tracer = make_fx(dispatch_functionalize(step), decompositions(), "fake", _allow_non_fake_inputs=True)
            graph = tracer(*(x.detach() for x in tensors.values()), *batch.values())
    except KilnError:
        raise
    except Exception as error:
        raise ModelError(f"PyTorch cannot trace a training step of this module: {error}") from error
    finally:
        for part, before in attributes:
            vars(part).clear()
            vars(part).update(before)
    return _tidy(graph, buffers, reached)


def _average_in_the_graph(layer: Any) -> None:
    """With no momentum, a batch norm reads its count of batches as a Python number, which cannot be traced.

    So it runs with a momentum of 1, which gives the batch's own statistics, and those join the average afterwards.
    """
    forward, names = layer.forward, ("running_mean", "running_var")

    def averaging(*args: Any, **kwargs: Any) -> Any:
        averages = {name: layer._buffers[name] for name in names}
        layer._buffers.update({name: torch.zeros_like(x) for name, x in averages.items()})
        result = forward(*args, **kwargs)
        for name, x in averages.items():
            layer._buffers[name] = x.add_((layer._buffers[name] - x) / layer.num_batches_tracked)
        return result

    layer.momentum, layer.forward = 1.0, averaging


def _tidy(module: fx.GraphModule, buffers: Sequence[str], trained: Sequence[str]) -> _Trace:
    """Drop the buffers that did not change, and sort the gradients."""
    output, position = module.graph.output_node(), {node: n for n, node in enumerate(module.graph.nodes)}
    results: Any = output.args[0]
    loss, *rest = results
    changed = {
        name: node
        for name, node in zip(buffers, rest)
        if node.target is not torch.ops.aten.clone.default or node.args[0].op != "placeholder"
    }
    gradients = dict(sorted(zip(trained, rest[len(buffers) :]), key=lambda pair: position[pair[1]]))
    output.args = ([loss, *changed.values(), *gradients.values()],)
    module.graph.eliminate_dead_code()
    return _Trace(module, list(changed), list(gradients))
