"""Find the mode of the latents by Newton's method, each unit with a step length of its own.

A Hessian and its factor cost several gradients, so each serves further steps for as long as those
converge quickly: the chord method.
"""

from dataclasses import dataclass

import numpy as np

from pymc_em.estep.gaussian.reader import FAR
from pymc_em.estep.laplace.system import (
    Expansion,
    Linear,
    Precision,
    System,
    total_grad,
    total_logp,
)

FD_STEP = 2e-4
"""In standard deviations. Differences of the gradient then give the Hessian to about 1e-9."""
SETTLED = 1e-13
"""The squared length of the last step, in standard deviations for each site."""
MOST_STEPS, MOST_RETREATS = 100, 50
"""A unit whose steps were shortened so often in all lies against a wall, and has no mode."""
MOST_CHORDS, SLOW = 12, 0.05
"""A factor is given up once a step's squared length is this share of the last one's."""
SAFE = 0.01
"""In standard deviations: a shorter step needs no check that it gains."""
CHORD_WORK = 2000
"""In a smaller system, a Hessian takes no longer than a gradient."""
NEAR = 1e-3
"""A guess whose squared distance from a mode is less, in standard deviations, has no rival."""


@dataclass(frozen=True, eq=False)
class Mode:
    """Where the search ended, for each start."""

    x: np.ndarray
    parts: list[Linear]
    t: np.ndarray
    expansions: list[Expansion]
    precision: Precision
    gaussian_entries: np.ndarray
    """What the Gaussian cells add to the precision."""
    step: np.ndarray
    """Newton's next, which is too short to take."""
    found: np.ndarray
    """(start, unit): whether this is a mode."""
    steady: np.ndarray
    """(start, position): whether the curvature had stopped changing."""


def first_guess(system: System, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Near the mode of the Gaussian terms alone, and the scale that those give each latent."""
    t = np.zeros((len(x), system.sites.size + 1))
    parts = [Linear(design, x) for design in system.designs if design.cells.is_gaussian]
    if not parts:
        return t, t + 1
    expansions = [_expand(part, x, t, t) for part in parts]
    entries = np.asarray(sum(p.precision(e.curvature) for p, e in zip(parts, expansions)))
    diagonal = entries[: system.sites.size]
    diagonal[:] = np.where(diagonal > 0, diagonal * (1 + 1e-10), 1)
    precision = Precision.of(system, entries)
    scale = precision.diagonal**-0.5
    # Symmetry would hold a product of two latents on its saddle.
    t[:, :-1] = 0.01 * np.minimum(scale[:, :-1], 1) * np.cos(np.arange(system.sites.size))
    return t + np.nan_to_num(precision.solve(total_grad(parts, expansions))), scale


class Density:
    """The log-density of the latents at each `x`. Its values are by (start, unit)."""

    def __init__(self, system: System, x: np.ndarray, t: np.ndarray):
        self.system, self.x = system, x
        self.parts = [Linear(design, x) for design in system.designs]
        self._exact = {p: _expand(p, x, t, t) for p in self.parts if p.cells.is_gaussian}
        self.gaussian_entries = np.zeros((system.pattern.n_entries, len(x)))
        for part, own in self._exact.items():
            self.gaussian_entries += part.precision(own.curvature)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        exact, x = self._exact, self.x
        by_cell = (
            exact[p].moved(p(t)).logp if p in exact else p.cells.logp(x, p(t)[:, None])[:, 0]
            for p in self.parts
        )
        return total_logp(self.parts, by_cell)

    def with_grad(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logps, grad = [], np.zeros(t.shape)
        for part in self.parts:
            if part in self._exact:
                _, logp, slope, _ = self._exact[part].moved(part(t))
            else:
                logp, slope = (own[:, 0] for own in part.cells.with_grad(self.x, part(t)[:, None]))
            logps.append(logp)
            grad += part.pull_back(slope)
        return total_logp(self.parts, logps), grad

    def grad(self, t: np.ndarray) -> np.ndarray:
        exact, x = self._exact, self.x
        slopes = (
            exact[p].moved(p(t)).grad if p in exact else p.cells.grad(x, p(t)[:, None])[:, 0]
            for p in self.parts
        )
        return np.asarray(sum(part.pull_back(own) for part, own in zip(self.parts, slopes)))

    def expand(self, t: np.ndarray, scale: np.ndarray) -> list[Expansion]:
        exact, x = self._exact, self.x
        return [exact[p].moved(p(t)) if p in exact else _expand(p, x, t, scale) for p in self.parts]

    def precision(
        self, expansions: list[Expansion], flipped: np.ndarray | None = None
    ) -> Precision:
        entries = self.gaussian_entries.copy()
        for part, own in zip(self.parts, expansions):
            if part not in self._exact:
                flags = None if flipped is None else flipped[:, part.cells.units]
                entries += part.precision(_downward(own.curvature, flags))
        return Precision.of(self.system, entries)


def highest(system: System, x: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """From (start, guess, array, position), those whose first array is likeliest for each unit."""
    n_starts, count = guesses.shape[:2]
    x, t = x.repeat(count, 0), guesses[:, :, 0].reshape(n_starts * count, -1)
    parts = [Linear(design, x) for design in system.designs]
    logps = total_logp(parts, (part.cells.logp(x, part(t)[:, None])[:, 0] for part in parts))
    best = np.fmax(logps, -np.inf).reshape(n_starts, count, -1).argmax(1)
    return np.take_along_axis(guesses, best[:, None, None, system.owners], 1)[:, 0]


def by_chords(
    density: Density,
    precision: Precision,
    t: np.ndarray,
    value: np.ndarray,
    grad: np.ndarray,
    before: float = np.inf,
) -> np.ndarray:
    """Where the steps of an earlier `precision` lead. The last had a squared length of `before`."""
    system = density.system
    for _ in range(MOST_CHORDS):
        step = precision.solve(grad)
        decrement = system.by_unit(step * grad)
        usable = np.isfinite(value + decrement)
        total = decrement[usable].sum()
        if not total <= SLOW * before:
            break
        moves = np.where(usable[:, system.owners], step, 0)
        left = decrement[usable] * max(total / before, total)
        if (left <= np.broadcast_to(SETTLED / 10 * system.unit_sizes, usable.shape)[usable]).all():
            return t + moves
        least, before = _least(value, decrement), total
        if total < SAFE**2:
            grad = density.grad(t + moves)
        else:
            value, grad = density.with_grad(t + moves)
            if (fell := usable & ~(value >= least)).any():
                return t + np.where(fell[:, system.owners], 0, moves)
        t = t + moves
    return t


def _least(value: np.ndarray, decrement: np.ndarray) -> np.ndarray:
    """What a step must reach. Rounding may hide a small gain."""
    return np.where(decrement < SAFE**2, -1e300, value - 1e-12 * np.abs(value))


def find_mode(density: Density, t: np.ndarray, scale: np.ndarray) -> Mode:
    """Climb from `t`, where the latents have about this `scale`."""
    system, parts, expansions = density.system, density.parts, density.expand(t, scale)
    alive = np.isfinite(total_logp(parts, (own.logp for own in expansions)))
    before, retreats = np.full(alive.shape, np.inf), np.zeros(alive.shape, int)
    for remaining in reversed(range(MOST_STEPS)):
        precision, grad = density.precision(expansions), total_grad(parts, expansions)
        concave = np.isfinite(precision.log_volume)
        if (alive & ~concave).any():
            precision = density.precision(expansions, ~concave)
        step, new_scale = precision.solve(grad), precision.diagonal**-0.5
        decrement = system.by_unit(step * grad)
        # A latent that runs off to infinity gains ever less, but its curvature fades as fast.
        steady = np.abs(np.log(new_scale / scale)) < 0.2
        stuck = (decrement < 1e-6) & (decrement > before / 2) & concave
        found = ((decrement <= SETTLED * system.unit_sizes) | stuck) & concave
        found &= system.by_unit(1.0 * ~steady) == 0
        alive &= np.isfinite(decrement)
        going = alive & ~found
        if not (going.any() and remaining):
            break
        scale = np.where(np.isfinite(new_scale), new_scale, scale)
        moves, before = np.where(going[:, system.owners], step, 0), np.where(found, 0, decrement)
        least = _least(total_logp(parts, (own.logp for own in expansions)), decrement)
        if goes_on := (total := decrement[going].sum()) > 1e-6 and system.work > CHORD_WORK:
            value, grad = density.with_grad(t + moves)
        else:
            expansions = density.expand(t + moves, scale)
            value = total_logp(parts, (own.logp for own in expansions))
        if (fell := going & ~(value >= least)).any():
            while fell.any():
                retreats += fell
                alive &= retreats < MOST_RETREATS
                moves = np.where(fell[:, system.owners], 0.3 * moves, moves)
                fell &= alive & ~(density(t + moves) >= least)
            expansions = density.expand(t := t + moves, scale)
        elif goes_on:
            t = by_chords(
                density, precision, t + moves, np.where(going, value, np.nan), grad, total
            )
            expansions = density.expand(t, scale)
        else:
            t = t + moves
    entries, found = density.gaussian_entries, found & alive
    return Mode(density.x, parts, t, expansions, precision, entries, step, found, steady)


def _expand(part: Linear, x: np.ndarray, t: np.ndarray, scale: np.ndarray) -> Expansion:
    at, size = part(t), part.cells.n_predictors
    centre, axes = at[:, None], np.eye(size)[:, :, None]
    if part.cells.is_gaussian:
        far = np.broadcast_to(-FAR * axes, (len(at), size, *at.shape[1:]))
        logp, grad = part.cells.with_grad(x, np.concatenate([centre, far], 1))
        return Expansion(at, logp[:, 0], grad[:, 0], (grad[:, 1:] - grad[:, :1]) / FAR)
    steps = (at + np.maximum(FD_STEP * part.scales(scale), 1e-10 * np.abs(at) + 1e-150)) - at
    moves = axes * steps[:, None]
    logp, grad = part.cells.around(x, np.concatenate([centre, centre - moves, centre + moves], 1))
    curvature = (grad[:, 1 : size + 1] - grad[:, size + 1 :]) / (2 * steps[:, :, None])
    if size > 1:
        curvature = (curvature + curvature.swapaxes(1, 2)) / 2
    return Expansion(at, logp, grad[:, 0], curvature)


def _downward(curvature: np.ndarray, flags: np.ndarray | None) -> np.ndarray:
    """With each flagged (start, cell) made concave, so that Newton's step leads uphill."""
    if flags is None:
        return curvature
    result = np.moveaxis(curvature, -1, 1).copy()
    values, vectors = np.linalg.eigh(np.nan_to_num(result[flags], posinf=0, neginf=0))
    result[flags] = vectors * np.abs(values)[:, None] @ vectors.mT
    return np.moveaxis(result, 1, -1)
