"""Many interchangeable states take no more probes or starts than a few."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp
from scipy.stats import norm

import pymc_em
from pymc_em.estep.exact.marginal import ExactMarginal

K = 12


@pytest.mark.parametrize("chain", [False, True])
def test_every_trade_follows_from_three_passes(chain, monkeypatch):
    rng = np.random.default_rng(0)
    with pm.Model():
        w, mu = pm.Dirichlet("w", np.ones(K)), pm.Normal("mu", shape=K)
        if chain:
            z = pymc_em.MarkovChain("z", pm.Dirichlet("P", np.ones((K, K))), w, shape=20)
        else:
            z = pm.Categorical("z", w, shape=20)
        pm.Normal("y", mu[z], pm.HalfNormal("sd"), observed=rng.normal(size=20))
        em = pymc_em.EM(objective="mle")
    with em._estimator.working():
        context, calls, inner = em._estimator.analysis.context, [], ExactMarginal.q_given
        monkeypatch.setattr(ExactMarginal, "q_given", lambda *a: calls.append(1) or inner(*a))
        (symmetry,) = context.symmetries
    assert len(calls) <= 3
    space, order = em._estimator.analysis.space, rng.permutation(K)
    u = rng.normal(size=space.size)
    old, new = (space.layout.unpack(space.constrain(v)) for v in (u, symmetry.to_order(order)(u)))
    assert_allclose([new["w"], new["mu"]], [old["w"][order], old["mu"][order]])
    if chain:
        assert_allclose(new["P"], old["P"][np.ix_(order, order)])


@pytest.mark.slow
def test_a_hundred_components_take_few_starts():
    rng, k = np.random.default_rng(0), 100
    y = rng.normal(6.0 * rng.integers(k, size=100 * k))
    with pm.Model():
        w, mu = pm.Dirichlet("w", np.ones(k)), pm.Normal("mu", y.mean(), y.std(), shape=k)
        pm.NormalMixture("y", w, mu, pm.HalfNormal("sigma", 5, shape=k), observed=y)
        found = pymc_em.fit(objective="mle", random_seed=0, progressbar=False)["optimizer_result"]
    truth = logsumexp(norm.logpdf(y[:, None], 6.0 * np.arange(k)) - np.log(k), 1).sum()
    assert found["log_likelihood"] > truth + k
    assert found.sizes["start"] <= 30
