"""What the stages are told of the options, and what the caller is told of the stages."""

from collections.abc import Sequence

from graphkiln import plan
from graphkiln.base.errors import OptionError, suggest
from graphkiln.compiler.options import STAGES, Options
from graphkiln.format.description import Port

_PRECISIONS = ("f32", "bf16", "int16")


def check_options(options: Options) -> None:
    """Those of the later stages, so that a mistake in them costs no wait."""
    if options.precision not in _PRECISIONS:
        raise OptionError(f"there is no precision {options.precision!r}. {suggest(options.precision, _PRECISIONS)}")
    for_the_planner(options)


def announce(stage: str, options: Options) -> None:
    if options.progress is not None:
        options.progress(stage, STAGES.index(stage), len(STAGES))


def for_the_planner(options: Options, inputs: Sequence[Port] = ()) -> plan.Options:
    return plan.Options(
        streams=options.streams,
        priority=options.priority,
        memory_limit=options.memory_limit,
        reuse_memory=options.reuse_memory,
        no_reuse=options.no_reuse,
        pools=options.pools or {},
        pins=options.pins or {},
        donated=[number for number, port in enumerate(inputs) if port.donated],
        borrow_outputs=options.borrow_outputs,
    )
