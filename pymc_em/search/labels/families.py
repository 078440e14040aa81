"""Which parameters belong to which state of a label, found by probing the gradient."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.tensor.extra_ops import CumOp

from pymc_em.passes.rows import Rows
from pymc_em.search.landscape import Landscape
from pymc_em.structure.parameters.space import Scale
from pymc_em.structure.reading.variables import Latent
from pymc_em.structure.terms import Term
from pymc_em.structure.units import components

MOST_PROBED_STATES = 300
PROBED_ELEMENTS = 200_000


@dataclass(frozen=True, eq=False)
class Family:
    """Labels whose states are the same components."""

    labels: tuple[Latent, ...]
    own: np.ndarray
    """(state, position in `x`): whether the data read that parameter in this state alone."""
    weights: np.ndarray
    """Whether each position in `x` is read by the labels' own distribution."""
    sparse: bool
    """Whether the prior on the weights is one that empties surplus components."""

    @property
    def n_states(self) -> int:
        return len(self.own)

    @property
    def name(self) -> str:
        return self.labels[0].name

    @cached_property
    def components(self) -> np.ndarray:
        """The states that have parameters of their own."""
        return np.flatnonzero(self.own.any(1))


def find_families(landscape: Landscape) -> list[Family]:
    """Group the labels by the parameters that their states own. One state leaves no choice."""
    labels = [label for label in landscape.problem.labels if label.n_states > 1]
    owns = [_own_parameters(landscape, label) for label in labels]
    pairs = [
        (np.array([a]), np.array([b]))
        for a in range(len(labels))
        for b in range(a)
        if _same_components(owns[a], owns[b])
    ]
    groups = components(len(labels), pairs)
    families = []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        family = tuple(labels[member] for member in members)
        own = np.any([owns[member] for member in members], 0)
        weights = _weight_parameters(landscape, family)
        families.append(Family(family, own, weights, _is_sparse(landscape, family, weights)))
    return families


def probe_point(landscape: Landscape) -> np.ndarray:
    """An `x` near the pooled fit where no gradient is zero by symmetry."""
    u, space = landscape.pooled, landscape.space
    size = np.where(space.scale == Scale.IDENTITY, 1e-6 * np.abs(u) + 1e-12, 0.05)
    return space.natural(u + size * np.random.default_rng(0).uniform(0.5, 1, len(u)))


def read_by(landscape: Landscape, term: Term, nodes: np.ndarray) -> np.ndarray:
    """(probe, position in `x`): whether the term reads it at each probe's `nodes` (probe, node)."""
    x = np.repeat(probe_point(landscape)[None], len(nodes), 0)
    draws = [np.full((len(term.effects), term.n_nodes, term.n_rows), 0.5)] if term.effects else []
    weights = nodes[:, :, None] * np.random.default_rng(0).uniform(1, 2, term.n_rows)
    slope = np.zeros(x.shape)
    rows = Rows(landscape.space.layout, term.graph, (*term.columns, *draws))
    rows.weighted(weights).add_to(np.zeros(len(x)), slope, x)
    return slope != 0


def nodes_in_state(term: Term, label: Latent) -> np.ndarray | None:
    """(state, node): whether all of the term's slots for `label` are in that state."""
    slots = [number for number, slot in enumerate(term.labels) if slot.latent is label]
    if not slots:
        return None
    return (term.states[slots] == np.arange(label.n_states)[:, None, None]).all(1)


def _own_parameters(landscape: Landscape, label: Latent) -> np.ndarray:
    space = landscape.space
    read = np.zeros((label.n_states, space.layout.size), bool)
    for term in landscape.problem.terms:
        nodes = nodes_in_state(term, label) if label.n_states <= MOST_PROBED_STATES else None
        if nodes is not None and term.name != label.name:
            step = term.n_rows * nodes.size // PROBED_ELEMENTS + 1
            read |= read_by(landscape, term.take(slice(None, None, step)), nodes)
    return read & (read.sum(0) == 1) & np.isnan(space.fixed)


def _same_components(own: np.ndarray, other: np.ndarray) -> bool:
    shared = own.any(0) & other.any(0)
    return bool(shared.any()) and np.array_equal(own[:, shared], other[:, shared])


def _weight_parameters(landscape: Landscape, labels: tuple[Latent, ...]) -> np.ndarray:
    layout, names = landscape.space.layout, {label.name for label in labels}
    flags = np.zeros(layout.size, bool)
    for term in landscape.problem.terms:
        if term.name in names:
            for parameter in term.graph.parameters:
                flags[layout.slices[parameter.name]] = True
    return flags


def _is_sparse(landscape: Landscape, labels: tuple[Latent, ...], weights: np.ndarray) -> bool:
    """A Dirichlet with a concentration below one, or sticks broken by a running sum or product."""
    blueprint, space = landscape.blueprint, landscape.space
    if not blueprint.prior.factors or not weights[space.places].any():
        return False
    names = {v.name for v in labels} | {
        n for n, at in space.layout.slices.items() if weights[at].any()
    }
    graphs = [f.logp for f in (*blueprint.factors, *blueprint.prior.factors) if f.name in names]
    if any(v.owner and isinstance(v.owner.op, CumOp) for v in ancestors(graphs)):
        return True
    x = space.natural(landscape.pooled)
    powers = (x * blueprint.prior(x)[1])[space.places]
    return bool((powers[weights[space.places] & (space.scale == Scale.SIMPLEX)] < -1e-6).any())
