"""The memory planner as a tool of its own, for buffers listed in minimalloc's CSV."""

from graphkiln.tools.buffers.planner import check_buffers, plan_buffers
from graphkiln.tools.buffers.result import BufferPlan
