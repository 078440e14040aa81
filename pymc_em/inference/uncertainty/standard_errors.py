"""Standard errors, and the reasons why some parameters have none."""

import warnings
from collections.abc import Collection
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_em.errors import UncertaintyWarning
from pymc_em.inference.curvature import BOUNDARY, NO_MAXIMUM, NOISE, UNIDENTIFIED
from pymc_em.inference.fitted import Fitted, ModelLike, resolve
from pymc_em.inference.uncertainty.sandwich import with_covariance
from pymc_em.inference.uncertainty.scalars import Parameters
from pymc_em.results.datasets import by_model_dims

MOST_NAMED = 6
EXPLANATIONS = {
    BOUNDARY: "the estimate is at a jump or the support's edge, where its error is not Gaussian",
    UNIDENTIFIED: "other values fit the data equally well; hold some with `fixed=`, or add priors",
    NO_MAXIMUM: "the objective still rises from the estimate, or has a kink or a jump there; "
    "fit to convergence, or use `bootstrap`",
    NOISE: "the data say too little of this for a sampled E-step to measure; use `pm.sample`",
}


def standard_errors(
    idata: xr.DataTree, model: ModelLike = None, *, cov: str = "observed", cluster: Any = None
) -> xr.Dataset:
    """Standard errors from the observed information of the marginal objective.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    cov : {"observed", "sandwich"}
        "sandwich" gives errors that hold if the model is wrong, given many independent units.
    cluster : array, optional
        An id for each unit, or for each row. The errors are then a sandwich that allows any
        dependence within a cluster, and the scale of `freq_weights` does not matter.

    Returns
    -------
    xarray.Dataset
        One variable for each parameter, on its own scale. Fixed entries have zero. Entries that
        are on a boundary or not identified have NaN, and the variable's ``note`` attribute and an
        `UncertaintyWarning` say which is which.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> round(pymc_em.standard_errors(idata, model)["mu"].item(), 2)
    0.5
    """
    fitted = resolve(idata, model)
    layout = fitted.analysis.layout
    with fitted.estimator.working():
        parameters = Parameters(with_covariance(fitted, fitted.curvature(), cov, cluster))
        errors = by_model_dims(fitted.analysis.model, layout.unpack(parameters.se))
    for name, reasons in layout.unpack(parameters.reasons).items():
        if note := _listed(scalar_labels(errors[name]), reasons.ravel(), EXPLANATIONS):
            errors[name].attrs["note"] = note
    if note := explain(fitted, parameters.reasons):
        warnings.warn(f"Some standard errors are NaN. {note}", UncertaintyWarning, stacklevel=2)
        errors.attrs["note"] = note
    return errors


def scalar_labels(array: xr.DataArray) -> list[str]:
    """A label for each element of one draw, such as ``mu[setosa, 0]``, as ArviZ writes them."""
    axes = [array[dim].values for dim in array.dims if dim not in ("chain", "draw")]
    if not axes:
        return [str(array.name)]
    return [f"{array.name}[{', '.join(map(str, at))}]" for at in product(*axes)]


def estimates_table(arrays: Collection[xr.DataArray]) -> pd.DataFrame:
    """A row for each element of the arrays, with its ``estimate``."""
    values = np.concatenate([[], *(array.values.ravel() for array in arrays)])
    return pd.DataFrame({"estimate": values}, [n for a in arrays for n in scalar_labels(a)])


def explain(fitted: Fitted, reasons: np.ndarray, kinds: Collection[str] = EXPLANATIONS) -> str:
    """In words, which elements of `x` have one of these kinds of reason."""
    arrays = by_model_dims(fitted.analysis.model, fitted.analysis.layout.unpack(fitted.x))
    return _listed([label for a in arrays.values() for label in scalar_labels(a)], reasons, kinds)


def _listed(labels: list[str], reasons: np.ndarray, kinds: Collection[str]) -> str:
    sentences = []
    for kind in kinds:
        if names := [label for label, reason in zip(labels, reasons) if reason == kind]:
            more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
            subject = f"{', '.join(names[:MOST_NAMED])}{more} {'are' if names[1:] else 'is'}"
            sentences.append(f"{subject} {kind}: {EXPLANATIONS[kind]}.")
    return " ".join(sentences)
