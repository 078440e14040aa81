from itertools import combinations, product

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit

import pymc_em
from tests import plain, reference

rng = np.random.default_rng(0)
CLASS = rng.integers(2, size=300)
Y = (rng.random((300, 4)) < np.array([0.2, 0.8])[CLASS, None]).astype(int)
PATTERNS = np.array([*product((0, 1), repeat=4)])
START = {"w": [0.5, 0.5], "p": np.repeat([[0.2], [0.8]], 4, 1)}


def counted(y):
    return (y[:, None] == PATTERNS).all(-1).sum(0)


def mixed(w, p):
    """The probability of each pattern."""
    return w @ stats.bernoulli.pmf(PATTERNS, p[:, None]).prod(-1)


def check(found, tables, n_params):
    """`tables` has the answers of each stratum, with the probabilities of its patterns."""
    seen, expected = np.array([(counted(y), len(y) * p) for y, p in tables]).swapaxes(0, 1)
    g2 = 2 * np.sum(seen * np.log(np.maximum(seen, 1) / expected))
    assert found.g2 == pytest.approx(g2, abs=1e-3)
    assert found.df == 15 * len(tables) - n_params
    assert found.pvalue == pytest.approx(stats.chi2.sf(g2, found.df), abs=1e-4)
    for j, k in combinations(range(4), 2):
        cells = 2 * PATTERNS[:, j] + PATTERNS[:, k]
        pair = (np.bincount(cells, table.sum(0)) for table in (seen, expected))
        residual = found.bivariate_residuals.iloc[k, j]
        assert residual == pytest.approx(stats.chisquare(*pair).statistic, abs=1e-3)


@pytest.mark.parametrize("form", ["wide", "long", "counts"])
@pytest.mark.slow
def test_latent_classes(form, tmp_path):
    model, weights = plain.latent_classes(Y, 2), None
    if form == "counts":
        model, weights = plain.latent_classes(PATTERNS, 2), counted(Y)
    elif form == "long":
        person, item = np.divmod(np.random.default_rng(1).permutation(Y.size), 4)
        with pm.Model() as model:
            z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=300)
            p = pm.Beta("p", 1, 1, shape=(2, 4))
            pm.Bernoulli("X", p[z[person], item], observed=Y[person, item])
    idata = plain.fit(model, initvals=START, freq_weights=weights)
    idata.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as reloaded:
        found = pymc_em.goodness_of_fit(reloaded, model)
    check(found, [(Y, mixed(**plain.estimate(idata)))], 9)


def test_one_class_is_the_test_of_independence():
    frame = pd.DataFrame(Y[:, :2], columns=["a", "b"])
    with pm.Model(coords={"person": frame.index, "item": frame.columns}) as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1, dims="item"), observed=frame, dims=("person", "item"))
    found, table = pymc_em.goodness_of_fit(plain.fit(model), model), pd.crosstab(frame.a, frame.b)
    peer = stats.chi2_contingency(table, False, "log-likelihood")
    assert_allclose([found.g2, found.df], [peer.statistic, peer.dof], 1e-5)
    pearson = stats.chi2_contingency(table, False).statistic
    assert_allclose(found.bivariate_residuals.loc["a", "b"], pearson, 1e-5)


def test_groups_have_a_table_each():
    group = np.arange(300) % 2
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones((2, 2)))[group])
        pm.Bernoulli("X", pm.Beta("p", 1, 1, shape=(2, 4))[z], observed=Y)
    idata = plain.fit(model, initvals=START | {"w": np.full((2, 2), 0.5)})
    w, p = plain.estimate(idata).values()
    tables = [(Y[group == g], mixed(w[g], p)) for g in (0, 1)]
    check(pymc_em.goodness_of_fit(idata, model), tables, 10)


@pytest.mark.slow
def test_a_chain():
    with pm.Model() as model:
        z = pymc_em.MarkovChain("z", pm.Dirichlet("P", np.ones((2, 2))), [0.5, 0.5], shape=Y.shape)
        pm.Bernoulli("X", pm.Beta("p", 1, 1, shape=2)[z], observed=Y)
    idata = plain.fit(model, initvals={"P": [[0.9, 0.1], [0.1, 0.9]], "p": [0.2, 0.8]})
    P, p = plain.estimate(idata).values()
    paths = P[PATTERNS[:, :-1], PATTERNS[:, 1:]].prod(1) / 2
    check(pymc_em.goodness_of_fit(idata, model), [(Y, mixed(paths, p[PATTERNS]))], 4)


@pytest.mark.slow
def test_a_continuous_trait():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=(16, 1))
        pm.Bernoulli("X", logit_p=theta - pm.Normal("b", shape=4), observed=PATTERNS)
    idata = plain.fit(model, freq_weights=counted(Y), initvals={"tau": 1.5, "b": np.zeros(4)})
    (tau, b), (nodes, w) = plain.estimate(idata).values(), np.polynomial.hermite_e.hermegauss(80)
    table = mixed(w / w.sum(), expit(tau * nodes[:, None] - b))
    check(pymc_em.goodness_of_fit(idata, model), [(Y, table)], 5)


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # In PyMC.
def test_those_who_skipped_an_item_have_a_table_of_their_own():
    y = Y.astype(float)
    y[:100, 3] = np.nan
    model = plain.latent_classes(y, 2)
    idata = plain.fit(model, initvals=START)
    found, table = pymc_em.goodness_of_fit(idata, model), mixed(**plain.estimate(idata))
    seen = np.r_[counted(Y[100:]), counted(Y[:100]).reshape(8, 2).sum(1)]
    expected = np.r_[200 * table, 100 * table.reshape(8, 2).sum(1)]
    assert found.g2 == pytest.approx(stats.power_divergence(seen, expected, lambda_=0).statistic)
    assert found.df == 15 + 7 - 9
    pair = (np.bincount(np.arange(16) % 4, own[:16]) for own in (seen, expected))
    assert found.bivariate_residuals.iloc[2, 3] == pytest.approx(stats.chisquare(*pair).statistic)


@pytest.mark.slow
def test_the_survey_of_mccutcheon():
    em = reference.em("gss82_lca")
    found = pymc_em.goodness_of_fit(em.fit(initvals=reference.optimum("gss82_lca")), em)
    assert (round(found.g2, 2), found.df) == (21.89, 15)
    assert list(found.bivariate_residuals) == list(reference.table("gss82_lca"))


def test_other_data_are_refused():
    with pm.Model() as model:
        pm.Poisson("counts", pm.HalfFlat("rate"), observed=Y)
    with pytest.raises(ValueError, match="'counts'.*residuals"):
        pymc_em.goodness_of_fit(plain.fit(model), model)
