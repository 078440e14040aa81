"""Give each unit more nodes until its integral stops changing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from pymc_em.estep.quadrature.blocks import Block
from pymc_em.estep.quadrature.fitted import FittedGrid
from pymc_em.estep.quadrature.mode_and_scale import ModeAndScale
from pymc_em.estep.quadrature.modes import find_peaks, log_claim, prior_frames, prior_mode
from pymc_em.estep.quadrature.rules import TOLERANCES, Rule, ladder, probes

MOST_ELEMENTS = 2**21
"""The most (start, node, unit) entries that one piece may hold."""
KINK_REACH = 4.5
"""In standard deviations: a kink that is further from the peak does no harm."""


@dataclass(frozen=True)
class Piece:
    """The nodes of the (start, unit) pairs that settled on one rule, at one peak of one branch."""

    block: Block
    branch: int
    starts: np.ndarray
    units: np.ndarray
    """Their numbers in the block that was integrated."""
    points: np.ndarray
    log_weights: np.ndarray
    """(start, node, unit): each node's part of the integral; -inf for a pair that is elsewhere."""
    log_mass: np.ndarray
    change: np.ndarray
    """(start, unit): the integral's last relative change, if no rule settled."""


def integrate(block: Block, x: np.ndarray) -> Iterator[Piece]:
    """Pieces that add up to the integral of each (start, unit)."""
    starts, units = np.arange(len(x)), np.arange(len(block))
    if block.dimension == 0:
        points = np.empty((len(x), 1, len(block), 0))
        for number, branch in enumerate(block.branches):
            logps = branch(x, points)
            zeros = np.zeros(logps[:, 0].shape)
            yield Piece(branch, number, starts, units, points, logps, logps[:, 0], zeros)
        return
    priors = [prior_frames(branch, x) for branch in block.branches]
    found = [find_peaks(branch, x, prior) for branch, prior in zip(block.branches, priors)]
    whole = np.logaddexp.reduce([peak.log_mass for peaks in found for peak in peaks])
    for number, (branch, peaks) in enumerate(zip(block.branches, found)):
        kink = cache(partial(prior_mode, branch, x, priors[number]))
        for which, peak in enumerate(peaks):
            # A peak that holds little of the mass needs few digits.
            tolerance = TOLERANCES[block.dimension] * np.exp(np.minimum(whole - peak.log_mass, 10))
            task = _Task(x, peaks, which, number, tolerance, kink)
            yield from task.refine(branch, starts, units, peak.log_mass > whole - 40, 0, None)


@dataclass(frozen=True)
class _Task:
    """The integral around one peak of one branch."""

    x: np.ndarray
    peaks: list[ModeAndScale]
    which: int
    branch: int
    tolerance: np.ndarray
    kink: Callable[[], np.ndarray]
    """The likeliest place for one, which few integrals need to know."""

    def refine(
        self,
        block: Block,
        starts: np.ndarray,
        units: np.ndarray,
        active: np.ndarray,
        level: int,
        before: np.ndarray | None,
    ) -> Iterator[Piece]:
        """Apply the rule of this level to the `active` pairs, and finer ones where needed."""
        if not active.any():
            return
        rules = ladder(block.dimension)[: block.n_rules]
        rule = rules[level]
        for rows, columns, part in _portions(block, active, len(rule.points)):
            at, own = np.ix_(rows, columns), (starts[rows], units[columns])
            points, log_weights, moments = self._apply(rule, part, *own)
            top = log_weights.max(1, initial=-1e300)
            weights = np.exp(log_weights - top[:, None])
            mass = weights.sum(1, keepdims=True)
            log_mass = top + np.log(mass[:, 0])
            now = np.concatenate([log_mass[:, None], moments(weights) / mass], 1).mT
            going = active[at]
            if before is not None:
                change = np.abs(now - before[at])
                settled = change.max(-1) <= self.tolerance[np.ix_(*own)] + 1e-13 * np.abs(log_mass)
                if block.dimension == 1 and not rule.split and len(self.peaks) > 1:
                    # One peak's wings reach under the other, in detail that few nodes would miss.
                    settled &= sum(p.height[np.ix_(*own)] > -np.inf for p in self.peaks) == 1
                error = np.where(going & ~settled, np.fmin(change[..., 0], 1e3), 0)
                settled = going & (settled | (level + 1 == len(rules)))
                going = going & ~settled
                if settled.any():
                    i, j, kept = part.narrowed(settled, 4 * len(rule.points))
                    nodes, pairs = np.ix_(i, range(len(rule.points)), j), np.ix_(i, j)
                    yield Piece(
                        kept,
                        self.branch,
                        own[0][i],
                        own[1][j],
                        points[nodes],
                        np.where(settled[pairs][:, None], log_weights[nodes], -np.inf),
                        np.where(settled, log_mass, -np.inf)[pairs],
                        np.where(settled, error, 0)[pairs],
                    )
            del points, log_weights, weights
            yield from self.refine(part, *own, going, level + 1, now)

    def _apply(
        self, rule: Rule, block: Block, starts: np.ndarray, units: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """The points, their log-weights, and from any weights to the sums of the `probes`."""
        peaks = [peak.take(starts, units) for peak in self.peaks]
        frames = peaks[self.which]
        if rule.split:
            kink = self.kink()[np.ix_(starts, units)]
            near = frames.squared_distance(kink[:, None]).mT < KINK_REACH**2
            frames = replace(frames, centre=np.where(near, kink, frames.centre))

        def logps_at(points: np.ndarray) -> np.ndarray:
            logps = block(self.x[starts], points)
            return logps + log_claim(peaks, self.which, points) if len(peaks) > 1 else logps

        if rule.fitted:
            grid = FittedGrid.of(rule, frames, logps_at)
            points, log_weights, moments = grid.points, grid.log_weights, grid.moments
        else:
            points, log_weights = frames.place(rule.points), rule.log_weights[:, None]
            moments = partial(np.matmul, probes(rule.points).T)
        log_weights = logps_at(points) + log_weights + frames.log_volume[:, None]
        return points, np.fmax(log_weights, -np.inf), moments


def _portions(
    block: Block, active: np.ndarray, n_nodes: int
) -> Iterator[tuple[np.ndarray, np.ndarray, Block]]:
    """Rectangles of starts and units that cover the active pairs, none of them too large."""
    n_starts, columns = int(active.any(1).sum()), np.flatnonzero(active.any(0))
    count = min(-(-n_starts * len(columns) * n_nodes // MOST_ELEMENTS), len(columns))
    if count == 1:
        yield block.narrowed(active, n_nodes)
        return
    for units in np.array_split(columns, count):
        part = replace(block, integrand=block.integrand.subset(units))
        yield np.flatnonzero(active[:, units].any(1)), units, part
