"""Carry out a plan: sum the labels out of the tables, then hand the weights back to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pymc_em.passes.grouping import Grouping
from pymc_em.structure.elimination import CellStep, Link, Plan
from pymc_em.structure.lowering.slots import joint_states


class Linker:
    """Moves one table into the cells of a step, and the cells' weights back out."""

    def __init__(self, link: Link, n_cells: int):
        self.table, self.n_nodes, self.nodes = link.table, link.n_nodes, link.nodes
        self.grouping = None if link.cells is None else Grouping(link.cells, n_cells)
        self.by_row = link.nodes is not None and link.nodes.shape[1] > 1
        if link.nodes is not None and not self.by_row:
            self.node_grouping = Grouping(link.nodes[:, 0], link.n_nodes)

    def gather(self, table: np.ndarray) -> np.ndarray:
        """(start, node, row) to (start, joint state, cell)."""
        nodes = self.nodes if table.shape[1] > 1 else None
        if nodes is not None and self.by_row:
            table, nodes = np.take_along_axis(table, nodes[None], 1), None
        if self.grouping:
            table = self.grouping.sum(table)
        return table if nodes is None else table[:, nodes[:, 0]]

    def scatter(self, weights: np.ndarray) -> np.ndarray:
        """(start, joint state, cell) to (start, node, row)."""
        if self.nodes is not None and not self.by_row:
            weights = self.node_grouping.sum(weights.mT).mT
        if self.grouping:
            weights = weights.take(self.grouping.groups, -1)
        if self.by_row:
            picks = (np.where(self.nodes == node, weights, 0) for node in range(self.n_nodes))
            weights = np.stack([picked.sum(1) for picked in picks], 1)
        return weights


class CellSum:
    """Sums the states of each cell of one step."""

    def __init__(self, step: CellStep):
        self.step, (width, self.n_cells) = step, step.sites.shape
        self.linkers = [Linker(link, self.n_cells) for link in step.links]
        self.states = joint_states([step.latent.n_states] * width)
        self.n_outer = int(np.prod([slot.latent.n_states for slot in step.outer]))
        self.padding = None
        if (step.sites < 0).any():  # A site that is not there keeps to its first state.
            self.padding = np.where((self.states.T > 0) @ (step.sites < 0), -np.inf, 0)

    def up(
        self, tables: Sequence[np.ndarray], bias: np.ndarray | None, hard: bool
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
        if bias is not None:
            for sites, states in zip(self.step.sites, self.states):
                joint += bias[:, sites][..., states].mT[:, None]
        top = joint.max(2)
        if hard:
            return top, 1.0 * (joint.argmax(2)[:, :, None] == np.arange(joint.shape[2])[:, None])
        joint -= np.maximum(top, -1e300)[:, :, None]
        total = np.maximum(np.exp(joint, out=joint).sum(2), 1.0)
        joint /= total[:, :, None]
        return top + np.log(total), joint

    def down(
        self, given: np.ndarray, weights: np.ndarray
    ) -> tuple[dict[int, np.ndarray], np.ndarray]:
        """The weights of the tables that went in, and of the cells' own joint states."""
        given *= weights[:, :, None]
        joint = given.reshape(len(given), -1, self.n_cells)
        return {linker.table: linker.scatter(joint) for linker in self.linkers}, given

    def marginals(self, joint: np.ndarray) -> np.ndarray:
        """(start, site, state), from the second result of `down`."""
        latent, own = self.step.latent, joint.sum(1).mT
        result = np.empty((len(joint), latent.size + 1, latent.n_states))
        for sites, states in zip(self.step.sites, self.states):
            result[:, sites] = Grouping(states, latent.n_states).sum(own)
        return result[:, :-1]


@dataclass(frozen=True)
class Summed:
    """The outcome of summing every label out."""

    final: list[tuple[np.ndarray, np.ndarray]]
    """Log-likelihoods (start, row) that add up to the whole, each with its rows' units."""
    log_likelihood: np.ndarray
    weights: dict[int, np.ndarray]
    """For each term, (start, node, row)."""
    joints: list


class Summation:
    """A plan, ready to run."""

    def __init__(self, plan: Plan):
        self.plan = plan
        self.steps = [CellSum(step) for step in plan.steps]

    def __call__(
        self,
        tables: Sequence[np.ndarray],
        unit_weights: np.ndarray,
        hard: bool = False,
        bias: Mapping[str, np.ndarray] | None = None,
    ) -> Summed:
        """Sum over the labels. `bias` adds a log-weight (start, site, state) to a label's states."""
        tables, n_terms, saved = list(tables), len(tables), []
        for step in self.steps:
            message, given = step.up(tables, (bias or {}).get(step.step.latent.name), hard)
            tables.append(message)
            saved.append(given)
        total, weights, final = np.zeros(len(tables[0])), {}, []
        for table in self.plan.final:
            units = self.plan.scopes[table].units
            rows = np.broadcast_to(tables[table][:, 0], (len(total), len(units)))
            row_weights = unit_weights[units]
            total += (rows * row_weights).sum(-1)
            weights[table] = np.broadcast_to(row_weights, (len(total), 1, len(units)))
            final.append((rows, units))
        joints = []
        for number, step in reversed(list(enumerate(self.steps))):
            handed, joint = step.down(saved.pop(), weights.pop(n_terms + number))
            weights.update(handed)
            joints.insert(0, joint)
        return Summed(final, total, weights, joints)

    def marginals(self, summed: Summed) -> dict[str, np.ndarray]:
        """Each label's weights as (start, site, state)."""
        return {s.step.latent.name: s.marginals(j) for s, j in zip(self.steps, summed.joints)}
