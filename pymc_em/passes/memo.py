"""Work out something about a term's graph once, for all the subsets and blocks that share it."""

from collections.abc import Callable
from functools import wraps
from weakref import WeakKeyDictionary

from pymc_em.structure.terms import TermGraph


def for_each_graph[R](function: Callable[[TermGraph], R]) -> Callable[[TermGraph], R]:
    """Keep the result for as long as the graph lives."""
    results: WeakKeyDictionary[TermGraph, R] = WeakKeyDictionary()

    @wraps(function)
    def remembering(graph: TermGraph) -> R:
        if graph not in results:
            results[graph] = function(graph)
        return results[graph]

    return remembering
