"""Search along single coordinates without a gradient, where the likelihood jumps or ripples.

EM cannot move a threshold, whose gradient is zero, nor widen a support, since the rows outside it
have no responsibility. A frequency has a peak at every turn, and a knot may have several.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy  # It loads `optimize`, which is slow to import, on first use.

from pymc_em.model.properties.coordinates import find_log_scales
from pymc_em.model.properties.smoothness import compared_data, coordinates_of
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.mstep.penalized_q import PenalizedQ, finite
from pymc_em.mstep.step import MStep
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.solvers.em import climb_from
from pymc_em.optimize.solvers.run import Run, Status

MOST_COORDINATES = 40
MOST_ROUNDS = 12
MOST_RUNS = 4
GRID, KNOTS = 200, 25
PEAKS, MOST_TURNS = 3, 10
N_PHASES, MOST_VALUES, SCAN_WORK = (4, 16), 20_000, 10**7
ROUGH = 0.45
"""Unrelated heights turn at two points in three, and resolved ones at far fewer."""
ZOOMS = 9
MOST_TOGETHER, N_DRAWN, POPULATION, GENERATIONS = 6, 2000, 20, 150
CLEARANCE = 1e-11
"""A bound stays this far from a row, so that rounding does not put the row outside it."""


def scan_for_peaks(multistart: MultiStart) -> None:
    """Add starts at the other peaks along each frequency and knot, for as long as one wins."""
    objective, smoothness = multistart.objective, multistart.objective.smoothness
    frequencies = _scanned(objective.space, smoothness.periodic)
    knots = _scanned(objective.space, smoothness.hinges | smoothness.jumps)
    if not (frequencies.size or knots.size):
        return

    def scan(u: np.ndarray, knots: np.ndarray) -> None:
        lines = [_at_knots(objective, u, at, knots) for at in knots]
        found = [*_at_frequencies(objective, u, frequencies)]
        found += [_peaks(points, objective.logps(points)) for points in lines]
        if starts := [start for peaks in found for start in peaks[:PEAKS]]:
            multistart.enter(np.array(starts), ["scan"] * len(starts))

    if not (best := multistart.best):  # A prior's pole may have drawn every threshold to an end.
        scan(objective.space.unconstrain(objective.model_graph.typical), knots)
    elif lower := [r for r in multistart.runs if r.points and r not in multistart.reached(best)]:
        # The best may be half a wave of vast height, from which no other frequency fits.
        scan(sorted(lower, key=multistart.score)[len(lower) // 2].u, knots[:0])
    logp = -np.inf
    while (best := multistart.best) and best.objective > logp + objective.weight_scale:
        logp = best.objective
        scan(best.u, knots)


def _peaks(points: np.ndarray, logps: np.ndarray) -> np.ndarray:
    """The points of a line that are above their neighbours, the highest first."""
    around = np.pad(logps, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((logps > around[:-2]) & (logps >= around[2:]))
    return points[peaks[np.argsort(-logps[peaks])]]


def _at_frequencies(
    objective: EMObjective, u: np.ndarray, coordinates: np.ndarray
) -> Iterator[np.ndarray]:
    """The peaks along each. A frequency is also tried under other phases."""
    grids, heights = {}, {}
    for at in coordinates:
        grids[at], heights[at] = _resolved(objective, u, at)
    lines = {at: _along(u, at, grid) for at, grid in grids.items()}
    yield from (_peaks(lines[at], own) for at, own in heights.items())
    phases = [at for at, own in heights.items() if _is_phase(own)]
    rng = np.random.default_rng(0)
    for at in np.setdiff1d(coordinates, phases) if phases else ():
        count = int(np.clip(SCAN_WORK // (objective.work * len(lines[at])), *N_PHASES))
        points = np.tile(lines[at], (count, 1, 1))
        for phase in phases:  # Those of other waves must stay, if those are to keep their fit.
            is_drawn = rng.random(count) < 2 / (1 + len(phases))
            points[is_drawn, :, phase] = rng.choice(grids[phase], (is_drawn.sum(), 1))
        logps = objective.logps(np.concatenate(points)).reshape(count, -1)
        redrawn = np.tile(objective.off_boundary(u), (PEAKS, 1))
        redrawn[:, phases] = np.transpose([rng.choice(grids[phase], PEAKS) for phase in phases])
        yield redrawn  # A phase may have stopped at the end of its interval.
        yield _peaks(points[logps.argmax(0), np.arange(len(lines[at]))], logps.max(0))


def _resolved(objective: EMObjective, u: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid, halved wherever it misses ripples, and its heights. Long series have narrow peaks."""
    grid = _grid(objective, u, at, 3 * GRID)
    logps = objective.logps(_along(u, at, grid))
    while len(grid) < min(MOST_VALUES, SCAN_WORK / objective.work) and not _is_phase(logps):
        slopes = np.diff(logps) * (np.abs(np.diff(logps)) > 1e-6 * objective.weight_scale)
        turns = np.convolve(slopes[1:] * slopes[:-1] < 0, np.ones(12) / 12)[5:-5]
        if not (new := ((grid[1:] + grid[:-1]) / 2)[turns > ROUGH]).size:
            break
        order = np.argsort(grid := np.append(grid, new))
        grid, logps = grid[order], np.append(logps, objective.logps(_along(u, at, new)))[order]
    return grid, logps


def _is_phase(logps: np.ndarray) -> bool:
    """Whether a line has few peaks, or all about as high."""
    peaks = _peaks(logps, logps)
    if len(peaks) <= MOST_TURNS:
        return True
    return bool(peaks[0] - np.median(peaks) < (peaks[0] - np.median(logps)) / 4)


def _at_knots(
    objective: EMObjective, u: np.ndarray, coordinate: int, knots: np.ndarray
) -> np.ndarray:
    """M-steps with the knot held across the data. Slopes begin afresh: those at `u` may cancel."""
    space, values = objective.space, _at_data(objective, u, coordinate, KNOTS)
    gaps = np.diff(values)  # Knots lie between rows, so that no difference step crosses one.
    values = (values[:-1] + gaps / 2)[gaps > 1e-6 * gaps.max(initial=0)]
    afresh = space.coefficients.copy()
    afresh[knots] = False
    points = _along(objective.off_boundary(u), coordinate, np.union1d(values, u[coordinate]))
    starts = np.where(afresh, space.unconstrain(objective.model_graph.typical), points)

    def q_at(points: np.ndarray) -> PenalizedQ:
        return replace(objective.evaluate(space.constrain(points)).q, pinned=knots)

    # The fit's own M-step may have been chosen beyond the data, where Q links fewer parameters.
    middle = len(points) // 2
    m_step = MStep(
        q_at(points[[middle]]), starts[middle], objective.triangles, objective.m_step.shapes
    )
    for at in objective.batches(np.arange(len(points))):
        points[at] = m_step.maximise(q_at(points[at]), starts[at], objective.weight_scale / 10, 30)
    return points


def cross_jumps(multistart: MultiStart) -> None:
    """Continue the leading runs, scanning the coordinates that jump and climbing the others."""
    coordinates = _scanned(multistart.objective.space, multistart.objective.smoothness.jumps)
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


def _scanned(space: ParameterSpace, names: frozenset[str]) -> np.ndarray:
    coordinates = coordinates_of(space, names)
    return coordinates if len(coordinates) <= MOST_COORDINATES else coordinates[:0]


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
            logps = objective.logps(
                points := np.stack([u, _best_together(objective, u, coordinates)])
            )
            if logps.max() < least:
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
        logps = objective.logps(_along(u, coordinate, values))
        level = np.flatnonzero(logps >= logps.max())
        best = level[len(level) // 2]  # The middle of a level stretch, as between two rows.
        around = values[[max(best - 1, 0), min(best + 1, len(values) - 1)]]
        u = _along(u, coordinate, values[[best]])[0]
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
    drawn = here + (far - here) * 10 ** rng.uniform(-3, 0, far.shape) * rng.choice(
        [-1, 1], far.shape
    )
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
    grid = _grid(objective, u, coordinate, GRID)
    return np.union1d(grid, _at_data(objective, u, coordinate, GRID // 2))


def _grid(objective: EMObjective, u: np.ndarray, coordinate: int, size: int) -> np.ndarray:
    """Rising values of the coordinate, across its likely range and with its present one."""
    space, here = objective.space, u[coordinate]
    typical = space.unconstrain(objective.model_graph.typical)[coordinate]
    even = (np.arange(size) + 0.5) / size
    match space.scale[coordinate]:
        case TransformKind.LOGIT:
            values = np.log(even / (1 - even))
        case TransformKind.IDENTITY:
            values = (2 * even - 1) * 3 * (max(abs(here), abs(typical)) or 1)
        case _:
            values = max(here, typical) + 2 + np.log(even)
    return np.union1d(values, here)


def _at_data(objective: EMObjective, u: np.ndarray, coordinate: int, count: int) -> np.ndarray:
    """The values that put the parameter just either side of some data, the extremes among them."""
    space = objective.space
    if space.scale[coordinate] == TransformKind.OTHER:
        return u[[coordinate]]
    names = [name for name, block in space.blocks.items() if block.start <= coordinate < block.stop]
    columns = [c[np.isfinite(c)] for c in compared_data(objective.problem.terms, names)]
    columns = [np.unique(c).astype(float) for c in columns if c.size]
    if not columns:
        return u[[coordinate]]
    data = np.concatenate([c[np.linspace(0, len(c) - 1, count).astype(int)] for c in columns])
    data = np.unique([data + side * CLEARANCE * np.abs(data) for side in (-1, 1)])
    is_plain = space.scale[coordinate] == TransformKind.IDENTITY
    if is_plain and find_log_scales(space, objective.problem.terms)[coordinate]:
        data = np.log(data[data > 0])
    x = np.repeat(space.constrain(u)[None], len(data), 0)
    x[:, space.places[coordinate]] = data
    values = space.unconstrain(x)[:, coordinate]
    return values[np.isfinite(values)]


def _along(u: np.ndarray, coordinate: int, values: np.ndarray) -> np.ndarray:
    points = np.repeat(u[None], len(values), 0)
    points[:, coordinate] = values
    return points
