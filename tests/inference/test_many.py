"""`fit_many` gives each data set what `fit` gives it."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_em

QUIET = {"random_seed": 3, "progressbar": False}
RNG = np.random.default_rng(0)
LABELS = RNG.random((3, 40)) < 0.4
NORMAL = RNG.normal(6.0 * LABELS, 1) * [[1], [30], [0.5]] + [[0], [500], [-3]]


def mixture(x):
    w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 0, 300, shape=2)
    pm.Deterministic("gap", mu[1] - mu[0])
    pm.NormalMixture("y", w, mu, pm.HalfNormal("sd", 50, shape=2), observed=x)


def counts(x):
    rates = pm.Poisson.dist(pm.Gamma("rate", 2, 0.2, shape=2))
    pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), rates, observed=x)


def classes(x):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=x.shape[0])
    pm.Bernoulli("y", pm.Beta("p", 2, 2, shape=(2, 4))[z], observed=x)


def chain(x):
    moves = pm.Dirichlet("P", np.full(2, 2), shape=(2, 2))
    z = pymc_em.MarkovChain("z", P=moves, init=[0.5, 0.5], shape=x.shape[0])
    pm.Normal("y", pm.Flat("mu", shape=2)[z], pm.HalfFlat("sd"), observed=x)


def prior_from_data(x):
    pm.Normal("y", pm.Normal("mu", x.min(), 0.3), pm.HalfFlat("sd"), observed=x)


def standardised(x):
    mu = pm.Flat("mu")
    pm.Deterministic("residual", x - mu)
    pm.Normal("y", mu * (x - x.mean()) / x.std(), 1, observed=np.sin(np.arange(40)))


def effects(x):
    b = pm.Normal("b", pm.Flat("mu"), pm.HalfFlat("tau"), shape=10)
    pm.Normal("y", b[np.arange(40) // 4], pm.HalfFlat("sd"), observed=x)


CASES = {
    mixture: NORMAL,
    counts: RNG.poisson(2 + 9 * LABELS),
    classes: 1 * (RNG.random((3, 40, 4)) < 0.15 + 0.7 * LABELS[..., None]),
    chain: NORMAL,
    prior_from_data: NORMAL,
    standardised: NORMAL,
    effects: RNG.normal(size=(3, 40)) + RNG.normal(0, 2, (3, 10)).repeat(4, 1),
}


def build(write, x):
    with pm.Model() as model:
        write(pm.Data("x", x))
    return model


def assert_same(many, number, one):
    for group in ("posterior", "latent_posterior", "log_likelihood", "observed_data"):
        for name, expected in one[group].data_vars.items():
            found = many[group][name]
            found = found.isel(dataset=number) if "dataset" in found.dims else found
            assert found.dims == expected.dims
            found = found.values[tuple(map(slice, expected.shape))]
            assert_allclose(found, expected, rtol=2e-3, atol=2e-3, err_msg=name)
    for name in ("log_likelihood", "objective", "success", "n_params", "n", "bic", "icl"):
        found = many["optimizer_result"][name][number]
        assert_allclose(found, one["optimizer_result"][name], atol=2e-3, err_msg=name)


@pytest.mark.parametrize("write", CASES)
@pytest.mark.slow
def test_each_data_set_gets_the_answer_of_its_own_fit(write):
    sets = CASES[write]
    model = build(write, np.zeros_like(sets[0]))
    many = pymc_em.fit_many(model, {"x": sets}, n_starts=2, **QUIET)
    assert_same(many, 2, one := pymc_em.fit(build(write, sets[2]), n_starts=2, **QUIET))
    assert set(many.children) == set(one.children)
    assert all(node.sizes["dataset"] == 3 for node in many.children.values())
    assert not model["x"].get_value().any()


@pytest.mark.parametrize("write", [mixture, chain, prior_from_data])
@pytest.mark.slow
def test_nan_pads_a_short_data_set(write):
    sets = [NORMAL[0], NORMAL[1, :35], NORMAL[2, :30]]
    many = pymc_em.fit_many(build(write, NORMAL[0]), {"x": sets}, n_starts=2, **QUIET)
    assert_same(many, 2, pymc_em.fit(build(write, sets[2]), n_starts=2, **QUIET))
    assert np.isnan(many["observed_data"]["y"][2, 30:]).all()


@pytest.mark.slow
def test_a_gap_is_a_missing_value():
    sets = NORMAL[:2].copy()
    sets[1, 5] = np.nan
    many = pymc_em.fit_many(build(mixture, NORMAL[0]), {"x": sets}, n_starts=2, **QUIET)
    with pm.Model(), pytest.warns(pm.exceptions.ImputationWarning):
        mixture(sets[1])
        one = pymc_em.fit(n_starts=2, **QUIET)
    assert_allclose(many["posterior"]["mu"][..., 1, :], one["posterior"]["mu"], rtol=1e-4)
    assert_allclose(many["latent_posterior"]["y_mean"][1], one["latent_posterior"]["y_mean"], 1e-4)


@pytest.mark.slow
def test_a_data_set_that_fails_does_not_stop_the_others(tmp_path):
    rows = [np.full(40, np.nan), np.ones(40), NORMAL[0], np.r_[np.inf, NORMAL[0, 1:]]]
    table = pd.DataFrame(rows, ["absent", "flat", "sound", "infinite"])
    model = build(mixture, NORMAL[0])
    with pytest.warns(pymc_em.ConvergenceWarning, match="3 of 4 data sets"):
        many = pymc_em.fit_many(
            model, {"x": table}, dim="gene", n_starts=2, objective="mle", **QUIET
        )
    result = many["optimizer_result"]
    assert result["success"].to_series().to_dict() == {n: n == "sound" for n in table.index}
    for name, cause in {"absent": "missing", "flat": "distinct", "infinite": "infinite"}.items():
        assert cause in result["message"].sel(gene=name).item()
        assert many["posterior"]["mu"].sel(gene=name).isnull().all()
    many.to_netcdf(tmp_path / "many.nc")


def test_arrays_are_matched_by_their_labels():
    with pm.Model() as model:
        slope = pm.Flat("slope")
        pm.Normal("y", slope * pm.Data("t", np.ones(3)), 1, observed=pm.Data("x", np.ones(3)))
    t = xr.DataArray([[1, 2], [2, 5], [4, 1]], {"pixel": ["a", "b"]}, ("row", "pixel"))
    data = {"t": t, "x": (t * [3, -2]).isel(pixel=[1, 0])}
    found = pymc_em.fit_many(model, data, dim="pixel", **QUIET)["posterior"]["slope"]
    assert_allclose(found.sel(pixel=["a", "b"]).squeeze(), [3, -2])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"y": NORMAL}, {}, "not among the model's pm.Data"),
        ({"x": NORMAL[0]}, {}, "an axis of data sets"),
        ({"x": NORMAL}, {"dim": "start"}, "another `dim`"),
        ({"x": NORMAL}, {"checkpoint": "file"}, "follows one fit"),
    ],
)
def test_bad_arguments_are_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        pymc_em.fit_many(build(prior_from_data, NORMAL[0]), data, **options, **QUIET)
