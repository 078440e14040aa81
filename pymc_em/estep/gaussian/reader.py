"""What one Gaussian term adds to the latents' precision, and what it reads of their posterior."""

from functools import cached_property, partial

import numpy as np
import scipy.sparse

from pymc_em.compute.segments import SegmentSum, distinct_rows
from pymc_em.estep.contract import TermFit
from pymc_em.estep.gaussian.derived import grad_function
from pymc_em.estep.gaussian.moments import Moments, Points, slot_pairs
from pymc_em.estep.gaussian.reduction import Reduction, reduce_rows
from pymc_em.estep.gaussian.symbolic import SymbolicCholesky
from pymc_em.graph.function import Function
from pymc_em.model.properties.quadratic import curvature_inputs
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Term

FAR = 2.0**200
"""This far along a slot, the gradient is a column of the Hessian, to the last digit."""
BLOCK_ELEMENTS = 2**16


class TermReader:
    """Ties a term to a system. A *state* is a joint state of the labels that a block reads."""

    def __init__(
        self,
        layout: Layout,
        term: Term,
        pattern: SymbolicCholesky,
        sites: np.ndarray,
        blocks: SegmentSum,
        nodes: np.ndarray | None,
    ):
        """`sites` is (slot, row). `nodes` is the node at each (state, row); None if they match."""
        self.layout, self.term, self.blocks, self.nodes = layout, term, blocks, nodes
        n_slots, n_sites = len(sites), pattern.n_sites
        self.positions = np.append(pattern.positions, n_sites)[sites]
        self.to_sites = adding(self.positions, np.arange(sites.size), n_sites, sites.size)
        self.entries = self.positions  # A lone slot reads the diagonal.
        first, second = (self.positions[slots] for slots in slot_pairs(n_slots))
        if n_slots > 1 or pattern.n_entries > n_sites:
            unread = np.maximum(first, second) == n_sites
            self.entries = np.where(unread, pattern.n_entries, pattern.entries(first, second))

        # The Hessian is worked out once for each kind of row.
        inputs = curvature_inputs(term.graph) or frozenset()
        columns = [array for v, array in zip(term.graph.columns, term.columns) if v in inputs]
        by_row = nodes is not None and nodes.shape[1] > 1
        if by_row or any(column.dtype.kind == "f" for column in columns):
            self.kinds, kinds = term.columns, np.arange(term.n_rows)
        else:
            examples, kinds = distinct_rows(columns, term.n_rows)
            self.kinds = tuple(column[..., examples] for column in term.columns)
        self.n_kinds = int(kinds.max()) + 1
        sources = np.arange(len(first))[:, None] * self.n_kinds + kinds
        twice = (first == second) & np.not_equal(*slot_pairs(n_slots))[:, None]
        shape = pattern.n_entries, len(first) * self.n_kinds
        self.to_entries = adding(self.entries, sources, *shape, 1.0 + twice.ravel())

    def _run(
        self, function: Function, x: np.ndarray, draws: np.ndarray, columns: tuple
    ) -> np.ndarray:
        """A function of the graph at `draws` (start, ..., slot, node, row), in blocks of rows."""
        x = x.reshape(len(x), *[1] * (draws.ndim - 4), -1)
        parameters = [self.layout.value(x, p.name) for p in self.term.graph.parameters]
        width = max((column[..., 0].size for column in columns), default=1)
        step = max(BLOCK_ELEMENTS // (width * draws[..., 0, :, 0].size), 512)
        result = np.empty(0)
        for start in range(0, draws.shape[-1], step):
            rows = slice(start, start + step)
            (part,) = function(*parameters, *(array[..., rows] for array in (*columns, draws)))
            if not start:
                core = part.shape[part.ndim - function.outputs[0].ndim : -2]
                result = np.empty((*draws.shape[:-3], *core, *draws.shape[-2:]))
            result[..., rows] = part
        return result

    def _by_state(self, values: np.ndarray) -> np.ndarray:
        """(..., node, row) to (..., state, row), unless there is one node."""
        if self.nodes is None or values.shape[-2] == 1:
            return values
        return np.take_along_axis(values, self.nodes[(None,) * (values.ndim - 2)], -2)

    def _at(self, function: Function, x: np.ndarray, latents: np.ndarray) -> np.ndarray:
        """A function at each state's own `latents` (position, start, state)."""
        draws = _read(latents, self.positions)
        if self.nodes is None:
            return self._run(function, x, draws, self.term.columns)
        draws = np.repeat(draws.swapaxes(1, 2)[..., None, :], self.term.n_nodes, -2)
        values = np.moveaxis(self._run(function, x, draws, self.term.columns), 1, -3)
        nodes = self.nodes[(None,) * (values.ndim - 3)][..., None, :]
        return np.take_along_axis(values, nodes, -2)[..., 0, :]

    def precision(self, x: np.ndarray) -> np.ndarray:
        """Minus the Hessian, as (entry, start, state)."""
        n_slots = len(self.positions)
        shape = (len(x), n_slots, n_slots, self.term.n_nodes, self.n_kinds)
        draws = np.broadcast_to(-FAR * np.eye(n_slots)[..., None, None], shape)
        hessian = self._run(grad_function(self.term.graph), x, draws, self.kinds)
        first, second = slot_pairs(n_slots)
        return added(self.to_entries, self._by_state(hessian[:, first, second]) / FAR)

    def grad(self, x: np.ndarray, latents: np.ndarray | None = None) -> np.ndarray:
        """The gradient (position, start, state) at these latents, or else at zero."""
        function, term = grad_function(self.term.graph), self.term
        if latents is not None:
            return added(self.to_sites, self._at(function, x, latents))
        zeros = np.broadcast_to(0.0, (len(x), len(self.positions), term.n_nodes, term.n_rows))
        return added(self.to_sites, self._by_state(self._run(function, x, zeros, term.columns)))

    def logps(self, x: np.ndarray, latents: np.ndarray) -> np.ndarray:
        """The log-probability (start, state, block) at these latents."""
        return self.blocks.sum(self._at(self.term.graph.forward, x, latents))

    def by_node(
        self, mean: np.ndarray, covariance: np.ndarray, weights: np.ndarray
    ) -> tuple[Moments, np.ndarray]:
        """The moments and weight of each node, from a system's and the states' weights."""
        mean, covariance = _read(mean, self.positions), _read(covariance, self.entries)
        weights = weights.take(self.blocks.groups, -1)
        if self.nodes is None:
            return Moments(mean, covariance), weights
        first, second = slot_pairs(len(self.positions))
        nodes = []
        for node in range(self.term.n_nodes):
            own = np.where(self.nodes == node, weights, 0)[:, None]
            total = own.sum(-2, keepdims=True)
            shares = own / np.maximum(total, 1e-300)
            centre = (shares * mean).sum(-2, keepdims=True)
            offset = mean - centre
            spread = covariance + offset[:, first] * offset[:, second]
            nodes.append((centre, (shares * spread).sum(-2, keepdims=True), total[:, 0]))
        mean, covariance, weights = (np.concatenate(part, -2) for part in zip(*nodes))
        return Moments(mean, covariance), weights

    @cached_property
    def reduction(self) -> Reduction | None:
        return reduce_rows(self.layout, self.term)

    def share(self, moments: Moments, weights: np.ndarray) -> Points:
        """The term's share of Q."""
        if self.reduction:
            return self.reduction(moments, weights)
        draws = moments.points()
        weights = np.repeat(weights[:, None] / draws.shape[1], draws.shape[1], 1)
        return Points(self.layout, self.term.graph, self.term.columns, (draws,), weights)

    def _elements(self, x: np.ndarray, points: np.ndarray) -> np.ndarray:
        return self._run(self.term.graph.by_element, x, points, self.term.columns)[0].mean(0)

    def _normals(
        self, mean: np.ndarray, covariance: np.ndarray, weights: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """One for each state. A label that only the effects' prior reads makes several a node."""

        def of_rows(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, (*array.shape[:-1], self.term.n_rows))[..., rows]

        moments = _read(mean, of_rows(self.positions)), _read(covariance, of_rows(self.entries))
        points, shares = Moments(*moments).points()[0], weights[0][:, of_rows(self.blocks.groups)]
        if self.nodes is None:
            return points[None], shares[None]
        is_own = of_rows(self.nodes)[:, None] == np.arange(self.term.n_nodes)[:, None]
        return np.moveaxis(points, 2, 0)[..., None, :], shares[:, None] * is_own

    def fit(
        self, x: np.ndarray, mean: np.ndarray, covariance: np.ndarray, weights: np.ndarray
    ) -> TermFit:
        """How the term fits its rows at one start, from the arguments of `by_node`."""
        normals = partial(self._normals, mean, covariance, weights)
        moments, weights = self.by_node(mean, covariance, weights)
        term, points = self.term, moments.points()
        elements = self._elements(x, points)
        points, weights = (
            np.broadcast_to(array, (*array.shape[:-1], term.n_rows)) for array in (points, weights)
        )

        def nodes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            draws = np.moveaxis(points[0][..., rows], 2, 0)
            own_node = np.repeat(np.eye(term.n_nodes), draws.shape[1], 0) / draws.shape[1]
            return np.concatenate(draws), own_node[..., None] * weights[0][:, rows]

        return TermFit(term, weights[0], elements, nodes, normals)


def _read(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """From a system's (position, start, state) to (start, slot, state, row)."""
    return np.moveaxis(values.take(index, 0), (0, 1), (1, 3))


def adding(
    targets: np.ndarray,
    sources: np.ndarray,
    n_targets: int,
    n_sources: int,
    counts: np.ndarray | None = None,
) -> scipy.sparse.csr_array:
    """The matrix that adds each source to its target, and drops it if that is out of range."""
    kept = targets.ravel() < n_targets
    values = np.ones(kept.sum()) if counts is None else counts[kept]
    kind = scipy.sparse.get_index_dtype(maxval=max(n_targets, n_sources))
    ends = tuple(side.ravel()[kept].astype(kind) for side in (targets, sources))
    return scipy.sparse.csr_array((values, ends), (n_targets, n_sources))


def added(matrix: scipy.sparse.csr_array, values: np.ndarray) -> np.ndarray:
    """From (start, source, state, row) to (target, start, state)."""
    n_starts, _, n_states, _ = values.shape
    flat = values.transpose(1, 3, 0, 2).reshape(-1, n_starts * n_states)
    return (matrix @ flat).reshape(-1, n_starts, n_states)
