"""Move the parameters at which the likelihood jumps.

EM cannot move a threshold, whose gradient is zero, nor widen a support, since the rows outside it
have no responsibility.
"""

import numpy as np
import scipy  # It loads `optimize`, which is slow to import, on first use.

from pymc_em.model.types.space import ParameterSpace
from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.scanning.lines import CLEARANCE, GRID, along, at_data, on_grid, scanned
from pymc_em.optimize.solvers.em import climb_from
from pymc_em.optimize.solvers.run import Run, Status

MOST_ROUNDS, MOST_RUNS = 12, 4
ZOOMS = 9
MOST_TOGETHER, N_DRAWN, POPULATION, GENERATIONS = 6, 2000, 20, 150


def cross_jumps(multistart: MultiStart) -> None:
    """Continue the leading runs, scanning the coordinates that jump and climbing the others."""
    coordinates = scanned(multistart.objective.space, multistart.objective.smoothness.jumps)
    if not coordinates.size:
        return
    tried: list[float] = []
    for run in sorted(multistart.runs, key=lambda run: -run.objective):
        is_new = all(
            logp - run.objective > 0.1 * multistart.objective.weight_scale for logp in tried
        )
        if (
            len(tried) < MOST_RUNS
            and is_new
            and run.points
            and not multistart.diagnosis(run).collapse
        ):
            tried.append(run.objective)
            _alternate(multistart, run, coordinates)
            multistart.finished.add(run)


def _alternate(multistart: MultiStart, run: Run, coordinates: np.ndarray) -> None:
    objective, space = multistart.objective, multistart.objective.space
    for turn in range(MOST_ROUNDS):
        # The bound of a component with no weight has no effect.
        points = np.unique([run.u, objective.off_boundary(run.u)], axis=0)
        for coordinate in coordinates:
            points = np.array([_best_along(objective, u, coordinate) for u in points])
        logps, least = objective.logps(points), run.objective + 1e-6 * objective.weight_scale
        u = points[logps.argmax()]
        is_stuck = logps.max() < least and (turn or run.status == Status.CONVERGED)
        if is_stuck or turn > 1:  # One at a time, they may also creep along an edge.
            points = np.stack([u, _best_together(objective, u, coordinates)])
            if (logps := objective.logps(points)).max() < least:
                return
            u = points[logps.argmax()]
        x, fixed = space.constrain(u), space.fixed.copy()
        for name, block in space.blocks.items():
            if block.start in coordinates and block.stop > block.start:
                fixed[space.layout.slices[name]] = space.layout.value(x, name).ravel()
        rest = ParameterSpace(space.layout, space.supports, fixed)
        if rest.size:
            climbed = climb_from(
                objective.restricted(rest), rest.unconstrain(x), run, multistart.options
            )
            if not climbed.points:  # The move has left a prior's support.
                return
            x, run.n_passes, run.status = climbed.points[-1], climbed.n_passes, climbed.status
        else:
            run.status = Status.CONVERGED
        q, (value,), (log_likelihood,) = objective.evaluate(x[None])
        run.record(x, log_likelihood, value)
        run.u = space.unconstrain(x)
        run.grad = finite(q(run.u[None]).gradient[0])


def _best_along(objective: EMObjective, u: np.ndarray, coordinate: int) -> np.ndarray:
    """The highest point of a grid, and then of ever finer ones around it."""
    values = _values(objective, u, coordinate)
    for _ in range(ZOOMS):
        logps = objective.logps(along(u, coordinate, values))
        level = np.flatnonzero(logps >= logps.max())
        best = level[len(level) // 2]  # The middle of a level stretch, as between two rows.
        around = values[[max(best - 1, 0), min(best + 1, len(values) - 1)]]
        u = along(u, coordinate, values[[best]])[0]
        if len(level) > 2 or np.ptp(around) < 100 * CLEARANCE * abs(values[best]):
            break
        values = np.union1d(np.linspace(around[0], around[1], 12), values[best])
    return u


def _best_together(objective: EMObjective, u: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Differential evolution. Given by a centre and a width, one edge cannot move by either."""
    if not 1 < len(coordinates) <= MOST_TOGETHER:
        return u

    def losses(values: np.ndarray) -> np.ndarray:
        points = np.tile(u, (values.shape[1], 1))
        points[:, coordinates] = values.T
        return -objective.logps(points)

    rng, here = np.random.default_rng(0), u[coordinates]
    far = np.transpose([rng.choice(_values(objective, u, at), N_DRAWN) for at in coordinates])
    reach = np.abs(far - here).max(0)
    shares = 10 ** rng.uniform(-3, 0, far.shape) * rng.choice([-1, 1], far.shape)
    drawn = here + shares * (far - here)
    population = drawn[np.argsort(losses(drawn.T))[: POPULATION * len(coordinates)]]
    found = scipy.optimize.differential_evolution(
        losses,
        np.transpose([here - reach, here + reach]),
        maxiter=GENERATIONS,
        tol=0,
        atol=1e-7 * objective.weight_scale,
        recombination=1,
        rng=rng,
        polish=False,
        init=population,
        updating="deferred",
        vectorized=True,
    )
    u = u.copy()
    u[coordinates] = found.x
    return u


def _values(objective: EMObjective, u: np.ndarray, coordinate: int) -> np.ndarray:
    return np.union1d(
        on_grid(objective, u, coordinate, GRID), at_data(objective, u, coordinate, GRID // 2)
    )
