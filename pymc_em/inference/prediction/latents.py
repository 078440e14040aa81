"""The latents of the rows that are in the model now, at an estimate or averaged over draws."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.em import estimator_of
from pymc_em.estep.expectations import MOST_DRAWS
from pymc_em.inference.draws import packed_draws
from pymc_em.inference.fitted import ModelLike, matching_estimator
from pymc_em.results.datasets import as_dataset, unused
from pymc_em.results.groups import report_units
from pymc_em.results.latents import deterministics_of, undecided
from pymc_em.results.predictive.imputation import imputed
from pymc_em.results.stored import is_fit
from pymc_em.settings import names_of

LIKELIHOOD = ("log", "likelihood")


def compute_latents(
    idata: xr.DataTree, model: ModelLike = None, *, latent: Sequence[Any] | None = None
) -> xr.Dataset:
    """The latents and the log-likelihood of each unit, for the data that the model holds now.

    Score new rows by putting them in the model with `pm.set_data`.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit, or draws of the parameters from MCMC, `laplace` or `bootstrap`.
        Draws are averaged over, so undo any label switching first.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    latent : list of names or variables, optional
        As for `EM`, for MCMC draws. Other results remember theirs.

    Returns
    -------
    xarray.Dataset
        Laid out as the `latent_posterior` group is, with ``log_likelihood`` for each unit. Over
        draws, that is the logarithm of the mean likelihood, a standard deviation includes the
        spread between draws, and a mode is each site's most probable state.

    Examples
    --------
    >>> y = [-2.2, -2.0, -1.8, 2.8, 3.0, 3.2]
    >>> with pm.Model() as model:
    ...     mu = pm.Normal("mu", 0, 10, shape=2)
    ...     _ = pm.NormalMixture("y", [0.5, 0.5], mu, 1, observed=pm.Data("x", y))
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> pm.set_data({"x": [2.5, -1.0]}, model)
    >>> pymc_em.compute_latents(idata, model)["y_component_mode"].values.tolist()
    [1, 0]
    """
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise ValueError("compute_latents takes a fit or draws: a tree with a `posterior` group.")
    hard = "optimizer_result" in idata.children and is_fit(idata)
    hard = hard and idata["fit_settings"].attrs["assignment"] == "hard"
    if is_fit(idata):
        estimator = matching_estimator(idata, model, freq_weights=None)
    else:
        estimator = estimator_of(model, latent=latent)
        if latent is not None and estimator.target.latent != names_of(latent):
            estimator = estimator.with_target(latent=names_of(latent))
    with estimator.working():
        x = np.concatenate(packed_draws(estimator.analysis, idata["posterior"].to_dataset()))
        latents = _labelled(estimator.analysis, x[0], hard)
        if len(x) == 1:
            return latents
        if estimator.analysis.in_blocks:
            raise ValueError("Data that come through `data=` take one point, not many draws.")
        means = _averaged(estimator.analysis, x)
    latents = latents[[name for name in latents if name in means]]
    return latents.copy(data={n: means[str(n)].reshape(a.shape) for n, a in latents.items()})


def _labelled(analysis: Analysis, x: np.ndarray, hard: bool) -> xr.Dataset:
    latents, log_likelihood = report_units(analysis, x, hard)
    parts = list(log_likelihood.values())
    total = _as_one([part.data for part in parts])
    same = total.shape == parts[0].shape
    unit = unused("unit", latents.dims)
    logps = parts[0].copy(data=total) if same else xr.DataArray(total, dims=unit)
    return as_dataset({str(n): a for n, a in latents.items()} | {"log_likelihood": logps})


def _as_one(parts: list[np.ndarray]) -> np.ndarray:
    """Variables that share no latent: columns of the same rows add up, and others are joined."""
    first, *others = parts
    if not others or (first.size > 1 and all(part.shape == first.shape for part in others)):
        return sum(others, first)
    return np.concatenate([part.ravel() for part in parts])


def _arrays(
    analysis: Analysis, x: np.ndarray, derived: Callable
) -> dict[tuple[str, str], np.ndarray]:
    """What can be averaged, by name and suffix. Labelling each draw would cost more than it."""
    posterior = analysis.posterior(x)
    reports = {name: dict(summaries) for name, summaries in posterior.summaries.items()}
    reports |= derived(x, posterior)
    for source in analysis.model_graph.incomplete:
        reports.setdefault(source.name, {}).update(imputed(analysis, posterior, x, source))
    arrays = {
        (name, suffix): values
        for name, report in reports.items()
        for suffix, values in report.items()
        if suffix in ("mean", "sd", "filtered")
    }
    arrays |= {(name, "probs"): values for name, values in posterior.probabilities.items()}
    by_unit, parts = posterior.unit_log_likelihood, analysis.problem.units.parts
    by_unit = by_unit * np.nan if undecided(analysis) else by_unit
    return arrays | {LIKELIHOOD: _as_one([by_unit[p.units].reshape(p.shape) for p in parts])}


def _averaged(analysis: Analysis, x: np.ndarray) -> dict[str, np.ndarray]:
    """Running means, so that memory does not grow with the draws."""
    n_draws, rng = max(MOST_DRAWS // len(x), 4), np.random.default_rng(0)
    derived = partial(deterministics_of(analysis), most_draws=n_draws, seed=rng)
    first = _arrays(analysis, x[0], derived)
    totals = {
        key: np.full(v.shape, -np.inf if key == LIKELIHOOD else 0.0) for key, v in first.items()
    }
    for point in x:
        arrays = _arrays(analysis, point, derived)
        for (name, suffix), total in totals.items():
            if (name, suffix) == LIKELIHOOD:
                np.logaddexp(total, arrays[LIKELIHOOD] - np.log(len(x)), out=total)
            elif suffix == "sd":
                shift = arrays[name, "mean"] - first[name, "mean"]
                total += (arrays[name, "sd"] ** 2 + shift**2) / len(x)
            else:
                total += arrays[name, suffix] / len(x)
    for name in [name for name, suffix in totals if suffix == "sd"]:
        shift = totals[name, "mean"] - first[name, "mean"]
        totals[name, "sd"] = np.sqrt(np.maximum(totals[name, "sd"] - shift**2, 0))
    for label in analysis.problem.labels:
        states = np.eye(label.n_states, dtype=int) if label.one_hot else np.asarray(label.states)
        totals[label.name, "mode"] = states[totals[label.name, "probs"].argmax(1)]
    return {"_".join(key): values for key, values in totals.items()}
