"""Softmaxes and inverses in machine code, against SciPy and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from pymc_em.compute.normalise import normalise
from pymc_em.mstep.inverses import inverse_root


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("strided", [False, True])
def test_a_table_becomes_scipys_softmax_in_place(axis, strided):
    logs = np.random.default_rng(0).normal(0, 200, (3, 5, 74))
    logs[1, 2, ::3] = -np.inf
    table = logs.copy()[..., :: 1 + strided]
    totals = normalise(table, axis)
    assert_allclose(totals, special.logsumexp(logs[..., :: 1 + strided], axis), 1e-13)
    assert_allclose(table, special.softmax(logs[..., :: 1 + strided], axis), 1e-12, 1e-300)


def test_an_impossible_row_has_no_shares_and_an_undefined_one_no_total():
    table = np.tile([[-np.inf, np.nan, np.inf, 0], [-np.inf, 0, 0, np.nan]], 5)
    assert_array_equal(normalise(table, 0), [-np.inf, np.nan, np.nan, np.nan] * 5)
    assert not table[:, ::4].any()


@pytest.mark.parametrize("width", [1, 2, 7, 45])
def test_a_hessian_is_inverted_in_any_units(width):
    rng = np.random.default_rng(0)
    halves, units = rng.normal(size=(2, 3, width, 3 * width)), 10 ** rng.uniform(-8, 8, (width, 1))
    roots = inverse_root(halves @ halves.mT * units * units.T) * units
    assert_allclose(roots @ roots.mT, np.linalg.inv(halves @ halves.mT), atol=1e-9)


def test_a_saddle_or_a_ridge_beside_a_peak_still_gives_a_step_uphill():
    hessians = np.array([[[1, 0.5], [0.5, 1]], [[1, 2], [2, 1]], [[1, 1], [1, 1]]])
    roots = inverse_root(hessians)
    inverses = roots @ roots.mT
    assert_allclose(inverses[:2], np.linalg.inv([hessians[0], [[2, 1], [1, 2]]]))
    assert 0 < np.linalg.eigvalsh(inverses[2]).min() and inverses[2].max() < 1e10
