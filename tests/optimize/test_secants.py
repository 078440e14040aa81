"""Limited-memory BFGS, against the textbook update of a dense matrix."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pymc_em.optimize.solvers.lbfgs import MEMORY, LBFGSMemory


@pytest.mark.parametrize(("n_moves", "forgets_at"), [(3, None), (MEMORY + 5, None), (9, 6)])
def test_the_direction_is_that_of_bfgs_on_the_latest_pairs(n_moves, forgets_at):
    rng, starts = np.random.default_rng(0), np.array([1])
    hessian, guess = (np.cov(rng.normal(size=(20, 60))) for _ in range(2))
    memory, pairs, grad = LBFGSMemory(2, 20), [], rng.normal(size=20)
    for turn, move in enumerate(rng.normal(size=(n_moves, 20))):
        if turn == forgets_at:
            memory.forget(starts)
            pairs.clear()
        change = hessian @ move * (-1 if turn == 1 else 1)
        vectors = np.array([[move, change, guess @ change, grad, guess @ grad]])
        (concave,), (direction,) = memory.update(starts, vectors)
        assert concave == (turn != 1)
        pairs += [(move, change)] * bool(concave)
    inverse = guess
    for move, change in pairs[-MEMORY:]:
        left = np.eye(20) - np.outer(move, change) / (move @ change)
        inverse = left @ inverse @ left.T + np.outer(move, move) / (move @ change)
    assert_allclose(direction, grad @ inverse, atol=1e-10)
