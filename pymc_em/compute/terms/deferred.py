"""Leave a polynomial emission to a chain's own loops, so that its table is never written."""

import numpy as np

from pymc_em.compute.chains.trellis import PolynomialSingles, Singles
from pymc_em.compute.terms.evaluators import CompiledPass, GeneralPass, Summarise
from pymc_em.compute.terms.features import are_rough
from pymc_em.compute.terms.readings import FeatureReading

MOST_FEATURES = 10
"""With more, the products outweigh what the table costs to write and read."""


class DeferredPass:
    """Hands over coefficients in place of a table, and takes their sums in place of its weights."""

    def __init__(self, way: GeneralPass, reading: FeatureReading):
        self.way, self.reading, features = way, reading, reading.features
        n_cells = len(features.varying)
        cells = ((cell,) for cell in range(n_cells))
        self.features = ((), *cells, *map(tuple, features.pairs.tolist()))

    def __call__(self, x: np.ndarray) -> tuple[Singles, Summarise]:
        coefficients = self.reading.coefficients(x)
        if are_rough(coefficients, self.reading.term.n_rows).any():
            return self.way(x)
        features = self.reading.features
        singles = PolynomialSingles(coefficients, features.cells(), self.features, features.scaling)
        return singles, self.reading.share


def deferred(way: GeneralPass) -> GeneralPass | DeferredPass:
    """The pass deferred, if it is a short polynomial on many rows."""
    reading = way.reading if isinstance(way, CompiledPass) else None
    if not isinstance(reading, FeatureReading) or len(reading.features) > MOST_FEATURES:
        return way
    by_node = reading.term.graph.logp.type.shape[0] == reading.term.n_nodes
    return DeferredPass(way, reading) if by_node else way
