"""Threads and a two-worker cluster give the result of one thread, even if a worker is killed."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream

import pymc_em
from pymc_em.compute.executor import Executor
from tests.backends.cases import KINDS, QUIET, SOME_SLOW, START, STEPS, assert_same, case, mixture
from tests.plain import with_settings

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # Without a dashboard the scheduler still serves its health page, by default on a fixed port.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    # Soon after a loss, Dask closes the nanny for good if its worker happens to be down again.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, LocalCluster(n_workers=2, scheduler_kwargs=scheduler, **options) as cluster:
        with Client(cluster, set_as_default=False) as client:
            yield client


@pytest.fixture
def client(cluster):
    cluster.wait_for_workers(2, timeout=120)
    return cluster


def kill_a_worker_at(client, when, killed):
    """A callback under which a worker's process dies without notice. Its nanny starts another."""

    def callback(point, objective, iteration):
        if iteration == when and not killed:
            killed.append(min(client.nthreads()))

            def kill(dask_worker):
                if dask_worker.worker_address == killed[0]:
                    dask_worker.process.process.kill()

            client.run(kill, nanny=True)

    return callback


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_threads(kind):
    own = case(kind)
    assert_same(
        with_settings(own.em, executor=3).fit(initvals=own.start, **STEPS), own.stepped, 1e-12
    )


@pytest.mark.parametrize("kind", SOME_SLOW)
@pytest.mark.slow
def test_data_in_memory(kind, client, limits):
    limits(least_distributed_work=0)  # Else these few rows stay whole.
    own = case(kind)
    em = with_settings(own.em, executor=client)
    with get_task_stream(client) as tasks:
        assert_same(em.fit(initvals=own.start, **STEPS), own.stepped)
    assert len({task["worker"] for task in tasks.data}) == 2


@pytest.mark.parametrize("kind", SOME_SLOW)
@pytest.mark.slow
def test_blocks_stay_on_the_workers(kind, client, small_blocks):
    own = case(kind)
    data = {name: da.from_array(values, 900) for name, values in own.data.items()}
    em = own.in_blocks(data, executor=client)
    shards = em._estimator.analysis.shards.futures
    before = client.who_has(shards)
    assert_same(em.fit(initvals=own.start, **STEPS), own.stepped)
    assert client.who_has(shards) == before
    assert len({worker for (worker,) in before.values()}) == 2


@slow
def test_starts_spread_over_the_workers(client):
    model = mixture(case("mixture").data["y"][:500])
    seen = {None: [], client: []}
    with get_task_stream(client) as tasks:
        here, there = (
            pymc_em.fit(model, executor=e, callback=lambda *a, e=e: seen[e].append(a[1]), **QUIET)
            for e in seen
        )
    assert len({task["worker"] for task in tasks.data}) == 2
    assert_same(there, here, 1e-6)
    paths = (fit["optimizer_result"]["start_objective"] for fit in (here, there))
    np.testing.assert_allclose(*paths, atol=1e-4)
    np.testing.assert_allclose(sorted(seen[None])[:20], sorted(seen[client])[:20])


@pytest.mark.slow
def test_map_keeps_the_order(client):
    assert list(Executor.of(client).map(lambda n: n**2, range(7))) == [n**2 for n in range(7)]


@pytest.mark.parametrize("kind", SOME_SLOW)
@pytest.mark.slow
def test_a_killed_worker_changes_nothing(kind, client, small_blocks):
    own, killed = case(kind), []
    em = own.in_blocks(executor=client)
    whole = em.fit(initvals=own.start, **STEPS)
    hit = em.fit(initvals=own.start, callback=kill_a_worker_at(client, 1, killed), **STEPS)
    assert killed[0] not in client.nthreads()
    assert hit["history"].equals(whole["history"])
    assert_same(hit, own.stepped, groups=["posterior"])


@slow
def test_a_default_search_survives_a_killed_worker(client):
    own, killed = case("mixture"), []
    em = with_settings(own.em, executor=client)
    assert_same(em.fit(callback=kill_a_worker_at(client, 0, killed), **QUIET), own.fitted, 1e-5)
    assert killed[0] not in client.nthreads()


@slow
def test_an_array_that_lives_on_the_cluster(client, small_blocks):
    own = case("mixture")
    data = {"y": client.persist(da.from_array(own.data["y"], 900))}
    with pytest.raises(ValueError, match="Pass executor=client"):
        own.in_blocks(data)
    em = own.in_blocks(data, executor=client)
    assert_same(em.fit(initvals=START, **STEPS), own.stepped, groups=["posterior"])


@pytest.mark.slow
def test_lazy_outputs_are_computed_without_a_clash_of_keys(client, small_blocks, caplog):
    own = case("mixture")
    em = own.in_blocks({"y": da.from_array(own.data["y"], 900)}, executor=client)
    probs = em.fit(initvals=own.start, **STEPS)["latent_posterior"]["obs_component_probs"]
    wanted = own.stepped["latent_posterior"]["obs_component_probs"]
    np.testing.assert_allclose(client.compute(probs.data).result(), wanted, atol=1e-7)
    assert "run_spec" not in caplog.text


@pytest.mark.parametrize("executor", [0, -1, True, 1.5, "dask"])
def test_bad_executor(executor):
    with pytest.raises(ValueError, match="executor must be"):
        pymc_em.EM(mixture(np.arange(5.0)), executor=executor)
