"""The latents that go with draws of the parameters, each drawn given its draw and the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.estep.draws import draw_latents
from pymc_em.inference.fitted import Fitted, require_in_memory
from pymc_em.model.scenario.future import MOST_LAGS, series_of
from pymc_em.model.types.variables import Latent
from pymc_em.results.datasets import by_model_dims
from pymc_em.settings import names_of


def wanted_latents(fitted: Fitted, var_names: Sequence[Any] | None) -> list[Latent]:
    """Those that `var_names` lists, or else those of groups and fields."""
    analysis = fitted.analysis
    free = {rv.name for rv in analysis.model.free_RVs}
    latents = [latent for latent in analysis.problem.latents if latent.name in free]
    if var_names is None:
        return [v for v in latents if not (analysis.in_blocks or _is_per_row(analysis, v))]
    names = set(names_of(var_names))
    for name in names - {v.name for v in latents} - {*map(str, fitted.idata["posterior"])}:
        raise ValueError(
            f"var_names has '{name}', which is neither a parameter nor one of the latents: "
            f"{[latent.name for latent in latents]}."
        )
    if wanted := [latent for latent in latents if latent.name in names]:
        require_in_memory(fitted.analysis, "Drawing the latents", "Use `compute_latents`.")
    return wanted


def _is_per_row(analysis: Analysis, latent: Latent) -> bool:
    """Whether the latent has values of its own for each row or step of the data."""
    problem, sources = analysis.problem, {s.name: s for s in analysis.model_graph.sources}
    source = sources.get(latent.name)
    if source is None or latent.times is not None:  # Missing values, or a chain.
        return True
    shapes = [s.shape for s in sources.values() if s.data is not None and s is not source]
    shapes = shapes or [term.row_shape for term in problem.terms if term.kind == "data"]
    if (place := series_of([*sources.values()], problem.latents).get(latent.name)) is not None:
        return any(
            -1 <= latent.shape[place] - n <= min(MOST_LAGS, n // 4)
            for shape in shapes
            for n in shape
        )
    if not latent.shape or latent.shape[:1] not in (shape[:1] for shape in shapes):
        return False
    for term in problem.terms:  # In a field, some term ties the values of different rows.
        if len(own := [np.asarray(s.sites) for s in term.slots if s.latent is latent]) > 1:
            rows = np.ma.masked_less(own, 0) // (latent.size // latent.shape[0])
            if (rows.max(0) > rows.min(0)).any():
                return False
    return True


def latents_dataset(
    analysis: Analysis, latents: Sequence[Latent], x: np.ndarray, rng: np.random.Generator
) -> xr.Dataset:
    """One chain of the latents, for `x` (draw, P)."""
    names, values = [latent.name for latent in latents], {}
    drawn = draw_latents(analysis.problem, x, rng, analysis.target.e_step, names) if names else {}
    for latent in latents:
        own = drawn[latent.name]
        if contrasts := latent.domain.contrasts:
            own = contrasts.elements(own)
        own = own.reshape(1, len(x), *latent.shape)
        if latent.is_label:
            own = (np.eye(latent.n_states) if latent.one_hot else np.asarray(latent.states))[own]
        values[latent.name] = own.astype(latent.value.dtype)
    return by_model_dims(analysis.model, values, ["chain", "draw"])
