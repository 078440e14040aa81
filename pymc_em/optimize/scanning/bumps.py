"""Move each bump of a curve, such as a line of a spectrum, to where the rows fit worst.

A narrow bump has no gradient towards a peak that it does not touch.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy  # It loads `ndimage` on first use.

from pymc_em.compute.terms.rows import Rows
from pymc_em.model.properties.distances import find_centres
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.term import Term
from pymc_em.optimize.curves import by_elements, pooled_terms
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.scanning.lines import MOST_COORDINATES

WINDOWS = 3, 9, 27
"""In rows."""
MOST_PLACES, MOST_SWEEPS = 3, 4
CHANCE = 2.0
"""In nats: a window's misfit counts if it passes the logarithm of the number of rows by this."""

type Bumps = list[tuple[Term, str, np.ndarray]]
"""A term, the parameter that holds some centres, and where each row lies."""


def find_bumps(objective: EMObjective) -> Bumps:
    """Those of the model's curves."""
    if objective.space.size > 3 * MOST_COORDINATES:
        return []
    terms = [
        by_elements(objective, t, objective.model_graph.curves) for t in pooled_terms(objective)
    ]
    terms = [term for term in terms if term.n_rows > WINDOWS[-1]]
    return [(term, *own) for term in terms for own in find_centres(term).items()]


def at_misfits(objective: EMObjective, u: np.ndarray, bumps: Bumps) -> np.ndarray:
    """Starts with one bump moved, the likeliest first."""
    space, x = objective.space, objective.space.constrain(u)
    points = space.unconstrain(np.reshape([*_moved(objective, x, bumps)], (-1, len(x))))
    points = objective.off_boundary(points[np.isfinite(points).all(1)])
    centres = coordinates_of(space, [name for _, name, _ in bumps])
    has_quick_q = objective.marginal.traits.has_quick_q
    for at in objective.batches(np.arange(len(points))) if has_quick_q else ():
        q = replace(objective.evaluate(space.constrain(points[at])).q, pinned=centres)
        points[at] = objective.m_step.maximise(q, points[at], objective.weight_scale, MOST_SWEEPS)
    return points[np.argsort(-objective.logps(points))] if len(points) else points


def _moved(objective: EMObjective, x: np.ndarray, bumps: Bumps) -> Iterator[np.ndarray]:
    """Its height and its width may be useless, so it also takes those of each vector's median."""
    layout = objective.space.layout
    for term, name, line in bumps:
        logps = Rows(layout, term.graph, term.columns).table(x[None])[0].max(0)
        centres = layout.places[name].ravel()
        alike = np.array(
            [own.ravel() for own in layout.places.values() if own.size == len(centres)]
        )
        for place in _worst_places(line, logps):
            for number, centre in enumerate(centres):
                point = x.copy()
                point[alike[:, number]] = np.median(x[alike], 1)
                point[centre] = place
                yield objective.space.with_fixed(point)


def _worst_places(line: np.ndarray, logps: np.ndarray) -> Iterator[float]:
    order = np.argsort(line)
    misfits = np.median(logps) - logps[order]
    misfits -= np.minimum(misfits, 3).mean()
    sums = np.array([n * scipy.ndimage.uniform_filter1d(misfits, n) - n**0.5 for n in WINDOWS])
    for _ in range(MOST_PLACES):
        size, at = np.unravel_index(sums.argmax(), sums.shape)
        if not sums[size, at] > np.log(len(line)) + CHANCE:
            return
        near = slice(max(at - WINDOWS[size] // 2, 0), at + WINDOWS[size] // 2 + 1)
        yield np.average(line[order[near]], weights=np.maximum(misfits[near], 1e-9) ** 2)
        sums[:, max(at - WINDOWS[-1], 0) : at + WINDOWS[-1]] = -np.inf
