"""Build shards where they are to stay: in this process, or on the workers of a Dask client."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import numpy as np

from pymc_em.scale.executor import Executor, on_worker
from pymc_em.scale.shards import Block, Shard, ShardedEStep, Shards
from pymc_em.search.landscape import Landscape
from pymc_em.search.terrain import Terrain

LEAST_SHARED_WORK = 2**22
"""A search makes thousands of passes, so each must be this large to repay a trip to the workers."""


@dataclass(frozen=True)
class LocalShards:
    """One shard, whose blocks this machine's threads share."""

    shard: Shard
    description: str

    def call[R](self, method: Callable[..., R], *arguments: Any) -> list[R]:
        return [method(self.shard, *arguments)]


@dataclass(frozen=True)
class WorkerShards:
    """A future shard for each of the workers' threads. Dask builds a lost one again."""

    executor: Executor
    futures: Sequence[Any]
    homes: Sequence[dict[str, Any]]
    description: str

    def call[R](self, method: Callable[..., R], *arguments: Any) -> list[R]:
        client = self.executor.client
        return client.gather(
            [
                client.submit(on_worker, method, shard, *arguments, pure=False, **home)
                for shard, home in zip(self.futures, self.homes)
            ]
        )


def place_blocks(blocks: Sequence[Any], executor: Executor) -> Shards:
    """Compute Dask's delayed `blocks`, and keep them as shards."""
    import dask

    described = f"in {len(blocks):,} blocks"
    if executor.client is None:
        return LocalShards(Shard(dask.compute(*blocks, scheduler="synchronous")), described)
    homes = executor.homes()[: len(blocks)]
    runs = np.array_split(np.arange(len(blocks)), len(homes))
    futures = [
        executor.compute(dask.delayed(Shard)([blocks[i] for i in run]), **home)
        for run, home in zip(runs, homes)
    ]
    return WorkerShards(executor, futures, homes, f"{described} on Dask's workers")


def on_workers(terrain: Terrain, executor: Executor) -> Terrain:
    """The terrain with its passes over all of the data on the workers, if those are large."""
    whole = terrain.whole or terrain.landscape
    if isinstance(whole.e_step, ShardedEStep) or len(whole.problem.units) < 2:
        return terrain
    if whole is not terrain.landscape:
        return replace(terrain, whole=_sharded(whole, executor))
    if whole.work < LEAST_SHARED_WORK:
        return terrain
    return replace(terrain, landscape=_sharded(whole, executor), whole=None)


def with_e_step(landscape: Landscape, e_step: ShardedEStep, guide: Landscape) -> Landscape:
    """The landscape as `e_step` sees it, with the M-step of `guide`."""
    changed = replace(landscape, guide=guide)
    vars(changed)["e_step"] = e_step
    return changed


def _sharded(landscape: Landscape, executor: Executor) -> Landscape:
    import dask

    problem = landscape.problem
    rows = sum(np.bincount(units, minlength=len(problem.units)) for units in problem.units.of_rows)
    ends = np.cumsum(rows)
    numbers = (ends - rows / 2) * len(executor.homes()) // ends[-1]
    parts = (problem.subset(np.flatnonzero(numbers == number)) for number in np.unique(numbers))
    blocks = [
        dask.delayed(on_worker)(_unpacked, cloudpickle.dumps((part, landscape.make_e_step)))
        for part in parts
    ]
    e_step = ShardedEStep(place_blocks(blocks, executor), landscape.e_step)
    return with_e_step(landscape, e_step, landscape.guide or landscape)


def _unpacked(packed: bytes) -> Block:
    return Block(*cloudpickle.loads(packed))
