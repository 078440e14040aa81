"""Which parameters belong to which state of a label, found by probing the gradient."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pymc_em.compute.q import QTerm
from pymc_em.compute.terms.rows import LastingRows
from pymc_em.model.properties.smoothness import coordinates_of
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.model.types.term import Term
from pymc_em.model.types.units import components
from pymc_em.model.types.variables import Latent
from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.em_objective import EMObjective

MOST_PROBED_STATES = 300
PROBED_ELEMENTS, LEAST_PROBED_ROWS = 200_000, 12
FAR, FAR_LOGARITHM = 1e18, 30.0


@dataclass(frozen=True, eq=False)
class ComponentSet:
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


def find_component_sets(objective: EMObjective) -> list[ComponentSet]:
    """Group the labels by the parameters that their states own. One state leaves no choice."""
    labels = [label for label in objective.problem.labels if label.n_states > 1]
    owns = [_own_parameters(objective, label) for label in labels]
    pairs = [
        (np.array([a]), np.array([b]))
        for a in range(len(labels))
        for b in range(a)
        if _same_components(owns[a], owns[b])
    ]
    groups = components(len(labels), pairs)
    component_sets = []
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        component_set = tuple(labels[member] for member in members)
        own = np.any([owns[member] for member in members], 0)
        weights = _weight_parameters(objective, component_set)
        component_sets.append(
            ComponentSet(component_set, own, weights, _is_sparse(objective, component_set, weights))
        )
    return component_sets


def probe_point(objective: EMObjective) -> np.ndarray:
    """An `x` near the pooled fit where no gradient is zero by symmetry."""
    u, space = objective.pooled, objective.space
    size = np.where(space.coefficients, 1e-6 * np.abs(u) + 1e-12, 0.05)
    return space.constrain(u + size * np.random.default_rng(0).uniform(0.5, 1, len(u)))


def read_by(objective: EMObjective, term: Term, nodes: np.ndarray) -> np.ndarray:
    """(probe, position in `x`): whether the term reads it at each probe's `nodes` (probe, node)."""
    x = np.repeat(probe_point(objective)[None], len(nodes), 0)
    draws = [np.full((len(term.effects), term.n_nodes, term.n_rows), 0.5)] if term.effects else []
    uneven = np.random.default_rng(0).uniform(1, 2, (term.n_nodes, term.n_rows))
    grad = np.zeros(x.shape)
    rows = LastingRows(objective.space.layout, term.graph, (*term.columns, *draws))
    (q := rows.weighted(nodes[:, :, None] * uneven)).add_to(np.zeros(len(x)), grad, x)
    for at in thresholds(objective):
        space = objective.space
        grad[:, space.places[at]] += across_jumps(space, q, space.unconstrain(x), at)
    return grad != 0


def thresholds(objective: EMObjective) -> np.ndarray:
    """The coordinates that may matter without having a gradient."""
    return coordinates_of(objective.space, objective.smoothness.jumps)


def across_jumps(space: ParameterSpace, q: QTerm, u: np.ndarray, at: int) -> np.ndarray:
    """What `q` gains at each `u` from one end of a coordinate to the other; zero if not finite."""
    ends = np.stack([u, u])
    ends[..., at] = np.c_[[-1, 1]] * (FAR_LOGARITHM if space.unitless[at] else FAR)
    low, high = q(space.constrain(ends))[0]
    return finite(high - low)


def _own_parameters(objective: EMObjective, label: Latent) -> np.ndarray:
    """Each bit of a state's number halves the states. One half alone reads a state's own."""
    space, numbers = objective.space, np.arange(label.n_states)
    bits = numbers >> np.arange((label.n_states - 1).bit_length())[:, None] & 1 == 1
    halves = np.concatenate([bits, ~bits])
    read = np.zeros((len(halves), space.layout.size), bool)
    for term in objective.problem.terms:
        slots = [number for number, slot in enumerate(term.labels) if slot.latent is label]
        if slots and term.name != label.name and label.n_states <= MOST_PROBED_STATES:
            first, *others = term.states[slots]
            nodes = halves[:, first] & np.all([first == other for other in others], 0)
            count = min(max(PROBED_ELEMENTS // nodes.size, LEAST_PROBED_ROWS), term.n_rows)
            rows = np.linspace(0, term.n_rows - 1, count).astype(int)
            read |= read_by(objective, term.take(rows), nodes)
    return (halves.T[:, :, None] == read).all(1) & np.isnan(space.fixed)


def _same_components(own: np.ndarray, other: np.ndarray) -> bool:
    """One state in common is too little: a zero inflation owns all that its count reads."""
    shared = own.any(0) & other.any(0)
    if not (shared.any() and np.array_equal(own[:, shared], other[:, shared])):
        return False
    return bool(own[:, shared].any(1).sum() > 1) or np.array_equal(own, other)


def _weight_parameters(objective: EMObjective, labels: tuple[Latent, ...]) -> np.ndarray:
    layout, names = objective.space.layout, {label.name for label in labels}
    flags = np.zeros(layout.size, bool)
    for term in objective.problem.terms:
        if term.name in names:
            for parameter in term.graph.parameters:
                flags[layout.slices[parameter.name]] = True
    return flags


def _is_sparse(objective: EMObjective, labels: tuple[Latent, ...], weights: np.ndarray) -> bool:
    """A Dirichlet with a concentration below one, or sticks broken by a running sum or product."""
    model_graph, space = objective.model_graph, objective.space
    if not model_graph.prior.factors or not weights[space.places].any():
        return False
    names = {v.name for v in labels} | {
        n for n, at in space.layout.slices.items() if weights[at].any()
    }
    if model_graph.accumulates(names):
        return True
    x = space.constrain(objective.pooled)
    powers = (x * model_graph.prior(x)[1])[space.places]
    return bool(
        (powers[weights[space.places] & (space.scale == TransformKind.SIMPLEX)] < -1e-6).any()
    )
