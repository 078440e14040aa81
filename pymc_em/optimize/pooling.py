"""The fit in which all components share all rows, which gives starts the data's scale."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_em.compute.terms.rows import LastingRows
from pymc_em.estep.contract import Responsibilities
from pymc_em.model.properties.coordinates import find_log_scales
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.mstep.penalized_q import PenalizedQ, finite
from pymc_em.mstep.step import MStep
from pymc_em.optimize.objective import Objective

UNEVEN = 5.0
"""Positive parameters whose logarithms differ by more may be caught on a narrow ridge."""
STRIDE, MOST_STRIDES = 1.5, 25
LEVEL = 0.1


def start_q(
    objective: Objective, u: np.ndarray, responsibilities: Responsibilities
) -> tuple[PenalizedQ, PenalizedQ]:
    """Q for given responsibilities, and the same with the hyperparameters held.

    Equal components would take the spread of their prior to a pole.
    """
    space, layout = objective.space, objective.space.layout
    read = {p.name for term in objective.problem.terms for p in term.graph.parameters}
    moving = layout.pack({n: np.full(p.shape, n in read) for n, p in layout.parameters.items()})

    def prior(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # A prior that orders the components must not rule out the equal ones of a start.
        value, grad = objective.prior.unlimited(x)
        return np.where(value > -np.inf, value, -1e6), finite(grad)

    q = objective.marginal.q_given(x := space.constrain(u), responsibilities)
    held = None if moving.all() else np.where(moving, np.nan, x)
    return PenalizedQ(space, q, prior), PenalizedQ(space, q, prior, held)


def possible_point(objective: Objective) -> np.ndarray:
    """The priors' typical point, or else one at which the data and the states are possible."""
    space = objective.space
    typical = space.unconstrain(objective.model_graph.typical)
    typical[~np.isfinite(typical)] = 0  # Equal values lie on the edge of an ordered space.
    found, fewest = typical, np.inf
    for u in _near(space, typical, objective.model_graph.own_start):
        x = space.constrain(u)
        count = sum(int(flags.sum()) for _, flags in ruled_out_states(objective, x))
        if count < fewest and objective.marginal.is_possible(x):
            found, fewest = u, count
        if not fewest:
            break
    return found[None]


def ruled_out_states(objective: Objective, x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """For each label, its states of no weight: the last of ``[a, b, 1 - a - b]`` at first."""
    for term in objective.problem.terms:
        if term.labels and not (term.columns or term.effects):
            rows = LastingRows(objective.space.layout, term.graph, ())
            yield term.name, rows.table(x[None]) == -np.inf


def _near(space: ParameterSpace, typical: np.ndarray, own: np.ndarray) -> Iterator[np.ndarray]:
    """That point, then the model's own `initval`s, then ordered points ever further away."""
    yield typical
    x = space.with_fixed(np.where(np.isnan(own), space.constrain(typical), own))
    given, rng = space.unconstrain(x), np.random.default_rng(0)
    yield (centre := np.where(np.isfinite(given), given, typical))
    for spread in np.repeat(2.0 ** np.arange(8), 6):
        plain = np.where(space.scale == TransformKind.IDENTITY, 1 + spread**3, 1)
        u = space.bounded(centre + spread * plain * rng.normal(size=centre.shape))
        yield space.unconstrain(space.in_order(space.constrain(u)))


def pooled_fit(
    m_step: MStep, q: PenalizedQ, typical: np.ndarray, weight_scale: float
) -> np.ndarray:
    """The maximum of a one-start q with even labels, from the priors' `typical` point."""
    logs = q.space.where[TransformKind.LOG]
    u, idle = typical, np.flatnonzero(q.space.coefficients & (q(typical).gradient[0] == 0))
    if idle.size:  # In ``trend * (1 + season)``, a trend of zero is a saddle. It moves first.
        u = m_step.maximise(replace(q, pinned=idle), u, weight_scale)
        # Loadings of zero stay a saddle, which is left to the starts: rounding would creep off it.
        q = replace(q, pinned=idle[q(u).gradient[0, idle] == 0])
    u = m_step.maximise(q, u, 1e-3 * weight_scale)
    grad = q(u).gradient
    if not np.isfinite(grad).all() or (np.abs(u[:, logs]) > 200).any():
        return typical  # Data with no spread: the search will say so.
    # While one parameter gains much, another may overshoot to where its link has no curvature.
    if (overshot := q.space.coefficients & (grad * (typical - u) > weight_scale)).any():
        again = m_step.maximise(q, np.where(overshot, typical, u), 1e-3 * weight_scale)
        u = again if q(again).value > q(u).value else u
    if (
        logs.size
        and np.ptp(u[:, logs]) > UNEVEN
        and np.abs(q(u).gradient[:, logs]).max() > weight_scale
    ):
        even = u.copy()
        even[:, logs] = u[:, logs].min()
        even = m_step.maximise(q, even, 1e-3 * weight_scale, most_sweeps=30)
        u = even if q(even).value > q(u).value + weight_scale else u
    return _off_plateaus(q, u, typical, weight_scale)


def _off_plateaus(
    q: PenalizedQ, u: np.ndarray, typical: np.ndarray, weight_scale: float
) -> np.ndarray:
    """Bring back what pooling sent to an extreme, such as a positive gap between two means."""
    moving = np.isin(q.space.scale, (TransformKind.LOG, TransformKind.OTHER)) | q.space.intervals
    while (step := np.where(moving, np.clip(typical - u, -STRIDE, STRIDE), 0)).any():
        pulls = np.where(moving, np.fmin(np.abs(q(u + step).gradient[0]), np.inf), 0)
        if pulls.max() < weight_scale:
            u, moving = u + step, np.abs(step[0]) == STRIDE
        else:  # The steepest stay. Their step may be all that gave the others a slope.
            moving &= pulls < max(pulls.max() / 3, weight_scale)
    return u


def at_edges_of_plateaus(objective: Objective, q: PenalizedQ, u: np.ndarray) -> np.ndarray:
    """Raise each ``exp(gap)`` that pooling has left too small to matter, until it begins to.

    Its typical value knows nothing of the data's units, and no start would move it from there.
    """
    space, problem = objective.space, objective.problem
    if not problem.labels or problem.effects or not (plain := ~space.unitless).any():
        return u
    (value,), (grad,), _ = q(u)
    if (level := plain & (np.abs(grad) < LEVEL * objective.weight_scale)).any():
        level &= find_log_scales(space, [term for term in problem.terms if term.kind == "data"])
    distances, raised = STRIDE * np.arange(MOST_STRIDES), u.copy()
    for at in np.flatnonzero(level):
        values = q(u + distances[:, None, None] * (np.arange(space.size) == at)).value[:, 0]
        if (fell := ~(values > value - objective.weight_scale)).any():
            raised[0, at] += distances[max(fell.argmax() - 1, 0)]
    return raised
