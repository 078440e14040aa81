"""Carry out a plan: sum the labels out of the tables, then hand the weights back to them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_em.compute.normalise import normalise
from pymc_em.compute.segments import SegmentSum
from pymc_em.estep.exact.chain_sum import ChainSum
from pymc_em.estep.exact.factor_index import FactorIndex
from pymc_em.model.elimination.cells import CellStep
from pymc_em.model.elimination.chain_steps import ChainStep
from pymc_em.model.elimination.plan import Plan
from pymc_em.model.types.term import joint_states

LEAST_RESPONSIBILITY = 1e-80
"""That of a state which was given none. It decides only if all the others are forbidden."""
FORBIDDEN = -1e9
"""No run of given responsibilities, however long, may outweigh one move that is impossible."""


class CellSum:
    """Sums the states of each cell of one step."""

    def __init__(self, step: CellStep):
        self.step, (width, self.n_cells) = step, step.sites.shape
        self.linkers = [FactorIndex(link, self.n_cells) for link in step.links]
        self.states = joint_states([step.latent.n_states] * width)
        self.n_outer = int(np.prod([slot.latent.n_states for slot in step.outer]))
        self.padding = None
        if (step.sites < 0).any():  # A site that is not there keeps to its first state.
            self.padding = np.where((self.states.T > 0) @ (step.sites < 0), -np.inf, 0)

    def collect(
        self,
        tables: Sequence[np.ndarray],
        bias: Mapping[str, np.ndarray],
        hard: bool,
        _: Collection[int],
    ) -> tuple[np.ndarray, np.ndarray]:
        """The message (start, outer state, cell), and the states' probabilities given it."""
        first, *others = (linker.gather(tables[linker.table]) for linker in self.linkers)
        joint = np.empty((len(first), self.n_outer * self.states.shape[1], self.n_cells))
        np.add(first, others.pop() if others else 0, out=joint)
        for other in others:
            joint += other
        joint = joint.reshape(len(joint), self.n_outer, -1, self.n_cells)
        if self.padding is not None:
            joint += self.padding
        if (seed := bias.get(self.step.latent.name)) is not None:
            for sites, states in zip(self.step.sites, self.states):
                own = seed.mT.take(sites, -1)
                joint += (own if len(self.states) == 1 else own[:, states])[:, None]
        return normalise(joint, 2, hard), joint

    def distribute(
        self, given: np.ndarray, weights: np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The weights of the tables that went in, and of the cells' own joint states."""
        given *= weights[:, :, None]
        joint = given.reshape(len(given), -1, self.n_cells)
        return {linker.table: linker.scatter(joint) for linker in self.linkers}, given

    def marginals(self, joint: np.ndarray) -> dict[str, np.ndarray]:
        """(start, site, state), from the second result of `distribute`."""
        latent, own = self.step.latent, joint.sum(1).mT
        if len(self.states) == 1 and np.array_equal(self.step.sites[0], np.arange(latent.size)):
            return {latent.name: own}
        result = np.empty((len(joint), latent.size + 1, latent.n_states))
        for sites, states in zip(self.step.sites, self.states):
            result[:, sites] = SegmentSum(states, latent.n_states).sum(own)
        return {latent.name: result[:, :-1]}


@dataclass(frozen=True)
class Summed:
    """The outcome of summing every label out."""

    final: list[tuple[np.ndarray, np.ndarray]]
    """Log-likelihoods (start, row) that add up to the whole, each with its rows' units."""
    log_likelihood: np.ndarray
    weights: dict[int, np.ndarray]
    """For each term, (start, node, row)."""
    joints: list


class VariableElimination:
    """A plan, ready to run. With `compiles`, even a short chain gets a compiled recursion."""

    def __init__(self, plan: Plan, compiles: bool = False):
        self.plan = plan
        self.steps = [
            ChainSum(s, compiles) if isinstance(s, ChainStep) else CellSum(s) for s in plan.steps
        ]

    def __call__(
        self,
        tables: Sequence[np.ndarray],
        unit_weights: np.ndarray,
        hard: bool = False,
        bias: Mapping[str, np.ndarray] | None = None,
        pooled: Collection[int] = (),
        muted: object = None,
    ) -> Summed:
        """Sum over the labels. `bias` adds a log-weight (start, site, state) to a label's states.

        The `pooled` tables are the same in every row, and their weights may come back added up
        over the rows. The message of a `muted` step is left out.
        """
        tables, n_terms = list(tables), len(tables)
        saved: list = []
        for step in self.steps:
            message, given = step.collect(tables, bias or {}, hard, pooled)
            tables.append(np.zeros_like(message) if step is muted else message)
            saved.append(given)
        total, weights, final = np.zeros(len(tables[0])), {}, []
        for table in self.plan.final:
            units = self.plan.scopes[table].units
            if (rows := tables[table][:, 0]).shape != (len(total), len(units)):
                rows = np.broadcast_to(rows, (len(total), len(units)))
            row_weights = unit_weights[..., units]
            if row_weights.ndim > 1:  # Each start has its own, and is blind to units of no weight.
                rows = np.where(row_weights > 0, rows, 0)
            total += (rows * row_weights).sum(-1)
            weights[table] = np.broadcast_to(row_weights, rows.shape)[:, None]
            final.append((rows, units))
        joints: list = []
        for number, step in reversed(list(enumerate(self.steps))):
            handed, joint = step.distribute(saved.pop(), weights.pop(n_terms + number))
            weights.update(handed)
            joints.insert(0, joint)
        return Summed(final, total, weights, joints)

    def given(
        self,
        tables: Sequence[np.ndarray],
        unit_weights: np.ndarray,
        responsibilities: Mapping[str, np.ndarray],
        pooled: Collection[int] = (),
    ) -> Summed:
        """The sum in which responsibilities stand in for the tables, which say what is possible."""
        possible = [np.where(table > -np.inf, 0.0, FORBIDDEN) for table in tables]
        bias = {}
        for name, given in responsibilities.items():  # With the sites adjacent, as in a table.
            shares = np.add(given.mT, LEAST_RESPONSIBILITY, order="C")
            bias[name] = np.log(shares, out=shares).mT
        return self(possible, unit_weights, False, bias, pooled)

    def lone_emission(self, pooled: Collection[int]) -> int | None:
        """The table that a compiled recursion can read as it is, if that is all the sum does."""
        step = self.steps[0] if len(self.steps) == 1 else None
        return step.lone_table(pooled) if isinstance(step, ChainSum) else None

    def marginals(self, summed: Summed) -> dict[str, np.ndarray]:
        """Each label's weights as (start, site, state)."""
        found = (step.marginals(joint) for step, joint in zip(self.steps, summed.joints))
        return {name: weights for part in found for name, weights in part.items()}

    def paths(
        self, tables: Sequence[np.ndarray], summed: Summed, pooled: Collection[int] = ()
    ) -> dict[str, dict[str, np.ndarray]]:
        """Each chain's "mode" and "filtered" probabilities, from one start's unweighted sum."""
        paths: dict[str, dict[str, np.ndarray]] = {}
        for number, step in enumerate(self.steps):
            if isinstance(step, ChainSum):
                ones = np.broadcast_to(1.0, 1 + max(s.units.max() for s in self.plan.scopes))
                unseen = (
                    self(tables, ones, pooled=pooled, muted=step) if step.step.outer else summed
                )
                paths |= step.paths(summed.joints[number], unseen.joints[number].outer_weights)
        return paths
