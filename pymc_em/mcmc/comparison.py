"""`compare_to_mcmc`: the estimate beside the posterior."""

import warnings
from collections.abc import Sequence

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from pymc_em.errors import ModeWarning
from pymc_em.inference.draws import packed_draws
from pymc_em.inference.fitted import ModelLike, resolve
from pymc_em.inference.uncertainty.summary import summary
from pymc_em.mcmc.modes import mode_of_fit, with_priors
from pymc_em.mcmc.relabelling import posterior_of, relabelled
from pymc_em.mcmc.rivals import shortfall
from pymc_em.model.types.space import shortest_turn
from pymc_em.settings import chosen_names


def compare_to_mcmc(
    idata: xr.DataTree,
    mcmc: xr.DataTree,
    model: ModelLike = None,
    *,
    var_names: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Set the fit beside MCMC draws, after giving them its label order.

    Parameters
    ----------
    idata : xarray.DataTree
        A result of `fit`.
    mcmc : xarray.DataTree
        From `pm.sample` or `sample`.
    model : pm.Model or EM, optional
        By default, the model on the context stack.
    var_names : str or list of str, optional
        By default, the parameters. Deterministics may be named too.

    Returns
    -------
    pandas.DataFrame
        One row for each scalar: ``estimate``, ``se``, ``mcmc_mean``, ``mcmc_sd``, ``z`` (the
        estimate less the mean, over ``mcmc_sd``) and ``r_hat``. Its ``attrs["worse_chains"]`` maps
        each chain that sits in a worse mode than the fit to its shortfall in nats.

    Warns
    -----
    ModeWarning
        If there are such chains.

    Examples
    --------
    >>> from arviz_base import from_dict
    >>> with pm.Model() as model:
    ...     _ = pm.Normal("y", pm.Flat("mu"), 1, observed=[1, 2, 2, 3])
    >>> idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    >>> draws = np.random.default_rng(0).normal(2, 0.5, (2, 200))  # As if from pm.sample.
    >>> mcmc = from_dict({"posterior": {"mu": draws}})
    >>> pymc_em.compare_to_mcmc(idata, mcmc, model)[["estimate", "mcmc_mean"]].round(1)
        estimate  mcmc_mean
    mu       2.0        2.0
    """
    table, _ = side_by_side(idata, mcmc, model, var_names)
    return table


def side_by_side(
    idata: xr.DataTree, mcmc: xr.DataTree, model: ModelLike, var_names: str | Sequence[str] | None
) -> tuple[pd.DataFrame, np.ndarray]:
    """The table of `compare_to_mcmc`, and the relabelled draws as (row, chain, draw)."""
    fitted = resolve(idata, model)
    with fitted.estimator.working():
        fitted.check_data()
        # Under maximum likelihood the fit's order is arbitrary, so the priors have no say in it.
        posterior = relabelled(fitted, mcmc)
    if var_names is None:
        var_names = [name for name in fitted.analysis.layout.parameters if name in posterior]
    names = chosen_names(var_names, list(map(str, posterior)))
    table = summary(idata, fitted.estimator, var_names=names)[["estimate", "se"]].copy()
    for name, support in fitted.analysis.space.supports.items():
        if support.circular and name in names:  # Draws on both sides of pi are neighbours.
            centre = fitted.analysis.layout.value(fitted.x, name)
            turned = centre + shortest_turn(posterior[name].values - centre)
            posterior = posterior.assign({name: posterior[name].copy(data=turned)})
    lead = posterior.sizes["chain"], posterior.sizes["draw"]
    columns = np.concatenate(
        [posterior[n].values.reshape(*lead, -1) for n in names], -1, dtype=float
    )
    draws = np.moveaxis(columns, -1, 0)
    varies = np.ptp(draws, (1, 2)) > 1e-12 * np.abs(draws).max((1, 2))
    table["mcmc_mean"], table["mcmc_sd"] = draws.mean((1, 2)), draws.std((1, 2), ddof=1) * varies
    table["z"] = (table["estimate"] - table["mcmc_mean"]) / table["mcmc_sd"].where(varies)
    table["r_hat"] = np.nan
    if varies.any() and lead[0] > 1:
        table.loc[varies, "r_hat"] = arviz_stats.rhat(draws[varies], chain_axis=1, draw_axis=2)

    table.attrs["worse_chains"] = worse = _worse_chains(idata, fitted.estimator, mcmc)
    if worse:
        listed = ", ".join(f"chain {chain} by {nats:.1f} nats" for chain, nats in worse.items())
        warnings.warn(
            f"{len(worse)} of {lead[0]} chains sit in a worse mode than the fit: {listed}. Their "
            "draws are in the table. Start the chains at the fit, with `pymc_em.sample`.",
            ModeWarning,
            stacklevel=3,
        )
    return table, draws


def _worse_chains(idata: xr.DataTree, model: ModelLike, mcmc: xr.DataTree) -> dict[int, float]:
    fitted, posterior = with_priors(idata, model), posterior_of(mcmc)
    with fitted.estimator.working():
        mode, chains = mode_of_fit(fitted), packed_draws(fitted.analysis, posterior)
        gaps = [shortfall(mode, fitted.analysis.space.with_fixed(draws)) for draws in chains]
    return {chain: gap for chain, gap in zip(posterior["chain"].values.tolist(), gaps) if gap}
