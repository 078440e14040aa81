"""Some weighted windows of long sequences, which stand in for them during the search.

A window starts from no particular state, so it tells of the emissions and moves as a whole
sequence would. Windows with remote values are drawn more often, and weighted back.
"""

from dataclasses import replace

import numpy as np

from pymc_em.compute.terms.rows import Rows
from pymc_em.model.problem import Problem
from pymc_em.model.types.ranges import are_same, count_by
from pymc_em.model.types.sequences import Sequences
from pymc_em.model.types.term import Term
from pymc_em.model.types.units import Part, Units, find_units
from pymc_em.optimize.coreset.units import centred_parts

LEAST_STEPS = 15_000
STEPS_PER_PARAMETER = 400
N_WINDOWS = 80
LEAST_SAVING = 3
SHARES = 0.55, 0.3, 0.15
"""Of the windows drawn: evenly, for remote values, and for being the first of a sequence."""


def choose_windows(problem: Problem, x: np.ndarray) -> Problem | None:
    """The problem on a few windows; None if they save little, or mislead. `x` is any point."""
    times = [label.times for label in problem.labels if label.times is not None]
    n_steps = sum(map(len, times))
    size = max(LEAST_STEPS, STEPS_PER_PARAMETER * len(x), 40 * n_steps**0.5)
    length = int(size / N_WINDOWS)
    if n_steps < LEAST_SAVING * size or max(t.max() for t in times) < 2 * length:
        return None
    if len(problem.labels) < len(problem.latents) or _forbids_moves(problem, x):
        return None
    windows, opening = (_cut_plain if problem.sequences else _cut)(problem, length)
    rows = np.sum([count_by(u, len(opening)) for u in windows.units.of_rows], 0)
    if rows.max() > rows.sum() * size / n_steps / 10:  # A label of the whole sequence ties them.
        return None
    chance = np.ones(len(opening))
    odds = windows.units.weights * np.array([chance, _remoteness(windows), opening])
    for part in windows.units.parts:
        wanted = max(len(chance[part.units]) * size / n_steps, 4)
        if len(chance[part.units]) > max(wanted, size / length / 4):
            own = odds[:, part.units]
            shares = own / np.maximum(own.sum(1, keepdims=True), 1e-300)
            chance[part.units] = np.minimum(wanted * (SHARES @ shares), 1)
    order = np.argsort(opening, kind="stable")  # Or even steps could fall between all the openings.
    drawn = np.diff(np.floor(np.cumsum(np.r_[0.5, chance[order]]))) > 0
    units = np.union1d(order[drawn], np.flatnonzero(chance == 1))
    return windows.subset(units, windows.units.weights[units] / chance[units])


def _forbids_moves(problem: Problem, x: np.ndarray) -> bool:
    """If so, the order of the states may only show in moves that no window holds."""
    moves = (term.take(slice(100)) for term in problem.terms if len(_times_read(term, 1)) > 1)
    tables = (Rows(problem.layout, t.graph, t.columns).table(x) for t in moves if t.kind != "data")
    return any((table == -np.inf).any() for table in tables)


def _times_read(term: Term, n_rows: int | None = None) -> list[np.ndarray]:
    """For each slot of a chain, the time that each row reads; NaN for none."""
    slots = [(s.latent.times, s.sites[:n_rows]) for s in term.labels if s.latent.times is not None]
    return [np.where(sites < 0, np.nan, times[sites]) for times, sites in slots]


def _cut(problem: Problem, length: int) -> tuple[Problem, np.ndarray]:
    """The problem without the rows that join windows, and whether each unit opens a sequence."""
    terms, row_weights = [], []
    for number, term in enumerate(problem.terms):
        rows: np.ndarray | slice = slice(None)
        if len(times := _times_read(term)) > 1:
            rows = ~(np.fmin.reduce(times) // length < np.fmax.reduce(times) // length)
        if (kept := term.take(rows)).n_rows:
            terms.append(kept)
            row_weights.append(problem.row_weights(number)[rows])
    units = find_units(terms, problem.latents, {})
    weights, opening = np.ones(len(units)), np.zeros(len(units), bool)
    for of_rows, own in zip(units.of_rows, row_weights):
        weights[of_rows] = own
    for label in problem.labels:
        if label.times is not None:
            opening[units.of_sites[label.name][label.times == 0]] = True
    return replace(problem, terms=tuple(terms), units=replace(units, weights=weights)), opening


def _cut_plain(problem: Problem, length: int) -> tuple[Problem, np.ndarray]:
    """The same for a plain chain, with no array that has every step."""
    sequences = problem.sequences
    assert sequences
    counts = -(-np.diff(sequences.bounds) // length)
    owners = np.arange(len(sequences)).repeat(counts)
    places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    windows = Sequences(np.r_[sequences.bounds[owners] + length * places, sequences.bounds[-1]])
    terms = []
    for term in problem.terms:
        if sequences.role(term) == "move":
            ends = [are_same(slot.sites, sequences.before) for slot in term.labels]
            labels = tuple(
                replace(slot, sites=windows.before if is_before else windows.after)
                for slot, is_before in zip(term.labels, ends)
            )
            term = replace(term, labels=labels, rows=windows.moves_among(owners))
        terms.append(term)
    (part,), (label,) = problem.units.parts, problem.labels
    units = Units(
        tuple(map(windows.of_rows, terms)),
        {label.name: windows.of_steps},
        problem.units.weights[owners],
        (Part(part.name, slice(0, len(windows)), (len(windows),), None),),
    )
    return replace(problem, terms=tuple(terms), units=units), places == 0


def _remoteness(windows: Problem) -> np.ndarray:
    """High for a window with a far or a rare value, such as a brief state or a known one."""
    remoteness = np.zeros(len(windows.units))
    for term, units in zip(windows.terms, windows.units.of_rows):
        for cell in (cell for column in term.columns for cell in column.reshape(-1, term.n_rows)):
            if (spread := sum(c @ c for _, c in centred_parts(cell)) / len(cell)) > 0:
                totals = np.zeros(len(remoteness))
                for part, centred in centred_parts(cell):
                    powers = np.square(np.square(centred**2 / spread))
                    np.add.at(totals, np.asarray(units[part]), powers)
                remoteness += totals / totals.sum()
    return remoteness
