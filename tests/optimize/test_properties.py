"""What must, and must not, change a fit."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from pymc_em import EM
from tests.plain import estimate, fit, normal_mixture, poisson_mixture, scalar

few = settings(max_examples=4)
seeds = st.integers(0, 2**31)


def sample(seed, size=120):
    rng = np.random.default_rng(seed)
    z = rng.random(size) < rng.uniform(0.3, 0.7)
    return rng.normal(rng.uniform(4, 7) * z, np.where(z, rng.uniform(0.7, 1.5), 1))


def assert_same(first, second, tolerance=1e-4):
    for name, value in estimate(first).items():
        assert_allclose(estimate(second)[name], value, atol=tolerance)
    assert scalar(second) == pytest.approx(scalar(first), abs=1e-5)


@few
@given(seeds, st.floats(-9, 9), st.floats(-1e6, 1e6), st.sampled_from([1, -1]))
@pytest.mark.slow
def test_shifting_and_rescaling_the_data_does_the_same_to_the_fit(seed, power, shift, sign):
    x, scale = sample(seed), 10**power
    plain, moved = (fit(normal_mixture(data, 2)) for data in (x, sign * scale * (x + shift)))
    before, after = estimate(plain), {k: v[::sign] for k, v in estimate(moved).items()}
    assert_allclose(after["w"], before["w"], atol=1e-4)
    assert_allclose(after["mu"] / scale * sign - shift, before["mu"], atol=1e-4)
    assert_allclose(after["sigma"] / scale, before["sigma"], atol=1e-4)
    assert scalar(moved) + len(x) * np.log(scale) == pytest.approx(scalar(plain), abs=1e-5)


@few
@given(seeds)
@pytest.mark.slow
def test_reordering_the_rows_reorders_the_responsibilities(seed):
    x, order = sample(seed), np.random.default_rng(seed).permutation(120)
    plain, shuffled = (fit(normal_mixture(data, 2), objective="map") for data in (x, x[order]))
    assert_same(plain, shuffled)
    first, second = (i.latent_posterior["X_component_probs"].values for i in (plain, shuffled))
    assert_allclose(second, first[order], atol=1e-4)


CONTAINERS = {
    "list": np.ndarray.tolist,
    "series": lambda x: pd.Series(x, index=np.arange(len(x))[::-1]),
    "nullable": lambda x: pd.Series(x, dtype="Float64"),
    "xarray": xr.DataArray,
    "masked": np.ma.masked_invalid,
    "float32": lambda x: x.astype(np.float32),
    "int16": lambda x: x.astype(np.int16),
    "uint8": lambda x: x.astype(np.uint8),
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@settings(max_examples=2)
@given(seed=seeds)
@pytest.mark.slow
def test_the_container_and_dtype_change_nothing(container, seed):
    x = np.round(80 + 12 * sample(seed))
    first, second = (fit(normal_mixture(data, 2), n_starts=3) for data in (x, container(x)))
    assert_same(first, second, 1e-9)


@few
@given(seeds, st.sampled_from(["mle", "map"]))
@pytest.mark.slow
def test_weights_equal_copies(seed, objective):
    x, counts = sample(seed), np.random.default_rng(seed).integers(0, 4, 120)
    weighted = fit(normal_mixture(x, 2), freq_weights=counts, objective=objective)
    copied = fit(normal_mixture(np.repeat(x, counts), 2), objective=objective)
    assert_same(weighted, copied)
    for name in ("n_units", "bic", "icl", "objective"):
        assert scalar(weighted, name) == pytest.approx(scalar(copied, name), abs=1e-2)


@few
@given(seeds, st.floats(0.2, 0.4), st.floats(0.8, 1.5))
@pytest.mark.slow
def test_fixed_values_do_not_move(seed, weight, spread):
    x = np.r_[sample(seed), sample(seed + 1, 40) / 3 + 15]
    fixed = {"w": [np.nan, weight, np.nan], "sigma": spread, "mu": [0, np.nan, np.nan]}
    idata = fit(normal_mixture(x, 3), fixed=fixed)
    history = idata.history
    assert_array_equal(history["w"][:, 1], weight)
    assert_array_equal(history["sigma"], spread)
    assert_array_equal(history["mu"][:, 0], 0)
    assert_allclose(history["w"].values.sum(1), 1)
    assert scalar(idata, "n_params") == 3


@pytest.mark.filterwarnings("ignore::pymc_em.ConvergenceWarning")
@few
@given(seeds, st.sampled_from([1, 3, 1000]), st.sampled_from(["soft", "hard"]))
@pytest.mark.slow
def test_the_reported_heights_belong_to_the_returned_point(seed, max_iter, assignment):
    x = sample(seed)
    idata = fit(normal_mixture(x, 2), objective="map", max_iter=max_iter, assignment=assignment)
    w, mu, sigma = map(estimate(idata).get, ("w", "mu", "sigma"))
    joint = w * stats.norm.pdf(x[:, None], mu, sigma)
    log_prior = stats.norm.logpdf(mu, 0, 10).sum() + stats.halfnorm.logpdf(sigma, 0, 5).sum()
    counted = joint.sum(1) if assignment == "soft" else joint.max(1)
    assert_allclose(idata.log_likelihood["X"][0, 0], np.log(joint.sum(1)))
    assert scalar(idata) == pytest.approx(np.log(joint.sum(1)).sum(), abs=1e-8)
    assert scalar(idata) == pytest.approx(idata.history["log_likelihood"][-1].item(), abs=1e-8)
    assert scalar(idata, "objective") == pytest.approx(np.log(counted).sum() + log_prior, abs=1e-8)


def test_one_seed_gives_one_result_and_all_seeds_one_label_order():
    counts = np.random.default_rng(0).poisson(np.repeat([20, 1, 8], 50))
    first, again, other = (fit(poisson_mixture(counts, 3), random_seed=s) for s in (1, 1, 2))
    xr.testing.assert_equal(first, again)
    assert_same(first, other, 1e-3)
    assert (np.diff(estimate(first)["lam"]) > 0).all()


def test_the_model_and_its_data_are_left_as_they_were():
    x = sample(0)
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10, shape=2, initval=[1.0, 2.0])
        pm.NormalMixture("X", [0.5, 0.5], mu, 1, observed=pm.Data("x", x))
    before = model.str_repr(), list(model.named_vars), model.initial_point()["mu"].tolist()
    fit(model)
    assert (
        model.str_repr(),
        list(model.named_vars),
        model.initial_point()["mu"].tolist(),
    ) == before
    assert_array_equal(model["x"].get_value(), sample(0))
    assert_array_equal(x, sample(0))


def test_sorting_the_components_does_not_leave_their_gate_behind():
    """With a reference class, a trade negates the logits, so no mere reordering will do."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = rng.normal(np.where(rng.logistic(size=200) < 2 * x, 3, -3))
    with pm.Model():
        z = pm.Bernoulli("z", logit_p=pm.Normal("gate", 0, 10) * x)
        pm.Normal("y", pm.Normal("mu", 0, 10, shape=2)[z], 1, observed=y)
        em = EM()
    for seed in range(4):
        idata = em.fit(n_starts=1, random_seed=seed, progressbar=False)
        assert estimate(idata)["gate"] * np.diff(estimate(idata)["mu"]) > 0
