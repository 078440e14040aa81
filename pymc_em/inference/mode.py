"""The posterior's mode on the unconstrained scale, where its mass is: with the Jacobian."""

from dataclasses import replace

import numpy as np

from pymc_em.estep.contract import is_sampled
from pymc_em.inference.chart import Chart
from pymc_em.inference.curvature import Curvature, find_curvature
from pymc_em.inference.fitted import Fitted
from pymc_em.inference.jacobian import with_jacobian
from pymc_em.search.climbing.climb import Run, climb_from
from pymc_em.search.landscape import Landscape
from pymc_em.settings import Effort


def posterior_mode(fitted: Fitted) -> Curvature:
    """The Gaussian at the mode that lies uphill from the estimate. It keeps ordered transforms."""
    plain, landscape = fitted.analysis.landscape, with_jacobian(fitted.analysis)
    if is_sampled(landscape.e_step):
        return _after_newtons_step(landscape, fitted.x)
    inside = plain.space.natural(plain.off_boundary(plain.space.unconstrained(fitted.x)))
    u = landscape.space.unconstrained(inside)
    u = np.where(np.isfinite(u), u, landscape.space.unconstrained(fitted.x))
    run = climb_from(landscape, np.nan_to_num(u, neginf=-5), Run("fit"), Effort())
    return find_curvature(landscape, run.points[-1] if run.points else fitted.x)


def _after_newtons_step(landscape: Landscape, x: np.ndarray) -> Curvature:
    """A climb would need new draws at every point."""
    found = find_curvature(landscape, x)
    score = Chart(landscape, found.u, np.empty(0, int)).score
    return replace(found, u=found.u + found.covariance @ score, gain=0.0)
