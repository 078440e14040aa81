"""An E-step over blocks of units, whose log-likelihoods and shares of Q add.

A *shard* is the blocks that one worker holds. It keeps its statistics, and answers with a number
and a gradient for each point, so what travels does not grow with the rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from pymc_em.estep.contract import EStep, Expectation, MakeEStep, Posterior, Share
from pymc_em.passes.rows import merged
from pymc_em.results.spans import tally
from pymc_em.scale.stowage import Stowage, heap_bytes
from pymc_em.structure.problem import Problem
from pymc_em.threads import in_threads

KEPT_BYTES = 2**27
"""The weights by row that a shard keeps for the M-step. Beyond this, it computes them again."""


class Block:
    """Whole units with their E-step. With a `stowage`, its arrays rest on disk between passes.

    `problem` is None for a block in which no unit has weight.
    """

    def __init__(
        self,
        problem: Problem | None,
        make_e_step: MakeEStep,
        stowage: Stowage | None = None,
        survey: Any = None,
    ):
        self.problem, self.make_e_step = problem, make_e_step
        self.stowage, self.survey = stowage, survey
        if problem:
            with self.opened():
                self.e_step = make_e_step(problem)

    def __reduce__(self) -> tuple:
        return Block, (self.problem, self.make_e_step, self.stowage, self.survey)

    @contextmanager
    def opened(self) -> Iterator[None]:
        yield
        if self.stowage and self.problem:
            self.stowage.stow([self.problem, self.e_step])

    def tally(self, x: np.ndarray) -> tuple[float, float]:
        """The log-likelihood and the labels' entropy."""
        with self.opened():
            return tally(self.problem, self.e_step, x) if self.problem else (0.0, 0.0)

    def sampled_heights(self, x: np.ndarray) -> np.ndarray:
        """The log-likelihood of each cluster that the survey took, as a part of this block."""
        if not (self.problem and self.survey.sampled):
            return np.empty(0)
        units, clusters = self.survey.sampled
        with self.opened():
            posterior = self.make_e_step(self.problem.subset(units)).posterior(x)
        return np.bincount(clusters, posterior.unit_log_likelihood, self.survey.sample.n_clusters)


@dataclass
class _Statistics:
    """What a shard has of the E-step at one point."""

    small: list[Share] = field(default_factory=list)
    """The shares whose size does not depend on the rows."""
    by_row: list[tuple[Block, Expectation | None]] = field(default_factory=list)


class Sums(NamedTuple):
    """For each start, the log-likelihood, and Q with its gradient at the E-step's own point."""

    log_likelihood: np.ndarray
    value: np.ndarray
    slope: np.ndarray


class Shard:
    """Every method is a pure function of its arguments, so Dask may repeat it anywhere."""

    def __init__(self, blocks: Sequence[Block]):
        self.blocks = blocks
        self._latest: dict[tuple[bytes, bool], _Statistics] = {}
        self._room = KEPT_BYTES

    def __reduce__(self) -> tuple:
        return Shard, (self.blocks,)

    def expect(self, x: np.ndarray, hard: bool) -> Sums:
        self._latest, self._room = {}, KEPT_BYTES
        return Sums(*map(np.concatenate, zip(*(self._expect(point, hard)[1] for point in x))))

    def _expect(self, point: np.ndarray, hard: bool) -> tuple[_Statistics, Sums]:
        def visit(block: Block) -> tuple[Expectation | None, Sums | None]:
            with block.opened():
                expectation = block.e_step.expect(point[None], hard)
                if not (size := heap_bytes(expectation)):
                    return expectation, None
                sums = Sums(expectation.log_likelihood, *expectation.q(point[None]))
            self._room -= size
            return (expectation if self._room >= 0 else None), sums

        statistics, parts, height = _Statistics(), [], np.zeros(1)
        blocks = [block for block in self.blocks if block.problem]
        for block, (expectation, sums) in zip(blocks, in_threads(visit, blocks)):
            if sums:
                statistics.by_row.append((block, expectation))
                parts.append(sums)
            elif expectation:
                statistics.small += expectation.shares
                height += expectation.log_likelihood
        statistics.small = merged(statistics.small)
        parts.append(Sums(height, *Expectation(height, statistics.small).q(point[None])))
        self._latest[point.tobytes(), hard] = statistics
        return statistics, Sums(*_added(parts))

    def q(self, origins: np.ndarray, hard: bool, x: np.ndarray) -> list[np.ndarray]:
        """Q and its gradient at `x` (..., start, P), for the E-steps at `origins` (start, P)."""
        value, slope = zip(*(self._q(at, hard, x[..., [i], :]) for i, at in enumerate(origins)))
        return [np.concatenate(value, -1), np.concatenate(slope, -2)]

    def _q(self, origin: np.ndarray, hard: bool, x: np.ndarray) -> list[np.ndarray]:
        statistics = self._latest.get((origin.tobytes(), hard)) or self._expect(origin, hard)[0]

        def visit(kept: tuple[Block, Expectation | None]) -> tuple[np.ndarray, np.ndarray]:
            block, expectation = kept
            with block.opened():
                return (expectation or block.e_step.expect(origin[None], hard)).q(x)

        small = Expectation(np.zeros(1), statistics.small).q(x)
        return _added([small, *in_threads(visit, statistics.by_row)])

    def tallies(self, x: np.ndarray) -> list[tuple[float, float]]:
        return in_threads(lambda block: block.tally(x), self.blocks)

    def sampled_heights(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([block.sampled_heights(x) for block in self.blocks])

    def surveys(self) -> list[Any]:
        return [block.survey for block in self.blocks]


def _added(parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.sum(column, 0) for column in zip(*parts)]


class Shards(Protocol):
    """Shards, wherever they are."""

    @property
    def description(self) -> str: ...

    def call[R](self, method: Callable[..., R], *arguments: Any) -> list[R]:
        """``method(shard, *arguments)`` for each shard, in order."""


@dataclass(frozen=True)
class _ShardedQ:
    """Q, asked of the shards. An M-step begins at the E-step's point, which they have answered."""

    shards: Shards
    origins: np.ndarray
    hard: bool
    sums: Sums

    def take(self, starts: np.ndarray) -> "_ShardedQ":
        sums = Sums(*(part[starts] for part in self.sums))
        return replace(self, origins=self.origins[starts], sums=sums)

    def add_to(self, value: np.ndarray, slope: np.ndarray, x: np.ndarray) -> None:
        found = self.sums[1:]
        if not np.array_equal(x, self.origins):
            found = _added(self.shards.call(Shard.q, self.origins, self.hard, x))  # type: ignore[assignment]
        value += found[0]
        slope += found[1]


class ShardedEStep:
    """The E-step over every shard. What concerns single units is left to `local`."""

    def __init__(self, shards: Shards, local: EStep):
        self.shards, self.local = shards, local
        self.description = f"{local.description}, {shards.description}"
        self.n_nodes, self.error = getattr(local, "n_nodes", 1), getattr(local, "error", None)

    def expect(self, x: np.ndarray, hard: bool = False) -> Expectation:
        sums = Sums(*_added(self.shards.call(Shard.expect, x, hard)))
        return Expectation(sums.log_likelihood, [_ShardedQ(self.shards, x.copy(), hard, sums)])

    def seeded(self, x: np.ndarray, probabilities: Mapping[str, np.ndarray]) -> Expectation:
        return self.local.seeded(x, probabilities)

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        return self.local.posterior(x, hard)
