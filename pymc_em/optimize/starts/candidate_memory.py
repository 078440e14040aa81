"""What a search remembers of partial EM, so that it climbs from no candidate twice."""

from dataclasses import dataclass

import numpy as np

from pymc_em.optimize.starts.partial_em import distinct

MOST_KNOWN = 60
"""So many candidates are carried from one search for them to the next."""
SAME_REST = 1.5
"""In nats of divergence: more than a short refit leaves, and less than any component gains."""


@dataclass(eq=False)
class Rest:
    """A fit less one component. Optima that differ in that component alone have the same."""

    log_densities: np.ndarray
    """Of the sites, less their mean."""
    tried: np.ndarray
    """The shares (candidate, site) that were given to the missing component."""
    n_searches: int = 0


class CandidateMemory:
    """For one component set, whose sites have these weights."""

    def __init__(self, weights: np.ndarray):
        self.weights = weights
        self.known = np.empty((0, len(weights)))
        """The shares (candidate, site) of the latest that were proposed."""
        self._rests: list[Rest] = []

    def rest_with(self, log_densities: np.ndarray, nat: float) -> Rest:
        """The one that was met before, or else a new one."""
        centred = log_densities - self.weights @ log_densities / self.weights.sum()
        gaps = [self.weights @ (centred - rest.log_densities) ** 2 / 2 for rest in self._rests]
        if gaps and min(gaps) < SAME_REST * nat:
            return self._rests[np.argmin(gaps)]
        self._rests.append(Rest(centred, np.empty((0, len(centred)), "float32")))
        return self._rests[-1]

    def untried(self, rest: Rest, shares: np.ndarray, present: np.ndarray, most: int) -> np.ndarray:
        """The first `shares` that are like none tried before, and no `present` component's."""
        new = shares[distinct(shares, rest.tried, present)[:most]]
        rest.tried = np.concatenate([rest.tried, new], dtype="float32")
        rest.n_searches += 1
        known = np.concatenate([new, self.known])
        self.known = known[distinct(known)[:MOST_KNOWN]]
        return new
