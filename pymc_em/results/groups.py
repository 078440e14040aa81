"""The groups of a result that follow from the estimate and the data, whatever the search did."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import singledispatch

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorConstant

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import Posterior
from pymc_em.results.datasets import by_model_dims
from pymc_em.results.latents import (
    add_leaves,
    deterministics_of,
    latent_dataset,
    unit_log_likelihood,
)
from pymc_em.results.spans import posterior_by_spans, tally
from pymc_em.results.var_names import chosen_latents, is_wanted

Groups = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Totals:
    """What the units add up to at the estimate."""

    log_likelihood: float
    label_entropy: float
    n_units: float
    sample_size: float


@singledispatch
def report(
    analysis: Analysis, x: np.ndarray, hard: bool, var_names: Collection[str] | None
) -> tuple[Groups, Totals]:
    """The groups that grow with the data, and the totals."""
    problem, counts = analysis.problem, analysis.problem.count_units()
    derived = any(is_wanted(n, var_names) for n in analysis.model_graph.latent_deterministics)
    latents = [v for v in problem.latents if derived or is_wanted(v.name, var_names)]
    by_unit = any(is_wanted(part.name, var_names) for part in problem.units.parts)
    incomplete = (source.name for source in analysis.model_graph.incomplete)
    if latents or by_unit or any(is_wanted(name, var_names) for name in incomplete):
        posterior, total = posterior_by_spans(analysis, x, hard, latents, by_unit)
        totals = Totals(total, posterior.label_entropy, *counts)
    else:
        posterior = None
        totals = Totals(*tally(analysis.objective.problem, analysis.marginal, x), *counts)
    estimates = estimate_groups(analysis, x, hard, posterior, var_names)
    return estimates | data_groups(analysis.model), totals


@singledispatch
def report_units(analysis: Analysis, x: np.ndarray, hard: bool) -> tuple[xr.Dataset, xr.Dataset]:
    """Each unit's latents and log-likelihood at `x`."""
    posterior = analysis.posterior(x, hard)
    derived = deterministics_of(analysis)(x, posterior, hard)
    latents = add_leaves(latent_dataset(analysis, posterior, x, derived), analysis, x)
    return latents, unit_log_likelihood(analysis, posterior)


def estimate_groups(
    analysis: Analysis,
    x: np.ndarray,
    hard: bool,
    posterior: Posterior | None,
    var_names: Collection[str] | None,
) -> Groups:
    """Parameters are always kept; `var_names` selects among the rest."""
    latents = by_unit = xr.Dataset()
    if posterior:
        derived = deterministics_of(analysis, var_names)(x, posterior, hard)
        latents = latent_dataset(analysis, posterior, x, derived)
        by_unit = unit_log_likelihood(analysis, posterior)
        parts = zip(by_unit, analysis.problem.units.parts)
        by_unit = by_unit[[name for name, p in parts if var_names is None or p.name in var_names]]
    latents = chosen_latents(add_leaves(latents, analysis, x, var_names), var_names)
    estimate = draws_dataset(analysis, x[None, None], var_names)
    return {"posterior": estimate, "latent_posterior": latents, "log_likelihood": by_unit}


def data_groups(model: pm.Model) -> Groups:
    """The data that the model holds."""
    found = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
    # PyMC copies the values of shared variables, but hands out those of constants.
    roots = graph_inputs([*model.data_vars, *(model.rvs_to_values[v] for v in model.observed_RVs)])
    held = [root.data for root in roots if isinstance(root, TensorConstant)]
    for arrays in found.values():
        for name, array in arrays.items():
            if any(np.may_share_memory(array, own) for own in held):
                arrays[name] = array.copy()
    return {group: by_model_dims(model, arrays) for group, arrays in found.items()}


def draws_dataset(
    analysis: Analysis, x: np.ndarray, var_names: Collection[str] | None = None
) -> xr.Dataset:
    """The parameters and deterministics at `x` (chain, draw, P), as a `posterior` group."""
    values = analysis.layout.unpack(x) | analysis.model_graph.deterministics_at(x, var_names)
    coords = {"chain": np.arange(x.shape[0]), "draw": np.arange(x.shape[1])}
    return by_model_dims(analysis.model, values, list(coords), **coords)
