"""Terms whose rows each tell few of the nodes apart, as under a changepoint.

A *case* is a row with one value of all that the labels decide in it, such as ``t < tau``. The graph
runs once for each case, and each case holds over some stretches of nodes. So a series of n rows
with n places for the change takes about n log n steps, and not n squared.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
import scipy.sparse
from pytensor.compile import ViewOp
from pytensor.graph import Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise

from pymc_em.compute.q import QTerm
from pymc_em.compute.segments import distinct_rows
from pymc_em.compute.terms.rows import LastingRows
from pymc_em.graph.function import Function
from pymc_em.graph.numpy_ops import READS
from pymc_em.model.types.ranges import parts_of
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Term, TermGraph, for_each_graph

LEAST_STRETCH = 8
"""In nodes, on average. Shorter ones save nothing."""
BLOCK_CELLS = 2**20


@dataclass(frozen=True)
class CasePass:
    """The table (start, node, group) of the sums over each group of rows."""

    rows: LastingRows
    """One for each case."""
    cover: scipy.sparse.csr_array
    """(place in a binary tree over the nodes times group, case): a stretch is a few whole subtrees.

    Differences of running sums would be simpler, but lose their digits beside one vast term.
    """
    n_nodes: int
    n_groups: int

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], QTerm]]:
        tree = (self.cover @ self.rows.table(x)[:, 0].T).reshape(-1, self.n_groups, len(x))
        n_leaves = len(tree) // 2
        for first in 2 ** np.arange(n_leaves.bit_length() - 1):
            tree[2 * first : 4 * first] += tree[first : 2 * first].repeat(2, 0)
        return np.moveaxis(tree[n_leaves : n_leaves + self.n_nodes], -1, 0), self._summarise

    def _summarise(self, weights: np.ndarray) -> QTerm:
        n_leaves = self.cover.shape[0] // self.n_groups // 2
        tree = np.zeros((2 * n_leaves, self.n_groups, len(weights)))
        tree[n_leaves : n_leaves + self.n_nodes] = np.moveaxis(weights, 0, -1)
        for first in 2 ** np.arange(n_leaves.bit_length() - 1)[::-1]:
            children = tree[2 * first : 4 * first]
            tree[first : 2 * first] = children[::2] + children[1::2]
        return self.rows.weighted((self.cover.T @ tree.reshape(-1, len(weights))).T[:, None])


def has_cases(term: Term) -> bool:
    """Whether its graph sets the labels against the rows before any parameter comes in."""
    return term.n_nodes >= 2 * LEAST_STRETCH and _by_case(term.graph) is not None


def case_pass(layout: Layout, term: Term, groups: np.ndarray) -> CasePass | None:
    """For a term that `has_cases`, and the group of each row. None if the stretches are short."""
    split = _by_case(term.graph)
    assert split
    decide, graph = split
    found = []
    for part in parts_of(term.n_rows, BLOCK_CELLS // term.n_nodes + 1):
        decided = decide(*(column[..., part] for column in term.columns))
        begins = np.zeros((len(groups[part]), term.n_nodes), bool)
        begins[:, 0] = True
        for own in decided:
            begins[:, 1:] |= (own[..., 1:, :] != own[..., :-1, :]).any(tuple(range(own.ndim - 2))).T
        if begins.mean() * LEAST_STRETCH > 1:
            return None
        rows, nodes = np.nonzero(begins)
        values = [own[..., nodes, rows % own.shape[-1]][..., None, :] for own in decided]
        found.append([rows + part.start, nodes, *values])
    rows, starts, *values = (np.concatenate(same, -1) for same in zip(*found))
    stops = np.append(starts[1:], 0)
    stops[stops == 0] = term.n_nodes
    first, cases = distinct_rows([rows, *values], len(rows))
    n_leaves, n_groups = 1 << (term.n_nodes - 1).bit_length(), int(groups.max()) + 1
    stretches, places = np.hstack(list(_subtrees(starts + n_leaves, stops + n_leaves)))
    entries = places * n_groups + groups[rows[stretches]], cases[stretches]
    shape = 2 * n_leaves * n_groups, len(first)
    cover = scipy.sparse.csr_array((np.ones(len(places)), entries), shape)
    columns = [
        c[..., rows[first]] for v, c in zip(term.graph.columns, term.columns) if v in graph.columns
    ]
    columns += [own[..., first] for own in values]
    return CasePass(LastingRows(layout, graph, tuple(columns)), cover, term.n_nodes, n_groups)


def _subtrees(low: np.ndarray, high: np.ndarray) -> Iterator[np.ndarray]:
    """Pairs (2, pair) of a stretch of leaves and a subtree in it, a level at a time."""
    while (is_open := low < high).any():
        for ends, places in (low, low), (high, high - 1):
            at = np.flatnonzero(is_open & (ends % 2 == 1))
            yield np.stack([at, places[at]])
        low, high = (low + 1) // 2, high // 2


@for_each_graph
def _by_case(graph: TermGraph) -> tuple[Function, TermGraph] | None:
    """What the labels decide, and the graph with that as further columns."""
    moving: set[Variable] = {parameter.value for parameter in graph.parameters}
    decided: dict[Variable, Variable] = {}
    for node in toposort([graph.logp]):
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
            for own in node.inputs:
                shape = getattr(own.type, "shape", ())
                if own not in moving and shape[-2:-1] == graph.logp.type.shape[:1]:
                    decided[own] = pt.tensor(dtype=own.dtype, shape=(*shape[:-2], 1, None))
    if not any(own.type.shape[-1] is None for own in decided):
        return None
    logp = _rebuilt(graph.logp, decided)
    if logp is None:
        return None
    read = set(ancestors([logp]))
    columns = (*(own for own in graph.columns if own in read), *decided.values())
    by_case = replace(graph, columns=columns, elements=logp, logp=logp)
    return Function(graph.columns, list(decided)), by_case


def _rebuilt(logp: Variable, new: dict[Variable, Variable]) -> Variable | None:
    """With the `new` variables, unless an operation on them mixes the nodes or the rows."""
    new = dict(new)
    for node in toposort([logp], list(new)):
        if not new.keys().isdisjoint(node.inputs):
            if not isinstance(node.op, (Elemwise, DimShuffle, CAReduce, ViewOp, *READS)):
                return None
            outputs = node.op.make_node(*(new.get(own, own) for own in node.inputs)).outputs
            if any(own.type.shape[-2:] != (1, None) for own in outputs):
                return None
            new |= zip(node.outputs, outputs)
    return new[logp]
