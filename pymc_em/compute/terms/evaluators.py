"""Choose how to go over each term's rows. Every way gives the same table and the same Q."""

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from pymc_em.compute.q import Q, QTerm, SomeStarts
from pymc_em.compute.segments import SegmentSum, repeated_rows
from pymc_em.compute.terms import scans  # noqa: F401  # It registers its rule for `Scan`.
from pymc_em.compute.terms.compiling import repays_emitting
from pymc_em.compute.terms.features import are_rough
from pymc_em.compute.terms.fused import FusedPass
from pymc_em.compute.terms.keys import Keyed, find_keys
from pymc_em.compute.terms.readings import FeatureReading, Reading, choose_reading, read_by_features
from pymc_em.compute.terms.rows import LastingRows, WeightedRows
from pymc_em.compute.terms.sigma_points import at_sigma_points, suits_sigma_points
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Term

Summarise = Callable[[np.ndarray], QTerm]
"""From a weight for each (start, node, row) to the term's share of Q."""

MOST_DISTINCT = 0.6
"""Repeats are worth finding if at most this share of the rows is left."""


class GeneralPass:
    """The term's graph on every row."""

    description = "every row"

    def __init__(self, layout: Layout, term: Term):
        self.rows = LastingRows(layout, term.graph, term.columns)

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        """The table (start, node, row), and how to turn weights for it into Q."""
        return self.rows.table(x), self.rows.weighted

    def _unless(self, rough: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        """The shortcut, but every row for the starts at which it is too `rough`.

        A start that collapses must not slow the others down.
        """
        by_rows, weighted = GeneralPass.__call__(self, x[rough])
        if rough.all():
            return by_rows, weighted
        quick, summarise = self(x[~rough])
        table = np.empty((len(x), *np.broadcast_shapes(quick.shape[1:], by_rows.shape[1:])))
        table[rough], table[~rough] = by_rows, quick
        kinds = (rough, weighted), (~rough, summarise)
        return table, lambda weights: Q([SomeStarts(at, f(weights[at])) for at, f in kinds])


class DistinctPass(GeneralPass):
    """The graph on one row of each kind."""

    def __init__(self, layout: Layout, term: Term, first: np.ndarray, kinds: np.ndarray):
        super().__init__(layout, term.take(first))
        self.grouping = SegmentSum(kinds, len(first))
        self.description = f"{len(first):,} distinct rows"

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        table = self.rows.table(x).take(self.grouping.groups, -1)
        return table, lambda weights: self.rows.weighted(self.grouping.sum(weights))


class SigmaPointPass(GeneralPass):
    """The graph on every row for the table, and on a few points with the rows' moments for Q."""

    description = "every row, then their means and covariances"

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        return self.rows.table(x), partial(at_sigma_points, self.rows)


class FeaturePass(GeneralPass):
    """The graph on anchor rows, and NumPy's matrix products with the rows' features."""

    def __init__(self, layout: Layout, reading: FeatureReading):
        super().__init__(layout, reading.term)
        self.reading, self.description = reading, reading.description

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.reading.features.of_rows()

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        coefficients = self.reading.coefficients(x)
        if (rough := are_rough(coefficients, self.reading.term.n_rows)).any():
            return self._unless(rough, x)
        table = coefficients.mT.reshape(-1, len(self._matrix)) @ self._matrix
        return table.reshape(*coefficients.mT.shape[:-1], -1), self._summarise

    def _summarise(self, weights: np.ndarray) -> WeightedRows:
        sums = weights.reshape(-1, weights.shape[-1]) @ self._matrix.T
        return self.reading.share(sums.reshape(*weights.shape[:-1], -1).mT)


class KeyedPass(GeneralPass):
    """The graph on each common key's anchors, and on the rows of other keys."""

    def __init__(self, layout: Layout, term: Term, keyed: Keyed):
        super().__init__(layout, term)
        self.keyed, self.stand_ins = keyed, LastingRows(layout, term.graph, keyed.stand_ins)
        self.ends = np.cumsum([len(features) for _, features in keyed.common])
        self.n_rows = term.n_rows
        self.description = f"{self.ends[-1]:,} features for {len(self.ends):,} kinds of row"
        if keyed.others.size:
            self.description += f", and {keyed.others.size:,} other rows"

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        found = self.stand_ins.table(x)
        table = np.empty((*found.shape[:-1], self.n_rows))
        *at_anchors, table[..., self.keyed.others] = np.split(found, self.ends, -1)
        matrices = [features.of_rows() for _, features in self.keyed.common]
        for (rows, features), values, matrix in zip(self.keyed.common, at_anchors, matrices):
            possible = (values > -np.inf).any(-1, keepdims=True)
            values = np.where(possible, values, 0)
            if (rough := are_rough(values, self.n_rows)).any():
                return self._unless(rough, x)
            table[..., rows] = np.where(possible, features.coefficients(values) @ matrix, -np.inf)
        return table, partial(self._summarise, matrices)

    def _summarise(self, matrices: list[np.ndarray], weights: np.ndarray) -> WeightedRows:
        parts = [
            features.anchor_weights(weights.take(rows, -1) @ matrix.T)
            for (rows, features), matrix in zip(self.keyed.common, matrices)
        ]
        return self.stand_ins.weighted(
            np.concatenate([*parts, weights[..., self.keyed.others]], -1)
        )


class CompiledPass(GeneralPass):
    """Machine code for one reading of the term."""

    def __init__(self, layout: Layout, reading: Reading):
        super().__init__(layout, reading.term)
        self.reading, self.description = reading, f"{reading.description}, compiled"
        self.fused = FusedPass(
            layout, [reading], [np.arange(reading.term.graph.logp.type.shape[0])]
        )

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        if loaded := self.fused.at(x):
            return loaded.table(), loaded.weighted
        return self._unless(self.fused.are_rough(x), x)


def choose_pass(layout: Layout, term: Term) -> GeneralPass:
    """The pass that shows the graph the fewest rows, compiled if they are many."""
    if not term.columns or term.n_rows < 8:
        return GeneralPass(layout, term)
    if suits_sigma_points(term):
        return SigmaPointPass(layout, term)
    compiles = repays_emitting(term.n_rows)
    way = choose_reading(layout, term) if compiles else read_by_features(layout, term)
    if isinstance(way, Reading) and compiles:
        return CompiledPass(layout, way)
    if isinstance(way, FeatureReading):
        return FeaturePass(layout, way)
    repeats = repeated_rows(list(term.columns), term.n_rows, MOST_DISTINCT * term.n_rows)
    if repeats and not way:
        return DistinctPass(layout, term, *repeats)
    if keyed := (way if isinstance(way, Keyed) else find_keys(term)):
        return KeyedPass(layout, term, keyed)
    return GeneralPass(layout, term)
