"""A fit that says "Converged" is at an optimum, whatever the units, origins and boundaries."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_em
from pymc_em.optimize.solvers.run import Run

ONCE = {"objective": "mle", "n_starts": 1, "random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=120), np.repeat(np.arange(15), 8)
SIGNAL = X + RNG.normal(size=15)[GROUP]
Y, ANSWERS = RNG.normal(SIGNAL), RNG.random(120) < special.expit(SIGNAL)
CLASSES = Y + 6 * (RNG.random(120) < 0.4)
SPELLS = Y + 6 * (np.arange(120) // 15 % 2)


def log_likelihood(idata):
    assert idata.optimizer_result["success"], idata.optimizer_result["message"].item()
    return idata.optimizer_result["log_likelihood"].item()


def effect():
    return pm.Normal("u", 0, pm.HalfNormal("tau"), shape=15)[GROUP]


def no_latent(slope):
    pm.Bernoulli("y", logit_p=pm.Flat("a") + slope, observed=ANSWERS)


def labels(slope):
    z = pm.Bernoulli("z", pm.Uniform("w"), shape=120)
    pm.Normal("y", pm.Flat("a", shape=2)[z] + slope, pm.HalfFlat("s"), observed=CLASSES)


def chain(slope):
    P = pm.Dirichlet("P", np.ones((2, 2)))
    z = pymc_em.MarkovChain("z", P=P, init=[0.5, 0.5], shape=120)
    pm.Normal("y", pm.Flat("a", shape=2)[z] + slope, pm.HalfFlat("s"), observed=SPELLS)


def gaussian(slope):
    pm.Normal("y", pm.Flat("a") + slope + effect(), pm.HalfFlat("s"), observed=Y)


def logistic_effects(slope):
    pm.Bernoulli("y", logit_p=pm.Flat("a") + slope + effect(), observed=ANSWERS)


@pytest.mark.parametrize("build", [no_latent, labels, chain, gaussian, logistic_effects])
@pytest.mark.slow
def test_the_origin_and_unit_of_a_covariate_change_nothing(build):
    found = []
    for origin, unit in [(0, 1), (1.7e9, 3600), (-3e-2, 1e-6)]:
        with pm.Model():
            build(pm.Flat("b") * (origin + unit * X))
            idata = pymc_em.fit(**ONCE)
            errors = pymc_em.standard_errors(idata)
        found.append(
            [log_likelihood(idata), *(unit * v["b"].item() for v in (idata.posterior, errors))]
        )
    assert_allclose(found[1:], [found[0]] * 2, rtol=0, atol=1e-3)


@pytest.mark.parametrize("quantile", [0.5, 0.8])
def test_a_quantile_regression_is_that_of_linear_programming(quantile):
    rng, n = np.random.default_rng(1), 600
    design = np.c_[np.ones(n), rng.normal(size=n)]
    y = design.sum(1) + stats.laplace_asymmetric.rvs(
        (quantile / (1 - quantile)) ** 0.5, size=n, random_state=rng
    )
    with pm.Model():
        b = pm.Flat("b", shape=2)
        pm.AsymmetricLaplace("y", mu=design @ b, b=pm.HalfFlat("rate"), q=quantile, observed=y)
        idata = pymc_em.fit(**ONCE)
        errors = pymc_em.standard_errors(idata)
    dual = optimize.linprog(-y, A_eq=design.T, b_eq=[0, 0], bounds=(quantile - 1, quantile))
    expected = n * (np.log(quantile * (1 - quantile) * n / -dual.fun) - 1)
    assert_allclose(log_likelihood(idata), expected, atol=1e-3)
    assert_allclose(errors["b"], n**-0.5, rtol=0.4)


def test_a_rating_that_nobody_gave_ties_two_cutpoints():
    rating, found = (Y[:, None] > [-0.5, 1]).sum(1), []
    for y in (rating, np.array([0, 2, 3])[rating]):
        with pm.Model():
            order = pm.distributions.transforms.ordered
            cuts = pm.Normal("cuts", np.linspace(-1, 1, y.max()), 3, transform=order)
            pm.OrderedLogistic("y", pm.Flat("b") * X, cuts, observed=y, compute_p=False)
            found.append(log_likelihood(idata := pymc_em.fit(**ONCE)))
    assert_allclose(*found, atol=1e-4)
    assert "cuts[1] is on the boundary" in idata.optimizer_result["message"].item()


def test_a_cholesky_factor_leaves_a_correlation_of_one():
    rng, factor = np.random.default_rng(7), np.repeat(range(3), 3)
    scores = rng.multivariate_normal(np.zeros(3), 0.6 * np.eye(3) + 0.4, 301)
    y = scores[:, factor] * rng.uniform(0.5, 1, 9) + rng.normal(0, 0.7, (301, 9))
    with pm.Model():
        noise, loading = pm.HalfNormal("noise", 2, shape=9), pm.Normal("loading", 0, 2, shape=9)
        chol, *_ = pm.LKJCholeskyCov("chol", n=3, eta=1, sd_dist=pm.HalfNormal.dist(2))
        root = loading[:, None] * chol[factor]
        pm.MvNormal("y", np.zeros(9), cov=root @ root.T + np.eye(9) * noise**2, observed=y)
        start = {"noise": np.ones(9), "loading": np.ones(9), "chol": [1, 1, 1e-6, 0.3, -0.5, 0.5]}
        options = ONCE | {"fixed": {"loading": [1, np.nan, np.nan] * 3}}
        stuck = pymc_em.fit(initvals=start, **options)
        inside = pymc_em.fit(initvals=start | {"chol": [1, 0.4, 1, 0.4, 0.3, 1]}, **options)
    assert_allclose(log_likelihood(stuck), log_likelihood(inside), atol=1e-4)


@pytest.mark.slow
def test_a_random_slope_on_the_calendar_year():
    rng, t = np.random.default_rng(0), np.tile(np.arange(8.0), 15)
    y, found = rng.normal(rng.normal(3, 2, 15)[GROUP] + rng.normal(0.5, 0.4, 15)[GROUP] * t), []
    for x in (t, t + 2010):
        with pm.Model():
            chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(5))
            b = pm.MvNormal("b", pm.Flat("beta", shape=2), chol=chol, shape=(15, 2))
            pm.Normal("y", b[GROUP, 0] + b[GROUP, 1] * x, pm.HalfFlat("sigma"), observed=y)
            found.append(log_likelihood(pymc_em.fit(**ONCE)))
    assert_allclose(*found, atol=1e-3)


@pytest.mark.slow
def test_huge_counts_leave_the_intercept_the_error_of_its_effects():
    counts = np.random.default_rng(0).poisson(np.exp(16 + SIGNAL))
    with pm.Model():
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + pm.Flat("b") * X + effect()), observed=counts)
        idata = pymc_em.fit(**ONCE)
        error = pymc_em.standard_errors(idata)["a"]
    assert_allclose(error, idata.posterior["tau"].item() / np.sqrt(15), rtol=0.02)


def test_a_saddle_is_left():
    with pm.Model():
        pm.Normal("y", pm.Flat("a") * pm.Flat("b") * X, 1, observed=Y)
        idata = pymc_em.fit(initvals={"a": 0, "b": 0}, **ONCE)
    assert_allclose(log_likelihood(idata), stats.norm.logpdf(Y, X * (X @ Y) / (X @ X)).sum())


def test_a_path_that_ends_level_still_hands_over_its_last_point():
    run, rest = Run("", u=np.zeros(1)), Run("", u=np.full(1, 2.0))
    run.record(np.zeros(1), -5, -5)
    for x in (1.0, 2.0):
        rest.record(np.full(1, x), -1, -1)
    run.extend(rest)
    assert run.u == run.points[-1] == 2 and run.objective == -1
