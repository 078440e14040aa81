"""Starts for a regression with heavy tails, each fitted to a part of the rows.

A cluster of outliers with remote covariates draws the pooled fit through itself. They then fit
well, so only a start without them shows the other optimum.
"""

import numpy as np

from pymc_em.compute.q import Q
from pymc_em.compute.terms.rows import Rows
from pymc_em.model.properties.distances import has_heavy_tails
from pymc_em.model.types.term import Term
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.features import standardised

N_PARTS, MOST_SWEEPS = 6, 10
ROWS_PER_COORDINATE = 3


def from_subsets(objective: EMObjective, rng: np.random.Generator) -> np.ndarray:
    """(start, coordinate); none for any other model."""
    problem, u = objective.problem, np.tile(objective.pooled, (N_PARTS, 1))
    least = 2 * ROWS_PER_COORDINATE * u.shape[1]
    heavy = [
        t.n_rows >= least and not problem.latents and has_heavy_tails(t) for t in problem.terms
    ]
    if not any(heavy):
        return u[:0]
    shares = []
    for number, term in enumerate(problem.terms):
        weights = problem.row_weights(number)
        kept = _parts(term, weights, rng) if heavy[number] else np.ones((N_PARTS, 1))
        rows = Rows(problem.layout, term.graph, term.columns)
        shares.append(rows.weighted((kept * weights)[:, None]))
    # A shape that the pooled fit took to its limit would have no gradient.
    u[:, objective.shapes.at] = objective.space.unconstrain(objective.model_graph.typical)[
        objective.shapes.at
    ]
    q = objective.penalized(Q(shares))
    return objective.off_boundary(
        objective.m_step.maximise(q, u, objective.weight_scale, MOST_SWEEPS)
    )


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
