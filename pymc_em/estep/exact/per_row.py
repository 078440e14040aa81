"""Shortcuts where each row is a unit with labels of its own: counts, or one compiled pass."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from pymc_em.compute.q import Q, SomeStarts
from pymc_em.compute.segments import repeated_rows
from pymc_em.compute.terms.compiling import repays_emitting
from pymc_em.compute.terms.evaluators import MOST_DISTINCT
from pymc_em.compute.terms.fused import FusedPass, LoadedPass
from pymc_em.compute.terms.readings import Reading, choose_reading
from pymc_em.compute.terms.rows import Rows
from pymc_em.compute.terms.sigma_points import at_sigma_points, suits_sigma_points
from pymc_em.estep.contract import (
    Evaluation,
    MakeMarginal,
    Marginal,
    Posterior,
    Responsibilities,
    TermFit,
    Wrapper,
)
from pymc_em.estep.exact.elimination import LEAST_RESPONSIBILITY
from pymc_em.estep.exact.marginal import label_summaries, listed, method_name
from pymc_em.model.problem import Problem
from pymc_em.model.types.term import Term, joint_states
from pymc_em.model.types.variables import Latent

MOST_WASTE = 4
"""If the joint states outnumber a term's nodes by more, summing one label at a time is quicker."""
LEAST_TO_COUNT = 200
"""On fewer rows, a pass takes no less time once repeats are collapsed."""
LEAST_FOR_LAZY_FITS = 10_000


@dataclass(frozen=True)
class Bundle:
    """Terms whose row i is the unit ``units.start + i``, and reads site i of its labels."""

    units: slice
    terms: list[Term]

    @property
    def labels(self) -> list[Latent]:
        widest_first = sorted(self.terms, key=lambda term: -term.n_nodes)
        return list({slot.latent: 0 for term in widest_first for slot in term.labels})

    @property
    def states(self) -> dict[Latent, np.ndarray]:
        """The state of each label at each joint node."""
        return dict(zip(self.labels, joint_states([label.n_states for label in self.labels])))

    @property
    def n_nodes(self) -> int:
        return math.prod(label.n_states for label in self.labels)

    def nodes(self, term: Term) -> np.ndarray:
        """The term's own node at each joint one."""
        nodes, states = np.zeros(self.n_nodes, int), self.states
        for slot in term.labels:
            nodes = nodes * slot.latent.n_states + states[slot.latent]
        return nodes

    def shares(self, given: Responsibilities, n_starts: int, weights: np.ndarray) -> np.ndarray:
        """(start, node, row): the units' `weights` divided as `given`, with no state ruled out."""
        shares = np.ones((n_starts, self.n_nodes, self.terms[0].n_rows))
        for label, states in self.states.items():
            if label.name in given:
                for node, state in enumerate(states):
                    shares[:, node] *= given[label.name][..., state] + LEAST_RESPONSIBILITY
        shares *= weights[..., None, self.units] / shares.sum(1, keepdims=True)
        return shares


def find_bundles(problem: Problem) -> list[Bundle] | None:
    """The problem's terms by the rows that they share; None if some unit spans several rows."""
    bundles: dict[int, Bundle] = {}
    for term, units in zip(problem.terms, problem.units.of_rows):
        first, n_rows = int(units[0]), term.n_rows
        bundle = bundles.setdefault(first, Bundle(slice(first, first + n_rows), []))
        one_each = all(s.latent.size == n_rows and _counts_from(0, s.sites) for s in term.labels)
        if not (one_each and _counts_from(first, units) and bundle.units.stop == first + n_rows):
            return None
        bundle.terms.append(term)
    found = list(bundles.values())
    disjoint = sum(bundle.terms[0].n_rows for bundle in found) == len(problem.units)
    tight = all(b.n_nodes <= MOST_WASTE * max(term.n_nodes for term in b.terms) for b in found)
    return found if disjoint and tight else None


def _counts_from(first: int, numbers: np.ndarray) -> bool:
    ends = numbers[0] == first and numbers[-1] == first + len(numbers) - 1
    return bool(ends and (numbers[1:] > numbers[:-1]).all())


def by_rows(general: Marginal, choose: MakeMarginal) -> Marginal | None:
    """A shortcut for `general` where each row is a unit. `choose` makes the E-step of a subset."""
    problem = general.problem
    n_rows = max(term.n_rows for term in problem.terms)
    if problem.chains or n_rows < LEAST_TO_COUNT or not (bundles := find_bundles(problem)):
        return None
    columns = [column for term in problem.terms for column in term.columns]
    if len(bundles) == 1 and (repeats := repeated_rows(columns, n_rows, MOST_DISTINCT * n_rows)):
        return CountedMarginal(general, choose, *repeats)
    if len(problem.terms) == 1 and not problem.latents and suits_sigma_points(problem.terms[0]):
        return MomentMarginal(general)
    passes = []
    for bundle in bundles if repays_emitting(n_rows) else ():
        chosen = (choose_reading(problem.layout, term) for term in bundle.terms)
        readings = [reading for reading in chosen if isinstance(reading, Reading)]
        if len(readings) < len(bundle.terms):
            return None
        passes.append(FusedPass(problem.layout, readings, list(map(bundle.nodes, bundle.terms))))
    return FusedMarginal(general, bundles, passes) if passes else None


class _ByRows(Wrapper):
    """The fits take several tables over all rows, so they wait for a caller who looks at them."""

    @abstractmethod
    def _without_fits(self, x: np.ndarray, hard: bool) -> Posterior | None: ...

    def posterior(self, x: np.ndarray, hard: bool = False) -> Posterior:
        whole = partial(self.inner.posterior, x.copy(), hard)
        many = len(self.problem.units) >= LEAST_FOR_LAZY_FITS
        if not (many and (found := self._without_fits(x, hard))):
            return whole()
        modes = label_summaries(self.problem.labels, found.probabilities, {})
        return replace(found, summaries=modes, fits=LazyFits(cache(whole)))


@dataclass(frozen=True)
class LazyFits(Sequence[TermFit]):
    """The fits of a posterior that is worked out once they are read."""

    posterior: Callable[[], Posterior]

    def __len__(self) -> int:
        return len(self.posterior().fits)

    def __getitem__(self, index: Any) -> Any:
        return self.posterior().fits[index]


class CountedMarginal(_ByRows):
    """The E-step on the `first` row of each of the rows' `kinds`, weighted by their counts."""

    def __init__(self, inner: Marginal, choose: MakeMarginal, first: np.ndarray, kinds: np.ndarray):
        super().__init__(inner)
        order = np.argsort(first)
        self.kinds = np.argsort(order).astype(np.min_scalar_type(len(first)))[kinds]
        counts = np.bincount(self.kinds, self.problem.units.weights)
        self.counted = choose(self.problem.subset(first[order], counts))

    @property
    def description(self) -> str:
        method, count = method_name(self.problem), len(self.counted.problem.units)
        return f"{method} on {count:,} distinct rows{self.counted.description[len(method) :]}"

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        return self.counted.evaluate(x, hard)

    def _without_fits(self, x: np.ndarray, hard: bool) -> Posterior:
        found = self.counted.posterior(x, hard)
        probabilities = {name: p[self.kinds] for name, p in found.probabilities.items()}
        by_unit = found.unit_log_likelihood[self.kinds]
        return Posterior(by_unit, probabilities, label_entropy=found.label_entropy)


class MomentMarginal(Wrapper):
    """With no latents the rows' weights never change, so their sigma points are found once."""

    def __init__(self, inner: Marginal):
        super().__init__(inner)
        (term,), weights = self.problem.terms, self.problem.units.weights
        rows = Rows(self.problem.layout, term.graph, term.columns)
        share = at_sigma_points(rows, weights[None, None]).share
        self.rows = share.rows.on(array[0] for array in share.rows.arrays)
        self.masses = share.weights

    @property
    def description(self) -> str:
        way = listed({self.problem.terms[0]: "the rows' means and covariances"})
        return f"{method_name(self.problem)} {way}"

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        total = (self.rows.table(x) * self.masses).sum((-2, -1))
        return Evaluation(x, total, Q([self.rows.weighted(self.masses.repeat(len(x), 0))]))


class FusedMarginal(_ByRows):
    """One compiled pass for each bundle, but `inner` wherever only NumPy keeps every digit."""

    def __init__(self, inner: Marginal, bundles: list[Bundle], passes: list[FusedPass]):
        super().__init__(inner)
        self.bundles, self.passes, weights = bundles, passes, self.problem.units.weights
        self.weights = None if (weights == 1).all() else np.ascontiguousarray(weights, float)

    @property
    def description(self) -> str:
        ways = {r.term: r.description for fused in self.passes for r in fused.readings}
        return f"{method_name(self.problem)}, in one compiled pass {listed(ways)}"

    def evaluate(self, x: np.ndarray, hard: bool = False) -> Evaluation:
        if found := self._sum(x, hard):
            return found[0]
        rough = np.any([fused.are_rough(x) for fused in self.passes], 0)
        if rough.all():
            return self.inner.evaluate(x, hard)
        total, terms = np.empty(len(x)), []
        for starts, marginal in (rough, self.inner), (~rough, self):
            own = marginal.evaluate(x[starts], hard)
            total[starts] = own.log_likelihood
            terms.append(SomeStarts(starts, own.q))
        return Evaluation(x, total, Q(terms))

    def q_given(self, x: np.ndarray, responsibilities: Responsibilities) -> Q:
        """Finite coefficients rule no state out, so no table is needed."""
        terms = []
        for bundle, fused in zip(self.bundles, self.passes):
            loaded = None if fused.loops else fused.load(x)
            if not loaded or not np.isfinite(loaded.coefficients).all():
                return self.inner.q_given(x, responsibilities)
            shares = bundle.shares(responsibilities, len(x), self.problem.units.weights)
            terms += fused.linear_shares(loaded.run(given_weights=shares))
        return Q(terms)

    def _sum(self, x: np.ndarray, hard: bool) -> tuple[Evaluation, list[LoadedPass]] | None:
        total, terms, used = np.zeros(len(x)), [], []
        for bundle, fused in zip(self.bundles, self.passes):
            weights = None if self.weights is None else self.weights[bundle.units]
            if not (found := fused.evaluate(x, weights, hard)):
                return None
            loaded, sums = found
            total += sums[:, -1]
            terms += loaded.shares(sums, weights, hard)
            used.append(loaded)
        return Evaluation(x, total, Q(terms)), used

    def _without_fits(self, x: np.ndarray, hard: bool) -> Posterior | None:
        if not (found := self._sum(x[None], hard=False)):
            return None
        evaluation, used = found
        by_unit, probabilities = np.empty(len(self.problem.units)), {}
        for bundle, loaded in zip(self.bundles, used):
            (by_unit[bundle.units],), (weights,) = loaded.by_row(hard=False)
            if hard:
                (weights,) = loaded.by_row(hard=True)[1]
            grid = weights.reshape(*(label.n_states for label in bundle.labels), -1)
            for axis, label in enumerate(bundle.labels):
                others = tuple(other for other in range(grid.ndim - 1) if other != axis)
                probabilities[label.name] = (grid.sum(others) if others else grid).T
        entropy = evaluation.log_likelihood[0] - evaluation.q(x[None])[0][0]
        return Posterior(by_unit, probabilities, label_entropy=max(float(entropy), 0.0))
