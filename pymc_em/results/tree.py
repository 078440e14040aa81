"""Assemble the result, with its account of the search."""

from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import Marginal
from pymc_em.optimize.result import SearchResult
from pymc_em.results.datasets import by_model_dims, with_ours
from pymc_em.results.groups import Groups, Totals
from pymc_em.results.latents import undecided
from pymc_em.results.restricted import restriction
from pymc_em.results.stored import store_target
from pymc_em.settings import SearchOptions

VERSION = version("pymc-em")


def build_tree(
    analysis: Analysis,
    outcome: SearchResult,
    options: SearchOptions,
    by_row: Groups,
    totals: Totals,
) -> xr.DataTree:
    """The groups of the result. `by_row` has those that grow with the data."""
    unknown = undecided(analysis)
    groups = {
        "posterior": by_row["posterior"],
        "latent_posterior": by_row["latent_posterior"],
        "optimizer_result": _optimizer_result(outcome, totals, unknown),
        "history": _history(analysis, outcome, options),
        "starts": by_model_dims(analysis.model, analysis.layout.unpack(outcome.ends), ["start"]),
        "log_likelihood": by_row["log_likelihood"].expand_dims(chain=[0], draw=[0]),
        "observed_data": by_row["observed_data"],
        "constant_data": by_row["constant_data"],
        "fit_settings": store_target(analysis, options).assign_attrs(restriction(analysis)),
    }
    if outcome.mcse is not None:
        groups["mcse"] = by_model_dims(analysis.model, analysis.layout.unpack(outcome.mcse))
        groups["optimizer_result"]["log_likelihood_mcse"] = outcome.log_likelihood_error
    attrs = {"inference_library": "pymc_em", "inference_library_version": VERSION}
    kept = {n: g for n, g in groups.items() if g.data_vars or g.attrs or n == "latent_posterior"}
    tree = xr.DataTree()  # Its constructors would copy each group twice more.
    tree.children = {name: xr.DataTree(group) for name, group in kept.items()}
    for node in tree.children.values():
        node.attrs = node.attrs | attrs
    return tree


def optimizer_values(outcome: SearchResult, totals: Totals, unknown: list[str]) -> dict[str, Any]:
    """The scalars of `optimizer_result`, and its lists by start."""
    winner, runs, message = outcome.winner, outcome.runs, outcome.message
    log_likelihood = np.nan if unknown else totals.log_likelihood
    if unknown:
        message += (
            " The log-likelihood and the criteria are NaN, because the Potential "
            f"{' and '.join(map(repr, unknown))} may be a prior or a part of the likelihood: say "
            "which with `potentials=`."
        )
    bic = -2 * log_likelihood + outcome.n_params * np.log(totals.sample_size)
    scalars = {
        "log_likelihood": log_likelihood,
        "log_likelihood_error": outcome.log_likelihood_error,
        "objective": winner.objective,
        "success": outcome.success,
        "message": message,
        "n_iter": winner.n_iter,
        "n_passes": outcome.n_passes,
        "n_params": outcome.n_params,
        "n_units": totals.n_units,
        "n": totals.sample_size,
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
    return scalars | by_start


def _optimizer_result(outcome: SearchResult, totals: Totals, unknown: list[str]) -> xr.Dataset:
    runs, values = outcome.runs, optimizer_values(outcome, totals, unknown)
    paths = np.full((len(runs), max(len(run.objectives) for run in runs)), np.nan)
    for path, run in zip(paths, runs):
        path[: len(run.objectives)] = run.objectives
    variables = {name: ("start", v) if isinstance(v, list) else v for name, v in values.items()}
    variables["start_path"] = (("start", "iteration"), paths)
    return xr.Dataset(variables, coords={"start": np.arange(len(runs))})


def history_values(
    analysis: Analysis, marginal: Marginal, outcome: SearchResult, options: SearchOptions
) -> dict[str, Any]:
    """What `history` has for each iteration, besides the parameters."""
    winner, points = outcome.winner, np.array(outcome.winner.points)
    log_likelihoods = winner.log_likelihoods
    if undecided(analysis):
        log_likelihoods = [np.nan] * len(points)
    elif options.hard:  # The solver saw only the likelihood of the best labels.
        log_likelihoods = [marginal.evaluate(x[None]).log_likelihood[0] for x in points]
    return {
        "log_likelihood": log_likelihoods,
        "objective": winner.objectives,
        "n_passes": winner.passes,
    }


def _history(analysis: Analysis, outcome: SearchResult, options: SearchOptions) -> xr.Dataset:
    points = np.array(outcome.winner.points)
    logps = history_values(analysis, analysis.marginal, outcome, options)
    values, numbers = analysis.layout.unpack(points), np.arange(len(points))
    history = by_model_dims(analysis.model, values, ["iteration"], iteration=numbers)
    return with_ours(history, {name: ("iteration", own) for name, own in logps.items()})
