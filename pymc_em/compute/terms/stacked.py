"""A term on many data sets at once, where each point has a data set of its own.

If the table is linear in some features of the rows, all data sets share the rows that stand in
for them. Q is then that of a single data set, with other weights.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_em.compute.kernels.row_kernel import Part, RowKernel
from pymc_em.compute.q import QTerm
from pymc_em.compute.terms.codes import find_codes
from pymc_em.compute.terms.features import are_rough, find_features
from pymc_em.compute.terms.rows import LastingRows, OwnRows, Rows
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Term

MOST_FEATURES = 160


class StackedTerm:
    """`columns` have the data sets on a first axis, of length one if they all have the same."""

    def __init__(self, layout: Layout, term: Term, columns: tuple[np.ndarray, ...]):
        self.term, self.columns = term, columns
        self.rows = LastingRows(layout, term.graph, tuple(column[0] for column in columns))
        self.matrix: np.ndarray | None = None
        """(data set, feature, row)"""
        self.features = self.codes = None
        if not columns:
            return
        count, n_rows = len(columns[0]), term.n_rows
        joined = tuple(np.moveaxis(c, 0, -2).reshape(*c.shape[1:-1], -1) for c in columns)
        whole = replace(term, columns=joined, rows=np.arange(count * n_rows))
        if features := find_features(whole, min(MOST_FEATURES, n_rows)):
            self.features, matrix = features, features.of_rows()
            self.stand_ins = LastingRows(layout, term.graph, features.anchors)
        elif (codes := find_codes(whole, MOST_FEATURES)) and codes.members.shape[
            1
        ] <= MOST_FEATURES:
            levels = codes.members.toarray().T
            self.codes, matrix = codes, levels[:, codes.of_rows].sum(-1)
            self.stand_ins = LastingRows(layout, codes.graph, codes.levels)
        else:
            return
        self.matrix = np.ascontiguousarray(matrix.reshape(-1, count, n_rows).swapaxes(0, 1))

    def coefficients(self, x: np.ndarray) -> np.ndarray | None:
        """(point, node, feature); the table itself if it is the same in every row."""
        if self.features:
            return self.features.coefficients(self.stand_ins.table(x))
        if self.codes:
            table = self.stand_ins.table(x)
            by_element = table.reshape(len(x), self.codes.n_elements, -1, table.shape[-1])
            return by_element.swapaxes(1, 2).reshape(len(x), by_element.shape[2], -1)
        return None if self.columns else self.rows.table(x)

    def are_precise(self, coefficients: np.ndarray | None) -> np.ndarray | bool:
        """Whether the features keep the digits of each point's table."""
        if coefficients is None or self.matrix is None:
            return True
        return ~are_rough(coefficients, self.term.n_rows)

    def table(
        self, x: np.ndarray, which: np.ndarray, coefficients: np.ndarray | None
    ) -> np.ndarray:
        """(point, node, row). Without coefficients, the graph runs on every row."""
        if coefficients is None:
            return self._rows(which).table(x)
        return coefficients if self.matrix is None else coefficients @ _of(self.matrix, which)

    def elements(self, x: np.ndarray, which: np.ndarray, table: np.ndarray) -> np.ndarray:
        """(point, ..., node, row): the parts of `table`, for each of a row's draws."""
        graph, rows = self.term.graph, self._rows(which)
        if graph.elements.ndim <= 2:
            return table
        values = [rows.layout.value(x, parameter.name) for parameter in graph.parameters]
        (found,) = graph.by_element(*values, *rows.arrays)
        return np.broadcast_to(found, (len(x), *found.shape[-graph.elements.ndim :]))

    def sums(self, weights: np.ndarray, which: np.ndarray, linear: bool) -> np.ndarray:
        """All that Q needs of the weights (point, node, row)."""
        if linear and self.matrix is not None:
            weights = self.rows.weighted(weights).weights
            return weights @ _of(self.matrix, which).mT
        return self.rows.weighted(weights).weights

    def share(self, sums: np.ndarray, which: np.ndarray, linear: bool) -> QTerm:
        """The term's share of Q."""
        if linear and self.features:
            return self.stand_ins.weighted(self.features.anchor_weights(sums))
        if linear and self.codes:
            by_element = sums.reshape(*sums.shape[:2], self.codes.n_elements, -1).swapaxes(1, 2)
            return self.stand_ins.weighted(by_element.reshape(len(sums), -1, self.codes.n_levels))
        share = self._rows(which).weighted(sums)
        return OwnRows(share) if self.columns and len(self.columns[0]) > 1 else share

    def _rows(self, which: np.ndarray) -> Rows:
        if not self.columns or len(self.columns[0]) == 1:
            return self.rows
        return self.rows.on(column[which] for column in self.columns)


def _of(array: np.ndarray, which: np.ndarray) -> np.ndarray:
    return array[0] if len(array) == 1 else array[which]


class FusedStack:
    """One compiled pass for linear terms that have the same rows, each a unit of its own.

    `nodes` gives each term's own node at each joint one, and `weights` are (data set, row).
    """

    def __init__(
        self, terms: Sequence[StackedTerm], nodes: Sequence[np.ndarray], weights: np.ndarray
    ):
        self.weights, parts, first = weights, [], 1
        self.nodes = [own * (t.term.graph.logp.type.shape[0] > 1) for t, own in zip(terms, nodes)]
        self.from_nodes = [np.eye(own.max() + 1)[own] for own in self.nodes]
        self.places = []
        """Where each term's features lie. All share the first, which is constant."""
        for term in terms:
            lines = (
                np.empty((1, 0, 1))
                if term.matrix is None
                else term.matrix[:, bool(term.features) :]
            )
            count = lines.shape[1]
            self.places.append(np.array([0] * (not term.codes) + [*range(first, first + count)]))
            if count:
                lines = np.broadcast_to(lines.swapaxes(0, 1), (count, *weights.shape))
                parts.append(Part([lines.reshape(count, -1)], np.arange(count)))
            first += count
        self.shape = first, len(nodes[0])
        self.kernel = RowKernel(weights.size, len(nodes[0]), parts)

    def __call__(
        self, coefficients: Sequence[np.ndarray], which: np.ndarray, hard: bool
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """The log-likelihood of each point, and each term's `StackedTerm.sums`."""
        joint, span = np.zeros((len(which), *self.shape)), self.weights.shape[1]
        for own, nodes, place in zip(coefficients, self.nodes, self.places):
            joint[:, place] += own.take(nodes, 1).mT
        flat = joint.reshape(len(which), -1)
        sums = self.kernel.on_spans(flat, which * span, span, hard, self.weights)
        by_node = sums[:, :-1].reshape(joint.shape)
        return sums[:, -1], [
            (by_node.take(at, 1).reshape(-1, len(back)) @ back).reshape(len(which), len(at), -1).mT
            for at, back in zip(self.places, self.from_nodes)
        ]
