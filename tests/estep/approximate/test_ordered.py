"""Ordered latents, against sums over a grid."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.transforms import Ordered
from scipy import optimize, stats
from scipy.special import expit, logsumexp, softmax

import pymc_em

RATINGS = np.repeat([0, 1, 2], [9, 14, 5])
STEP = 0.02
LOW, GAP = np.meshgrid(np.arange(-4, 4, STEP) + STEP / 2, np.arange(0, 6, STEP) + STEP / 2)


def cutpoints_on_grid(spread):
    shares = np.diff([0 * LOW, expit(LOW), expit(LOW + GAP), 1 + 0 * LOW], axis=0)
    prior = stats.norm.logpdf([LOW, LOW + GAP], 0, spread).sum(0)
    return prior + np.tensordot(np.bincount(RATINGS), np.log(shares), 1) + 2 * np.log(STEP)


@pytest.mark.slow
def test_cutpoints_with_a_free_spread_are_integrated_out():
    with pm.Model():
        cuts = pm.Normal("cuts", 0, pm.HalfNormal("spread"), transform=Ordered(), shape=2)
        pm.OrderedLogistic("y", 0, cuts, observed=RATINGS, compute_p=False)
        idata = pymc_em.fit(objective="mle", n_starts=1, random_seed=0, progressbar=False)
    best = optimize.minimize_scalar(lambda s: -logsumexp(cutpoints_on_grid(s)), bounds=(0.3, 5))
    assert_allclose(idata.posterior["spread"].item(), best.x, rtol=1e-3)
    assert_allclose(idata.optimizer_result["log_likelihood"], -best.fun, atol=1e-3)
    means = (softmax(cutpoints_on_grid(best.x)) * [LOW, LOW + GAP]).sum((1, 2))
    assert_allclose(idata.latent_posterior["cuts_mean"], means, atol=2e-3)


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.slow
def test_ordered_rates_keep_their_bound_and_their_direction(ascending):
    counts = np.array([1, 4])
    with pm.Model():
        order = Ordered(ascending=ascending)
        rates = pm.Exponential("rates", pm.HalfNormal("decay"), transform=order, shape=2)
        pm.Poisson("y", rates, observed=counts)
        found = pymc_em.EM(objective="mle").log_likelihood({"decay": 0.5})
    # Without the order each count is geometric, and each rate has a gamma posterior.
    first, second = counts + 1
    in_order = stats.beta.cdf(0.5, *((first, second) if ascending else (second, first)))
    expected = stats.geom.logpmf(counts + 1, 1 / 3).sum() + np.log(in_order)
    assert_allclose(found, expected, atol=1e-4)
