"""A model that can be analysed again for simulated data, here or on a worker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pymc as pm

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import EStep
from pymc_em.inference.simulation import observed_sources, with_data
from pymc_em.search.landscape import Landscape
from pymc_em.settings import Target
from pymc_em.structure.problem import Problem


@dataclass(frozen=True, eq=False)
class Replica:
    """The settings of an analysis, without its data."""

    model: pm.Model
    target: Target
    make_e_step: Callable[[Problem], EStep]
    missing: dict[str, np.ndarray | None]

    @classmethod
    def of(cls, analysis: Analysis) -> "Replica":
        if not np.isin(analysis.problem.units.weights, (0, 1)).all():
            raise ValueError(
                "Data cannot be simulated under freq_weights, because the copies of a unit would "
                "all be alike. Repeat each row as often as its weight says, and drop the weights."
            )
        missing = {source.name: source.missing for source in observed_sources(analysis)}
        return cls(analysis.model, analysis.target, analysis.whole.make_e_step, missing)

    def __call__(self, data: Mapping[str, np.ndarray]) -> Landscape:
        masked = {
            name: data[name] if missing is None else np.where(missing, np.nan, data[name])
            for name, missing in self.missing.items()
        }
        analysis = Analysis(with_data(self.model, masked), self.target, self.make_e_step)
        counted = np.flatnonzero(analysis.problem.units.weights)
        all_count = len(counted) == len(analysis.problem.units)
        return analysis.whole if all_count else analysis.whole.on_units(counted)
