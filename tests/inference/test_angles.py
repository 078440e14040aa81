"""An unknown angle is reported by its mean direction and its circular standard deviation."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_em
from tests import plain

GRID = np.linspace(-np.pi, np.pi, 400, endpoint=False)


def check(latents, name, density):
    resultant = density @ np.exp(1j * GRID) / density.sum()
    found = [latents[f"{name}_{moment}"].values[0] for moment in ("mean", "sd")]
    expected = np.angle(resultant), np.sqrt(-2 * np.log(np.abs(resultant)))
    np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize("means", [[3.1], [2.9, -2.7]])
def test_a_missing_angle(means):
    y = np.array([np.nan, 3.0, -3.0, 2.5])
    with pm.Model() as model:
        mu = pm.VonMises("mu", 0, 0.1, shape=len(means))
        if len(means) == 1:
            pm.VonMises("y", mu[0], 5, observed=y)
        else:
            pm.Mixture("y", [0.5, 0.5], pm.VonMises.dist(mu, 5), observed=y)
    latents = pymc_em.EM(model).e_step({"mu": means}).latents
    check(latents, "y", stats.vonmises.pdf(GRID[:, None], 5, means).sum(1))


def test_a_latent_angle():
    y = np.array([[3.0, -3.0, 2.5], [0.0, 1.0, 2.0]])
    with pm.Model() as model:
        heading = pm.VonMises("heading", 3, pm.HalfNormal("kappa"), shape=2)
        pm.VonMises("y", heading[:, None], 2, observed=y)
    latents = pymc_em.EM(model, latent=["heading"]).e_step({"kappa": 1.0}).latents
    likelihood = stats.vonmises.pdf(y[0], 2, GRID[:, None]).prod(1)
    check(latents, "heading", likelihood * stats.vonmises.pdf(GRID, 1, 3))


def test_intervals_run_past_pi():
    y = np.random.default_rng(0).vonmises(3.1, 3, 30)
    with pm.Model() as model:
        mu = pm.VonMises("mu", 0, 0.1)
        pm.Deterministic("degrees", mu * 180 / np.pi)
        pm.VonMises("y", mu, 3, observed=y)
    idata = plain.fit(model, initvals={"mu": 3.0})
    mean, length = np.angle(total := np.exp(1j * y).sum()), abs(total)
    turn = np.arccos(1 - stats.chi2.ppf(0.95, 1) / (2 * 3 * length)) * np.array([-1, 1])
    assert abs(mean + turn).max() > np.pi
    found = pymc_em.profile(idata, model=model)[["lb", "ub"]]
    assert_allclose(found, [mean + turn, np.degrees(mean + turn)], 1e-4)
    found = pymc_em.summary(idata, model)
    assert_allclose(found.loc["degrees"], np.degrees(found.loc["mu"]), 1e-3)
    found = pymc_em.predict(idata, model=model).isel(y_dim_0=0)
    assert_allclose([found.y_lb, found.y_ub], stats.vonmises.interval(0.95, 3, mean), atol=1e-4)


@pytest.mark.slow
def test_the_interval_of_a_latent_angle_runs_past_pi():
    y = np.array([[3.0, -3.0, 2.9], [0.0, 1.0, 2.0]])
    with pm.Model() as model:
        heading = pm.VonMises("heading", 3, 1, shape=2)
        pm.VonMises("y", heading[:, None], pm.HalfNormal("kappa", 5), observed=y)
    idata = plain.fit(model, latent=["heading"], initvals={"kappa": 2.0})
    total = np.exp(3j) + plain.estimate(idata)["kappa"] * np.exp(1j * y[0]).sum()
    expected = stats.vonmises.interval(0.95, abs(total), np.angle(total))
    found = pymc_em.predict(idata, var_names=["heading"], model=model)
    assert_allclose([found.heading_lb[0], found.heading_ub[0]], expected, atol=0.03)
    found = pymc_em.summary(idata, model, var_names="heading")
    assert_allclose(found.iloc[0, 2:], expected, atol=0.03)
