import arviz as az
import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit

import pymc_em
from tests import plain
from tests.reference import hard_inputs

Z = np.array([-1.959964, 1.959964])
ENDS = ["ci95_lb", "ci95_ub"]


@pytest.fixture(scope="module")
def rare():
    """Two successes in forty, and a Poisson count of three."""
    with pm.Model(coords={"side": ["a, b", "$c$"], "number": [7]}) as model:
        p, rate = pm.Beta("p", 1, 1), pm.HalfNormal("rate")
        low = pm.Uniform("low", -3, 5, dims=("side", "number"))
        pm.Deterministic("odds", p / (1 - p))
        pm.Deterministic("total", low.sum())
        pm.Bernoulli("hit", p, observed=np.arange(40) < 2)
        pm.Poisson("count", rate, observed=[3])
        pm.Normal("y", low, 1, observed=[[4.5], [0]])
    return model, plain.fit(model, latent=[])


def test_rows_are_labelled_as_arviz_labels_them(rare):
    table = pymc_em.summary(rare[1])
    assert list(table.columns) == ["estimate"]
    draws = pymc_em.laplace(rare[1], 50, rare[0], random_seed=0)
    assert list(table.index) == list(az.summary(draws, kind="stats").index)


def test_intervals_are_symmetric_where_the_support_has_no_ends(rare):
    with rare[0]:
        table = pymc_em.summary(rare[1])
    assert list(table.columns) == ["estimate", "se", *ENDS]
    log_odds = logit(0.05) + Z / np.sqrt(40 * 0.05 * 0.95)
    assert_allclose(table.loc["p", ENDS], expit(log_odds), rtol=1e-3)
    assert_allclose(table.loc["rate", ENDS], 3 * np.exp(Z / np.sqrt(3)), rtol=1e-3)
    assert (
        -3 < table.loc["low[a, b, 7]", "ci95_lb"] < 4.5 < table.loc["low[a, b, 7]", "ci95_ub"] < 5
    )
    assert_allclose(table.loc["odds", ENDS], np.exp(log_odds), rtol=2e-3)
    assert_allclose(table.loc["total", "se"], np.sqrt(2), rtol=1e-3)


def test_chooses_rows_and_probability(rare):
    table = pymc_em.summary(rare[1], rare[0], var_names="rate", ci_prob=0.5)
    assert_allclose(table.loc["rate", "ci50_ub"], 3 * np.exp(0.67449 / np.sqrt(3)), rtol=1e-3)
    assert list(table.index) == ["rate"]
    with pytest.raises(ValueError, match="'ratio'"):
        pymc_em.summary(rare[1], var_names=["ratio"])
    with pytest.raises(ValueError, match="ci_prob"):
        pymc_em.summary(rare[1], ci_prob=95)


def test_a_correlation_has_its_textbook_error():
    x = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 1.9], [1.9, 4]], 100)
    with pm.Model() as model:
        chol = pm.LKJCholeskyCov("chol", n=2, eta=1, sd_dist=pm.HalfNormal.dist(shape=2))[0]
        pm.MvNormal("x", pm.Flat("mu", shape=2), chol=chol, observed=x)
    table, r = pymc_em.summary(plain.fit(model), model), np.corrcoef(x.T)[0, 1]
    assert_allclose(table.loc["chol_corr[0, 1]", "se"], (1 - r**2) / 10, rtol=1e-3)
    fisher = np.tanh(np.arctanh(r) + Z / 10)
    assert_allclose(table.loc["chol_corr[0, 1]", ENDS].astype(float), fisher, atol=0.002)
    assert table.loc["chol_corr[1, 1]", "se"] == 0


def test_functions_of_lost_parameters_keep_what_is_identified():
    y = np.random.default_rng(0).normal(3, 0.7, 50)
    with pm.Model() as model:
        a, b, tau = pm.Flat("a"), pm.HalfFlat("b"), pm.HalfFlat("tau")
        product = pm.Deterministic("product", a * b)
        pm.Deterministic("ratio", a / b)
        pm.Deterministic("share", tau**2 / (1 + tau**2))
        pm.Normal("y", product, pm.math.sqrt(1 + tau**2), observed=y)
    table = pymc_em.summary(plain.fit(model), model)
    assert_allclose(table.loc["product", "se"], 50**-0.5, rtol=1e-3)
    assert table.note["ratio"] == "not identified" and table.note["share"] == "on a boundary"
    assert table.drop("product")[["se", *ENDS]].isna().all(axis=None)


def test_another_model_on_the_stack_leaves_the_estimates(rare):
    with plain.normal_mixture(hard_inputs.base()["X"], 2) as other:
        with pytest.warns(pymc_em.UncertaintyWarning, match="No standard errors"):
            assert list(pymc_em.summary(rare[1]).columns) == ["estimate"]
    with pytest.raises(ValueError, match="not a fit"):
        pymc_em.summary(rare[1], other)


def test_cutpoints_after_an_unused_rating_keep_their_errors():
    with pm.Model() as model:
        cuts = pm.Normal("c", [-1, 0, 1], 3, transform=pm.distributions.transforms.ordered)
        y = np.repeat([0, 2, 3], [8, 6, 6])
        pm.OrderedLogistic("y", eta=0, cutpoints=cuts, observed=y, compute_p=False)
    table = pymc_em.summary(plain.fit(model, initvals={"c": [-1, 0, 1]}), model)
    shares = np.array([0.4, np.nan, 0.7])
    np.testing.assert_allclose(table.se, (20 * shares * (1 - shares)) ** -0.5, 1e-3)
