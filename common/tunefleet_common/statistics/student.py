"""A quantile of Student's t without SciPy, which would add 150 MB to the light client for this one number."""

import math

import numpy

_NODES, _WEIGHTS = numpy.polynomial.legendre.leggauss(64)
_NEWTON_STEPS = 20


def t_quantile(freedom: float, chance: float) -> float:
    """The value that t stays below with this chance, which must lie between 0.5 and 0.999.

    With t = sqrt(freedom) * sinh(u), the density of u is smooth and falls from 0 on. So Gauss's rule integrates it
    closely, and Newton's method approaches the answer from below.
    """
    peak = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    u = 0.0
    for _ in range(_NEWTON_STEPS):
        below = 0.5 + peak * u / 2 * float(_WEIGHTS @ numpy.cosh((_NODES + 1) * u / 2) ** -freedom)
        u += (chance - below) / (peak * math.cosh(u) ** -freedom)
    return math.sqrt(freedom) * math.sinh(u)
