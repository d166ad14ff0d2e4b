"""Order, streams and memory."""

from graphkiln.plan.memory import Plan
from graphkiln.plan.options import Options
from graphkiln.plan.planner import make_plan
from graphkiln.plan.program import Buffer, Kernel, Launch, Program, Switch, Task, While, launches

__all__ = [
    "Buffer",
    "Kernel",
    "Launch",
    "Options",
    "Plan",
    "Program",
    "Switch",
    "Task",
    "While",
    "launches",
    "make_plan",
]
