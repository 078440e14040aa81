"""Predictions and residuals from a log-probability alone, where it has modes far apart."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_em
from tests.inference.predicting import estimate, fit_at

CASES = {
    "near": (lambda m: pm.Normal.dist(m, 0.3), stats.norm([1, 5], 0.3), "float64"),
    "far": (lambda m: pm.Normal.dist(m, 1), stats.norm([100, 160], 1), "float64"),
    "counts": (pm.Poisson.dist, stats.poisson([2, 1500]), "int64"),
}


@pytest.mark.parametrize("case", CASES)
def test_both_modes_count(case):
    family, parts, dtype = CASES[case]
    y, (first, second) = parts.rvs((4, 2), 0).ravel()[1:], parts.mean()

    def logp(value, w):
        a, b = (pm.logp(family(mean), value) for mean in (first, second))
        return pt.logaddexp(pt.log(w) + a, pt.log1p(-w) + b)

    with pm.Model() as model:
        pm.CustomDist("y", pm.Uniform("w"), logp=logp, observed=y, dtype=dtype)
    idata = fit_at(model, w=0.5)
    w = np.r_[0, 1] + estimate(idata, "w") * np.r_[1, -1]
    found, mean = pymc_em.predict(idata, model=model), w @ parts.mean()
    assert_allclose(found.y_mean, mean, 1e-4)
    assert_allclose(found.y_sd**2, w @ (parts.var() + (parts.mean() - mean) ** 2), 1e-4)
    places = stats.norm.cdf(pymc_em.residuals(idata, model, random_seed=0).y)
    low, high = (parts.cdf(y[:, None] - step) @ w for step in (case == "counts", 0))
    assert ((low - 1e-4 < places) & (places < high + 1e-4)).all()


TIMES, EVENTS = np.array([1.0, 4, 2, 6, 6]), np.array([1, 1, 1, 0, 0])


@pytest.mark.parametrize("bounded", [False, True])
@pytest.mark.slow
def test_a_likelihood_that_is_no_density_is_refused(bounded):
    def logp(t, rate, event):
        return pt.switch(t >= (0 if bounded else -np.inf), event * pt.log(rate) - rate * t, -np.inf)

    with pm.Model() as model:
        pm.CustomDist("t", pm.HalfFlat("rate"), EVENTS, logp=logp, observed=TIMES)
    idata = fit_at(model, rate=0.2)
    assert_allclose(estimate(idata, "rate"), 3 / 19, 1e-3)
    for function in (pymc_em.predict, pymc_em.residuals):
        with pytest.raises(pymc_em.UnsupportedModelError, match="'t' does not add up to one"):
            function(idata, model=model)


def test_a_constant_may_be_left_out():
    def logp(t, w, mean):
        return pt.log(w[..., 0] * pt.exp(-(t**2) / 2) + w[..., 1] * pt.exp(-((t - mean) ** 2) / 2))

    with pm.Model() as model:
        w, mean = pm.Dirichlet("w", np.ones(2)), pm.Flat("mean")
        pm.CustomDist("t", w, mean, logp=logp, signature="(k),()->()", observed=TIMES)
    idata = fit_at(model, w=[0.3, 0.7], mean=5.0)
    assert_allclose(pymc_em.predict(idata, model=model).t_mean, 0.7 * estimate(idata, "mean"), 1e-4)


@pytest.mark.parametrize(("rounding", "reach"), [(pt.floor, 1), (pt.round, 0.5), (pt.ceil, 0)])
def test_rounded_values_are_discrete(rounding, reach):
    def dist(mu, size):
        return rounding(pm.Normal.dist(mu, 1.5, size=size))

    with pm.Model() as model:
        pm.CustomDist("t", pm.Flat("mu"), dist=dist, observed=TIMES)
    idata = fit_at(model, mu=4.0)
    values, found = np.arange(-20, 30), pymc_em.predict(idata, model=model)
    cdf = stats.norm(estimate(idata, "mu") - reach, 1.5).cdf
    assert_allclose(found.t_mean, values @ (cdf(values) - cdf(values - 1)))
    assert_allclose(found.t_ub, values[cdf(values) > 0.975][0])
    places = stats.norm.cdf(pymc_em.residuals(idata, model, random_seed=0).t)
    assert ((cdf(TIMES - 1) < places) & (places < cdf(TIMES))).all()


@pytest.mark.slow
def test_a_density_under_random_effects_is_described_as_its_stock_form():
    def logp(t, rate):
        return pt.switch(t >= 0, pt.log(rate) - rate * t, -np.inf)

    found = []
    for family in (pm.Exponential, partial(pm.CustomDist, logp=logp)):
        with pm.Model() as model:
            effect = pm.Normal("effect", pm.Flat("mu"), 0.7, shape=2)
            family("t", pt.exp(effect[[0, 0, 1, 1, 1]]), observed=TIMES)
        idata = fit_at(model, ["effect"], mu=-1.3)
        residuals = pymc_em.residuals(idata, model, random_seed=0)
        found.append(pymc_em.predict(idata, model=model).merge(residuals).to_dataarray())
    assert_allclose(*found, 1e-4)


def test_a_pole_at_a_bound_is_no_heavy_tail():
    with pm.Model() as model:
        pm.Kumaraswamy("y", 0.2, pm.HalfFlat("b"), observed=[0.01, 0.2, 0.6])
    idata = fit_at(model, b=1.0)
    b = estimate(idata, "b")
    assert_allclose(pymc_em.predict(idata, model=model).y_mean, b * special.beta(6, b), 5e-3)
