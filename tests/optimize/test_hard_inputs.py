"""Inputs on which EM software tends to go quietly wrong."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_em
from pymc_em import CollapseWarning, DegenerateFitError
from tests import reference
from tests.plain import (
    estimate,
    fit,
    gaussian_mixture,
    latent_classes,
    normal_mixture,
    scalar,
)
from tests.reference import hard_inputs as hard

BASE = -1107.506


def fit_input(name, build=gaussian_mixture, **options):
    case = getattr(hard, name)()
    return fit(build(case["X"], case["K"]), freq_weights=case.get("weights"), **options)


def assert_is_base(idata, scale=1.0, shift=0.0, kept=slice(None)):
    point = estimate(idata)
    assert scalar(idata, "success")
    assert_allclose((point["mu"][kept] - shift) / scale, [-0.077, 4.934], atol=1e-3)
    assert_allclose(point["sigma"][kept] / scale, [0.989, 1.332], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "scale", "shift"),
    [
        ("base", 1, 0),
        ("scale_tiny", 1e-8, 0),
        ("scale_huge", 1e8, 0),
        ("offset_1e9", 1, 1e9),
        ("zero_weights", 1, 0),
    ],
)
def test_the_control_in_any_units(name, scale, shift):
    idata = fit_input(name)
    assert_is_base(idata, scale, shift)
    assert scalar(idata) == pytest.approx(BASE - 500 * np.log(scale), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "log_likelihood"),
    [
        ("base_2d", -1770.101),
        ("mixed_column_scales", -1770.101),
        ("rare_component", -41973.336),
        ("heavy_overlap", -31199.477),
        ("same_mean", -4078.103),
        pytest.param("grid_25", -18907.134, marks=pytest.mark.slow),
    ],
)
def test_the_optimum_is_reached(name, log_likelihood):
    idata = fit_input(name)
    assert scalar(idata, "success")
    assert scalar(idata) == pytest.approx(log_likelihood, abs=2e-3)


CAUSES = {
    "rounded": "tied at the value",
    "constant_column": "column 1",
    "collinear_columns": "columns 0 and 1",
    "few_distinct_values": "3 distinct values for 5 components",
    "fewer_rows_than_components": "3 rows for 5 components",
    "one_row": "one row",
    "far_outlier": "row 500",
    "wide": "20 rows and 50 columns",
}


@pytest.mark.parametrize("name", CAUSES)
def test_no_proper_optimum_names_the_cause(name):
    with pytest.raises(DegenerateFitError, match=CAUSES[name]):
        fit_input(name)


@pytest.mark.parametrize("name", list(CAUSES)[:6])
def test_priors_that_allow_a_scale_of_zero_do_not_hide_it(name):
    with pytest.raises(DegenerateFitError, match=CAUSES[name]):
        fit_input(name, objective="map")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_point_mass_gets_no_spike(seed):
    """Its only finite optima are chance bumps among the other rows, which differ with the seed."""
    with pytest.raises(DegenerateFitError, match="50 rows tied at the value -9"):
        fit_input("point_mass", random_seed=seed)


def test_two_rows_get_no_covariance_of_their_own():
    with pytest.warns(CollapseWarning):
        idata = fit_input("two_row_cluster")
    assert scalar(idata) == pytest.approx(-52.73, abs=0.01)


def test_a_prior_that_bounds_a_spike_makes_it_proper():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(3))
        mu = pm.Normal("mu", 0, 10, shape=3)
        variance = pm.InverseGamma("variance", 2, 1, shape=3)
        pm.NormalMixture("X", w, mu, variance**0.5, observed=hard.point_mass()["X"])
    idata = fit(model, objective="map")
    assert scalar(idata, "success")
    assert estimate(idata)["variance"][0] == pytest.approx(1 / (3 + 50 / 2), rel=1e-3)


def test_a_symmetric_start_is_broken():
    assert_is_base(fit_input("symmetric_start", initvals=hard.symmetric_start()["start"]))


def test_a_symmetric_start_iterates_as_told_without_a_tolerance():
    case = hard.symmetric_start()
    idata = fit_input("symmetric_start", initvals=case["start"], tol=0, max_iter=5)
    assert scalar(idata, "n_iter") == 5
    assert_allclose(estimate(idata)["mu"], case["X"].mean())


@pytest.mark.parametrize("total", [1e-6, 1, 1e6])
def test_fractional_weights_of_any_total(total):
    case = hard.fractional_weights()
    point = estimate(fit(normal_mixture(case["X"], 2), freq_weights=total * case["weights"]))
    assert_allclose([point["w"][1], *point["mu"]], [0.797, -0.140, 4.992], atol=1e-3)


def test_probabilities_of_zero_are_reached():
    idata = fit_input("boundary_item", latent_classes)
    p = estimate(idata)["p"]
    assert scalar(idata, "success")
    assert p[0, 0] == p[0, 5] == p[1, 5] == 0
    assert scalar(idata) / 600 == pytest.approx(-2.322, abs=1e-3)


@pytest.mark.slow
def test_rows_whose_probability_underflows():
    idata = fit_input("many_items", latent_classes)
    assert scalar(idata) / 200 == pytest.approx(-1253.747, abs=1e-3)
    agreement = np.mean(idata.latent_posterior["z_mode"].values == hard.many_items()["z"])
    assert agreement in (0, 1)


def test_unidentified_classes_reach_the_ridge():
    idata = fit_input("unidentified_classes", latent_classes)
    assert scalar(idata) / 600 == pytest.approx(-1.68059, abs=1e-5)


def sparse_model(weights):
    with pm.Model() as model:
        w = weights()
        mu = pm.Normal("mu", 0, 10, shape=5)
        sigma = pm.LogNormal("sigma", 0, 1, shape=5)
        pm.NormalMixture("X", w, mu, sigma, observed=hard.sparse_dirichlet()["X"])
    return model


def broken_sticks():
    v = pm.Beta("v", 1, 0.5, shape=4)
    left = pm.math.concatenate([[1], pm.math.cumprod(1 - v)])
    return pm.Deterministic("w", pm.math.concatenate([v, [1]]) * left)


@pytest.mark.parametrize(
    "weights",
    [
        lambda: pm.Dirichlet("w", np.full(5, 0.1)),
        lambda: pm.StickBreakingWeights("w", alpha=0.5, K=4),
        broken_sticks,
    ],
    ids=["dirichlet", "stick-breaking", "sticks by hand"],
)
@pytest.mark.slow
def test_a_sparse_prior_empties_the_surplus_components(weights):
    idata = fit(sparse_model(weights), objective="map")
    point = estimate(idata)
    kept = np.flatnonzero(point["w"] > 0)
    assert scalar(idata, "success")
    assert_allclose(np.sort(point["mu"][kept]), [-0.077, 4.934], atol=0.01)
    assert scalar(idata) == pytest.approx(BASE, abs=0.05)
    assert scalar(idata, "n_params") == 5


def test_explicit_labels_fit_as_a_mixture_does():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        mu = pm.Normal("mu", 0, 10, shape=2)
        sigma = pm.HalfNormal("sigma", 5, shape=2)
        z = pm.Categorical("z", w, shape=500)
        pm.Normal("X", mu[z], sigma[z], observed=hard.explicit_labels()["X"])
    assert_is_base(fit(model))


def test_occupancy():
    x = hard.occupancy()["X"]
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("psi", 1, 1), shape=x.shape[1])
        pm.Bernoulli("X", z * pm.Beta("p", 1, 1), observed=x)
    point = estimate(fit(model))
    assert_allclose([point["psi"], point["p"]], [0.578, 0.297], atol=1e-3)


def test_a_pole_of_the_prior_is_not_a_success():
    with pm.Model() as model:
        pm.Poisson("X", pm.Gamma("rate", 0.5, 1), observed=np.zeros(10, int))
    with pytest.raises(DegenerateFitError, match="'rate'"):
        pymc_em.fit(model, progressbar=False)


@pytest.mark.slow
def test_a_probability_of_one_is_no_pole():
    em = reference.em("earthquakes_hmm", objective="map")
    idata = em.fit(n_starts=4, random_seed=0, progressbar=False)
    assert scalar(idata, "success")
    assert estimate(idata)["init"].max() == 1


def test_collinear_columns_are_named_where_a_label_covers_many_draws():
    x = np.random.default_rng(0).normal(size=(6, 40)) + 5 * (np.arange(6) % 2)[:, None]
    with pm.Model() as model:
        z = pm.Categorical("z", [0.5, 0.5], shape=6)
        chol, *_ = pm.LKJCholeskyCov("chol", n=3, eta=1, sd_dist=pm.HalfNormal.dist())
        y = np.stack([x, x[:, ::-1], 2 * x + 1], -1)
        pm.MvNormal("y", pm.Normal("mu", shape=(2, 3))[z][:, None], chol=chol, observed=y)
    with pytest.raises(DegenerateFitError, match="columns 0 and 2 are collinear"):
        fit(model)


@pytest.mark.slow
def test_thirty_remote_rows_among_a_million_get_their_component():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-1.0, 2.0], 1_200_000, p=[0.7, 0.3]))
    y[700_000:700_030] = rng.normal(15, 1, 30)
    found = estimate(fit(gaussian_mixture(y, 3), var_names=[]))
    assert found["mu"].max() == pytest.approx(y[y > 10].mean(), abs=1e-3)


@pytest.mark.parametrize("level", [3e4, 1e9])
def test_a_long_series_far_from_zero_is_no_collapse(level):
    y = level + np.random.default_rng(0).normal(2, 30, 200).cumsum()
    with pm.Model() as model:
        drift, sigma = pm.Normal("drift", 0, 100), pm.HalfNormal("sigma", 100)
        pm.GaussianRandomWalk("y", drift, sigma, init_dist=pm.Normal.dist(level, 99), observed=y)
    point = estimate(pymc_em.fit(model, objective="mle", random_seed=0, progressbar=False))
    assert_allclose([point["drift"], point["sigma"]], [np.diff(y).mean(), np.diff(y).std()], 1e-3)
