"""What NUTS is given must be the user's own posterior: PyMC's logp, with its Jacobians."""

import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose
from pytensor.graph import graph_replace
from scipy import stats
from scipy.special import logsumexp

from pymc_em.graph.freeze import Freezer
from pymc_em.graph.function import Function
from pymc_em.mcmc.marginal import has_graph
from pymc_em.mcmc.modes import with_priors
from pymc_em.mcmc.target import Whitened
from tests.mcmc import small_models as small

CASES = {
    "normal_mixture": {"objective": "mle"},
    "ordered": {"objective": "mle"},
    "bounded": {
        "initvals": {"p": 0.6, "top": 1.5, "low": -2, "sigma": 0.6, "shift": 0},
        "n_starts": 1,
    },
    "covariance": {},
    "nested_labels": {},
    "chain": {"objective": "mle"},
    "random_effects": {"latent": ["b"]},
    "positive_effects": {"latent": ["rate"]},
}


def whitened(model, **options):
    fitted = with_priors(small.fit(model, **options), model)
    with fitted.estimator.working():
        return Whitened.of(fitted)


def points(target, count=3):
    return np.random.default_rng(0).normal(0, 0.7, (count, target.whitening.size))


def pulled_back(logp, coordinates, q):
    """A log-density over other coordinates, as one over `q`."""
    steps = 1e-5 * np.eye(len(q))
    jacobian = [(coordinates(q + step) - coordinates(q - step)) / 2e-5 for step in steps]
    return logp(coordinates(q)) + np.linalg.slogdet(jacobian)[1]


def check_graph(target):
    model = target.graph_model()
    (q,), logp = model.value_vars, Freezer()(model.logp())
    function = Function([q], [logp, pytensor.grad(logp, q)])
    for point in points(target):
        for mine, theirs in zip(function(point), target.density(point)):
            assert_allclose(mine, theirs, rtol=1e-8, atol=1e-8)


SLOW = ("covariance", "bounded", "positive_effects")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES]
)
@pytest.mark.slow
def test_density_is_that_of_pymc(name):
    target = whitened(getattr(small, name)(True), **CASES[name])
    twin = getattr(small, name)(False)
    values = [pytensor.tensor.tensor(shape=rv.type.shape) for rv in twin.free_RVs]
    forward = [
        t.forward(rv, *rv.owner.inputs) if (t := twin.rvs_to_transforms[rv]) else rv
        for rv in twin.free_RVs
    ]
    with small.uncompiled():
        forward = graph_replace(forward, dict(zip(twin.free_RVs, values)))
        transform = pytensor.function(values, forward)
        logp = pytensor.function(twin.value_vars, twin.logp())

    def transformed(q):
        point = target.joint.layout.unpack(target.constrain(q))
        return transform(*(point[rv.name] for rv in twin.free_RVs))

    def flat(q):
        return np.concatenate([value.ravel() for value in transformed(q)])

    qs = points(target)
    theirs = [pulled_back(lambda _, q=q: logp(*transformed(q)), flat, q) for q in qs]
    mine = [target.density(q)[0] for q in qs]
    assert_allclose(np.diff(mine), np.diff(theirs), atol=1e-6)

    step = 1e-5 * qs[1]
    slope = (target.density(qs[0] + step)[0] - target.density(qs[0] - step)[0]) / 2
    assert_allclose(target.density(qs[0])[1] @ step, slope, rtol=1e-5)
    assert has_graph(target.problem) == (name != "chain")
    if name != "chain":
        check_graph(target)


def test_fixed_values_and_weights_give_the_conditional_posterior():
    counts = np.arange(len(small.THREE)) % 3
    fixed = {"w": [np.nan, 0.3, np.nan], "sigma": [np.nan, 0.5, 0.6]}
    model = small.normal_mixture(True, small.THREE, 3)
    target = whitened(model, fixed=fixed, freq_weights=counts)

    def free(q):
        point = target.joint.layout.unpack(target.constrain(q))
        assert point["w"][1] == 0.3
        return np.r_[point["w"][0], point["sigma"][0], point["mu"]]

    def logp(values):
        w, sigma, mu = [values[0], 0.3, 0.7 - values[0]], [values[1], 0.5, 0.6], values[2:]
        rows = logsumexp(stats.norm.logpdf(small.THREE[:, None], mu, sigma), 1, w)
        priors = stats.dirichlet.logpdf(w, [2] * 3) + stats.gamma.logpdf(sigma[0], 4, scale=0.2)
        return counts @ rows + priors + stats.norm.logpdf(mu, 0, 3).sum()

    qs = points(target)
    mine, theirs = [target.density(q)[0] for q in qs], [pulled_back(logp, free, q) for q in qs]
    assert_allclose(np.diff(mine), np.diff(theirs), atol=1e-6)
    check_graph(target)


def test_the_mode_is_at_zero_with_unit_curvature():
    target = whitened(small.normal_mixture(True), objective="mle")
    axes = 1e-3 * np.eye(target.whitening.size)
    hessian = [(target.density(a)[1] - target.density(-a)[1]) / 2e-3 for a in axes]
    assert_allclose(target.density(0 * axes[0])[1], 0, atol=0.02)
    assert_allclose(hessian, -np.eye(len(axes)), atol=1e-3)


@pytest.mark.slow
def test_latents_start_at_their_conditional_posterior():
    target = whitened(small.random_effects())
    point = target.joint.layout.unpack(target.constrain(np.zeros(target.whitening.size)))
    precision = point["tau"] ** -2 + 4 / point["sigma"] ** 2
    total = (
        point["mu"] / point["tau"] ** 2 + np.bincount(small.GROUP, small.Y) / point["sigma"] ** 2
    )
    assert_allclose(point["b"], total / precision, rtol=1e-6)
    assert_allclose(target.whitening.spreads, precision**-0.5, rtol=1e-6)


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.slow
def test_the_latents_of_a_series_are_whitened_by_their_factor(family):
    y = np.random.default_rng(0).poisson(np.exp(3 + np.sin(np.arange(20) / 6) / 2))
    with pm.Model() as model:
        step = pm.LogNormal("step", -3, 0.05)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=pm.Normal.dist(3), shape=20)
        if family == "normal":
            pm.Normal("y", level, 0.3, observed=np.log(y))
        else:
            pm.Poisson("y", pm.math.exp(level), observed=y)
    target = whitened(model)
    axes = 1e-3 * np.eye(target.whitening.size)[1:]
    hessian = np.array([(target.density(a)[1] - target.density(-a)[1]) / 2e-3 for a in axes])
    assert_allclose(hessian[:, 1:], -np.eye(20), atol=0.02)
    check_graph(target)
