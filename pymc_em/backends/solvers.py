"""Solvers that keep a checkpoint, or share their starts among a client's workers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pymc_em.backends.checkpoint import Checkpoint
from pymc_em.backends.snapshot import Snapshot, restore, snapshot
from pymc_em.compute.executor import Executor, on_worker
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.solvers.em import AcceleratedEM, Until
from pymc_em.optimize.solvers.run import Run
from pymc_em.settings import SearchOptions


class WorkerPool:
    """The workers, each with a copy of the objective on which the search runs."""

    def __init__(self, objective: EMObjective, executor: Executor):
        self.executor = executor
        # A solver needs none of the model graph's graphs, which hold all of the data.
        light = replace(
            objective.model_graph, latents=(), sources=(), factors=(), curves=(), deterministics={}
        )
        guide = replace(objective.guide, model_graph=light)
        self.objective = executor.send(replace(objective, model_graph=light, guide=guide))

    def advance(self, solver: AcceleratedEM, starts: np.ndarray, until: Until) -> None:
        client, homes = self.executor.client, self.executor.homes()[: len(starts)]
        groups = [starts[first :: len(homes)] for first in range(len(homes))]
        job = on_worker, _advanced, self.objective, solver.options, until
        futures = [
            client.submit(*job, snapshot(solver, group), pure=False, **home)
            for group, home in zip(groups, homes)
        ]
        for group, future in zip(groups, futures):
            restore(solver, group, future.result(), solver.observe)


def _advanced(
    objective: EMObjective, options: SearchOptions, until: Until, saved: Snapshot
) -> Snapshot:
    starts = np.arange(len(saved["u"]))
    solver = AcceleratedEM(objective, saved["u"], [Run("") for _ in starts], options)
    restore(solver, starts, saved)
    solver.advance(starts, until)
    return snapshot(solver, starts)


class _ManagedSolver(AcceleratedEM):
    checkpoint: Checkpoint | None = None
    pool: WorkerPool | None = None

    def advance(self, starts: np.ndarray, until: Until) -> None:
        if self.pool and len(starts):
            self.pool.advance(self, starts, until)
        else:
            super().advance(starts, until)
        if self.checkpoint:
            self.checkpoint.write_if_due()

    def _try_moves(self, starts: np.ndarray) -> None:
        super()._try_moves(starts)
        if self.checkpoint:
            self.checkpoint.write_if_due()


def choose_solver(
    context: SearchContext, executor: Executor, checkpoint: Checkpoint | None
) -> Callable[..., AcceleratedEM]:
    """What the search is to call in place of `AcceleratedEM`."""
    pool = None
    if executor.client and not context.objective.marginal.traits.distributed:
        pool = WorkerPool(context.objective, executor)

    def make_solver(
        objective: EMObjective, u: np.ndarray, runs: Sequence[Run], *rest: Any
    ) -> AcceleratedEM:
        solver = _ManagedSolver(objective, u, runs, *rest)
        searching = objective is context.objective
        solver.checkpoint, solver.pool = checkpoint, pool if searching else None
        if checkpoint:
            checkpoint.follow(solver, "search" if searching else "finish")
        return solver

    return make_solver if pool or checkpoint else AcceleratedEM
