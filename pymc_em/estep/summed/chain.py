"""The exact E-step for labels of which some form Markov chains."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from pymc_em.estep.contract import Expectation, Posterior
from pymc_em.estep.summed.chain_sum import ChainSum
from pymc_em.estep.summed.enumerated import UNSEEDED
from pymc_em.estep.summed.posteriors import by_unit, label_entropy, label_summaries, term_fit
from pymc_em.estep.summed.summation import Summation, Summed
from pymc_em.passes.deferred import deferred
from pymc_em.passes.term_pass import GeneralPass, choose_pass
from pymc_em.structure.problem import Problem

RULED_OUT = -1e9
"""Against seeds: no run of them, however long, may outweigh one move that is impossible."""


class ChainEStep:
    """Forward-backward, with any other labels summed out before or after it."""

    def __init__(self, problem: Problem, tuned: bool = True):
        self.problem, self.summation = problem, Summation(problem.plan)
        make = choose_pass if tuned else GeneralPass
        self.passes = [make(problem.layout, term) for term in problem.terms]
        self.pooled = [i for i, t in enumerate(problem.terms) if t.kind != "data" and not t.columns]
        ways = [
            f"{term.name}: {way.description}"
            for term, way in zip(problem.terms, self.passes)
            if term.kind == "data"
        ]
        self.description = f"forward-backward ({'; '.join(ways)})"

    @cached_property
    def _quickest_passes(self) -> list[Callable[[np.ndarray], tuple]]:
        """The passes, but with a lone polynomial emission left to the recursion itself."""
        passes: list[Callable] = list(self.passes)
        step, *others = self.summation.steps
        if isinstance(step, ChainSum) and not others:
            if (table := step.lone_table(self.pooled)) is not None:
                passes[table] = deferred(self.passes[table])
        return passes

    def expect(self, x: np.ndarray, hard: bool = False) -> Expectation:
        tables, summaries = zip(*(way(x) for way in self._quickest_passes))
        summed = self.summation(tables, self.problem.units.weights, hard, pooled=self.pooled)
        return _expectation(summed, summaries)

    def seeded(self, x: np.ndarray, probabilities: Mapping[str, np.ndarray]) -> Expectation:
        tables, summaries = zip(*(way(x) for way in self.passes))
        summed = seeded_sum(self.summation, tables, self.problem, probabilities, self.pooled)
        return _expectation(summed, summaries)

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        problem, ones = self.problem, np.broadcast_to(1.0, len(self.problem.units))
        tables = [GeneralPass(problem.layout, term)(x[None])[0] for term in problem.terms]
        summed = soft = self.summation(tables, ones, pooled=self.pooled)
        heights = by_unit(soft, len(ones))
        paths = self.summation.paths(tables, soft, self.pooled)
        if hard:
            summed = self.summation(tables, ones, True, pooled=self.pooled)
        probabilities = {name: p[0] for name, p in self.summation.marginals(summed).items()}
        summaries = label_summaries(problem.labels, probabilities, paths, hard)
        fits = [
            term_fit(problem.layout, term, x, tables[number], summed.weights[number])
            for number, term in enumerate(problem.terms)
            if term.kind == "data"
        ]
        entropy = self._entropy(tables, soft, heights)
        return Posterior(heights, probabilities, summaries, fits, entropy)

    def _entropy(self, tables: list[np.ndarray], summed: Summed, heights: np.ndarray) -> float:
        weights = self.problem.units.weights
        if (weights != 1).any():  # Pooled tables have no rows left to weigh afterwards.
            summed = self.summation(tables, weights, pooled=self.pooled)
        used = (summed.weights[number] for number in range(len(tables)))
        return label_entropy(weights, heights, tables, used)


def seeded_sum(
    summation: Summation,
    tables: Sequence[np.ndarray],
    problem: Problem,
    probabilities: Mapping[str, np.ndarray],
    pooled: Collection[int] = (),
) -> Summed:
    """The sum in which seeds stand in for the tables, which say only what is possible."""
    possible = [np.where(table > -np.inf, 0.0, RULED_OUT) for table in tables]
    bias = {name: np.log(seed + UNSEEDED) for name, seed in probabilities.items()}
    return summation(possible, problem.units.weights, False, bias, pooled)


def _expectation(summed: Summed, summaries: tuple) -> Expectation:
    shares = [summarise(summed.weights[i]) for i, summarise in enumerate(summaries)]
    return Expectation(summed.log_likelihood, shares)
