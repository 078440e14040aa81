"""Models whose best optimum no start near the pooled fit leads to."""

import zlib

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

from tests.optimize.test_rough import assert_beats_the_truth
from tests.plain import estimate, fit, scalar


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("by_hand", [False, True])
def test_heavy_tails_ignore_a_cluster_of_outliers_with_remote_covariates(by_hand, seed):
    rng = np.random.default_rng(882475020)
    x = rng.normal([40, 170, 3], [10, 9, 1], (150, 3))
    y = rng.normal(30 + x @ [1, -0.5, 8])
    x[:20], y[:20] = rng.normal([90, 140, 3], [2, 2, 1], (20, 3)), rng.normal(-20, 4, 20)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 100) + x @ pm.Normal("b", 0, 10, shape=3)
        sigma = pm.HalfNormal("sigma", 10)
        if by_hand:
            squares = ((pm.Data("y", y) - mean) / sigma) ** 2
            pm.Potential("cauchy", -pt.log(1 + squares) - pt.log(np.pi * sigma))
        else:
            pm.StudentT("y", nu=1, mu=mean, sigma=sigma, observed=y)

    def loss(p):
        return -stats.cauchy.logpdf(y, p[0] + x @ p[1:4], np.exp(p[4])).sum()

    best = -optimize.minimize(loss, [30, 1, -0.5, 8, 0]).fun
    assert scalar(fit(model, random_seed=seed)) == pytest.approx(best, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("scale_mixture", [False, True])
def test_so_do_heavy_tails_with_latents(scale_mixture):
    rng = np.random.default_rng(0)
    x = rng.uniform(280, 300, (12, 10))
    y = rng.normal(420 + 2 * x + rng.normal(size=(12, 1)), 0.5)
    x[:, :2], y[:, :2] = rng.normal(330, 1, (12, 2)), rng.normal(970, 1, (12, 2))
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 2000) + pm.Normal("b", 0, 10) * x
        sigma, nu = pm.HalfNormal("sigma", 10), pm.Gamma("nu", 2, 0.1)
        if scale_mixture:
            precision = pm.Gamma("w", nu / 2, nu / 2, shape=120)
            pm.Normal("y", mean.ravel(), sigma / pt.sqrt(precision), observed=y.ravel())
        else:
            own = pm.Normal("own", 0, pm.HalfNormal("tau", 10), shape=(12, 1))
            pm.StudentT("y", nu, mu=mean + own, sigma=sigma, observed=y)
    assert estimate(fit(model))["b"] == pytest.approx(2, abs=0.1)


@pytest.mark.slow
def test_an_item_with_a_reversed_key_gets_a_negative_slope():
    rng = np.random.default_rng(zlib.crc32(b"irt_neg"))
    slopes = np.r_[0.1, -0.5, rng.uniform(0.8, 2, 8)[2:]]
    levels = rng.normal(size=8)
    y = rng.binomial(1, special.expit(slopes * (rng.normal(size=(300, 1)) - levels)))
    with pm.Model() as model:
        gaps = pm.Normal("ability", shape=(300, 1)) - pm.Normal("b", 0, 3, shape=8)
        pm.Bernoulli("y", logit_p=pm.Normal("a", 1, 2, shape=8) * gaps, observed=y)
    found = fit(model, objective="map")
    from_truth = fit(model, objective="map", initvals={"a": slopes, "b": levels})
    assert scalar(found, "objective") > scalar(from_truth, "objective") - 1e-3
    assert estimate(found)["a"][1] < -0.3 and scalar(found, "n_params") == 16


def test_each_class_of_a_panel_finds_its_own_bump():
    rng = np.random.default_rng(zlib.crc32(b"class_peak"))
    x, z = np.linspace(400, 700, 25), rng.choice(2, 30, p=[0.65, 0.35])
    truth = {"w": [0.65, 0.35], "a": np.array([50, 30]), "m": np.array([460, 640])}
    y = rng.normal(truth["a"][z, None] * np.exp(-(((x - truth["m"][z, None]) / 12) ** 2) / 2))
    with pm.Model() as model:
        label = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=30)
        a, m = pm.HalfNormal("a", 100, shape=2), pm.Normal("m", 550, 100, shape=2)
        mean = a[label, None] * pt.exp(-(((x - m[label, None]) / 12) ** 2) / 2)
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    assert_beats_the_truth(model, truth | {"sigma": 1})


@pytest.mark.parametrize("one_by_one", [False, True])
def test_every_line_of_a_spectrum_gets_a_bump(one_by_one):
    rng = np.random.default_rng(2514871986)
    x = rng.permutation(np.linspace(20, 60, 600))
    heights, centres = np.array([900, 300, 150, 60]), np.array([28.4, 47.3, 56.1, 33])
    y = rng.poisson(50 + (heights / (1 + ((x[:, None] - centres) / 0.15) ** 2)).sum(1))
    with pm.Model() as model:
        a, m = pm.HalfNormal("a", 1000, shape=4), pm.Uniform("m", 20, 60, shape=4)
        width = pm.HalfNormal("width")
        if one_by_one:
            lines = sum(a[j] * width**2 / (width**2 + pt.square(m[j] - x)) for j in range(4))
        else:
            lines = (a / (1 + ((x[:, None] - m) / width) ** 2)).sum(1)
        pm.Poisson("y", pm.HalfNormal("base", 100) + lines, observed=y)
    found = assert_beats_the_truth(model, {"a": heights, "m": centres, "width": 0.15, "base": 50})
    np.testing.assert_allclose(np.sort(found["m"]), np.sort(centres), atol=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_a_link_inside_an_angle_is_fitted_as_a_curve(seed):
    rng = np.random.default_rng(2992052355)
    x = rng.uniform(0, 100, 150)
    y = rng.vonmises(2.5 + 2 * np.arctan(-4 + 0.08 * x), 4)
    with pm.Model() as model:
        turn = 2 * pt.arctan(pm.Normal("a", 0, 10) + pm.Normal("b") * x)
        pm.VonMises("y", pm.Uniform("m", -np.pi, np.pi) + turn, pm.Gamma("k", 1, 0.1), observed=y)
    assert_beats_the_truth(model, {"m": 2.5, "a": -4, "b": 0.08, "k": 4}, random_seed=seed)


@pytest.mark.slow
def test_a_process_far_from_zero_is_no_collapse_and_finds_its_period():
    rng = np.random.default_rng(885320793)
    x = np.sort(rng.uniform(1990, 2005, 90))[:, None]
    season = np.exp(-((np.sin(np.pi * (x - x.T)) / 0.7) ** 2) / 2)
    covariance = 100 * np.exp(-((x - x.T) ** 2) / 128) + 9 * season + 0.09 * np.eye(90)
    y = 350 + np.linalg.cholesky(covariance) @ rng.normal(size=90)
    with pm.Model() as model:
        kernel = pm.HalfCauchy("a", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 4, 0.1))
        shape = pm.gp.cov.Periodic(1, pm.LogNormal("period"), pm.Gamma("l", 4, 3))
        kernel += pm.HalfCauchy("b", 2) ** 2 * shape
        level = pm.gp.mean.Constant(pm.Normal("c", 300, 100))
        process = pm.gp.Marginal(mean_func=level, cov_func=kernel)
        process.marginal_likelihood("y", x, y, sigma=pm.HalfNormal("sigma"))
    truth = {"c": 350, "a": 10, "length": 8, "b": 3, "period": 1, "l": 0.7, "sigma": 0.3}
    assert assert_beats_the_truth(model, truth)["period"] == pytest.approx(1, abs=0.01)
