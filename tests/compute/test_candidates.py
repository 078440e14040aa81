"""The E-step of many candidates, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softplus

from pymc_em.compute.kernels.candidates import CandidatePass


@pytest.mark.parametrize(("n_sites", "count"), [(1, 1), (8, 16), (103, 37)])
def test_the_gains_and_the_sums(n_sites, count):
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(5, n_sites)), rng.uniform(0, 3, n_sites)
    coefficients = 3 * rng.normal(size=(5, count))
    gains, sums = CandidatePass(features, weights)(coefficients, with_gains=True)
    assert_allclose(gains, weights @ softplus(features.T @ coefficients), 1e-12, 1e-14)
    assert_allclose(sums, features * weights @ expit(features.T @ coefficients), 1e-10, 1e-12)
