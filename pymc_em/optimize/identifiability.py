"""Count the parameters that the data can determine."""

from dataclasses import replace

import numpy as np

from pymc_em.model.types.space import TransformKind
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.degeneracy.infinite import find_infinite
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import measure_information
from pymc_em.optimize.labels.components import probe_point
from pymc_em.optimize.local import LocalObjective
from pymc_em.optimize.solvers import boundary
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import Run, Status, run_at

MOST_MEASURED = 500
LEVEL = 1e-4
"""In nats, over a standard error of the complete data."""
PULL = 0.1
"""In nats for each unit of a logit. One event gives several times as much."""
FAR = 4.0
"""A logarithm that moves so far once its prior is dropped is on its way to a limit."""
MOST_SPREADS = 15.0
"""So is any coordinate that moves by so many standard errors of the complete data. Further on, as
under an item's infinite slope, an integral may take very long."""
INSIDE = 2.0
"""A scale that is zero is held this far below its logarithm at the start."""


def count_parameters(context: SearchContext, run: Run) -> int:
    """The free parameters, less those that the likelihood does not read, and its ridges.

    Ridges are sought only if the run's certificate saw signs of one. The context knows the
    rotations of loadings without that.
    """
    objective, space = context.objective, context.objective.space
    stages = [objective] if objective is context.full else [objective, context.full]
    stages = [own.with_prior(replace(own.prior, factors=())) for own in stages]
    # Only what a coreset leaves open costs passes over the whole data.
    unread = np.ones(space.size, bool)
    ridges = int(run.n_weak > space.n_free - context.n_params and space.size <= MOST_MEASURED)
    for likelihood in stages:
        unread = _unread(likelihood, run.u, unread) if unread.any() else unread
    has_all_units = len(objective.problem.units) == len(context.full.problem.units)
    for likelihood in stages[: 1 if has_all_units else 2]:  # An approximation has the same ridges.
        ridges = ridges and _count_ridges(likelihood, run, unread, context.base_point)
    n_unread = int(np.sum(unread & ~space.references(run.u)))
    return min(context.n_params, space.n_free - ridges) - n_unread


def _unread(likelihood: EMObjective, u: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Whether each coordinate has no gradient for any labels, and no effect if it moves far."""
    space, x = likelihood.space, probe_point(likelihood)[None]
    grad = space.gradient(space.unconstrain(x), x, likelihood.marginal.q_given(x, {})(x)[1])[0]
    if not (unread := among & (grad == 0)).any():
        return unread
    u = np.where(_on_boundary(likelihood, u), likelihood.off_boundary(u), u)
    rng = np.random.default_rng(0)
    far = rng.uniform(0.5, 1, space.size) * np.where(space.unitless, 1, np.abs(u) + 1)

    def level(moves: np.ndarray) -> np.ndarray:
        here, *there = likelihood.logps(np.vstack([u, u + moves, u - moves]))
        return np.isclose(np.reshape(there, (2, -1)), here, 1e-12, 0).all(0)

    if not level(far * unread).item():
        unread[unread] = level(np.diag(far)[unread])
    return unread


def _count_ridges(likelihood: EMObjective, run: Run, unread: np.ndarray, start: np.ndarray) -> int:
    """The flat directions at the likelihood's own optimum, apart from any that a boundary makes."""
    space = likelihood.space
    held = (run.limits != 0) | _on_boundary(likelihood, run.u)
    # A scale of zero hides the parameters that it multiplies, which still count.
    inside = np.where(space.scale == TransformKind.LOG, start + INSIDE * run.limits, run.u)
    u = np.where(held, likelihood.off_boundary(inside), run.u)
    infinite, (inner, _, _) = find_infinite(likelihood, run.points[-1])
    infinite = np.isin(space.places, infinite)
    count = _flat_at_optimum(likelihood, u, held | infinite, unread)
    if not (held | infinite).any():
        return count
    # A straight ridge may run through those too, as that of logits without a baseline does.
    local = LocalObjective(likelihood, np.where(infinite, space.unconstrain(inner), u))
    return max(count, len(measure_information(local, *_measured(local, unread)).flat))


def _on_boundary(likelihood: EMObjective, u: np.ndarray) -> np.ndarray:
    """Whether each probability is near a bound, and not just small: nothing pulls it back."""
    inward = boundary.inward(likelihood.space, u)
    if not (near := boundary.distance(likelihood.space, u) < boundary.NEAR).any():
        return near
    pull = inward * run_at(likelihood, u - near * inward).grad
    return near & (pull < PULL * likelihood.weight_scale)


def _measured(local: LocalObjective, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The other coordinates that matter here, and their standard errors given the latents."""
    free = np.flatnonzero(~(held | local.space.references(local.u)))
    spreads = local.spreads(free)
    matters = np.abs(local.falls(local.along(free, spreads))).max(0) > LEVEL
    return free[matters], spreads[matters]


def _flat_at_optimum(
    likelihood: EMObjective, u: np.ndarray, held: np.ndarray, unread: np.ndarray
) -> int:
    space, local = likelihood.space, LocalObjective(likelihood, u)
    free, spreads = _measured(local, held | unread)
    found, top = measure_information(local, free, spreads), run_at(likelihood, u)
    # Off the optimum, where a prior or a held value puts it, a curved ridge is not flat.
    axes = found.axes / np.maximum(found.lengths(found.axes) / 10, 1)[:, None]
    for max_iter in range(5, 105 + 5 * len(free), 5):
        axes = quasi_newton(likelihood, top, axes, 1e-11, max_iter)
        if (np.abs(top.u - u)[free] > MOST_SPREADS * spreads).any():
            return len(found.flat)
        if top.status != Status.RUNNING:
            break
    ran_off = (space.scale == TransformKind.LOG) & (np.abs(top.u - u) > FAR)
    ran_off |= np.isin(space.places, find_infinite(likelihood, top.points[-1]).positions)
    if ((ran_off | _on_boundary(likelihood, top.u)) & ~held).any():
        return len(found.flat)  # That optimum is on a boundary, where more is flat.
    return len(measure_information(replace(local, u=top.u), free, spreads).flat)
