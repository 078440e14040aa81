"""The log-density as a sum over *cells*, each a function of a few predictors.

A cell is a row of a term, or all the rows that some labels tie together. `x` is (start, P),
predictors are (start, point, predictor, cell), and draws are (start, point, slot, cell).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from pymc_em.compute.q import QTerm
from pymc_em.compute.segments import SegmentSum
from pymc_em.compute.terms.rows import Rows, has_nan
from pymc_em.estep.contract import Responsibilities
from pymc_em.estep.gaussian.moments import Points
from pymc_em.estep.gaussian.symbolic import TooDenseError
from pymc_em.estep.laplace.predictors import predictors_of, with_row_axis, without_check
from pymc_em.estep.laplace.real_line import is_bounded
from pymc_em.estep.nodes.integrand import Integrand
from pymc_em.estep.nodes.sites import Sites
from pymc_em.estep.nodes.weighted import Nodes
from pymc_em.graph.function import Function, gradient
from pymc_em.model.problem import Problem
from pymc_em.model.properties.quadratic import curvature_inputs
from pymc_em.model.types.term import Slot, Term, TermGraph, for_each_graph
from pymc_em.model.types.units import Units, components, tie_sites
from pymc_em.model.types.variables import Latent

BLOCK_ELEMENTS = 2**15
MOST_POOLED_SITES = 64
"""The Hessian of a cell takes two passes over its rows for each site."""
SMALL_UNIT = 8
"""Up to this many sites, a unit with bounded latents is one cell."""


class Cells(ABC):
    """Cells of one form."""

    sites: np.ndarray
    """(slot, cell): the site that each slot reads; -1 for none."""
    units: np.ndarray
    n_predictors: int
    is_gaussian = False

    def linear(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The predictors' offsets and loadings (start, predictor, slot, cell), if not the slots."""
        return None

    def check(self, x: np.ndarray, draws: np.ndarray) -> np.ndarray | float:
        """-inf for each (start, cell) that fails a check which `logp` leaves out, and else zero."""
        return 0.0

    @abstractmethod
    def logp(self, x: np.ndarray, predictors: np.ndarray) -> np.ndarray:
        """(start, point, cell)."""

    @abstractmethod
    def with_grad(self, x: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same, and its gradient in the predictors."""

    def grad(self, x: np.ndarray, predictors: np.ndarray) -> np.ndarray:
        """The gradient alone, which mostly needs fewer logarithms."""
        return self.with_grad(x, predictors)[1]

    def around(self, x: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log-density (start, cell) at the first point, and the gradient at each."""
        logp, grad = self.with_grad(x, predictors)
        return logp[:, 0], grad

    @abstractmethod
    def q(
        self, x: np.ndarray, draws: np.ndarray, weights: np.ndarray, given: Responsibilities | None
    ) -> QTerm:
        """The weighted sum of the log-density, with labels as at `x` unless they are `given`."""


class RowCells(Cells):
    """The rows of a term without labels."""

    def __init__(self, problem: Problem, number: int, sites: Sites):
        self.layout, self.term = problem.layout, problem.terms[number]
        self.sites = sites.read_by(self.term.effects)
        self.units = np.asarray(problem.units.of_rows[number])
        self.is_gaussian = curvature_inputs(self.term.graph) is not None
        self.graph = with_row_axis(self.term.graph)
        if self.term.n_rows > 1:
            self.graph = without_check(self.graph)
        self.predictors = predictors_of(self.graph)
        self.n_predictors = math.prod(self.predictors.shape)

    def _columns(self, n_rows: int) -> tuple[np.ndarray, ...]:
        """A lone row stands once for each point."""
        return tuple(
            np.broadcast_to(column, (*column.shape[:-1], variable.type.shape[-1] or n_rows))
            for variable, column in zip(self.graph.columns, self.term.columns)
        )

    def _parameters(self, x: np.ndarray) -> list[np.ndarray]:
        return [self.layout.value(x[:, None], p.name) for p in self.graph.parameters]

    def linear(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        if not (function := self.predictors.linear):
            return None
        (n_slots, n_rows), size = self.sites.shape, self.n_predictors
        picks = np.eye(size).reshape(1, size, *self.predictors.shape, 1, 1).repeat(n_rows, -1)
        zeros = np.zeros((1, 1, n_slots, 1, n_rows))
        offsets, loadings = function(*self._parameters(x), *self.term.columns, zeros, picks)
        loadings = np.broadcast_to(
            loadings, np.broadcast_shapes(loadings.shape, (1, size, 1, 1, 1))
        )
        return offsets.reshape(-1, size, n_rows), loadings[..., 0, :]

    def check(self, x: np.ndarray, draws: np.ndarray) -> np.ndarray | float:
        if self.graph is self.term.graph or self.term.n_rows == 1:
            return 0.0
        draws = np.broadcast_to(draws[:, :, None], (len(x), len(self.sites), 1, self.term.n_rows))
        table = Rows(self.layout, self.term.graph, (*self.term.columns, draws)).table(x)
        return np.where(table[:, 0] > -np.inf, 0, -np.inf)

    def _run(
        self, wanted: tuple[int, ...], x: np.ndarray, predictors: np.ndarray
    ) -> list[np.ndarray]:
        """The log-density (0) or its gradient (1), each as (start, point, element, row)."""
        function, lone = self.predictors.logp.only(wanted), self.term.n_rows == 1
        shapes = [self.predictors.shape * output for output in wanted]
        predictors = predictors.swapaxes(1, 3) if lone else predictors
        *batch, _, n_rows = predictors.shape
        arrays = [*(self._columns(n_rows) if lone else self.term.columns)]
        if self.predictors.linear:  # The graph may still ask for the shape of the draws.
            arrays.append(np.broadcast_to(0.0, (len(self.sites), 1, n_rows)))
        arrays.append(predictors.reshape(*batch, *self.predictors.shape, 1, n_rows))
        step = n_rows if lone else max(BLOCK_ELEMENTS * n_rows // predictors.size, 1024)
        results = [np.empty((*batch, n, n_rows)) for n in map(math.prod, shapes)]
        parameters = self._parameters(x)
        for start in range(0, n_rows, step):
            inputs = *parameters, *(array[..., start : start + step] for array in arrays)
            if has_nan((found := function(*inputs))[0 in wanted :]):
                found = function.absorbing(*inputs)
            for result, part, shape in zip(results, found, shapes):
                result.reshape(*batch, *shape, 1, n_rows)[..., start : start + step] = part
        return [result.swapaxes(1, 3) if lone else result for result in results]

    def logp(self, x: np.ndarray, predictors: np.ndarray) -> np.ndarray:
        return self._run((0,), x, predictors)[0][:, :, 0]

    def with_grad(self, x: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logp, grad = self._run((0, 1), x, predictors)
        return logp[:, :, 0], grad

    def grad(self, x: np.ndarray, predictors: np.ndarray) -> np.ndarray:
        return self._run((1,), x, predictors)[0]

    def around(self, x: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.is_gaussian or predictors.size < BLOCK_ELEMENTS // 8:  # One call costs less.
            return super().around(x, predictors)
        logp, grad = self.with_grad(x, predictors[:, :1])
        return logp[:, 0], np.concatenate([grad, self.grad(x, predictors[:, 1:])], 1)

    def q(
        self, x: np.ndarray, draws: np.ndarray, weights: np.ndarray, given: Responsibilities | None
    ) -> QTerm:
        if lone := self.term.n_rows == 1:
            draws, weights = draws.swapaxes(1, 3), weights.swapaxes(1, 2)
        columns, arrays = self._columns(draws.shape[-1]), (draws[..., None, :],)
        return Points(self.layout, self.graph, columns, arrays, weights[:, :, None], not lone)


class PooledCells(Cells):
    """Rows of several terms, with their labels summed out. Each cell has a copy of its sites."""

    def __init__(self, problem: Problem, cells: dict[int, np.ndarray], sites: Sites):
        """`cells` has the cell of each row, for some of the terms by number."""
        n_cells = 1 + max(own.max() for own in cells.values())
        terms, self.units = [problem.terms[number] for number in cells], np.zeros(n_cells, int)
        keys, label_cells = [], {v.name: np.zeros(v.size + 1, int) for v in problem.labels}
        for term, (number, own) in zip(terms, cells.items()):
            self.units[own] = problem.units.of_rows[number]
            read = sites.read_by(term.effects).reshape(-1, term.n_rows).astype(int)
            keys.append(np.where(read < 0, -1, own * sites.size + read))
            for slot in term.labels:
                label_cells[slot.latent.name][np.asarray(slot.sites)] = own
        distinct = np.setdiff1d(np.concatenate(keys, axis=None), [-1])
        owners = distinct // sites.size
        slots = np.arange(len(distinct)) - np.searchsorted(owners, owners)
        self.n_predictors = int(slots.max(initial=0)) + 1
        if self.n_predictors > MOST_POOLED_SITES:
            raise TooDenseError
        self.sites = np.full((self.n_predictors, n_cells), -1)
        self.sites[slots, owners] = distinct % sites.size
        size, places = self.sites.size, np.append(slots * n_cells + owners, -1)
        copies = Latent("", pt.tensor(dtype="float64", shape=(size,)), None)
        reads = [places[np.where(own < 0, -1, np.searchsorted(distinct, own))] for own in keys]
        terms = [
            replace(t, effects=tuple(Slot(copies, s) for s in r)) for t, r in zip(terms, reads)
        ]
        of_sites = {name: own[:-1] for name, own in label_cells.items()}
        of_sites[copies.name] = np.arange(size) % n_cells
        units = Units(tuple(cells.values()), of_sites, np.ones(n_cells))
        latents = (*problem.labels, copies)
        self.integrand = Integrand.of(Problem(problem.layout, latents, tuple(terms), units))
        self._to_copies = {
            number: SegmentSum(read.ravel() % (size + 1), size + 1)
            for number, read in enumerate(reads)
            if len(read)
        }

    def logp(self, x: np.ndarray, predictors: np.ndarray) -> np.ndarray:
        return self.integrand(x, predictors.reshape(*predictors.shape[:2], -1))

    def with_grad(self, x: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = predictors.reshape(*predictors.shape[:2], -1)
        parts = (
            self._with_grad(x, values[:, at]) for at in self.integrand.chunks(x, values.shape[1])
        )
        logp, grad = (np.concatenate(side, 1) for side in zip(*parts))
        return logp, grad.reshape(predictors.shape)

    def _with_grad(self, x: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        integrand, problem, grad = self.integrand, self.integrand.problem, np.zeros(values.shape)
        tables = integrand.tables(x, values)
        summed = integrand.summed(tables, by_row=False) if problem.labels else None
        given = summed and integrand.state_weights(summed, values.shape)
        for number, to_copies in self._to_copies.items():
            term, rows = problem.terms[number], integrand.rows(number, values)
            weights = rows.weighted(given[number] if given else np.ones((1, term.n_rows))).weights
            point = (problem.layout.value(x[:, None], p.name) for p in term.graph.parameters)
            inputs, function = (*point, *rows.arrays, weights), _weighted_grad(term.graph)
            if has_nan(found := function(*inputs)):
                found = function.absorbing(*inputs)
            by_slot = np.broadcast_to(found[0], rows.arrays[-1].shape).sum(-2)
            grad += to_copies.sum(by_slot.reshape(*values.shape[:2], -1))[..., :-1]
        return integrand.logps(tables, summed), grad

    def q(
        self, x: np.ndarray, draws: np.ndarray, weights: np.ndarray, given: Responsibilities | None
    ) -> QTerm:
        values = draws.reshape(*draws.shape[:2], -1)
        return Nodes(self.integrand, np.arange(len(x)), values, weights).share(x, given)


@for_each_graph
def _weighted_grad(graph: TermGraph) -> Function:
    logp = graph.forward.outputs[0]
    weights = logp.type()
    return Function([*graph.inputs, weights], gradient(logp, weights, [graph.draws]))


def split_into_cells(problem: Problem, sites: Sites) -> list[Cells]:
    """The cells of every term that reads a latent. The `problem` is on the real line."""
    numbered = dict(enumerate(problem.terms))
    owners = np.concatenate([problem.units.of_sites[v.name] for v in problem.effects])
    if any(map(is_bounded, problem.effects)) and np.bincount(owners).max() <= SMALL_UNIT:
        # A bounded latent's prior and its Jacobian are each far from Gaussian, but not their sum.
        pooled = {
            number: np.asarray(problem.units.of_rows[number])
            for number, term in numbered.items()
            if term.labels or (term.effects and curvature_inputs(term.graph) is None)
        }
    else:
        pooled = _tied_by_labels({n: term for n, term in numbered.items() if term.labels}, problem)
    cells: list[Cells] = [
        RowCells(problem, number, sites)
        for number, term in numbered.items()
        if term.effects and number not in pooled
    ]
    if pooled:
        used = np.unique(np.concatenate(list(pooled.values())))
        pooled = {number: np.searchsorted(used, own) for number, own in pooled.items()}
        cells.append(PooledCells(problem, pooled, sites))
    return cells


def _tied_by_labels(terms: dict[int, Term], problem: Problem) -> dict[int, np.ndarray]:
    """For each row, a number that it shares with those whose labels are tied to its own."""
    ends = np.cumsum([0, *(label.size for label in problem.labels)])
    offsets, n_items, anchors = dict(zip(problem.labels, ends)), int(ends[-1]), {}
    pairs: list[tuple] = []
    for number, term in terms.items():
        read: Sequence[np.ndarray] = [
            np.where(np.asarray(s.sites) < 0, -1, np.asarray(s.sites) + offsets[s.latent])
            for s in term.labels
        ]
        anchor, tied = tie_sites(read)
        anchors[number] = np.where(anchor < 0, n_items + np.cumsum(anchor < 0) - 1, anchor)
        pairs, n_items = pairs + tied, n_items + int((anchor < 0).sum())
    groups = components(n_items, pairs)
    return {number: np.asarray(groups[anchor]) for number, anchor in anchors.items()}
