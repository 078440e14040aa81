"""The objective of a model for other data, with all that the new values do not change."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import pymc as pm

from pymc_em.analysis import Analysis
from pymc_em.inference.copies import Data, Layer, WeightedReplicates
from pymc_em.inference.simulation import Simulator, with_data
from pymc_em.model.drawn import split_for_e_step
from pymc_em.model.joining import join_problems
from pymc_em.model.model_graph import read_model
from pymc_em.model.problem import Problem
from pymc_em.model.rebinding import Rebinder, Values
from pymc_em.model.types.term import Term
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.objective import Objective
from pymc_em.settings import ModelOptions


class Rereader:
    """The problems of a model for other values of `names`, with the graphs of `original`."""

    def __init__(self, model: pm.Model, original: EMObjective, names: Collection[str]):
        self.model, self.original, self.names = model, original, names
        self.confirmed: set[int] = set()
        """The lines whose change has been checked against a whole reading of the model."""
        self.refuted: list[set[int]] = []

    def __reduce__(self) -> tuple:
        return Rereader, (self.model, self.original, self.names)

    @cached_property
    def _rebinder(self) -> Rebinder | None:
        old = self.original
        try:
            return (
                None
                if old.noisy
                else Rebinder(self.model, old.model_graph, old.problem, self.names)
            )
        except (NotImplementedError, TypeError, ValueError):  # Its graph needs the data's values.
            return None

    @cached_property
    def _probe(self) -> np.ndarray:
        """An `x` at which the states differ."""
        space, u = self.original.space, self.original.pooled
        size = np.where(space.unitless, 0.3, 0.01 * np.abs(u) + 1e-3)
        return space.constrain(u + size * np.random.default_rng(0).normal(size=(1, len(u))))

    def by_columns(
        self, values: Values, read: Callable[[], Objective], n_kept: int | None = None
    ) -> Problem | None:
        """The problem, for which the model is `read` only if such values have not come before."""
        if not (self._rebinder and (found := self._rebinder(values, n_kept))):
            return None
        if news := found.changes - self.confirmed:
            if any(news >= lines for lines in self.refuted):
                return None
            own, whole = self.original.on_problem(found.problem), read()
            if not (self._has_same_prior(whole) and self._agree(own.values, whole.values)):
                self.refuted.append(news)
                return None
            self.confirmed |= news
        return found.problem

    def by_graphs(self, new: Objective) -> Problem | None:
        """The rows of `new`, unless some values were folded into a graph's constants."""
        old, terms = self.original.problem, new.problem.terms
        if len(terms) != len(old.terms) or not all(map(_same_form, terms, old.terms)):
            return None
        if not self._has_same_prior(new):
            return None
        pairs = zip(old.terms, terms)
        return old.with_rows(
            tuple(replace(term, columns=own.columns, response=own.response) for term, own in pairs)
        )

    def _has_same_prior(self, new: Objective) -> bool:
        a, b = self.original, new
        return (
            a.space.layout.slices == b.space.layout.slices
            and all(map(np.array_equal, *((o.space.origin, o.space.span) for o in (a, b))))
            and self._agree(lambda x: a.prior(x)[0], lambda x: b.prior(x)[0])
        )

    def _agree(self, one: Callable, other: Callable) -> bool:
        return bool(
            np.all(
                np.abs((value := one(self._probe)) - other(self._probe))
                < 1e-9 * (1 + np.abs(value))
            )
        )


@dataclass(frozen=True, eq=False)
class Replica:
    """An analysis that can be repeated for simulated data, here or on a worker."""

    target: ModelOptions
    reread: Rereader
    missing: dict[str, np.ndarray | None]
    copies: WeightedReplicates | None

    @classmethod
    def of(cls, analysis: Analysis) -> "Replica":
        sources = analysis.model_graph.observed
        missing = {s.name: s.missing for s in sources}
        copies = WeightedReplicates.of(analysis, sources)
        reread = Rereader(analysis.model, analysis.every_unit, list(missing))
        return cls(analysis.target, reread, missing, copies)

    def simulate(self, simulator: Simulator, rng: np.random.Generator) -> list[Layer]:
        """One replicate of the data."""
        if self.copies is None:
            return [Layer(simulator(rng), np.empty(0))]
        return self.copies.deal([simulator(rng) for _ in range(self.copies.counts.max())])

    def __call__(self, layers: Sequence[Layer]) -> Problem | EMObjective:
        """The problem if it has the original's graphs, and else an objective of its own."""
        found = [self._read(layer.data) for layer in layers]
        if self.copies is None:
            return found[0]
        problems = []
        for own, layer in zip(found, layers):
            weights = np.append(layer.counts, own is found[0])[self.copies.of_units]
            problem = own if isinstance(own, Problem) else own.problem
            units = np.flatnonzero(weights)
            problems.append(problem.subset(units, weights[units].astype(float)))
        joined = join_problems(problems)
        return joined if isinstance(found[0], Problem) else found[0].on_problem(joined)

    def _read(self, data: Data) -> Problem | EMObjective:
        masked = {
            name: data[name] if missing is None else np.where(missing, np.nan, data[name])
            for name, missing in self.missing.items()
        }
        reread, target = self.reread, self.target

        @cache
        def read() -> Objective:
            model_graph = read_model(with_data(reread.model, masked), target)
            problem = split_for_e_step(model_graph, target, reread.model)
            return Objective.of(model_graph, problem, reread.original.make_marginal)

        return (
            reread.by_columns(masked, read)
            or reread.by_graphs(read())
            or EMObjective.prepare(read())
        )


def _same_form(a: Term, b: Term) -> bool:
    def form(term: Term) -> list:
        return [term.name, [slot.latent.name for slot in term.slots], term.row_shape]

    return (
        form(a) == form(b)
        and np.array_equal(a.rows, b.rows)
        and all(np.array_equal(s.sites, t.sites) for s, t in zip(a.slots, b.slots))
        and a.graph.matches(b.graph)
    )
