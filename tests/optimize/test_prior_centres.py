"""A fit does not depend on whether the priors' centres suit the data's units."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, signal, special, stats

import pymc_em
from tests.optimize.test_curves import maximum
from tests.plain import estimate, fit, scalar

SLOPES = {"normal": lambda: pm.Normal("b", 1, 10), "uniform": lambda: pm.Uniform("b", 0, 10)}


@pytest.mark.parametrize("slope", SLOPES)
def test_class_weights_may_follow_a_large_covariate(slope):
    rng = np.random.default_rng(1)
    income = rng.uniform(2e4, 9e4, 200)
    y = rng.exponential(np.where(rng.random(200) < special.expit(5e-5 * income - 3), 9000, 300))
    with pm.Model() as model:
        z = pm.Bernoulli("z", logit_p=pm.Normal("a", 1, 10) + SLOPES[slope]() * income)
        pm.Exponential("y", pm.Uniform("rate", 0, 100, shape=2)[z], observed=y)

    def log_likelihood(a, b, *means):
        low, high = stats.expon.pdf(y, scale=np.c_[[*means]])
        return np.log(low + (high - low) * special.expit(a + b * income)).sum()

    expected = maximum(log_likelihood, (-3, 5e-5, 300, 9000))
    assert scalar(fit(model)) == pytest.approx(expected, abs=1e-3)


def test_shares_may_follow_a_large_covariate():
    rng = np.random.default_rng(0)
    income, truth = rng.uniform(2e4, 9e4, (60, 1)), (1, 2, 0.5, 2e-5, -1e-5, 1e-5)

    def alpha(p, xp=np):
        return xp.exp(p[:3] + p[3:] * income)

    y = rng.multinomial(100, [rng.dirichlet(row) for row in alpha(np.array(truth))])
    with pm.Model() as model:
        p = pt.concatenate([pm.Normal(name, 1, 10, shape=3) for name in "ab"])
        pm.Multinomial("y", 100, pm.Dirichlet("shares", alpha(p, pt)), observed=y)

    def log_likelihood(*p):
        return stats.dirichlet_multinomial.logpmf(y, alpha(np.array(p)), 100).sum()

    assert scalar(fit(model)) == pytest.approx(maximum(log_likelihood, truth), abs=1e-3)


def test_the_rounding_error_of_huge_concentrations_is_no_optimum():
    rng = np.random.default_rng(1)
    year, shares = rng.uniform(1990, 2020, (50, 1)), np.array([0.5, 0.3, 0.2])

    def alpha(level, slope):
        return shares * np.exp(level + slope * (year - 2005))

    y = rng.multinomial(200, [rng.dirichlet(row) for row in alpha(3, 0.05)])
    with pm.Model() as model:
        total = pt.exp(pm.Normal("a", 0, 100) + pm.Uniform("b", 0, 10) * year)
        pm.DirichletMultinomial("y", 200, shares * total, observed=y)
    best = maximum(
        lambda *p: stats.dirichlet_multinomial.logpmf(y, alpha(*p), 200).sum(), (3, 0.05)
    )
    idata = fit(model)
    assert scalar(idata) == pytest.approx(best, abs=1e-3)
    assert "boundary" not in idata.optimizer_result["message"].item()


POSITIVE_SLOPES = {
    "half-normal": lambda x: pm.HalfNormal("b", 10) * x,
    "uniform": lambda x: pm.Uniform("b", 0, 10) * x,
    "product": lambda x: x[:, None] @ pm.Beta("b", 1, 1, shape=1),
    "exponential": lambda x: pt.exp(pm.Normal("b")) * x,
}


@pytest.mark.parametrize("span", [(2015, 2020), (1.6e9, 1.61e9)])
@pytest.mark.parametrize("slope", POSITIVE_SLOPES)
def test_a_positive_slope_on_the_calendar_keeps_its_standard_error(slope, span):
    rng = np.random.default_rng(0)
    x = rng.uniform(*span, 200)
    y = rng.poisson(np.exp(1 + 0.5 * stats.zscore(x)))
    with pm.Model() as model:
        rate = pt.exp(pm.Normal("a", 0, 100) + POSITIVE_SLOPES[slope](x))
        pm.Poisson("y", pm.Deterministic("rate", rate), observed=y)
    idata = fit(model)
    weights, b = (estimate(idata)[name] for name in ("rate", "b"))
    expected = (weights @ (x - np.average(x, weights=weights)) ** 2) ** -0.5
    found = pymc_em.standard_errors(idata, model=model)["b"].item()
    assert found * (np.exp(b) if slope == "exponential" else 1) == pytest.approx(expected, rel=0.01)
    assert scalar(idata, "n_params") == 2


def test_a_heavy_tailed_prior_on_a_far_smaller_scale_does_not_hold_the_spread():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(5e4, 9000, (30, 1)), 6000, (30, 6))
    with pm.Model() as model:
        own = pm.Normal("own", pm.Flat("mu"), pm.HalfCauchy("spread", 25), shape=(30, 1))
        pm.Normal("y", own, tau=pm.Gamma("precision", 1, 0.001), observed=y)

    def logp(mu, spread, sigma):
        rows = stats.multivariate_normal(np.full(6, mu), spread**2 + sigma**2 * np.eye(6))
        prior = stats.halfcauchy.logpdf(spread, 0, 25) + stats.expon.logpdf(sigma**-2, scale=1000)
        return rows.logpdf(y).sum() + prior

    found = scalar(fit(model, objective="map"), "objective")
    assert found == pytest.approx(maximum(logp, (5e4, 9000, 6000)), abs=1e-3)


def test_a_censored_time_far_in_the_tail_is_possible():
    with pm.Model() as model:
        times = pm.Exponential.dist(pm.HalfFlat("rate"))
        pm.Censored("y", times, None, 1200, observed=[3.0, 500, 1200])
    assert pymc_em.EM(model).log_likelihood({"rate": 1.0}) == pytest.approx(-1703)
    assert estimate(fit(model))["rate"] == pytest.approx(2 / 1703, rel=1e-4)


@pytest.mark.slow
def test_a_scan_over_innovations_has_the_likelihood_of_its_series():
    rng = np.random.default_rng(0)
    y = rng.poisson(np.exp(4 + signal.lfilter([1], [1, -0.7], rng.normal(0, 0.25, 40))))

    def fitted(series):
        with pm.Model() as model:
            x = series(pm.Uniform("rho", -1, 1), pm.Uniform("s", 0, 100), pm.Normal("e", shape=40))
            pm.Poisson("y", pt.exp(pm.Normal("a", 1, 10) + x), observed=y)
        return scalar(fit(model))

    def by_scan(rho, s, e):
        step, first = (lambda e, x, rho, s: rho * x + s * e), pt.zeros((), "float64")
        return pytensor.scan(step, e, first, [rho, s], return_updates=False)

    def by_matrix(rho, s, e):
        lags = np.subtract.outer(range(40), range(40))
        return ((lags >= 0) * rho ** np.abs(lags)) @ (s * e)

    assert fitted(by_scan) == pytest.approx(fitted(by_matrix), abs=0.2)


@pytest.mark.parametrize("unit", [1e3, 1e7])
def test_a_gap_written_as_an_exponential_is_found_in_any_units(unit):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 30, 200)
    y = rng.normal(x + 5 * (rng.random(200) < 0.3))

    def fitted(y):
        with pm.Model() as model:
            gap = pt.exp(pm.Normal("gap")) * pm.Bernoulli("z", 0.3, shape=200)
            pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x + gap, pm.HalfFlat("s"), observed=y)
        return scalar(fit(model))

    assert fitted(unit * y) == pytest.approx(fitted(y) - 200 * np.log(unit), abs=1e-3)


@pytest.mark.parametrize("span", [0.3, 300])
def test_a_process_is_told_from_a_level_and_from_noise_in_any_units(span):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, span, 60))
    y = rng.normal(np.sin(20 * x / span), 0.5)
    with pm.Model() as model:
        kernel = pm.HalfNormal("height", 2) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 1))
        f = pm.gp.HSGP([30], c=1.5, cov_func=kernel).prior("f", x[:, None])
        pm.Normal("y", f, pm.HalfNormal("sigma"), observed=y)
    best = fit(model, initvals={"height": 1, "length": 0.08 * span, "sigma": 0.5})
    assert scalar(fit(model)) > scalar(best) - 1e-3
    assert not pymc_em.EM(model)._estimator.analysis.model_graph.curves


@pytest.mark.slow
def test_a_trend_of_zero_does_not_mislead_the_seasons_that_multiply_it():
    rng, t = np.random.default_rng(11), np.linspace(0, 1, 1000)
    bends = np.maximum(t[:, None] - np.linspace(0, 0.8, 26)[1:], 0)
    waves = np.hstack([f(17.216 * t[:, None] * np.arange(1, 5)) for f in (np.sin, np.cos)])
    trend = 0.3 + 0.5 * t - 0.7 * bends[:, 8] + 0.6 * bends[:, 17]
    y = rng.normal(trend * (1 + waves @ rng.normal(0, 0.05, 8)), 0.03)
    with pm.Model() as model:
        line, changes = pm.Normal("line", 0, 5, shape=2), pm.Laplace("changes", 0, 0.05, shape=25)
        season = 1 + waves @ pm.Normal("season", 0, 10, shape=8)
        mean = (line[0] + line[1] * t + bends @ changes) * season
        pm.Normal("y", mean, pm.HalfNormal("sigma", 0.5), observed=y)
    start = {"line": [0.3, 0.5], "changes": np.zeros(25), "season": np.zeros(8), "sigma": 0.1}
    found, best = (fit(model, objective="map", initvals=own) for own in (None, start))
    assert scalar(found, "objective") > scalar(best, "objective") - 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 4])
def test_a_process_on_calendar_years_finds_the_waves_on_its_trend(seed):
    x = 1990 + np.arange(100) / 4
    y = np.random.default_rng(11).normal(1.8 * (x - 2000) + 2 * np.sin(x / 2), 0.5)
    with pm.Model() as model:
        kernel = pm.HalfCauchy("height", 20) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 0.2))
        f = pm.gp.Latent(cov_func=kernel).prior("f", x[:, None])
        pm.Normal("y", f, pm.HalfNormal("sigma", 2), observed=y)
    best = fit(model, initvals={"height": 15, "length": 6, "sigma": 0.5})
    found = fit(model, random_seed=seed)
    assert scalar(found) > scalar(best) - 1e-3
    assert np.isfinite(found.optimizer_result["start_objective"]).all()


@pytest.mark.parametrize("latent", [False, True])
def test_a_process_takes_the_fast_wave_if_that_fits_better_than_the_slow_one(latent):
    rng = np.random.default_rng(4115731733)
    x = np.sort(rng.uniform(1990, 2020, 70))
    y = 3 * np.sin(x / 5) + np.sin(2 * x) + rng.normal(0, 0.4, 70)
    with pm.Model() as model:
        kernel = pm.HalfCauchy("height", 5) ** 2 * pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 0.2))
        if latent:
            f = pm.gp.Latent(cov_func=kernel).prior("f", x[:, None])
            pm.Normal("y", f, pm.HalfCauchy("sigma", 5), observed=y)
        else:
            process = pm.gp.Marginal(cov_func=kernel)
            process.marginal_likelihood("y", x[:, None], y, sigma=pm.HalfCauchy("sigma", 5))

    def loss(logs):
        height, length, sigma = np.exp(logs)
        shape = np.exp(-(((x[:, None] - x) / length) ** 2) / 2)
        return -stats.multivariate_normal(cov=height**2 * shape + sigma**2 * np.eye(70)).logpdf(y)

    slow, fast = (-optimize.minimize(loss, np.log([2, size, 0.5])).fun for size in (9, 1))
    assert fast > slow + 5
    assert scalar(fit(model)) == pytest.approx(fast, abs=1e-3)


def test_kinked_components_move_to_data_far_from_their_prior():
    y = np.random.default_rng(0).laplace(np.repeat([5000, 6000], [81, 121]), 40)
    with pm.Model() as model:
        components = pm.Laplace.dist(pm.Normal("m", 0, 1e4, shape=2), pm.HalfNormal("b", 300))
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), components, observed=y)
    found = fit(model).posterior["m"].values.ravel()
    np.testing.assert_allclose(found, [np.median(y[:81]), np.median(y[81:])], atol=0.05)
