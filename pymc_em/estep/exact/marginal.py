"""The exact E-step: tabulate each term over the states of its labels, and sum those out."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from pymc_em.compute.q import Q, QTerm
from pymc_em.compute.terms.deferred import deferred
from pymc_em.compute.terms.evaluators import GeneralPass, choose_pass
from pymc_em.compute.terms.rows import LastingRows, Rows
from pymc_em.estep.contract import Evaluation, Marginal, Posterior, Responsibilities, TermFit
from pymc_em.estep.exact.draws import States, draw_states, label_values
from pymc_em.estep.exact.elimination import Summed, VariableElimination
from pymc_em.model.problem import Problem
from pymc_em.model.types.ranges import parts_of
from pymc_em.model.types.term import Term
from pymc_em.model.types.variables import Latent

type Tabulate = Callable[[np.ndarray], tuple[np.ndarray, Callable[[np.ndarray], QTerm]]]
"""From `x` to a table (start, node, row), and the way from weights for it to a term of Q."""


class ExactMarginal(Marginal):
    """Variable elimination, with forward-backward for chains. Without labels, a plain likelihood.

    Without `tuned`, the model's own graph runs on every row.
    """

    def __init__(self, problem: Problem, tuned: bool = True):
        self.problem, self.tuned = problem, tuned
        self.tabled = problem
        """The problem with a term for each table."""

    @cached_property
    def elimination(self) -> VariableElimination:
        return VariableElimination(self.tabled.plan)

    @cached_property
    def evaluators(self) -> list[GeneralPass]:
        make = choose_pass if self.tuned else GeneralPass
        return [make(self.problem.layout, term) for term in self.problem.terms if not term.effects]

    @cached_property
    def _every_row(self) -> list[Rows]:
        terms = (term for term in self.problem.terms if not term.effects)
        return [LastingRows(self.problem.layout, term.graph, term.columns) for term in terms]

    @cached_property
    def tabulators(self) -> Sequence[Tabulate]:
        return self.evaluators

    @cached_property
    def pooled(self) -> list[int]:
        """The tables that are the same in every row, as a chain's transitions mostly are."""
        terms = enumerate(self.problem.terms if self.problem.chains else ())
        return [i for i, term in terms if term.kind != "data" and not term.columns]

    @cached_property
    def _quickest(self) -> list[Tabulate]:
        """The tabulators, but with a lone polynomial emission left to the recursion itself."""
        lone = self.elimination.lone_emission(self.pooled) if self.tabled is self.problem else None
        tabulators = list(self.tabulators)
        if lone is not None:
            tabulators[lone] = deferred(self.evaluators[lone])  # type: ignore[assignment]
        return tabulators

    @property
    def description(self) -> str:
        _ = self.elimination
        pairs = zip(self.problem.terms, self.evaluators)
        return f"{method_name(self.problem)} {listed({t: e.description for t, e in pairs})}"

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        tables, to_q = zip(*(tabulate(x) for tabulate in self._quickest))
        summed = self.elimination(tables, self.problem.units.weights, hard, pooled=self.pooled)
        return Evaluation(x, summed.log_likelihood, _q(summed, to_q))

    def q_given(self, x: np.ndarray, responsibilities: Responsibilities) -> Q:
        tables, to_q = zip(*(tabulate(x) for tabulate in self.tabulators))
        weights = self.problem.units.weights
        return _q(self.elimination.given(tables, weights, responsibilities, self.pooled), to_q)

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        return self._posterior(x, hard, [])[0]

    def unit_log_likelihoods(self, x: np.ndarray) -> np.ndarray:
        ones = np.broadcast_to(1.0, len(self.problem.units))
        tables = [tabulate(x)[0] for tabulate in self.tabulators]
        return _by_unit(self.elimination(tables, ones, pooled=self.pooled), len(x), len(ones))

    def draw(
        self, x: np.ndarray, count: int, rng: np.random.Generator, hard: bool = False
    ) -> dict[str, np.ndarray]:
        return label_values(self.problem.labels, self.draw_states(x[None], count, rng, hard))

    def draw_states(
        self, x: np.ndarray, count: int, rng: np.random.Generator, hard: bool = False
    ) -> States:
        """The labels' state numbers (draw, site), at `x` (1 or draw, P)."""
        if not self.problem.labels:
            return {}
        tables = [tabulate(x)[0] for tabulate in self.tabulators]
        summed = self.elimination(tables, np.broadcast_to(1.0, len(self.problem.units)), hard)
        return draw_states(self.elimination, summed, count, rng, hard)

    def _posterior(
        self, x: np.ndarray, hard: bool, tables: list[np.ndarray]
    ) -> tuple[Posterior, Summed]:
        """Given the tables that come before those of the terms without effects."""
        problem, ones = self.tabled, np.broadcast_to(1.0, len(self.problem.units))
        plain = dict(enumerate(problem.terms[len(tables) :], len(tables)))
        tables = tables + [rows.table(x[None]) for rows in self._every_row]
        summed = self.elimination(tables, ones, pooled=self.pooled)
        by_unit = _by_unit(summed, 1, len(ones))[0]
        paths = self.elimination.paths(tables, summed, self.pooled)
        entropy = self._entropy(tables, summed) if problem.labels else 0.0
        if hard:
            summed = self.elimination(tables, ones, True, pooled=self.pooled)
        probabilities = {name: p[0] for name, p in self.elimination.marginals(summed).items()}
        summaries = label_summaries(problem.labels, probabilities, paths, hard)
        fits = [
            self._term_fit(term, x, tables[number][0], summed.weights[number][0])
            for number, term in plain.items()
            if term.kind == "data"
        ]
        return Posterior(by_unit, probabilities, summaries, fits, entropy), summed

    def _term_fit(
        self, term: Term, x: np.ndarray, table: np.ndarray, weights: np.ndarray
    ) -> TermFit:
        if term.graph.elements.ndim > 2:  # A row has several draws, which its table adds up.
            values = [self.problem.layout.value(x, p.name) for p in term.graph.parameters]
            (table,) = term.graph.by_element(*values, *term.columns)
        return TermFit(term, weights, table)

    def _entropy(self, tables: list[np.ndarray], summed: Summed) -> float:
        """The log-likelihood less Q, from the sum in which every unit has a weight of one."""
        if ((weights := self.problem.units.weights) != 1).any():
            summed = self.elimination(tables, weights, pooled=self.pooled)
        parts = [(-weights[units], rows) for rows, units in summed.final]
        parts += [(summed.weights[number], table) for number, table in enumerate(tables)]
        return max(-sum(_weighted_sum(*part) for part in parts), 0.0)


def _weighted_sum(weights: np.ndarray, logps: np.ndarray) -> float:
    if np.isfinite(total := np.vecdot(*np.broadcast_arrays(weights, logps)).sum()):
        return float(total)
    return float(np.where(weights != 0, weights * logps, 0).sum())


def _by_unit(summed: Summed, n_starts: int, n_units: int) -> np.ndarray:
    total = np.zeros((n_starts, n_units))
    for rows, units in summed.final:
        for own, start in zip(total, np.broadcast_to(rows, (n_starts, rows.shape[-1]))):
            own += np.bincount(units, start, n_units)
    return total


def _q(summed: Summed, to_q: Sequence[Callable[[np.ndarray], QTerm]]) -> Q:
    return Q([weigh(summed.weights[number]) for number, weigh in enumerate(to_q)])


def method_name(problem: Problem) -> str:
    """The exact E-step of a problem, in words."""
    plain = "exact sum over the labels" if problem.labels else "none needed"
    return "forward-backward" if problem.chains else plain


def listed(descriptions: Mapping[Term, str]) -> str:
    """How each data term is evaluated, in parentheses."""
    return (
        f"({'; '.join(f'{t.name}: {way}' for t, way in descriptions.items() if t.kind == 'data')})"
    )


def label_summaries(
    labels: Sequence[Latent],
    probabilities: Mapping[str, np.ndarray],
    paths: Mapping[str, dict[str, np.ndarray]],
    hard: bool = False,
) -> dict[str, dict[str, np.ndarray]]:
    """Each label's "mode" as a value, not as a state's number, beside the rest of its path."""
    summaries = {}
    for label in labels:
        found = summaries[label.name] = dict(paths.get(label.name, {}))
        states, own = np.asarray(label.states), probabilities[label.name]
        if found and not hard:
            found["mode"] = states[found["mode"]]
            continue
        found["mode"] = np.empty(len(own), states.dtype)
        # In parts, because `argmax` copies a table whose states are not adjacent.
        for part in parts_of(len(own), 2**17 // len(states) + 1):
            found["mode"][part] = states[own[part].argmax(1)]
    return summaries
