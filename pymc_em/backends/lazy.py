"""The groups of a result that grow with the data, as Dask arrays with a chunk for each block.

Which axis of a variable follows the rows, or the groups, shows in how it grows from one run of
first rows to a longer one.
"""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.backends.arrays import as_numbers
from pymc_em.backends.blocked import BlockedAnalysis
from pymc_em.backends.pieces import Cut
from pymc_em.backends.template import Template
from pymc_em.compute.executor import on_worker
from pymc_em.results.datasets import coordinate, labelled
from pymc_em.results.groups import Groups, data_groups, estimate_groups
from pymc_em.results.var_names import chosen_latents, is_wanted

_log = logging.getLogger("pymc_em")


def lazy_groups(
    analysis: BlockedAnalysis, x: np.ndarray, hard: bool, var_names: Collection[str] | None
) -> Groups:
    """They read the data again when computed, so they outlive the fit and its workers."""
    import dask

    groups: Groups = {}
    short, long = (probe.analysis for probe in analysis.probes)
    gaps = {name: states for own in analysis.block_stats for name, states in own.incomplete.items()}
    estimates = partial(_estimates, x=x, hard=hard, var_names=var_names, incomplete=gaps)
    for name, cause in analysis.template.omitted.items():
        if is_wanted(name, var_names):
            _log.warning("The result leaves out a Deterministic: %s", cause)
    for report, shorter, longer in (
        (partial(_on_analysis, estimates), estimates(short), estimates(long)),
        (_on_model, data_groups(short.model), data_groups(long.model)),
    ):
        job = _as_arrays, report, analysis.delayed_template
        blocks = [
            dask.delayed(on_worker)(*job, cut, _under_new_keys(analysis.dataset.unread(cut)))
            for cut in analysis.cuts
        ]
        for group, dataset in longer.items():
            arrays = {
                name: _joined(analysis, blocks, group, shorter[group].get(name), array)
                for name, array in dataset.items()
            }
            groups[group] = xr.Dataset({n: a for n, a in arrays.items() if a is not None})
    return groups


def _under_new_keys(parts: Mapping[str, Any]) -> dict[str, Any]:
    """The scheduler remembers the fit's slices, and warns if their keys come fused another way."""
    return {
        name: part.map_blocks(np.asanyarray, name=f"rows-{uuid4().hex}", dtype=part.dtype)
        if hasattr(part, "dask")
        else part
        for name, part in parts.items()
    }


def _estimates(
    analysis: Analysis,
    x: np.ndarray,
    hard: bool,
    var_names: Collection[str] | None,
    incomplete: Mapping[str, np.ndarray | None],
) -> Groups:
    """A variable that has gaps in any block is reported in every block."""
    groups = estimate_groups(analysis, x, hard, analysis.posterior(x, hard), var_names)
    known: dict[str, xr.DataArray] = {}
    for source in analysis.model_graph.sources:
        if (name := source.name) in incomplete and source.missing is None:
            data = labelled(analysis.model, name, source.data, source.dims)
            known |= {f"{name}_mean": data * 1.0, f"{name}_sd": data * 0.0}
            if (states := incomplete[name]) is not None:
                labels = xr.DataArray(states, {f"{name}_state": states})
                known |= {f"{name}_mode": data, f"{name}_probs": (data == labels) * 1.0}
    latents = groups["latent_posterior"].assign(known)
    return groups | {"latent_posterior": chosen_latents(latents, var_names)}


def _on_analysis(
    report: Callable[[Analysis], Groups], template: Template, cut: Cut, read: Mapping[str, Any]
) -> Groups:
    return report(template.analyse(template.row_layout.piece(cut, read)))


def _on_model(template: Template, cut: Cut, read: Mapping[str, Any]) -> Groups:
    """The data as they were given, without the block's own numbering of the groups."""
    piece = template.row_layout.piece(cut, read)
    given = {name: as_numbers(read[name]) for name in piece.values}
    return data_groups(template.model(replace(piece, values=given)))


def _as_arrays(report: Callable[..., Groups], *arguments: Any) -> dict[str, dict[Any, np.ndarray]]:
    groups = report(*arguments)
    return {group: {name: a.values for name, a in own.items()} for group, own in groups.items()}


def _joined(
    analysis: BlockedAnalysis,
    blocks: list[Any],
    group: str,
    short: xr.DataArray | None,
    long: xr.DataArray,
) -> xr.DataArray | None:
    """The variable for all of the data; None for one that is no join of blocks, such as a mean."""
    import dask
    import dask.array

    if short is None or short.ndim != long.ndim:
        return None
    if not (found := _long_axis(analysis, short.shape, long.shape)):
        return long if short.equals(long) else None
    axis, spans = found
    dtype, chunks = np.promote_types(short.dtype, long.dtype), []
    for block, span in zip(blocks, spans):
        shape = (*long.shape[:axis], span.stop - span.start, *long.shape[axis + 1 :])
        chunk = dask.delayed(_chunk)(block, group, long.name, (slice(None),) * axis + (span,))
        chunks.append(dask.array.from_delayed(chunk, shape, dtype))
    dim, values = long.dims[axis], dask.array.concatenate(chunks, axis)
    coords = {name: labels.variable for name, labels in long.coords.items() if name != dim}
    labels = analysis.dataset.coords.get(str(dim), analysis.own_coords.get(dim))
    if labels is not None and len(labels) == values.shape[axis]:
        labels = np.asarray(labels) if dim in analysis.dataset.coords else labels
        plain = isinstance(labels, np.ndarray) and labels.dtype != object
        coords[dim] = xr.Variable([dim], labels) if plain else coordinate(str(dim), list(labels))
    return xr.DataArray(values, dims=long.dims, coords=coords, attrs=long.attrs)


def _chunk(block: dict, group: str, name: str, index: tuple[slice, ...]) -> np.ndarray:
    return block[group][name][index]


def _long_axis(
    analysis: BlockedAnalysis, short: tuple[int, ...], long: tuple[int, ...]
) -> tuple[int, list[slice]] | None:
    """The axis that follows the data, and the part of it that each block answers for."""
    a, b = (probe.cut for probe in analysis.probes)
    ways = {(a.rows.stop, b.rows.stop): [_from_zero(cut.rows) for cut in analysis.cuts]}
    for number, level in enumerate(analysis.dataset.row_layout.levels):
        spans = [cut.groups[number] for cut in analysis.cuts]
        if level.renumbered:
            spans = [_from_zero(span) for span in spans]
        else:
            ways[level.size, level.size] = spans
        ways.setdefault((a.groups[number].stop, b.groups[number].stop), spans)
    changed = [axis for axis, (m, n) in enumerate(zip(short, long)) if m != n]
    for axis in (changed or range(len(long))) if len(changed) < 2 else ():
        if (short[axis], long[axis]) in ways:
            return axis, ways[short[axis], long[axis]]
    return None


def _from_zero(span: slice) -> slice:
    return slice(0, span.stop - span.start)
