"""`compare`: the information criteria of several fits, in one table."""

import warnings
from collections.abc import Iterable, Mapping
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_em.inference.classes.memberships import separation
from pymc_em.inference.fitted import require_fit
from pymc_em.settings import check_choice

COLUMNS = ["log_likelihood", "n_params", "aic", "bic", "icl"]
FURTHER = ["n", "abic", "entropy", "smallest_share"]
MCSE = "log_likelihood_mcse"
CRITERIA = ("aic", "bic", "abic", "icl")


def compare(
    fits: Mapping[Any, xr.DataTree], criterion: str = "bic", *, n: float | None = None
) -> pd.DataFrame:
    """Rank fits of the same data.

    Parameters
    ----------
    fits : dict
        Results by name. Their models are not needed.
    criterion : {"bic", "aic", "abic", "icl"}
        What to sort by. Smaller is better.
    n : float, optional
        The sample size in the penalties. By default, the smallest of the fits' own.

    Returns
    -------
    pandas.DataFrame
        A row for each fit, with the best first: ``log_likelihood``, ``n_params``, the criteria and
        their ``n``, the classes' relative ``entropy``, and the ``smallest_share`` of any class.
        A fit with no log-likelihood comes last, and a warning says why.

    Examples
    --------
    >>> fits = {}
    >>> for name, x in {"level": np.ones(4), "trend": np.arange(4)}.items():
    ...     with pm.Model():
    ...         _ = pm.Normal("y", pm.Flat("b") * x, 1, observed=[0, 2, 4, 6])
    ...         fits[name] = pymc_em.fit(random_seed=0, progressbar=False)
    >>> pymc_em.compare(fits)["bic"].round(1).to_dict()
    {'trend': 8.7, 'level': 28.7}
    """
    check_choice("criterion", criterion, *CRITERIA)
    check_size(n)
    if not isinstance(fits, Mapping) or isinstance(fits, xr.DataTree) or not fits:
        raise ValueError("compare takes a dict of one or more results, by name.")
    for idata in fits.values():
        require_fit(idata)
    warn_of_other_data(fits)
    table = criteria_table(fits, n).set_axis(index_of(fits, "model"))
    for name, idata in fits.items():
        if np.isnan((result := idata["optimizer_result"])["log_likelihood"].item()):
            message = (
                f"{name!r} has no log-likelihood, and is not ranked. {result['message'].item()}"
            )
            warnings.warn(message, stacklevel=2)
    return table.sort_values(criterion, kind="stable")


def index_of(names: Iterable[Any], title: str) -> pd.Index:
    """An index in which a tuple is one name."""
    return pd.Index(list(names), name=title, tupleize_cols=False)


def check_size(n: float | None) -> None:
    """Refuse a sample size that has no logarithm."""
    if n is not None and not (isinstance(n, Real) and 0 < float(n) < np.inf):
        raise ValueError(f"n must be a positive number, not {n!r}.")


def criteria_table(fits: Mapping[Any, xr.DataTree], n: float | None = None) -> pd.DataFrame:
    """A row for each fit, all with one sample size."""
    check_comparable({name: idata["fit_settings"].attrs for name, idata in fits.items()})
    table = pd.DataFrame([_scores(idata) for idata in fits.values()])
    n = table["n"].min() if n is None else n
    deviance, size, label_entropy = -2 * table.log_likelihood, table.n_params, table.icl - table.bic
    table["n"] = int(n) if n % 1 == 0 else n
    table["bic"] = deviance + size * np.log(n)
    table["abic"] = deviance + size * np.log((n + 2) / 24)
    table["icl"] = table.bic + label_entropy
    return table[[*COLUMNS, *FURTHER, *[MCSE] * (MCSE in table)]]


def _scores(idata: xr.DataTree) -> dict[str, Any]:
    result = idata["optimizer_result"]
    row = {name: result[name].item() for name in (*COLUMNS, "n", MCSE) if name in result}
    if "n" not in row:  # An earlier version stored it only as a part of BIC.
        penalty = (row["bic"] + 2 * row["log_likelihood"]) / (row["n_params"] or np.nan)
        row["n"] = np.round(np.exp(penalty), 4)
    return row | separation(idata)


def check_comparable(restrictions: Mapping[Any, Mapping[Any, Any]]) -> None:
    """Refuse likelihoods with different improper priors, whose scale is arbitrary."""
    counts = {name: own["n_improper"] for name, own in restrictions.items() if "n_improper" in own}
    known = sorted(counts, key=counts.__getitem__)
    if known and counts[known[0]] != counts[known[-1]]:
        raise ValueError(
            f"The likelihood of {known[-1]!r} is restricted (REML): it integrates "
            f"{counts[known[-1]]} values over an improper prior, and that of {known[0]!r} "
            f"{counts[known[0]] or 'none'}, so they cannot be compared. Leave the fixed effects "
            "out of `latent=` in both, or give them proper priors."
        )
    designs = {
        n: own["improper_design"] for n, own in restrictions.items() if "improper_design" in own
    }
    for first, other in pairwise(designs):
        if not np.allclose(designs[first], designs[other], rtol=0, atol=1e-4):
            raise ValueError(
                f"The likelihoods of {first!r} and {other!r} are restricted (REML) by different "
                "fixed effects, so they cannot be compared. Leave those out of `latent=` in both."
            )


def warn_of_other_data(fits: Mapping[Any, xr.DataTree], stacklevel: int = 3) -> None:
    """Models may arrange the same values differently, so this looks at their moments alone."""
    moments = {}
    for name, idata in fits.items():
        weights = idata["fit_settings"].get("freq_weights")
        if "observed_data" in idata.children and weights is None:
            arrays = [array.values.ravel() for array in idata["observed_data"].data_vars.values()]
            values = np.concatenate(arrays, dtype=float)
            moments[name] = [np.isfinite(values).sum(), np.nansum(np.abs(values))]
    first, *others = [*moments] or [None]
    for name in others:
        if not np.allclose(moments[name], moments[first], rtol=1e-6, atol=0):
            warnings.warn(
                f"{first!r} and {name!r} were fitted to different observations, so their "
                "likelihoods cannot be compared.",
                stacklevel=stacklevel,
            )
            return
