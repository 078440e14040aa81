"""Errors that hold if the model is wrong: from the spread of the units' own scores."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from pymc_em.inference.curvature import ObservedInformation
from pymc_em.inference.fitted import Fitted, require_in_memory
from pymc_em.model.parameters.labelled import by_unit
from pymc_em.model.problem import Problem
from pymc_em.optimize.local import STEP
from pymc_em.optimize.objective import Objective
from pymc_em.settings import check_choice


def with_covariance(
    fitted: Fitted, curvature: ObservedInformation, cov: str, cluster: Any
) -> ObservedInformation:
    """The Gaussian with the covariance that `cov` and `cluster` ask for."""
    check_choice("cov", cov, "observed", "sandwich")
    if cov == "observed" and cluster is None:
        return curvature
    require_in_memory(fitted.analysis, "The sandwich", "Fit a sample of the units for it.")
    whole, model = fitted.analysis.whole, fitted.analysis.model
    return sandwich(whole, curvature, by_unit(cluster, whole.problem.units, model))


def sandwich(
    objective: Objective, curvature: ObservedInformation, cluster: Any = None
) -> ObservedInformation:
    """The Gaussian with the sandwich's covariance. `objective` has the units of zero weight too."""
    problem, prior, space, root = (
        objective.problem,
        objective.prior,
        curvature.space,
        curvature.root,
    )
    owners = _clusters(problem, cluster)
    units = np.flatnonzero((owners >= 0) & (problem.units.weights > 0))
    weights, owners = problem.units.weights[units], np.unique(owners[units], return_inverse=True)[1]
    if not owners.any():
        raise ValueError(
            "The sandwich needs many independent units or clusters, but the data are all one, as "
            "a single series, crossed effects and REML's fixed effects make them. Use `bootstrap`."
        )
    if not len(root):
        return curvature
    # A weight is that many independent copies of a unit, unless they share a cluster.
    copies = np.ones(owners.max() + 1)
    if cluster is None:
        copies[owners], weights = weights, np.ones(len(units))
    total = scipy.sparse.csr_array((weights, (owners, np.arange(len(units)))))
    step = STEP * np.sqrt(problem.units.weights[units].mean())
    u = curvature.u + step * np.stack([root, -root], 1)
    x, changes = space.constrain(space.bounded(u)), []
    for pairs in objective.batches(x):
        above, below = map(objective.marginal.unit_log_likelihoods, pairs.swapaxes(0, 1))
        changes.append(total @ (above[:, units] - below[:, units]).T)
    scores = np.hstack(changes) / (2 * step)
    scores -= np.average(scores, 0, copies)  # A prior keeps their sum from zero.
    spread = (copies * scores.T) @ scores
    if prior.factors:
        # The prior is taken as right, so that a right model gets its posterior's covariance.
        above, below = space.gradient(u, x, prior(x)[1]).swapaxes(0, 1)
        spread += np.nan_to_num(below - above) @ root.T / (2 * step)
    values, vectors = np.linalg.eigh((spread + spread.T) / 2)
    return replace(curvature, root=(vectors * np.sqrt(values.clip(0))) @ vectors.T @ root)


def _clusters(problem: Problem, cluster: Any) -> np.ndarray:
    """A number for each unit, which those of one cluster share; -1 if it is no observation."""
    units, owners = problem.units, np.full(len(problem.units), -1)
    parts, counted = units.counted_parts, units.counted
    size = parts[0].units.stop - parts[0].units.start
    # Variables of one shape that share no latent are columns of the same rows.
    count = size if size > 1 and len({part.shape for part in parts}) == 1 else len(counted)
    ids = np.arange(count) if cluster is None else _ids(cluster)
    if len(ids) in (count, len(counted)):
        owners[counted] = np.resize(ids, len(counted))
        return owners
    if count == size and len(ids) == parts[0].shape[0]:
        owners[counted] = np.resize(ids.repeat(size // len(ids)), len(counted))
        return owners
    for term, of_rows in zip(problem.terms, units.of_rows):
        if term.kind == "data" and term.n_rows == len(ids):
            owners[of_rows] = ids
            if (owners[of_rows] != ids).any():
                raise ValueError(f"cluster separates rows of '{term.name}' that share a latent.")
    if (owners[counted] < 0).any():
        raise ValueError(
            f"cluster has {len(ids)} ids, but it needs one for each of the {count} units. A unit "
            "is a row, a group of rows that share a latent, or a sequence."
        )
    return owners


def _ids(cluster: Any) -> np.ndarray:
    ids = pd.Series(np.ma.ravel(cluster)).factorize()[0]
    if (ids < 0).any():
        raise ValueError(f"cluster has a missing id, at position {ids.argmin()}.")
    return ids
