"""`latent_classes` against poLCA and a likelihood written out by hand."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import expit

import pymc_em
from pymc_em import latent_classes

DATA = Path(__file__).parents[2] / "data"


def fit(model, **options):
    return pymc_em.fit(model, random_seed=0, progressbar=False, **options)


def survey(n=300):
    rng = np.random.default_rng(0)
    people = pd.DataFrame({"year": rng.normal(1980, 10, n), "sex": rng.choice(["f", "m"], n)})
    second = rng.random(n) < expit((people["year"] - 1980) / 10 + (people["sex"] == "m") - 1)
    yes = rng.random((n, 3)) < np.where(second, 0.85, 0.15)[:, None]
    items = pd.DataFrame(np.where(yes, "yes", "no"), columns=["a", "b", "c"])
    return items.mask(rng.random(items.shape) < 0.1), people


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "n_params", "polca"), [("gss82", 20, -2754.545), ("election", 110, -21311.536)]
)
def test_three_classes_as_in_polca(name, n_params, polca):
    idata = fit(latent_classes(pd.read_csv(DATA / f"{name}.csv"), 3), objective="mle")
    assert idata.optimizer_result["n_params"] == n_params
    assert_allclose(idata.optimizer_result["log_likelihood"], polca, atol=0.01)


@pytest.mark.slow
def test_covariates_and_gaps_against_a_direct_maximum():
    items, people = survey()
    design = np.c_[np.ones(len(people)), (people["year"] - 1980) / 10, people["sex"] == "m"]

    def cost(theta):
        p, second = expit(theta[:6]).reshape(2, 1, 3), expit(design @ theta[6:])
        cells = np.where(items.isna(), 1, np.where(items == "yes", p, 1 - p))
        return -np.log(([1 - second, second] * cells.prod(-1)).sum(0)).sum()

    best = minimize(cost, np.r_[-np.ones(3), np.ones(3), np.zeros(3)])
    shuffled = people.sample(frac=1, random_state=0)
    idata = fit(latent_classes(items, 2, shuffled), objective="mle", n_starts=1)
    assert_allclose(idata.optimizer_result["log_likelihood"], -best.fun, atol=1e-4)
    posterior = idata.posterior.dataset.squeeze()
    assert_array_equal(posterior["term"], ["intercept", "year", "sex_m"])
    assert_allclose(abs(posterior["beta"][1:]), best.x[7:] / [10, 1], rtol=1e-2)
    assert_allclose(np.sort(posterior["p_a"].sel(a="yes")), expit(best.x[[0, 3]]), atol=1e-3)


def test_levels_keep_their_names_and_order():
    items = pd.DataFrame(
        {
            "class": pd.Categorical(["low", "high", "low"], ["low", "unused", "high"]),
            "code": [5.0, np.nan, 1.0],
            "flag": [True, False, None],
            "w": pd.array([2, 1, pd.NA], "Int64"),
            "and/or": ["b", 1, "b"],
        }
    )
    idata = fit(latent_classes(items, 1), objective="mle")
    levels = {
        "class": ["low", "high"],
        "code": [1, 5],
        "flag": [False, True],
        "w_item": [1, 2],
        "and_or": ["1", "b"],
    }
    assert {name: idata.posterior[name].values.tolist() for name in levels} == levels
    assert_allclose(idata.posterior["p_class"].squeeze(), [2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda items, x: (items.assign(d="no"), x), "'d' of items is constant"),
        (lambda items, x: (items.assign(d=x["year"]), x), "'d' of items holds .* not a code"),
        (lambda items, x: (items, x.assign(one=1)), "'one' of covariates is constant"),
        (lambda items, x: (items, x.assign(a=items["a"])), "'a' of covariates is missing in row"),
        (lambda items, x: (items, x[1:]), "299 rows, but items has 300"),
        (lambda items, x: (items, x.set_axis(x.index + 1)), "different indexes"),
    ],
)
def test_bad_data_are_named(change, words):
    items, covariates = change(*survey())
    with pytest.raises(ValueError, match=words):
        latent_classes(items, 2, covariates)
