"""The landscape of a model for simulated data, with all that the new values do not change."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
from pytensor.graph.basic import equal_computations

from pymc_em.analysis import Analysis
from pymc_em.inference.refit import Reweighter
from pymc_em.inference.simulation import observed_sources, with_data
from pymc_em.search.landscape import Landscape
from pymc_em.settings import Target
from pymc_em.structure.problem import Problem
from pymc_em.structure.terms import Term


@dataclass(frozen=True, eq=False)
class Replica:
    """An analysis that can be repeated for other values of the data, here or on a worker."""

    model: pm.Model
    target: Target
    original: Reweighter
    missing: dict[str, np.ndarray | None]

    @classmethod
    def of(cls, analysis: Analysis) -> "Replica":
        if not np.isin(analysis.problem.units.weights, (0, 1)).all():
            raise ValueError(
                "Data cannot be simulated under freq_weights, because the copies of a unit would "
                "all be alike. Repeat each row as often as its weight says, and drop the weights."
            )
        missing = {source.name: source.missing for source in observed_sources(analysis)}
        return cls(analysis.model, analysis.target, Reweighter.of(analysis), missing)

    def __call__(self, data: Mapping[str, np.ndarray]) -> Landscape:
        masked = {
            name: data[name] if missing is None else np.where(missing, np.nan, data[name])
            for name, missing in self.missing.items()
        }
        old = self.original.whole
        landscape = Analysis(with_data(self.model, masked), self.target, old.make_e_step).whole
        if problem := _with_old_graphs(landscape.problem, old.problem):
            landscape = replace(old, problem=problem, guide=self.original.guide)
        weights = landscape.problem.units.weights
        return landscape if weights.all() else landscape.on_units(np.flatnonzero(weights))


def _with_old_graphs(new: Problem, old: Problem) -> Problem | None:
    """`old` with the rows of `new`, unless some values were folded into a graph's constants."""
    if len(new.terms) != len(old.terms) or not all(map(_same_form, new.terms, old.terms)):
        return None
    terms = tuple(
        replace(term, columns=other.columns, response=other.response)
        for term, other in zip(old.terms, new.terms)
    )
    return replace(old, terms=terms)


def _same_form(a: Term, b: Term) -> bool:
    def form(term: Term) -> list:
        names = [item.name for item in (*term.graph.parameters, *(s.latent for s in term.slots))]
        return [term.name, names, [v.type for v in term.graph.inputs], term.row_shape]

    return (
        form(a) == form(b)
        and np.array_equal(a.rows, b.rows)
        and all(np.array_equal(s.sites, t.sites) for s, t in zip(a.slots, b.slots))
        and equal_computations([a.graph.logp], [b.graph.logp], a.graph.inputs, b.graph.inputs)
    )
