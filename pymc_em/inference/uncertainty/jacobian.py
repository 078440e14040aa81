"""The posterior as a density over `u`, which is what samplers and Gaussian approximations need."""

from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_em.analysis import Analysis
from pymc_em.graph.freeze import Freezer, constant
from pymc_em.model.model_graph import ModelGraph
from pymc_em.model.parameters.lkj import is_lkj, lkj_log_jacobian
from pymc_em.model.reading.domains import default_transform
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.model.types.term import Factor
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.solvers.em import AcceleratedEM, Until
from pymc_em.optimize.solvers.run import Run
from pymc_em.settings import SearchOptions

ROUGHLY = SearchOptions(tol=1e-4, max_iter=300)


def with_jacobian(analysis: Analysis) -> EMObjective:
    """The objective that keeps ordered transforms, and whose prior includes the log-Jacobian."""
    model_graph, plain = jacobian_graph(analysis), analysis.objective
    moved = plain if model_graph.space is plain.space else plain.restricted(model_graph.space)
    return moved.with_prior(model_graph.prior)


def find_modes(
    objective: EMObjective, x: np.ndarray, options: SearchOptions = ROUGHLY
) -> list[Run]:
    """Run EM from each row of `x`, which may lie on a boundary or at a tie of an order."""
    u = np.nan_to_num(objective.space.unconstrain(x), neginf=-10, posinf=10)
    runs = [Run("draw") for _ in u]
    solver = AcceleratedEM(objective, objective.off_boundary(u), runs, options)
    solver.advance(np.arange(len(u)), Until(options.tol, options.max_iter))
    return runs


def jacobian_graph(analysis: Analysis) -> ModelGraph:
    """The model graph of `with_jacobian`."""
    model_graph = analysis.model_graph
    space = model_graph.ordered_space or model_graph.space
    factors = [
        Factor(name, "prior", term)
        for name, block in space.blocks.items()
        if block.stop > block.start
        for term in (
            [_through_transform(analysis, name)]
            if space.supports[name].transformed
            else _elementwise(space, name)
        )
    ]
    factors += [
        Factor(name, "prior", Freezer()(lkj_log_jacobian(parameter.value)))
        for name, parameter in space.layout.parameters.items()
        if is_lkj(analysis.model[name]) and analysis.target.objective == "map"
    ]
    prior = replace(model_graph.prior, factors=(*model_graph.prior.factors, *factors))
    return replace(model_graph, space=space, prior=prior)


def _elementwise(space: ParameterSpace, name: str) -> list[Variable]:
    """The log of each free element's distance from each of its bounds."""
    block, value = space.blocks[name], space.layout.parameters[name].value.ravel()
    places, scale = space.places[block] - space.layout.slices[name].start, space.scale[block]
    origin, span = space.origin[block], space.span[block]
    sides = [
        ((scale != TransformKind.IDENTITY) & (span != 0), origin, span),
        (scale == TransformKind.LOGIT, origin + span, -span),
    ]
    terms = []
    for bounded, bound, unit in sides:
        if bounded.any():
            whole = bounded.sum() == value.type.shape[0]
            entries = value if whole else value[constant(places[bounded])]
            if bound[bounded].any() or (unit[bounded] < 0).any():
                entries = (entries - constant(bound[bounded])) * constant(np.sign(unit[bounded]))
            terms.append(Freezer()(pt.log(entries)))
    return terms


def _through_transform(analysis: Analysis, name: str) -> Variable:
    model, parameters = analysis.model, analysis.layout.parameters
    known = {
        source.handle: parameters[source.name].value
        if source.data is None
        else constant(source.data)
        for source in analysis.model_graph.sources
        if source.name in parameters or source.data is not None
    }
    rv = model[name]
    transform = model.rvs_to_transforms[rv] or default_transform(rv)
    u = transform.forward(parameters[name].value, *rv.owner.inputs)
    return Freezer(known)(transform.log_jac_det(u, *rv.owner.inputs))
