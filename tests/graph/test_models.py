"""Models with rare operations and settings, against PyMC's `logp` or a closed form."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.raise_op import assert_op
from scipy import special, stats

import pymc_em
from pymc_em.graph.freeze import Freezer
from pymc_em.graph.function import Function
from tests.graph.operations import scan

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=40), RNG.normal([-3, 3] * 20)
GRID = np.linspace(-9, 9, 50)
CURVE = np.exp(-((GRID + 2) ** 2) / 2)
QUIET = {"random_seed": 0, "progressbar": False}


def sum_of_flags(a):
    x = pm.Data("x", X)
    pm.Normal("y", pt.add(x > -1, x > 0, a[0]), 1, observed=Y)


def whole_powers(a):
    x = np.arange(1200) % 4 + 2.0
    pm.Normal("y", pt.floor(x ** a[2]), 20, observed=np.resize(Y, 1200))


def distinct_values(a):
    pm.Normal("y", pt.unique(a).sum(), 1, observed=Y)


def rounded_weights(a):
    pm.NormalMixture("y", [0.16667, 0.16667, 0.66667], a, 1, observed=Y)


def interpolated_component(a):
    parts = [pm.Interpolated.dist(GRID, CURVE), pm.Normal.dist(a[2], 1)]
    pm.Mixture("y", [0.5, 0.5], parts, observed=Y)


@pytest.mark.parametrize(
    "write", [sum_of_flags, whole_powers, distinct_values, rounded_weights, interpolated_component]
)
def test_likelihood_is_that_of_pymc(write):
    with pm.Model() as model:
        write(pm.Normal("a", shape=3))
    point = {"a": np.array([-3.0, 0.3, 3.0])}
    wanted = model.compile_logp(model.observed_RVs, mode="FAST_COMPILE")(point)
    assert_allclose(pymc_em.EM(model).log_likelihood(point), wanted, 1e-9)


def test_interpolated_prior_of_a_vector():
    with pm.Model():
        mu = pm.Interpolated("mu", GRID, CURVE, shape=2)
        pm.Normal("y", mu, 1, observed=Y.reshape(20, 2))
        found = pymc_em.fit(**QUIET).posterior["mu"].values.ravel()
    trials = np.linspace(-5, 5, 20_001)
    fits = stats.norm.logpdf(Y.reshape(20, 2, 1), trials).sum(0)
    best = trials[np.argmax(fits + np.log(np.interp(trials, GRID, CURVE)), 1)]
    assert_allclose(found, best, atol=2e-3)


def test_a_failed_assertion_rules_the_point_out():
    with pm.Model():
        mu = pm.Normal("mu", 2, 1)
        pm.Normal("y", assert_op(mu, mu > 1), 1, observed=Y)
        em = pymc_em.EM()
    assert em.log_likelihood({"mu": 0.0}) == -np.inf
    assert_allclose(em.log_likelihood({"mu": 2.0}), stats.norm.logpdf(Y, 2).sum())


def mixture():
    w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", [-3, 3], 5)
    pm.NormalMixture("y", w, mu, pm.HalfNormal("sd"), observed=Y.astype("float32"))


def chain():
    moves, mu = pm.Dirichlet("P", 2 * np.ones((2, 2))), pm.Normal("mu", [-3, 3], 5)
    z = pymc_em.MarkovChain("z", P=moves, init=[0.5, 0.5], shape=40)
    pm.Normal("y", mu[z], 1, observed=Y.astype("float32"))


def random_effects():
    effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("sd", 5), shape=2)
    pm.Normal("y", effect[np.arange(40) % 2], 1, observed=Y.astype("float32"))


def recursion():
    level = scan(lambda x, last, w: w * last + x, pm.Data("x", X), pt.zeros(()), pm.Uniform("mu"))
    pm.Normal("y", level, 3, observed=np.cumsum(X / 2).astype("float32"))


@pytest.mark.slow
@pytest.mark.parametrize("write", [mixture, chain, random_effects, recursion])
def test_float32_fits_as_float64_does(write):
    fits = []
    for kind in ("float32", "float64"):
        with pytensor.config.change_flags(floatX=kind), pm.Model():
            write()
            fits.append(pymc_em.fit(**QUIET))
    assert_allclose(*(fit.optimizer_result["objective"].item() for fit in fits), 1e-6)
    assert_allclose(*(np.sort(fit.posterior["mu"].values) for fit in fits), 1e-3, 1e-4)


@pytest.mark.parametrize("with_trend", [False, True])
def test_a_scan_that_reads_each_label_is_a_mixture(with_trend):
    with pm.Model():
        z, mu = pm.Bernoulli("z", 0.3, shape=40), pm.Normal("mu", shape=2)
        if with_trend:
            _, mean = scan(lambda s, t, m: (t + m[1], t / 99 + m[s]), z, [pt.zeros(()), None], mu)
        else:
            mean = scan(lambda s, m: m[s], z, None, mu)
        pm.Normal("y", mean, 1, observed=Y)
        found = pymc_em.EM().log_likelihood({"mu": [-2.0, 3.0]})
    rest = Y - with_trend * 3 * np.arange(40) / 99
    table = stats.norm.logpdf(rest[:, None], [-2, 3]) + np.log([0.7, 0.3])
    assert_allclose(found, special.logsumexp(table, 1).sum())


@pytest.mark.slow
def test_a_gradient_that_jax_lacks_runs_on_the_cpu():
    pytest.importorskip("jax")
    with pm.Model():
        parts = pm.StudentT.dist(pm.Gamma("nu", 2, 0.1), mu=pm.Normal("mu", 0, 5, shape=2))
        pm.Mixture("y", [0.5, 0.5], pm.Censored.dist(parts, None, 3.5), observed=Y.clip(None, 3.5))
        fits = [
            pymc_em.fit(backend=backend, initvals={"nu": 5, "mu": [-3, 3]}, **QUIET)
            for backend in (None, "jax")
        ]
    assert_allclose(*(fit.optimizer_result["objective"].item() for fit in fits))


SHARES = np.array([0.2, 0.5, 0.7])
AT_ONE = {
    "first of Beta": lambda s, y: pm.logp(pm.Beta.dist(s, 2), y),
    "second of Beta": lambda s, y: pm.logp(pm.Beta.dist(2, s), y),
    "Beta by row": lambda s, y: pm.logp(pm.Beta.dist(s * np.r_[1, 2, 1], s), y),
    "Beta at zero": lambda s, y: pm.logp(pm.Beta.dist(np.r_[1, 1, 0] + s * [0, 0, 1], 2), y - 0.2),
    "Gamma": lambda s, y: pm.logp(pm.Gamma.dist(s, s), y),
    "Weibull": lambda s, y: pm.logp(pm.Weibull.dist(s, s), y),
    "Kumaraswamy": lambda s, y: pm.logp(pm.Kumaraswamy.dist(s, s), y),
    "Dirichlet": lambda s, y: pm.logp(pm.Dirichlet.dist(s * np.ones(3)), y / y.sum()),
}


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("family", AT_ONE)
def test_a_shape_of_exactly_one_keeps_its_gradient(family, known):
    s, y = pt.tensor(shape=()), pt.tensor(shape=(3,))
    logp = Freezer()(AT_ONE[family](s, pt.as_tensor(SHARES) if known else y).sum())
    function = Function([s, y], [logp, pt.grad(logp, s)])
    values, gradients = function(1 + np.array([-1e-6, 0, 1e-6]), SHARES)
    assert_allclose(gradients[1], (values[2] - values[0]) / 2e-6, 1e-6)


def test_a_beta_started_at_one_moves_on():
    y = stats.beta(0.88, 2).ppf(np.linspace(0.01, 0.99, 50))
    with pm.Model() as model:
        pm.Beta("y", pm.HalfNormal("s"), 2, observed=y)
    idata = pymc_em.fit(model, objective="mle", initvals={"s": 1.0}, **QUIET)
    assert_allclose(idata.posterior["s"], stats.beta.fit(y, fb=2, floc=0, fscale=1)[0], 1e-3)
