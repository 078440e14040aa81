"""Assemble the result."""

from collections.abc import Collection
from importlib.metadata import version

import numpy as np
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import Posterior
from pymc_em.graphs.function import Function
from pymc_em.results.datasets import by_model_dims
from pymc_em.results.latents import latent_dataset, unit_log_likelihood
from pymc_em.results.stored import store_target
from pymc_em.search.outcome import Outcome
from pymc_em.settings import Effort

ONE_DRAW = {"chain": [0], "draw": [0]}


def build_tree(
    analysis: Analysis, outcome: Outcome, effort: Effort, var_names: Collection[str] | None
) -> xr.DataTree:
    """The groups of the result. Parameters are always kept; `var_names` selects among the rest."""
    model, x = analysis.model, outcome.winner.points[-1]
    posterior = analysis.posterior(x, effort.hard)
    latents = latent_dataset(analysis, posterior)
    by_unit = unit_log_likelihood(analysis, posterior).expand_dims(ONE_DRAW)
    if var_names is not None:
        latents = latents[[n for n in latents if {n, str(n).rpartition("_")[0]} & set(var_names)]]
        by_unit = by_unit[[name for name in by_unit if name in var_names]]
    groups = {
        "posterior": draws_dataset(analysis, x[None, None], var_names),
        "latent_posterior": latents,
        "optimizer_result": _optimizer_result(analysis, outcome, posterior, effort),
        "history": _history(analysis, outcome, effort),
        "starts": by_model_dims(model, analysis.layout.unpack(outcome.ends), ["start"]),
        "log_likelihood": by_unit,
        "observed_data": by_model_dims(model, find_observations(model)),
        "constant_data": by_model_dims(model, find_constants(model)),
        "fit_settings": store_target(analysis, effort),
    }
    attrs = {"inference_library": "pymc_em", "inference_library_version": version("pymc-em")}
    kept = {n: g for n, g in groups.items() if g.data_vars or g.attrs or n == "latent_posterior"}
    return xr.DataTree.from_dict({name: group.assign_attrs(attrs) for name, group in kept.items()})


def draws_dataset(
    analysis: Analysis, x: np.ndarray, var_names: Collection[str] | None = None
) -> xr.Dataset:
    """The parameters and deterministics at `x` (chain, draw, P), as a `posterior` group."""
    values, layout = analysis.layout.unpack(x), analysis.layout
    graphs = analysis.blueprint.deterministics
    graphs = {
        name: graph for name, graph in graphs.items() if var_names is None or name in var_names
    }
    inputs = [parameter.value for parameter in layout.parameters.values()]
    results = Function(inputs, list(graphs.values()))(*values.values()) if graphs else []
    for (name, graph), result in zip(graphs.items(), results):
        core = np.shape(result)[np.ndim(result) - graph.ndim :]
        values[name] = np.broadcast_to(result, x.shape[:2] + core).copy()
    dataset = by_model_dims(analysis.model, values, ["chain", "draw"])
    return dataset.assign_coords(chain=np.arange(x.shape[0]), draw=np.arange(x.shape[1]))


def _optimizer_result(
    analysis: Analysis, outcome: Outcome, posterior: Posterior, effort: Effort
) -> xr.Dataset:
    weights, winner, runs = analysis.problem.units.weights, outcome.winner, outcome.runs
    log_likelihood = float(weights[weights > 0] @ posterior.unit_log_likelihood[weights > 0])
    n_units, sample_size = analysis.problem.count_units()
    bic = -2 * log_likelihood + outcome.n_params * np.log(sample_size)
    scalars = {
        "log_likelihood": log_likelihood,
        "objective": winner.objective,
        "success": outcome.success,
        "message": outcome.message,
        "n_iter": winner.n_iter,
        "n_passes": outcome.n_passes,
        "n_params": outcome.n_params,
        "n_units": n_units,
        "aic": -2 * log_likelihood + 2 * outcome.n_params,
        "bic": bic,
        "icl": bic + 2 * posterior.label_entropy,
        "n_starts_at_best": outcome.fates.count("best"),
    }
    by_start = {
        "start_objective": [run.objective for run in runs],
        "start_fate": outcome.fates,
        "start_origin": [run.origin for run in runs],
        "start_n_iter": [run.n_iter for run in runs],
        "start_n_passes": [run.n_passes for run in runs],
    }
    paths = np.full((len(runs), max(len(run.objectives) for run in runs)), np.nan)
    for path, run in zip(paths, runs):
        path[: len(run.objectives)] = run.objectives
    variables = scalars | {name: ("start", values) for name, values in by_start.items()}
    variables["start_path"] = (("start", "iteration"), paths)
    return xr.Dataset(variables, coords={"start": np.arange(len(runs))})


def _history(analysis: Analysis, outcome: Outcome, effort: Effort) -> xr.Dataset:
    winner, points = outcome.winner, np.array(outcome.winner.points)
    log_likelihoods = winner.log_likelihoods
    if effort.hard:  # The climb saw only the likelihood of the best labels.
        log_likelihoods = [analysis.e_step.expect(x[None]).log_likelihood[0] for x in points]
    heights = {
        "log_likelihood": log_likelihoods,
        "objective": winner.objectives,
        "n_passes": winner.passes,
    }
    history = by_model_dims(analysis.model, analysis.layout.unpack(points), ["iteration"])
    history = history.assign({name: ("iteration", values) for name, values in heights.items()})
    return history.assign_coords(iteration=np.arange(len(points)))
