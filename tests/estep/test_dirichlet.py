"""Shares with a Dirichlet posterior, against the Dirichlet-multinomial distribution."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_em
from tests.plain import fit, scalar

ALPHA = np.array([2.7, 1.8, 0.9, 0.5, 0.06])
RNG = np.random.default_rng(0)
COUNTS = RNG.multinomial(50, RNG.dirichlet(ALPHA, 12))


def explicit(counts, by_answer=False):
    with pm.Model() as model:
        p = pm.Dirichlet("p", pm.HalfNormal("a", 10, shape=counts.shape[1]), shape=counts.shape)
        if by_answer:
            group, answer = np.indices(counts.shape).reshape(2, -1).repeat(counts.ravel(), 1)
            pm.Categorical("y", p[group], observed=answer)
        else:
            pm.Multinomial("y", counts.sum(1), p, observed=counts)
    return model


@pytest.mark.parametrize("by_answer", [False, True])
def test_the_likelihood_and_the_moments_are_exact(by_answer):
    e = pymc_em.EM(explicit(COUNTS, by_answer), objective="mle").e_step({"a": ALPHA})
    orders = stats.multinomial.logpmf(COUNTS, 50, [0.2] * 5) - 50 * np.log(0.2)
    expected = stats.dirichlet_multinomial.logpmf(COUNTS, ALPHA, 50) - by_answer * orders
    assert e.log_likelihood == pytest.approx(expected.sum(), abs=1e-8)
    posteriors = [stats.dirichlet(ALPHA + row) for row in COUNTS]
    assert_allclose(e.latents["p_mean"], [own.mean() for own in posteriors])
    assert_allclose(e.latents["p_sd"] ** 2, [own.var() for own in posteriors])


@pytest.mark.parametrize("unused", [0, 1])
def test_a_rare_or_unused_category_is_fitted(unused):
    best = optimize.minimize(
        lambda logs: -stats.dirichlet_multinomial.logpmf(COUNTS, np.exp(logs), 50).sum(),
        np.log(ALPHA),
    )
    idata = fit(explicit(np.pad(COUNTS, [(0, 0), (0, unused)])))
    assert scalar(idata) == pytest.approx(-best.fun, abs=1e-4)


def test_groups_that_are_alike_give_the_multinomial():
    counts = np.tile([20, 15, 10, 5], (8, 1)) + np.outer([1, -1] * 4, [1, -1, 0, 0])
    expected = stats.multinomial.logpmf(counts, 50, counts.mean(0) / 50).sum()
    with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate of a"):
        assert scalar(fit(explicit(counts))) == pytest.approx(expected, abs=0.01)


def test_draws_follow_the_posterior():
    marginal = pymc_em.EM(explicit(COUNTS))._estimator.analysis.marginal
    draws = marginal.draw(ALPHA, 2000, np.random.default_rng(0))["p"].reshape(-1, *COUNTS.shape)
    own = ALPHA + COUNTS[3]
    assert stats.kstest(draws[:, 3, 1], stats.beta(own[1], own.sum() - own[1]).cdf).pvalue > 0.01


def in_classes(counts, collapsed=False):
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=len(counts))
        a = pm.HalfNormal("a", 10, shape=(2, 5))[z]
        if collapsed:
            pm.DirichletMultinomial("y", 50, a, observed=counts)
        else:
            pm.Multinomial("y", 50, pm.Dirichlet("p", a), observed=counts)
    return model


def test_classes_are_summed_out_beside_the_shares():
    a, w = np.array([ALPHA, ALPHA + 0.5]), np.array([0.3, 0.7])
    em = pymc_em.EM(in_classes(COUNTS), objective="mle")
    joint = w * stats.dirichlet_multinomial.pmf(COUNTS[:, None], a, 50)
    r, alpha = joint / joint.sum(1, keepdims=True), a + COUNTS[:, None]
    e = em.e_step({"a": a, "w": w})
    assert e.log_likelihood == pytest.approx(np.log(joint.sum(1)).sum(), abs=1e-8)
    assert_allclose(e.latents["z_probs"], r)
    assert_allclose(e.latents["p_mean"], np.vecmat(r, alpha / alpha.sum(2, keepdims=True)))
    analysis = em._estimator.analysis
    x = analysis.space.layout.pack({"a": a, "w": w})
    draws = analysis.marginal.draw(x, 4000, np.random.default_rng(0))
    assert_allclose(draws["z"].mean(0), r[:, 1], atol=0.03)
    assert_allclose(draws["p"].std(0), e.latents["p_sd"].values.ravel(), rtol=0.1)


@pytest.mark.slow
def test_a_mixture_fits_as_its_collapsed_form_does():
    rng = np.random.default_rng(1)
    counts = rng.multinomial(50, np.r_[rng.dirichlet(3 * ALPHA, 30), rng.dirichlet([2] * 5, 20)])
    found, expected = (fit(in_classes(counts, collapsed)) for collapsed in (False, True))
    assert scalar(found) == pytest.approx(scalar(expected), abs=1e-4)


def test_misclassified_counts_are_not_taken_for_conjugate():
    with pm.Model() as model:
        p = pm.Dirichlet("p", pm.HalfNormal("a", 10, shape=5), shape=COUNTS.shape)
        pm.Multinomial("y", 50, 0.9 * p + 0.02, observed=COUNTS)
    assert pymc_em.EM(model)._estimator.analysis.marginal.traits.method == "laplace"
