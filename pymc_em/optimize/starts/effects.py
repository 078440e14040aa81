"""Starts for a model with continuous latents.

One M-step from the priors is not enough. The latents would take up any offset in the data, a scale
could begin on its plateau near zero, and loadings of zero are a saddle that EM never leaves.
"""

import numpy as np

from pymc_em.estep.contract import Responsibilities
from pymc_em.model.properties.cholesky import below_diagonal
from pymc_em.model.properties.coordinates import find_summands
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.mstep.newton import FD_STEP_IN_SE
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import whitening_axes
from pymc_em.optimize.plateaus import rescaled, scan_plateaus
from pymc_em.optimize.solvers.em import climb_from
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, run_at
from pymc_em.optimize.starts.lengths import length_grids
from pymc_em.settings import SearchOptions

MOST_LOCATINGS = 3
FINER = 2.5
LOCATED = 0.02
"""Locations are near enough once this many nats for each site are left to gain."""
MOST_SOLVED = 40
LARGE_SITE = 1000
"""Effects with this many rows each soak up any offset, so EM's steps seem to have arrived."""
PLAIN_STEPS = 2
SCALE_SPREAD = 1.0
VAST = 18.0
"""In the logarithm of a scale."""
LOADING = 0.4
"""The size of a random loading, as a share of the noise."""


def find_base_point(objective: EMObjective) -> np.ndarray:
    """A point at the data's location and scale, with all components alike."""
    if objective.noisy:  # Each likelihood would take a long run of the chains.
        return objective.pooled
    space = objective.space
    graph = objective.model_graph
    u = objective.pooled if graph.curves else space.unconstrain(graph.typical)
    if not np.isfinite(objective.evaluate(space.constrain(u[None]))[1]).all():
        return objective.pooled
    grids = {at: grid[1::2] for at, grid in length_grids(objective).items()}
    for _ in range(MOST_LOCATINGS):  # The smaller the scales, the finer the locations must be.
        located = _with_lengths(objective, _located(objective, u), grids)
        u = rescaled(objective, located)
        if (u - located).min(initial=0) > -FINER:
            break
    for _ in range(PLAIN_STEPS if objective.marginal.traits.has_q else 1):
        u = objective.start_from({}, u[None])[0]
    if objective.marginal.traits.method == "gaussian" and objective.triangles:
        rivals = np.stack([u, _unpooled(objective, u)])
        u = rivals[objective.logps(rivals).argmax()]
    # Equal components leave their weights' effects level, but for Laplace's own error.
    if not (objective.problem.labels and objective.marginal.traits.needs_mode):
        u = scan_plateaus(objective, u).best
    return (
        u
        if np.isfinite(objective.evaluate(space.constrain(u[None]))[1]).all()
        else objective.pooled
    )


def _with_lengths(
    objective: EMObjective, u: np.ndarray, grids: dict[int, np.ndarray]
) -> np.ndarray:
    """With each length-scale at its best on a grid. A process also passes for noise or a level."""
    for at, grid in grids.items():
        points = np.tile(u, (1 + len(grid), 1))
        points[1:, at] = grid
        u = points[np.fmax(objective.logps(points), -np.inf).argmax()]
    return u


def _located(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """Generalised least squares: the climb on the locations alone."""
    space, moving = objective.space, objective.locations
    n_sites = min(v.size for v in objective.problem.latents if not v.is_label)
    if not moving.any() or (objective.problem.labels and not objective.marginal.traits.has_q):
        # Each start would otherwise have to take the data's level back from the effects.
        terms = [term for term in objective.problem.terms if term.effects]
        read = coordinates_of(space, {p.name for term in terms for p in term.graph.parameters})
        plain = ~(objective.scales | objective.log_scales | space.probabilities & ~space.intervals)
        if 0 < (plain := plain & np.isin(np.arange(space.size), read)).sum() <= MOST_SOLVED:
            run, axes = run_at(objective, u), whitening_axes(objective, u, plain)
            quasi_newton(objective, run, axes, LOCATED * n_sites, 8)
            return run.u
    if not moving.any():
        return u
    held = space.constrain(u)
    held[space.places[moving]] = np.nan
    smaller = ParameterSpace(space.layout, space.supports, held)
    options = SearchOptions(max_iter=20, tol=LOCATED * n_sites)
    shifts, located = objective.restricted(smaller), u.copy()
    run = climb_from(shifts, u[moving], Run("centre"), options)
    located[moving] = run.u
    n_rows = max(term.n_rows for term in objective.problem.terms if term.effects)
    if run.axes is None and n_rows > LARGE_SITE * n_sites and smaller.size <= MOST_SOLVED:
        axes = whitening_axes(shifts, run.u)
        solved = run.u + axes @ run.grad @ axes / shifts.weight_scale
        if shifts.logps(solved[None])[0] > run.objective:
            located[moving] = solved
    return located


def scattered(
    objective: EMObjective, base_point: np.ndarray, spread: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A start for each `spread`. Coefficients stay, since given the rest they have one optimum."""
    space, u = objective.space, np.repeat(base_point[None], len(spread), 0)
    plain = space.scale == TransformKind.IDENTITY
    size = np.where(plain, np.abs(base_point) * ~objective.locations / 2, 1)
    slopes = find_summands(space, [term for term in objective.problem.terms if term.kind == "data"])
    size[np.setdiff1d(slopes, objective.shapes.at)] = 0
    u = _with_loadings(objective, u, rng)
    below, columns, rows = below_diagonal(objective.triangles)
    size[below] = np.exp(base_point[rows])
    moves = objective.random_moves(size, spread[:, None] * rng.normal(size=u.shape))
    u[:, below] *= np.exp(moves[:, columns])  # The columns of a Cholesky factor grow as a whole.
    return objective.off_boundary(u + moves)


def _unpooled(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """EM's steps from a vast covariance, which give that of each group's own estimates.

    Unlike a diagonal start, this does not depend on the origin of a slope's covariate.
    """
    entries, u = np.concatenate(objective.triangles, None), u.copy()
    u[entries] += VAST * (objective.space.scale[entries] == TransformKind.LOG)
    for _ in range(PLAIN_STEPS):
        u = objective.start_from({}, u[None])[0]
    return u


def refined(
    objective: EMObjective, labels: Responsibilities, u: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Starts from given labels. At first the latents hold what sets the components apart.

    Labels and latents can explain the same spread, so every other start has other scales.
    """
    for _ in range(PLAIN_STEPS):
        u = objective.start_from(labels, u)
    u[1::2] += SCALE_SPREAD * objective.log_scales * rng.normal(size=u[1::2].shape)
    return _with_loadings(objective, u, rng)


def _with_loadings(objective: EMObjective, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The starts with a random value for each loading that symmetry holds at zero."""
    shaping = (objective.space.scale == TransformKind.IDENTITY) & ~objective.locations
    if not (newton := objective.m_step.newton) or objective.noisy:
        return u
    if not (shaping & (np.abs(u) < 0.03 * newton.fd_steps / FD_STEP_IN_SE)).any():
        return u  # The errors at the pooled fit are rough, but they cost no pass.
    errors, weights = _complete_errors(objective, u), objective.problem.units.weights
    size = LOADING * errors * np.sqrt(weights.mean() * max(len(weights), 30))
    return np.where(shaping & (np.abs(u) < 1e-3 * errors), size * rng.normal(size=u.shape), u)


def _complete_errors(objective: EMObjective, u: np.ndarray) -> np.ndarray:
    """At each `u`, the standard errors given the latents; NaN for a coordinate without units."""
    newton, errors = objective.m_step.newton, np.full(u.shape, np.nan)
    if newton:
        for batch in objective.batches(np.arange(len(u))):
            q = objective.evaluate(objective.space.constrain(u[batch])).q
            fd_steps = newton.hessians(q, u[batch], q(u[batch]).gradient, newton.fd_steps, 6)[1]
            errors[batch] = np.where(newton.has_units, fd_steps / FD_STEP_IN_SE, np.nan)
    return errors
