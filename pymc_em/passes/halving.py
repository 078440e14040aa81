"""Forward-backward in NumPy, for chains too small to repay a compiler.

Each step is a matrix from past to past. Multiplying neighbours halves their number, so a sequence
takes a few calls for each doubling of its length, and not for each step. All runs share the calls.
The products are of logarithms, and so cannot underflow.
"""

from dataclasses import dataclass

import numpy as np

from pymc_em.passes.grouping import Grouping
from pymc_em.passes.normalise import normalise
from pymc_em.passes.trellis import Trellis


class Halving:
    """Matrices are (from, to, run, position). The last position holds an identity, for odd ones."""

    description = "all starts at once"

    def __init__(self, trellis: Trellis):
        self.trellis, n_states = trellis, trellis.n_states
        windows = np.arange(n_states * trellis.n_values)
        self.entries = windows // trellis.n_values, windows % n_states
        self.identity = np.where(np.eye(n_states), 0, -np.inf)[:, :, None]
        self.by_kind = Grouping(trellis.kinds, int(trellis.kinds.max()) + 1)
        self.levels: list[tuple[np.ndarray, np.ndarray]] = []
        lengths = np.diff(trellis.bounds)
        while lengths.max() > 1:
            ends, total = np.repeat(lengths.cumsum(), lengths), lengths.sum()
            left = np.flatnonzero((np.arange(total) - ends + np.repeat(lengths, lengths)) % 2 == 0)
            right = np.where(left + 1 < ends[left], left + 1, total)
            self.levels.append((np.append(left, total), np.append(right, total)))
            lengths = (lengths + 1) // 2

    def _matrices(self, singles: np.ndarray, moves: np.ndarray) -> np.ndarray:
        n_runs, n_states, n_steps = len(singles), self.trellis.n_states, self.trellis.n_steps
        steps = moves.take(self.trellis.kinds, -1).reshape(n_runs, n_states, -1, n_steps)
        steps += singles[:, None]
        matrices = np.full((n_states, n_states, n_runs, n_steps + 1), -np.inf)
        matrices[..., :-1][self.entries] = steps.reshape(n_runs, -1, n_steps).swapaxes(0, 1)
        matrices[..., -1] = self.identity
        return matrices

    def forward(self, singles: np.ndarray, moves: np.ndarray, hard: bool) -> "Halved":
        matrices, middles = self._matrices(singles, moves), []
        for left, right in self.levels:
            middles.append(matrices.take(left, -1)[:, :, None] + matrices.take(right, -1))
            matrices = normalise(middles[-1], 1, hard)
        last = matrices[0, ..., :-1]
        return Halved(normalise(last, 0, hard), self, last, middles)

    def prefixes(self, singles: np.ndarray, moves: np.ndarray) -> np.ndarray:
        levels = [self._matrices(singles, moves)]
        for left, right in self.levels:
            levels.append(normalise(levels[-1][..., left][:, :, None] + levels[-1][..., right], 1))
        before = np.broadcast_to(self.identity[0, :, None], levels[-1].shape[1:])
        for (left, right), matrices in zip(self.levels[::-1], levels[-2::-1]):
            finer = np.empty(matrices.shape[1:])
            finer[..., right] = normalise(before[:, None] + matrices[..., left], 0)
            finer[..., left], before = before, finer
        after = (before[:, None] + levels[0]).reshape(-1, self.trellis.n_values, *before.shape[1:])
        return normalise(after, 0)[..., :-1].swapaxes(0, 1)


@dataclass(frozen=True)
class Halved:
    """For each product, the probabilities of its middle state given those at its ends."""

    heights: np.ndarray
    halving: Halving
    last: np.ndarray
    middles: list[np.ndarray]

    def backward(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        halving, (n_states, n_runs, n_sequences) = self.halving, self.last.shape
        pairs = np.zeros((n_states, n_states, n_runs, n_sequences + 1))
        pairs[0, ..., :-1] = self.last * weights
        for (left, right), middle in zip(halving.levels[::-1], self.middles[::-1]):
            triples = middle * pairs[:, None]
            pairs = np.empty((n_states, n_states, n_runs, left[-1] + 1))
            pairs[..., left], pairs[..., right] = triples.sum(2), triples.sum(0)
            pairs[..., -1] = 0
        windows = pairs[halving.entries][..., :-1].swapaxes(0, 1)
        values = windows.reshape(n_runs, n_states, -1, windows.shape[-1]).sum(1)
        return values, halving.by_kind.sum(windows)
