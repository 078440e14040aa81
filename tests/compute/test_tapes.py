"""An objective is the same on tapes as in NumPy, with PyTensor's gradient."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymc.distributions import transforms

import pymc_em
from pymc_em.graph.function import Function

Y = np.random.default_rng(0).normal(np.repeat([[0, 0, 1], [4, 2, 1]], 15, 0))


def rotated():
    return pymc_em.gaussian_mixture(Y, 2, "VEV")


def transformed():
    with pm.Model() as model:
        w, top = pm.Dirichlet("w", np.ones(3)), pm.HalfNormal("top", 5)
        mu = pm.Normal("mu", [-1, 0, 1], 5) + pm.ZeroSumNormal("gap", shape=3)
        sigma = pm.Uniform("sigma", 0.1, top + 1, shape=3)
        nu = pm.Gamma("nu", 2, 0.1, default_transform=transforms.log_exp_m1)
        pm.Mixture("y", w, pm.StudentT.dist(nu, mu=mu, sigma=sigma), observed=Y[:, 0])
    return model


def chain():
    with pm.Model() as model:
        stay = pm.Beta("stay", 2, 2, shape=2)
        moves = pt.stack([stay, 1 - stay]).T
        z = pymc_em.MarkovChain("z", moves, pm.Dirichlet("first", np.ones(2)), shape=30)
        pm.Poisson("y", pm.Gamma("rate", 2, 1, shape=2)[z], observed=np.abs(Y[:, 0]).round())
    return model


@pytest.mark.parametrize("build", [rotated, transformed, chain])
def test_the_objective_and_q(build, limits):
    found = []
    for most_steps in (2**15, 0):
        limits(most_tape_steps=most_steps)
        objective = pymc_em.EM(build())._estimator.analysis.whole
        space, rng = objective.space, np.random.default_rng(1)
        u = rng.normal(0, 0.4, (2, 11, space.size))
        q, value, _ = objective.evaluate(x := space.constrain(u[0]))
        found.append([x, value, *q(u)])
        tapes = [space._tape, objective.prior._tape, *(term.rows.tape for term in q.q.terms)]
        assert all(bool(tape) == bool(most_steps) for tape in tapes)
    for on_tapes, in_numpy in zip(*found):
        assert_allclose(on_tapes, in_numpy, rtol=1e-9, atol=1e-9)


def test_a_tape_survives_a_pickle_and_refuses_a_short_point():
    x = pt.tensor(dtype="float64", shape=(2,))
    tape = cloudpickle.loads(cloudpickle.dumps(Function([x], [x**2]).tape([np.array([2, 0])])))
    assert_array_equal(tape(np.array([[3.0, 0, 4]])), [[16, 9]])
    with pytest.raises(ValueError, match="needs 3 values"):
        tape(np.ones(2))
