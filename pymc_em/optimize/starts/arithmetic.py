"""Starts for labels whose states share parameters: ``unit * k``, ``z @ sizes`` or ``mu[a, b]``.

Splitting or merging one such state cannot lead to another optimum.
"""

from itertools import batched, combinations, compress

import numpy as np

from pymc_em.compute.segments import SegmentSum
from pymc_em.model.drawn import is_discrete
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.features import slot_means
from pymc_em.optimize.starts.initializer import STATES_PER_SITE, InitialAssignment
from pymc_em.optimize.starts.split_merge import SWAP, SplitMerge

LEAST_SITES = 10
MOST_CYCLES, FREQUENCIES_PER_CYCLE = 64, 8
MOST_CLUSTERS, MOST_NODES = 10, 25
FEW_PLACES = 4
PEAKS = 3
"""So many spacings are tried, and so many of the starts are kept."""
CHANCE = 3.0
"""The highest peak of a periodogram of noise is about the logarithm of the number of cycles, and
seldom this much more."""


def shifted(moves: SplitMerge) -> list[InitialAssignment]:
    """The fit's labels one up, and one down. A few that are places, as knots are, go one by one."""
    (n_sites, n_states), modes = moves.r.shape, moves.r.argmax(1)
    numbers = np.arange(n_states)
    if _are_numbers(moves):
        shifts = (moves.states[(numbers + step).clip(0, numbers[-1])] for step in (-1, 1))
        return [_afresh(moves, "shift", moves.r @ shift) for shift in shifts]
    if n_sites > FEW_PLACES or n_states <= STATES_PER_SITE * n_sites:
        return []
    steps = np.multiply.outer([-2, -1, 1, 2], np.eye(n_sites, dtype=int)).reshape(-1, n_sites)
    places = (modes + steps).clip(0, numbers[-1])
    return [moves.start("shift", moves.states[own]) for own in places]


def in_runs(moves: SplitMerge) -> list[InitialAssignment]:
    """The best ways to give the data's clusters consecutive states, and leave the others empty."""
    own, weights, found = moves.component_set, moves.features.weights, []
    responses = [fit.term.response for fit in moves.term_fits if fit.term.response is not None]
    if not _are_numbers(moves) or sum(map(len, responses)) != 1:
        return []
    # Ties are no clusters.
    if (most := min(own.n_states, MOST_CYCLES, len(np.unique(responses[0])) // 2)) <= 2:
        return []
    # The second feature may be the logarithm in the data's density.
    for line in moves.features.with_covariates.T[:2]:
        found += _cells(line, weights, most)
        found += _clusters(line, weights, most, moves.rng) if own.weights.sum() > 2 else []
    runs = [
        first + rising
        for cells in found
        for rising in (cells, cells.max() - cells)
        for first in range(min(own.n_states - cells.max(), MOST_CYCLES))
    ]
    logps = [
        moves.initializer.logps([_afresh(moves, "", moves.states[run]) for run in batch])
        for batch in batched(runs, moves.initializer.objective.batch_size)
    ]
    best = np.argsort(-np.concatenate([[], *logps]))[:PEAKS]
    return [_afresh(moves, "consecutive states", moves.states[runs[at]]) for at in best]


def of_counts(objective: EMObjective, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The same for a count with no upper bound: starts (start, coordinate), made from `u`."""
    problem, points = objective.problem, u[None][:0]
    terms = [term for term in problem.terms if term.kind == "data" and term.effects]
    if len(problem.effects) != 1 or not is_discrete(count := problem.effects[0]):
        return points
    data = [(t.effects[0], t.response) for t in terms if t.response is not None]
    if not (data := [own for own in data if np.isfinite(slot_means(*own)).any()]):
        return points
    line, most = slot_means(*data[0]).mean(0), min(MOST_CYCLES, len(np.unique(data[0][1])) // 2)
    if most <= 2 or count.size < LEAST_SITES:
        return points
    line, weights = np.nan_to_num(line, nan=np.nanmean(line)), problem.site_weights(count)
    for cells in _cells(line, weights, most) + _clusters(line, weights, most, rng):
        # The first cycle may hold nothing but strays.
        runs = np.stack([cells, cells.max() - cells])[:, None] + np.c_[-1 : cells.max() + 1]
        values = runs.clip(0).reshape(-1, count.size) + count.domain.low
        starts = objective.start_from({count.name: values}, np.tile(u, (len(values), 1)))
        points = np.vstack([points, starts])
    return points[np.argsort(-objective.logps(points))[:PEAKS]] if len(points) else points


def _are_numbers(moves: SplitMerge) -> bool:
    own = moves.component_set
    return not own.components.size and own.n_states > 2 and len(moves.r) >= LEAST_SITES


def _cells(line: np.ndarray, weights: np.ndarray, most: int) -> list[np.ndarray]:
    """For each clear peak of the sites' periodogram, the number of each site's cycle."""
    line = (line - line.min()) / (np.ptp(line) or 1)
    cycles = np.arange(1, most, 1 / FREQUENCIES_PER_CYCLE)
    sums = np.array([weights @ np.exp(2j * np.pi * count * line) for count in cycles])
    power = np.abs(sums) ** 2 / (weights @ weights)
    is_peak = power[1:-1] > np.maximum(power[:-2], power[2:]).clip(np.log(most) + CHANCE)
    peaks = sorted(1 + np.flatnonzero(is_peak), key=lambda at: -power[at])[:PEAKS]
    found = (np.rint(cycles[at] * line - np.angle(sums[at]) / (2 * np.pi)) for at in peaks)
    return [(own - own.min()).clip(max=most - 1).astype(int) for own in found]


def _clusters(
    line: np.ndarray, weights: np.ndarray, most: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """For each number of clusters, that of each site, in rising order."""
    counts = range(2, min(most, MOST_CLUSTERS) + 1)
    found = (partitions.k_means(rng, line[:, None], weights, count) for count in counts)
    return [np.argsort(np.argsort(line @ r / (r.sum(0) + 1e-300)))[r.argmax(1)] for r in found]


def by_residuals(moves: SplitMerge) -> list[InitialAssignment]:
    """Where a row reads several labels, sort each one's sites by what the others leave over.

    The sites of a row all have the same data, so no other start tells a small summand from a large.
    """
    own, starts = moves.component_set, []
    firsts = dict(zip(own.labels, np.cumsum([0, *(label.size for label in own.labels)])))
    for fit in moves.term_fits:
        term = fit.term
        if len(term.labels) < 2 or term.response is None:
            continue
        for number, slot in enumerate(term.labels):
            if slot.latent not in firsts or len(sites := np.unique(slot.sites)) < LEAST_SITES:
                continue
            others = np.unique(np.delete(term.states, number, 0), axis=1, return_inverse=True)[1]
            shares = SegmentSum(others, int(others.max()) + 1).sum(fit.weights.T).T
            values = np.nan_to_num(term.response)
            left = values - values @ shares.T / (shares.sum(1) + 1e-300) @ shares
            sites = sites[sites >= 0]
            points = slot_means(slot, left)[:, sites].T
            at = firsts[slot.latent] + sites
            weights = moves.features.weights[at]
            found = partitions.k_means(moves.rng, points, weights, own.n_states)
            order = np.argsort(points.sum(1) @ found / (found.sum(0) + 1e-300))
            for states in (order, order[::-1]):
                r = moves.r.copy()
                r[at] = found[:, states]
                starts.append(_afresh(moves, "residuals", r))
    return starts


def swapped_within(moves: SplitMerge, logp: float) -> list[InitialAssignment]:
    """In a table ``mu[a, b]``, the states of `b` may be in another order for each `a`."""
    own, starts = moves.component_set, []
    for fit in moves.term_fits:
        if len(fit.term.labels) != 2 or fit.term.effects or fit.term.n_nodes > MOST_NODES:
            continue
        for slot, states in zip(fit.term.labels, fit.term.states[::-1]):
            if own.labels == (slot.latent,):
                shares = (states == np.unique(states)[:, None]) @ fit.weights
                by_site = slot_means(slot, shares)[..., None]
                for pair in combinations(range(own.n_states), 2):
                    swaps = np.where(by_site > 0.5, moves.swapped(*pair), moves.r)
                    starts += [_afresh(moves, SWAP, r) for r in swaps]
    gains = moves.initializer.logps(starts) - logp if starts else np.empty(0)
    return list(compress(starts, gains > 0))


def _afresh(moves: SplitMerge, origin: str, r: np.ndarray) -> InitialAssignment:
    responsibilities = moves.fit.responsibilities | {moves.component_set: r}
    return InitialAssignment(origin, responsibilities, moves.initializer.base_point)
