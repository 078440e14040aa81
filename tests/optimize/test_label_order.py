"""Components come back in one order on every seed, however little the first column says."""

import numpy as np
import pymc as pm
import pytest

import pymc_em


def estimates(model, name, objective="map"):
    em = pymc_em.EM(model, objective=objective)
    fits = [em.fit(random_seed=seed, progressbar=False) for seed in range(8)]
    found = np.array([idata.posterior[name].values[0, 0] for idata in fits])
    np.testing.assert_allclose(found, np.broadcast_to(found[0], found.shape), atol=2e-3)
    return found[0]


@pytest.mark.parametrize("last", ["yes", "no"], ids=["a copy", "the opposite"])
def test_an_item_that_repeats_another(last):
    other = {"yes": "no", "no": "yes"}[last]
    answers = [["no", "no", other]] * 30 + [["yes", "yes", last]] * 9 + [["yes", None, last]]
    p_no = estimates(pymc_em.latent_classes(answers, 2), "p_0")[:, 0]
    assert p_no[0] < 0.1 < 0.9 < p_no[1]


def test_a_repeated_column_among_six_components():
    x = np.random.default_rng(0).normal(8 * (np.arange(300) % 6))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(6)), shape=300)
        pm.Normal("y", pm.Normal("mu", 0, 50, shape=(6, 2))[z], 1, observed=np.c_[x, x])
    np.testing.assert_allclose(estimates(model, "mu")[:, 1], 8 * np.arange(6), atol=0.5)


@pytest.mark.parametrize("family", ["VVI", "VVV"])
@pytest.mark.parametrize("objective", ["map", "mle"])
@pytest.mark.slow
def test_means_that_tie_leave_the_order_to_the_next_column(family, objective):
    half = np.random.default_rng(0).normal(np.repeat([[0, 12], [0, 0], [0, 6]], 50, axis=0))
    mirrored = np.r_[half, half * [-1, 1]]
    mu = estimates(pymc_em.gaussian_mixture(mirrored, 3, family), "mu", objective)
    np.testing.assert_allclose(mu, [[0, 0], [0, 6], [0, 12]], atol=0.4)


def test_probabilities_that_tie_leave_the_order_to_the_next_item():
    rest = np.random.default_rng(0).random((150, 5)) < np.repeat([[0.85], [0.2]], [50, 100], axis=0)
    balanced = np.c_[np.repeat([0, 1], 150), np.r_[rest, rest]]
    p_no = estimates(pymc_em.latent_classes(balanced, 2), "p_1", "mle")[:, 0]
    assert p_no[0] < 0.3 < 0.7 < p_no[1]
