"""Gather the cells' derivatives into one sparse system, and hand its covariances back to them.

The latents `t` are (start, position): in the order of elimination, and then a zero for empty slots.
Arrays of cells are (start, ..., cell).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pymc_em.compute.segments import SegmentSum
from pymc_em.compute.terms.rows import Rows
from pymc_em.estep.gaussian.moments import cholesky_by_row, slot_pairs
from pymc_em.estep.gaussian.reader import adding
from pymc_em.estep.gaussian.sparse import Factorisation
from pymc_em.estep.gaussian.symbolic import SymbolicCholesky, TooDenseError
from pymc_em.estep.laplace.cells import Cells, split_into_cells
from pymc_em.estep.laplace.real_line import on_real_line
from pymc_em.estep.nodes.sites import Sites
from pymc_em.model.problem import Problem

MOST_SLOTS = 1200
MOST_PRODUCTS = 5 * 10**7
"""A cell holds a number for each two of its slots."""


class System:
    """A problem's cells, and the pattern of the Hessian in its latents."""

    def __init__(self, problem: Problem):
        if max(len(term.effects) for term in problem.terms) > MOST_SLOTS:
            raise TooDenseError
        self.sites, self.n_units = Sites(problem.latents), len(problem.units)
        self.layout, self.unit_weights = problem.layout, np.asarray(problem.units.weights)
        problem = on_real_line(problem)
        cells = split_into_cells(problem, self.sites)
        reads = [_distinct_reads(own) for own in cells]
        ties = [read[np.array(np.triu_indices(len(read), 1))].reshape(2, -1) for read in reads]
        first, second = np.concatenate(ties, 1)
        tied = np.minimum(first, second) >= 0
        self.pattern = SymbolicCholesky(self.sites.size, first[tied], second[tied])
        self.designs = [Design(*pair, self) for pair in zip(cells, reads)]
        self.plain = [
            (
                Rows(problem.layout, term.graph, term.columns),
                SegmentSum(np.asarray(own), self.n_units),
            )
            for term, own in zip(problem.terms, problem.units.of_rows)
            if not term.slots
        ]
        """The terms that read no latent, with the sum of their rows by unit."""
        self.owners = np.zeros(self.sites.size + 1, int)
        """The unit of each position."""
        units = [problem.units.of_sites[effect.name] for effect in problem.effects]
        self.owners[self.pattern.positions] = np.concatenate(units)
        self._by_unit = SegmentSum(self.owners[:-1], self.n_units)
        self.unit_sizes = np.bincount(self.owners[:-1], minlength=self.n_units)
        self.work = self.pattern.work + sum(
            own.entries.size + 5 * own.cells.n_predictors * own.cells.sites.size
            for own in self.designs
        )

    def by_unit(self, values: np.ndarray) -> np.ndarray:
        """From (..., position) to (..., unit)."""
        return self._by_unit.sum(values[..., : self.sites.size])

    def plain_logps(self, x: np.ndarray) -> np.ndarray | float:
        """What the terms without latents add to each (start, unit)."""
        return sum(by_unit.sum(rows.table(x)[:, 0]) for rows, by_unit in self.plain)


def _distinct_reads(cells: Cells) -> np.ndarray:
    """The sites of the cells, or those of one if all weigh the same, as in a Gaussian process."""
    sites = cells.sites
    if cells.n_predictors < len(sites) and (sites == sites[:, :1]).all():
        return sites[:, :1]
    if len(sites) > 16 and len(sites) * sites.size > MOST_PRODUCTS:
        raise TooDenseError
    return sites


class Design:
    """Where some cells lie in a system."""

    def __init__(self, cells: Cells, sites: np.ndarray, system: System):
        pattern, n_sites = system.pattern, system.sites.size
        self.cells, self.is_shared = cells, sites.shape[1] == 1 and cells.n_predictors < len(sites)
        self.positions = np.append(pattern.positions, n_sites)[sites]
        pairs = slot_pairs(len(sites))
        first, second = (self.positions[slots] for slots in pairs)
        entries = first
        if pattern.n_entries > n_sites:
            entries = pattern.entries(first, second)
        entries = np.where(np.maximum(first, second) == n_sites, pattern.n_entries, entries)
        self.entries = np.empty((len(sites), *sites.shape), int)
        self.entries[pairs] = self.entries[pairs[::-1]] = entries
        twice = (first == second) & np.not_equal(*pairs)[:, None]
        sources = np.arange(first.size)
        self.to_entries = adding(
            entries, sources, pattern.n_entries, first.size, 1.0 + twice.ravel()
        )
        self.to_sites = adding(self.positions, sources[: sites.size], n_sites, sites.size)
        self.to_sites.resize(n_sites + 1, sites.size)
        self.by_unit = SegmentSum(cells.units, system.n_units)
        self.weights = system.unit_weights[cells.units]


class Spread(NamedTuple):
    """How some cells' predictors vary, along as many independent axes."""

    root: np.ndarray
    """(start, predictor, axis, cell): lower triangular."""
    moves: np.ndarray
    """(start, axis, slot, cell): how far the slots go with one standard deviation of each axis."""


class Linear:
    """A design at some `x`: the linear map from the latents to the predictors."""

    def __init__(self, design: Design, x: np.ndarray):
        self.design, self.cells = design, design.cells
        self.offsets: Any
        self.loadings: Any
        self.offsets, self.loadings = self.cells.linear(x) or (None, None)

    def draws(self, t: np.ndarray) -> np.ndarray:
        return t.take(self.design.positions, -1)

    def __call__(self, t: np.ndarray) -> np.ndarray:
        """The predictors (start, predictor, cell)."""
        if self.loadings is None:
            return self.draws(t)
        return self.offsets + np.einsum("sakc,skc->sac", self.loadings, self.draws(t))

    def scales(self, scale: np.ndarray) -> np.ndarray:
        """The predictors' standard deviations, if the latents were independent with these."""
        if self.loadings is None:
            return self.draws(scale)
        return np.sqrt(np.einsum("sakc,skc->sac", self.loadings**2, self.draws(scale**2)))

    def pull_back(self, grad: np.ndarray) -> np.ndarray:
        """The gradient in `t`, from that in the predictors."""
        if self.loadings is not None:
            kept = "" if self.design.is_shared else "c"
            grad = np.einsum(f"sakc,sac->sk{kept}", self.loadings, grad)
        return (self.design.to_sites @ grad.reshape(len(grad), -1).T).T

    def precision(self, curvature: np.ndarray) -> np.ndarray:
        """The entries (entry, start), from minus the Hessian in the predictors."""
        first, second = slot_pairs(len(self.design.positions))
        if self.loadings is None:
            pairs = curvature[:, first, second]
        else:
            weighted = np.einsum("sabc,sbkc->sakc", curvature, self.loadings)
            if self.design.is_shared:
                pairs = (self.loadings @ weighted.mT).sum(1)[:, first, second]
            else:
                pairs = np.einsum(
                    "sapc,sapc->spc", self.loadings[:, :, first], weighted[:, :, second]
                )
        return self.design.to_entries @ pairs.reshape(len(pairs), -1).T

    def spread(self, covariance: np.ndarray) -> Spread:
        """From the latents' covariances (start, entry)."""
        own = covariance.take(self.design.entries, -1)
        if self.loadings is None:
            return Spread(root := _root(own), root.swapaxes(1, 2))
        if self.design.is_shared:
            cross = own[:, None, :, :, 0] @ self.loadings
        else:
            cross = np.einsum("sklc,salc->sakc", own, self.loadings)
        root = _root(np.einsum("sakc,sbkc->sabc", cross, self.loadings))
        return Spread(root, solve_lower(root, cross))


def _root(covariance: np.ndarray) -> np.ndarray:
    return cholesky_by_row(covariance.transpose(1, 2, 0, 3)).transpose(2, 0, 1, 3)


def solve_lower(root: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve for `right` (start, predictor, any, cell), with zero along an axis of no length."""
    result = np.zeros((len(root), *right.shape[1:-1], root.shape[-1]))
    for axis in range(root.shape[1]):
        row, rest = root[:, axis], right[:, axis]
        if axis:
            rest = rest - np.einsum("sbc,sbkc->skc", row[:, :axis], result[:, :axis])
        usable = row[:, axis] > 1e-6 * np.abs(row).max(1)
        result[:, axis] = rest / np.where(usable, row[:, axis], np.inf)[:, None]
    return result


class Expansion(NamedTuple):
    """Some cells' log-density to second order."""

    at: np.ndarray
    logp: np.ndarray
    grad: np.ndarray
    curvature: np.ndarray
    """(start, predictor, predictor, cell): minus the Hessian."""

    def moved(self, predictors: np.ndarray) -> "Expansion":
        """The same quadratic, about another point."""
        move = predictors - self.at
        grad = self.grad - np.einsum("sabc,sbc->sac", self.curvature, move)
        logp = self.logp + np.einsum("sac,sac->sc", self.grad + grad, move) / 2
        return Expansion(predictors, logp, grad, self.curvature)


@dataclass(frozen=True, eq=False)
class Precision:
    """A factorised matrix for each start."""

    system: System
    factors: Factorisation
    diagonal: np.ndarray
    """(start, position), with a one for empty slots."""

    @staticmethod
    def of(system: System, entries: np.ndarray) -> "Precision":
        """It overwrites `entries` (entry, start)."""
        diagonal = np.ones((entries.shape[1], system.sites.size + 1))
        diagonal[:, :-1] = entries[: system.sites.size].T
        return Precision(system, Factorisation(system.pattern, entries), diagonal)

    def solve(self, right: np.ndarray) -> np.ndarray:
        return self.factors.solve(right.T.copy()).T

    @cached_property
    def log_volume(self) -> np.ndarray:
        """(start, unit): the log of the Gaussian integral; NaN unless it is positive definite."""
        return self.system.by_unit(np.log(2 * np.pi / self.factors.pivots.T) / 2)

    @cached_property
    def covariance(self) -> np.ndarray:
        """The inverse as (start, entry), wherever the factor has one."""
        return np.ascontiguousarray(self.factors.covariances().T)


def total_logp(parts: Sequence[Linear], logps: Iterable[np.ndarray]) -> np.ndarray:
    """The cells' values added up by unit."""
    return np.asarray(sum(part.design.by_unit.sum(own) for part, own in zip(parts, logps)))


def total_grad(parts: Sequence[Linear], expansions: Iterable[Expansion]) -> np.ndarray:
    """The gradient in `t`."""
    return np.asarray(sum(part.pull_back(own.grad) for part, own in zip(parts, expansions)))
