"""The latents of the rows that are in the model now, at an estimate or averaged over draws."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.em import EM
from pymc_em.inference.fitted import MismatchError, ModelLike, matching_em
from pymc_em.results.stored import is_fit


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
    """
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise ValueError("compute_latents takes a fit or draws: a tree with a `posterior` group.")
    hard = "optimizer_result" in idata.children and is_fit(idata)
    hard = hard and idata["fit_settings"].attrs["assignment"] == "hard"
    if is_fit(idata):
        em = matching_em(idata, model, freq_weights=None)
    elif isinstance(model, EM):
        em = model if latent is None else model.with_settings(latent=latent)
    else:
        em = EM(model, latent=latent)
    with em.working():
        x = _draws(idata["posterior"].to_dataset(), em.analysis)
        reports = (_report(em, point, hard) for point in x)
        return next(reports) if len(x) == 1 else _averaged(reports)


def _draws(posterior: xr.Dataset, analysis: Analysis) -> np.ndarray:
    """(draw, P), with the chains end to end."""
    columns = [np.empty((posterior.sizes["chain"] * posterior.sizes["draw"], 0))]
    for name, parameter in analysis.layout.parameters.items():
        values = posterior[name].transpose("chain", "draw", ...) if name in posterior else None
        if values is None or values.shape[2:] != parameter.shape:
            raise MismatchError(
                f"The posterior has no '{name}' of shape {parameter.shape}, which is a parameter "
                "of this model. A variable with a value for each row must be in `latent=`."
            )
        columns.append(values.values.reshape(len(columns[0]), -1))
    return np.hstack(columns)


def _report(em: EM, x: np.ndarray, hard: bool) -> xr.Dataset:
    report = em.report_units(x, hard)
    return report.latents.assign(log_likelihood=_as_one(list(report.log_likelihood.values())))


def _as_one(parts: list[xr.DataArray]) -> xr.DataArray:
    """Variables that share no latent: columns of the same rows add up, and others are joined."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.size > 1 and all(part.shape == first.shape for part in parts):
        return first.copy(data=sum(part.data for part in parts))
    return xr.DataArray(np.concatenate([part.data.ravel() for part in parts]), dims="unit")


def _averaged(reports: Iterator[xr.Dataset]) -> xr.Dataset:
    """Running means, so that memory does not grow with the draws."""
    first, count = next(reports), 1
    names = [str(name) for name in first]
    totals = {name: first[name].values.astype(float) for name in names}
    deviations = _with_suffix(names, "_sd")
    origins = {sd: totals[f"{sd[:-3]}_mean"].copy() for sd in deviations}
    totals |= {sd: totals[sd] ** 2 for sd in deviations}
    for report in reports:
        count += 1
        for name, total in totals.items():
            values = report.variables[name].values
            if name in origins:
                shift = report.variables[f"{name[:-3]}_mean"].values - origins[name]
                total += values**2 + shift**2
            elif name == "log_likelihood":
                np.logaddexp(total, values, out=total)
            else:
                total += values
    means = {name: total / count for name, total in totals.items()}
    means["log_likelihood"] = totals["log_likelihood"] - np.log(count)
    for sd, origin in origins.items():
        means[sd] = np.sqrt(np.maximum(means[sd] - (means[f"{sd[:-3]}_mean"] - origin) ** 2, 0))
    for mode in _with_suffix(names, "_mode"):
        if (probabilities := f"{mode[:-5]}_probs") not in means:
            means[mode] = means[mode].round().astype(first[mode].dtype)
            continue
        states = first[first[probabilities].dims[-1]].values
        best = means[probabilities].argmax(-1)
        one_hot = first[mode].ndim == first[probabilities].ndim
        means[mode] = (np.eye(len(states), dtype=int) if one_hot else states)[best]
    return first.copy(data=means)


def _with_suffix(names: Iterable[str], suffix: str) -> list[str]:
    return [name for name in names if name.endswith(suffix)]
