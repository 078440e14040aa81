"""Jensen's bound, and the ascent that follows from it, from any point of several kinds of model."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp, softmax, xlogy
from scipy.stats import norm

from tests import reference

CASES = ["acidity_unequal", "faithful_gamma", "ethanol_experts", "betablocker_grouped"]
seeds = st.integers(0, 2**31)


@cache
def analysed(name, objective):
    return reference.em(name, objective=objective)


def nearby_point(em, name, seed):
    analysis = em._estimator.analysis
    u = analysis.space.unconstrain(analysis.read_point(reference.optimum(name)))
    u += 0.2 * np.random.default_rng(seed).normal(size=u.shape)
    return analysis.layout.unpack(analysis.space.constrain(u))


@pytest.mark.parametrize("name", CASES)
@given(seed=seeds)
def test_the_bound_lies_below_the_likelihood_and_the_m_step_raises_it(name, seed):
    em = analysed(name, "mle")
    here, there = nearby_point(em, name, seed), nearby_point(em, name, seed + 1)
    e = em.e_step(here)
    # Where the labels are certain the bound is tight, and only rounding tells the two apart.
    assert em.lower_bound(e, there) < em.log_likelihood(there) + 1e-10
    best = em.m_step(e)
    assert em.Q(e, best) > max(em.Q(e, here), em.Q(e, there))
    assert em.log_likelihood(best) + 1e-10 > em.lower_bound(e, best) > em.log_likelihood(here)


@given(seed=seeds)
def test_the_entropy_closes_the_gap_between_q_and_the_likelihood(seed):
    em = analysed("acidity_unequal", "mle")
    point = nearby_point(em, "acidity_unequal", seed)
    e = em.e_step(point)
    r = e.latents["z_probs"].values
    entropy = -(r * np.log(r + 1e-300)).sum()
    assert em.Q(e, point) + entropy == pytest.approx(e.log_likelihood, rel=1e-10)


def joint(point):
    """(row, state): the log-density of the acidity data with each label."""
    y = reference.table("acidity_unequal")["acidity"].to_numpy()[:, None]
    return np.log(point["w"]) + norm.logpdf(y, point["mu"], point["sigma"])


@given(seed=seeds)
def test_the_bound_is_jensens_and_touches_at_the_e_steps_point(seed):
    em = analysed("acidity_unequal", "mle")
    here, there = (nearby_point(em, "acidity_unequal", seed + i) for i in range(2))
    e, r = em.e_step(here), softmax(joint(here), 1)
    assert em.lower_bound(e, here) == pytest.approx(logsumexp(joint(here), 1).sum(), rel=1e-11)
    jensen = (r * joint(there) - xlogy(r, r)).sum()
    assert em.lower_bound(e, there) == pytest.approx(jensen, rel=1e-11)


@pytest.mark.parametrize("name", CASES)
@given(seed=seeds)
def test_plain_steps_rise_with_no_guard_to_undo_a_fall(name, seed):
    em = analysed(name, "mle")
    points = [nearby_point(em, name, seed)]
    for _ in range(5):
        points.append(em.m_step(em.e_step(points[-1])))
    gains = np.diff([em.log_likelihood(point) for point in points])
    assert gains[0] > 0 and gains.min() > -1e-8


@given(seed=seeds)
def test_the_accelerated_path_rises_by_scipys_likelihood(seed):
    em, points = analysed("acidity_unequal", "mle"), []
    start = nearby_point(em, "acidity_unequal", seed)
    em.fit(initvals=start, progressbar=False, callback=lambda point, *_: points.append(point))
    logps = [logsumexp(joint(point), 1).sum() for point in points]
    assert logps[-1] > logps[0]
    assert np.diff(logps).min() > -1e-8
