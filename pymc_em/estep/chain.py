"""The exact E-step for labels of which some form Markov chains."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np

from pymc_em.estep.chain_sum import ChainSum
from pymc_em.estep.contract import Expectation, Posterior, TermFit
from pymc_em.estep.enumerated import UNSEEDED
from pymc_em.estep.summation import Summation, Summed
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
        possible = [np.where(table > -np.inf, 0.0, RULED_OUT) for table in tables]
        bias = {name: np.log(seed + UNSEEDED) for name, seed in probabilities.items()}
        weights = self.problem.units.weights
        return _expectation(self.summation(possible, weights, False, bias, self.pooled), summaries)

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        problem, ones = self.problem, np.broadcast_to(1.0, len(self.problem.units))
        tables = [GeneralPass(problem.layout, term)(x[None])[0] for term in problem.terms]
        summed = soft = self.summation(tables, ones, pooled=self.pooled)
        by_unit = sum(np.bincount(units, rows[0], len(ones)) for rows, units in soft.final)
        paths = self.summation.paths(tables, soft, self.pooled)
        if hard:
            summed = self.summation(tables, ones, True, pooled=self.pooled)
        probabilities = {name: p[0] for name, p in self.summation.marginals(summed).items()}
        summaries = {}
        for label in problem.labels:
            found = summaries[label.name] = paths.get(label.name, {})
            if hard or not found:
                found["mode"] = probabilities[label.name].argmax(1)
            found["mode"] = np.asarray(label.states)[found["mode"]]
        fits = []
        for number, term in enumerate(problem.terms):
            if term.kind == "data":
                elements = tables[number][0]
                if term.graph.elements.ndim > 2:
                    values = [problem.layout.value(x, p.name) for p in term.graph.parameters]
                    (elements,) = term.graph.by_element(*values, *term.columns)
                fits.append(TermFit(term, summed.weights[number][0], elements))
        entropy = self._entropy(tables, soft, np.asarray(by_unit))
        return Posterior(np.asarray(by_unit), probabilities, summaries, fits, entropy)

    def _entropy(self, tables: list[np.ndarray], summed: Summed, by_unit: np.ndarray) -> float:
        """The log-likelihood less Q."""
        weights = self.problem.units.weights
        if (weights != 1).any():
            summed = self.summation(tables, weights, pooled=self.pooled)
        entropy = weights[weights > 0] @ by_unit[weights > 0]
        for number, table in enumerate(tables):
            used = summed.weights[number]
            entropy -= np.where(used > 0, used * table, 0).sum()
        return max(float(entropy), 0.0)


def _expectation(summed: Summed, summaries: tuple) -> Expectation:
    shares = [summarise(summed.weights[i]) for i, summarise in enumerate(summaries)]
    return Expectation(summed.log_likelihood, shares)
