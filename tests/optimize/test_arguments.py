"""How a user steers the search, and what bad arguments get."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_em
from tests import reference
from tests.plain import estimate, fit, normal_mixture, poisson_mixture, scalar
from tests.reference import hard_inputs

X = hard_inputs.base()["X"]
REVERSED = {"w": [0.5, 0.5], "mu": [4.0, 1.0], "sigma": [1.0, 1.0]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"nu": 1}}, "fixed names 'nu'"),
        ({"initvals": {"nu": 1}}, "initvals names 'nu'"),
        ({"fixed": {"sigma": [1, -1]}}, "'sigma' is -1 at row 1"),
        ({"initvals": {"sigma": [1, np.inf]}}, "'sigma' is inf at row 1"),
        ({"initvals": {"w": [0.5, 0.6]}}, "'w' must sum to 1"),
        ({"fixed": {"mu": [1, 2, 3]}}, r"'mu' must be numbers of shape \(2,\)"),
        ({"objective": "ml"}, "objective must be 'map' or 'mle'"),
        ({"assignment": "fuzzy"}, "assignment must be"),
        ({"n_starts": 0}, "n_starts must be"),
        ({"tol": -1}, "tol must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(normal_mixture(X, 2), **options)


def test_a_whole_start_is_the_only_one_and_keeps_its_label_order():
    idata = fit(normal_mixture(X, 2), initvals=REVERSED)
    assert idata.optimizer_result.sizes["start"] == 1
    assert_allclose(estimate(idata)["mu"], [4.934, -0.077], atol=1e-3)


@pytest.mark.parametrize("initvals", [None, {"mu": [0, 5]}, REVERSED])
def test_n_starts_runs_that_many(initvals):
    idata = fit(normal_mixture(X, 2), n_starts=27, initvals=initvals)
    assert idata.optimizer_result.sizes["start"] == idata.starts.sizes["start"] == 27


def test_an_earlier_result_is_a_start():
    model = normal_mixture(X, 2)
    with pytest.warns(pymc_em.ConvergenceWarning, match="max_iter=2"):
        early = fit(model, max_iter=2, n_starts=1)
    assert not scalar(early, "success")
    resumed = fit(model, initvals=early)
    assert resumed.history["objective"][0] == pytest.approx(scalar(early, "objective"))
    assert scalar(resumed) == pytest.approx(-1107.506, abs=1e-3)


@pytest.mark.filterwarnings("ignore::pymc_em.CollapseWarning")
def test_the_runners_up_are_kept():
    em = reference.em("galaxies_unequal")
    idata = em.fit(random_seed=0, n_starts=40, progressbar=False)
    result = idata.optimizer_result
    lower = np.flatnonzero(result["start_fate"] == "lower optimum")[0]
    point = {name: values.values for name, values in idata.starts.isel(start=lower).items()}
    assert em.log_likelihood(point) == pytest.approx(result["start_objective"][lower].item())
    assert result["start_objective"][lower] < result["objective"]
    assert result["n_starts_at_best"] == (result["start_fate"] == "best").sum() > 0


def test_an_easy_problem_gets_fewer_starts_than_a_rugged_one():
    easy = fit(normal_mixture(X, 2))
    rugged = reference.em("galaxies_tied").fit(random_seed=0, progressbar=False)
    assert easy.optimizer_result.sizes["start"] < rugged.optimizer_result.sizes["start"]


def test_an_ordered_transform_is_met_and_costs_nothing():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        mu = pm.Normal("mu", 0, 10, shape=2, transform=pm.distributions.transforms.ordered)
        pm.NormalMixture("X", w, mu, pm.HalfNormal("sigma", 5, shape=2), observed=X)
    assert_allclose(estimate(fit(model))["mu"], [-0.077, 4.934], atol=1e-3)


def test_priors_that_tell_the_components_apart_choose_the_labels():
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        mu = pm.Normal("mu", [3, 2], 10)
        pm.NormalMixture("X", w, mu, pm.HalfNormal("sigma", 5, shape=2), observed=X)
    assert_allclose(estimate(fit(model, objective="map"))["mu"], [4.934, -0.077], atol=0.01)


def test_the_progress_bar_and_the_description_are_shown(capsys):
    with normal_mixture(X, 2):
        pymc_em.fit(n_starts=2)
        text = str(pymc_em.EM())
    assert "2 starts" in capsys.readouterr().out
    assert all(part in text for part in ("500 units", "X_component", "normalised counts"))


@pytest.mark.parametrize("explicit", [False, True])
def test_a_mixture_of_one_component(explicit):
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(1))
        mu, sigma = pm.Normal("mu", 0, 10, shape=1), pm.HalfNormal("sigma", 5, shape=1)
        if explicit:
            z = pm.Categorical("z", w, shape=len(X))
            pm.Normal("X", mu[z], sigma[z], observed=X)
        else:
            pm.NormalMixture("X", w, mu, sigma, observed=X)
    idata = fit(model)
    assert_allclose([estimate(idata)["mu"], estimate(idata)["sigma"]], [[X.mean()], [X.std()]])
    assert scalar(idata, "n_params") == 2


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("by_gap", [True, False])
def test_one_mean_held_above_the_other(by_gap, scale):
    with pm.Model() as model:
        low = pm.Normal("low", 0, 10)
        high = (
            low + pm.HalfNormal("gap", 5) if by_gap else pm.TruncatedNormal("high", 0, 9, lower=low)
        )
        mu = pm.Deterministic("mu", pm.math.stack([low, high]))
        w, sigma = pm.Dirichlet("w", np.ones(2)), pm.HalfNormal("sigma", 5, shape=2)
        pm.NormalMixture("X", w, mu, sigma, observed=scale * X)
    assert_allclose(estimate(fit(model, n_starts=6))["mu"] / scale, [-0.077, 4.934], atol=1e-3)


@pytest.mark.slow
def test_means_that_the_model_sorts():
    with pm.Model() as model:
        mu = pm.Deterministic("sorted", pm.math.sort(pm.Normal("mu", 0, 10, shape=2)))
        w, sigma = pm.Dirichlet("w", np.ones(2)), pm.HalfNormal("sigma", 5, shape=2)
        pm.NormalMixture("X", w, mu, sigma, observed=X)
    assert_allclose(estimate(fit(model))["sorted"], [-0.077, 4.934], atol=1e-3)


@pytest.mark.slow
def test_component_means_and_scales_with_priors_that_are_learnt():
    y = np.random.default_rng(0).normal(np.repeat([0, 4, 9], 60), np.repeat([0.3, 0.6, 1.2], 60))
    with pm.Model() as model:
        mu = pm.Normal("mu", pm.Normal("centre", 0, 10), pm.HalfNormal("spread", 5), shape=3)
        sigma = pm.LogNormal("sigma", pm.Normal("size"), pm.HalfNormal("variety", 1), shape=3)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, sigma, observed=y)
    idata = fit(model, objective="map")
    point = estimate(idata)
    assert scalar(idata, "success")
    assert_allclose(point["mu"], y.reshape(3, 60).mean(1), atol=0.05)
    assert point["spread"] == pytest.approx(point["mu"].std(), rel=0.1)


@pytest.mark.slow
def test_starts_that_all_waste_a_component_are_moved_on():
    rates = np.array([21, 38, 49, 96, 212, 336, 1060, 1245])
    y = np.random.default_rng(0).poisson(np.repeat(rates, [200, 200, 30, 140, 420, 160, 230, 160]))
    model = poisson_mixture(y, 8)
    known = fit(model, initvals={"w": np.full(8, 1 / 8), "lam": rates})
    assert scalar(fit(model)) > scalar(known) - 0.01
