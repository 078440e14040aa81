"""What a restricted (REML) likelihood depends on, so that only those alike are compared."""

from contextlib import suppress

import numpy as np

from pymc_em.analysis import Analysis
from pymc_em.errors import UnsupportedModelError
from pymc_em.estep.undetermined import improper_latents
from pymc_em.model.scenario.graphs import Scenario
from pymc_em.results.latents import flat_latents
from pymc_em.results.predictive.observation import distribution_of

MOST_COLUMNS, MOST_ENTRIES = 200, 10**7
"""A larger design is known only by its number of columns."""
STEP = 1e-6


def restriction(analysis: Analysis) -> dict[str, object]:
    """How many values have an improper prior, and two numbers that tell their designs apart."""
    names = improper_latents(analysis.model_graph)
    count = sum(latent.size for latent in analysis.problem.latents if latent.name in names)
    if 0 < count <= MOST_COLUMNS and not analysis.in_blocks:
        with suppress(UnsupportedModelError):
            if marks := _design_marks(analysis):
                return {"n_improper": count, "improper_design": marks}
    return {"n_improper": count}


def _design_marks(analysis: Analysis) -> list[float]:
    """The volume of the design, and the length of the data's projection on it.

    Like the restricted likelihood, they change with neither the order nor the coding of columns.
    """
    problem, names = analysis.problem, flat_latents(analysis)
    sites = [(v.name, site) for v in problem.effects if v.name in names for site in range(v.size)]
    scenario = Scenario.of(analysis.model, problem)
    sources = [source for source in scenario.sources.values() if source.data is not None]
    y = np.concatenate([[], *(source.data_with_nan.ravel() for source in sources)])
    if not 0 < len(y) * len(sites) <= MOST_ENTRIES:
        return []
    distributions = [distribution_of(scenario, source) for source in sources]
    values = {
        v.name: np.full(v.size, 0 if v.is_label else 0.0 if v.is_real else 0.5)
        for v in problem.latents
    }

    def means(changes: dict[str, np.ndarray]) -> np.ndarray:
        found = (
            own.holding(analysis.model_graph.typical, values | changes) for own in distributions
        )
        return np.concatenate([own.centre.T.ravel() for own in found])

    moves = ({n: values[n] + STEP * (np.arange(len(values[n])) == site)} for n, site in sites)
    design = (np.array(list(map(means, moves))) - means({})).T / STEP
    kept = np.isfinite(y + design.sum(1))
    basis, triangle = np.linalg.qr(design[kept])
    # Less its mean, which would otherwise hide what the other columns explain.
    explained = np.linalg.norm((y[kept] - y[kept].mean()) @ basis) / np.linalg.norm(
        y[kept] - y[kept].mean()
    )
    marks = np.array([np.log(np.abs(np.diag(triangle))).sum(), explained])
    return marks.tolist() if np.isfinite(marks).all() else []
