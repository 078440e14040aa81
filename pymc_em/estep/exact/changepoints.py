"""A shortcut where many rows read the same labels, and each tells few of their states apart."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from pymc_em.compute.segments import distinct_rows
from pymc_em.compute.terms.cases import CasePass, case_pass, has_cases
from pymc_em.compute.terms.evaluators import choose_pass
from pymc_em.compute.terms.rows import LastingRows
from pymc_em.estep.contract import Marginal, Posterior
from pymc_em.estep.exact.marginal import ExactMarginal, listed, method_name
from pymc_em.estep.exact.per_row import LazyFits


def by_cases(general: Marginal) -> Marginal | None:
    """A shortcut for `general`, if some term has cases."""
    problem, found = general.problem, {}
    for number, term in enumerate(problem.terms if not problem.chains else ()):
        if has_cases(term):
            keys = [problem.units.of_rows[number], *(slot.sites for slot in term.labels)]
            first, groups = distinct_rows(list(map(np.asarray, keys)), term.n_rows)
            if 4 * len(first) <= term.n_rows and (own := case_pass(problem.layout, term, groups)):
                found[number] = first, own
    return ChangepointMarginal(general, found) if found else None


class ChangepointMarginal(ExactMarginal):
    """The terms with a pass come first, with one row for all that read the same sites."""

    def __init__(self, general: Marginal, passes: dict[int, tuple[np.ndarray, CasePass]]):
        super().__init__(problem := general.problem)
        self.general, layout = general, problem.layout
        self.passes = {problem.terms[number]: own for number, (_, own) in passes.items()}
        kept: dict[int, np.ndarray | slice] = {at: first for at, (first, _) in passes.items()}
        kept |= {number: slice(None) for number in range(len(problem.terms)) if number not in kept}
        terms = tuple(problem.terms[number].take(rows) for number, rows in kept.items())
        of_rows = tuple(problem.units.of_rows[number][rows] for number, rows in kept.items())
        self.tabled = replace(problem, terms=terms, units=replace(problem.units, of_rows=of_rows))
        self.others = terms[len(passes) :]
        self.evaluators = [choose_pass(layout, term) for term in self.others]
        self._every_row = [LastingRows(layout, term.graph, term.columns) for term in self.others]
        self.tabulators = [*self.passes.values(), *self.evaluators]

    @property
    def description(self) -> str:
        _ = self.elimination
        ways = {term: f"{own.cover.shape[1]:,} cases" for term, own in self.passes.items()}
        ways |= {term: own.description for term, own in zip(self.others, self.evaluators)}
        return f"{method_name(self.problem)} {listed(ways)}"

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        found = self._posterior(x, hard, [own(x[None])[0] for own in self.passes.values()])[0]
        return replace(found, fits=LazyFits(cache(partial(self.general.posterior, x.copy(), hard))))
