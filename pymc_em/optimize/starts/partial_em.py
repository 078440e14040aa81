"""Find where one more small component would gain most, by EM on it alone with the others held.

With a component to spare each such place is an optimum, and random starts would find one or
another. A candidate here costs far less than a start, so very many can be tried. All components
are taken for normal regressions of the sites' response on their covariates, if there are any.
"""

from typing import NamedTuple

import numpy as np

from pymc_em.compute.kernels.candidates import SURE, CandidatePass
from pymc_em.compute.normalise import normalise
from pymc_em.optimize.coreset.units import draw
from pymc_em.optimize.degeneracy.collapse import chance_gain, narrow_width
from pymc_em.optimize.starts.features import ClusteringFeatures
from pymc_em.optimize.thresholds import NARROW

WIDEST = 0.6
"""For a candidate to begin with, as a share of the spread within components."""
NARROWEST = 0.03 * NARROW
THIN, MARGINAL, WIDE = range(3)
BOUNDS, LEAST_HELD = np.array([0.6, 1.0]), 1.2
"""Between those kinds, as shares of a narrow width. A marginal candidate is held at the last
number, since it may well end there once the others move, and then it need not beat chance."""
STAGES = (1, 2, 2)
"""So many steps of EM. After each the better part goes on, and at last only distinct ones."""
N_KEPT = 30
"""At least so many of each kind go on, and end beside those of earlier searches."""
N_REDRAWN = 3
"""More candidates are drawn through the sites of so many of the best of each kind."""
LAST_STEPS = (4, 10)
"""They are proposed after each. One that goes on narrowing here may stop once the others move.
A mean and a spread need only the first."""
REFIT_STEPS = 6
ALIKE, CONVERGING = 0.96, 0.8
"""Two components' shares of the sites with such a cosine are taken to be the same, or to end so."""
CANDIDATES_PER_COMPONENT, CANDIDATES_PER_SITE = 100, 3
"""For a mean and a spread, and at most."""
MOST_ENTRIES = 2**22
"""Candidates times sites."""


class Candidates(NamedTuple):
    """The greatest gain comes first, but marginal ones take only one place in three."""

    gains: np.ndarray
    shares: np.ndarray
    """(candidate, site)"""


class _Normals(NamedTuple):
    """Each has a log-density that is linear in the products of a site's values."""

    weights: np.ndarray
    coefficients: np.ndarray
    variances: np.ndarray
    """As a share of those within components; with correlations, that of the narrowest axis."""
    have_spread: np.ndarray
    """False on tied sites, where the variances are only their floor."""
    kind: np.ndarray

    def kinds(self) -> list[np.ndarray]:
        """Those of each kind. The narrower ones are mostly spurious, and must oust no others."""
        return [np.flatnonzero(self.kind == kind) for kind in (THIN, MARGINAL, WIDE)]

    def take(self, numbers: np.ndarray) -> "_Normals":
        return _Normals(*(part[..., numbers] for part in self))


class PartialEM:
    """The other components are those of the responsibilities `r` (site, state), but one `freed`.

    With `correlated` each has a full covariance, and otherwise a diagonal one. Moments are those
    of a site's values: a one, the covariates, and the response. Candidates are on the last axis
    of all but their shares.
    """

    def __init__(self, features: ClusteringFeatures, r: np.ndarray, freed: int, correlated: bool):
        y, self.weights, self.correlated = features.response, features.weights, correlated
        self.values = np.c_[np.ones(len(y)), features.with_covariates[:, y.shape[1] :], y].T
        self.n_slopes, self.total = len(self.values) - y.shape[1], self.weights.sum()
        self.narrow = NARROW if correlated else narrow_width(self.n_slopes)
        a, b = np.triu_indices(len(self.values))
        used = correlated | (a < self.n_slopes) | (a == b)
        self.pairs = a[used], b[used]
        others, self.freed = np.delete(r.T, freed, 0), r[:, freed]
        self.parents = others[others.sum(1) > 0] * self.weights
        self._whiten()
        self.products = self._multiplied()
        self.rounding = 1e-15 * np.abs(self.products).max()
        """That of a variance. A remote component makes it large."""
        self.floor = max(NARROWEST**2, 300 * self.rounding)
        for _ in range(REFIT_STEPS):  # The others first close the gap.
            table = self._normals(self.products @ self.parents.T).coefficients.T @ self.products
            rest, self.parents = normalise(table, 0), table * self.weights
        self.with_rest = np.vstack([self.products, rest])
        """The products, and last the log-density that the other components give each site."""
        self.e_step = CandidatePass(self.with_rest, self.weights)

    @property
    def n_parameters(self) -> int:
        n_responses = len(self.values) - self.n_slopes
        n_spreads = n_responses * (n_responses + 1) // 2 if self.correlated else n_responses
        return n_responses * self.n_slopes + n_spreads

    def _whiten(self) -> None:
        """Give the response unit spread within components."""
        covariances = self._regressions(self._multiplied() @ self.parents.T)[1]
        shares, response = self.parents.sum(1) / self.parents.sum(), self.values[self.n_slopes :]
        if self.correlated:
            variances, axes = np.linalg.eigh(covariances @ shares)
            response[:] = axes.T @ response / np.sqrt(variances.clip(1e-12))[:, None]
        else:
            response /= np.exp(shares @ np.log(covariances.diagonal().clip(1e-12)) / 2)[:, None]

    def _multiplied(self) -> np.ndarray:
        return self.values[self.pairs[0]] * self.values[self.pairs[1]]

    def _regressions(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From sums of products, to the residuals' maps (value, response) and covariances.

        Gaussian elimination takes out the mean, and then each covariate.
        """
        size, p, (a, b) = len(self.values), self.n_slopes, self.pairs
        moments, maps = np.zeros((2, size, size, sums.shape[1]))
        moments[a, b] = moments[b, a] = sums / (sums[0] + 1e-300)
        maps[np.diag_indices(size)] = 1
        for at in range(p):
            _eliminate(moments, maps, at, np.abs(moments[at, at]) + (1e-9 if at else 1e-300))
        return maps[:, p:], moments[p:, p:]

    def _normals(self, sums: np.ndarray, added: np.ndarray | None = None) -> _Normals:
        """The M-step, with each component's weight in its density and `added` to its variances."""
        maps, covariances = self._regressions(sums)
        own = self._narrowest(maps, covariances)
        kind = np.searchsorted((BOUNDS * self.narrow) ** 2, own.min(0))
        if added is None:
            added = np.maximum((LEAST_HELD * self.narrow) ** 2 - own, 0) * (kind == MARGINAL)
        maps, variances = self._decorrelated(maps, covariances, added)
        a, b = self.pairs
        coefficients = ((maps / variances)[a] * maps[b]).sum(1) / -(1.0 + (a == b))[:, None]
        weights = np.minimum(sums[0] / self.total, 1 - 1e-9)
        coefficients[0] += np.log(weights / np.sqrt(variances.prod(0)) + 1e-300)
        floored = np.maximum(own, self.floor)
        return _Normals(weights, coefficients, floored, own.min(0) > self.rounding, kind)

    def _decorrelated(
        self, maps: np.ndarray, covariances: np.ndarray, added: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The maps to residuals that are independent, and their variances."""
        maps, covariances = maps.copy(), covariances.copy()
        covariances[np.diag_indices(len(covariances))] += added
        for at in range(len(covariances) - 1) if self.correlated else ():
            _eliminate(covariances, maps, at, np.maximum(covariances[at, at], self.floor))
        return maps, np.maximum(covariances.diagonal().T, self.floor)

    def _narrowest(self, maps: np.ndarray, covariances: np.ndarray) -> np.ndarray:
        """`_Normals.variances`. The norm of a precision is about its largest eigenvalue."""
        if not self.correlated:
            return covariances.diagonal().T
        maps, variances = self._decorrelated(maps[self.n_slopes :], covariances, 0)
        precisions = np.einsum("ikc,jkc->ijc", maps / variances, maps)
        return np.einsum("ijc,ijc->c", precisions, precisions)[None] ** -0.5

    def _sums(self, shares: np.ndarray) -> np.ndarray:
        return self.products @ (shares * self.weights).T

    def _through_sites(self, rng: np.random.Generator, sources: list, count: int) -> _Normals:
        """Candidates that each pass through a few sites, drawn with the odds of one source."""
        size, each = len(self.values) - 1, count // len(sources) + 1
        sites = np.concatenate([draw(rng, own, each * size) for own in sources]).reshape(-1, size)
        used = np.arange(size) < rng.integers(self.n_slopes, size + 1, (len(sites), 1))
        sums = np.vecmat(used / used.sum(1, keepdims=True), self.products.T[sites]).T
        mass = (2 * self.n_parameters + 2) * self.total / len(self.weights)
        widths = 0.3 * self.narrow * (WIDEST / (0.3 * self.narrow)) ** rng.random(len(sites))
        return self._normals(mass * sums, widths**2)

    def _log_odds(self, normals: _Normals) -> np.ndarray:
        """Those of each one against all the others, as coefficients of `with_rest`."""
        coefficients = np.vstack([normals.coefficients, np.full(len(normals.weights), -1)])
        coefficients[0] -= np.log1p(-normals.weights)
        return coefficients

    def _step(self, normals: _Normals, with_gains: bool) -> tuple[np.ndarray, np.ndarray]:
        """The E-step: the gain of each candidate, and its sums."""
        gains, sums = self.e_step(self._log_odds(normals), with_gains)
        return gains + self.total * np.log1p(-normals.weights), sums[:-1]

    def _best(self, normals: _Normals) -> tuple[np.ndarray, np.ndarray]:
        """The sums of the best distinct ones after some steps, and the shares of the very best."""
        sums = self._step(normals, False)[1]
        for n_steps in STAGES[:-1]:
            _, normals, sums = self._climbed(sums, n_steps)
            counts = (len(normals.weights) // share for share in (16, 16, 4))
            kept = [own[: max(count, N_KEPT)] for own, count in zip(normals.kinds(), counts)]
            sums = sums[:, np.concatenate(kept)]
        _, normals, sums = self._climbed(sums, STAGES[-1])
        kept, best = [], []
        for own in normals.kinds():
            shares = self._shares(normals.take(own[: 5 * N_KEPT]))
            at = distinct(shares, alike=CONVERGING)
            kept.append(own[at[:N_KEPT]])
            best.append(shares[at[:N_REDRAWN]])
        return sums[:, np.concatenate(kept)], np.concatenate(best)

    def search(self, rng: np.random.Generator, known: np.ndarray) -> Candidates:
        """The best among new candidates, and those with `known` shares."""
        misfit, count = self.with_rest[-1].max() - self.with_rest[-1], self._n_candidates
        sources = [*self.parents, *self.weights * [np.ones(len(misfit)), misfit**2, self.freed]]
        sums, best = self._best(self._through_sites(rng, sources, count))
        if self.n_parameters > 2:  # Then the same sites hold many optima.
            sources = list(self.weights * np.vstack([best, self.freed, known[:N_REDRAWN]]) ** 2)
            sums = np.hstack([sums, self._best(self._through_sites(rng, sources, count // 2))[0]])
        sums, found = np.hstack([sums, self._sums(known)]), []
        for n_steps in LAST_STEPS[: self.n_parameters - 1]:
            gains, normals, sums = self._climbed(sums, n_steps)
            is_real = (gains > self._chance(normals)) & self._have_rows(normals)
            kept = np.flatnonzero(is_real | (normals.kind != THIN))
            is_doubtful = ~is_real & (normals.kind == MARGINAL)
            found.append((gains[kept], self._shares(normals.take(kept)), is_doubtful[kept]))
        gains, shares, are_doubtful = map(np.concatenate, zip(*found))
        order, turns = np.argsort(-gains), np.full(len(gains), np.inf)
        for own, pace in (order[~are_doubtful[order]], 1), (order[are_doubtful[order]], 2):
            own = own[distinct(shares[own])]
            turns[own] = pace * (np.arange(len(own)) + 0.6)
        order = np.argsort(turns)[: np.isfinite(turns).sum()]
        return Candidates(gains[order], shares[order])

    @property
    def _n_candidates(self) -> int:
        """Each parameter multiplies the places to try, and a slope most, as it needs a site."""
        n_sites, slopes = len(self.weights), self.n_slopes
        each = CANDIDATES_PER_COMPONENT * 4 ** (self.n_parameters - 2) * 3 ** (slopes - 1)
        by_sites = CANDIDATES_PER_SITE * n_sites * slopes**2
        return min(each * len(self.parents), by_sites, MOST_ENTRIES // n_sites)

    def _climbed(self, sums: np.ndarray, n_steps: int) -> tuple[np.ndarray, _Normals, np.ndarray]:
        """The gains, the candidates and their sums after so many steps, best first by kind."""
        for left in reversed(range(n_steps)):
            gains, sums = self._step(normals := self._normals(sums), not left)
        order = np.argsort(self._chance(normals) * (normals.kind == THIN) - gains)
        return gains[order], normals.take(order), sums[:, order]

    def _chance(self, normals: _Normals) -> np.ndarray:
        """A little less than what each must gain to be proper, if it is narrow."""
        shrinkage = -np.log(normals.variances.clip(max=1)) / 2
        log_tries = self._n_needed * shrinkage.sum(0)
        log_tries += (self._n_needed - 1) * np.log(len(self.parents))
        return chance_gain(log_tries, self.n_parameters) * self.total / len(self.weights)

    def _have_rows(self, normals: _Normals) -> np.ndarray:
        """Whether each has more than it takes to determine its parameters, and not all tied."""
        return normals.have_spread & (normals.weights * len(self.weights) > self._n_needed + 1.5)

    @property
    def _n_needed(self) -> int:
        """The sites that determine a plane."""
        return len(self.values) - self.n_slopes if self.correlated else self.n_slopes

    def _shares(self, normals: _Normals) -> np.ndarray:
        odds = np.exp((self._log_odds(normals).T @ self.with_rest).clip(-SURE, SURE))
        return odds / (1 + odds)

    @property
    def freed_gain(self) -> float:
        """What the freed component gains where it was."""
        return self._step(self._normals(self._sums(self.freed[None])), True)[0][0]


def _eliminate(moments: np.ndarray, maps: np.ndarray, at: int, pivot: np.ndarray) -> None:
    """Regress the later values on this one, in place."""
    later = slice(at + 1, None)
    slopes = moments[at, later] / pivot
    moments[later, later] -= moments[later, at, None] * slopes
    maps[:, later] -= maps[:, at, None] * slopes


def distinct(shares: np.ndarray, *others: np.ndarray, alike: float = ALIKE) -> np.ndarray:
    """The rows of `shares` that are like none before them, and no row of the `others`."""
    both = np.concatenate([*others, shares])
    both /= np.sqrt(np.vecdot(both, both))[:, None] + 1e-300
    first = len(both) - len(shares)
    return np.flatnonzero(~np.tril(both[first:] @ both.T > alike, first - 1).any(1))
