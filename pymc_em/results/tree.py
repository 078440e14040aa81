"""Assemble the result."""

from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import find_constants, find_observations

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import Posterior
from pymc_em.graphs.function import Function
from pymc_em.results.datasets import by_model_dims
from pymc_em.results.latents import latent_dataset, unit_log_likelihood
from pymc_em.results.spans import posterior_by_spans, tally
from pymc_em.results.stored import store_target
from pymc_em.search.outcome import Outcome
from pymc_em.settings import Effort

ONE_DRAW = {"chain": [0], "draw": [0]}
Groups = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Totals:
    """What the units add up to at the estimate."""

    log_likelihood: float
    label_entropy: float
    n_units: float
    sample_size: float


def build_tree(
    analysis: Analysis, outcome: Outcome, effort: Effort, by_row: Groups, totals: Totals
) -> xr.DataTree:
    """The groups of the result. `by_row` has those that grow with the data."""
    groups = {
        "posterior": by_row["posterior"],
        "latent_posterior": by_row["latent_posterior"],
        "optimizer_result": _optimizer_result(outcome, totals),
        "history": _history(analysis, outcome, effort),
        "starts": by_model_dims(analysis.model, analysis.layout.unpack(outcome.ends), ["start"]),
        "log_likelihood": by_row["log_likelihood"].expand_dims(ONE_DRAW),
        "observed_data": by_row["observed_data"],
        "constant_data": by_row["constant_data"],
        "fit_settings": store_target(analysis, effort),
    }
    if outcome.mcse is not None:
        groups["mcse"] = by_model_dims(analysis.model, analysis.layout.unpack(outcome.mcse))
        groups["optimizer_result"]["log_likelihood_mcse"] = outcome.log_likelihood_mcse
    attrs = {"inference_library": "pymc_em", "inference_library_version": version("pymc-em")}
    kept = {n: g for n, g in groups.items() if g.data_vars or g.attrs or n == "latent_posterior"}
    return xr.DataTree.from_dict({name: group.assign_attrs(attrs) for name, group in kept.items()})


def report(
    analysis: Analysis, x: np.ndarray, hard: bool, var_names: Collection[str] | None
) -> tuple[Groups, Totals]:
    """The groups that grow with the data, and the totals, for data in memory."""
    problem, counts = analysis.problem, analysis.problem.count_units()
    latents = [latent for latent in problem.latents if _is_wanted(latent.name, var_names)]
    by_unit = any(_is_wanted(part.name, var_names) for part in problem.units.parts)
    incomplete = [
        source.name for source in analysis.blueprint.sources if source.missing is not None
    ]
    if latents or by_unit or any(_is_wanted(name, var_names) for name in incomplete):
        posterior, height = posterior_by_spans(analysis, x, hard, latents, by_unit)
        totals = Totals(height, posterior.label_entropy, *counts)
    else:
        posterior = None
        totals = Totals(*tally(analysis.landscape.problem, analysis.e_step, x), *counts)
    return estimate_groups(analysis, x, posterior, var_names) | data_groups(analysis.model), totals


def _is_wanted(name: str, var_names: Collection[str] | None) -> bool:
    return var_names is None or any(name in (given, _stem(given)) for given in var_names)


def estimate_groups(
    analysis: Analysis,
    x: np.ndarray,
    posterior: Posterior | None,
    var_names: Collection[str] | None,
) -> Groups:
    """Parameters are always kept; `var_names` selects among the rest."""
    latents = by_unit = xr.Dataset()
    if posterior:
        latents = chosen_latents(latent_dataset(analysis, posterior, x), var_names)
        by_unit = unit_log_likelihood(analysis, posterior)
        by_unit = by_unit[[name for name in by_unit if var_names is None or name in var_names]]
    estimate = draws_dataset(analysis, x[None, None], var_names)
    return {"posterior": estimate, "latent_posterior": latents, "log_likelihood": by_unit}


def data_groups(model: pm.Model) -> Groups:
    """The data that the model holds."""
    return {
        "observed_data": by_model_dims(model, find_observations(model)),
        "constant_data": by_model_dims(model, find_constants(model)),
    }


def read_var_names(analysis: Analysis, var_names: Any) -> set[str] | None:
    """The names in `var_names`, each of which must be something that a result can hold."""
    if var_names is None:
        return None
    listed = var_names if isinstance(var_names, Collection) else [var_names]
    names = {str(getattr(v, "name", v)) for v in ([listed] if isinstance(listed, str) else listed)}
    latents = {latent.name for latent in analysis.problem.latents}
    known = {*analysis.model.named_vars, *latents, *(p.name for p in analysis.problem.units.parts)}
    for name in sorted(names - known):
        if _stem(name) not in latents | {source.name for source in analysis.blueprint.sources}:
            raise ValueError(f"var_names has '{name}', which is not among {sorted(known)}.")
    return names


def _stem(name: str) -> str:
    """``z`` for ``z_probs``."""
    return name.rpartition("_")[0]


def chosen_latents(latents: xr.Dataset, var_names: Collection[str] | None) -> xr.Dataset:
    """The outputs that are named, and all of those of a latent that is."""
    if var_names is None:
        return latents
    return latents[[name for name in latents if {name, _stem(str(name))} & set(var_names)]]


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


def _optimizer_result(outcome: Outcome, totals: Totals) -> xr.Dataset:
    winner, runs, log_likelihood = outcome.winner, outcome.runs, totals.log_likelihood
    bic = -2 * log_likelihood + outcome.n_params * np.log(totals.sample_size)
    scalars = {
        "log_likelihood": log_likelihood,
        "objective": winner.objective,
        "success": outcome.success,
        "message": outcome.message,
        "n_iter": winner.n_iter,
        "n_passes": outcome.n_passes,
        "n_params": outcome.n_params,
        "n_units": totals.n_units,
        "aic": -2 * log_likelihood + 2 * outcome.n_params,
        "bic": bic,
        "icl": bic + 2 * totals.label_entropy,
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
