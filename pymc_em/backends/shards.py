"""An E-step over blocks of units, whose log-likelihoods and terms of Q add.

A *shard* is the blocks that one worker holds. It keeps its statistics, and answers with a number
and a gradient for each point, so what travels does not grow with the rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_em.backends.spill import SpillStore, has_large_array, heap_bytes
from pymc_em.compute.q import Q, QTerm, RecomputedQ
from pymc_em.compute.terms.rows import merged
from pymc_em.compute.threads import in_threads
from pymc_em.estep.contract import (
    Evaluation,
    MakeMarginal,
    Marginal,
    Wrapper,
)
from pymc_em.limits import LIMITS
from pymc_em.model.problem import Problem
from pymc_em.model.types.term import TermGraph
from pymc_em.results.spans import tally

MOST_KINDS = 64
"""Each graph is compared with at most this many others."""


class Block:
    """Whole units with their E-step. With a `spill_store`, its arrays rest on disk between passes.

    `problem` is None for a block in which no unit has weight.
    """

    def __init__(
        self,
        problem: Problem | None,
        make_marginal: MakeMarginal,
        spill_store: SpillStore | None = None,
        stats: Any = None,
    ):
        self.problem, self.make_marginal = problem, make_marginal
        self.spill_store, self.stats = spill_store, stats
        if problem:
            with self.opened():
                self.e_step = make_marginal(problem)

    def __reduce__(self) -> tuple:
        return Block, (self.problem, self.make_marginal, self.spill_store, self.stats)

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield
        if self.spill_store and self.problem:
            self.spill_store.spill([self.problem, self.e_step])

    def tally(self, x: np.ndarray) -> tuple[float, float]:
        """The log-likelihood and the labels' entropy."""
        with self.opened():
            return tally(self.problem, self.e_step, x) if self.problem else (0.0, 0.0)


@dataclass
class _Statistics:
    """What a shard has of the E-step at one point."""

    small: list[QTerm] = field(default_factory=list)
    """The terms of Q whose size does not depend on the rows."""
    by_row: list[tuple[Block, Evaluation | None]] = field(default_factory=list)


class Sums(NamedTuple):
    """For each start, the log-likelihood, and Q with its gradient at the E-step's own point."""

    log_likelihood: np.ndarray
    value: np.ndarray
    grad: np.ndarray


class Shard:
    """Every method is a pure function of its arguments, so Dask may repeat it anywhere.

    That holds to the last digit: the order of a sum depends neither on which worker read a block,
    nor on what it has since put on disk.
    """

    def __init__(self, blocks: Sequence[Block]):
        self.blocks = blocks
        self._latest: dict[tuple[bytes, bool], _Statistics] = {}
        self._room = LIMITS.shard_kept_bytes
        self._kinds: list[TermGraph] = []
        self._kind_of: dict[TermGraph, TermGraph | None] = {}

    def __reduce__(self) -> tuple:
        return Shard, (self.blocks,)

    def _kind(self, graph: TermGraph) -> TermGraph | None:
        """The first graph that is the same function. Blocks from other workers have copies."""
        if graph not in self._kind_of:
            kind = next((known for known in self._kinds if known.matches(graph)), None)
            if kind is None and len(self._kinds) < MOST_KINDS:
                self._kinds.append(kind := graph)
            self._kind_of[graph] = kind
        return self._kind_of[graph]

    def evaluate(self, x: np.ndarray, hard: bool) -> Sums:
        self._latest, self._room = {}, LIMITS.shard_kept_bytes
        return Sums(*map(np.concatenate, zip(*(self._expect(point, hard)[1] for point in x))))

    def _expect(self, point: np.ndarray, hard: bool) -> tuple[_Statistics, Sums]:
        def visit(block: Block) -> tuple[Evaluation | None, Sums | None]:
            with block.opened():
                evaluation = block.e_step.evaluate(point[None], hard)
                if not has_large_array(evaluation.q):
                    return evaluation, None
                size = heap_bytes(evaluation.q)
                sums = Sums(evaluation.log_likelihood, *evaluation.q(point[None]))
            self._room -= size
            return (evaluation if self._room >= 0 else None), sums

        statistics, parts, logp = _Statistics(), [], np.zeros(1)
        blocks = [block for block in self.blocks if block.problem]
        for block, (evaluation, sums) in zip(blocks, in_threads(visit, blocks)):
            if sums:
                statistics.by_row.append((block, evaluation))
                parts.append(sums)
            elif evaluation:
                statistics.small += evaluation.q.terms
                logp += evaluation.log_likelihood
        statistics.small = merged(statistics.small, self._kind)
        parts.append(Sums(logp, *Q(statistics.small)(point[None])))
        self._latest[point.tobytes(), hard] = statistics
        return statistics, Sums(*_added(parts))

    def q(self, origins: np.ndarray, hard: bool, x: np.ndarray) -> list[np.ndarray]:
        """Q and its gradient at `x` (..., start, P), for the E-steps at `origins` (start, P)."""
        value, grad = zip(*(self._q(at, hard, x[..., [i], :]) for i, at in enumerate(origins)))
        return [np.concatenate(value, -1), np.concatenate(grad, -2)]

    def _q(self, origin: np.ndarray, hard: bool, x: np.ndarray) -> list[np.ndarray]:
        statistics = self._latest.get((origin.tobytes(), hard)) or self._expect(origin, hard)[0]

        def visit(kept: tuple[Block, Evaluation | None]) -> tuple[np.ndarray, np.ndarray]:
            block, evaluation = kept
            with block.opened():
                return (evaluation or block.e_step.evaluate(origin[None], hard)).q(x)

        small = Q(statistics.small)(x)
        return _added([small, *in_threads(visit, statistics.by_row)])

    def tallies(self, x: np.ndarray) -> list[tuple[float, float]]:
        return in_threads(lambda block: block.tally(x), self.blocks)

    def block_stats(self) -> list[Any]:
        return [block.stats for block in self.blocks]


def _added(parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.sum(column, 0) for column in zip(*parts)]


class Shards(Protocol):
    """Shards, wherever they are."""

    @property
    def distributed(self) -> bool: ...

    @property
    def description(self) -> str: ...

    def call[R](self, method: Callable[..., R], *arguments: Any) -> list[R]:
        """``method(shard, *arguments)`` for each shard, in order."""


class ShardedMarginal(Wrapper):
    """The E-step over every shard."""

    def __init__(self, shards: Shards, inner: Marginal):
        super().__init__(inner)
        self.shards, self.traits = shards, replace(inner.traits, distributed=shards.distributed)

    @property
    def description(self) -> str:
        return f"{self.inner.description}, {self.shards.description}"

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        origins = x.copy()
        log_likelihood, *known = _added(self.shards.call(Shard.evaluate, x, hard))

        def q(starts: np.ndarray, x: np.ndarray) -> list[np.ndarray]:
            return _added(self.shards.call(Shard.q, origins[starts], hard, x))

        return Evaluation(
            x, log_likelihood, Q([RecomputedQ(q, np.arange(len(x)), (origins, *known))])
        )
