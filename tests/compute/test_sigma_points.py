"""Q from a few points with the rows' moments, against the graph on every row."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tests.compute.comparing import analyse, assert_same_e_step, random_points

N, D = 200, 24


def factor_model(rng):
    loadings, noise = pm.Normal("W", shape=(D, 2)), pm.HalfNormal("noise", shape=D)
    cov = loadings @ loadings.T + pt.diag(noise**2)
    pm.MvNormal("y", pm.Normal("mu", shape=D), cov, observed=rng.normal(size=(N, D)))


def two_normals(rng):
    sd = pm.HalfNormal("sd", shape=(2, D))
    roots = pt.tril(pm.Normal("lower", shape=(2, D, D)), -1) / D + sd[..., None] * np.eye(D)
    mu = pm.Normal("mu", shape=(2, D))
    components = [pm.MvNormal.dist(mu[k], chol=roots[k]) for k in range(2)]
    pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), components, observed=rng.normal(size=(N, D)))


def regressions_on_collinear_columns(rng):
    x = np.c_[np.ones(N), np.eye(3)[np.arange(N) % 3], rng.normal(size=(N, D))]
    mu, sd = x @ pm.Normal("beta", shape=(D + 4, 2)), pm.HalfNormal("sd", shape=2)
    pm.NormalMixture("y", pm.Dirichlet("w", np.ones(2)), mu, sd, observed=rng.normal(size=N))


@pytest.mark.parametrize("build", [factor_model, two_normals, regressions_on_collinear_columns])
@pytest.mark.parametrize("hard", [False, True])
def test_the_same_q_as_every_row(build, hard):
    em = analyse(build)
    assert "means and covariances" in em._estimator.analysis.marginal.description
    x, others = random_points(em, 3), random_points(em, 4, 3)[1:]
    assert_same_e_step(em._estimator.analysis.problem, x, others, hard, tolerance=1e-9)


def test_a_large_covariance_gives_scipys_density():
    em = analyse(factor_model)
    point = em._estimator.analysis.layout.unpack(random_points(em))
    cov = point["W"] @ point["W"].T + np.diag(point["noise"] ** 2)
    y = np.random.default_rng(0).normal(size=(N, D))
    assert_allclose(
        em.log_likelihood(point), stats.multivariate_normal(point["mu"], cov).logpdf(y).sum()
    )
