"""The states that the likelihood cannot tell apart, and what trading them does to the parameters.

Mostly it reorders them. But with weights ``[1 - p, p]`` a trade negates a logit, and with a
baseline class it takes differences of logits. All of these are linear in `u`. Trading two states'
responsibilities trades Q's gradient in the same way, which gives the map however the model arranges
its parameters. The likelihood then confirms it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from pymc_em.model.types.ranges import parts_of
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.labels.components import ComponentSet, across_jumps, thresholds

MOST_MIXED = 200
"""Each coordinate that is recombined takes a pass for each state."""
FEW_STATES = 5


@dataclass(frozen=True, eq=False)
class Relabelling:
    """A linear map of `u`, which puts the states of a label in another order."""

    indices: np.ndarray
    """The coordinate that each one is a copy of."""
    mixed: np.ndarray
    """The coordinates that are instead recombined among themselves, by `matrix`."""
    matrix: np.ndarray

    def __call__(self, u: np.ndarray) -> np.ndarray:
        moved = u[..., self.indices]
        moved[..., self.mixed] = u[..., self.mixed] @ self.matrix.T
        return moved

    def then(self, other: "Relabelling") -> "Relabelling":
        """The map followed by another of the same symmetry."""
        return Relabelling(self.indices[other.indices], self.mixed, other.matrix @ self.matrix)

    def of_gradient(self, grad: np.ndarray) -> np.ndarray:
        return (replace(self, matrix=np.linalg.pinv(self.matrix).T) if self.mixed.size else self)(
            grad
        )

    def of_values(self, space: ParameterSpace, x: np.ndarray) -> np.ndarray:
        """The map of `x`. Values that only move keep their last digit, and so exact zeros."""
        if (self.indices == np.arange(space.size)).all():
            return x
        moved, copied = (
            space.constrain(self(space.unconstrain(x))),
            space.scale != TransformKind.OTHER,
        )
        copied[self.mixed] = False
        moved[..., space.places[copied]] = x[..., space.places[self.indices[copied]]]
        return moved


@dataclass(frozen=True, eq=False)
class Symmetry:
    """Interchangeable states of a label. Methods number them from zero, in their own order."""

    component_set: ComponentSet
    states: tuple[int, ...]
    with_first: tuple[Relabelling, ...]
    """For each state, its trade with the first."""

    def swap(self, a: int, b: int) -> Relabelling:
        first, second = self.with_first[a], self.with_first[b]
        return first.then(second) if 0 in (a, b) or a == b else first.then(second).then(first)

    @cached_property
    def swaps(self) -> list[Relabelling]:
        """Of every pair."""
        return [self.swap(*pair) for pair in combinations(range(len(self.states)), 2)]

    def to_order(self, order: Sequence[int] | np.ndarray) -> Relabelling:
        """The map that puts state `order[i]` in place `i`."""
        whole, current = self.with_first[0], list(range(len(order)))
        for place, wanted in enumerate(order):
            if (source := current.index(wanted)) != place:
                whole = whole.then(self.swap(place, source))
                current[place], current[source] = current[source], current[place]
        return whole

    @cached_property
    def coordinates(self) -> np.ndarray:
        """(state, coordinate): where in `u` each state keeps what belongs to it alone."""
        moves = np.array([swap.indices for swap in self.with_first])
        own = (moves[1:] != moves[0]).all(0)
        for other in range(2, len(moves)):
            own &= self.swap(1, other).indices == moves[0]
        return moves[:, own]

    def alike_under_prior(self, objective: EMObjective, u: np.ndarray) -> Iterator["Symmetry"]:
        """The sets of states whose trades leave the prior as it is, at each of `u` (point, P)."""
        if not objective.prior.factors:
            yield self
            return
        left, space = list(range(len(self.states))), objective.space
        while len(left) > 1:
            swaps = [self.swap(left[0], other) for other in left]
            logps = objective.prior(space.constrain(np.stack([swap(u) for swap in swaps])))[0]
            alike = np.isclose(logps, logps[0], 1e-9, 1e-9, equal_nan=True).all(1)
            if len(at := np.flatnonzero(alike)) == len(self.states):
                yield self
            elif len(at) > 1:
                states = tuple(self.states[left[i]] for i in at)
                yield Symmetry(self.component_set, states, tuple(swaps[i] for i in at))
            left = [state for state, same in zip(left, alike) if not same]


def find_symmetries(objective: EMObjective, component_set: ComponentSet) -> list[Symmetry]:
    """The sets of two or more interchangeable states."""
    states, places = component_set.components.tolist(), objective.space.places
    if len(states) < 2:
        return []
    found = _Probe(objective, component_set, np.empty(0, int)).symmetries(states)
    if all(len(s.states) < len(states) for s in found):
        # Equal values hide some parameters, as equal axes hide the turn of an ellipse.
        others = _Probe(objective, component_set, np.empty(0, int), uneven=True).symmetries(states)
        found = max(found, others, key=lambda own: sum(len(s.states) - 1 for s in own))
    mixed = np.flatnonzero((component_set.weights & ~component_set.own.any(0))[places])
    if all(len(s.states) < len(states) for s in found) and 0 < len(mixed) < MOST_MIXED:
        probe, linear = _Probe(objective, component_set, mixed), []
        for state in states:
            if not (swap := probe.swap(states[0], state)):
                return found
            linear.append(swap)
        return [Symmetry(component_set, tuple(states), tuple(linear))]
    return found


class _Probe:
    """Takes Q's gradient under random responsibilities, at a point that no trade moves."""

    def __init__(
        self,
        objective: EMObjective,
        component_set: ComponentSet,
        mixed: np.ndarray,
        uneven: bool = False,
    ):
        self.objective, self.component_set, self.mixed = objective, component_set, mixed
        space, pooled, rng = objective.space, objective.pooled, np.random.default_rng(0)
        self.still = np.full((3 + len(mixed), space.size), 0.3)
        self.still[:, mixed] = 0
        if uneven:  # Each state's own coordinates take the same values in turn.
            own = component_set.own[:, space.places]
            own = np.vstack([own, ~(own.any(0) | component_set.weights[space.places])])
            self.still += 0.1 * np.sin((own.cumsum(1) * own).sum(0))
        self.still[:, space.intervals] /= space.span[space.intervals]
        self.responsibilities = {
            v.name: rng.random((len(self.still), v.size, v.n_states), np.float32) ** 2
            for v in objective.problem.labels
        }
        self.before = self._gradients(np.arange(component_set.n_states))
        # A move must be on the data's own scale. Further out, some states would have no rows, and
        # any trade among those would keep the likelihood.
        n_sites = sum(label.size for label in component_set.labels)
        size = objective.m_step.spreads(pooled, n_sites)
        size[space.scale == TransformKind.OTHER] = 1
        self.u = pooled + rng.uniform(0.01, 0.1, space.size) * size
        """A point that every trade moves."""
        self.log_likelihood = self._log_likelihood(self.u)

    def symmetries(self, states: list[int]) -> list[Symmetry]:
        """The sets among these states whose trades only reorder the coordinates."""
        if len(states) > FEW_STATES and (every := self.all_swaps(states)):
            return [Symmetry(self.component_set, tuple(states), every)]
        found = []
        while len(states) > 1:
            swaps = {state: swap for state in states if (swap := self.swap(states[0], state))}
            if len(swaps) > 1:
                found.append(Symmetry(self.component_set, tuple(swaps), tuple(swaps.values())))
            states = [state for state in states if state not in swaps]
        return found

    def all_swaps(self, states: list[int]) -> tuple[Relabelling, ...] | None:
        """Each state's trade with the first, from one trade and a rotation of all the others."""
        order = np.arange(self.component_set.n_states)
        order[states[1:]] = np.roll(states[1:], 1)
        if not ((swap := self.swap(*states[:2])) and (turn := self._reordering(order))):
            return None
        back, swaps = replace(turn, indices=np.argsort(turn.indices)), {}
        own = self.component_set.own[:, self.objective.space.places]
        for _ in states[1:]:
            moved = swap.indices != np.arange(len(self.u))
            swaps[tuple(np.flatnonzero(own[:, moved].any(1)).tolist())] = swap
            swap = back.then(swap).then(turn)
        found = [self.swap(0, 0), *(swaps.get((states[0], state)) for state in states[1:])]
        return tuple(filter(None, found)) if all(found) else None

    def swap(self, a: int, b: int) -> Relabelling | None:
        """The map that trades two states, if there is one."""
        if a == b:
            return Relabelling(np.arange(len(self.u)), self.mixed, np.eye(len(self.mixed)))
        order = np.arange(self.component_set.n_states)
        order[[a, b]] = b, a
        if not (swap := self._reordering(order)):
            return None
        ends = self.objective.space.constrain(np.stack([swap(swap(self.u)), self.u]))
        returns = (swap.indices[swap.indices] == np.arange(len(self.u))).all()
        return swap if returns and np.allclose(*ends) else None

    def _reordering(self, order: np.ndarray) -> Relabelling | None:
        """The map that goes with this order of the states, if it keeps the likelihood."""
        before, mixed, indices = self.before, self.mixed, np.arange(len(self.u))
        after = self._gradients(order)
        changed = (np.abs(after - before) > 1e-9 * (np.abs(before).max(0) + 1e-300)).any(0)
        if not (at := np.setdiff1d(np.flatnonzero(changed), mixed)).size:
            return None
        old, new = (np.sign(g) * (700 + np.log(np.abs(g) + 1e-300)) for g in (before, after))
        # Where the data balance, two states' gradients mirror each other, so say whose each is.
        own, states = self.component_set.own[:, self.objective.space.places], np.arange(len(order))
        old, new = np.vstack([old, (1 + states) @ own]), np.vstack([new, (1 + order) @ own])
        indices[at] = at[_paired(old.T[at], new.T[at])]
        matrix = np.linalg.lstsq(before[:, mixed], after[:, mixed], rcond=1e-10)[0]
        matrix = np.where(np.abs(matrix - matrix.round()) < 1e-7, matrix.round(), matrix)
        found = Relabelling(indices, mixed, matrix)
        if (indices[at] == at).all():
            return None
        same = np.isclose(self._log_likelihood(found(self.u)), self.log_likelihood, 1e-9, 1e-6)
        return found if same and np.isfinite(self.log_likelihood) else None

    def _gradients(self, order: np.ndarray) -> np.ndarray:
        """With the set's states in this order."""
        space, orders = (
            self.objective.space,
            {label.name: order for label in self.component_set.labels},
        )
        x = space.constrain(self.still)
        grad = np.empty(self.still.shape)
        for batch in parts_of(len(x), self.objective.batch_size):
            given = {
                name: own[batch][..., orders.get(name, slice(None))].astype(float)
                for name, own in self.responsibilities.items()
            }
            q = self.objective.marginal.q_given(x[batch], given)
            grad[batch] = space.gradient(self.still[batch], x[batch], q(x[batch])[1])
            for at in thresholds(self.objective):
                grad[batch, at] += across_jumps(space, q, self.still[batch], at)
        return np.nan_to_num(grad)

    def _log_likelihood(self, u: np.ndarray) -> float:
        x = self.objective.space.constrain(u[None])
        return self.objective.marginal.evaluate(x).log_likelihood[0]


def _paired(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each row of `new`, its own row of `old`.

    Two columns with the same data give equal rows. Those are paired in the order that they come.
    """
    tree = KDTree(old)
    first = np.array([min(equal) for equal in tree.query_ball_point(old, 1e-8)])
    nearest = first[tree.query(new)[1]]
    return np.argsort(first, kind="stable")[np.argsort(np.argsort(nearest, kind="stable"))]
