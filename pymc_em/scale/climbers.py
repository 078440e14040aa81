"""Climbs that keep a checkpoint, or share their starts among a client's workers."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_em.scale.checkpoint import Checkpoint
from pymc_em.scale.executor import Executor, on_worker
from pymc_em.scale.placement import is_on_workers
from pymc_em.scale.snapshot import Snapshot, restore, snapshot
from pymc_em.search.climbing.climb import Climb, Run
from pymc_em.search.landscape import Landscape
from pymc_em.search.terrain import Terrain
from pymc_em.settings import Effort


class Crew:
    """The workers, each with a copy of the landscape on which the search runs."""

    def __init__(self, landscape: Landscape, executor: Executor):
        self.executor = executor
        light = copy(landscape)
        # A climb needs none of the blueprint's graphs, which hold all of the data.
        blueprint = replace(
            landscape.blueprint, latents=(), sources=(), factors=(), deterministics={}
        )
        light.m_step  # noqa: B018 (chosen here, so that every worker has the same)
        vars(light).update(blueprint=blueprint, guide=None)
        self.landscape = executor.send(light)

    def advance(self, climb: Climb, starts: np.ndarray, tol: float, max_iter: int) -> None:
        client, homes = self.executor.client, self.executor.homes()[: len(starts)]
        groups = [starts[first :: len(homes)] for first in range(len(homes))]
        job = on_worker, _advanced, self.landscape, climb.effort, tol, max_iter
        futures = [
            client.submit(*job, snapshot(climb, group), pure=False, **home)
            for group, home in zip(groups, homes)
        ]
        for group, future in zip(groups, futures):
            restore(climb, group, future.result(), climb.observe)


def _advanced(
    landscape: Landscape, effort: Effort, tol: float, max_iter: int, saved: Snapshot
) -> Snapshot:
    starts = np.arange(len(saved["u"]))
    climb = Climb(landscape, saved["u"], [Run("") for _ in starts], effort)
    restore(climb, starts, saved)
    climb.advance(starts, tol, max_iter)
    return snapshot(climb, starts)


class _ManagedClimb(Climb):
    checkpoint: Checkpoint | None = None
    crew: Crew | None = None

    def advance(self, starts: np.ndarray, tol: float, max_iter: int) -> None:
        if self.crew and len(starts):
            self.crew.advance(self, starts, tol, max_iter)
        else:
            super().advance(starts, tol, max_iter)
        if self.checkpoint:
            self.checkpoint.write_if_due()

    def _try_moves(self, starts: np.ndarray, tol: float) -> None:
        super()._try_moves(starts, tol)
        if self.checkpoint:
            self.checkpoint.write_if_due()


def choose_climber(
    terrain: Terrain, executor: Executor, checkpoint: Checkpoint | None
) -> Callable[..., Climb]:
    """What the search is to call in place of `Climb`."""
    crew = None
    if executor.client and not is_on_workers(terrain.landscape.e_step):
        crew = Crew(terrain.landscape, executor)

    def climber(landscape: Landscape, u: np.ndarray, runs: Sequence[Run], *rest: Any) -> Climb:
        climb, searching = _ManagedClimb(landscape, u, runs, *rest), landscape is terrain.landscape
        climb.checkpoint, climb.crew = checkpoint, crew if searching else None
        if checkpoint:
            checkpoint.follow(climb, "search" if searching else "finish")
        return climb

    return climber if crew or checkpoint else Climb
