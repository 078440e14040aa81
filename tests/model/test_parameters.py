"""The LKJ density, labelled values, and starts inside an ordered support."""

import datetime

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_em
from pymc_em.inference.uncertainty.jacobian import jacobian_graph
from tests.plain import estimate, fit, normal_mixture, scalar


def covariance_model(n, eta):
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=n, eta=eta, sd_dist=pm.Exponential.dist(0.5))
        pm.MvNormal("y", 0, chol=chol, observed=np.random.default_rng(0).normal(size=(6, n)))
    return model


@pytest.mark.parametrize("sd", [[0.5, 2.0], [1e4, 1e-6]])
def test_the_lkj_prior_is_a_density_on_the_deviations_and_the_correlation(sd):
    factor = np.array([sd[0], -0.6 * sd[1], 0.8 * sd[1]])
    found = pymc_em.EM(covariance_model(2, 3.0))._estimator.analysis.model_graph.prior(factor)[0]
    wanted = stats.beta.logpdf(-0.6, 3, 3, -1, 2) + stats.expon.logpdf(sd, scale=2).sum()
    assert found == pytest.approx(wanted, rel=1e-12)


def test_samplers_get_the_density_that_pymc_has_for_the_factor():
    model, u = covariance_model(4, 2.0), np.random.default_rng(1).normal(size=10)
    model_graph = jacobian_graph(pymc_em.EM(model)._estimator.analysis)
    with pytensor.config.change_flags(cxx=""):
        logp = model.compile_logp([model["chol"]], mode="FAST_COMPILE")
        wanted = logp({model.value_vars[0].name: u})
    assert model_graph.prior(model_graph.space.constrain(u))[0] == pytest.approx(wanted, rel=1e-12)


def test_weak_random_slopes_have_the_spreads_of_the_posterior_mode():
    rng, X = np.random.default_rng(0), np.c_[np.ones(6), [0, 0, 0, 0, 1, 1]]
    y = (rng.normal(0, 0.35, (60, 2)) + np.array([1.5, -0.7])) @ X.T + rng.normal(0, 0.75, (60, 6))

    def loss(p):
        sd, r = np.exp(p[:3]), np.tanh(p[3])
        cov = X @ (np.outer(sd[:2], sd[:2]) * [[1, r], [r, 1]]) @ X.T + sd[2] ** 2 * np.eye(6)
        fit = stats.multivariate_normal.logpdf(y, X @ p[4:], cov).sum()
        return -fit + sd.sum() / 2 - np.log1p(-(r**2))

    with pm.Model() as model:
        root, *_ = pm.LKJCholeskyCov("root", n=2, eta=2, sd_dist=pm.Exponential.dist(0.5))
        lines = pm.Flat("line", shape=2) + (root @ pm.Normal("z", shape=(2, 60))).T
        pm.Normal("y", lines @ X.T, pm.Exponential("noise", 0.5), observed=y)
    wanted = np.exp(optimize.minimize(loss, [-1, -1, 0, 0, 1, -1]).x[:2])
    assert_allclose(estimate(fit(model, objective="map"))["root_stds"], wanted, rtol=2e-3)


@pytest.mark.slow
def test_slopes_with_no_spread_end_near_the_maximum_likelihood_and_not_at_a_pole():
    rng, person, t = np.random.default_rng(0), np.arange(160) // 8, np.arange(160.0) % 8
    y = 3 + 0.5 * t + rng.normal(0, 2, 20)[person] + rng.normal(size=160)
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.HalfNormal.dist(5))
        b = pm.MvNormal("b", pm.Normal("beta", 0, 10, shape=2), chol=chol, shape=(20, 2))
        pm.Normal("y", b[person, 0] + b[person, 1] * t, pm.HalfNormal("sigma", 5), observed=y)
    mode = fit(model, objective="map")
    assert scalar(mode, "success") and scalar(mode, "objective") < scalar(mode)
    assert scalar(fit(model)) - scalar(mode) < 0.05


DAYS = [datetime.date(2020, 1, day) for day in (3, 1, 2)]
Y = np.random.default_rng(0).normal(size=(30, 2, 3))
WANTED = np.array([[1.0, np.nan, 3.0], [4.0, np.nan, 6.0]])
TABLE = pd.DataFrame({DAYS[2]: [6.0, 3.0], DAYS[0]: [4.0, 1.0]}, ["treated", "control"])
TABLE = TABLE.rename_axis(index="arm", columns="day")


@pytest.fixture(scope="module")
def two_way():
    with pm.Model(coords={"arm": ["control", "treated"], "day": DAYS}) as model:
        pm.Normal("y", pm.Normal("mu", dims=("arm", "day")), 1, observed=Y)
    return model


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        (TABLE, WANTED),
        (TABLE.T, WANTED),
        (TABLE.rename_axis(index=None, columns=None), WANTED),
        (TABLE.rename(columns=str), WANTED),
        (TABLE.stack(), WANTED),
        (xr.DataArray(TABLE).T, WANTED),
        (TABLE.loc["control"], WANTED[0]),
        (TABLE[DAYS[0]].iloc[:1], [[np.nan], [4.0]]),
        (pd.Series(WANTED[0]), WANTED[0]),
    ],
)
def test_labelled_values_are_matched_by_their_labels(two_way, held, wanted):
    found = estimate(fit(two_way, latent=[], fixed={"mu": held}, n_starts=1))["mu"]
    assert_allclose(found, np.where(np.isnan(wanted), Y.mean(0), wanted), atol=1e-6)


def test_a_label_that_the_model_lacks_is_named(two_way):
    with pytest.raises(ValueError, match="fixed for 'mu' has the label 'placebo'.*'arm'"):
        pymc_em.EM(two_way, latent=[], fixed={"mu": TABLE.rename({"control": "placebo"})})


def test_a_start_is_matched_by_its_labels(two_way):
    first = fit(two_way, latent=[], n_starts=1).isel(day=[2, 0, 1])
    for initvals in (first, {"mu": first.posterior["mu"]}):
        found = fit(two_way, latent=[], initvals=initvals, max_iter=0, tol=0)
        assert_allclose(estimate(found)["mu"], Y.mean(0), atol=1e-6)


def test_a_variable_of_an_earlier_result_can_be_held_and_no_argument_is_shared():
    model, weights = normal_mixture(Y.ravel() + np.arange(180) % 2 * 5, 2), np.ones(180)
    first = fit(model, n_starts=1)
    mu = estimate(first)["mu"].copy()
    em = pymc_em.EM(model, fixed={"mu": first.posterior["mu"]}, freq_weights=weights)
    weights[:90], first.posterior["mu"].values[:] = 0, 0
    second = em.fit(n_starts=1, progressbar=False)
    assert_allclose(estimate(second)["mu"], mu)
    assert (second.fit_settings["freq_weights"] == 1).all()


@pytest.mark.parametrize("initval", [np.linspace(-2, 2, 11), None])
def test_many_ordered_cutpoints_with_one_prior_mean_are_the_cumulative_logits(initval):
    grade = np.random.default_rng(0).integers(12, size=400)
    with pm.Model() as model:
        rising = pm.distributions.transforms.ordered
        cuts = pm.Normal("cuts", 0, 3, shape=11, transform=rising, initval=initval)
        pm.OrderedLogistic("grade", 0.0, cuts, observed=grade)
    wanted = special.logit(np.cumsum(np.bincount(grade))[:-1] / 400)
    assert_allclose(estimate(fit(model))["cuts"], wanted, atol=1e-3)
