"""The groups that describe each unit: its latents, and its log-likelihood."""

from collections.abc import Collection, Mapping

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph.traversal import ancestors

from pymc_em.analysis import Analysis
from pymc_em.estep.contract import Posterior
from pymc_em.estep.expectations import Expectations, MeanAndSd
from pymc_em.model.reading.annotations import range_of, state_labels, support_of
from pymc_em.model.types.variables import Domain, Latent
from pymc_em.results.datasets import as_dataset, coordinate, labelled, unused
from pymc_em.results.predictive.imputation import imputed
from pymc_em.results.var_names import is_wanted


def latent_dataset(
    analysis: Analysis,
    posterior: Posterior,
    x: np.ndarray | None = None,
    derived: Mapping[str, MeanAndSd] | None = None,
) -> xr.Dataset:
    """`z_probs`, `z_mode`, `b_mean` and so on, in each latent's own shape.

    Given the posterior's point `x`, an incomplete `y` has `y_mean` and `y_sd` in its full shape.
    `derived` has the moments of Deterministics.
    """
    model, arrays = analysis.model, {}
    incomplete = analysis.model_graph.incomplete
    holes = set() if x is None else {f"{source.name}_unobserved" for source in incomplete}
    used = {dim for name in _described(analysis) for dim in model.named_vars_to_dims.get(name, ())}
    for latent in analysis.problem.latents:
        if latent.name in holes:
            continue
        name = latent.name
        dims = [*(latent.dims or [None] * len(latent.shape)), unused(f"{name}_state", used)]
        for suffix, values in latent_arrays(latent, posterior).items():
            array, by_state = labelled(model, name, values, dims), values.ndim > len(latent.shape)
            if by_state:
                array = array.assign_coords({dims[-1]: latent.listed(values.shape[-1])})
                array = with_labels(array, analysis, latent)
            arrays[f"{name}_{suffix}"] = array
        if not latent.is_label:
            _note_bounds(arrays[f"{name}_mean"], latent.domain)
    for name in flat_latents(analysis):
        arrays[f"{name}_mean"].attrs["prior"] = "flat"
    for name, moments in (derived or {}).items():
        own = model.named_vars_to_dims.get(name)
        arrays |= {f"{name}_{key}": labelled(model, name, v, own) for key, v in moments.items()}
        if name in model.named_vars:
            _note_bounds(arrays[f"{name}_mean"], Domain(*range_of(model[name])))
    if x is None:
        return as_dataset(arrays)
    for source in incomplete:
        for suffix, values in imputed(analysis, posterior, x, source).items():
            arrays[f"{source.name}_{suffix}"] = labelled(model, source.name, values, source.dims)
        _note_bounds(arrays[f"{source.name}_mean"], Domain(*support_of(source)))
    return as_dataset(arrays)


def with_labels(array: xr.DataArray, analysis: Analysis, latent: Latent) -> xr.DataArray:
    """An array by state, with any labels of the components beside the states' numbers."""
    model, dim = analysis.model, str(array.dims[-1])
    labels = latent.is_label and state_labels(model, analysis.model_graph.sources, latent)
    name = unused(f"{latent.name}_label", model.coords)
    return array.assign_coords({name: coordinate(dim, labels)}) if labels else array


def _note_bounds(mean: xr.DataArray, domain: Domain) -> None:
    """So that an interval can be drawn within them, without the model."""
    bounds = np.min(domain.low), 1.0 if domain.simplex else np.max(domain.high)
    if np.isfinite(bounds).any() and not (domain.circular or domain.contrasts):
        mean.attrs["lower"], mean.attrs["upper"] = map(float, bounds)


def latent_arrays(latent: Latent, posterior: Posterior) -> dict[str, np.ndarray]:
    """What is reported of a latent, by suffix: in its own shape, and then by any states."""
    reports = dict(posterior.summaries.get(latent.name, {}))
    if latent.is_label:
        reports = {"probs": posterior.probabilities[latent.name]} | reports
    if latent.one_hot:
        reports["mode"] = np.eye(latent.n_states, dtype=int)[reports["mode"]]
    return {suffix: own.reshape(latent.shape + own.shape[1:]) for suffix, own in reports.items()}


def deterministics_of(analysis: Analysis, var_names: Collection[str] | None = None) -> Expectations:
    """The Deterministics of latents that are among `var_names`."""
    graphs = analysis.model_graph.latent_deterministics
    wanted = {name: graph for name, graph in graphs.items() if is_wanted(name, var_names)}
    return Expectations(analysis.whole.marginal, wanted)


def flat_latents(analysis: Analysis) -> list[str]:
    """Such as REML's fixed effects, and not those that a Potential gives a distribution."""
    model = analysis.model
    potentials = model.potentials if model.observed_RVs else []
    return [
        source.name
        for source in analysis.model_graph.sources
        if isinstance(source.rv.owner.op, pm.Flat | pm.HalfFlat)
        and any(effect.name == source.name for effect in analysis.problem.effects)
        and model[source.name] not in ancestors(potentials, blockers=model.basic_RVs)
    ]


def _described(analysis: Analysis) -> list[str]:
    """The model's variables whose dims may be those of the latents' group."""
    model_graph = analysis.model_graph
    return [
        *(s.name for s in model_graph.sources if s.name not in analysis.layout.parameters),
        *model_graph.latent_deterministics,
    ]


def undecided(analysis: Analysis) -> list[str]:
    """The Potentials that may or may not belong to the likelihood, which is then unknown."""
    return [
        name for name, own in analysis.model_graph.potentials.items() if own.role == "undecided"
    ]


def add_leaves(
    latents: xr.Dataset, analysis: Analysis, x: np.ndarray, var_names: Collection[str] | None = None
) -> xr.Dataset:
    """`latents` with the outputs of those that no data depend on, which took no part in the fit."""
    graph = analysis.model_graph
    known = {*graph.deterministics, *graph.latent_deterministics}
    others = [v.name for v in analysis.model.deterministics if v.name not in known]
    wanted = [name for name in (*graph.leaves, *others) if is_wanted(name, var_names)]
    if not graph.leaves or not wanted or (whole := analysis.with_leaves) is None:
        return latents
    posterior = whole.posterior(x)
    derived = deterministics_of(whole, wanted)(x, posterior, False)
    every = latent_dataset(whole, posterior, x, derived)
    return latents.assign({name: array for name, array in every.items() if name not in latents})


def unit_log_likelihood(analysis: Analysis, posterior: Posterior) -> xr.Dataset:
    """The marginal log-likelihood of each unit."""
    values, model = posterior.unit_log_likelihood, analysis.model
    values = np.full(len(values), np.nan) if undecided(analysis) else values
    arrays = {
        part.name: labelled(model, part.name, np.reshape(values[part.units], part.shape), part.dims)
        for part in analysis.problem.units.parts
    }
    return as_dataset(arrays, ("chain", "draw"))
