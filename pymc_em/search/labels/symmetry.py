"""Which states can trade places, and how the parameters move when they do.

Swapping two states' seeds swaps their parameters' gradients, which shows where each parameter
goes, however the model arranges them. The likelihood then confirms it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from pymc_em.search.labels.families import Family
from pymc_em.search.landscape import Landscape


@dataclass(frozen=True)
class Symmetry:
    """A set of states that the likelihood cannot tell apart."""

    family: Family
    states: tuple[int, ...]
    swaps: tuple[np.ndarray, ...]
    """For each state, the indices that reorder `u` when it trades places with the first."""

    def swap(self, a: int, b: int) -> np.ndarray:
        """The reordering of `u` that trades the `a`th of the states with the `b`th."""
        first, second = self.swaps[a], self.swaps[b]
        return first[second] if 0 in (a, b) or a == b else first[second][first]

    def reordering(self, order: Sequence[int] | np.ndarray) -> np.ndarray:
        """The indices into `u` that put the `order[i]`th of the states in the `i`th place."""
        indices, current = self.swaps[0], list(range(len(order)))
        for place, wanted in enumerate(order):
            source = current.index(wanted)
            indices = indices[self.swap(place, source)]
            current[place], current[source] = current[source], current[place]
        return indices


def find_symmetries(landscape: Landscape, families: Sequence[Family]) -> list[Symmetry]:
    """The sets of two or more interchangeable states."""
    found = []
    for family in families:
        left = family.components.tolist()
        prober = _Prober(landscape, family) if len(left) > 1 else None
        while prober and len(left) > 1:
            swaps = {state: prober.swap(left[0], state) for state in left}
            kept = {state: swap for state, swap in swaps.items() if swap is not None}
            if len(kept) > 1:
                found.append(Symmetry(family, tuple(kept), tuple(kept.values())))
            left = [state for state in left if state not in kept]
    return found


class _Prober:
    def __init__(self, landscape: Landscape, family: Family):
        self.landscape, self.family, rng = landscape, family, np.random.default_rng(0)
        space = landscape.space
        self.seeds = {
            label.name: rng.gamma(0.5, size=(3, label.size, label.n_states))
            for label in landscape.problem.labels
        }
        self.level = np.full((3, space.size), 0.3)  # No reordering changes this point.
        self.signature = self._signature(self.seeds)
        self.scale = np.abs(self.signature).max(1, keepdims=True) + 1e-300
        self.u = landscape.pooled + rng.uniform(0.01, 0.1, space.size) * np.where(
            space.scale == 0, np.abs(landscape.pooled) + 1e-9, 1
        )
        self.height = self._log_likelihood(self.u)

    def _signature(self, seeds: dict[str, np.ndarray]) -> np.ndarray:
        x = self.landscape.space.natural(self.level)
        slope = self.landscape.e_step.seeded(x, seeds).q(x)[1]
        return np.nan_to_num(self.landscape.space.gradient(self.level, x, slope).T)

    def _log_likelihood(self, u: np.ndarray) -> float:
        return self.landscape.e_step.expect(self.landscape.space.natural(u[None])).log_likelihood[0]

    def swap(self, a: int, b: int) -> np.ndarray | None:
        identity = np.arange(len(self.u))
        if a == b:
            return identity
        order = np.arange(self.family.n_states)
        order[[a, b]] = b, a
        swapped = {label.name: self.seeds[label.name][..., order] for label in self.family.labels}
        before, after = self.signature, self._signature(self.seeds | swapped)
        moved = np.flatnonzero((np.abs(after - before) > 1e-9 * self.scale).any(1))
        if not moved.size:
            return None
        indices = identity.copy()
        indices[moved] = moved[
            KDTree(_signed_log(before[moved])).query(_signed_log(after[moved]))[1]
        ]
        same = np.array_equal(indices[indices], identity) and (indices != identity).any()
        same = same and np.isclose(self._log_likelihood(self.u[indices]), self.height, 1e-9, 1e-6)
        return indices if same else None


def _signed_log(values: np.ndarray) -> np.ndarray:
    return np.sign(values) * (700 + np.log(np.abs(values) + 1e-300))
