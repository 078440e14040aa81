"""Sums by case, against the graph on every row and state, and against sums by hand."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.special import gammaln, logsumexp

import pymc_em
from pymc_em.estep.exact.marginal import ExactMarginal
from tests.plain import fit, scalar

RNG = np.random.default_rng(0)
T, X = np.arange(50), RNG.normal(size=(50, 3))
Y = RNG.normal(T > 20)


def tau(name="tau", lower=0, **shape):
    return pm.DiscreteUniform(name, lower, 49, **shape)


def two_changes():
    first = tau("first")
    segment = 1 * (T >= first) + (T >= tau("second", first))
    pm.Normal("y", pm.Normal("mu", shape=3)[segment], pm.HalfNormal("sd"), observed=Y)


def regressions():
    b = pm.Normal("b", shape=(2, 3))
    pm.Normal("y", (b[1 * (T >= tau())] * X).sum(1), pm.HalfNormal("sd"), observed=Y)


def columns_with_gaps():
    mu = pm.Normal("mu", shape=(2, 3))
    mean = pt.switch((T < tau())[:, None], mu[0], mu[1])
    pm.Normal("y", mean, observed=np.where(X > 1.5, np.nan, X))


def a_change_for_each_series():
    t, series = np.divmod(np.arange(140), 3)
    mean = pt.switch(t < tau(shape=3)[series], pm.Normal("a"), pm.Normal("b") * t)
    pm.Normal("y", mean, observed=X.ravel()[:140])


def impossible_before_the_change():
    pm.Poisson("y", pm.HalfNormal("rate") * (T >= tau()), observed=(T > 30) * (T % 3))


def one_vast_term():
    sd = pt.switch(T < tau(), pm.HalfNormal("before"), 1e-12 * pm.HalfNormal("after"))
    pm.Normal("y", 0, sd, observed=Y * np.where(T < 20, 1, 1e-12))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    "write",
    [
        *(two_changes, regressions, columns_with_gaps, a_change_for_each_series),
        *(impossible_before_the_change, one_vast_term),
    ],
)
def test_cases_give_the_sums_of_every_row(write):
    with pm.Model():
        write()
        analysis = pymc_em.EM(objective="mle")._estimator.analysis
    assert "cases" in analysis.marginal.description
    x = analysis.space.constrain(RNG.normal(0, 0.3, (3, analysis.space.size)))
    both = analysis.marginal, ExactMarginal(analysis.problem, tuned=False)
    with np.errstate(all="ignore"):
        found, right = (marginal.evaluate(x) for marginal in both)
        assert_allclose(found.log_likelihood, right.log_likelihood, rtol=1e-12)
        assert_allclose(found.score(), right.score(), rtol=1e-9, atol=1e-9)
        found, right = (marginal.posterior(x[0]) for marginal in both)
    assert_allclose(found.label_entropy, right.label_entropy, atol=1e-9)
    for name, probabilities in right.probabilities.items():
        assert_allclose(found.probabilities[name], probabilities, atol=1e-12)


def test_one_switchpoint_finds_a_short_last_stretch_beside_other_changes():
    rng = np.random.default_rng(3)
    y = rng.poisson(np.repeat([6, 9, 7.5, 1.5], [30, 40, 27, 3]))
    t, total, weights = np.arange(100), y.cumsum(), np.eye(100)[:-1]
    sums, lengths = np.stack([total, total[-1] - total]), np.stack([t + 1, 99 - t])
    for _ in range(300):  # EM from every place.
        rates = (weights @ sums.T + 1e-12) / (weights @ lengths.T + 1e-12)
        logps = np.log(rates) @ sums - rates @ lengths
        weights = np.exp(logps - logsumexp(logps, 1, keepdims=True))
    best = logsumexp(logps, 1).max() - np.log(100) - gammaln(y + 1).sum()
    with pm.Model() as model:
        before = t <= pm.DiscreteUniform("tau", 0, 99)
        pm.Poisson("y", pt.switch(before, *pm.Exponential("rate", 1, shape=2)), observed=y)
    assert_allclose([scalar(fit(model, random_seed=seed)) for seed in range(3)], best, atol=1e-4)


@pytest.mark.slow
def test_two_knots_end_at_the_best_pair_of_places():
    t = np.arange(35)
    bends = np.maximum(t[:, None] - [9, 27], 0) @ [-0.04, 0.03]
    y = np.random.default_rng(1).poisson(20000 * np.exp(0.02 * t + bends))
    with pm.Model() as model:
        past = pt.maximum(t[:, None] - pm.DiscreteUniform("knot", 2, 32, shape=2), 0)
        line = pm.Normal("a", 10, 3) + pm.Normal("b", 0, 0.1) * t
        pm.Poisson("y", pt.exp(line + past @ pm.Normal("d", 0, 0.1, shape=2)), observed=y)
    best = scalar(fit(model, initvals={"a": np.log(20000), "b": 0.02, "d": [-0.04, 0.03]}))
    assert scalar(fit(model)) > best - 1e-4


def test_a_short_sorted_table_is_searched_by_comparisons():
    def likelihood(segment):
        with pm.Model():
            since = T[:20] - pm.DiscreteUniform("tau", 5, 14, shape=(10, 1))
            pm.Normal("y", pm.Normal("mu", shape=3)[segment(since)], observed=Y[:20] + X[:10, :1])
            return pymc_em.EM().log_likelihood({"mu": [0.0, 1, 2]})

    searched = likelihood(lambda since: pt.searchsorted([0, 4], since))
    assert_allclose(searched, likelihood(lambda since: 1 * (since > 0) + (since > 4)))
