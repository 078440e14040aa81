"""Find the length-scales of processes, and the values that the data's distances suggest."""

import numpy as np
from pytensor.graph.traversal import truncated_graph_inputs

from pymc_em.model.reading.magnitudes import find_magnitudes
from pymc_em.optimize.em_objective import EMObjective

LENGTHS = np.exp(np.arange(-3.5, 2.1, 0.5))
"""As multiples of the size that the distances in the data suggest."""
MOST_LENGTHS = 40


def length_grids(objective: EMObjective) -> dict[int, np.ndarray]:
    """By coordinate, some rising values of each length-scale. The rates of curves are none."""
    space, graph = objective.space, objective.model_graph
    joint = {term.name for term in objective.problem.terms if term.draw_size > 1}
    logps = [factor.logp for factor in graph.curves if factor.name in joint]
    if objective.problem.effects and not graph.curves:
        latents = [v.value for v in graph.latents]
        logps = truncated_graph_inputs([factor.logp for factor in graph.factors], latents)
    if not logps:
        return {}
    found = find_magnitudes(logps, space.layout, centred=True)
    x = np.multiply.outer(LENGTHS, found.sizes)
    grid = space.unconstrain(np.where(found.log_bases > 0, np.log(x) / found.log_bases, x)).T
    is_positive = (found.log_bases > 0)[space.places] | space.unitless & (space.origin == 0)
    lengths = np.flatnonzero(found.is_inner[space.places] & is_positive & np.isfinite(grid).any(1))
    return {at: grid[at, np.isfinite(grid[at])] for at in lengths[:MOST_LENGTHS]}
