"""Order, streams and memory."""

from graphkiln.plan.memory import Plan, assign_memory
from graphkiln.plan.program import Buffer, Kernel, Launch, Program, Switch, Task, While, launches

__all__ = ["Buffer", "Kernel", "Launch", "Plan", "Program", "Switch", "Task", "While", "assign_memory", "launches"]
