"""Where a narrow precision loses accuracy."""

from dataclasses import dataclass

from graphkiln.tools.accuracy import relative_error
from graphkiln.tools.verify.anatomy import is_fixed
from graphkiln.tools.verify.search import Trial


@dataclass(frozen=True)
class Loss:
    """The error of a node's results, and how much more that is than the error of what it was given."""

    node: str
    operator: str
    error: float
    added: float


def find_losses(trial: Trial) -> tuple[Loss, ...]:
    """The nodes that add to the error, the worst first, from one run with every tensor as an output."""
    anatomy = trial.anatomy
    names = [
        name for name, x in anatomy.values.items() if x.dtype.is_float and not is_fixed(x) and name in trial.arrays
    ]
    results = trial.run(anatomy.piece((), names)) if names else {}
    errors = {name: relative_error(x, trial.arrays[name]) for name, x in results.items()}
    losses = []
    for node in anatomy.nodes:
        before, after = (max((errors.get(name, 0.0) for name in xs), default=0.0) for xs in (node.reads, node.results))
        if after > before:
            losses.append(Loss(node.name, node.operator, after, after - before))
    return tuple(sorted(losses, key=lambda loss: -loss.added))
