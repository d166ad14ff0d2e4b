"""Order, streams and memory."""

from graphkiln.plan.memory import Plan
from graphkiln.plan.options import Options
from graphkiln.plan.planner import make_plan, prepare
from graphkiln.plan.program import Buffer, Kernel, Launch, Program, Switch, Task, While, Work, launches
