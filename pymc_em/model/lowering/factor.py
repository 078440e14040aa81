"""A factor lowered to a table of log-probabilities, by node and by row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Sum

from pymc_em.model.lowering import scans  # noqa: F401  # It registers its rule for `Scan`.
from pymc_em.model.lowering.long_terms import lower_along
from pymc_em.model.lowering.lowerer import Lowerer
from pymc_em.model.lowering.rules import reduced
from pymc_em.model.lowering.slots import SlotTable
from pymc_em.model.lowering.values import IndexRequest, new_axes
from pymc_em.model.types.ranges import counting, is_numbering, numbering
from pymc_em.model.types.sequences import Sequences
from pymc_em.model.types.term import Factor, Slot, Term, TermGraph
from pymc_em.model.types.variables import Latent, Quantity

LEAST_UNNUMBERED = 2**19
"""From this many rows, their numbers are not held unless some sites are the same array."""


def lower_factor(factor: Factor, parameters: Sequence[Quantity], latents: Sequence[Latent]) -> Term:
    """Lower a factor. Its rows run along the axes on which it reads different sites."""
    row_axes = _row_axes(factor, latents)
    n_rows = int(np.prod([factor.logp.type.shape[axis] for axis in row_axes]))
    lower = partial(_lower, factor, parameters, latents, row_axes)
    sequences, response = Sequences.of(latents), response_of(factor, row_axes, n_rows)
    term = (
        lower_along(sequences, lower, n_rows, response) if sequences else lower(numbering(n_rows))
    )
    if n_rows >= LEAST_UNNUMBERED and not any(is_numbering(slot.sites) for slot in term.slots):
        term = replace(term, rows=counting(n_rows))
    return with_response(term, factor, response)


def lower_rows(
    factor: Factor,
    parameters: Sequence[Quantity],
    latents: Sequence[Latent],
    row_axes: tuple[int, ...],
    rows: np.ndarray,
    first_slots: Sequence[Slot] = (),
) -> Term:
    """Lower these rows of a factor, given by their flat positions along `row_axes`."""
    term = _lower(factor, parameters, latents, row_axes, rows, first_slots)
    response = response_of(factor, row_axes, term.n_factor_rows)
    return with_response(term, factor, None if response is None else response[:, rows])


def _lower(
    factor: Factor,
    parameters: Sequence[Quantity],
    latents: Sequence[Latent],
    row_axes: tuple[int, ...],
    rows: np.ndarray,
    first_slots: Sequence[Slot] = (),
) -> Term:
    shape = factor.logp.type.shape
    row_shape = tuple(shape[axis] for axis in row_axes)
    core = {axis: length for axis, length in enumerate(shape) if axis not in row_axes}
    places = np.unravel_index(rows, row_shape) if len(row_axes) > 1 else (rows,)
    index = dict(zip(row_axes, (place[None] for place in places)))
    index.update(zip(core, new_axes(tuple(core.values()), 2)))
    request = IndexRequest(tuple(index[axis] for axis in range(len(shape))))

    slots = SlotTable(factor, len(rows), first_slots)
    with np.errstate(all="ignore"):
        trace(factor, latents, request, slots.locate)
        n_slots = -1
        while n_slots != len(slots):  # A latent indexed by a label shows more slots in a full pass.
            n_slots, lowerer = len(slots), Lowerer(latents, slots, (*row_shape, len(rows)))
            value = lowerer.lower(factor.logp, request)
    elements = lowerer.columns.graph(value, 2 + len(core)).astype("float64")
    logp = reduced(Sum(axis=None), elements, tuple(core.values()), 2) if core else elements
    logp = logp.dimshuffle(logp.ndim - 2, logp.ndim - 1) if logp.ndim > 2 else logp
    used = set(ancestors([logp]))
    columns = {v: array for v, array in lowerer.columns.arrays.items() if v in used}
    graph = TermGraph(
        tuple(parameter for parameter in parameters if parameter.value in used),
        tuple(columns),
        lowerer.draws if slots.effects else None,
        elements,
        pt.as_tensor(logp),
    )
    return Term(
        factor.name,
        factor.kind,
        graph,
        tuple(map(np.ascontiguousarray, columns.values())),
        tuple(slots.labels),
        tuple(slots.effects),
        rows,
        row_axes,
        row_shape,
        slots.couplings,
    )


def response_of(factor: Factor, row_axes: tuple[int, ...], n_rows: int) -> np.ndarray | None:
    """The observed values as (cell, row), NaN where missing."""
    if (observed := factor.response) is None:
        return None
    response = observed if factor.missing is None else np.where(factor.missing, np.nan, observed)
    return np.moveaxis(response, row_axes, range(len(row_axes))).reshape(n_rows, -1).T


def with_response(term: Term, factor: Factor, response: np.ndarray | None) -> Term:
    """The term with the factor's observed values, which `response` holds as (cell, row)."""
    if (observed := factor.response) is None:
        return term
    draw_size = int(np.prod(observed.shape[factor.logp.ndim :]))
    return replace(
        term, response=response, draw_size=draw_size, continuous=observed.dtype.kind == "f"
    )


def trace(factor: Factor, latents: Sequence[Latent], request: IndexRequest, note: Callable) -> None:
    """Tell `note` of each latent that the requested elements read, with its sites and the path."""
    Lowerer(latents, SlotTable(factor, 1), note=note).lower(factor.logp, request)


def _row_axes(factor: Factor, latents: Sequence[Latent]) -> tuple[int, ...]:
    shape = factor.logp.type.shape
    if len(shape) < 2:
        return tuple(range(len(shape)))
    reads: list[tuple[int, ...]] = []
    padding, grid = (1,) * (len(shape) + 2), IndexRequest(new_axes(shape, 2))
    trace(factor, latents, grid, lambda _, sites, __: reads.append(padding + sites.shape))
    varying = [a for a in range(len(shape)) if any(s[a - len(shape) - 2] > 1 for s in reads)]
    return tuple(varying or [0])
