"""Fast paths on data that tempt them to be wrong, against SciPy and the textbook update."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_em


def normal_mixture(y, k, **options):
    with pm.Model():
        w, mu = pm.Dirichlet("w", np.ones(k)), pm.Flat("mu", shape=k)
        pm.NormalMixture("y", w, mu, pm.HalfFlat("sigma", shape=k), observed=y)
        return pymc_em.EM(objective="mle", **options)


def assert_textbook_step(y, point, weights=None):
    em = normal_mixture(y, len(point["w"]), freq_weights=weights)
    weights = np.ones(len(y)) if weights is None else weights
    joint = np.log(point["w"]) + stats.norm.logpdf(y[:, None], point["mu"], point["sigma"])
    e = em.e_step(point)
    assert_allclose(e.log_likelihood, weights @ logsumexp(joint, 1), rtol=1e-13, atol=1e-6)
    assert_allclose(e.latents["y_component_probs"], softmax(joint, 1), rtol=0, atol=1e-8)
    shares = softmax(joint, 1) * weights[:, None]
    offsets = y[:, None] - point["mu"]
    shift = (shares * offsets).sum(0) / shares.sum(0)
    sigma = np.sqrt((shares * (offsets - shift) ** 2).sum(0) / shares.sum(0))
    updated = em.m_step(e)
    assert_allclose(updated["w"], shares.sum(0) / weights.sum(), rtol=1e-8)
    assert_allclose((updated["mu"] - point["mu"] - shift) / sigma, 0, atol=1e-5)
    assert_allclose(updated["sigma"], sigma, rtol=1e-6)


@pytest.mark.parametrize("n", [3_000, 30_000])
@pytest.mark.parametrize("gap", [30, 1e3, 1e6])
def test_tight_clusters_far_apart(gap, n):
    rng, mu = np.random.default_rng(0), np.array([0, 0.02, gap])
    y = rng.choice(mu, n) + 0.01 * rng.normal(size=n)
    assert_textbook_step(y, {"w": np.ones(3) / 3, "mu": mu + 0.003, "sigma": np.full(3, 0.012)})


@pytest.mark.parametrize("sigma", [1e-2, 1e-3, 1e-6])
def test_a_rare_tight_cluster_among_many_rows(sigma):
    rng = np.random.default_rng(1)
    y = np.r_[rng.normal(size=30_000), 3 + sigma * rng.normal(size=20)]
    point = {"w": np.array([0.99, 0.01]), "mu": np.array([0.1, 3]), "sigma": np.array([1, sigma])}
    assert_textbook_step(y, point)


@pytest.mark.parametrize("in_stretches", [False, True])
@pytest.mark.parametrize("sigma", [1e-3, 1e-7])
def test_a_tight_state_of_a_long_chain(limits, sigma, in_stretches):
    limits(least_plain_chain_steps=1000 if in_stretches else 10**6)
    rng, mu, sigmas = np.random.default_rng(0), np.array([0, 100.0]), np.array([1, sigma])
    z, P = np.cumsum(rng.random(5000) < 0.05) % 2, np.array([[0.95, 0.05], [0.05, 0.95]])
    y = rng.normal(mu[z], sigmas[z])
    with pm.Model():
        state = pymc_em.MarkovChain("z", P, np.ones(2) / 2, shape=len(y))
        means, spreads = pm.Flat("mu", shape=2), pm.HalfFlat("sigma", shape=2)
        pm.Normal("y", means[state], spreads[state], observed=y)
        found = pymc_em.EM(objective="mle").log_likelihood({"mu": mu, "sigma": sigmas})
    only_path = stats.norm.logpdf(y, mu[z], sigmas[z]).sum() + np.log(P[z[:-1], z[1:]]).sum()
    assert found == pytest.approx(only_path + np.log(0.5), abs=1e-6)


@pytest.mark.parametrize("given", [(), ("a",), ("b", "a")])
def test_a_start_from_responsibilities_for_two_labels_in_each_row(given):
    rng, n = np.random.default_rng(0), 2000
    y, counts = rng.normal(size=n), rng.integers(1, 4, n)
    with pm.Model():
        a, b = (pm.Categorical(v, np.ones(k) / k, shape=n) for v, k in (("a", 2), ("b", 3)))
        pm.Normal("y", pm.Flat("mu", shape=2)[a], pm.HalfFlat("sigma", shape=3)[b], observed=y)
        em = pymc_em.EM(objective="mle", freq_weights=counts)
    assert "in one compiled pass" in str(em)
    shares = {
        v: rng.random((2, n, k)) if v in given else np.ones((2, n, k)) for v, k in zip("ab", (2, 3))
    }
    mu, sigma, analysis = np.array([-1.0, 2]), np.array([0.5, 1, 2]), em._estimator.analysis
    x = np.tile(analysis.layout.pack({"mu": mu, "sigma": sigma}), (2, 1))
    found = analysis.marginal.q_given(x, {v: shares[v] for v in given})(x)[0]
    table = stats.norm.logpdf(y[:, None, None], mu[:, None], sigma) - np.log(6)
    first, second = (own / own.sum(-1, keepdims=True) for own in shares.values())
    assert_allclose(found, np.einsum("n,sna,snb,nab->s", counts, first, second, table), 1e-11)


@pytest.mark.parametrize("n", [300, 3_000])
def test_one_tight_start_among_others(n):
    y, w = np.random.default_rng(1).normal(size=n), np.array([0.9, 0.1])
    analysis = normal_mixture(y, 2)._estimator.analysis
    points = [{"w": w, "mu": np.r_[0, y[0]], "sigma": np.r_[1, s]} for s in (0.5, 1e-7, 2)]
    x, at = np.stack(list(map(analysis.layout.pack, points))), np.array([2, 1])
    found = analysis.marginal.evaluate(x)
    joint = np.array(
        [np.log(w) + stats.norm.logpdf(y[:, None], p["mu"], p["sigma"]) for p in points]
    )
    assert_allclose(found.log_likelihood, logsumexp(joint, 2).sum(1), rtol=1e-12)
    assert_allclose(found.q.take(at)(x[at])[0], (softmax(joint, 2) * joint).sum((1, 2))[at], 1e-10)


@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1), (0, 1e-60), (0, 1e60)])
def test_data_of_any_size(offset, unit):
    y = offset + unit * np.random.default_rng(2).normal(size=2000)
    mu, sigma = offset + unit * np.array([-1, 0.5]), unit * np.ones(2)
    assert_textbook_step(y, {"w": np.array([0.3, 0.7]), "mu": mu, "sigma": sigma})


def test_responsibilities_that_underflow():
    """Each cluster's share of the other is below 1e-1000, and one row is remote from both."""
    rng = np.random.default_rng(3)
    y = np.r_[rng.normal(size=1500), rng.normal(70, size=1500), -900]
    point = {"w": np.array([0.5, 0.5]), "mu": np.array([0.2, 70]), "sigma": np.ones(2)}
    assert_textbook_step(y, point)


def test_weights_over_many_orders_of_magnitude():
    rng = np.random.default_rng(4)
    y, weights = rng.normal(size=3000), 10.0 ** rng.uniform(-9, 4, 3000) * (rng.random(3000) < 0.9)
    point = {"w": np.array([0.4, 0.6]), "mu": np.array([-1.0, 1]), "sigma": np.ones(2)}
    assert_textbook_step(y, point, weights)
    assert_textbook_step(y.round(1), point, weights)


def test_a_component_of_weight_zero():
    y = np.random.default_rng(5).normal(size=2000)
    point = {"w": np.array([0.0, 1]), "mu": np.array([5.0, 0]), "sigma": np.ones(2)}
    em = normal_mixture(y, 2)
    e = em.e_step(point)
    assert_allclose([e.log_likelihood, em.Q(e, point)], stats.norm.logpdf(y).sum(), rtol=1e-13)


def test_an_impossible_row_is_not_lost_among_many():
    y = np.r_[np.random.default_rng(6).gamma(2, size=2999) + 1, 0.5]
    with pm.Model():
        components = pm.Pareto.dist(pm.HalfFlat("alpha", shape=2), pm.Uniform("m", 0, 1, shape=2))
        pm.Mixture("y", [0.5, 0.5], components, observed=y)
        em = pymc_em.EM(objective="mle")
    assert em.log_likelihood({"alpha": [1, 2], "m": [0.6, 0.9]}) == -np.inf
    assert em.log_likelihood({"alpha": [1, 2], "m": [0.4, 0.9]}) > -np.inf


@pytest.mark.parametrize("n", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_one_censored_row(n):
    y, upper, row = np.random.default_rng(7).normal(size=n), np.full(n, np.inf), n // 3
    upper[row] = y[row] = -2.5
    with pm.Model():
        w, mu = pm.Dirichlet("w", np.ones(2)), pm.Flat("mu", shape=2)
        mixture = pm.NormalMixture.dist(w, mu, pm.HalfFlat("sigma", shape=2))
        pm.Censored("y", mixture, None, upper, observed=y)
        em = pymc_em.EM(objective="mle")

    def expected(point):
        joint = stats.norm.logpdf(y[:, None], point["mu"], point["sigma"])
        joint[row] = stats.norm.logsf(y[row], point["mu"], point["sigma"])
        return joint + np.log(point["w"])

    point = {"w": np.array([0.3, 0.7]), "mu": np.array([-1, 0.5]), "sigma": np.array([0.8, 1.1])}
    moved, e = point | {"mu": np.array([-2.0, 1])}, em.e_step(point)
    assert_allclose(e.log_likelihood, logsumexp(expected(point), 1).sum(), rtol=0, atol=1e-7)
    q = (softmax(expected(point), 1) * expected(moved)).sum()
    assert_allclose(em.Q(e, moved), q, rtol=0, atol=1e-7)
