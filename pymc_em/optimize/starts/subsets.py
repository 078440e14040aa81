"""Starts for a regression with heavy tails, each fitted to a part of the rows.

A cluster of outliers with remote covariates draws the pooled fit through itself. They then fit
well, so only a start without them shows the other optimum.
"""

from dataclasses import replace

import numpy as np

from pymc_em.compute.q import Q
from pymc_em.compute.terms.rows import Rows
from pymc_em.model.properties.distances import has_heavy_tails
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.term import Term
from pymc_em.mstep.step import MStep
from pymc_em.optimize.curves import by_elements
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.features import standardised

N_PARTS, MOST_SWEEPS = 6, 10
WITH_EFFECTS = 2
"""Climbs are then costly, so only the parts that fit best for their size get one."""
ROWS_PER_COORDINATE = 6


def from_subsets(objective: EMObjective, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(start, coordinate), made from `u`; none for any other model."""
    problem, space, u = objective.problem, objective.space, np.tile(u, (N_PARTS, 1))
    shares, read = [], set[str]()
    for number, whole in enumerate(() if problem.labels else problem.terms):
        if not has_heavy_tails(whole):
            continue
        term = by_elements(objective, whole, objective.model_graph.factors)
        if term.n_rows >= ROWS_PER_COORDINATE * space.size:
            rows = Rows(problem.layout, term.graph, (*term.columns, *_held_effects(term)))
            weights = problem.row_weights(number) if term is whole else np.ones(term.n_rows)
            shares.append(rows.weighted((_parts(term, weights, rng) * weights)[:, None]))
            read |= {parameter.name for parameter in term.graph.parameters}
    if not shares:
        return u[:0]
    # A shape that the pooled fit took to its limit would have no gradient.
    shapes = objective.shapes.at
    u[:, shapes] = space.unconstrain(objective.model_graph.typical)[shapes]
    unread = np.setdiff1d(np.arange(space.size), coordinates_of(space, read))
    q = replace(objective.penalized(Q(shares)), pinned=unread)
    m_step = objective.m_step
    if problem.effects:
        m_step = MStep(q.take(np.zeros(1, int)), u[0], objective.triangles, objective.shapes)
    u = objective.off_boundary(m_step.maximise(q, u, objective.weight_scale, MOST_SWEEPS))
    if not problem.effects:
        return u
    sizes = np.sum([share.weights.sum((1, 2)) for share in shares], 0)
    return u[np.argsort(-q(u).value / sizes)[:WITH_EFFECTS]]


def _held_effects(term: Term) -> list[np.ndarray]:
    """The graph's draws, if it has any: zero, or one for an effect that is positive."""
    values = [float(np.min(slot.latent.domain.low) >= 0) for slot in term.effects]
    return [np.multiply.outer(values, np.ones((1, term.n_rows)))] if values else []


def _parts(term: Term, weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(part, row): the largest of a few clusters, both halves, and two neighbourhoods."""
    points = standardised(np.vstack([c.reshape(-1, term.n_rows) for c in term.columns]).T * 1.0)
    clusters = (partitions.k_means(rng, points, weights, count) for count in (2, 3))
    sites, mass = partitions.draw(rng, weights, 2).tolist(), weights.sum() / 3
    return np.array(
        [
            *(own[:, (weights @ own).argmax()] for own in clusters),
            *partitions.slices(rng, points, weights, 2).T,
            *(partitions.neighbourhood(points, weights, site, mass) for site in sites),
        ]
    )
