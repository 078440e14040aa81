"""Optima where a link lets some row's probability or rate reach the end of its range."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, optimize, stats

import pymc_em
from tests.plain import fit, scalar

LINKS = {
    "log-binomial": (pm.Bernoulli, stats.bernoulli, np.exp, (-np.inf, 0), (-2, 2.3)),
    "linear probability": (pm.Bernoulli, stats.bernoulli, lambda eta: eta, (0, 1), (0.2, 0.9)),
    "additive rates": (pm.Poisson, stats.poisson, lambda eta: eta, (0, np.inf), (-1, 6)),
}


@pytest.mark.parametrize("origin", [0, 2000])
@pytest.mark.parametrize("link", LINKS)
def test_the_estimate_and_its_errors_are_those_of_the_constrained_problem(link, origin):
    family, peer, inverse, bounds, truth = LINKS[link]
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(300), rng.uniform(size=300)]
    y = peer.rvs(inverse(np.clip(design @ truth, *bounds)), random_state=rng)
    to_raw = np.array([[1, origin], [0, 30]])
    with pm.Model() as model:
        family("y", inverse(design @ to_raw @ pm.Normal("b", 0, 5, shape=2)), observed=y)

    def logp(b):
        return peer.logpmf(y, inverse(np.clip(design @ b, *bounds))).clip(-1e3).sum()

    inside = optimize.LinearConstraint(design, *bounds)
    start = [np.clip(0.5, bounds[0], bounds[1] - 0.5), 0]
    best = optimize.minimize(lambda b: -logp(b) / 300, start, constraints=inside, tol=1e-12).x
    (row,) = np.flatnonzero(np.abs(design @ best - np.c_[list(bounds)]).min(0) < 1e-7)
    step = 1e-3 * linalg.null_space(design[[row]])[:, 0]
    fall = 2 * logp(best) - logp(best + step) - logp(best - step)

    idata = fit(model)
    assert scalar(idata, "success") and scalar(idata, "n_params") == 2
    assert scalar(idata) == pytest.approx(logp(best), abs=1e-4)
    errors = np.abs(np.linalg.solve(to_raw, step)) / np.sqrt(fall)
    assert_allclose(pymc_em.summary(idata, model=model)["se"], errors, rtol=0.01)
