"""Default fits: the reference cases, any location and scale, and variances of zero."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.decomposition import PCA

import pymc_em
from tests import reference
from tests.reference import hard_inputs

N, H = pm.Normal, pm.HalfNormal
CASES = ["sleepstudy_lmm", "wine_factor", "nile_local_level"]
rng = np.random.default_rng(0)
GROUPS, SIZE = 20, 10
GROUP, NOISE = np.arange(GROUPS * SIZE) // SIZE, rng.normal(size=GROUPS * SIZE)
SPREAD = NOISE + rng.normal(size=GROUPS)[GROUP]
ALIKE = NOISE - 0.8 * NOISE.reshape(GROUPS, SIZE).mean(1)[GROUP]
WIDE = rng.normal(size=(80, 2)) @ rng.normal(size=(2, 6)) + 0.5 * rng.normal(size=(80, 6))

EFFECTS = {
    "centred": lambda: N("b", N("mu"), H("tau"), shape=GROUPS),
    "about zero": lambda: N("mu") + N("b", 0, H("tau"), shape=GROUPS),
    "not centred": lambda: N("mu") + H("tau") * N("b", shape=GROUPS),
    "by precision": lambda: N("mu") + N("b", tau=H("tau"), shape=GROUPS),
    "by logarithm": lambda: N("mu") + N("b", 0, pt.exp(N("tau")), shape=GROUPS),
}


def fit(**options):
    idata = pymc_em.fit(**{"objective": "mle", "random_seed": 0, "progressbar": False} | options)
    assert idata.optimizer_result.success
    return idata


def one_way(way, y, **options):
    with pm.Model():
        N("y", EFFECTS[way]()[GROUP], H("sigma"), observed=y)
        return fit(**options)


def variance_components(y):
    """The maximum of a balanced design, where it is interior: within, between, and the height."""
    table = y.reshape(-1, SIZE)
    within, of_means = table.var(1, ddof=1).mean(), SIZE * table.mean(1).var()
    height = -len(table) * ((SIZE - 1) * np.log(within) + np.log(of_means)) / 2
    return within, (of_means - within) / SIZE, height - y.size * np.log(2 * np.pi * np.e) / 2


@pytest.mark.parametrize("name", CASES)
def test_reference_cases(name):
    case, em = reference.CASES[name], reference.em(name, latent=None)
    assert_allclose(em.log_likelihood(reference.optimum(name)), case["loglik"], atol=1e-5)
    idata = em.fit(random_seed=0, progressbar=False)
    assert idata.optimizer_result.success
    assert_allclose(idata.optimizer_result.log_likelihood, case["loglik"], atol=1e-4)
    assert idata.optimizer_result.n_params == case.get("n_params", 13 * 5 - 3)
    assert "boundary" not in idata.optimizer_result.message.item()
    errors = pymc_em.standard_errors(idata, model=em) if "se" in case else {}
    for parameter, expected in case.get("se", {}).items():
        assert_allclose(errors[parameter], expected, rtol=0.01)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_reference_cases_under_their_priors(name):
    result = fit(model=reference.model(name), objective="map").optimizer_result
    assert 0 < reference.CASES[name]["loglik"] - result.log_likelihood < 1


def test_the_funnel():
    table = hard_inputs.funnel()["X"]
    with pm.Model():
        theta = N("theta", N("mu", 0, 10), H("tau", 5), shape=40)
        N("X", theta[:, None], 1, observed=table)
        exact, default = fit().posterior, fit(objective="map").posterior
    assert_allclose(exact.tau, np.sqrt(table.mean(1).var() - 0.5), rtol=1e-3)
    assert_allclose([default.mu.item(), default.tau.item()], [1.148, 0.659], atol=2e-3)


@pytest.mark.parametrize("way", EFFECTS)
@pytest.mark.parametrize(("offset", "unit"), [(1e6, 1), (0, 1e5), (3, 1e-5)])
@pytest.mark.slow
def test_any_location_and_scale(way, offset, unit):
    y = offset + unit * SPREAD
    idata, (within, _, height) = one_way(way, y), variance_components(y)
    assert_allclose(idata.optimizer_result.log_likelihood, height, atol=1e-5)
    assert_allclose(idata.posterior.sigma**2, within, rtol=1e-3)


@pytest.mark.parametrize("way", EFFECTS)
def test_a_variance_of_zero_is_reached_and_reported(way):
    result = one_way(way, ALIKE).optimizer_result
    assert_allclose(result.log_likelihood, norm.logpdf(ALIKE, *norm.fit(ALIKE)).sum(), atol=1e-5)
    end = {"by precision": "inf", "by logarithm": "-inf"}.get(way, "0")
    assert result.message.item().endswith(f"tau is on the boundary: its optimum is {end}.")


def test_a_variance_of_zero_under_its_prior():
    idata = one_way("centred", ALIKE, objective="map")
    assert idata.posterior.tau < 1e-3
    assert "tau is on the boundary" in idata.optimizer_result.message.item()


def test_a_start_on_the_plateau_does_not_stay_there():
    idata = one_way("not centred", SPREAD, initvals={"mu": 0, "tau": 1e-9, "sigma": 1})
    assert_allclose(idata.posterior.tau**2, variance_components(SPREAD)[1], rtol=1e-3)


@pytest.mark.parametrize(
    ("y", "name"), [(np.diff(NOISE), "step"), (np.cumsum(np.cumsum(NOISE)), "sigma")]
)
@pytest.mark.slow
def test_either_variance_of_a_local_level_may_be_zero(y, name):
    with pm.Model():
        level = pm.GaussianRandomWalk("b", 0, H("step"), init_dist=N.dist(0, 5), shape=len(y))
        N("y", level, H("sigma"), observed=y)
        idata = fit()
    assert idata.posterior[name] < 1e-3
    assert f"{name} is on the boundary" in idata.optimizer_result.message.item()


@pytest.mark.slow
def test_a_correlation_of_one():
    x, b = np.tile(np.linspace(-1, 1, SIZE), GROUPS), np.linspace(-2, 2, GROUPS)[GROUP]
    with pm.Model():
        chol = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=H.dist())[0]
        c = pm.MvNormal("c", N("beta", shape=2), chol=chol, shape=(GROUPS, 2))
        N("y", c[GROUP, 0] + c[GROUP, 1] * x, H("sigma"), observed=ALIKE + b * (1 + x))
        idata = fit()
    assert idata.posterior.chol_corr[0, 0, 0, 1] > 1 - 1e-5
    assert "chol[2] is on the boundary" in idata.optimizer_result.message.item()


def test_flat_fixed_effects_give_restricted_maximum_likelihood():
    with pm.Model():
        N(
            "y",
            pm.Flat("mu") + N("b", 0, H("tau"), shape=GROUPS)[GROUP],
            H("sigma"),
            observed=SPREAD,
        )
        found = fit(latent=["mu", "b"]).posterior
    means, within = SPREAD.reshape(GROUPS, SIZE).mean(1), variance_components(SPREAD)[0]
    assert_allclose(found.tau**2, means.var(ddof=1) - within / SIZE, rtol=1e-3)


def components(y, **options):
    with pm.Model():
        mean = N("mu", shape=6) + N("f", shape=(len(y), 2)) @ N("W", shape=(2, 6))
        N("y", mean, H("sigma"), observed=y)
        return fit(**options)


@pytest.mark.parametrize("y", [WIDE - WIDE.mean(0), 1e6 + 1e3 * WIDE], ids=["centred", "far"])
def test_probabilistic_pca_finds_the_principal_plane(y):
    idata, peer = components(y), PCA(2).fit(y)
    loadings, sigma = idata.posterior.W.values[0, 0], idata.posterior.sigma.item()
    expected = peer.get_covariance() * (len(y) - 1) / len(y)
    found = loadings.T @ loadings + sigma**2 * np.eye(6)
    assert_allclose(found, expected, atol=1e-3 * expected.max())
    assert idata.optimizer_result.n_params == 6 + 12 + 1 - 1


@pytest.mark.slow
def test_a_fixed_loading_takes_the_place_of_a_rotation():
    held = np.full((2, 6), np.nan)
    held[1, 0] = 0
    free, turned = (components(WIDE, fixed=f).optimizer_result for f in (None, {"W": held}))
    assert_allclose(turned.log_likelihood, free.log_likelihood, atol=1e-5)
    assert turned.n_params == free.n_params


def test_weights_equal_copies_of_groups():
    weights = np.arange(GROUPS) % 3
    copies = SPREAD.reshape(GROUPS, SIZE).repeat(weights, 0).ravel()
    result = one_way("centred", SPREAD, freq_weights=weights).optimizer_result
    assert_allclose(result.log_likelihood, variance_components(copies)[2], atol=1e-6)


@pytest.mark.slow
def test_many_groups_are_searched_on_a_summary():
    rng, n = np.random.default_rng(1), 6000
    y = 50 + rng.normal(size=(n, 1)) + rng.normal(size=(n, SIZE))
    with pm.Model():
        N("y", N("mu") + N("b", 0, H("tau"), shape=(n, 1)), H("sigma"), observed=y)
        result = fit().optimizer_result
    assert_allclose(result.log_likelihood, variance_components(y)[2], atol=1e-6)
    assert result.n_passes < 20


def test_data_with_no_noise_are_not_passed_off_as_a_fit():
    with pytest.raises(pymc_em.DegenerateFitError, match="no bound along 'sigma'"):
        one_way("centred", np.sin(GROUP), n_starts=6)


@pytest.mark.slow
def test_a_repeated_column_has_no_factor_analysis():
    y = WIDE[:, [0, 0, 1, 2]]
    with pm.Model(), pytest.raises(pymc_em.DegenerateFitError):
        mean = N("mu", shape=4) + N("f", shape=(len(y), 1)) * N("W", shape=4)
        N("y", mean, H("sigma", shape=4), observed=y)
        fit(n_starts=2)


@pytest.mark.slow
def test_a_heywood_case_converges_in_few_iterations():
    """Three factors where the data have five. Secants alone take hundreds of iterations."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=(2000, 5)) @ rng.normal(size=(5, 40))
    y = (y + rng.normal(size=y.shape) * rng.uniform(0.5, 2, 40) + 3)[:300, :12]
    y[rng.random(y.shape) < 0.1] = np.nan
    with pm.Model():
        mean = N("mu", shape=12) + N("f", shape=(300, 3)) @ N("W", shape=(3, 12))
        N("y", mean, H("sigma", shape=12), observed=y)
        result = fit(n_starts=3, max_iter=150).optimizer_result
    assert "is on the boundary" in result.message.item()


@pytest.mark.slow
def test_large_groups_as_the_rows_of_a_matrix():
    rng, k, n = np.random.default_rng(0), 8, 25_000
    y = 0.7 + 0.5 * rng.normal(size=(k, 1)) + rng.normal(size=(k, n))
    with pm.Model():
        N("y", N("mu") + N("b", 0, H("tau"), shape=(k, 1)), H("sigma"), observed=y)
        found = fit().posterior
    between = y.mean(1).var() - y.var(1, ddof=1).mean() / n
    assert found["mu"].item() == pytest.approx(y.mean(), abs=1e-4)
    assert found["tau"].item() == pytest.approx(between**0.5, rel=1e-3)


@pytest.mark.slow
def test_the_effects_of_large_groups_do_not_start_with_a_fixed_effect_in_them():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(100), 2000)
    x = np.c_[np.ones(len(group)), rng.normal(size=len(group)), rng.normal(size=100)[group]]
    y = x @ [0, 1, 2] + 0.5 * rng.normal(size=100)[group] + rng.normal(size=len(group))
    with pm.Model():
        b = N("b", 0, H("tau", 2), shape=100)
        N("y", x @ N("beta", 0, 10, shape=3) + b[group], H("sigma", 2), observed=y)
        idata = fit()
    assert_allclose(idata.posterior["beta"].squeeze(), np.linalg.lstsq(x, y)[0], atol=5e-3)
    assert idata.optimizer_result.n_passes < 20
