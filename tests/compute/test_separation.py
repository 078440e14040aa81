"""Wide rows as products of data and parameters, against the graph on every row."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.mixture import GaussianMixture

from pymc_em.compute.terms.separation import separated
from tests.compute.comparing import analyse, assert_same_e_step, random_points
from tests.plain import fit, scalar

K, D = 3, 20
pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def labels(n):
    return pm.Categorical("z", pm.Dirichlet("w", np.ones(K)), shape=n)


def real(name):
    return pm.Normal(name, shape=(K, D))


def positive(name):
    return pm.HalfNormal(name, shape=(K, D))


def normal(rng, n):
    z = labels(n)
    pm.Normal("y", real("mu")[z], positive("sd")[z], observed=rng.normal(size=(n, D)))


def normal_far_from_zero(rng, n):
    mean = 1e6 + real("mu")[labels(n)]
    pm.Normal("y", mean, pm.HalfNormal("sd"), observed=rng.normal(1e6, size=(n, D)))


def normal_with_gaps(rng, n):
    y, z = np.where(rng.random((n, D)) < 0.2, np.nan, rng.normal(size=(n, D))), labels(n)
    pm.Normal("y", real("mu")[z], positive("sd")[z], observed=y)


def lines_with_known_errors(rng, n):
    z, x, errors = labels(n), rng.normal(size=(n, 1)), rng.uniform(1, 2, (n, D))
    pm.Normal("y", real("a")[z] + real("b")[z] * x, errors, observed=rng.normal(size=(n, D)))


def exposure(rng, n):
    rate = rng.uniform(1, 9, (n, 1)) * positive("rate")[labels(n)]
    pm.Poisson("y", rate, observed=rng.poisson(3, (n, D)))


def offset(rng, n):
    rate = pt.exp(rng.normal(size=(n, 1)) + real("eta")[labels(n)])
    pm.Poisson("y", rate, observed=rng.poisson(3, (n, D)))


def binomial(rng, n):
    trials = rng.integers(0, 90, (n, D))
    pm.Binomial("y", trials, logit_p=real("eta")[labels(n)], observed=rng.binomial(trials, 0.1))


def multinomial(rng, n):
    totals, p = rng.integers(1, 30, n), pm.Dirichlet("p", np.ones((K, D)))
    pm.Multinomial("y", totals, p[labels(n)], observed=rng.multinomial(totals, np.ones(D) / D))


def gamma(rng, n):
    z = labels(n)
    pm.Gamma("y", positive("shape")[z], positive("rate")[z], observed=rng.gamma(2, size=(n, D)))


def student(rng, n):
    pm.StudentT("y", 4, mu=real("mu")[labels(n)], observed=rng.normal(size=(n, D)))


def threshold(rng, n):
    mean = pt.switch(rng.normal(size=(n, D)) > pm.Normal("cut"), real("mu")[labels(n)], 0)
    pm.Normal("y", mean, observed=rng.normal(size=(n, D)))


SEPARABLE = [normal, normal_far_from_zero, normal_with_gaps, lines_with_known_errors]
SEPARABLE += [exposure, offset, binomial, multinomial, gamma]


@pytest.mark.parametrize("build", [*SEPARABLE, student, threshold])
@pytest.mark.parametrize("n_rows", [30, pytest.param(1100, marks=pytest.mark.slow)])
def test_the_same_q_as_every_row(build, n_rows):
    em = analyse(build, n_rows)
    problem = em._estimator.analysis.problem
    assert bool(separated(problem.terms[-1])) == (build in SEPARABLE)
    assert_same_e_step(problem, random_points(em, 3), random_points(em, 4, 3)[1:], tolerance=1e-9)


def test_a_probability_of_zero_rules_out_only_the_rows_that_need_it():
    rng = np.random.default_rng(0)
    p, w = rng.dirichlet(np.ones(D - 1), K), np.full(K, 1 / K)
    p = np.array([np.insert(own, state, 0) for state, own in enumerate(p)])
    y = rng.multinomial(10, p[rng.integers(K, size=50)])

    def build(rng):
        pm.Multinomial("y", 10, pm.Dirichlet("p", np.ones((K, D)))[labels(50)], observed=y)

    expected = special.logsumexp(stats.multinomial.logpmf(y[:, None], 10, p), 1, w).sum()
    assert_allclose(analyse(build).log_likelihood({"p": p, "w": w}), expected)


def test_a_wide_diagonal_mixture_has_scikit_learns_optimum():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(size=(K, D))[rng.integers(K, size=90)]) * 10 ** rng.uniform(-2, 2, D)
    with pm.Model() as model:
        z = labels(90)
        pm.Normal("y", real("mu")[z], positive("sd")[z], observed=y)
    settings = {"covariance_type": "diag", "reg_covar": 0, "tol": 1e-10, "random_state": 0}
    peer = GaussianMixture(K, n_init=20, **settings).fit(y / y.std(0))
    expected = 90 * (peer.score(y / y.std(0)) - np.log(y.std(0)).sum())
    assert scalar(fit(model)) == pytest.approx(expected, abs=1e-4)
