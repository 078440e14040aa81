"""The E-step of many candidates for one more component, each against the same other components.

A vector holds one candidate in each lane, so no sum crosses lanes and no table is stored.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from pymc_em.native import elementary
from pymc_em.native.assembly import STRIP, Assembler, Variable, scratch

TILE = 4
"""The sites whose log-odds are kept in registers."""
SURE = 60.0
"""Log-odds count up to this."""


class CandidatePass:
    """Over sites with these `features` (feature, site), in which the log-odds are linear."""

    def __init__(self, features: np.ndarray, weights: np.ndarray):
        self.sites = np.zeros((-(-len(weights) // TILE) * TILE, 1 + len(features)))
        self.sites[: len(weights), 0], self.sites[: len(weights), 1:] = weights, features.T

    def __call__(self, coefficients: np.ndarray, with_gains: bool) -> tuple[np.ndarray, np.ndarray]:
        """For each column of `coefficients`: the total of log(1 + odds), and the features' sums."""
        size, count = coefficients.shape
        width = -(-count // STRIP) * STRIP
        given, found = (scratch((1 + size) * width).reshape(-1, width) for _ in "12")
        given[1:, :count] = coefficients
        _kernel()(*map(id, (self.sites, given, found)), *self.sites.shape, width, with_gains)
        return found[0, :count], found[1:, :count]


@cache
def _kernel() -> Callable[..., None]:
    assembler = Assembler(7)
    *arrays, n_sites, n_lines, width, with_gains = assembler.arguments
    sites, given, found = map(assembler.array, arrays)
    for first in assembler.range(0, width, STRIP):
        for site in assembler.range(0, n_sites, TILE):
            rows = [sites + (site + number) * n_lines for number in range(TILE)]
            logs = [Variable(assembler.number(0)) for _ in rows]
            for line in assembler.range(1, n_lines):
                coefficient = given.load(line * width + first)
                for row, log in zip(rows, logs):
                    log.value += coefficient * row[line].spread(STRIP)
            # A lower bound keeps the sums clear of subnormal numbers, which are slow.
            bounded = (log.value.at_least(-SURE).at_most(SURE) for log in logs)
            odds = [log.apply(elementary.exp_below_overflow) for log in bounded]
            weights = [row[0].spread(STRIP) for row in rows]
            shares = [weight * own / (1 + own) for weight, own in zip(weights, odds)]
            for line in assembler.range(1, n_lines):
                total = found.load(line * width + first)
                for row, share in zip(rows, shares):
                    total += share * row[line].spread(STRIP)
                found[line * width + first] = total
            with assembler.when(with_gains.differs(0)):
                for weight, own in zip(weights, odds):
                    found.add(first, weight * (1 + own).apply(elementary.ordinary_log))
    return assembler.compile()
