"""The posterior's mode on the unconstrained scale, where its mass is: with the Jacobian."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pytensor.graph import Variable

from pymc_em.graphs.freeze import Freezer
from pymc_em.inference.curvature import Curvature, find_curvature
from pymc_em.inference.fitted import Fitted
from pymc_em.search.climb import Run, climb_from
from pymc_em.settings import Effort
from pymc_em.structure.factors import Factor
from pymc_em.structure.space import Scale, Space


def posterior_mode(fitted: Fitted) -> Curvature:
    """The Gaussian at the mode that lies uphill from the estimate. It keeps ordered transforms."""
    landscape, blueprint = fitted.analysis.landscape, fitted.analysis.blueprint
    start = blueprint.space.natural(landscape.off_boundary(blueprint.space.unconstrained(fitted.x)))
    space = blueprint.ordered_space or blueprint.space
    terms = tuple(
        Factor(name, "prior", _log_jacobian(fitted.analysis.model, space, name))
        for name, block in space.blocks.items()
        if (space.scale[block] != Scale.IDENTITY).any()
    )
    prior = replace(blueprint.prior, factors=blueprint.prior.factors + terms)
    tilted = replace(blueprint, space=space, prior=prior)
    guide = landscape.guide and replace(landscape.guide, blueprint=tilted)
    landscape = replace(landscape, blueprint=tilted, guide=guide)
    vars(landscape)["e_step"] = fitted.analysis.e_step
    u = space.unconstrained(start)
    u = np.where(np.isfinite(u), u, space.unconstrained(fitted.x))
    run = climb_from(landscape, u, Run("fit"), Effort())
    return find_curvature(landscape, run.points[-1] if run.points else fitted.x)


def _log_jacobian(model: pm.Model, space: Space, name: str) -> Variable:
    """log |dx/du| for one parameter, up to a constant, as a graph in the parameters' values."""
    layout, block = space.layout, space.blocks[name]
    value = layout.parameters[name].value
    if space.supports[name].transformed:
        rv = model[name]
        transform = model.rvs_to_transforms[rv] or _default_transform(rv.owner.op, rv)
        graph = transform.log_jac_det(transform.forward(value, *rv.owner.inputs), *rv.owner.inputs)
        return Freezer({model[n]: p.value for n, p in layout.parameters.items()})(graph.sum())
    scale, at = space.scale[block], space.places[block] - layout.slices[name].start
    shares = (value.ravel()[at] - space.origin[block]) / space.span[block]
    from_below, from_above = np.flatnonzero(scale), np.flatnonzero(scale == Scale.LOGIT)
    return Freezer()(pt.log(shares[from_below]).sum() + pt.log1p(-shares[from_above]).sum())
