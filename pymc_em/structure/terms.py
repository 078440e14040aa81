"""A factor lowered to a table of log-probabilities, by node and by row."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors
from pytensor.tensor.math import Sum

from pymc_em.graphs.function import Function, gradient
from pymc_em.graphs.simplify import simplified
from pymc_em.structure.indices.numbering import is_numbering, numbering
from pymc_em.structure.indices.ramps import counting
from pymc_em.structure.indices.sequences import Sequences
from pymc_em.structure.long_terms import lower_along
from pymc_em.structure.lowering.puller import Puller, Request
from pymc_em.structure.lowering.rules import reduced
from pymc_em.structure.lowering.slots import Slot, SlotTable, joint_states
from pymc_em.structure.lowering.values import new_axes
from pymc_em.structure.reading.factors import Factor, Kind
from pymc_em.structure.reading.variables import Latent, Quantity

LEAST_UNNUMBERED = 2**19
"""From this many rows, their numbers are not held unless some sites are the same array."""


@dataclass(frozen=True, eq=False)
class TermGraph:
    """A term's functions. Each takes the parameters, then the columns, then any `draws`."""

    parameters: tuple[Quantity, ...]
    columns: tuple[Variable, ...]
    draws: Variable | None
    """The values of the continuous latents, as (slot, node, row)."""
    elements: Variable
    """The log-probabilities before those of a row are added: (..., node, row)."""
    logp: Variable
    """(node, row), with length one along an axis where it is constant."""

    @property
    def inputs(self) -> list[Variable]:
        draws = [] if self.draws is None else [self.draws]
        return [*(parameter.value for parameter in self.parameters), *self.columns, *draws]

    @cached_property
    def _short_logp(self) -> Variable:
        return simplified(self.logp)

    @cached_property
    def forward(self) -> Function:
        return Function(self.inputs, [self._short_logp])

    @cached_property
    def by_element(self) -> Function:
        return Function(self.inputs, [self.elements])

    @cached_property
    def backward(self) -> Function:
        """Takes weights shaped as `logp` last; gives `logp` and its weighted sum's gradient."""
        weights = self.logp.type()
        slopes = gradient(self._short_logp, weights, [p.value for p in self.parameters])
        return Function([*self.inputs, weights], [self._short_logp, *slopes])


@dataclass(frozen=True, eq=False)
class Term:
    """The rows of one factor. Every array here has them on its last axis."""

    name: str
    kind: Kind
    graph: TermGraph
    columns: tuple[np.ndarray, ...]
    labels: tuple[Slot, ...]
    effects: tuple[Slot, ...]
    """The slots of latents whose values cannot be listed."""
    rows: np.ndarray
    """Each row's flat position along the factor's `row_axes`."""
    row_axes: tuple[int, ...]
    row_shape: tuple[int, ...]
    couplings: dict[str, str]
    response: np.ndarray | None = None
    """The observed values as (cell, row), NaN where missing."""
    draw_size: int = 1
    """How many cells of `response` make up one draw."""
    continuous: bool = False

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.labels + self.effects

    @cached_property
    def states(self) -> np.ndarray:
        """The state number of each label slot at each node, as (slot, node)."""
        return joint_states([slot.latent.n_states for slot in self.labels])

    @property
    def n_nodes(self) -> int:
        return self.states.shape[1]

    def take(self, rows: np.ndarray | slice) -> "Term":
        """The term on some of its rows."""
        columns, numbers = tuple(column[..., rows] for column in self.columns), self.rows[rows]
        if not isinstance(rows, slice) and math.prod(self.row_shape) < 2**31:
            numbers = numbers.astype("int32")
        response = self.response
        if response is not None:  # It is mostly one of the columns, and then needs no copy.
            same = (new for old, new in zip(self.columns, columns) if _is_view(old, response))
            response = response[:, rows] if (cells := next(same, None)) is None else cells
        return replace(
            self,
            columns=columns,
            labels=tuple(Slot(slot.latent, slot.sites[rows]) for slot in self.labels),
            effects=tuple(Slot(slot.latent, slot.sites[rows]) for slot in self.effects),
            rows=numbers,
            response=response,
        )


def _is_view(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether both are the same line of memory."""
    alike = a.shape == b.shape == (1, a.size) and a.strides[1] == b.strides[1]
    return alike and a.dtype == b.dtype and a.ctypes.data == b.ctypes.data


def lower_factor(factor: Factor, parameters: Sequence[Quantity], latents: Sequence[Latent]) -> Term:
    """Lower a factor. Its rows run along the axes on which it reads different sites."""
    row_axes = _row_axes(factor, latents)
    n_rows = int(np.prod([factor.logp.type.shape[axis] for axis in row_axes]))
    lower = partial(_lower, factor, parameters, latents, row_axes)
    sequences, response = Sequences.of(latents), _response(factor, row_axes, n_rows)
    term = (
        lower_along(sequences, lower, n_rows, response) if sequences else lower(numbering(n_rows))
    )
    if n_rows >= LEAST_UNNUMBERED and not any(is_numbering(slot.sites) for slot in term.slots):
        term = replace(term, rows=counting(n_rows))
    return _with_response(term, factor, response)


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
    return _with_response(term, factor, _response(factor, row_axes, len(rows)))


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
    request = Request(tuple(index[axis] for axis in range(len(shape))))

    slots = SlotTable(factor.name, len(rows), first_slots)
    with np.errstate(all="ignore"):
        _trace(factor, latents, request, slots.locate)
        n_slots = -1
        while n_slots != len(slots):  # A latent indexed by a label shows more slots in a full pass.
            n_slots, puller = len(slots), Puller(latents, slots, (*row_shape, len(rows)))
            value = puller.pull(factor.logp, request)
    elements = puller.columns.graph(value, 2 + len(core)).astype("float64")
    logp = reduced(Sum(axis=None), elements, tuple(core.values()), 2) if core else elements
    logp = logp.dimshuffle(logp.ndim - 2, logp.ndim - 1) if logp.ndim > 2 else logp
    used = set(ancestors([logp]))
    columns = {v: array for v, array in puller.columns.arrays.items() if v in used}
    graph = TermGraph(
        tuple(parameter for parameter in parameters if parameter.value in used),
        tuple(columns),
        puller.draws if slots.effects else None,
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


def _response(factor: Factor, row_axes: tuple[int, ...], n_rows: int) -> np.ndarray | None:
    if (observed := factor.response) is None:
        return None
    response = observed if factor.missing is None else np.where(factor.missing, np.nan, observed)
    return np.moveaxis(response, row_axes, range(len(row_axes))).reshape(n_rows, -1).T


def _with_response(term: Term, factor: Factor, response: np.ndarray | None) -> Term:
    if (observed := factor.response) is None:
        return term
    draw_size = int(np.prod(observed.shape[factor.logp.ndim :]))
    return replace(
        term, response=response, draw_size=draw_size, continuous=observed.dtype.kind == "f"
    )


def _trace(factor: Factor, latents: Sequence[Latent], request: Request, note: Callable) -> None:
    Puller(latents, SlotTable(factor.name, 1), note=note).pull(factor.logp, request)


def _row_axes(factor: Factor, latents: Sequence[Latent]) -> tuple[int, ...]:
    shape = factor.logp.type.shape
    if len(shape) < 2:
        return tuple(range(len(shape)))
    reads: list[tuple[int, ...]] = []
    padding, grid = (1,) * (len(shape) + 2), Request(new_axes(shape, 2))
    _trace(factor, latents, grid, lambda _, sites, __: reads.append(padding + sites.shape))
    varying = [a for a in range(len(shape)) if any(s[a - len(shape) - 2] > 1 for s in reads)]
    return tuple(varying or [0])
