"""Simulating under whole frequency weights is simulating the copies."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_em
from pymc_em.inference.replicas import Replica
from pymc_em.inference.simulation import Simulator
from pymc_em.model.problem import Problem
from tests import plain

WEIGHTS = np.array([3, 0, 7, 1])
X = np.linspace(-1, 1, 12).reshape(4, 3)


def classes(y, x):
    z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=len(y))
    pm.Bernoulli("y", logit_p=pm.Normal("b", shape=(2, 3))[z] + x, observed=y)


def effects(y, x):
    b = pm.Normal("b", 0, pm.HalfNormal("tau"), shape=(len(y), 1))
    pm.Normal("y", b + pm.Normal("slope") * x, 1, observed=y.astype(float))


def bounded_effects(y, x):
    b = pm.Uniform("b", 0, 2, shape=(len(y), 1))
    pm.Poisson("y", b * pm.math.exp(pm.Normal("slope") * x), observed=y)


def chains(y, x):
    moves = pm.Dirichlet("P", np.ones((2, 2)))
    z = pymc_em.MarkovChain("z", moves, np.array([0.3, 0.7]), shape=y.shape)
    pm.Poisson("y", pm.math.exp(pm.Normal("b", shape=2)[z] + x), observed=y)


def analysed(write, y, x, **options):
    with pm.Model():
        write(y, x)
        return pymc_em.EM(objective="mle", **options)._estimator.analysis


@pytest.mark.parametrize("write", [classes, effects, bounded_effects, chains])
@np.errstate(all="ignore")
@pytest.mark.slow
def test_a_replicate_has_the_likelihood_of_its_copies(write):
    analysis = analysed(write, (X > 0).astype(int), X, freq_weights=WEIGHTS)
    rng, replica = np.random.default_rng(0), Replica.of(analysis)
    x = analysis.space.constrain(rng.normal(size=(1, analysis.space.size)))
    simulator = Simulator.of(analysis, x[0])
    draws = [simulator(rng) for _ in range(WEIGHTS.max())]
    rows = np.repeat(np.arange(4), WEIGHTS)
    y = np.array([draws[copy]["y"][row] for row in range(4) for copy in range(WEIGHTS[row])])
    found = replica(replica.copies.deal(draws))
    found = (analysis.whole.on_problem(found) if isinstance(found, Problem) else found).values(x)
    assert_allclose(found, analysed(write, y, X[rows]).whole.values(x), atol=1e-4)


@pytest.mark.slow
def test_the_parametric_bootstrap_has_the_spread_of_the_copies():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0, 1])
    idata = plain.fit(model, freq_weights=[60, 40])
    options = {"method": "parametric", "random_seed": 0, "progressbar": False}
    p = pymc_em.bootstrap(idata, 50, model, **options).posterior["p"].values
    assert_allclose(100 * p, np.round(100 * p), atol=0.05)
    assert_allclose(p.std(), (0.4 * 0.6 / 100) ** 0.5, rtol=0.3)


@pytest.mark.slow
def test_the_test_of_a_table_of_counts():
    y, weights = np.arange(9), np.array([20, 12, 4, 2, 3, 5, 6, 5, 3])
    options = {"draws": 3, "n_starts": 2, "random_seed": 0, "progressbar": False}

    def models(y):
        with pm.Model() as null:
            pm.Poisson("X", pm.HalfFlat("lam"), observed=y)
        with pm.Model() as alternative:
            pm.NegativeBinomial("X", pm.HalfFlat("lam"), pm.HalfFlat("alpha"), observed=y)
        return null, alternative

    table = pymc_em.lr_test(*models(y), freq_weights=weights, **options)
    rows = pymc_em.lr_test(*models(np.repeat(y, weights)), **options)
    assert_allclose(table.statistic, rows.statistic, atol=1e-3)
    assert table.replicates.max() < 10 < table.statistic
    with pytest.raises(ValueError, match="whole numbers"):
        pymc_em.lr_test(*models(y), freq_weights=weights / 2, **options)
    null, alternative = models(y)
    with pytest.raises(ValueError, match="same freq_weights"):
        pymc_em.lr_test(pymc_em.EM(null, freq_weights=weights), alternative, **options)
