"""The table of estimates."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.special import ndtri

from pymc_em.errors import UncertaintyWarning
from pymc_em.estep.expectations import Expectations
from pymc_em.inference.fitted import Fitted, MismatchError, ModelLike, require_fit, resolve
from pymc_em.inference.uncertainty.sandwich import with_covariance
from pymc_em.inference.uncertainty.scalars import Parameters, Scalars, unwrapped
from pymc_em.inference.uncertainty.standard_errors import estimates_table
from pymc_em.model.types.space import shortest_turn
from pymc_em.settings import check_probability, chosen_names

LARGEST_DETERMINISTIC = 20_000
"""An interval needs every element at hundreds of points at once."""


def summary(
    idata: xr.DataTree,
    model: ModelLike = None,
    *,
    var_names: str | Sequence[str] | None = None,
    ci_prob: float = 0.95,
    cov: str = "observed",
    cluster: Any = None,
) -> pd.DataFrame:
    """The estimates, with standard errors and intervals if the model is at hand.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    model : pm.Model or EM, optional
        By default, the model on the context stack, if there is one.
    var_names : str or list of str, optional
        By default, the variables of `posterior` and the latents with a flat prior, such as the
        fixed effects of a REML fit. Other latents, and Deterministics of them, may be named. Each
        gets its mean, standard deviation and interval given the data and the estimate, and a
        label gets its mode.
    ci_prob : float
        The probability of the intervals, which stay inside each variable's support.
    cov : {"observed", "sandwich"}
    cluster : array, optional
        As for `standard_errors`.

    Returns
    -------
    pandas.DataFrame
        One row for each scalar: ``estimate``, and with a model ``se``, ``ci95_lb`` and
        ``ci95_ub``. If some have no standard error, a ``note`` column says why.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> pymc_em.summary(idata, model).round(2)
        estimate   se  ci95_lb  ci95_ub
    mu       2.0  0.5     1.02     2.98
    """
    require_fit(idata)
    check_probability("ci_prob", ci_prob)
    known = {str(name): array for name, array in idata["posterior"].to_dataset().items()}
    latents = _latent_estimates(idata)
    if var_names is None:
        var_names = [*(n for n, a in latents.items() if a.attrs.get("prior") == "flat"), *known]
    known |= latents
    arrays = {name: known[name] for name in chosen_names(var_names, known)}
    table = estimates_table(arrays.values())
    plain = cov == "observed" and cluster is None
    if plain and model is None and pm.Model.get_context(error_if_none=False) is None:
        return table
    try:
        fitted = resolve(idata, model)
        with fitted.estimator.working():
            columns = _uncertainty(fitted, arrays, ci_prob, cov, cluster)
    except MismatchError as error:
        if model is not None:
            raise
        warnings.warn(f"No standard errors. {error}", UncertaintyWarning, stacklevel=2)
        return table
    ends = f"ci{100 * ci_prob:g}"
    table["se"], table[f"{ends}_lb"], table[f"{ends}_ub"], notes = columns
    return table.assign(note=notes) if (notes != "").any() else table


def _latent_estimates(idata: xr.DataTree) -> dict[str, xr.DataArray]:
    """By the name of each variable of `latent_posterior`, its mean, or else its mode."""
    group = idata["latent_posterior"].data_vars if "latent_posterior" in idata.children else {}
    return {
        name: array.rename(name)
        for suffix in ("_mode", "_mean")
        for key, array in group.items()
        if (name := str(key).removesuffix(suffix)) != key
    }


def _latent_columns(fitted: Fitted, name: str, size: int, probability: float) -> list[np.ndarray]:
    """Quantiles of draws stay inside the support. Only a normal latent needs none."""
    analysis, group = fitted.analysis, fitted.idata["latent_posterior"].data_vars
    if f"{name}_sd" not in group or f"{name}_mean" not in group:
        return _blank(size, "discrete" if f"{name}_mode" in group else "left out by `var_names`")
    mean, sd = (group[f"{name}_{moment}"].values.ravel() for moment in ("mean", "sd"))
    levels, graphs = np.array([1 - probability, 1 + probability]) / 2, {}
    for effect in analysis.problem.effects:
        contrasts = effect.domain.contrasts
        graphs[effect.name] = contrasts.graph(effect.value) if contrasts else effect.value
    graphs |= analysis.model_graph.latent_deterministics
    if name not in graphs or analysis.in_blocks or size > LARGEST_DETERMINISTIC:
        return [sd, *_blank(size, "no interval")[1:]]
    function = Expectations(analysis.whole.marginal, {name: graphs[name]})
    if function.is_normal(name):
        ends = mean + ndtri(levels)[:, None] * sd
    else:
        draws = np.concatenate([batch for (batch,) in function.draws([name], fitted.x)])
        draws = draws.reshape(-1, size)
        if any(
            effect.name == name and effect.domain.circular for effect in analysis.problem.effects
        ):
            draws = mean + shortest_turn(draws - mean)
        ends = np.quantile(draws, levels, 0)
    return [sd, *ends, np.full(size, "", object)]


def _uncertainty(
    fitted: Fitted, arrays: dict[str, xr.DataArray], probability: float, cov: str, cluster: Any
) -> list[np.ndarray]:
    """The standard errors, the two ends of the intervals, and the notes."""
    if fitted.hard:
        return _blank(sum(array.size for array in arrays.values()), "hard assignment")
    analysis, curvature = fitted.analysis, with_covariance(fitted, fitted.curvature(), cov, cluster)
    parameters = Parameters(curvature)
    whole = [parameters.se, *parameters.interval_around(fitted.x, probability), parameters.reasons]

    def columns(name: str, size: int) -> list[np.ndarray]:
        if name in analysis.layout.slices:
            return [column[analysis.layout.slices[name]] for column in whole]
        if name not in fitted.idata["posterior"].data_vars:
            return _latent_columns(fitted, name, size, probability)
        if size > LARGEST_DETERMINISTIC:
            return _blank(size, f"over {LARGEST_DETERMINISTIC:,} elements")
        if arrays[name].dtype.kind != "f":
            return _blank(size, "discrete")
        of_x = analysis.model_graph.elements_of(name)
        derived = Scalars(curvature, lambda u: of_x(unwrapped(curvature, u)))
        return [derived.se, *derived.interval(probability), derived.reasons]

    pieces = [_blank(0, ""), *(columns(name, array.size) for name, array in arrays.items())]
    return [np.concatenate(column) for column in zip(*pieces)]


def _blank(size: int, note: str) -> list[np.ndarray]:
    return [*np.full((3, size), np.nan), np.full(size, note, object)]
