"""Find the deterministics that read across rows, and so cannot be joined from blocks."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from pytensor.graph.traversal import ancestors

from pymc_em.graphs.function import Function
from pymc_em.scale.blocked import BlockedAnalysis
from pymc_em.scale.pieces import Piece
from pymc_em.structure.blueprint import read_model


def crossing_deterministics(
    analysis: BlockedAnalysis, x: np.ndarray, var_names: Collection[str] | None
) -> set[str]:
    """Those that change at an end of the sample once the rest of it is gone."""
    names = [n for n in analysis.blueprint.deterministics if var_names is None or n in var_names]
    if not names:
        return set()
    template, point = analysis.template, analysis.layout.unpack(x)

    def evaluated(piece: Piece) -> list[np.ndarray]:
        target = template.target
        blueprint = read_model(template.model(piece), target.objective, target.latent, target.fixed)
        inputs = [parameter.value for parameter in blueprint.space.layout.parameters.values()]
        return Function(inputs, [blueprint.deterministics[n] for n in names])(*point.values())

    sample = _without_ties(analysis)
    count = sample.n_clusters
    few = max(count // 16, min(count, 12))
    ends = (sample.take(np.arange(few) + first, np.ones(few)) for first in (0, count - few))
    return {
        name
        for name, whole, head, tail in zip(names, *map(evaluated, (sample, *ends)))
        if not (_begins_with(whole, head) and _begins_with(np.flip(whole), np.flip(tail)))
    }


def _without_ties(analysis: BlockedAnalysis) -> Piece:
    """The sample with its real covariates shaken, since equal rows would hide a lag or a mean."""
    model, sample, rng = analysis.model, analysis.sample, np.random.default_rng(0)
    observed = set(ancestors([model.rvs_to_values[rv] for rv in model.observed_RVs]))
    groups = {level.source for level in sample.shelving.levels}
    shaken = {
        name: values + 1e-6 * (np.abs(values) + 1) * rng.uniform(size=values.shape)
        for name, values in sample.values.items()
        if name in sample.shelving.by_row and name not in groups
        if model[name] not in observed and model[name].dtype.startswith("float")
    }
    return replace(sample, values=sample.values | shaken)


def _begins_with(whole: np.ndarray, part: np.ndarray) -> bool:
    start = np.asarray(whole)[tuple(map(slice, np.shape(part)))]
    slack = 1e-11 * np.abs(1.0 * part).max(initial=0, where=np.isfinite(part))
    return start.shape == np.shape(part) and np.allclose(start, part, 0, slack, equal_nan=True)
