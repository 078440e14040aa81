"""Graphs derived from a term's own. Subsets of its rows share that graph, and so share these."""

import pytensor.tensor as pt

from pymc_em.graphs.function import Function, gradient
from pymc_em.passes.memo import for_each_graph
from pymc_em.structure.forms.residuals import cut_at_residuals
from pymc_em.structure.terms import TermGraph


@for_each_graph
def slope_function(graph: TermGraph) -> Function:
    """The gradient in the latents."""
    return Function(graph.inputs, gradient(graph.logp, pt.ones_like(graph.logp), [graph.draws]))


residuals_of = for_each_graph(cut_at_residuals)
