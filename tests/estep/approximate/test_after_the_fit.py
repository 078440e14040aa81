"""What a user does with a fit by quadrature or by sampling."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_em
from tests import reference
from tests.plain import estimate, scalar

CASE = reference.CASES["cbpp_glmm"]
QUIET = {"random_seed": 0, "progressbar": False}


@pytest.fixture(scope="module", params=[None, pytest.param("sampled", marks=pytest.mark.slow)])
def fitted(request):
    em = reference.em("cbpp_glmm", e_step=request.param)
    return em, em.fit(**QUIET)


@pytest.mark.slow
def test_the_summary_of_a_reloaded_result_has_the_right_errors(fitted, tmp_path):
    em, idata = fitted
    idata.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as reloaded:
        table = pymc_em.summary(reloaded, em.model)
    assert_allclose(table["se"], [*CASE["se"]["beta"], CASE["se"]["tau"]], rtol=0.02)


@pytest.mark.slow
def test_laplace_draws_have_the_spread_of_the_standard_errors(fitted):
    em, idata = fitted
    draws = pymc_em.laplace(idata, model=em, draws=2000, **QUIET).posterior
    assert_allclose(draws["beta"].std(("chain", "draw")), CASE["se"]["beta"], rtol=0.08)


def test_the_latents_can_be_computed_again(fitted):
    em, idata = fitted
    again = pymc_em.compute_latents(idata, model=em)
    assert_allclose(again["b_mean"], idata.latent_posterior["b_mean"], atol=0.04)
    assert_allclose(again["log_likelihood"].sum(), CASE["loglik"], atol=0.1)


def test_initial_values_hold_the_effects_at_their_conditional_mean(fitted):
    em, idata = fitted
    start = pymc_em.make_initvals(idata, model=em)
    assert_allclose(start["b"], idata.latent_posterior["b_mean"], atol=0.04)
    assert_allclose(start["beta"], estimate(idata)["beta"])


def test_the_plots_show_the_history_and_the_effects(fitted):
    _, idata = fitted
    for plot in (pymc_em.plot_convergence, pymc_em.plot_latents):
        axes = plot(idata).viz["figure"].item().axes
        assert any(ax.lines or ax.collections for ax in axes)


@pytest.mark.slow
def test_mcmc_agrees_with_the_fit(fitted):
    em, idata = fitted
    mcmc = pymc_em.sample(idata, model=em, draws=150, tune=150, chains=2, cores=1, **QUIET)
    assert (pymc_em.compare_to_mcmc(idata, mcmc, model=em)["z"].abs() < 1).all()


@pytest.mark.slow
def test_bootstrap_replicates_scatter_around_the_fit(fitted):
    em, idata = fitted
    count = 3 if em._estimator.target.e_step else 20
    draws = pymc_em.bootstrap(idata, model=em, draws=count, **QUIET).posterior["beta"].values[0]
    misses = (draws - estimate(idata)["beta"]) / CASE["se"]["beta"]
    assert len(draws) == count and 0.3 < np.sqrt((misses**2).mean()) < 3


@pytest.mark.slow
def test_the_herds_differ_by_the_likelihood_ratio_test():
    herds, em = reference.table("cbpp_glmm"), reference.em("cbpp_glmm")
    with pm.Model() as pooled:
        odds = pm.Normal("odds", 0, 3, shape=4)[herds["period"].to_numpy()]
        pm.Binomial("y", herds["size"].to_numpy(), logit_p=odds, observed=herds["cases"].to_numpy())
    null = pymc_em.EM(pooled, objective="mle")
    test = pymc_em.lr_test(null, em, draws=9, **QUIET)
    assert_allclose(test.statistic, 2 * (CASE["loglik"] - scalar(null.fit(**QUIET))), atol=1e-3)
    assert test.pvalue <= 0.1
