"""One sweep reaches the maximum of a quadratic Q, in few calls however wide or ill-scaled it is."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import pymc_em
from pymc_em.mstep.penalized_q import PenalizedQ


def proposed(model, start, sweeps=1):
    """The M-step, and the point after some of its sweeps with the E-step at `start`."""
    em = pymc_em.EM(model, objective="mle", latent=None if "w" in start else [])
    with em._estimator.working():
        objective, x = (
            em._estimator.analysis.objective,
            em._estimator.analysis.read_point(start)[None],
        )
        space, q = objective.space, objective.evaluate(x).q
        u = space.unconstrain(x)
        for _ in range(sweeps):
            u = objective.m_step.propose(q, u)[1]
    return objective.m_step, space.layout.unpack(space.constrain(u[0]))


@pytest.mark.parametrize("family", ["normal", "poisson", "bernoulli"])
def test_a_unix_time_takes_the_steps_of_a_centred_covariate(family):
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = rng.poisson(np.exp(0.3 + 0.4 * x))
    found = []
    for origin, unit in [(0, 1), (1.7e9, 600)]:
        with pm.Model() as model:
            eta = pm.Flat("a") + pm.Flat("b") * (origin + unit * x)
            if family == "normal":
                pm.Normal("y", eta, observed=y)
            elif family == "poisson":
                pm.Poisson("y", pm.math.exp(eta), observed=y)
            else:
                pm.Bernoulli("y", logit_p=eta, observed=y > 1)
        point = proposed(model, {"a": 0, "b": 0}, 1 if family == "normal" else 5)[1]
        found.append([point["a"] + origin * point["b"], unit * point["b"]])
    assert_allclose(found[1], found[0], atol=1e-5)
    assert found[0][1] > 0.2


def test_a_direction_with_no_curvature_is_left_alone():
    x = np.random.default_rng(0).normal(size=50)
    with pm.Model() as model:
        eta = pm.Flat("a") + pm.Flat("b") * x + pm.Flat("c") * (3 + x)
        pm.Poisson("y", pm.math.exp(eta), observed=np.arange(50) % 4)
    m_step, point = proposed(model, {"a": 0, "b": 0, "c": 0}, 6)
    assert m_step.newton.shear is None
    residuals = np.arange(50) % 4 - np.exp(point["a"] + point["b"] * x + point["c"] * (3 + x))
    assert_allclose([residuals.sum(), residuals @ x], 0, atol=1e-6)
    assert max(map(abs, point.values())) < 20


def test_fixed_effects_and_a_slope_take_two_differences():
    rng, group = np.random.default_rng(0), np.arange(450) % 150
    x, y = rng.normal(group / 30), rng.normal(size=450)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("effect", shape=150)[group] + pm.Flat("slope") * x, observed=y)
    m_step, point = proposed(model, {"effect": np.zeros(150), "slope": 1})
    assert m_step.newton.n_points == 2
    expected = np.linalg.lstsq(np.c_[np.eye(150)[group], x], y)[0]
    assert_allclose(np.append(point["effect"], point["slope"]), expected, atol=1e-7)


def test_the_mean_of_a_multivariate_normal_needs_no_hessian():
    y = np.random.default_rng(0).normal(size=(60, 4)) @ np.tri(4) + [1e3, 0, 5, -2]
    with pm.Model() as model:
        chol = pm.LKJCholeskyCov("chol", n=4, eta=1, sd_dist=pm.HalfNormal.dist(1, shape=4))[0]
        pm.MvNormal("y", pm.Flat("mu", shape=4), chol=chol, observed=y)
    m_step, point = proposed(model, {"mu": np.zeros(4), "chol": np.eye(4)[np.tril_indices(4)]})
    assert m_step.newton is None
    assert_allclose(point["mu"], y.mean(0), rtol=1e-8)
    root = np.linalg.cholesky(np.cov(y.T, bias=True))
    assert_allclose(point["chol"], root[np.tril_indices(4)], rtol=1e-5)


def test_a_small_mixture_calls_q_once_for_each_stage(monkeypatch):
    y = np.random.default_rng(0).normal(np.arange(100) % 2 * 4.0)
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", shape=2)
        pm.NormalMixture("y", w, mu, pm.HalfNormal("sd", shape=2), observed=y)
    em, calls = pymc_em.EM(model, objective="mle"), []
    start = {"w": [0.4, 0.6], "mu": [0.5, 3], "sd": [1.5, 1.2]}
    expected = em.m_step(em.e_step(start))
    for name in ("__call__", "grads"):
        inner = getattr(PenalizedQ, name)
        monkeypatch.setattr(PenalizedQ, name, lambda *a, inner=inner: calls.append(1) or inner(*a))
    with em._estimator.working():
        objective, x = (
            em._estimator.analysis.objective,
            em._estimator.analysis.read_point(start)[None],
        )
        u = objective.m_step.propose(objective.evaluate(x).q, objective.space.unconstrain(x))[1]
    assert len(calls) == 2
    assert_allclose(objective.space.constrain(u[0]), objective.space.layout.pack(expected), 1e-8)


def test_items_that_share_their_cutpoints_take_three_differences():
    y = np.random.default_rng(0).integers(4, size=(300, 12))
    with pm.Model() as model:
        gaps = pm.HalfFlat("gaps", shape=2)
        cutpoints, eta = pm.math.stack([-gaps[0], 0, gaps[1]]), pm.Flat("eta", shape=12)
        pm.OrderedLogistic("y", eta, cutpoints, observed=y, compute_p=False)
    m_step, point = proposed(model, {"gaps": np.ones(2), "eta": np.zeros(12)}, 5)
    assert m_step.newton.n_points == 3

    def log_likelihood(p):
        below = special.expit(np.array([-np.inf, -p[0], 0, p[1], np.inf]) - p[2:, None])
        return np.log(np.diff(below)[np.arange(12), y]).sum()

    score = optimize.approx_fprime(np.r_[point["gaps"], point["eta"]], log_likelihood, 1e-7)
    assert_allclose(score, 0, atol=1e-3)
