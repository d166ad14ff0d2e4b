"""A model's inputs and outputs as its callers see them, which are not always the tensors of its generated code."""

from collections.abc import Sequence
from dataclasses import replace

from graphkiln.base.dtypes import STRING
from graphkiln.format import images
from graphkiln.format.description import Container, Description, Port


def fed_ports(description: Description) -> tuple[Port, ...]:
    """All but those for the settings of images, which come with their frames."""
    hidden = {images.settings_name(port.original.name) for port in description.images}
    return tuple(port for port in description.inputs if port.name not in hidden)


def public_inputs(description: Description) -> tuple[Port, ...]:
    return _outer(description.border.inputs, description.inputs) if description.border else fed_ports(description)


def public_outputs(description: Description) -> tuple[Port, ...]:
    return _outer(description.border.outputs, description.outputs) if description.border else description.outputs


def _outer(containers: Sequence[Container], ports: Sequence[Port]) -> tuple[Port, ...]:
    """What is no tensor counts as one object, as a string does."""
    named = {port.name: port for port in ports}
    inner = (named.get(x.ports[-1]) if x.kind == "tensor" else None for x in containers)
    return tuple(replace(port or Port("", STRING, ()), name=x.name) for x, port in zip(containers, inner))
