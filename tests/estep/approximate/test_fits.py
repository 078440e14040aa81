"""Whole fits by quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_em
from tests import reference
from tests.estep.approximate import integrals
from tests.estep.approximate.integrals import GROUP, GROUPS
from tests.plain import estimate, fit, scalar


@pytest.mark.parametrize("name", ["cbpp_glmm", "lsat6_irt"])
@pytest.mark.slow
def test_reference_cases_with_the_latents_left_to_the_rule(name):
    em, case = reference.em(name, latent=None), reference.CASES[name]
    assert "Gauss-Hermite" in repr(em)
    idata = em.fit(random_seed=0, progressbar=False)
    assert scalar(idata, "success") and "mcse" not in idata.children
    assert_allclose(scalar(idata), case["loglik"], atol=1e-5)
    assert (np.diff(idata.history["objective"]) > -1e-8).all()
    errors = pymc_em.standard_errors(idata, em)
    for key, expected in case["se"].items():
        assert_allclose(errors[key], expected, rtol=2e-3)


def test_the_default_objective_reaches_the_mode_of_the_marginal_posterior():
    case = integrals.logistic()

    def loss(values):
        beta, tau = values[0], abs(values[1])
        prior = stats.norm.logpdf(beta, 0, 3) + stats.halfnorm.logpdf(tau, 0, 3)
        return -case.integrals({"beta": beta, "tau": tau})[0].sum() - prior

    best, idata = optimize.minimize(loss, [1, 1]), fit(case.model, objective="map")
    assert scalar(idata, "success")
    assert_allclose(scalar(idata, "objective"), -best.fun, atol=1e-5)
    assert_allclose(list(estimate(idata).values()), np.abs(best.x), atol=2e-3)


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.slow
def test_a_variance_whose_optimum_is_zero_converges(centred):
    y = np.tile([0, 1, 1, 1], GROUPS)
    with pm.Model() as model:
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau")
        if centred:
            b = pm.Normal("b", mu, tau, shape=GROUPS)
        else:
            b = mu + tau * pm.Normal("b", shape=GROUPS)
        pm.Bernoulli("y", logit_p=b[GROUP], observed=y)
    idata = fit(model)
    assert scalar(idata, "success") and "tau is on the boundary" in scalar(idata, "message")
    assert_allclose(scalar(idata), stats.bernoulli.logpmf(y, 0.75).sum(), atol=1e-5)
    assert estimate(idata)["tau"] < 1e-2


@pytest.mark.slow
def test_a_gamma_frailty_for_each_row_is_a_negative_binomial():
    y = reference.table("biochemists_zip")["art"].to_numpy()
    with pm.Model() as model:
        shape = pm.HalfNormal("shape", 5)
        frailty = pm.Gamma("frailty", shape, shape, shape=len(y))
        pm.Poisson("y", pm.HalfNormal("rate", 5) * frailty, observed=y)
    best = optimize.minimize_scalar(
        lambda a: -stats.nbinom.logpmf(y, a, a / (a + y.mean())).sum(), bounds=(0.1, 20)
    )
    idata = fit(model)
    assert_allclose(scalar(idata), -best.fun, atol=1e-3)
    assert_allclose(list(estimate(idata).values()), [best.x, y.mean()], rtol=1e-3)


@pytest.mark.slow
def test_a_mixture_of_random_effects_finds_its_components():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(80), 5)
    high = rng.random(80) < 0.3
    y = rng.poisson(np.exp(rng.normal(2.5 * high, 0.25))[group])
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 0, 3, shape=2)
        b = pm.NormalMixture("b", w, mu, pm.HalfNormal("tau"), shape=80)
        pm.Poisson("y", pt.exp(b[group]), observed=y)
    idata = fit(model)
    upper = estimate(idata)["mu"].argmax()
    assert_allclose(np.sort(estimate(idata)["mu"]), [0, 2.5], atol=0.2)
    assert ((idata.latent_posterior["b_component_mode"] == upper) == high).all()


@pytest.mark.slow
def test_an_integral_that_never_settles_is_not_a_success():
    y = np.random.default_rng(0).normal(size=len(GROUP))
    with pm.Model() as model:
        b = pm.Normal("b", 0, 1, shape=GROUPS)
        rough = pt.switch(pt.sin(3e3 * b) > 0.995, 8.0, 0.0)
        pm.Potential("rough", rough)
        pm.Normal("y", b[GROUP], pm.HalfNormal("sigma"), observed=y)
    with pytest.warns(pymc_em.ConvergenceWarning, match="'b' did not settle"):
        idata = fit(model, latent=["b"], initvals={"sigma": 1.0}, max_iter=2)
    assert not scalar(idata, "success")


@pytest.mark.slow
def test_a_frailty_without_spread_stops_before_its_density_is_all_rounding():
    counts = np.random.default_rng(5).binomial(6, 0.5, (12, 7))  # Less spread than a Poisson's.
    with pm.Model():
        shape = pm.Exponential("shape", 0.1)
        frailty = pm.Gamma("frailty", shape, shape, shape=(12, 1))
        pm.Poisson("y", pm.HalfNormal("rate", 5) * frailty, observed=counts)
        result = pymc_em.fit(objective="mle", random_seed=0, progressbar=False).optimizer_result
    limit = stats.poisson.logpmf(counts, counts.mean()).sum()
    assert result["log_likelihood"].item() == pytest.approx(limit, abs=1e-3)
    assert "shape is on the boundary: its optimum is inf" in result["message"].item()


@pytest.mark.slow
def test_a_spread_that_runs_to_infinity_is_named():
    patient = np.repeat(np.arange(10), 3)
    with pm.Model():
        b = pm.Normal("b", pm.Normal("a"), pm.HalfNormal("tau"), shape=10)
        pm.Bernoulli("y", logit_p=b[patient], observed=patient % 3 == 0)
        with pytest.warns(pymc_em.ConvergenceWarning, match="no finite estimate of tau"):
            pymc_em.fit(objective="mle", n_starts=1, random_seed=0, progressbar=False)
