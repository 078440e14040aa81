"""What every E-step, and every wrapper of one, owes to the code above it."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_em
from pymc_em.backends.placement import LocalShards
from pymc_em.backends.shards import Block, Shard, ShardedMarginal
from pymc_em.estep.blocked import BlockedMarginal, even_runs
from pymc_em.estep.choose import choose_marginal
from pymc_em.estep.exact.marginal import ExactMarginal

RNG = np.random.default_rng(0)
GROUP = np.repeat(np.arange(8), 5)
Y = RNG.normal(2 * RNG.integers(2, size=40)) + RNG.normal(size=8)[GROUP]
COUNTS = RNG.poisson(np.exp(Y / 3))


def means():
    return pm.Normal("mu", shape=2)


def label(n=40):
    return pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=n)


def effect():
    return pm.Normal("b", 0, pm.HalfNormal("tau"), shape=8)[GROUP]


def mixture(y=Y):
    pm.Normal("y", means()[label(len(y))], pm.HalfNormal("sigma"), observed=y)


def repeated_rows():
    pm.Poisson("y", pm.HalfNormal("rate", shape=2)[label(4000)], observed=np.tile(COUNTS, 100))


def changepoint():
    before = np.arange(40) < pm.DiscreteUniform("tau", 0, 39)
    pm.Normal("y", pm.math.switch(before, *means()), pm.HalfNormal("sigma"), observed=Y)


def many_columns():
    cov = pm.HalfNormal("shared") + pm.HalfNormal("own") * np.eye(16)
    y = np.random.default_rng(1).normal(size=(200, 16))
    pm.MvNormal("y", pm.Normal("mu", shape=16), cov, observed=y)


def chain():
    P = pm.Dirichlet("P", np.ones((2, 2)))
    z = pymc_em.MarkovChain("z", P=P, init=[0.5, 0.5], shape=40)
    pm.Normal("y", means()[z], pm.HalfNormal("sigma"), observed=Y)


def linear_effects():
    pm.Normal("y", pm.Normal("a") + effect(), pm.HalfNormal("sigma"), observed=Y)


def linear_effects_in_classes():
    pm.Normal("y", means()[label(8)][GROUP] + effect(), pm.HalfNormal("sigma"), observed=Y)


def count_effects():
    pm.Poisson("y", pm.math.exp(pm.Normal("a") + effect()), observed=COUNTS)


def zero_inflated_effects():
    rate = pm.math.exp(pm.Normal("a") + effect())
    pm.Poisson("y", rate * label(), observed=COUNTS)


def shares():
    p = pm.Dirichlet("p", pm.HalfNormal("a", shape=5), shape=(8, 5))
    pm.Multinomial("y", COUNTS.reshape(8, 5).sum(1), p, observed=COUNTS.reshape(8, 5))


def shares_in_classes():
    p = pm.Dirichlet("p", pm.HalfNormal("a", shape=(2, 5))[label(8)])
    pm.Multinomial("y", COUNTS.reshape(8, 5).sum(1), p, observed=COUNTS.reshape(8, 5))


def in_blocks(inner):
    blocked = BlockedMarginal(inner, choose_marginal)
    blocked.blocks = [choose_marginal(part) for part in even_runs(inner.problem, 3)]
    return blocked


def in_shards(inner):
    blocks = [Block(part, choose_marginal) for part in even_runs(inner.problem, 3)]
    return ShardedMarginal(LocalShards(Shard(blocks), "here"), inner)


CASES = {
    "general": (mixture, {}, lambda inner: ExactMarginal(inner.problem, tuned=False)),
    "tuned": (mixture, {}, None),
    "fused": (lambda: mixture(np.random.default_rng(1).normal(size=30_000)), {}, None),
    "counted": (repeated_rows, {}, None),
    "changepoint": (changepoint, {}, None),
    "moments": (many_columns, {}, None),
    "chain": (chain, {}, None),
    "general chain": (chain, {}, lambda inner: ExactMarginal(inner.problem, tuned=False)),
    "gaussian": (linear_effects, {}, None),
    "gaussian with labels": (linear_effects_in_classes, {}, None),
    "continuous": (count_effects, {}, None),
    "continuous with labels": (zero_inflated_effects, {}, None),
    "dirichlet": (shares, {}, None),
    "dirichlet with labels": (shares_in_classes, {}, None),
    "laplace": (count_effects, {"e_step": "laplace"}, None),
    "laplace with labels": (zero_inflated_effects, {"e_step": "laplace"}, None),
    "sampled": (count_effects, {"e_step": "sampled"}, None),
    "blocks": (mixture, {}, in_blocks),
    "shards": (mixture, {}, in_shards),
    "jax": (mixture, {"backend": "jax"}, None),
}


@cache
def analysed(name):
    build, options, wrap = CASES[name]
    with pm.Model():
        build()
        analysis = pymc_em.EM(objective="mle", **options)._estimator.analysis
    u = np.random.default_rng(2).normal(0, 0.4, (3, analysis.space.size))
    marginal = wrap(analysis.marginal) if wrap else analysis.marginal
    return analysis, marginal, u[:1] if marginal.traits.noisy else u


@pytest.fixture(params=CASES)
def case(request):
    with np.errstate(all="ignore"):
        yield analysed(request.param)


def test_the_score_is_the_gradient_of_the_log_likelihood(case):
    analysis, marginal, u = case
    space, move = analysis.space, 1e-4 * np.cos(np.arange(u.shape[1]))
    score = space.gradient(u, x := space.constrain(u), marginal.evaluate(x).score())
    up, down = (marginal.evaluate(space.constrain(u + s * move)).log_likelihood for s in (1, -1))
    assert_allclose(score @ move, (up - down) / 2, rtol=0.02 if marginal.traits.noisy else 2e-4)


def test_each_start_is_evaluated_by_itself(case):
    analysis, marginal, u = case
    x, last = analysis.space.constrain(u), np.array([len(u) - 1])
    together = marginal.evaluate(x)
    taken = together.q.take(last)(x[last])
    alone = marginal.evaluate(x[last])
    assert_allclose(together.log_likelihood[last], alone.log_likelihood, rtol=1e-9)
    assert_allclose(taken[1], alone.score(), rtol=1e-6, atol=1e-6)


def test_the_units_add_up_to_the_likelihood(case):
    analysis, marginal, u = case
    x = analysis.space.constrain(u[0])
    posterior, total = marginal.posterior(x), marginal.evaluate(x[None]).log_likelihood[0]
    assert_allclose(posterior.unit_log_likelihood.sum(), total, rtol=1e-9)
    alone = marginal.unit_log_likelihoods(analysis.space.constrain(u))[0]
    assert_allclose(alone, posterior.unit_log_likelihood, rtol=1e-8)
    for probabilities in posterior.probabilities.values():
        assert_allclose(probabilities.sum(1), 1)


def test_raising_q_raises_the_likelihood_by_as_much(case):
    analysis, marginal, u = case
    if marginal.traits.noisy or not marginal.traits.has_q:
        pytest.skip("Jensen's bound holds only for an exact Q.")
    objective, before = analysis.objective, marginal.evaluate(analysis.space.constrain(u))
    q = objective.penalized(before.q)
    moved, there = objective.m_step.sweep(q, u, here := q(u))
    after = marginal.evaluate(analysis.space.constrain(moved))
    assert (there.value > here.value).all()
    assert (after.log_likelihood - before.log_likelihood > there.value - here.value - 1e-6).all()


def test_q_is_finite_under_responsibilities_that_the_data_rule_out(case):
    analysis, marginal, u = case
    x = analysis.space.constrain(u)
    first = {
        label.name: np.tile(np.eye(1, label.n_states), (len(x), label.size, 1))
        for label in marginal.problem.labels
    }
    value, grad = marginal.q_given(x, first)(x)
    assert np.isfinite(value).all() and np.isfinite(grad).all()
