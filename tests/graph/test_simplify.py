"""A Cholesky factor that is squared only to be factored again."""

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.graph.traversal import ancestors

from pymc_em.graph.freeze import Freezer
from pymc_em.graph.function import Function
from pymc_em.graph.simplify import simplified

ROWS, COLUMNS = np.tril_indices(3, -1)


def below(values):
    return pt.zeros((2, 3, 3))[..., ROWS, COLUMNS].set(values)


@pytest.mark.parametrize(
    ("root_of", "is_lower"),
    [
        (lambda v: below(v)[..., range(3), range(3)].set(v), True),
        (lambda v: (np.eye(3) + below(v)) * v[:, None], True),
        (lambda v: (np.eye(3) + below(v).mT) * v[:, None], False),
        (lambda v: np.eye(3) + below(v) + v[:, None] / 10, False),
    ],
)
def test_only_a_plainly_lower_factor_is_taken_as_it_is(root_of, is_lower):
    v, values = pt.tensor(shape=(2, 3)), np.random.default_rng(0).normal(size=(2, 3))
    root = root_of(v)
    squares = (root @ root.mT).dimshuffle(1, 2, 0, "x").dimshuffle(2, 3, 0, 1)
    short = simplified(Freezer()(pt.linalg.cholesky(squares)))
    assert any("Cholesky" in str(x.owner.op) for x in ancestors([short]) if x.owner) != is_lower
    (matrices,) = Function([v], [squares])(values)
    assert_allclose(Function([v], [short])(values)[0], np.linalg.cholesky(matrices), atol=1e-10)
