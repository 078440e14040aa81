"""The moments and distribution functions of univariate distributions, from their logp alone.

`logp` takes values with a leading axis and then the shape of `inside`.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import logsumexp

Density = Callable[[np.ndarray], np.ndarray]

STEP = 0.2
DISTANCES = np.exp(np.arange(-40, 40, STEP))
"""Evenly spaced in the logarithm, so that they resolve a distribution of any scale."""
MAX_COUNTS, WIDEST_GAP = 2**18, 2**13
"""Counts whose probabilities fall short of one are searched for another mode this far."""
FEWEST_GRIDS, MOST_GRIDS = 8, 64
"""So are the gaps in the grid, by interleaving others."""
MASS_ERROR = 1e-5


def _counts(logp: Density, centre: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Offsets and their probabilities, outwards from `centre` until those are used up."""
    total, start = np.zeros(centre.shape), 0
    while start < MAX_COUNTS:
        steps = np.arange(start, start + np.clip(start, 32, 512))
        offsets, start = np.r_[steps, -1 - steps], start + len(steps)
        mass = np.exp(np.fmax(logp(np.add.outer(offsets, centre)), -np.inf))
        total += mass.sum(0)
        yield offsets, mass
        # A custom log-probability may leave its constant out.
        missing = np.abs(total - 1)
        ended = (mass.sum(0) <= 1e-14 * total) & ((missing < MASS_ERROR) | (start > WIDEST_GAP))
        if (ended | (missing < 1e-11)).all():
            return


def count_moments(logp: Density, inside: np.ndarray) -> tuple[np.ndarray, ...]:
    """The mean, the variance and the logarithm of the total mass, by a sum."""
    centre, powers = np.round(inside), np.arange(3.0)[:, None]
    sums = np.asarray(sum(np.tensordot(k**powers, mass, 1) for k, mass in _counts(logp, centre)))
    shift = sums[1] / sums[0]
    return centre + shift, sums[2] / sums[0] - shift**2, np.log(sums[0])


def count_cdf(logp: Density, inside: np.ndarray, value: np.ndarray) -> np.ndarray:
    """The probability of `value` or less."""
    centre, (below, total) = np.round(inside), np.zeros((2, *inside.shape))
    for offsets, mass in _counts(logp, centre):
        below += np.where(np.add.outer(offsets, centre) <= value, mass, 0).sum(0)
        total += mass.sum(0)
    return below / total


def real_cdf(logp: Density, inside: np.ndarray, value: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The probability of `value` or less, from the mass on either side of it."""
    ends = _support(logp, inside)
    below, above = _log_moments(logp, np.clip(value, *ends), ends, scale)[0]
    return np.exp(below - np.logaddexp(below, above))


def _trapezoids(
    logp: Density, centre: np.ndarray, ends: np.ndarray, scale: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """Offsets from `centre` and their log-masses, as (distance, side, ...)."""
    room = np.abs(ends - centre)
    distances = scale * DISTANCES.reshape(-1, *[1] * room.ndim)
    used = 1 / (1 + distances / room)
    offsets = np.sign(ends - centre) * distances * used
    values = centre + offsets
    log_mass = logp(values.reshape(-1, *centre.shape)).reshape(values.shape)
    within = (ends[0] < values) & (values < ends[1]) & (log_mass < np.inf)  # Not rounded to a pole.
    log_mass = np.where(within, log_mass + np.log(STEP * distances * used**2), -np.inf)
    return offsets, np.fmax(log_mass, -np.inf)


def _log_moments(
    logp: Density,
    centre: np.ndarray,
    ends: np.ndarray,
    scale: np.ndarray | float,
    elsewhere: np.ndarray | float = 0.0,
    count: int = 1,
) -> np.ndarray:
    """The logarithms of the first moments of the distance from `centre`, as (power, side, ...).

    A second mode far from the centre falls between the points of one grid. So the step is halved
    until the mass, with that which lies `elsewhere`, is one or no longer changes.
    """
    sums, before, n_grids = np.full((count, 2, *centre.shape), -np.inf), np.nan, 1
    while True:
        for shift in np.arange(n_grids > 1, n_grids, 2) / n_grids:
            offsets, log_mass = _trapezoids(logp, centre, ends, scale * np.exp(STEP * shift))
            lengths = np.log(np.fmax(np.abs(offsets), 1e-300))
            sums = np.logaddexp(sums, [logsumexp(log_mass + k * lengths, 0) for k in range(count)])
        total = np.logaddexp(*sums[0]) - np.log(n_grids)
        settled = ~(np.abs(total - before) > MASS_ERROR) & (n_grids >= FEWEST_GRIDS)
        short = np.abs(np.exp(total) + elsewhere - 1) > MASS_ERROR
        if n_grids == MOST_GRIDS or not (short & ~settled & (total > -np.inf)).any():
            return sums - np.log(n_grids)
        before, n_grids = total, 2 * n_grids


def real_moments(
    logp: Density, inside: np.ndarray, atoms: np.ndarray, scale: float
) -> tuple[np.ndarray, ...]:
    """The same by the trapezoid rule. The two `atoms`, where finite, have their own probability.

    A mean that does not exist is NaN, and such a variance is infinite.
    """
    ends, centre = _support(logp, inside), inside
    unbounded = np.abs(ends - centre) > scale * DISTANCES[-1]
    for _ in range(20):
        found = _trapezoids(logp, centre, ends, scale)
        offsets, log_mass = (array.reshape(-1, *centre.shape) for array in found)
        mass = np.exp(log_mass - log_mass.max(0))
        # Mass far from the centre falls on few points: move there, if the density is higher.
        mode = centre + np.take_along_axis(offsets, log_mass.argmax(0)[None], 0)[0]
        moves = (mass.sum(0) < 6) & np.greater(*logp(np.stack([mode, centre])))
        no_total = (unbounded & (mass[-2:] == 1)).any(0)
        if not (moves & ~no_total).any():
            break
        centre = np.where(moves, mode, centre)
    no_mean, no_variance = (
        (part[-2:] * unbounded).sum(0) > 1e-5 * part.sum(0)
        for part in (mass * abs(offsets), mass * offsets**2)
    )
    is_atom = np.isfinite(atoms)
    log_atoms = np.where(is_atom, logp(np.where(is_atom, atoms, centre)), -np.inf)
    log_atoms, at = np.fmax(log_atoms, -np.inf), np.where(is_atom, atoms - centre, 0)
    elsewhere = np.where(no_total, np.nan, np.exp(log_atoms).sum(0))  # No finer grid would help.
    sums = _log_moments(logp, centre, ends, scale, elsewhere, 3)
    total = logsumexp([*sums[0], *log_atoms], 0)
    (_, (left, right), squares), shares = np.exp(sums - total), np.exp(log_atoms - total)
    shift = right - left + (shares * at).sum(0)
    variance = (squares + shares * at**2).sum(0) - shift**2
    mean, total = np.where(no_mean, np.nan, centre + shift), np.where(no_total, np.inf, total)
    return mean, np.where(no_variance, np.inf, variance), total


def _support(logp: Density, inside: np.ndarray) -> np.ndarray:
    """The lowest and highest values of positive density, by bisection over all the floats."""

    def ordered(bits: np.ndarray) -> np.ndarray:
        return np.where(bits < 0, np.iinfo("int64").min - bits, bits)

    good = ordered(np.stack([inside, inside]).view("int64"))
    bad = ordered(np.multiply.outer([-1e150, 1e150], np.ones_like(inside)).view("int64"))
    for _ in range(64):
        middle = (good >> 1) + (bad >> 1) + (good & bad & 1)
        possible = logp(ordered(middle).view(float)) > -np.inf
        good, bad = np.where(possible, middle, good), np.where(possible, bad, middle)
    return ordered(good).view(float)
