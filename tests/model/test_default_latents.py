"""Fits under `latent=None`, against marginal likelihoods in closed form."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_em

Interval = pm.distributions.transforms.Interval
READINGS = np.random.default_rng(0).normal(20, 4, 60)


def fit(model, **options):
    return pymc_em.fit(model=model, n_starts=1, random_seed=0, progressbar=False, **options)


def estimates(idata, *names):
    return [idata.posterior[name].item() for name in names]


@pytest.mark.parametrize("centred", [True, False])
def test_ridge_coefficients_are_integrated_out(centred):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 4))
    y = X @ rng.normal(size=4) + rng.normal(size=30)
    with pm.Model() as model:
        tau = pm.HalfNormal("tau", 2)
        beta = pm.Normal("b", 0, tau, shape=4) if centred else tau * pm.Normal("b", shape=4)
        pm.Normal("y", X @ beta, pm.HalfNormal("sigma", 2), observed=y)

    def loss(logs):
        tau, sigma = np.exp(logs)
        cov = tau**2 * X @ X.T + sigma**2 * np.eye(30)
        return (tau**2 + sigma**2) / 8 - stats.multivariate_normal.logpdf(y, cov=cov)

    expected = np.exp(optimize.minimize(loss, [0, 0]).x)
    np.testing.assert_allclose(estimates(fit(model), "tau", "sigma"), expected, rtol=1e-3)


@pytest.mark.slow
def test_a_group_added_as_a_scalar_is_integrated_out():
    wins = np.array([3, 14, 9, 6, 20, 11])
    with pm.Model() as model:
        a, b = pm.HalfNormal("a", 20), pm.HalfNormal("b", 20)
        pm.Binomial("wins", 30, pm.Beta("skill", a, b, shape=6), observed=wins)
        pm.Binomial("new_wins", 3, pm.Beta("new_skill", a, b), observed=1)

    def loss(logs):
        shapes = np.exp(logs)
        fits = stats.betabinom.logpmf([*wins, 1], [30] * 6 + [3], *shapes)
        return shapes @ shapes / 800 - fits.sum()

    expected = np.exp(optimize.minimize(loss, [1, 2]).x)
    np.testing.assert_allclose(estimates(fit(model), "a", "b"), expected, rtol=5e-3)


def test_scores_along_the_columns_give_probabilistic_pca():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(4, 1)) @ rng.normal(size=(1, 30)) + rng.normal(0, 0.5, (4, 30))
    with pm.Model() as model:
        mean = pm.Normal("loadings", shape=(4, 1)) @ pm.Normal("scores", shape=(1, 30))
        pm.Normal("y", mean, pm.HalfNormal("noise", 2), observed=y)
    expected = np.sqrt(np.linalg.eigvalsh(y @ y.T / 30)[:3].mean())
    assert estimates(fit(model, objective="mle"), "noise") == pytest.approx([expected], rel=1e-3)


def test_rates_with_nothing_else_to_estimate_are_the_observed_shares():
    with pm.Model() as model:
        pm.Binomial("cured", [100, 120], pm.Beta("p", 1, 1, shape=2), observed=[30, 60])
    np.testing.assert_allclose(fit(model).posterior["p"][0, 0], [0.3, 0.5], atol=1e-4)


def readings(*leaves):
    with pm.Model() as model:
        mu, sd = pm.Flat("mu", initval=20.0), pm.HalfFlat("sd", initval=4.0)
        pm.Normal("y", mu, sd, observed=READINGS)
        for leaf in leaves:
            leaf(mu, sd)
    return model


def censored(low, high):
    return lambda mu, sd: pm.Normal("off", mu, sd, shape=5, default_transform=Interval(low, high))


@pytest.mark.parametrize(("low", "high"), [(24, None), (None, 15), (22, 25), (60, 61)])
def test_a_bounded_leaf_is_censored_data(low, high):
    idata = fit(readings(censored(low, high)), objective="mle")
    limits = np.array([low or -np.inf, high or np.inf])
    data = stats.CensoredData(READINGS, interval=[limits] * 5)
    mu, sd = estimates(idata, "mu", "sd")
    np.testing.assert_allclose([mu, sd], stats.norm.fit(data), rtol=1e-3)
    within = stats.truncnorm(*(limits - mu) / sd, mu, sd)
    np.testing.assert_allclose(idata.latent_posterior["off_mean"], within.mean(), rtol=1e-3)
    mass = -np.diff(stats.norm.sf(limits, mu, sd)).item()
    expected = stats.norm.logpdf(READINGS, mu, sd).sum() + 5 * np.log(mass)
    assert idata.optimizer_result["log_likelihood"].item() == pytest.approx(expected)


@pytest.mark.parametrize("chained", [False, True])
def test_survival_times_censored_each_at_its_own_limit(chained):
    times, limits = READINGS / 10, np.linspace(1.5, 3, 8)
    # A `transform` acts after the default one, which takes the logarithm.
    bound = Interval(bounds_fn=lambda *_: (np.log(limits) if chained else limits, None))
    with pm.Model() as model:
        shape, scale = pm.HalfNormal("shape", 5), pm.HalfNormal("scale", 5)
        pm.Weibull("y", shape, scale, observed=times)
        how = {"transform" if chained else "default_transform": bound}
        pm.Weibull("alive", shape, scale, shape=8, initval=limits + 1, **how)
    expected = stats.weibull_min.fit(stats.CensoredData(times, right=limits), floc=0)[::2]
    found = estimates(fit(model, objective="mle"), "shape", "scale")
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_a_leaf_whose_mass_is_unknown_is_refused():
    ordered = pm.distributions.transforms.ordered
    model = readings(lambda mu, sd: pm.Normal("new", mu * np.arange(2), sd, transform=ordered))
    with pytest.raises(pymc_em.UnsupportedModelError, match="No data depend on 'new'"):
        pymc_em.EM(model)


LEAVES = {
    "normal": lambda mu, sd: pm.Normal("new", mu, sd, shape=3),
    "positive": lambda mu, sd: pm.Gamma("new", 3, sd),
    "simplex": lambda mu, sd: pm.Dirichlet("new", sd * np.ones(3)),
    "flat": lambda mu, sd: pm.Flat("new"),
    "with a count": lambda mu, sd: pm.Poisson("count", pm.Gamma("new", 3, sd)),
    "moving bounds": lambda mu, sd: pm.Uniform("new", mu - sd, mu + sd),
    "truncated": lambda mu, sd: pm.TruncatedNormal("new", mu, sd, lower=25),
}


@pytest.mark.parametrize("name", LEAVES)
def test_an_unbounded_leaf_changes_nothing(name):
    idata = fit(readings(LEAVES[name]))
    np.testing.assert_allclose(estimates(idata, "mu", "sd"), stats.norm.fit(READINGS), rtol=1e-5)
    assert set(idata.posterior) == {"mu", "sd"}
    expected = stats.norm.logpdf(READINGS, *stats.norm.fit(READINGS)).sum()
    assert idata.optimizer_result["log_likelihood"].item() == pytest.approx(expected)


def test_a_leaf_of_latents_has_their_uncertainty_too():
    with pm.Model() as model:
        b = pm.Normal("b", 20, pm.HalfNormal("tau", 5), shape=6)
        sd = pm.HalfNormal("sd", 5)
        pm.Normal("y", b[np.arange(60) // 10], sd, observed=READINGS + np.arange(60) // 10 * 3)
        pm.Deterministic("twice", 2 * pm.Normal("new", b, sd))
    idata = fit(model)
    latents = idata.latent_posterior
    np.testing.assert_allclose(latents["new_mean"], latents["b_mean"].values)
    expected = np.hypot(latents["b_sd"].values, *estimates(idata, "sd"))
    np.testing.assert_allclose(latents["new_sd"], expected)
    np.testing.assert_allclose(latents["twice_sd"], 2 * expected)


@pytest.mark.slow
def test_a_result_keeps_the_roles_of_its_leaves():
    model = readings(censored(24, None), LEAVES["normal"])
    idata, listed = fit(model), fit(model, latent=["off", "new"])
    assert idata.posterior.equals(listed.posterior)
    again = pymc_em.compute_latents(idata, model=model)
    np.testing.assert_allclose(again["new_mean"], idata.posterior["mu"].item())
    assert set(pymc_em.standard_errors(idata, model=model)) == {"mu", "sd"}


def test_a_fixed_number_of_censored_values_cannot_be_simulated():
    model = readings(censored(24, None))
    with pytest.raises(pymc_em.UnsupportedModelError, match=r"'off'.*pm\.Censored"):
        pymc_em.bootstrap(fit(model), model=model, method="parametric", progressbar=False)


def test_the_account_gives_every_role_and_its_reason():
    with readings(censored(24, None), LEAVES["with a count"]) as model:
        pm.Normal("x", pm.Normal("b", 0, pm.HalfNormal("tau"), shape=60), 1, observed=READINGS)
    account = str(pymc_em.EM(model, fixed={"sd": 4.0})).splitlines()
    lines = {line.split()[0]: " ".join(line.split()) for line in account}
    assert lines["mu"].endswith("no free scale governs it")
    assert lines["sd"].endswith("in `fixed=`")
    assert lines["b"].endswith("integrated out its spread is governed by 'tau'")
    assert "censored no data depend on it" in lines["off"]
    assert lines["new"].endswith("left out no data depend on it")
    assert lines["count"].endswith("left out no data depend on it")
