"""One grid for all units, against a brute-force integral."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_expit, logsumexp

import pymc_em
from pymc_em.mstep.penalized_q import PenalizedQ

N, M = 120, 40
RNG = np.random.default_rng(0)
A, B = RNG.lognormal(0, 0.3, M), RNG.normal(size=M)
Y = (RNG.logistic(size=(N, M)) < A * RNG.normal(size=(N, 1)) - B).astype(float)
Y[0], Y[1] = 0, 1


def analysed(y=Y, long=False, prior=pm.Normal, **options):
    with pm.Model():
        a, b = pm.LogNormal("a", shape=M), pm.Normal("b", shape=M)
        ability = prior("ability", pm.Data("mean", 0.0), pm.HalfNormal("sd"), shape=N)
        if long:
            person, item = np.nonzero(~np.isnan(y))
            pm.Bernoulli("y", logit_p=a[item] * ability[person] - b[item], observed=y[person, item])
        else:
            pm.Bernoulli("y", logit_p=a * ability[:, None] - b, observed=y)
        return pymc_em.EM(objective="mle", latent=["ability"], **options)


def by_unit(point, y=Y, prior=stats.norm):
    nodes, spacing = np.linspace(-16, 16, 8001, retstep=True)
    logit = np.outer(point["a"], point["sd"] * nodes) - point["b"][:, None]
    table = (y == 1) @ log_expit(logit) + (y == 0) @ log_expit(-logit) + prior.logpdf(nodes)
    return logsumexp(table, 1) + np.log(spacing)


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.slow
def test_likelihood_and_score(long):
    y = np.where(np.random.default_rng(1).random(Y.shape) < 0.1 * long, np.nan, Y)
    weights = 1.0 + np.arange(N) % 3
    em = analysed(y, long, freq_weights=weights)
    marginal, layout = em._estimator.analysis.marginal, em._estimator.analysis.layout
    assert "one grid" in marginal.description
    assert marginal.approximation() is None  # Laplace would go over every answer.
    scales = [1, 1e-4, 30]
    x = np.stack([layout.pack({"a": A / max(s, 1), "b": B, "sd": s}) for s in scales])
    with em._estimator.working():
        found = marginal.evaluate(x)
        scores = found.score()
    for point, total, score in zip(x, found.log_likelihood, scores):
        assert_allclose(total, weights @ by_unit(layout.unpack(point), y), rtol=0, atol=1e-7)
        move = 1e-5 * point * np.cos(np.arange(len(point)))
        below, above = (weights @ by_unit(layout.unpack(point + s * move), y) for s in (-1, 1))
        assert_allclose(score @ move, (above - below) / 2, rtol=1e-5)


def test_a_kink_goes_to_the_adaptive_rule():
    point = {"a": A, "b": B, "sd": 1.0}
    expected = by_unit(point, prior=stats.laplace).sum()
    assert_allclose(analysed(prior=pm.Laplace).log_likelihood(point), expected, rtol=0, atol=2e-3)


def test_the_items_are_told_apart_in_fewer_probes_than_there_are_items(monkeypatch):
    em, sizes, inner = analysed(fixed={"sd": 1}), [], PenalizedQ.__call__
    monkeypatch.setattr(PenalizedQ, "__call__", lambda q, u: sizes.append(len(u)) or inner(q, u))
    with em._estimator.working():
        (blocks,) = em._estimator.analysis.objective.m_step.newton.blocks
    assert blocks.tolist() == np.arange(2 * M).reshape(2, M).T.tolist()
    assert max(sizes) < M / 2
