"""The posterior's mode on the unconstrained scale, where its mass is: with the Jacobian."""

import numpy as np

from pymc_em.inference.curvature import Curvature, find_curvature
from pymc_em.inference.fitted import Fitted
from pymc_em.inference.jacobian import with_jacobian
from pymc_em.search.climb import Run, climb_from
from pymc_em.settings import Effort


def posterior_mode(fitted: Fitted) -> Curvature:
    """The Gaussian at the mode that lies uphill from the estimate. It keeps ordered transforms."""
    plain, landscape = fitted.analysis.landscape, with_jacobian(fitted.analysis)
    inside = plain.space.natural(plain.off_boundary(plain.space.unconstrained(fitted.x)))
    u = landscape.space.unconstrained(inside)
    u = np.where(np.isfinite(u), u, landscape.space.unconstrained(fitted.x))
    run = climb_from(landscape, np.nan_to_num(u, neginf=-5), Run("fit"), Effort())
    return find_curvature(landscape, run.points[-1] if run.points else fitted.x)
