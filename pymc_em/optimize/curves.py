"""A first fit of nonlinear curves, from many points of the sizes that the data call for."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_em.compute.q import Q
from pymc_em.compute.terms.rows import LastingRows, WeightedRows
from pymc_em.graph.differenced import REPLACEMENTS
from pymc_em.graph.stable import operands
from pymc_em.model.lowering.factor import lower_factor, lower_rows
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.reading.magnitudes import Magnitudes, find_magnitudes
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.model.types.term import CoupledError, Factor, Term
from pymc_em.mstep.penalized_q import PenalizedQ
from pymc_em.mstep.step import MStep
from pymc_em.optimize.objective import Objective
from pymc_em.optimize.thresholds import CONTENDER

COUNTS = 1000, 150, 50, 7
"""The points that are drawn, that get their heights fitted, that move freely, and that finish."""
SPREADS = 1.0, 2.5
"""Of the logarithms of the draws. The elements of a vector may differ far more than it shows."""
FEW_ELEMENTS, MOST_ELEMENTS = 300, 3000
"""The data on which the points are compared, and those on which the last few finish."""
ROW_ELEMENTS = 1000
"""A term with larger arrays, as a Gaussian process has, gets fewer points."""
SPECIAL_COST, NODE_COST = 20 * ROW_ELEMENTS, ROW_ELEMENTS // 25
MOST_COORDINATES = 40
LEVEL = 1e-3
"""In nats, as a parameter moves by its own size."""
MOST_FITS = 3
MOST_AS_ROWS = 20_000
PULL = 0.1


def fitted_curves(objective: Objective, typical: np.ndarray) -> np.ndarray:
    """`typical` (1, coordinate), with the curves' parameters at their best fit to pooled rows.

    Other fits that are as good follow it. Only the latents can tell which of two rates is the fast
    one, if both orders give the same curve.
    """
    space, terms = objective.space, pooled_terms(objective)
    read = coordinates_of(space, {p.name for term in terms for p in term.graph.parameters})
    if not 0 < len(read) <= MOST_COORDINATES:
        return typical
    shapes = coordinates_of(space, objective.smoothness.shapes)
    positive = space.places[shapes[(space.origin == 0)[shapes] & space.unitless[shapes]]]
    unread, prior = np.setdiff1d(np.arange(space.size), read), partial(_prior, objective, positive)
    few, more = (
        PenalizedQ(space, Q([_few_rows(space, t, n) for t in terms]), prior, pinned=unread)
        for n in (FEW_ELEMENTS, MOST_ELEMENTS)
    )
    share = min(1, ROW_ELEMENTS / max(map(_cost, terms)))
    n_drawn, n_held, n_free, n_finished = np.ceil(share * np.array(COUNTS)).astype(int)
    magnitudes = find_magnitudes([f.logp for f in objective.model_graph.curves], space.layout)
    inner = np.flatnonzero(magnitudes.is_inner[space.places])
    u = _ranked(few, _draws(space, magnitudes, typical, n_drawn), magnitudes, inner)
    m_step = MStep(few, u[0], objective.triangles, objective.shapes)
    margin = CONTENDER * objective.weight_scale

    def climbed(q: PenalizedQ, u: np.ndarray, n_sweeps: int) -> np.ndarray:
        u = m_step.maximise(q.take(np.zeros(len(u), int)), u, 1e-2, n_sweeps)
        return u[np.argsort(-_values(q, u))]

    u = climbed(replace(few, pinned=np.union1d(unread, inner)), u[:n_held], 2)
    u = _distinct(few, climbed(few, u[:n_free], 6), margin)
    u = climbed(more, np.vstack([u[:n_finished], typical]), 20)
    values = _values(more, u)
    u = _distinct(more, u[~(values < values[0] - margin)], margin)
    # Other rows, or the latents, may rule out what these rows allow.
    if not objective.marginal.is_possible(space.constrain(u[0])):
        return typical
    return u[: MOST_FITS if objective.problem.latents else 1]


def pooled_terms(objective: Objective) -> list[Term]:
    """Those of the curves, with each effect at its prior's centre."""
    graph, problem = objective.model_graph, objective.problem
    if not problem.effects:
        return [term for term in problem.terms if term.name in {f.name for f in graph.curves}]
    parameters = list(graph.layout.parameters.values())
    with suppress(CoupledError):  # Labels that have to be drawn.
        return [lower_factor(factor, parameters, graph.latents) for factor in graph.curves]
    return []


def by_elements(objective: Objective, term: Term, factors: Sequence[Factor]) -> Term:
    """The term with a row for each element of its factor, as a panel has far more than units."""
    graph, own = objective.model_graph, [factor for factor in factors if factor.name == term.name]
    shape = own[0].logp.type.shape if len(own) == 1 else ()
    if len(shape) <= len(term.row_axes) or math.prod(shape) > MOST_AS_ROWS:
        return term
    parameters, axes = list(graph.layout.parameters.values()), tuple(range(len(shape)))
    return lower_rows(own[0], parameters, graph.latents, axes, np.arange(math.prod(shape)))


def _values(q: PenalizedQ, u: np.ndarray) -> np.ndarray:
    return q(u[:, None]).value[:, 0]


def _ranked(q: PenalizedQ, u: np.ndarray, magnitudes: Magnitudes, inner: np.ndarray) -> np.ndarray:
    """The highest first, but those on which a curve is level last: they beat a wrong height."""
    space, (values, grads, _) = q.space, q(u[:, None])
    is_log = space.unitless | (magnitudes.log_bases[space.places] > 0)
    slopes = grads[:, 0] * np.where(is_log, 1, np.fmax(magnitudes.sizes[space.places], 0))
    n_level = (np.abs(slopes[:, inner]) < LEVEL).sum(1)
    return u[np.lexsort([-values[:, 0], n_level, ~np.isfinite(values + grads.sum(-1))[:, 0]])]


def _prior(objective: Objective, at: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With a slight pull on the shapes `at`: pooled rows show only the mean of a Gamma effect."""
    value, grad = objective.prior(x)
    logs, pull = np.log(x[..., at] / objective.model_graph.typical[at]), np.zeros(x.shape)
    pull[..., at] = PULL * logs / x[..., at]
    return value - PULL * np.vecdot(logs, logs) / 2, grad - pull


def _distinct(q: PenalizedQ, u: np.ndarray, margin: float) -> np.ndarray:
    """Of points from the highest down, those that a valley parts from all before them."""
    kept = u[:1]
    for point in u[1:]:
        own, *between = _values(q, np.vstack([point, (kept + point) / 2]))
        if max(between) < own - margin:
            kept = np.vstack([kept, point])
    return kept


def _cost(term: Term) -> int:
    """That of a row's largest array, its nodes, or a function whose gradient takes differences."""
    variables = list(ancestors([term.graph.logp]))
    if any(operands(v, tuple(REPLACEMENTS)) for v in variables):
        return SPECIAL_COST
    widths = (math.prod(filter(None, getattr(v.type, "shape", ()))) for v in variables)
    return max(*widths, NODE_COST * term.n_nodes)


def _few_rows(space: ParameterSpace, term: Term, n_elements: int) -> WeightedRows:
    count = min(term.n_rows, max(n_elements // term.n_elements, 1))
    few = term.take(np.linspace(0, term.n_rows - 1, count).astype(int))
    weights = np.full((1, term.n_nodes, count), term.n_rows / count / term.n_nodes)
    return LastingRows(space.layout, term.graph, few.columns).weighted(weights)


def _draws(
    space: ParameterSpace, magnitudes: Magnitudes, typical: np.ndarray, count: int
) -> np.ndarray:
    sizes, shape, rng = magnitudes.sizes, (count, space.layout.size), np.random.default_rng(0)
    logs = rng.normal(size=shape) * rng.choice(SPREADS, (count, 1))
    x = sizes * np.exp(logs) * rng.choice([-1, 1], shape, p=[0.3, 0.7])
    for sample in magnitudes.values:  # A midpoint on the calendar must be right to a few years.
        alike = np.abs(np.log(sizes / np.abs(sample).mean())) < 1
        x = np.where(alike & (rng.random(shape) < 0.6), rng.choice(sample, shape), x)
    x = np.where(magnitudes.log_bases > 0, np.log(np.abs(x)) / magnitudes.log_bases, x)
    u, mirrored = space.unconstrain(np.stack([x, -x]))
    u = np.where(np.isnan(u), mirrored, u)
    plain = np.isin(space.scale, [TransformKind.SIMPLEX, TransformKind.OTHER], invert=True)
    return np.where(plain & np.isfinite(u), u, typical)
