"""Elementary functions of float32 and float64 registers with any number of lanes.

None calls a library, and only `fmod` branches. NaN passes through, except where C's `pow` says otherwise.
The error bounds in the docstrings are tested; an ulp is the spacing of the type at the exact result.
"""

from graphkiln.kernel.maths.exponential import exp, exp_nonpositive, expm1, gelu_tanh, sigmoid, tanh
from graphkiln.kernel.maths.gaussian import erf, gelu
from graphkiln.kernel.maths.logarithm import log, log1p, power
from graphkiln.kernel.maths.periodic import atan, cos, fmod, sin
