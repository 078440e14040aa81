"""Models that take their shapes from `pm.Data`, with data and a start for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pymc_em
from pymc_em.model.markov_chain import MarkovChain

QUIET = {"progressbar": False, "random_seed": 0}
STEPS = {"max_iter": 3, "tol": 0, "accelerate": False, **QUIET}
START = {"w": [0.4, 0.6], "mu": [-1.0, 2.0], "sigma": [1.5, 0.8]}


@dataclass(frozen=True, eq=False)
class Case:
    build: Callable[..., pm.Model]
    data: dict
    few: dict
    start: dict

    @cached_property
    def em(self):
        """In memory, on one thread."""
        return pymc_em.EM(self.build(**self.data), executor=1)

    @cached_property
    def stepped(self):
        return self.em.fit(initvals=self.start, **STEPS)

    @cached_property
    def fitted(self):
        return self.em.fit(**QUIET)

    def in_blocks(self, data=None, **options):
        em = pymc_em.EM(self.build(**self.few), data=data or self.data, **options)
        assert em._estimator.analysis.in_blocks
        return em


def components():
    w = pm.Dirichlet("w", np.ones(2))
    return w, pm.Normal("mu", 0, 10, shape=2), pm.HalfNormal("sigma", 5, shape=2)


def mixture(y):
    with pm.Model() as model:
        pm.NormalMixture("obs", *components(), observed=pm.Data("y", y, dims="row"), dims="row")
    return model


def grouped(y, g):
    with pm.Model() as model:
        w, mu, sigma = components()
        g = pm.Data("g", g)
        z = pm.Categorical("z", w, shape=g.max() + 1)
        pm.Normal("obs", mu[z[g]], sigma[z[g]], observed=pm.Data("y", y))
    return model


def chains(y, lengths=None):
    with pm.Model() as model:
        w, mu, sigma = components()
        y, P = pm.Data("y", y), pm.Dirichlet("P", np.ones((2, 2)))
        lengths = None if lengths is None else pm.Data("lengths", lengths)
        z = MarkovChain("z", P, w, shape=y.shape, lengths=lengths)
        pm.Normal("obs", mu[z], sigma[z], observed=y)
    return model


def glmm(y, x, g):
    with pm.Model(coords={"group": np.arange(g.max() + 1)}) as model:
        beta, tau = pm.Normal("beta", 0, 5, shape=2), pm.HalfNormal("tau", 2)
        b = pm.Normal("b", 0, tau, dims="group")
        eta = beta[0] + beta[1] * pm.Data("x", x) + b[pm.Data("g", g)]
        pm.Bernoulli("obs", logit_p=eta, observed=pm.Data("y", y))
    return model


def emitted(rng, z):
    return rng.normal(np.array([-2.0, 2.0])[z], np.array([1.0, 0.6])[z])


def first(data, n):
    return {name: values[:n] for name, values in data.items()}


@cache
def case(name):
    rng = np.random.default_rng(1)
    g = np.repeat(np.arange(1500), rng.integers(1, 8, 1500))
    chain_start = START | {"P": [[0.7, 0.3], [0.4, 0.6]]}
    if name == "mixture":
        data = {"y": emitted(rng, 1 * (rng.random(6000) < 0.3))}
        return Case(mixture, data, first(data, 10), START)
    if name == "grouped":
        g = g[(g % 97 != 5)]  # Some groups have no rows.
        data = {"y": emitted(rng, 1 * (rng.random(1500) < 0.3)[g]), "g": g}
        return Case(grouped, data, first(data, 20), START)
    if name == "chains":
        data = {"y": emitted(rng, (rng.random((700, 9)) < 0.2).cumsum(1) % 2)}
        return Case(chains, data, first(data, 3), chain_start)
    if name == "ragged":
        lengths = np.bincount(g)
        y = emitted(rng, (rng.random(len(g)) < 0.2).cumsum() % 2)
        few = {"y": y[: lengths[:4].sum()], "lengths": lengths[:4]}
        return Case(chains, {"y": y, "lengths": lengths}, few, chain_start)
    x = rng.normal(size=len(g))
    odds = np.exp(0.3 + x + rng.normal(0, 0.8, 1500)[g])
    data = {"y": 1 * (rng.random(len(g)) < odds / (1 + odds)), "x": x, "g": g}
    return Case(glmm, data, first(data, 30), {"beta": [0.0, 0.5], "tau": 1.0})


KINDS = ["mixture", "grouped", "chains", "ragged", "glmm"]
SOME_SLOW = [KINDS[0], *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])]
BY_ROW = ["posterior", "latent_posterior", "log_likelihood", "observed_data", "constant_data"]


def assert_same(found, wanted, atol=1e-7, groups=BY_ROW):
    """The same estimate, criteria and per-unit outputs."""
    for name in ("log_likelihood", "objective", "n_units", "n_params", "bic", "icl"):
        a, b = (float(tree["optimizer_result"][name]) for tree in (found, wanted))
        np.testing.assert_allclose(a, b, rtol=atol, err_msg=name)
    assert set(found.children) == set(wanted.children)
    for group in set(groups) & set(wanted.children):
        a, b = (
            tree[group].to_dataset().compute(scheduler="synchronous") for tree in (found, wanted)
        )
        xr.testing.assert_allclose(a.drop_vars(a.coords), b.drop_vars(b.coords), atol=atol, rtol=0)
