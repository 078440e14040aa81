"""Tell whether a component has shrunk onto a few rows or a tied value, in any units."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from pymc_em.estep.contract import TermFit
from pymc_em.model.types.space import TransformKind
from pymc_em.model.types.term import Term, TermGraph, for_each_graph
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.labels.components import ComponentSet, read_by
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.optimize.thresholds import CHANCE, MANY_PLACES, NARROW, NARROW_PLANE, SHARP


@dataclass(frozen=True)
class Collapse:
    """The rows on which a node of a term shrank."""

    fit: TermFit
    node: int
    rows: np.ndarray
    unbounded: bool
    """False for a finite but spurious peak."""
    n_needed: int = 0
    """The rows that such a peak's parameters take to determine."""

    @property
    def is_lost(self) -> bool:
        """Whether no further narrowing can make it a real cluster."""
        return self.unbounded or len(self.rows) <= max(self.n_needed, self.fit.term.draw_size + 1)


def find_collapses(
    objective: EMObjective,
    component_sets: Sequence[ComponentSet],
    run: Run,
    fits: Sequence[TermFit],
    shaken: np.ndarray,
) -> Iterator[Collapse]:
    """Those among `fits`. `shaken` is their `x` with the last digits changed."""
    jittered = cache(lambda: objective.marginal.posterior(shaken).fits)
    for number, fit in enumerate(fits):
        if fit.term.continuous and fit.term.response is not None:
            if _is_sharp(fit):
                yield from _lost_in_rounding(fit, jittered()[number])
            yield from _collapses(objective, component_sets, run, fit)


def _by_draw(fit: TermFit) -> np.ndarray:
    """The log-densities as (draw, node, row)."""
    shape = (*fit.elements.shape[:-2], *fit.weights.shape)
    return np.broadcast_to(fit.elements, shape).reshape(-1, *shape[-2:])


def _is_sharp(fit: TermFit) -> bool:
    """Whether some density is high enough for rounding to matter."""
    assert fit.term.response is not None
    largest = np.nanmax(np.abs(fit.term.response), initial=0) or 1
    least = SHARP - fit.term.draw_size * np.log(largest)
    return bool(((fit.elements > least) & (fit.weights > 0.5)).any())


def _lost_in_rounding(fit: TermFit, jittered: TermFit) -> Iterator[Collapse]:
    """The nodes whose density nothing but the limits of floating point has stopped."""
    term, elements, held = fit.term, _by_draw(fit), fit.weights > 0.5
    assert term.response is not None
    sizes = np.abs(term.response).reshape(-1, term.n_rows)
    # Numbers lie closer together near zero, where a sound density may be immense.
    sizes = np.where(sizes > 0, sizes, np.nanmax(sizes, initial=0) or 1).min(0)
    # Each cell of a draw, such as a step of a series, may be sound and yet narrow for its size.
    highest = max(200, 30 * term.draw_size) - term.draw_size * np.log(sizes)
    absurd = (np.abs(elements - _by_draw(jittered)) > 0.05) | (elements > highest)
    for node in np.flatnonzero((absurd.any(0) & held).any(1)).tolist():
        yield Collapse(fit, node, np.flatnonzero(absurd[:, node].any(0) & held[node]), True)


def _collapses(
    objective: EMObjective, component_sets: Sequence[ComponentSet], run: Run, fit: TermFit
) -> Iterator[Collapse]:
    term, elements = fit.term, _by_draw(fit)
    assert term.response is not None
    draws = term.response.reshape(-1, term.draw_size, term.n_rows)
    if len(draws) != len(elements) or term.is_whole:
        return
    weights = fit.weights * ~np.isnan(draws).any(1)[:, None] * elements.any(1, keepdims=True)
    is_held = (weights.sum(-1) > 0.5).any(0)
    counts = _row_weights(objective, term)
    weights *= counts / counts[counts > 0].min()
    mass = weights.sum(-1)
    log_spread = -np.vecdot(weights, np.where(weights > 0, elements, 0)) / mass
    is_series = term.n_rows == 1 < term.draw_size  # One draw has no spread to be compared with.
    may_run_away = np.full(mass.shape, not (is_series or _is_settled(objective, run)))
    if term.draw_size == 1 and may_run_away.any():  # Then all of its rows are tied.
        held = np.where(weights > 1e-6, draws, np.nan)
        may_run_away = np.fmax.reduce(held, -1) == np.fmin.reduce(held, -1)
    filled = np.flatnonzero(mass[0]).tolist() if term.draw_size > 1 else ()
    covariances = {node: scatter(draws[0], weights[0, node])[1] for node in filled}
    # (draw, node): by how much each is narrower than the others together, as a logarithm.
    total, count = _sums_of_others(np.stack([np.where(mass > 0, mass * log_spread, 0), mass]))
    shrinkage = np.fmin(log_spread - total / count, 0)

    def collapse(node: int, unbounded: bool, n_needed: int = 0) -> Collapse:
        rows = np.flatnonzero(fit.weights[node] > 0.1 * fit.weights[node].max())
        return Collapse(fit, node, rows, unbounded, n_needed)

    for node in np.flatnonzero(is_held).tolist():
        for draw in may_run_away[:, node].nonzero()[0]:
            if _runs_away(draws[draw], weights[draw, node], log_spread[draw, node]):
                yield collapse(node, True)
        if term.n_nodes > 1 and not term.effects:
            flatness = _narrowest_direction(covariances, mass[0], node) if covariances else 0
            widths = shrinkage[:, node], flatness
            if n_needed := _spurious_peak(objective, component_sets, run, fit, node, *widths):
                yield collapse(node, False, n_needed)


def _sums_of_others(values: np.ndarray) -> np.ndarray:
    """Along the last axis. Taking each from the total would lose the others beside a large one."""
    sums = np.zeros(values.shape)
    sums[..., 1:] = values[..., :-1].cumsum(-1)
    sums[..., :-1] += values[..., :0:-1].cumsum(-1)[..., ::-1]
    return sums


def _row_weights(objective: EMObjective, term: Term) -> np.ndarray:
    return objective.problem.row_weights(objective.problem.terms.index(term))


def _is_settled(objective: EMObjective, run: Run) -> bool:
    grad = run.grad[objective.space.scale != TransformKind.IDENTITY]
    return (
        run.status == Status.CONVERGED
        and np.abs(grad).max(initial=0) < 0.1 * objective.weight_scale
    )


def scatter(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and covariance of (cell, row) values; exactly zero for tied ones."""
    values, weights = values[:, weights > 0], weights[weights > 0] / weights.sum()
    shifted = values - values[:, [weights.argmax()]]
    mean = shifted @ weights
    centred = shifted - mean[:, None]
    return values[:, weights.argmax()] + mean, centred * weights @ centred.T


def _runs_away(values: np.ndarray, weights: np.ndarray, log_spread: float) -> bool:
    """Whether the node's rows have no spread in some direction, and its density has followed."""
    if not (held := np.flatnonzero(weights > 1e-6)).size:
        return False
    mean, covariance = scatter(values[:, held], weights[held])
    if not ((size := np.sqrt(covariance.diagonal())) > 0).all():
        overall = np.nanstd(values, 1)
        size = np.where(size > 0, size, np.where(overall > 0, overall, np.abs(mean) + (mean == 0)))
    variances = np.linalg.eigvalsh(covariance / size / size[:, None])
    plausible = np.log(size).sum() + np.log(17 * np.maximum(variances, 1e-5)).sum() / 2
    return bool(variances[0] < 1e-11 and log_spread < plausible)


def _spurious_peak(
    objective: EMObjective,
    component_sets: Sequence[ComponentSet],
    run: Run,
    fit: TermFit,
    node: int,
    shrinkage: np.ndarray,
    flatness: float,
) -> int | None:
    """`Collapse.n_needed`, if the node is narrow and gains no more than chance would give it."""
    term, space = fit.term, objective.space
    assert term.response is not None
    narrowness, log_volume = shrinkage.min() / term.draw_size, shrinkage.sum()
    if min(narrowness, flatness) > np.log(NARROW if term.draw_size > 1 else NARROW_PLANE):
        return None
    rows = np.flatnonzero(fit.weights[node] > 0.2 * fit.weights[node].max())
    rows, cells = rows[:: len(rows) // 500 + 1], term.response.reshape(-1, term.n_rows)
    own = np.any([component_set.own.any(0) for component_set in component_sets], 0)
    own &= _read_at(objective, term, node, rows)
    scales = own[space.places] & objective.scales
    if not scales.any():
        return None
    full_covariance = term.draw_size > 1 and own.sum() > 2 * len(cells)
    needed = term.draw_size + 1 if full_covariance else -(-int(own.sum()) // len(cells))
    widest = np.log(NARROW if term.draw_size > 1 else narrow_width(needed - 1))
    if min(narrowness, flatness) > widest:
        return None
    covariates = [column[..., rows].reshape(-1, len(rows)) for column in term.columns]
    values = np.nan_to_num(np.vstack([cells[:, rows], *covariates]))
    distinct = np.unique(values, axis=1).shape[1]
    log_tries = -(needed - 1) * log_volume
    if full_covariance:
        narrowness, log_volume = min(narrowness, flatness), min(log_volume, flatness)
        log_tries = -term.draw_size * narrowness
    # Each of the rows that determine a plane may come from any other node.
    chance = chance_gain(log_tries + max(needed - 1, 1) * np.log(term.n_nodes - 1), int(own.sum()))
    counts = _row_weights(objective, term)
    least = counts[counts > 0].min()
    # The noise of a coreset or of large weights is that of fewer rows, and so is the gain.
    gains = _gains(fit.weights[node], min(log_volume, np.log(NARROW)))
    gain = counts @ gains / max(least, objective.weight_scale)
    if distinct > 2 * needed and gain > chance:
        return None

    x = run.points[-1]
    pull = space.gradient(run.u, x, objective.prior(x)[1])[scales]
    held_by_prior = np.abs(pull).max() > 0.4 * fit.weights[node].sum()
    if narrowness > widest or held_by_prior:
        return None
    # A plane can pass through a few remote rows that have nothing else in common.
    are_enough = distinct > (needed if full_covariance else max(2 * (needed - 1), needed))
    # The others shrink away from any outlying rows that a flat node has picked for their plane.
    thinness = max(shrinkage.min() / term.draw_size - flatness, 0) * full_covariance
    needs = np.log(counts.sum() / least) + thinness
    return None if are_enough and _shortfall(fit, node, rows, counts) > needs else needed


def narrow_width(n_coefficients: float) -> float:
    """The share of the others' spread below which a component may owe its gain to chance."""
    return min(max(MANY_PLACES ** (-1 / max(n_coefficients, 1)), NARROW), NARROW_PLANE)


def chance_gain[T: (float, np.ndarray)](log_tries: T, n_parameters: float) -> T:
    """In nats, what a narrow component must gain to be proper. `CHANCE` gives the reason."""
    return log_tries + n_parameters + CHANCE


@for_each_graph
def _read_by_node(graph: TermGraph) -> dict[int, np.ndarray]:
    return {}


def _read_at(objective: EMObjective, term: Term, node: int, rows: np.ndarray) -> np.ndarray:
    """Whether the rows read each position in `x`. Only an index or a zero makes rows differ."""
    are_alike = all(column.dtype.kind == "f" and column.all() for column in term.columns)
    known = _read_by_node(term.graph) if are_alike else {}
    if node not in known:
        known[node] = read_by(objective, term.take(rows[:3]), np.eye(term.n_nodes)[[node]])[0]
    return known[node]


def _gains(responsibilities: np.ndarray, log_volume: float) -> np.ndarray:
    """About how many nats each row gains from a node with this share of the others' volume.

    What a remote row gains beyond that is left out, since a wide node would gain it too.
    """
    return -np.log(np.maximum(1 - responsibilities, np.exp(log_volume))) - responsibilities


def _narrowest_direction(covariances: dict[int, np.ndarray], mass: np.ndarray, node: int) -> float:
    """The logarithm of the least ratio of the node's spread to that within the other nodes."""
    others = [number for number in np.flatnonzero(mass).tolist() if number != node]
    if not others or not mass[node]:
        return 0.0
    within = np.average([covariances[other] for other in others], 0, mass[others])
    ratios = np.linalg.eigvals(np.linalg.pinv(within) @ covariances[node])
    return float(np.log(max(ratios.real.min(), 1e-300)) / 2)


def _shortfall(fit: TermFit, node: int, rows: np.ndarray, counts: np.ndarray) -> float:
    """How far the rows fall below what any other node usually gives. One in n falls by log n."""
    table = fit.elements.reshape(-1, *fit.elements.shape[-2:]).sum(0)
    usual = np.where(fit.weights > 0, fit.weights * table, 0) @ counts / (fit.weights @ counts)
    # Row by row, since those of a regression may each lie near a different node.
    shortfalls = np.delete(usual[:, None] - table[:, rows], node, 0)
    return float(np.median(np.fmin.reduce(shortfalls, initial=np.inf)))
