"""The M-step's shortcuts: the gradient in some coordinates alone, and links found by groups."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_em


@pytest.mark.parametrize("batch_elements", [2**18, 100])
def test_for_each_parameter(batch_elements, limits):
    limits(row_batch_entries=batch_elements)
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        w, top = pm.Dirichlet("w", np.ones(2)), pm.HalfNormal("top", 3)
        sigma = pm.Uniform("sigma", 0, top, shape=2)  # Its transform reads another parameter.
        pm.NormalMixture("y", w, pm.Normal("mu", shape=2), sigma, observed=rng.normal(size=50))
    em = pymc_em.EM(model)
    with em._estimator.working():
        objective = em._estimator.analysis.objective
    space = objective.space
    u = rng.normal(size=(5, 3, space.size))
    q = objective.evaluate(space.constrain(u[0]))[0]
    whole = q(u).gradient
    for block in space.blocks.values():
        own = np.arange(space.size)[block]
        assert_allclose(q.grads(u, own)[..., own], whole[..., own], rtol=1e-12)


def test_blocks_that_only_neighbours_link():
    y = np.random.default_rng(0).normal(size=(4, 49))
    with pm.Model() as model:
        level = pm.Flat("level", shape=(4, 50))
        pm.Normal("y", level[:, 1:] + 2 * level[:, :-1], observed=y)
    em = pymc_em.EM(model, latent=[])
    with em._estimator.working():
        (blocks,) = em._estimator.analysis.objective.m_step.newton.blocks
    assert blocks.tolist() == np.arange(200).reshape(4, 50).tolist()
