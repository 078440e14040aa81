"""Run the search under a fit's `executor` and `checkpoint`."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import is_sampled
from pymc_em.scale.checkpoint import Checkpoint
from pymc_em.scale.climbers import choose_climber
from pymc_em.scale.executor import Executor
from pymc_em.scale.placement import on_workers
from pymc_em.search.climbing.climb import Run
from pymc_em.search.conduct import search
from pymc_em.search.outcome import Outcome
from pymc_em.search.terrain import Terrain
from pymc_em.settings import Effort


@dataclass(frozen=True, eq=False)
class Searcher:
    """Searches one analysis. Rows that it sends to the workers stay there for later fits."""

    analysis: Analysis
    executor: Executor

    @cached_property
    def _terrain(self) -> Terrain:
        terrain = self.analysis.terrain
        return on_workers(terrain, self.executor) if self.executor.client else terrain

    def search(
        self,
        effort: Effort,
        given: np.ndarray,
        rng: np.random.Generator,
        observe: Callable[[Run], None],
        path: Any,
    ) -> Outcome:
        """The best proper optimum. `path` is the checkpoint's, or None."""
        if is_sampled(self.analysis.e_step):
            # It carries its draws from one call to the next, so it stays in one place.
            if path is not None:
                logging.getLogger("pymc_em").warning("A sampled E-step saves no checkpoint.")
            return search(self.analysis.terrain, effort, given, rng, observe)
        terrain, checkpoint = self._terrain, None
        if path is not None:
            checkpoint = Checkpoint(path, terrain.full, effort, given, rng)
            effort = replace(effort, n_starts=checkpoint.n_starts)
            given, rng = checkpoint.given, checkpoint.rng
        climber = choose_climber(terrain, self.executor, checkpoint)
        outcome = search(terrain, effort, given, rng, observe, climber)
        if checkpoint:
            checkpoint.write()
        return outcome
