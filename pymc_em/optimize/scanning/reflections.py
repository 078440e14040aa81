"""Give the other sign to a loading near zero, such as that of an item with a reversed key.

In ``a * (ability - b)`` no climb can take `a` through zero, since `b` would have to be infinite.
"""

import numpy as np

from pymc_em.optimize.em_objective import EMObjective

LEAST_BLOCKS, MOST_BLOCKS, MOST_SWEEPS = 3, 8, 6
SMALL = 0.3
"""As a share of the usual loading."""


def reflected(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """Starts in which one block of the M-step is opposite to the usual one, if that raises Q."""
    newton, space, points = objective.m_step.newton, objective.space, []
    if not (newton and objective.problem.effects and objective.marginal.traits.has_q):
        return u[None][:0]
    for blocks in (own for own in newton.blocks if len(own) >= LEAST_BLOCKS and own.shape[1] > 1):
        plain, usual = space.coefficients[blocks], np.median(u[blocks], 0)
        have_sign = plain.all(0) & (np.abs(usual) > np.median(np.abs(u[blocks]), 0) / 2)
        shares = np.where(have_sign & ~objective.locations[blocks], np.abs(u[blocks] / usual), 1)
        for number in np.argsort(shares.min(1))[: np.sum(shares.min(1) < SMALL)][:MOST_BLOCKS]:
            points.append(u.copy())
            points[-1][blocks[number]] = np.where(plain[number], -usual / 2, u[blocks[number]])
    if not points:
        return u[None][:0]
    q = objective.evaluate(space.constrain(u[None])).q
    least = q(u[None]).value[0] + 0.1 * objective.weight_scale
    ends = (
        objective.m_step.maximise(q, own[None], objective.weight_scale / 10, MOST_SWEEPS)
        for own in points
    )
    return np.reshape([end for end in ends if q(end).value[0] > least], (-1, len(u)))
