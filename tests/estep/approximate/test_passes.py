"""What is kept between passes saves work, and changes no result."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import pymc_em
from pymc_em.estep.laplace.step import LaplaceMarginal
from tests.plain import estimate


@pytest.fixture(scope="module")
def crossed():
    rng = np.random.default_rng(0)
    a, b, x = rng.integers(40, size=800), rng.integers(25, size=800), rng.normal(size=800)
    y = rng.binomial(1, expit(0.5 * x + rng.normal(size=40)[a] + rng.normal(size=25)[b]))
    with pm.Model() as model:
        logit = pm.Flat("slope") * x + pm.Normal("a", 0, pm.HalfNormal("sd_a"), shape=40)[a]
        logit += pm.Normal("b", 0, pm.HalfNormal("sd_b"), shape=25)[b]
        pm.Bernoulli("y", logit_p=logit, observed=y)
    return model


@pytest.fixture
def points(monkeypatch):
    """Every point at which a mode is sought."""
    seen, mode = [], LaplaceMarginal.mode
    monkeypatch.setattr(LaplaceMarginal, "mode", lambda self, x: seen.extend(x) or mode(self, x))
    return seen


def test_steps_from_an_earlier_factor_reach_the_same_mode(crossed):
    def new():
        return pymc_em.EM(crossed, objective="mle", e_step="laplace")

    warm = new()
    for sd in (1.0, 1.0001, 1.05, 3.0):
        point = {"slope": sd / 2, "sd_a": sd, "sd_b": 0.8}
        assert_allclose(warm.log_likelihood(point), new().log_likelihood(point), rtol=0, atol=1e-8)


def test_standard_errors_reuse_the_information_that_the_fit_measured(crossed, points):
    em = pymc_em.EM(crossed, objective="mle", e_step="laplace")
    idata = em.fit(random_seed=0, progressbar=False)
    assert len(points) < 70
    points.clear()
    kept = pymc_em.standard_errors(idata, em)
    assert len(points) <= 1

    names, x = zip(*estimate(idata).items())
    moves = 1e-2 * np.eye(3)

    def second_difference(a, b):
        corners = x + np.array([a + b, a - b, b - a, -a - b])
        return np.dot([em.log_likelihood(dict(zip(names, at))) for at in corners], [1, -1, -1, 1])

    hessian = np.array([[second_difference(a, b) for a in moves] for b in moves]) / 4e-4
    afresh = pymc_em.standard_errors(idata, crossed)
    for name, variance in zip(names, np.diag(np.linalg.inv(-hessian))):
        assert_allclose([kept[name].item(), afresh[name].item()], variance**0.5, rtol=2e-3)
