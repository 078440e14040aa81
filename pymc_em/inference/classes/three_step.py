"""Relate classes to variables outside the model, allowing for errors of classification.

Each unit is assigned to its likeliest class, and the posterior probabilities say how often that is
wrong. Means are corrected as by Bolck, Croon and Hagenaars, and regressions as by Vermunt.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # It loads `optimize` and `stats`, which are slow to import, on first use.
import xarray as xr
from scipy.special import softmax

from pymc_em.inference.classes.memberships import Memberships, label_names, state_names
from pymc_em.inference.fitted import ModelLike, require_fit


def three_step(
    idata: xr.DataTree,
    model: ModelLike = None,
    *,
    outcome: Any = None,
    covariates: Any = None,
    var_name: str | None = None,
) -> pd.DataFrame:
    """An outcome's mean in each class, or a regression of class on covariates.

    The classes stay as they were fitted. Give either `outcome` or `covariates`. Elements with a
    missing value are left out.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit with a label.
    model : optional
        Not needed.
    outcome : array, optional
        A number for each element of the label.
    covariates : array, DataFrame or dict, optional
        A row for each element of the label. An intercept is added, and columns of text become
        indicators of each level after the first.
    var_name : str, optional
        The label, if there are several.

    Returns
    -------
    pandas.DataFrame
        ``estimate`` and ``se``: by class for an outcome, and by class and term for covariates, as
        log-odds against the first class. ``attrs["pvalue"]`` is that of Wald's test that the means
        are equal, or that no covariate matters.

    Examples
    --------
    >>> y = np.r_[np.linspace(-1, 1, 20), np.linspace(9, 11, 20)]
    >>> with pm.Model():
    ...     _ = pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 5, 5, shape=2), 1, observed=y)
    ...     idata = pymc_em.fit(random_seed=0, progressbar=False)
    >>> pymc_em.three_step(idata, outcome=2 * y)["estimate"].round().abs().tolist()
    [0.0, 20.0]
    """
    require_fit(idata)
    if (outcome is None) == (covariates is None):
        raise ValueError("three_step takes either `outcome` or `covariates`.")
    label = _label(idata, var_name)
    name, given = ("outcome", outcome) if covariates is None else ("covariates", covariates)
    frame = _by_element(name, given, label.probs)
    kept = frame.notna().all(axis=1).to_numpy() & (label.weights > 0)
    probs, classes = label.table, pd.Index(state_names(label.probs), name="class")
    assigned = np.eye(len(classes))[probs.argmax(1)]
    if (empty := label.weights[kept] @ assigned[kept] == 0).any():
        raise ValueError(
            f"Class {classes[empty][0]} is not the likeliest of any unit with a value of `{name}`, "
            "so nothing can be said of it. Fit fewer classes."
        )
    # (class, assigned class): the probability of each assignment.
    errors = (label.weights * probs.T) @ assigned / (label.weights @ probs)[:, None]
    weights, units, assigned = label.weights[kept], label.units[kept], assigned[kept]
    if covariates is None:
        if frame.shape[1] > 1 or not pd.api.types.is_numeric_dtype(frame.dtypes.iloc[0]):
            raise ValueError("outcome must be one number for each unit, such as `y == 'yes'`.")
        y, shares = frame[kept].to_numpy(float), assigned @ np.linalg.inv(errors)
        estimate = weights @ (shares * y) / (weights @ shares)
        influence = shares * (y - estimate) / (weights @ shares)
        index, contrasts = classes, np.diff(np.eye(len(classes)), axis=0)
    else:
        design = pd.get_dummies(frame[kept].apply(_used_levels), drop_first=True)
        estimate, influence = _regression(design.to_numpy(float), assigned @ errors.T, weights)
        terms = ["intercept", *map(str, design.columns)]
        index = pd.MultiIndex.from_product([classes[1:], terms], names=["class", "term"])
        contrasts = np.eye(len(index))[np.arange(len(index)) % len(terms) > 0]
    # The steps of one sequence are not independent. A lone sequence can only treat them so.
    if len(np.unique(units)) > len(estimate):
        firsts = np.flatnonzero(np.diff(units, prepend=-1))
        influence, weights = np.add.reduceat(influence, firsts), weights[firsts]
    covariance = (weights * influence.T) @ influence
    table = pd.DataFrame({"estimate": estimate, "se": np.sqrt(np.diag(covariance))}, index)
    gaps, spread = contrasts @ estimate, contrasts @ covariance @ contrasts.T
    unit = np.sqrt(np.diag(spread)) + 1e-300
    wald = gaps / unit @ np.linalg.pinv(spread / unit / unit[:, None]) @ (gaps / unit)
    pvalue = scipy.stats.chi2.sf(wald, len(gaps))
    table.attrs.update(statistic=float(wald), df=len(gaps), pvalue=float(pvalue))
    return table


def _label(idata: xr.DataTree, name: str | None) -> Memberships:
    names = label_names(idata)
    name = name or (names[0] if len(names) == 1 else None)
    if name is None or f"{name}_probs" not in idata["latent_posterior"]:
        listed = f"pass one of {names} as `var_name`" if names else "this result has none"
        raise ValueError(f"three_step needs one label and its probabilities: {listed}.")
    label = Memberships.of(idata, name)
    if label.probs.shape[-1] < 2:
        raise ValueError(f"'{name}' has one class, so there are none to compare.")
    if np.isnan(label.weights).any():
        raise ValueError(f"freq_weights do not fall on the rows of '{name}'. Repeat rows instead.")
    return label


def _by_element(name: str, given: Any, probs: xr.DataArray) -> pd.DataFrame:
    """The values with a row for each element of the label."""
    shape, size = probs.shape[:-1], probs[..., 0].size
    if isinstance(given, pd.Series | dict) or (
        isinstance(given, pd.DataFrame) and len(given) == size
    ):
        frame, dim = pd.DataFrame(given), probs.dims[0]
        labels = pd.Index(probs[dim].values)
        if "_dim_" not in str(dim) and labels.is_unique and {*frame.index} == {*labels}:
            frame = frame.loc[labels]
    else:
        values = np.ma.asarray(given)
        if values.shape[: len(shape)] == shape or values.shape[:1] == (size,):
            values = values.reshape(size, -1)
        frame = pd.DataFrame(values.reshape(len(values), -1)).add_prefix("x")
    if len(frame) != size:
        raise ValueError(f"{name} has {len(frame)} rows, but the label has shape {shape}.")
    if np.isinf(frame.select_dtypes("number").to_numpy(float)).any():
        raise ValueError(f"{name} has an infinite value.")
    return frame.infer_objects()


def _used_levels(column: pd.Series) -> pd.Series:
    return column.cat.remove_unused_categories() if column.dtype == "category" else column


def _regression(
    x: np.ndarray, likelihoods: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients, and each row's influence on them. `likelihoods` is (row, class)."""
    centre, spread = x.mean(0), x.std(0)
    z = np.column_stack([np.ones(len(x)), (x - centre) / np.where(spread > 0, spread, 1)])
    if not x.size or not np.ptp(x, axis=0).all() or np.linalg.matrix_rank(z) < z.shape[1]:
        raise ValueError("Some covariates are constant or collinear. The intercept is added here.")
    count, shares = likelihoods.shape[1] - 1, weights / weights.sum()

    def classes(b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their probabilities before and after the assignment is known, and its own."""
        prior = softmax(np.pad(z @ b.reshape(count, -1).T, ((0, 0), (1, 0))), 1)
        total = np.vecdot(prior, likelihoods) + 1e-300
        return prior[:, 1:], (prior * likelihoods / total[:, None])[:, 1:], total

    def scores(b: np.ndarray) -> np.ndarray:
        prior, posterior, _ = classes(b)
        return ((posterior - prior)[..., None] * z[:, None]).reshape(len(z), -1)

    def information(b: np.ndarray) -> np.ndarray:
        prior, posterior = (p[..., None] * (np.eye(count) - p[:, None]) for p in classes(b)[:2])
        matrix = np.einsum("i,ikl,ia,ib->kalb", shares, prior - posterior, z, z, optimize=True)
        return matrix.reshape(len(b), -1)

    b = scipy.optimize.minimize(
        lambda b: (-shares @ np.log(classes(b)[2]), -shares @ scores(b)),
        np.zeros(count * z.shape[1]),
        method="trust-exact",
        jac=True,
        hess=information,
        options={"gtol": 1e-10},
    ).x
    if np.linalg.eigvalsh(information(b))[0] < 1e-8:
        raise ValueError(
            "The covariates rule a class out for some units, so a coefficient is infinite. Merge "
            "rare levels, or drop that covariate."
        )
    unscale = np.block([[np.ones((1, 1)), -centre / spread], [0 * x[:1].T, np.diag(1 / spread)]])
    unscale = np.kron(np.eye(count), unscale)
    return unscale @ b, scores(b) @ np.linalg.solve(information(b) * weights.sum(), unscale.T)
