"""Starts at other peaks. A frequency has one at every turn, and others may have several."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_em.mstep.penalized_q import PenalizedQ
from pymc_em.mstep.step import MStep
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.multistart import MultiStart
from pymc_em.optimize.scanning.bumps import at_misfits, find_bumps
from pymc_em.optimize.scanning.lengths import at_lengths
from pymc_em.optimize.scanning.lines import GRID, along, at_data, on_grid, scanned
from pymc_em.optimize.scanning.reflections import reflected
from pymc_em.optimize.starts.lengths import length_grids

KNOTS = 25
PEAKS, MOST_TURNS = 3, 10
N_PHASES, MOST_VALUES, SCAN_WORK = (4, 16), 20_000, 10**7
HARMONICS = np.array([2, 0.5])
ROUGH = 0.45
"""Unrelated heights turn at two points in three, and resolved ones at far fewer."""


def scan_for_peaks(multistart: MultiStart) -> None:
    """Add starts along each frequency, knot, length-scale and bump, for as long as one wins."""
    objective, smoothness = multistart.objective, multistart.objective.smoothness
    frequencies = scanned(objective.space, smoothness.periodic)
    knots = scanned(objective.space, smoothness.hinges | smoothness.jumps)
    lengths, bumps = length_grids(objective), find_bumps(objective)

    if not (frequencies.size or knots.size or lengths or bumps or objective.problem.effects):
        return

    def scan(u: np.ndarray, knots: np.ndarray) -> None:
        lines = [_at_knots(objective, u, at, knots) for at in knots]
        found = [*_at_frequencies(objective, u, frequencies)]
        found += [_peaks(points, objective.logps(points)) for points in lines]
        found += at_lengths(objective, u, lengths, multistart.context.base_point)
        found += [at_misfits(objective, u, bumps)] if bumps else []
        found.append(reflected(objective, u))
        if starts := [start for peaks in found for start in peaks[:PEAKS]]:
            multistart.enter(np.array(starts), ["scan"] * len(starts))

    if not (best := multistart.best):  # A prior's pole may have drawn every threshold to an end.
        scan(objective.space.unconstrain(objective.model_graph.typical), knots)
    elif frequencies.size:  # The best may be half a wave of vast height, which fits no other.
        ranked = sorted((run for run in multistart.runs if run.points), key=multistart.score)
        bar = best.objective - objective.weight_scale
        if lower := [run for run in ranked if run.objective < bar]:
            scan(lower[len(lower) // 2].u, knots[:0])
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
    lines = {at: along(u, at, grid) for at, grid in grids.items()}
    yield from (_peaks(lines[at], own) for at, own in heights.items())
    phases = [at for at, own in heights.items() if _is_phase(own)]
    rng, space = np.random.default_rng(0), objective.space
    for at in np.setdiff1d(coordinates, phases):  # A harmonic fits a part of any other shape.
        x, place = space.constrain(u), space.places[at]
        points = space.unconstrain(along(x, place, x[place] * HARMONICS))
        yield points[np.isfinite(points).all(1)]
    for at in np.setdiff1d(coordinates, phases) if phases else ():
        count = int(np.clip(_most_values(objective) // len(lines[at]), *N_PHASES))
        points = np.tile(lines[at], (count, 1, 1))
        for phase in phases:  # Those of other waves must stay, if those are to keep their fit.
            is_drawn = rng.random(count) < 2 / (1 + len(phases))
            points[is_drawn, :, phase] = rng.choice(grids[phase], (is_drawn.sum(), 1))
        logps = objective.logps(np.concatenate(points)).reshape(count, -1)
        redrawn = np.tile(objective.off_boundary(u), (PEAKS, 1))
        redrawn[:, phases] = np.transpose([rng.choice(grids[phase], PEAKS) for phase in phases])
        yield redrawn  # A phase may have stopped at the end of its interval.
        yield _peaks(points[logps.argmax(0), np.arange(len(lines[at]))], logps.max(0))


def _most_values(objective: EMObjective) -> float:
    """Those that a scan can afford. A kernel has far more entries than its term has rows."""
    n_entries = objective.marginal.traits.n_entries
    n_entries += sum(term.draw_size**2 for term in objective.problem.terms)
    return SCAN_WORK / (objective.work + n_entries / 4)


def _resolved(objective: EMObjective, u: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid, halved wherever it misses ripples, and its heights. Long series have narrow peaks."""
    grid = on_grid(objective, u, at, 3 * GRID)
    logps = objective.logps(along(u, at, grid))
    while len(grid) < min(MOST_VALUES, _most_values(objective)) and not _is_phase(logps):
        slopes = np.diff(logps) * (np.abs(np.diff(logps)) > 1e-6 * objective.weight_scale)
        turns = np.convolve(slopes[1:] * slopes[:-1] < 0, np.ones(12) / 12)[5:-5]
        if not (new := ((grid[1:] + grid[:-1]) / 2)[turns > ROUGH]).size:
            break
        order = np.argsort(grid := np.append(grid, new))
        grid, logps = grid[order], np.append(logps, objective.logps(along(u, at, new)))[order]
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
    space, values = objective.space, at_data(objective, u, coordinate, KNOTS)
    gaps = np.diff(values)  # Knots lie between rows, so that no difference step crosses one.
    values = (values[:-1] + gaps / 2)[gaps > 1e-6 * gaps.max(initial=0)]
    afresh = space.coefficients.copy()
    afresh[knots] = False
    points = along(objective.off_boundary(u), coordinate, np.union1d(values, u[coordinate]))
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
