"""Tell when the integral over the latents is too rough to trust."""

import numpy as np

from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.em_objective import EMObjective

TOLERABLE = 0.05
"""In nats, over all units."""
FAR, FURTHER, FALL = 3.0, 4.0, 0.3
"""A logarithm this far above its prior's is tested. At a real optimum, a spread so many times as
large costs more nats than this."""


def unresolved(objective: EMObjective, x: np.ndarray) -> str | None:
    """What to tell the user if the likelihood at `x` cannot be trusted."""
    names = " and ".join(repr(effect.name) for effect in objective.problem.effects)
    if spreads := infinite_spreads(objective, x):
        return (
            f"There is no finite estimate of {' and '.join(spreads)}: the likelihood rises to a "
            f"limit as the spread of {names} grows, as when an outcome never varies in a group. "
            'Use a proper prior with objective="map", or model one outcome for each group.'
        )
    if (error := objective.marginal.integration_error(x)) <= TOLERABLE * objective.weight_scale:
        return None
    return (
        f"The integral over {names} did not settle: the log-likelihood may be off by {error:.2g}. "
        'The density has a jump, a kink or a very heavy tail in them; try e_step="sampled".'
    )


def infinite_spreads(objective: EMObjective, x: np.ndarray) -> list[str]:
    """The scales that lie far out, if the objective stays level as they grow further.

    The locations may have to grow with them.
    """
    if not objective.problem.effects:
        return []
    space = objective.space
    u, typical = space.unconstrain(np.stack([x, objective.model_graph.typical]))
    far = objective.log_scales & (np.abs(u - typical) > FAR)
    far[coordinates_of(space, objective.smoothness.shapes)] = False
    # So wide a prior makes each unit's integrand a step, on which no rule quite settles.
    if not (far.any() and (error := objective.marginal.integration_error(x))):
        return []
    for at in np.flatnonzero(far & (u < typical)):  # A precision, or else a spread that vanishes.
        back = np.where(np.arange(space.size) == at, typical, u)
        far[at] = objective.marginal.integration_error(space.constrain(back)) < error / 100
    wider = u + far * np.sign(u - typical) * np.log(FURTHER)
    shifted = np.where((space.scale == TransformKind.IDENTITY) & ~far, FURTHER * u, wider)
    here, *there = objective.logps(np.stack([u, wider, shifted]))
    is_level = max(there) > here - FALL * objective.weight_scale
    return [space.layout.label(place) for place in space.places[far]] if is_level else []
