"""One seed gives one result, wherever the work runs."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from distributed import Client
from joblib.externals.loky import get_reusable_executor
from numpy.testing import assert_allclose, assert_array_equal

import pymc_em
from pymc_em.compute import executor
from pymc_em.inference.simulation import Simulator
from tests import plain
from tests.reference import hard_inputs

QUIET = {"random_seed": 0, "progressbar": False}
X = hard_inputs.base()["X"][:100]


def build(k):
    return plain.normal_mixture(X, k)


def results(where):
    selection = pymc_em.select(build, [1, 2], "cv", folds=2, n_starts=2, executor=where, **QUIET)
    em = pymc_em.EM(build(2), executor=where)
    draws = [
        pymc_em.bootstrap(selection.fits[2], 4, em, method=method, **QUIET).posterior.mu.values
        for method in ("units", "parametric")
    ]
    test = pymc_em.lr_test(build(1), em, 4, n_starts=2, **QUIET)
    with pm.Model() as model:
        y = pm.Data("x", X[:25])
        pm.NormalMixture("y", [0.5, 0.5], pm.Flat("mu", shape=2), 0.3, observed=y)
    many = pymc_em.fit_many(model, {"x": X.reshape(4, 25)}, executor=where, **QUIET)
    return selection.table, np.array(draws), test.replicates, many.posterior.mu.values


@pytest.fixture
def here(limits):
    limits(most_batched_sets=2)
    return results(1)


def check(found, expected):
    pd.testing.assert_frame_equal(found[0], expected[0])
    assert_allclose(found[1], expected[1], rtol=1e-12)
    assert_allclose(found[2], expected[2], rtol=1e-9)
    assert_allclose(found[3], expected[3], rtol=1e-9)


@pytest.mark.slow
def test_on_dask_workers(here):
    options = {"processes": False, "threads_per_worker": 2, "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, protocol="tcp", host="127.0.0.1", **options) as client:
        check(results(client), here)


@pytest.mark.slow
def test_in_processes(here, limits):
    limits(seconds_per_process=1e-9)
    try:
        processes = executor.Executor(2).map(lambda _: (sum(range(9**6)), os.getpid()), range(4))
        assert len(set(processes)) > 1
        check(results(2), here)
    finally:
        get_reusable_executor().shutdown()


def given_as_data():
    x = np.random.default_rng(0).normal(size=2000)
    with pm.Model() as model:
        rows = pm.Data("x", x[:10])
        mu = pm.Deterministic("mu", pm.Flat("slope") * rows)
        pm.Normal("y", mu, 1, observed=pm.Data("observed", x[:10]), shape=rows.shape)
    em = pymc_em.EM(model, data={"x": x, "observed": 2 * x})
    return em, em.fit(**QUIET), (x @ x) ** -0.5


def test_data_in_blocks_have_errors_but_no_bootstrap(limits):
    limits(data_block_cells=10_000)
    em, idata, error = given_as_data()
    assert_allclose(pymc_em.summary(idata, em).se["slope"], error, rtol=1e-4)
    assert pymc_em.compute_latents(idata, em).log_likelihood.shape == (2000,)
    assert_allclose(pymc_em.laplace(idata, 500, em, **QUIET).posterior.slope.std(), error, rtol=0.1)
    with pytest.raises(ValueError, match="data="):
        pymc_em.bootstrap(idata, 5, em)


def test_data_that_fit_in_one_block_are_simulated_in_full():
    em, idata, error = given_as_data()
    draws = pymc_em.bootstrap(idata, 8, em, method="parametric", **QUIET)
    assert_allclose(draws.posterior.slope.std(), error, rtol=0.7)


def test_threads_can_share_a_simulator():
    analysis = pymc_em.EM(build(2))._estimator.analysis
    simulator = Simulator.of(analysis, analysis.space.constrain(np.zeros(analysis.space.size)))
    flags, interval = (pytensor.config.cxx, pytensor.config.mode), sys.getswitchinterval()

    def draw(seed):
        return simulator(np.random.default_rng(seed))["X"]

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(draw, range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(found, [draw(seed) for seed in range(200)])
    assert (pytensor.config.cxx, pytensor.config.mode) == flags
