"""The exact E-step for labels: every state of every unit."""

from collections.abc import Mapping

import numpy as np

from pymc_em.estep.contract import Expectation, Posterior, TermFit
from pymc_em.estep.summation import Summation
from pymc_em.passes.term_pass import GeneralPass, choose_pass
from pymc_em.structure.problem import Problem

UNSEEDED = 1e-80
"""The seed of a state that was given none, which decides only if all others are ruled out."""


class EnumeratedEStep:
    """Sums the labels out exactly. With no latent at all, it gives the likelihood itself."""

    def __init__(self, problem: Problem, tuned: bool = True):
        self.problem, self.summation = problem, Summation(problem.plan)
        make = choose_pass if tuned else GeneralPass
        self.passes = [make(problem.layout, term) for term in problem.terms]
        ways = [
            f"{term.name}: {way.description}"
            for term, way in zip(problem.terms, self.passes)
            if term.kind == "data"
        ]
        method = "exact sum over the labels" if problem.labels else "none needed"
        self.description = f"{method} ({'; '.join(ways)})"

    def expect(self, x: np.ndarray, hard: bool = False) -> Expectation:
        tables, summaries = zip(*(way(x) for way in self.passes))
        summed = self.summation(tables, self.problem.units.weights, hard)
        return self._expectation(summed.log_likelihood, summed.weights, summaries)

    def seeded(self, x: np.ndarray, probabilities: Mapping[str, np.ndarray]) -> Expectation:
        tables, summaries = zip(*(way(x) for way in self.passes))
        possible = [np.where(table > -np.inf, 0.0, -1e3) for table in tables]
        bias = {name: np.log(seed + UNSEEDED) for name, seed in probabilities.items()}
        summed = self.summation(possible, self.problem.units.weights, bias=bias)
        return self._expectation(summed.log_likelihood, summed.weights, summaries)

    def _expectation(self, total: np.ndarray, weights: dict, summaries: tuple) -> Expectation:
        return Expectation(total, [summarise(weights[i]) for i, summarise in enumerate(summaries)])

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        problem, ones = self.problem, np.broadcast_to(1.0, len(self.problem.units))
        tables = [GeneralPass(problem.layout, term)(x[None])[0] for term in problem.terms]
        summed = self.summation(tables, ones)
        by_unit = sum(np.bincount(units, rows[0], len(ones)) for rows, units in summed.final)
        counted = problem.units.weights > 0
        entropy = float(problem.units.weights[counted] @ np.asarray(by_unit)[counted])
        for number, table in enumerate(tables):
            weights = summed.weights[number][0] * problem.row_weights(number)
            entropy -= np.where(weights > 0, weights * table[0], 0).sum()
        if hard:
            summed = self.summation(tables, ones, hard=True)
        probabilities = {name: p[0] for name, p in self.summation.marginals(summed).items()}
        modes = {
            v.name: {"mode": v.states[probabilities[v.name].argmax(1)]} for v in problem.labels
        }  # type: ignore[index]
        fits = []
        for number, term in enumerate(problem.terms):
            if term.kind == "data":
                elements = tables[number][0]
                if term.graph.elements.ndim > 2:
                    values = [problem.layout.value(x, p.name) for p in term.graph.parameters]
                    (elements,) = term.graph.by_element(*values, *term.columns)
                fits.append(TermFit(term, summed.weights[number][0], elements))
        return Posterior(np.asarray(by_unit), probabilities, modes, fits, max(entropy, 0.0))
