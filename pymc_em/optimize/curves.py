"""A first fit of nonlinear curves, from many points of the sizes that the data call for."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_em.compute.q import Q
from pymc_em.compute.terms.rows import LastingRows, WeightedRows
from pymc_em.model.lowering.factor import lower_factor
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.reading.magnitudes import Magnitudes, find_magnitudes
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.model.types.term import Term
from pymc_em.mstep.penalized_q import PenalizedQ
from pymc_em.mstep.step import MStep
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.thresholds import CONTENDER

COUNTS = 1000, 100, 20
"""The points that are drawn, those whose heights are fitted, and those that then move freely."""
ROW_ELEMENTS = 1000
FEW_ELEMENTS, MOST_ELEMENTS = 300, 3000
"""The data on which the draws are compared, and those on which the best few are finished."""
MOST_COORDINATES = 40
LEVEL = 1e-3
"""In nats, as a parameter moves by its own size."""
MOST_RIVALS = 2
PULL = 0.1


def fitted_curves(objective: Objective, typical: np.ndarray) -> np.ndarray:
    """`typical` (1, coordinate), with the curves' parameters at their best fit to pooled rows.

    Other fits that are as good follow it. Only the latents can tell which of two rates is the fast
    one, if both orders give the same curve.
    """
    graph, space, problem = objective.model_graph, objective.space, objective.problem
    terms = [term for term in problem.terms if term.name in {f.name for f in graph.curves}]
    if problem.effects:
        parameters = list(space.layout.parameters.values())
        terms = [lower_factor(factor, parameters, graph.latents) for factor in graph.curves]
    read = coordinates_of(space, {p.name for term in terms for p in term.graph.parameters})
    if not 0 < len(read) <= MOST_COORDINATES:
        return typical
    unread = np.setdiff1d(np.arange(space.size), read)

    def q_on(n_elements: int) -> PenalizedQ:
        rows = Q([_few_rows(space, term, n_elements) for term in terms])
        return PenalizedQ(space, rows, partial(_prior, objective), pinned=unread)

    q = q_on(FEW_ELEMENTS)
    magnitudes = find_magnitudes([factor.logp for factor in graph.curves], space.layout)
    inner = np.flatnonzero(magnitudes.is_inner[space.places])
    is_log = space.unitless | (magnitudes.log_bases[space.places] > 0)
    units = np.where(is_log, 1, np.fmax(magnitudes.sizes[space.places], 0))

    def ranked(u: np.ndarray) -> np.ndarray:
        values, grads, _ = q(u[:, None])
        n_level = (np.abs(grads[:, 0] * units)[:, inner] < LEVEL).sum(1)
        return u[np.lexsort([-values[:, 0], n_level, ~np.isfinite(values + grads.sum(-1))[:, 0]])]

    # A term that is one large matrix, as that of a Gaussian process is, gets fewer points.
    share = min(1, ROW_ELEMENTS / max(_widest(term) for term in terms))
    n_draws, n_heights, n_curves = np.ceil(share * np.array(COUNTS)).astype(int)
    u = ranked(_draws(space, magnitudes, typical, n_draws))
    m_step = MStep(q, u[0], objective.triangles, coordinates_of(space, objective.smoothness.shapes))

    def climbed(q: PenalizedQ, u: np.ndarray, n_sweeps: int) -> np.ndarray:
        u = m_step.maximise(q.take(np.zeros(len(u), int)), u, 1e-2, n_sweeps)
        return u[np.argsort(-q(u[:, None]).value[:, 0])]

    u = climbed(
        replace(q, pinned=np.union1d(unread, inner)), u[:n_heights], 2
    )  # The heights alone.
    u = _distinct(q, climbed(q, u[:n_curves], 6), margin := CONTENDER * objective.weight_scale)
    u = climbed(q := q_on(MOST_ELEMENTS), np.vstack([u[:7], typical[: int(share)]]), 20)
    values = q(u[:, None]).value[:, 0]
    rivals = _distinct(q, u[~(values < values[0] - margin)], margin)
    return rivals[: 1 + MOST_RIVALS * bool(problem.latents)]


def _prior(objective: Objective, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a slight pull on shapes: pooled rows show only the mean of a Gamma effect."""
    space, (value, grad) = objective.space, objective.prior(x)
    shapes = coordinates_of(space, objective.smoothness.shapes)
    at = space.places[shapes[(space.origin == 0)[shapes] & space.unitless[shapes]]]
    logs, pull = np.log(x[..., at] / objective.model_graph.typical[at]), np.zeros(x.shape)
    pull[..., at] = PULL * logs / x[..., at]
    return value - PULL * np.vecdot(logs, logs) / 2, grad - pull


def _distinct(q: PenalizedQ, u: np.ndarray, margin: float) -> np.ndarray:
    """Of points from the highest down, those that a valley parts from all before them."""
    kept = u[:1]
    for point in u[1:]:
        own, *between = q(np.vstack([point, (kept + point) / 2])[:, None]).value[:, 0]
        if max(between) < own - margin:
            kept = np.vstack([kept, point])
    return kept


def _widest(term: Term) -> int:
    shapes = (getattr(v.type, "shape", ()) for v in ancestors([term.graph.logp]))
    return max(math.prod(filter(None, shape)) for shape in shapes)


def _few_rows(space: ParameterSpace, term: Term, n_elements: int) -> WeightedRows:
    count = min(term.n_rows, max(n_elements // term.n_elements, 1))
    few = term.take(np.linspace(0, term.n_rows - 1, count).astype(int))
    weights = np.full((1, term.n_nodes, count), term.n_rows / count / term.n_nodes)
    return LastingRows(space.layout, term.graph, few.columns).weighted(weights)


def _draws(
    space: ParameterSpace, magnitudes: Magnitudes, typical: np.ndarray, count: int
) -> np.ndarray:
    sizes, shape, rng = magnitudes.sizes, (count, space.layout.size), np.random.default_rng(0)
    x = sizes * np.exp(rng.normal(size=shape)) * rng.choice([-1, 1], shape, p=[0.3, 0.7])
    for sample in magnitudes.values:  # A midpoint on the calendar must be right to a few years.
        alike = np.abs(np.log(sizes / np.abs(sample).mean())) < 1
        x = np.where(alike & (rng.random(shape) < 0.6), rng.choice(sample, shape), x)
    x = np.where(magnitudes.log_bases > 0, np.log(np.abs(x)) / magnitudes.log_bases, x)
    u, mirrored = space.unconstrain(np.stack([x, -x]))
    u = np.where(np.isnan(u), mirrored, u)
    plain = np.isin(space.scale, [TransformKind.SIMPLEX, TransformKind.OTHER], invert=True)
    return np.where(plain & np.isfinite(u), u, typical)
