"""Every way of writing a model gives PyMC's own likelihood, its score, and a fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pymc_em
from tests.idioms import labels, mixtures
from tests.idioms.oracle import FEW, MANY, build, enumerate_labels, some_point

IDIOMS = labels.IDIOMS | mixtures.IDIOMS
pytestmark = pytest.mark.filterwarnings("ignore:SplineWrapper should implement")
STATES = {
    "discrete_uniform": (1, 2),
    "binomial_dose": range(3),
    "abundance": range(3),
    "switchpoint": range(FEW),
    "switchpoint_by_slice": range(FEW),
    "two_switchpoints": range(FEW),
    "switchpoint_in_a_potential": range(FEW),
    "switchpoint_by_repeat": range(FEW),
}


def check_likelihood(model, states=(0, 1), rtol=1e-9):
    em = pymc_em.EM(model, latent=[])
    x = some_point(em)
    point = em.analysis.layout.unpack(x)
    likelihood, joint, means = enumerate_labels(model, point, states)
    e = em.e_step(point)
    assert np.isfinite(joint)
    assert_allclose([em.log_likelihood(point), em.lower_bound(e, point)], [likelihood, joint], rtol)
    for name, mean in means.items():
        probabilities = e.latents[f"{name}_probs"]
        values = probabilities[probabilities.dims[-1]].values
        one_hot = probabilities.shape == mean.shape
        assert_allclose(
            probabilities if one_hot else probabilities.values @ values, mean, atol=1e-6
        )
    check_score(em, x)


@np.errstate(all="ignore")
def check_score(em, x):
    space, e_step, prior = em.analysis.space, em.analysis.e_step, em.analysis.blueprint.prior
    u, x = space.unconstrained(x)[None], x[None]
    score = space.gradient(u, x, e_step.expect(x).q(x)[1] + prior(x)[1])[0]
    up, down = (space.natural(u + step * np.eye(space.size)) for step in (1e-5, -1e-5))
    rise = np.subtract(*(e_step.expect(v).log_likelihood + prior(v)[0] for v in (up, down)))
    assert_allclose(score, rise / 2e-5, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", IDIOMS)
def test_likelihood_and_score_equal_enumeration(name):
    check_likelihood(build(IDIOMS[name], FEW), STATES.get(name, (0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", IDIOMS)
def test_fits_under_both_objectives(name):
    model = build(IDIOMS[name], MANY)
    fits = {
        objective: pymc_em.fit(model, objective=objective, random_seed=0, progressbar=False)
        for objective in ("mle", "map")
    }
    assert all(fit.optimizer_result["success"] for fit in fits.values())
    best, other = (float(fit.optimizer_result["log_likelihood"]) for fit in fits.values())
    assert best + 1e-3 > other
