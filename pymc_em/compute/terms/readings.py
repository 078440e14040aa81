"""The ways for machine code to read a term, and the choice among them.

Each turns the parameters into the coefficients of a kernel, and the kernel's sums into Q.
"""

import numpy as np

from pymc_em.compute.kernels.row_kernel import Part
from pymc_em.compute.terms.codes import Codes, find_codes
from pymc_em.compute.terms.expansion import Expansion, expand
from pymc_em.compute.terms.features import Features, find_features
from pymc_em.compute.terms.keys import Keyed, find_keys
from pymc_em.compute.terms.rows import LastingRows, WeightedRows, has_nan
from pymc_em.compute.terms.separation import separated
from pymc_em.compute.terms.sigma_points import suits_sigma_points
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Term, TermGraph

FEW_LEVELS = 64
ROWS_PER_ANCHOR = 3
MANY_CELLS, ROWS_PER_WIDE_ANCHOR = 16, 200
"""Rows so wide are separated, unless they are so many that the pass outweighs their anchors."""
MOST_SEPARATED = 2**24
"""In cells, since separated features are a copy of the data."""


class ConstantReading:
    """A term that is the same in every row, such as the labels' own probabilities."""

    description = "the same in every row"
    part = Part()

    def __init__(self, layout: Layout, term: Term):
        self.term, self.rows = term, LastingRows(layout, term.graph, ())

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        """The coefficients as (start, 1 + feature or code, node), with the constant first."""
        return self.rows.table(x).mT

    def share(self, sums: np.ndarray) -> WeightedRows:
        """The term's share of Q, from sums that are laid out as the coefficients are."""
        return self.rows.weighted(sums.mT)


class FeatureReading(ConstantReading):
    """A table that is linear in features of the row. `graph` runs on their anchors."""

    def __init__(self, layout: Layout, term: Term, features: Features, graph: TermGraph):
        self.term, self.rows = term, LastingRows(layout, graph, features.anchors)
        self.features, self.description = features, f"{len(features):,} features"
        self.part = Part(features.columns, features.varying, features.scaling, features.pairs)

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        return self.features.coefficients(self.rows.table(x)).mT

    def share(self, sums: np.ndarray) -> WeightedRows:
        return self.rows.weighted(self.features.anchor_weights(sums.mT))


class CodeReading(ConstantReading):
    """A sum of entries in short tables."""

    def __init__(self, layout: Layout, term: Term, codes: Codes):
        self.term, self.codes = term, codes
        self.rows = LastingRows(layout, codes.graph, codes.levels)
        self.description = f"{codes.n_levels:,} distinct values"
        self.part = Part(codes=codes.of_rows, n_codes=codes.members.shape[0])

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        entries = self.codes.entries(self.rows.table(x))
        return np.concatenate([np.zeros_like(entries[:, :1]), entries], 1)

    def share(self, sums: np.ndarray) -> WeightedRows:
        return self.rows.weighted(self.codes.level_weights(sums[:, 1:]))


class LoopReading:
    """The graph's own operations on each row. Q then needs the rows too."""

    description = "a loop emitted from the graph"

    def __init__(self, layout: Layout, term: Term, expansion: Expansion):
        self.layout, self.term, self.expansion = layout, term, expansion
        program = expansion.program
        self.part = Part(term.columns, np.arange(program.n_cells), program=program)

    def _parameters(self, x: np.ndarray) -> list[np.ndarray]:
        return [self.layout.value(x, parameter.name) for parameter in self.term.graph.parameters]

    def coefficients(self, x: np.ndarray) -> np.ndarray:
        return self.expansion.coefficients(*self._parameters(x))[0]

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray, sums: np.ndarray) -> None:
        """Add the term's share of Q and its gradient, from the kernel's sums at `x`."""
        inputs, pull_back = [*self._parameters(x), sums], self.expansion.pull_back
        grads = pull_back(*inputs)
        if has_nan(grads):
            grads = pull_back.absorbing(*inputs)
        value += sums[..., -1]
        for parameter, part in zip(self.term.graph.parameters, grads):
            self.layout.add(grad, parameter, part)


Reading = ConstantReading | LoopReading


def read_by_features(layout: Layout, term: Term) -> FeatureReading | None:
    """The term by its features, if it has some that save work."""
    return _by_features(layout, term, find_features(term, term.n_rows / ROWS_PER_ANCHOR))


def _by_features(layout: Layout, term: Term, anchored: Features | None) -> FeatureReading | None:
    n_cells = sum(column.size for column in term.columns)
    is_cheap = anchored and len(anchored) * ROWS_PER_WIDE_ANCHOR <= term.n_rows
    if MANY_CELLS * term.n_rows <= n_cells <= MOST_SEPARATED and not (is_cheap or term.effects):
        if found := separated(term):
            return FeatureReading(layout, term, *found)
    return FeatureReading(layout, term, anchored, term.graph) if anchored else None


def read_by_loop(layout: Layout, term: Term) -> LoopReading | None:
    """The term by a loop, if its operations are known."""
    expansion = expand(term.graph)
    return LoopReading(layout, term, expansion) if expansion else None


def choose_reading(layout: Layout, term: Term) -> Reading | Keyed | None:
    """The reading that shows the graph the fewest rows. NumPy runs a keyed term, or any other."""
    if term.effects or suits_sigma_points(term):
        return None
    if not term.columns:
        return ConstantReading(layout, term)
    anchored = find_features(term, term.n_rows / ROWS_PER_ANCHOR)
    at_most = max(len(anchored), FEW_LEVELS) if anchored else term.n_rows / 8
    if codes := find_codes(term, at_most):
        return CodeReading(layout, term, codes)
    return _by_features(layout, term, anchored) or find_keys(term) or read_by_loop(layout, term)
