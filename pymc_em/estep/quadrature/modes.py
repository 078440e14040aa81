"""Look for every peak of each unit's integrand, because a rule on one is blind to the others."""

from collections.abc import Iterator

import numpy as np

from pymc_em.estep.quadrature.blocks import Block
from pymc_em.estep.quadrature.mode_and_scale import ModeAndScale, adapt

SCAN = np.array([-30, -8, -3, -1.2, 0, 1.2, 3, 8, 30])
"""Where to look along each axis of the prior, in its standard deviations."""
FIRST_WIDTH = 0.5
PRIOR_STEPS = 15
MOST_RIVALS = 2
APART = 2.5
"""Peaks nearer than this many standard deviations are one."""
VALLEY = 6.0
"""In nats. One fitted grid spans like peaks that a shallower one parts, with far fewer nodes."""
NEGLIGIBLE = 20.0
"""In nats below the main peak."""


def find_peaks(block: Block, x: np.ndarray, prior: ModeAndScale) -> list[ModeAndScale]:
    """The main peak of each (start, unit), and then further ones, which most do not have."""
    axes = np.eye(block.dimension)
    points = prior.place((axes[:, None] * SCAN[:, None]).reshape(-1, block.dimension))
    logps = block(x, points)

    def climbed(centre: np.ndarray, height: np.ndarray, root: np.ndarray) -> ModeAndScale:
        return adapt(block, x, ModeAndScale(centre, root, height))[0]

    peaks = [climbed(*_highest(points, logps), FIRST_WIDTH * prior.root)]
    others = [(*pair, FIRST_WIDTH * prior.root) for pair in _lesser_summits(points, logps)]
    # A likelihood that cannot see an effect's sign has a twin across zero or the prior's centre.
    mirrors = np.stack([-peaks[0].centre, 2 * prior.centre - peaks[0].centre], 1)
    logps, top = block(x, mirrors), peaks[0].height[:, None]
    unexplained = logps > top + NEGLIGIBLE - peaks[0].squared_distance(mirrors) / 2
    logps = np.where(unexplained & (logps > top - NEGLIGIBLE), logps, -np.inf)
    others.append((*_highest(mirrors, logps), peaks[0].root))
    for centre, height, root in others:
        if (height > -np.inf).any():
            peak = climbed(centre, height, root)
            new = peak.log_mass > peaks[0].log_mass - NEGLIGIBLE
            for other in peaks:
                is_apart = _apart(peak, other)
                if block.dimension > 1 and (new & is_apart).any():
                    between = block(x, (peak.centre + other.centre)[:, None] / 2)[:, 0]
                    gap = np.abs(peak.height - other.height)
                    is_apart &= ~(np.maximum(peak.height - between, 0) + 2 * gap < VALLEY)
                new &= is_apart | (other.height == -np.inf)
            if new.any():
                peaks.append(
                    ModeAndScale(peak.centre, peak.root, np.where(new, peak.height, -np.inf))
                )
    return [peak.along_coordinates() for peak in peaks]


def prior_frames(block: Block, x: np.ndarray) -> ModeAndScale:
    """The prior's own location and scale, or 0 and 1 if it has none."""
    standard = ModeAndScale.standard(len(x), block)
    found, settled = adapt(block.prior, x, standard, PRIOR_STEPS)
    centre = np.where(settled[..., None], found.centre, standard.centre)
    root = np.where(settled[..., None, None], found.root, standard.root)
    return ModeAndScale(centre, root, standard.height)


def prior_mode(block: Block, x: np.ndarray, prior: ModeAndScale) -> np.ndarray:
    """Where a prior in one dimension peaks, precisely enough to split an integral at a kink."""
    grid = np.linspace(-2, 2, 17)[:, None]
    for _ in range(7):
        points = prior.place(grid)
        prior = ModeAndScale(
            _highest(points, block.prior(x, points))[0], prior.root / 8, prior.height
        )
    return prior.centre


def _highest(points: np.ndarray, logps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    top = logps.argmax(1)[:, None, :, None]
    return np.take_along_axis(points, top, 1)[:, 0], logps.max(1)


def _lesser_summits(
    points: np.ndarray, logps: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Points of the scan that are above both neighbours, and yet not the top of their line."""
    lines = logps.reshape(len(logps), -1, len(SCAN), logps.shape[-1])
    summits = np.arange(len(SCAN))[:, None] != lines.argmax(2)[:, :, None]
    summits[:, :, 1:] &= lines[:, :, 1:] > lines[:, :, :-1]
    summits[:, :, :-1] &= lines[:, :, :-1] > lines[:, :, 1:]
    left = np.where(summits, lines, -np.inf).reshape(logps.shape)
    for _ in range(MOST_RIVALS):
        if (left > -np.inf).any():
            yield _highest(points, left)
            np.put_along_axis(left, left.argmax(1)[:, None], -np.inf, 1)


def _apart(a: ModeAndScale, b: ModeAndScale) -> np.ndarray:
    distances = a.squared_distance(b.centre[:, None]), b.squared_distance(a.centre[:, None])
    return np.maximum(*distances)[:, 0] > APART**2


def log_claim(peaks: list[ModeAndScale], number: int, points: np.ndarray) -> np.ndarray:
    """The part of the integrand at `points` that one peak answers for. The parts add up to one."""
    pulls = [
        np.fmax(peak.height[:, None] - peak.squared_distance(points) / 2, -np.inf) for peak in peaks
    ]
    return np.fmax(pulls[number] - np.logaddexp.reduce(pulls), -np.inf)
