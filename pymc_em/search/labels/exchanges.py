"""Interchangeable states, also where trading them does more than reorder the parameters.

With weights ``[1 - p, p]`` a trade negates a logit, and with a baseline class it takes differences
of logits. Both are linear in `u`, so the gradients under traded seeds give the matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree

from pymc_em.search.labels.families import Family, probe_point
from pymc_em.search.landscape import Landscape
from pymc_em.search.terrain import Terrain

type Matrix = scipy.sparse.csr_array
MOST_SEEDS = 200


@dataclass(frozen=True, eq=False)
class Exchange:
    """States that the likelihood cannot tell apart."""

    family: Family
    states: tuple[int, ...]
    swaps: tuple[Matrix, ...]
    """For each state, the map of `u` when it trades places with the first."""

    def swap(self, a: int, b: int) -> Matrix:
        """The map that trades the `a`th of the states with the `b`th."""
        first, second = self.swaps[a], self.swaps[b]
        return first @ second if 0 in (a, b) or a == b else first @ second @ first

    def among(self, members: Sequence[int]) -> "Exchange":
        """The exchange of some of the states."""
        states = tuple(self.states[member] for member in members)
        return Exchange(self.family, states, tuple(self.swap(members[0], m) for m in members))

    @cached_property
    def coordinates(self) -> np.ndarray:
        """(state, coordinate): where in `u` each state keeps what belongs to it alone."""
        moves = np.array([sources(swap) for swap in self.swaps])
        here = moves[0]
        own = (moves[1:] != here).all(0) & (moves >= 0).all(0)
        for other in range(2, len(moves)):
            own &= sources(self.swap(1, other)) == here
        return moves[:, own]


def sources(swap: Matrix) -> np.ndarray:
    """The coordinate that each one is a copy of, or -1 if it is some other combination."""
    first = swap.indptr[:-1].clip(max=swap.nnz - 1)
    return np.where((np.diff(swap.indptr) == 1) & (swap.data[first] == 1), swap.indices[first], -1)


def find_exchanges(terrain: Terrain) -> list[Exchange]:
    """The terrain's symmetries, and those that also recombine the weights' parameters."""
    identity = scipy.sparse.eye_array(terrain.landscape.space.size, format="csr")
    found = []
    for family in terrain.families:
        symmetries = [symmetry for symmetry in terrain.symmetries if symmetry.family is family]
        states = tuple(family.components.tolist())
        if len(states) > 1 and all(len(s.states) < len(states) for s in symmetries):
            if swaps := _linear_swaps(terrain.landscape, family):
                found.append(Exchange(family, states, (identity, *swaps)))
                continue
        found += [
            Exchange(family, s.states, tuple(identity[i] for i in s.swaps)) for s in symmetries
        ]
    return found


def _linear_swaps(landscape: Landscape, family: Family) -> list[Matrix]:
    """The maps that trade the first component with each other one; none unless all exist."""
    space, rng = landscape.space, np.random.default_rng(0)
    gating = family.weights[space.places] & ~family.own.any(0)[space.places]
    if not 0 < gating.sum() < MOST_SEEDS:
        return []
    shapes = {v.name: (1, v.size, v.n_states) for v in landscape.problem.labels}
    level = np.where(gating, 0, 0.3)  # Every swap leaves this point where it is.

    def slopes(order: np.ndarray) -> np.ndarray:
        rows, own = [], {label.name for label in family.labels}
        for number in range(gating.sum() + 3):
            draw = np.random.default_rng(number).gamma
            seeds = {name: draw(0.5, size=shape) for name, shape in shapes.items()}
            seeds = {name: p[..., order] if name in own else p for name, p in seeds.items()}
            x = space.natural(level[None])
            rows.append(space.gradient(level[None], x, landscape.e_step.seeded(x, seeds).q(x)[1]))
        return np.nan_to_num(np.concatenate(rows))

    def height(u: np.ndarray) -> float:
        return landscape.e_step.expect(space.natural(u[None])).log_likelihood[0]

    u = space.unconstrained(probe_point(landscape))
    u += rng.uniform(0.01, 0.1, space.size) * np.where(space.scale == 0, np.abs(u) + 1e-9, 1)
    first, *others = family.components
    before, swaps = slopes(np.arange(family.n_states)), []
    for other in others:
        order = np.arange(family.n_states)
        order[[first, other]] = other, first
        swap = _fitted_map(before, slopes(order), gating)
        returns = np.allclose(space.natural(swap @ (swap @ u)), space.natural(u))
        if not (returns and np.isclose(height(swap @ u), height(u), 1e-9, 1e-6)):
            return []
        swaps.append(swap)
    return swaps


def _fitted_map(before: np.ndarray, after: np.ndarray, gating: np.ndarray) -> Matrix:
    """The matrix with ``after = before @ matrix``: a permutation, except within `gating`."""
    moved = ~gating & (np.abs(after - before) > 1e-9 * np.abs(before).max(0)).any(0)
    origins = np.arange(len(gating))
    if (at := np.flatnonzero(moved)).size:
        origins[at] = at[KDTree(np.arcsinh(before.T[at])).query(np.arcsinh(after.T[at]))[1]]
    block = np.linalg.lstsq(before[:, gating], after[:, gating], rcond=1e-10)[0]
    block = np.where(np.abs(block - block.round()) < 1e-7, block.round(), block)
    matrix = scipy.sparse.eye_array(len(gating), format="csr")[origins].tolil()
    matrix[np.ix_(gating, gating)] = block
    matrix = matrix.tocsr()
    matrix.eliminate_zeros()
    return matrix
