"""Choose how to go over each term's rows. Every way gives the same table and the same Q."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pymc_em.passes.features import Features, find_features
from pymc_em.passes.grouping import Grouping, distinct_rows
from pymc_em.passes.rows import Rows, WeightedRows
from pymc_em.structure.space import Layout
from pymc_em.structure.terms import Term

Summarise = Callable[[np.ndarray], WeightedRows]
"""From a weight for each (start, node, row) to the term's share of Q."""

ROUNDING_BUDGET = 2e-7
"""The most nats that rounding in the features may cost, over all rows."""
_SAMPLE = 2000


class GeneralPass:
    """The term's graph on every row."""

    description = "every row"

    def __init__(self, layout: Layout, term: Term):
        self.rows = Rows(layout, term.graph, term.columns)

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        """The table (start, node, row), and how to turn weights for it into Q."""
        return self.rows.table(x), self.rows.weighted


class DistinctPass(GeneralPass):
    """The graph on one row of each kind."""

    def __init__(self, layout: Layout, term: Term, first: np.ndarray, kinds: np.ndarray):
        super().__init__(layout, term.take(first))
        self.grouping = Grouping(kinds, len(first))
        self.description = f"{len(first):,} distinct rows"

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        table = self.rows.table(x).take(self.grouping.groups, -1)
        return table, lambda weights: self.rows.weighted(self.grouping.sum(weights))


class FeaturePass(GeneralPass):
    """The graph on anchor rows, and matrix products with the rows' features."""

    def __init__(self, layout: Layout, term: Term, features: Features):
        super().__init__(layout, term)
        self.features, self.anchors = features, Rows(layout, term.graph, features.anchors)
        self.largest = ROUNDING_BUDGET / np.finfo(float).eps / max(term.n_rows, 1000)
        self.description = f"{len(features):,} features"

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.features.of_rows()

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Summarise]:
        at_anchors = self.anchors.table(x)
        # A component far tighter than the data would lose its digits in the polynomial.
        if not np.abs(at_anchors).max() < self.largest:
            return super().__call__(x)
        coefficients = self.features.coefficients(at_anchors)
        table = coefficients.reshape(-1, len(self.features)) @ self._matrix
        return table.reshape(*coefficients.shape[:-1], -1), self._summarise

    def _summarise(self, weights: np.ndarray) -> WeightedRows:
        statistics = weights.reshape(-1, weights.shape[-1]) @ self._matrix.T
        statistics = statistics.reshape(*weights.shape[:-1], -1)
        return self.anchors.weighted(self.features.anchor_weights(statistics))


def choose_pass(layout: Layout, term: Term) -> GeneralPass:
    """The pass that shows the graph the fewest rows."""
    n_rows = term.n_rows
    if not term.columns or n_rows < 8:
        return GeneralPass(layout, term)
    features = find_features(term, at_most=n_rows / 3)
    if features:
        return FeaturePass(layout, term, features)
    sample = [column[..., :: n_rows // _SAMPLE + 1] for column in term.columns]
    if len(distinct_rows(sample, sample[0].shape[-1])[0]) < 0.9 * sample[0].shape[-1]:
        first, kinds = distinct_rows(list(term.columns), n_rows)
        if len(first) < 0.6 * n_rows:
            return DistinctPass(layout, term, first, kinds)
    return GeneralPass(layout, term)
