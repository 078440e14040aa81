"""Integrate out Gaussian latents that some terms tie together.

Their sites fall into *blocks* that no row links. For each joint state of the labels that a block's
rows read, the integral is exact, and the results form a table over those labels like any term's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_em.compute.q import Q
from pymc_em.compute.segments import SegmentSum
from pymc_em.estep.gaussian.dense_design import DenseReader, has_dense_design
from pymc_em.estep.gaussian.reader import TermReader
from pymc_em.estep.gaussian.sparse import Factorisation
from pymc_em.estep.gaussian.symbolic import SymbolicCholesky, TooDenseError
from pymc_em.model.elimination.cells import Scope, as_slots, link, outer_members
from pymc_em.model.problem import Problem
from pymc_em.model.types.term import Slot
from pymc_em.model.types.units import components
from pymc_em.model.types.variables import Latent

MOST_STATES = 64
"""Unless a block reads just one site of each label."""
BATCH_ELEMENTS = 200_000
MOST_KEPT, KEPT_WORK = 3, 10**7
"""So many factorisations are kept, if they are no larger than this."""
MOST_ROUNDING = 1e-3
"""A likelihood that may have lost more nats counts as zero, so that no search climbs on noise."""
EPSILON = np.finfo(float).eps


@dataclass(frozen=True)
class Conditional:
    """The latents given the data and each state. Both moments end with a row of zeros."""

    table: np.ndarray
    """(start, state, block): the log-likelihood with the latents integrated out."""
    mean: np.ndarray
    """(position, start, state)"""
    covariance: np.ndarray
    """(entry, start, state)"""
    rounding: np.ndarray
    """For each start, how many nats the table may have lost to a scale that is all but zero."""


class GaussianSystem:
    """The `latents`, and the terms of a problem that read them, by number."""

    def __init__(self, problem: Problem, latents: Sequence[Latent], numbers: Sequence[int]):
        self.latents = latents
        dense = {number for number in numbers if has_dense_design(problem, problem.terms[number])}
        terms = [
            problem.terms[i].take(slice(1)) if i in dense else problem.terms[i] for i in numbers
        ]
        ends = np.cumsum([0, *(latent.size for latent in latents)])
        self.offsets, n_sites = dict(zip(latents, ends)), int(ends[-1])
        sites = [
            np.array(
                [np.where(s.sites < 0, -1, s.sites + self.offsets[s.latent]) for s in t.effects]
            )
            for t in terms
        ]
        ties = [read[np.array(np.triu_indices(len(read), 1))].reshape(2, -1) for read in sites]
        first, second = np.concatenate(ties, 1)
        tied = np.minimum(first, second) >= 0
        first, second = first[tied], second[tied]

        self.site_blocks = components(n_sites, [(first, second)])
        units = [np.empty(self.site_blocks.max() + 1, int)]
        units[0][self.site_blocks] = np.concatenate(
            [problem.units.of_sites[v.name] for v in latents]
        )
        blocks, scopes = {}, {}
        for number, term, read in zip(numbers, terms, sites):
            owners = problem.units.of_rows[number][: term.n_rows]
            scopes[number] = Scope(term.name, term.labels, owners, {})
            blocks[number], loose = self.site_blocks[read.max(0)], read.max(0) < 0
            blocks[number][loose] = sum(map(len, units)) + np.arange(loose.sum())
            units.append(scopes[number].units[loose])
        self.units = np.concatenate(units)
        n_blocks = len(self.units)
        labels = _block_labels(scopes, blocks, n_blocks)
        self.term = replace(
            next((term for term in terms if term.kind == "data"), terms[0]),
            columns=(),
            labels=tuple(labels),
            effects=(),
            rows=np.arange(n_blocks),
            response=None,
        )
        """Stands for the table, in the plan that sums the labels out."""

        self.pattern = SymbolicCholesky(n_sites, first, second)
        self._latest: list[tuple[np.ndarray, Factorisation, np.ndarray]] = []
        self.to_blocks = SegmentSum(self.site_blocks[np.argsort(self.pattern.positions)], n_blocks)
        self.readers = [
            (DenseReader if number in dense else TermReader)(
                problem.layout,
                problem.terms[number],
                self.pattern,
                read,
                SegmentSum(blocks[number], n_blocks),
                link(number, scopes[number], blocks[number], labels).nodes if labels else None,
            )
            for number, read in zip(numbers, sites)
        ]

    def __call__(self, x: np.ndarray) -> Conditional:
        """The latents' distribution at each `x` (start, P)."""
        size = max(BATCH_ELEMENTS // (self.pattern.work * self.term.n_nodes), 1)
        parts = [self._condition(x[start : start + size]) for start in range(0, len(x), size)]
        if len(parts) == 1:
            return Conditional(*parts[0])
        return Conditional(*map(np.concatenate, zip(*parts), (0, 1, 1, 0)))

    def tabulate(self, x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], Q]]:
        """The table, and the way from weights for it to Q."""
        given = self(x)

        def q(weights: np.ndarray) -> Q:
            moments = (r.by_node(given.mean, given.covariance, weights) for r in self.readers)
            return Q([reader.share(*own) for reader, own in zip(self.readers, moments)])

        # With the bound taken off, a climb towards a scale of zero ends where the noise begins.
        lost = np.where(given.rounding < MOST_ROUNDING, given.rounding / len(self.units), np.inf)
        return given.table - lost[:, None, None], q

    def draw(self, x: np.ndarray, states: np.ndarray, noise: np.ndarray) -> dict[str, np.ndarray]:
        """Each latent (draw, site) at `x` (1 or draw, P), given the `states` (draw, block)."""
        precision, mean = self._precision(x), self(x).mean[:-1]
        states, drawn = states[:, self.site_blocks % states.shape[1]], np.zeros(noise.T.shape)
        for state in np.unique(states):
            own = Factorisation(self.pattern, precision[..., state]).correlate(noise)
            own += mean[..., state]
            drawn = np.where(states == state, own[self.pattern.positions].T, drawn)
        return {latent.name: drawn[:, at : at + latent.size] for latent, at in self.offsets.items()}

    def _precision(self, x: np.ndarray) -> np.ndarray:
        precision = np.zeros((self.pattern.n_entries, len(x), self.term.n_nodes))
        for reader in self.readers:
            precision += reader.precision(x)
        return precision

    def _factored(self, precision: np.ndarray) -> tuple[Factorisation, np.ndarray]:
        """The factors and the covariances. They are kept, since locations change neither."""
        found = next((own for own in self._latest if np.array_equal(own[0], precision)), None)
        count = MOST_KEPT if self.pattern.work * precision[0].size < KEPT_WORK else 1
        self._latest = [own for own in self._latest if own is not found][: count - 1]
        if found is None:
            factors = Factorisation(self.pattern, precision.reshape(len(precision), -1))
            found = precision, factors, factors.covariances().reshape(-1, *precision.shape[1:])
        self._latest = [found, *self._latest]
        return found[1:]

    def _condition(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        n_sites, shape = self.pattern.n_sites, (len(x), self.term.n_nodes)
        precision = self._precision(x)
        diagonal, (factors, covariance) = precision[:n_sites], self._factored(precision)

        def newton_step(latents: np.ndarray | None) -> np.ndarray:
            grad = np.zeros((n_sites + 1, *shape))
            for reader in self.readers:
                grad[:-1] += reader.grad(x, latents)
            return factors.solve(grad.reshape(len(grad), -1)).reshape(grad.shape)

        mean = newton_step(None)
        # In standard deviations, how far rounding may have moved the mean.
        miss = EPSILON * (np.abs(mean[:-1]) * diagonal * np.sqrt(covariance[:n_sites])).sum(0)
        if (miss > 1e-6).any():
            mean += np.where(miss > 1e-6, newton_step(mean), 0)
        widths = np.log(2 * np.pi / factors.pivots).T.reshape(*shape, n_sites) / 2
        table = sum((reader.logps(x, mean) for reader in self.readers), self.to_blocks.sum(widths))
        errors = diagonal * (covariance[:n_sites] + EPSILON * mean[:-1] ** 2)
        rounding = EPSILON * np.nan_to_num(errors.sum(0)).max(-1)
        if not np.isfinite(table).all():  # A state that is ruled out must add nothing to Q.
            table = np.where(np.isfinite(table), table, -np.inf)
            mean, covariance = (np.where(np.isfinite(m), m, 0) for m in (mean, covariance))
        return table, mean, covariance, rounding

    def summaries(self, given: Conditional, weights: np.ndarray) -> dict[str, dict]:
        """Each latent's mean and standard deviation, for the first start's `weights`."""
        found = {}
        for latent, at in self.offsets.items():
            own = slice(at, at + latent.size)
            shares = weights[0].T[self.site_blocks[own]]
            means, variances = element_moments(
                latent,
                self.pattern,
                self.pattern.positions[own],
                given.mean[:, 0],
                given.covariance[:, 0],
            )
            mean = np.vecdot(shares, means)
            sd = np.sqrt(np.vecdot(shares, variances + (means - mean[:, None]) ** 2))
            found[latent.name] = {"mean": mean, "sd": sd}
        return found

    def root(self, x: np.ndarray) -> np.ndarray:
        """A root (site, axis) of the covariance at `x` (P,), in the first state."""
        factors = Factorisation(self.pattern, self._precision(x[None])[:, 0, :1])
        return factors.correlate(np.eye(self.pattern.n_sites))[self.pattern.positions]


def element_moments(
    latent: Latent,
    pattern: SymbolicCholesky,
    positions: np.ndarray,
    means: np.ndarray,
    covariances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The means and variances (element, state) of a latent whose sites have these `positions`."""
    if (contrasts := latent.domain.contrasts) is None:
        return means[positions], covariances[positions]
    read, weights = positions[contrasts.sites], contrasts.weights
    variances = sum(
        np.einsum("e,le,les->es", own, weights, covariances[pattern.entries(at, read)])
        for at, own in zip(read, weights)
    )
    return contrasts.elements(means[positions].T).T, np.asarray(variances)


def _block_labels(
    scopes: dict[int, Scope], blocks: dict[int, np.ndarray], n_blocks: int
) -> list[Slot]:
    """The sites of the labels that each block's rows read."""
    found = outer_members([], scopes, blocks, n_blocks)
    widths = {label: int(places[2].max()) + 1 for label, places in found.items()}
    n_states = sum(width * np.log(label.n_states) for label, width in widths.items())
    if n_states > np.log(MOST_STATES + 0.5) and max(widths.values()) > 1:
        raise TooDenseError
    return [slot for label, places in found.items() for slot in as_slots(label, places, n_blocks)]
