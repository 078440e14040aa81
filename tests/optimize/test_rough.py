"""Likelihoods that jump, ripple or fade into rounding, where a gradient alone goes wrong."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_em
from tests.plain import estimate, fit, scalar


def assert_beats_the_truth(model, truth, **options):
    idata = fit(model, **options)
    assert scalar(idata, "success")
    assert scalar(idata) > pymc_em.EM(model).log_likelihood(truth)
    return estimate(idata)


@pytest.mark.slow
def test_a_component_with_a_free_lower_bound():
    rng = np.random.default_rng(7)
    tail = 20000 * (1 + rng.pareto(1.5, 60))
    with pm.Model() as model:
        body = pm.LogNormal.dist(pm.Normal("mu", 8, 3), pm.HalfNormal("s", 2))
        pareto = pm.Pareto.dist(pm.Gamma("a", 2, 1), pm.LogNormal("m", 10, 1))
        y = np.r_[rng.lognormal(8, 0.7, 400), tail]
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), [body, pareto], observed=y)
    truth = {"w": [0.87, 0.13], "mu": 8, "s": 0.7, "a": 1.5, "m": 20000}
    assert assert_beats_the_truth(model, truth)["m"] == pytest.approx(tail.min())


@pytest.mark.slow
def test_a_component_with_two_free_bounds():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(0, 1, 200), rng.uniform(2, 9, 100)]
    with pm.Model() as model:
        box = pm.Uniform.dist(pm.Normal("low", 0, 10), pm.Normal("high", 10, 10))
        bell = pm.Normal.dist(pm.Normal("mu", 0, 10), pm.HalfNormal("s", 2))
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), [bell, box], observed=y)
    truth = {"w": [2 / 3, 1 / 3], "mu": 0, "s": 1, "low": 2, "high": 9}
    assert assert_beats_the_truth(model, truth)["high"] == pytest.approx(y.max())


def test_a_bound_with_no_other_parameter():
    y = np.random.default_rng(0).uniform(0, 7, 50)
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.HalfNormal("top", 20), observed=y)
    assert assert_beats_the_truth(model, {"top": 7})["top"] == pytest.approx(y.max())


@pytest.mark.parametrize("objective", ["mle", "map"])
def test_a_continuous_threshold(objective):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 100, 150)
    y = rng.normal(np.where(x > 83, 4, 0), 0.5)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10, shape=2)
        mean = pm.math.switch(x > pm.Uniform("c", 0, 100), mu[1], mu[0])
        pm.Normal("y", mean, pm.HalfNormal("s", 2), observed=y)
    point = estimate(fit(model, objective=objective))
    assert x[x < 83].max() <= point["c"] < x[x > 83].min()
    assert_allclose(point["mu"], [y[x < 83].mean(), y[x > 83].mean()], atol=1e-3)


def test_two_frequencies():
    rng = np.random.default_rng(7)
    t, f = rng.uniform(0, 20, 250), np.array([0.7, 2.3])
    y = 2 * np.sin(f[rng.choice(2, 250)] * t) + rng.normal(0, 0.3, 250)
    with pm.Model() as model:
        waves = pm.HalfNormal("A", 3) * pm.math.sin(pm.Uniform("f", 0, 3, shape=2) * t[:, None])
        w = pm.Dirichlet("w", np.ones(2))
        pm.NormalMixture("y", w, waves, pm.HalfNormal("s", 2), observed=y)
    truth = {"w": [0.5, 0.5], "A": 2, "f": f, "s": 0.3}
    assert_allclose(assert_beats_the_truth(model, truth, objective="map")["f"], f, atol=0.01)


def test_a_negative_binomial_tends_to_the_poisson():
    y = np.random.default_rng(7).poisson(3, 300)
    with pm.Model() as model:
        pm.NegativeBinomial("y", pm.Gamma("mu", 1, 0.1), pm.HalfCauchy("alpha", 10), observed=y)
    idata = fit(model)
    assert scalar(idata, "success")
    assert scalar(idata) == pytest.approx(stats.poisson.logpmf(y, y.mean()).sum(), abs=1e-4)
    with pytest.warns(pymc_em.UncertaintyWarning, match="alpha"):
        errors = pymc_em.standard_errors(idata, model)
    assert errors["mu"] == pytest.approx(np.sqrt(y.mean() / 300), rel=1e-2)


def test_student_components_tend_to_normal_ones():
    rng = np.random.default_rng(0)
    clusters = rng.uniform(-1, 1, 100), rng.uniform(9, 12, 100)
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 10, shape=2), pm.HalfNormal("sigma", 2, shape=2)
        components = pm.StudentT.dist(pm.Gamma("nu", 2, 0.1, shape=2), mu=mu, sigma=sigma)
        pm.Mixture("y", [0.5, 0.5], components, observed=np.concatenate(clusters))
    limit = sum(stats.norm.logpdf(y, y.mean(), y.std()).sum() for y in clusters) - 200 * np.log(2)
    idata = fit(model)
    assert scalar(idata, "success")
    assert scalar(idata) == pytest.approx(limit, abs=1e-3)
    assert "nu[0]" in scalar(idata, "message") and "nu[1]" in scalar(idata, "message")


@pytest.mark.slow
def test_a_long_move_does_not_land_where_log_gammas_have_no_digits():
    hits = np.random.default_rng(14).binomial(90, np.random.default_rng(0).beta(8, 22, 18))
    with pm.Model():
        mean, size = pm.Uniform("mean"), pm.math.exp(pm.HalfFlat("log_size"))
        pm.Binomial("y", 90, pm.Beta("p", mean * size, (1 - mean) * size, shape=18), observed=hits)
        em = pymc_em.EM(objective="mle")
    result = em.fit(n_starts=60, random_seed=0, progressbar=False).optimizer_result
    best = optimize.minimize(lambda u: -stats.betabinom.logpmf(hits, 90, *np.exp(u)).sum(), [1, 2])
    assert result["success"] and result["log_likelihood"] == pytest.approx(-best.fun, abs=1e-3)
    with pytest.raises(pymc_em.DegenerateFitError, match="'log_size' has gone so far"):
        em.fit(initvals={"mean": 0.3, "log_size": 29.9}, progressbar=False)


SHAPES = {
    "logarithm": lambda: pm.math.exp(pm.Normal("k", 0, 3)),
    "inverse square": lambda: pm.HalfNormal("k") ** -2,
    "odds": lambda: 1 / pm.Uniform("k") - 1,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", SHAPES)
def test_an_infinite_shape_is_named_however_it_is_written(shape, seed):
    y = np.random.default_rng(seed).binomial(30, 0.15, 1000)
    with pm.Model() as model:
        mean = pm.math.exp(pm.Normal("a", 0, 2))
        pm.NegativeBinomial("y", mu=mean, alpha=SHAPES[shape](), observed=y)
    idata = pymc_em.fit(model, objective="mle", random_seed=0, progressbar=False)
    result, table = idata.optimizer_result, pymc_em.summary(idata, model=model)
    expected = stats.poisson.logpmf(y, y.mean()).sum()
    assert result["log_likelihood"].item() == pytest.approx(expected, abs=1e-3)
    assert "k is on the boundary" in result["message"].item()
    assert list(table["note"]) == ["", "on a boundary"]
    assert table.loc["a", "se"] == pytest.approx(y.sum() ** -0.5, rel=0.01)


def test_a_support_given_by_its_centre_and_width_rests_on_both_extremes():
    y = np.random.default_rng(1).uniform(12, 31, 40).round(2)
    with pm.Model() as model:
        centre, width = pm.Normal("centre", 20, 10), pm.HalfNormal("width", 20)
        pm.Uniform("y", centre - width, centre + width, observed=y)
    assert_allclose(scalar(fit(model)), -40 * np.log(np.ptp(y)), atol=1e-4)


@pytest.mark.parametrize("seed", [0, 2])
def test_a_dip_given_by_its_centre_and_width_takes_the_best_rows(seed):
    t = np.linspace(0, 2, 300)
    y = np.random.default_rng(1).normal(1 - 0.004 * (abs(t - 1.37) < 0.055), 0.001)
    with pm.Model() as model:
        inside = abs(t - pm.Uniform("centre", 0, 2)) < pm.Uniform("width", 0.02, 0.3) / 2
        mean = 1 - pm.math.switch(inside, pm.Uniform("depth", 0, 0.05), 0)
        pm.Normal("y", mean, pm.HalfNormal("sd", 0.01), observed=y)
    sums = np.r_[0, np.cumsum(1 - y)]
    explained = max(((sums[n:] - sums[:-n]) ** 2 / n).max() for n in range(3, 45))
    variance = (np.sum((1 - y) ** 2) - explained) / 300
    best = -150 * (np.log(2 * np.pi * variance) + 1)
    assert_allclose(scalar(fit(model, random_seed=seed)), best, atol=1e-4)


def test_the_other_errors_hold_a_threshold_where_it_is():
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 150, 150)
    with pm.Model() as model:
        mean = pm.math.switch(x < pm.Uniform("c", 10, 140), pm.Normal("a"), pm.Normal("b"))
        pm.Normal("y", mean, 1, observed=rng.normal(3.0 * (x < 90)))
    table = pymc_em.summary(fit(model), model=model)
    below = np.sum(x < table["estimate"]["c"])
    assert_allclose(
        table["se"][["c", "a", "b"]], [np.nan, below**-0.5, (150 - below) ** -0.5], 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 11])
def test_the_period_of_an_eccentric_orbit(seed):
    def velocity(period, height, e, angle, phase, xp):
        mean = anomaly = 2 * np.pi * t / period + phase
        for _ in range(4):
            anomaly = anomaly - (anomaly - e * xp.sin(anomaly) - mean) / (1 - e * xp.cos(anomaly))
        sides = (1 + e) ** 0.5 * xp.sin(anomaly / 2), (1 - e) ** 0.5 * xp.cos(anomaly / 2)
        return height * (xp.cos(2 * xp.arctan2(*sides) + angle) + e * xp.cos(angle))

    rng, truth = np.random.default_rng(1), {"P": 61.3, "K": 30, "e": 0.3, "w": 1, "phase": 2}
    t = np.sort(rng.uniform(0, 1500, 40))
    with pm.Model() as model:
        shape = pm.LogNormal("P", 4, 0.5), pm.HalfNormal("K", 50), pm.Uniform("e", 0, 0.9)
        angles = (pm.Uniform(name, -np.pi, np.pi) for name in ("w", "phase"))
        y = rng.normal(velocity(*truth.values(), np), 5)
        pm.Normal("y", velocity(*shape, *angles, pt), 5, observed=y)
    assert_beats_the_truth(model, truth, random_seed=seed)


def test_thresholds_are_sorted_with_their_components():
    rng = np.random.default_rng(1)
    x, z = rng.uniform(0, 100, 300), rng.integers(2, size=300)
    y = rng.normal(np.where(z, 10 + 5 * (x > 30), 20 - 6 * (x > 70)))
    with pm.Model() as model:
        past = x[:, None] > pm.Uniform("c", 0, 100, shape=2)
        means = pm.Normal("a", 15, 10, shape=2) + pm.Normal("d", 0, 10, shape=2) * past
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), means, pm.HalfNormal("s"), observed=y)
    em = pymc_em.EM(model, objective="mle")
    idata = em.fit(random_seed=0, progressbar=False)
    for result, order in (idata, [0, 1]), (pymc_em.reorder(idata, [1, 0], model=model), [1, 0]):
        assert_allclose(estimate(result)["c"][order], [30, 70], atol=2)
        assert_allclose(em.log_likelihood(estimate(result)), scalar(idata))


def test_two_thresholds_keep_clear_of_the_pole_of_their_nested_priors():
    t = np.arange(150.0)
    y = np.random.default_rng(1).normal(np.repeat([5, 12, 5.5], [95, 15, 40]))
    with pm.Model() as model:
        last = pm.Uniform("last", first := pm.Uniform("first", 0, 150), 150)
        pm.Normal("y", pm.Normal("m", 5, 5, shape=3)[1 * (t > first) + (t > last)], observed=y)
    found = estimate(fit(model, objective="map"))
    assert_allclose([found["first"], found["last"]], [94.5, 109.5], atol=0.501)


@pytest.mark.slow
def test_thresholds_that_divide_a_simplex():
    t = np.arange(150) / 150
    y = np.random.default_rng(1).normal(np.repeat([5, 8, 4, 6], [20, 50, 15, 65]))
    with pm.Model() as model:
        segment = (t[:, None] > pm.Dirichlet("d", np.ones(4)).cumsum()[:-1]).sum(1)
        pm.Normal("y", pm.Normal("m", 5, 5, shape=4)[segment], observed=y)
    truth = {"d": np.array([19.5, 50, 15, 65.5]) / 150, "m": [5, 8, 4, 6]}
    assert_beats_the_truth(model, truth)


def test_a_short_period_in_a_long_series():
    rng = np.random.default_rng(5)
    t = np.sort(rng.uniform(0, 1000, 100))
    with pm.Model() as model:
        angle = 2 * np.pi * t / pm.Uniform("P", 1, 100)
        wave = pm.Normal("a", 0, 50) * pt.sin(angle) + pm.Normal("b", 0, 50) * pt.cos(angle)
        pm.Normal("y", wave, 12, observed=rng.normal(55 * np.sin(2 * np.pi * t / 4.23), 12))
    assert_beats_the_truth(model, {"P": 4.23, "a": 55, "b": 0})


@pytest.mark.parametrize("seed", [1, 3])
def test_the_slope_of_a_phase_that_wraps(seed):
    rng = np.random.default_rng(1)
    x = rng.uniform(0, 10, 150)
    with pm.Model() as model:
        mean = pm.Uniform("b", 0, 12) * x - 2 * np.pi * pm.DiscreteUniform("k", -1, 20, shape=150)
        pm.Normal("y", mean, pm.HalfNormal("s"), observed=rng.normal(7.3 * x, 0.2) % (2 * np.pi))
    assert_beats_the_truth(model, {"b": 7.3, "s": 0.2}, random_seed=seed)


def test_the_period_of_a_sawtooth():
    rng = np.random.default_rng(1)
    t = np.sort(rng.uniform(0, 100, 150))
    with pm.Model() as model:
        mean = pm.Normal("a", 10, 10) + pm.Normal("b", 0, 10) * (t / pm.Uniform("P", 2, 20) % 1)
        pm.Normal("y", mean, observed=rng.normal(10 + 4 * (t / 7.3 % 1)))
    assert_beats_the_truth(model, {"P": 7.3, "a": 10, "b": 4})
