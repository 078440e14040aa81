"""Compare a fast path with the model's own graph on every row."""

import numpy as np
import pymc as pm
from numpy.testing import assert_allclose

import pymc_em
from pymc_em.estep.exact.marginal import ExactMarginal


def analyse(build, *arguments, **options):
    with pm.Model():
        build(np.random.default_rng(0), *arguments)
        return pymc_em.EM(objective="mle", latent=[], **options)


def random_points(em, *shape):
    space = em._estimator.analysis.space
    return space.constrain(np.random.default_rng(1).normal(0, 0.4, (*shape, space.size)))


def assert_same_q(fast, general, x, tolerance):
    (value, slope), (expected_value, expected_slope) = fast(x), general(x)
    assert_allclose(value, expected_value, rtol=tolerance)
    assert_allclose(slope, expected_slope, rtol=0, atol=tolerance * np.abs(expected_slope).max())


@np.errstate(all="ignore")
def assert_same_e_step(problem, x, others, hard=False, tolerance=1e-11):
    fast, general = (ExactMarginal(problem, tuned).evaluate(x, hard) for tuned in (True, False))
    assert np.isfinite(general.log_likelihood).all()
    assert_allclose(fast.log_likelihood, general.log_likelihood, rtol=tolerance / 10)
    last = np.array([len(x) - 1])
    for points in (x, others):
        assert_same_q(fast.q, general.q, points, tolerance)
        assert_same_q(fast.q.take(last), general.q.take(last), points[..., last, :], tolerance)
