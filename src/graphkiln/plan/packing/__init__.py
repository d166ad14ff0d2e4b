"""Give each block an offset in one arena, as low as the budget can find. `solver` tells the method."""

from graphkiln.plan.packing.problem import Block, Piece, Problem
from graphkiln.plan.packing.solver import COMPILE_STEPS, Solution, lower_bound, solve
