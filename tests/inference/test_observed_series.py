"""Forecasts and residuals of a series that is itself observed."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.statespace.sarimax import SARIMAX

import pymc_em
from pymc_em.graph.freeze import Freezer
from pymc_em.model.scenario.lags import given_earlier_steps
from tests.inference.predicting import assert_normal, estimate, fit_at

Y = np.random.default_rng(0).normal(size=(2, 20)).cumsum(1)


def test_an_autoregression_agrees_with_statsmodels():
    peer, first = AutoReg(Y[0], 2).fit(), pm.Normal.dist(0, 9)
    with pm.Model() as model:
        rho, sigma = pm.Flat("rho", shape=3), pm.HalfFlat("sigma")
        pm.AR("y", rho, sigma=sigma, constant=True, init_dist=first, observed=Y[0])
    idata, ahead = (
        fit_at(model, rho=peer.params, sigma=peer.sigma2**0.5),
        peer.get_prediction(20, 22),
    )
    assert_normal(pymc_em.forecast(idata, 3, model=model), "y", ahead.predicted_mean, ahead.se_mean)
    expected = np.r_[np.nan, np.nan, peer.resid / peer.sigma2**0.5]
    assert_allclose(pymc_em.residuals(idata, model).y, expected, 1e-5)
    assert_allclose(pymc_em.predict(idata, model=model).y_mean[2:], peer.fittedvalues)


@pytest.mark.parametrize(("y", "drift"), [(Y[0], np.array(0.3)), (Y, np.array([0.3, -1]))])
def test_a_walk_goes_on_from_its_last_value(y, drift):
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu", shape=drift.shape), pm.HalfFlat("sigma")
        pm.GaussianRandomWalk("y", mu, sigma, init_dist=pm.Normal.dist(), observed=y)
    idata, steps = fit_at(model, mu=drift, sigma=1.0), np.arange(1, 4)
    mean, sigma = y[..., -1:] + drift[..., None] * steps, estimate(idata, "sigma")
    assert_normal(pymc_em.forecast(idata, 3, model=model), "y", mean, 0 * mean + sigma * steps**0.5)
    expected = (np.diff(y, prepend=np.nan) - drift[..., None]) / sigma
    assert_allclose(pymc_em.residuals(idata, model).y, expected, 1e-5)


def test_a_chain_goes_on_from_its_last_state():
    with pm.Model() as model:
        P = pm.Dirichlet("P", np.ones((2, 2)))
        pymc_em.MarkovChain("z", P, [0.5, 0.5], observed=[0, 0, 0, 1, 1, 0, 1])
    idata = fit_at(model, P=np.full((2, 2), 0.5))
    P = estimate(idata, "P")
    assert_allclose(pymc_em.forecast(idata, 2, model=model).z_probs, [P[1], P[1] @ P])


GAPS = np.where(np.isin(np.arange(20), [1, 7, 8, 12, 19]), np.nan, Y)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize("y", [GAPS[0], GAPS], ids=["one", "two"])
def test_an_autoregression_with_gaps_agrees_with_statsmodels(y):
    with pm.Model() as model:
        rho, sigma = pm.Flat("rho", shape=3), pm.HalfFlat("sigma")
        pm.AR("y", rho, sigma=sigma, constant=True, init_dist=pm.Normal.dist(0, 9), observed=y)
    idata = fit_at(model, rho=[0.2, 0.6, 0.3], sigma=1.0)
    found = np.atleast_2d(pymc_em.residuals(idata, model).y)
    for own, series in zip(found, np.atleast_2d(y), strict=True):
        peer = SARIMAX(series, order=(2, 0, 0), trend="c")
        peer = peer.filter([0.2, 0.6, 0.3, estimate(idata, "sigma") ** 2]).filter_results
        expected = peer.standardized_forecasts_error[0] + 0 * series
        assert_allclose(own, np.r_[[np.nan] * 4, expected[4:]], 1e-6)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_a_walk_with_gaps_is_compared_with_its_last_value():
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        pm.GaussianRandomWalk("y", mu, sigma, init_dist=pm.Normal.dist(), observed=GAPS[0])
    idata, seen = fit_at(model, mu=0.3, sigma=1.0), np.flatnonzero(~np.isnan(GAPS[0]))
    expected = (np.diff(Y[0, seen]) - 0.3 * np.diff(seen)) / np.diff(seen) ** 0.5
    found = pymc_em.residuals(idata, model).y[seen[1:]]
    assert_allclose(found, expected / estimate(idata, "sigma"), 1e-6)


def test_returns_are_divided_by_their_volatility():
    y = np.diff(Y)
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfFlat("omega"), 0.2, [0.5, 0.1], 1.5, observed=y)
    idata, variances = fit_at(model, omega=0.5), [np.full(2, 1.5**2)]
    for value in y.T[:-1]:
        variances.append(estimate(idata, "omega") + 0.2 * value**2 + [0.5, 0.1] * variances[-1])
    assert_allclose(pymc_em.residuals(idata, model).y, y / np.sqrt(variances).T, 1e-6)


def test_a_diffusion_has_the_residuals_of_its_steps():
    with pm.Model() as model:
        rate, first = pm.Flat("rate"), pm.Normal.dist(0, 9)
        pm.EulerMaruyama(
            "y", 0.25, lambda y, r: (-r * y, 2), [rate], init_dist=first, observed=Y[0]
        )
    idata = fit_at(model, rate=0.5)
    expected = Y[0, 1:] - Y[0, :-1] * (1 - 0.25 * estimate(idata, "rate"))
    assert_allclose(pymc_em.residuals(idata, model).y, np.r_[np.nan, expected], 1e-6)


@pytest.mark.parametrize("latent", ["class", "effect"])
@pytest.mark.slow
def test_series_with_latents_of_their_own_have_standard_normal_residuals(latent):
    rng, y = np.random.default_rng(1), np.zeros((150, 4))
    shift = rng.choice([-1.0, 1.0], 150) if latent == "class" else rng.normal(size=150)
    for step in range(1, 4):
        y[:, step] = rng.normal(shift + 0.5 * y[:, step - 1], 2)
    with pm.Model() as model:
        b = (
            pm.Normal("b", shape=150)
            if latent == "effect"
            else 2 * pm.Bernoulli("z", 0.5, shape=150) - 1
        )
        rho, first = pm.math.stack([b, np.full(150, 0.5)], -1), pm.Normal.dist(0, 9)
        pm.AR("y", rho, sigma=pm.HalfFlat("sigma"), constant=True, init_dist=first, observed=y)
    idata = fit_at(model, ["b"] * (latent == "effect"), sigma=2.0)
    found = pymc_em.residuals(idata, model, random_seed=0)
    assert found.attrs["given"] == "a draw of the latents" and found.y[:, 0].isnull().all()
    assert stats.kstest(found.y[:, 1:].values.ravel(), "norm").pvalue > 0.05
    assert abs(np.corrcoef(found.y[:, 1], found.y[:, 2])[0, 1]) < 0.2


def test_a_missing_return_counts_as_its_variance():
    y = np.array([1.0, np.nan, -2.0])
    steps = given_earlier_steps(pm.GARCH11.dist(0.5, 0.2, 0.6, 1.0, shape=3), y)
    second = 0.5 + 0.2 * 1 + 0.6 * 1
    assert_allclose(
        Freezer().value(steps.owner.inputs[-1]) ** 2, [1, second, 0.5 + 0.8 * second], 1e-6
    )
