"""Quasi-Newton acceleration of EM, after Jamshidian and Jennrich (1997), with limited memory.

An EM step is the gradient times the inverse of the complete-data information. BFGS takes that
matrix as its first guess and learns only what the missing information adds. The compact form of
Byrd, Nocedal and Schnabel (1994) gives the direction in a few matrix products.
"""

import numpy as np

MEMORY = 12


class LBFGSMemory:
    """The latest moves of each start, and how its gradient and its EM step fell along them."""

    def __init__(self, n_starts: int, size: int):
        self.pairs = np.zeros((n_starts, 3, MEMORY, size))
        self.inverse = np.zeros((n_starts, MEMORY, MEMORY))
        """Of the products of each move with its own and later changes in the gradient."""
        self.n_learnt = np.zeros(n_starts, int)
        """A new pair takes the place of the oldest."""

    def of(self, start: int) -> tuple[np.ndarray, ...]:
        """Views of all that one start remembers."""
        return self.pairs[start], self.inverse[start], self.n_learnt[start : start + 1]

    def forget(self, starts: np.ndarray | slice | int) -> None:
        self.inverse[starts] = 0

    def learn(self, starts: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """Remember the `changes` (start, 3, coordinate) along which the objective was concave."""
        curvature = np.vecdot(changes[:, 0], changes[:, 1])
        concave = (curvature > 1e-300) & np.isfinite(curvature + changes[:, 2].sum(-1))
        if not concave.all():
            starts, changes, curvature = starts[concave], changes[concave], curvature[concave]
        every, place = np.arange(len(starts)), self.n_learnt[starts] % MEMORY
        inverse = self.inverse[starts]
        inverse[every, place] = inverse[every, :, place] = 0
        column = -np.matvec(inverse, np.matvec(self.pairs[starts, 0], changes[:, 1]))
        column[every, place] = 1
        inverse[every, :, place] = column / curvature[:, None]
        self.inverse[starts], self.pairs[starts, :, place] = inverse, changes
        self.n_learnt[starts] += 1
        return concave

    def direction(self, starts: np.ndarray, grad: np.ndarray, em_step: np.ndarray) -> np.ndarray:
        """BFGS's move, with the first guess applied through the EM steps."""
        moves, grad_changes, step_changes = self.pairs[starts].swapaxes(0, 1)
        inverse = self.inverse[starts]
        shares = np.matvec(inverse, np.matvec(moves, grad))
        first = em_step - np.vecmat(shares, step_changes)
        back = np.vecdot(moves, grad_changes) * shares - np.matvec(grad_changes, first)
        return first + np.vecmat(np.vecmat(back, inverse), moves)
