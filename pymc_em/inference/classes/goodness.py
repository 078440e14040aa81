"""How well a model of categorical answers reproduces their table of counts.

The probability of any cell is the model's own likelihood for a respondent who gave those answers
and no others, so this serves every kind of latent.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations, product

import numpy as np
import pandas as pd
import scipy  # It loads `stats`, which is slow to import, on first use.
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_em.inference.classes.response_table import ResponseTable, numbered
from pymc_em.inference.fitted import ModelLike, require_in_memory, resolve
from pymc_em.model.types.ranges import ranks

type Expect = Callable[[int, int, np.ndarray], np.ndarray]
"""From two items and the respondents' weights to the expected counts of each pair of answers."""

LEAST_PER_STRATUM = 5


@dataclass(frozen=True, eq=False)
class GoodnessOfFit:
    """The outcome of `goodness_of_fit`.

    Examples
    --------
    >>> answers = [[0, 1], [1, 0]] + [[0, 0], [1, 1]] * 4
    >>> with pm.Model() as model:  # It takes the two items as independent.
    ...     _ = pm.Bernoulli("y", pm.Uniform("p", shape=2), observed=answers)
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> check = pymc_em.goodness_of_fit(idata, model)
    >>> round(check.g2, 2), check.df
    (3.85, 1)
    """

    g2: float
    """The likelihood-ratio statistic against the table of answer patterns."""
    df: int
    """The table's free cells, less the free parameters."""
    pvalue: float
    """From the chi-squared distribution, which needs most patterns to be expected a few times."""
    bivariate_residuals: pd.DataFrame = field(repr=False)
    """For each pair of items, Pearson's statistic of their table over its degrees of freedom."""


def goodness_of_fit(idata: xr.DataTree, model: ModelLike = None) -> GoodnessOfFit:
    """Test a model of categorical answers against their table, as a whole and pair by pair.

    Respondents who differ in their covariates, or in the items that they answered, have separate
    tables. If those are nearly as many as the respondents, `pvalue` is NaN.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    model : pm.Model or EM, optional
        By default, the model on the context stack.

    Returns
    -------
    GoodnessOfFit

    Examples
    --------
    >>> answers = np.repeat([[0, 0], [0, 1], [1, 0], [1, 1]], [30, 10, 10, 30], axis=0)
    >>> with pm.Model():
    ...     _ = pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=2), observed=answers)
    ...     found = pymc_em.goodness_of_fit(pymc_em.fit(progressbar=False))
    >>> round(found.g2, 1), found.df
    (20.9, 1)
    """
    fitted = resolve(idata, model)
    require_in_memory(
        fitted.analysis, "goodness_of_fit", "Count the patterns, and use `freq_weights`."
    )
    with fitted.estimator.working():
        fitted.check_data()
        responses = ResponseTable(fitted)
        counted, answers = responses.weights > 0, responses.answers
        logps, weights = responses.logps(fitted.analysis)[counted], responses.weights[counted]
        strata = responses.strata(~np.isnan(answers))[counted]
        patterns = numbered(np.column_stack([strata, np.nan_to_num(answers[counted], nan=-1)]))
        observed = np.bincount(patterns, weights)[patterns] / np.bincount(strata, weights)[strata]
        g2 = max(2 * float(weights @ (np.log(observed) - logps)), 0.0)
        asked = ~np.isnan(answers[counted][np.unique(strata, return_index=True)[1]])
        sizes = np.array([len(levels) for levels in responses.levels], object)
        df = sum(sizes[own].prod() - 1 for own in asked) - int(
            idata["optimizer_result"]["n_params"]
        )
        testable = df > 0 and weights.sum() >= LEAST_PER_STRATUM * len(asked)
        pvalue = float(scipy.stats.chi2.sf(g2, float(df))) if testable else np.nan
        return GoodnessOfFit(g2, df, pvalue, _bivariate_residuals(responses))


def _bivariate_residuals(responses: ResponseTable) -> pd.DataFrame:
    answers, levels = responses.answers, responses.levels
    table = np.full((len(levels),) * 2, np.nan)
    expect = len(levels) > 1 and (_by_class(responses) or _by_cell(responses))
    for j, k in combinations(range(len(levels)), 2):
        weights = responses.weights * ~np.isnan(answers[:, [j, k]]).any(1)
        seen = (weights * (answers[:, j] == levels[j][:, None])) @ (answers[:, [k]] == levels[k])
        expected = expect(j, k, weights)  # type: ignore[operator]
        possible = expected > 1e-10 * weights.sum()
        if possible.any() and (df := (possible.any(0).sum() - 1) * (possible.any(1).sum() - 1)):
            pearson = np.sum((seen - expected)[possible] ** 2 / expected[possible])
            table[j, k] = table[k, j] = pearson / df
    return pd.DataFrame(table, responses.items, responses.items)


def _by_cell(responses: ResponseTable) -> Expect:
    """Respondents with the same covariates share out the cells, and each is asked one at a time."""
    answers, levels = responses.answers, responses.levels
    pairs = combinations(range(len(levels)), 2)
    j, k, a, b = np.transpose([(j, k, *c) for j, k in pairs for c in product(levels[j], levels[k])])
    strata, whole = responses.strata(responses.held), responses.held.all(1)
    if whole.sum() > 1 and len(np.unique(strata[whole])) == 1:
        strata[:] = 0  # Nothing sets respondents apart but their gaps.
    else:
        whole[:] = True
    probabilities, rows = np.zeros((strata.max() + 1, len(j))), np.flatnonzero(whole)
    turns, sizes = ranks(strata[rows]), np.bincount(strata[rows])[strata[rows]]
    for round_ in range(-(-len(j) // sizes.min())):
        at, given = (turns + round_ * sizes) % len(j), np.full(answers.shape, np.nan)
        given[rows, j[at]], given[rows, k[at]] = a[at], b[at]
        given[~responses.held] = np.nan
        idle = np.isnan(given).all(1)  # They keep their answers, so that some are left.
        logps = responses.logps(responses.given(np.where(idle[:, None], answers, given)))
        probabilities[strata[rows], at] = np.exp(logps[rows])
    return lambda one, other, weights: np.reshape(
        np.bincount(strata, weights) @ probabilities[:, (j == one) & (k == other)],
        (len(levels[one]), -1),
    )


def _by_class(responses: ResponseTable) -> Expect | None:
    """Answers that are independent given one class need only a pass for each possible answer."""
    analysis, x, answers = responses.fitted.analysis, responses.fitted.x, responses.answers
    problem, handles = analysis.problem, {source.handle for source in responses.sources}
    parents = [v for source in analysis.model_graph.sources for v in source.rv.owner.inputs]
    if len(problem.latents) != 1 or problem.effects or handles & {*ancestors(parents, handles)}:
        return None
    (label,), width = problem.labels, max(map(len, responses.levels))
    if not label.size == len(problem.units) == len(answers):
        return None
    table = np.zeros((*answers.shape, width, label.n_states))
    for at in range(width):
        same = np.broadcast_to(
            [own[min(at, len(own) - 1)] for own in responses.levels], answers.shape
        )
        fits = responses.given(same).posterior(x).fits
        if sorted(fit.term.name for fit in fits) != sorted(responses.places):
            return None
        for fit in fits:
            term, places = fit.term, responses.places[fit.term.name]
            if fit.elements.size != label.n_states * places[0].size:
                return None
            logps = term.unfolded(np.moveaxis(fit.elements, -2, 0), 1)
            table[(*places, at)] = np.exp(np.moveaxis(logps, 0, -1))
    # With no answers, a respondent's posterior is the prior. Someone has to keep theirs.
    prior, sites = np.zeros((len(answers), label.n_states)), problem.units.of_sites[label.name]
    answered = np.flatnonzero(~np.isnan(answers).all(1))
    for kept in (np.arange(len(answers)) == row for row in answered[[0, -1]]):
        found = responses.given(np.where(kept[:, None], answers, np.nan)).posterior(x)
        prior[~kept] = found.probabilities[label.name][np.argsort(sites)][~kept]
    return lambda j, k, weights: np.einsum(
        "ic,iac,ibc->ab", weights[:, None] * prior, table[:, j], table[:, k]
    )[: len(responses.levels[j]), : len(responses.levels[k])]
