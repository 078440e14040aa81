"""`n_params` against counts made by hand."""

import warnings
from itertools import product

import numpy as np
import pymc as pm
import pytest
from scipy.special import softmax

import pymc_em
from tests import plain, reference

rng = np.random.default_rng(0)
X, GROUP = rng.normal(size=60), np.arange(60) // 4
Y = rng.normal(2 * X + 2 * rng.normal(size=15)[GROUP])


def N(name, shape=()):
    return pm.Normal(name, 1, 2, shape=shape)


def unread_matrix():
    z = pymc_em.MarkovChain("z", pm.Dirichlet("P", np.ones((2, 2, 2))), [0.5, 0.5], shape=(30, 2))
    return 4 * z.ravel() - 2


MEANS = {
    "sum": (lambda: N("a") + N("b"), 1),
    "product": (lambda: N("a") * N("b") * X, 1),
    "unused level": (lambda: N("a", 4)[GROUP % 3], 3),
    "nearly collinear": (lambda: np.vander(2000 + X, 3) @ pm.Flat("b", shape=3), 3),
    "loading and spread": (
        lambda: N("a") * pm.Normal("u", 0, pm.HalfNormal("tau", 2), shape=15)[GROUP],
        1,
    ),
    "effect for each row": (lambda: pm.Normal("u", 0, pm.HalfNormal("tau", 2), shape=60), 0),
    "unread matrix": (unread_matrix, 2),
}


@pytest.mark.parametrize("objective", ["mle", "map"])
@pytest.mark.parametrize("name", MEANS)
def test_only_what_the_data_determine_counts(name, objective):
    mean, expected = MEANS[name]
    with pm.Model() as model:
        pm.Normal("y", mean(), pm.Gamma("sigma", 2, 1), observed=Y)
    idata = plain.fit(model, objective=objective, n_starts=1)
    assert plain.scalar(idata, "n_params") == expected + 1


@pytest.mark.slow
def test_three_classes_of_four_items_have_goodmans_ridge():
    patterns = np.array([*product((0, 1), repeat=4)])
    p = np.array([[0.2, 0.3, 0.15, 0.25], [0.8, 0.7, 0.3, 0.2], [0.7, 0.8, 0.85, 0.75]])
    counts = 1000 * np.where(patterns[:, None], p, 1 - p).prod(-1).mean(1)
    start = {"w": np.ones(3) / 3, "p": p + 0.02}
    idata = plain.fit(plain.latent_classes(patterns, 3), freq_weights=counts, initvals=start)
    assert plain.scalar(idata, "n_params") == 13


@pytest.mark.parametrize("name", ["carcinoma_lca", "geyser_categorical_hmm"])
def test_probabilities_at_a_boundary_count(name):
    idata = reference.em(name).fit(initvals=reference.optimum(name), progressbar=False)
    assert plain.scalar(idata, "n_params") == reference.CASES[name]["n_params"]


def test_a_covariance_of_zero_counts():
    noise = Y.reshape(15, 4) - Y.reshape(15, 4).mean(1, keepdims=True)
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.HalfNormal.dist())
        u = pm.MvNormal("u", np.zeros(2), chol=chol, shape=(15, 2))[GROUP]
        pm.Normal("y", u[:, 0] + u[:, 1] * X, pm.HalfNormal("sigma"), observed=noise.ravel())
    assert plain.scalar(plain.fit(model, n_starts=1), "n_params") == 4


@pytest.mark.parametrize("objective", ["map", "mle"])
def test_degrees_of_freedom_count_though_the_likelihood_takes_them_to_infinity(objective):
    with pm.Model():
        nu, mu, sigma = pm.Gamma("nu", 2, 0.1), pm.Normal("mu", 0, 5), pm.HalfNormal("sigma", 5)
        pm.StudentT("y", nu, mu=mu, sigma=sigma, observed=np.random.default_rng(2).normal(size=100))
        result = pymc_em.fit(objective=objective, random_seed=0, progressbar=False).optimizer_result
    assert result["n_params"] == 3
    assert ("nu is on the boundary" in result["message"].item()) == (objective == "mle")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_softmax_without_a_baseline_stays_near_where_its_ridge_began(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(800), rng.normal(size=(800, 4))]
    y = (x @ rng.normal(0, 0.5, (5, 4)) + rng.gumbel(size=(800, 4))).argmax(1)
    with pm.Model() as model:
        pm.Categorical("y", logit_p=x @ pm.Normal("b", 0, 10, shape=(5, 4)), observed=y)
    idata = plain.fit(model)
    b = plain.estimate(idata)["b"]
    assert np.abs(b).max() < 1e4 and plain.scalar(idata, "n_params") == 15
    np.testing.assert_allclose(x.T @ (np.eye(4)[y] - softmax(x @ b, 1)), 0, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_infinite_coefficients_of_ordinal_classes_are_named_and_count(seed):
    rng = np.random.default_rng(seed)
    truth = np.array([[-30, -2, -1, -2, -1], [0, 1, 0, 0, 0.5], [2, 3, 30, 2, 3]])
    y = (rng.logistic(truth[rng.integers(3, size=600)])[..., None] > [-1, 1]).sum(-1)
    with pm.Model() as model:
        z, gap = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=600), pm.HalfFlat("gap")
        level, cuts = pm.Flat("eta", shape=(3, 5))[z], pm.math.stack([-gap, gap])
        pm.OrderedLogistic("y", level, cuts, observed=y, compute_p=False)
    with warnings.catch_warnings(action="ignore", category=pymc_em.UncertaintyWarning):
        idata = plain.fit(model)
    n_infinite = np.sum(np.abs(plain.estimate(idata)["eta"]) > 12)
    assert idata.optimizer_result["message"].item().count("eta[") == n_infinite
    assert plain.scalar(idata, "n_params") == 18


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_softmax_without_a_baseline_on_raw_years_fits_as_on_centred_ones(seed, gated):
    rng = np.random.default_rng(seed)
    years = rng.integers(1995, 2021, 500) * 1.0
    z = (np.outer(years - 2008, [-1, 0, 1]) / 8 + rng.gumbel(size=(500, 3))).argmax(1)
    y, fits = rng.normal(3.0 * z, 0.8), []
    for origin in (0, 2008):
        x = np.vander(years - origin, 3 - gated)
        with pm.Model() as model:
            p = pm.math.softmax(x @ pm.Normal("b", 0, 100, shape=(3 - gated, 3)), axis=1)
            if gated:
                pm.NormalMixture("y", p, pm.Flat("mu", shape=3), pm.HalfFlat("sigma"), observed=y)
            else:
                pm.Categorical("y", p, observed=z)
        fits.append([plain.scalar(idata := plain.fit(model)), plain.scalar(idata, "n_params")])
    np.testing.assert_allclose(fits[0], [fits[1][0], 8 if gated else 6], rtol=0, atol=1e-4)
