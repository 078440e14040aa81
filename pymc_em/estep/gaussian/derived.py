"""Graphs derived from a term's own. Subsets of its rows share that graph, and so share these."""

from collections.abc import Callable
from functools import wraps
from weakref import WeakKeyDictionary

import pytensor.tensor as pt

from pymc_em.graphs.function import Function, gradient
from pymc_em.structure.residuals import cut_at_residuals
from pymc_em.structure.terms import TermGraph


def _once_for_each[R](derive: Callable[[TermGraph], R]) -> Callable[[TermGraph], R]:
    known: WeakKeyDictionary[TermGraph, R] = WeakKeyDictionary()

    @wraps(derive)
    def derived(graph: TermGraph) -> R:
        if graph not in known:
            known[graph] = derive(graph)
        return known[graph]

    return derived


@_once_for_each
def slope_function(graph: TermGraph) -> Function:
    """The gradient in the latents."""
    return Function(graph.inputs, gradient(graph.logp, pt.ones_like(graph.logp), [graph.draws]))


residuals_of = _once_for_each(cut_at_residuals)
