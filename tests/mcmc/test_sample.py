import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_em
from tests import reference
from tests.mcmc import small_models as small


@pytest.mark.slow
def test_priors_count_after_maximum_likelihood(tmp_path):
    """The labels are known from the data, so the posterior is conjugate, and far from the fit."""
    y = np.r_[np.full(3, -20.0), np.full(9, 20.0)]
    with pm.Model(coords={"row": np.arange(12) + 100}) as model:
        p = pm.Beta("p", 2, 30)
        pm.Deterministic("odds", p / (1 - p))
        z = pm.Bernoulli("z", p, dims="row")
        pm.Normal("y", 40 * z - 20, 1, observed=y, dims="row")
        idata = small.reloaded(small.fit(model, objective="mle"), tmp_path)
        options = small.SHORT | {"draws": 250, "idata_kwargs": {"log_likelihood": True}}
        mcmc = pymc_em.sample(idata, random_seed=0, **options)
    draws, exact = mcmc.posterior["p"].values, stats.beta(11, 33)
    assert abs(draws.mean() - exact.mean()) < 4 * az.mcse(mcmc)["p"]
    assert abs(draws.std() - exact.std()) < 4 * az.mcse(mcmc, method="sd")["p"]
    assert set(mcmc.posterior) == {"p", "odds"}
    assert_allclose(mcmc.posterior["odds"], draws / (1 - draws))
    assert_allclose(mcmc.log_likelihood["y"].sel(row=111), np.log(draws) + stats.norm.logpdf(0))
    assert_allclose(mcmc.observed_data["y"], y)
    mcmc.to_netcdf(tmp_path / "mcmc.nc")


@pytest.mark.slow
def test_it_fits_first_and_one_seed_gives_one_result():
    options = small.SHORT | {"draws": 10, "tune": 10, "random_seed": 5, "var_names": ["mu"]}
    with small.normal_mixture(True):
        first, second = (pymc_em.sample(**options).posterior for _ in range(2))
    assert list(first) == ["mu"]
    assert (first["mu"] == second["mu"]).all()
    assert_allclose(first["mu"].mean(("chain", "draw")), [-2, 1.5], atol=0.5)


@pytest.mark.slow
def test_chains_are_summed_out_and_continuous_latents_are_drawn():
    options = small.SHORT | {"draws": 15, "tune": 25, "chains": 1, "random_seed": 0}
    with small.chain(True) as model:
        assert set(pymc_em.sample(small.fit(model), **options).posterior) == {"P", "lam"}
    with small.random_effects() as model:
        idata = small.fit(model)
        b = pymc_em.sample(idata, **options).posterior["b"].values[0]
    assert_allclose(b.mean(0), idata.latent_posterior["b_mean"], atol=0.6)
    assert (b.std(0) > 0.1).all()


@pytest.mark.slow
@pytest.mark.parametrize("e_step", [None, "sampled"])
def test_counts_with_no_bound_are_left_to_pymc(e_step):
    with pm.Model() as model, small.uncompiled():
        n = pm.Poisson("n", pm.Gamma("lam", 4, 1), shape=9)
        pm.Normal("y", n, 1, observed=small.COUNTS)
        idata = small.fit(model, e_step=e_step, n_starts=1)
        mcmc = pymc_em.sample(idata, random_seed=0, **small.SHORT | {"draws": 8, "tune": 8})
    assert_allclose(mcmc.posterior["n"].mean(("chain", "draw")), small.COUNTS, atol=3.5)


def two_peaks(prior_mean):
    """Either of two far clusters can be the one that the free component explains."""
    y = np.r_[np.linspace(-11, -9, 12), np.linspace(9, 11, 12)]
    with pm.Model() as model:
        mu = pm.Normal("mu", prior_mean, 5)
        pm.Mixture("y", [0.5, 0.5], [pm.Normal.dist(mu, 1), pm.Normal.dist(0, 10)], observed=y)
    return model


@pytest.mark.slow
def test_a_missed_optimum_of_comparable_mass_is_reported():
    options = small.SHORT | {"draws": 20, "tune": 20, "random_seed": 0}
    with two_peaks(0.5) as model:  # The priors' odds are exp(-0.4), so the other has 40%.
        with pytest.warns(pymc_em.ModeWarning, match="roughly 40%"):
            pymc_em.sample(small.fit(model, n_starts=12), **options)
    with two_peaks(6) as model:  # Here it has 1%.
        assert (pymc_em.sample(small.fit(model, n_starts=12), **options).posterior["mu"] > 8).all()


@pytest.mark.slow
def test_a_maximum_likelihood_fit_takes_the_order_of_the_priors():
    with small.normal_mixture(True, means=np.array([9.0, -9.0])) as model:
        idata = small.fit(model, objective="mle")
        mcmc = pymc_em.sample(idata, random_seed=0, **small.SHORT | {"draws": 10, "tune": 10})
    assert idata.posterior["mu"][0, 0, 0] < 0 < mcmc.posterior["mu"][..., 0].min()


def test_bad_arguments_are_named():
    with small.normal_mixture(True) as model:
        idata = small.fit(model)
        with pytest.raises(ValueError, match="`initvals`"):
            pymc_em.sample(idata, initvals={})
        with pytest.raises(ValueError, match="'nope'"):
            pymc_em.sample(idata, var_names=["nope"])
    with pytest.raises(ValueError, match="data have changed"):
        pymc_em.sample(idata, model=small.normal_mixture(True, small.Y + 1))


@pytest.mark.slow
def test_it_agrees_with_a_long_run_on_explicit_labels():
    """PyMC alternates NUTS with Gibbs updates of the labels. The components overlap."""
    y = np.r_[small.Y[:8] + 1.2, small.Y[-12:] - 0.7]
    options = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True, "progressbar": False}
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.full(2, 3.0))
        mu = pm.Normal("mu", [-1.5, 1.5], 0.6)
        sigma = pm.Gamma("sigma", 6, 8)
        pm.Normal("y", mu[pm.Categorical("z", w, shape=len(y))], sigma, observed=y)
        idata = small.fit(model, objective="mle")
        mine = pymc_em.sample(idata, draws=12_000, **options)
        starts = pymc_em.make_initvals(idata, 2, random_seed=0)
        theirs = pm.sample(12_000, tune=500, initvals=starts, **options)
    for name in ("w", "mu", "sigma"):
        runs = [run.posterior.to_dataset()[[name]] for run in (mine, theirs)]
        for moment, method in (("mean", "mean"), ("std", "sd")):
            a, b = (getattr(run[name], moment)(("chain", "draw")) for run in runs)
            error = np.hypot(*(az.mcse(run, method=method)[name] for run in runs))
            assert (abs(a - b) < 4 * error).all()
            assert (error < 0.03 * runs[1][name].std(("chain", "draw"))).all()


@pytest.mark.slow
def test_chains_on_real_data_agree_up_to_their_labels():
    """Two of the states overlap so far that a chain may trade them."""
    em = reference.em("earthquakes_hmm", objective="map")
    idata = em.fit(random_seed=0, progressbar=False)
    default_tuning = small.SHORT | {"draws": 150, "tune": None}
    mcmc = pymc_em.sample(idata, model=em, random_seed=0, **default_tuning)
    table = pymc_em.compare_to_mcmc(idata, mcmc, em, var_names="lam")
    assert (table["z"].abs() < 1).all()
    assert table["r_hat"].max() < 1.1
