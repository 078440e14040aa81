"""Cut the steps of a chain into pieces, for lanes and threads. Sizes alone decide where."""

from dataclasses import dataclass

import numpy as np

from pymc_em.limits import LIMITS
from pymc_em.native.assembly import LANES

LEAD_SHARE = 1 / 32
"""The steps on which a guess is made, as a share of a piece."""
MOST_LEAD = 1024


@dataclass(frozen=True)
class Cuts:
    """Each piece's first step, then the number of steps; and the pieces that need a guess."""

    steps: np.ndarray
    inner: np.ndarray
    lead: int


def nearest_of(bounds: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The bound that is nearest to each step."""
    after = np.searchsorted(bounds, steps).clip(1)
    return bounds[after - (steps - bounds[after - 1] < bounds[after] - steps)]


def cut(bounds: np.ndarray, anywhere: bool, for_threads: bool) -> Cuts:
    """Cuts at even distances, moved to the start of a sequence if one is near or they must be."""
    n_pieces = LANES * (-(-bounds[-1] // (LANES * LIMITS.piece_steps)) if for_threads else 1)
    even, size = np.arange(n_pieces + 1) * bounds[-1] // n_pieces, bounds[-1] // n_pieces
    lead, nearest = (
        int(np.clip(size * LEAD_SHARE, LIMITS.least_piece_burn_in, MOST_LEAD)),
        nearest_of(bounds, even),
    )
    inside = (np.abs(nearest - even) > lead) & anywhere & (size >= LIMITS.least_cut_steps)
    steps = np.unique(np.where(inside, even, nearest))
    return Cuts(steps, np.searchsorted(steps, even[inside]), lead)
