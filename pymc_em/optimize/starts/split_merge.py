"""Starts near the best fit so far: free one component, and give it better work."""

from functools import cached_property

import numpy as np

from pymc_em.optimize.degeneracy.diagnosis import Diagnosis
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.solvers.run import Run
from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.bumps import MOST_BUMPS, MOST_COVARIATES, bands, bumps
from pymc_em.optimize.starts.dense_clusters import dense_clusters, may_have_dense_clusters
from pymc_em.optimize.starts.features import neg_logp
from pymc_em.optimize.starts.initializer import InitialAssignment, Initializer
from pymc_em.optimize.thresholds import SPARE

SPLIT, REDRAW = "split and merge", "redraw"
KINDS = (SPLIT, "re-seed", SPLIT, "slab", "swap", "re-seed", REDRAW)
MOST_LONE_SITES, FEW_SITES = 8, 10
"""So many sites are tried alone; or every one, if a state has at most this many on average."""
ALIKE = 0.9
"""Two components' shares of the sites are taken for the same if they have this cosine."""


def moves_from(
    initializer: Initializer, run: Run, diagnosis: Diagnosis | None = None
) -> list["SplitMerge"]:
    """The moves from the end of a run, for each component set."""
    objective, sets = initializer.objective, initializer.component_sets
    posterior = objective.marginal.posterior(run.points[-1])
    found = initializer.responsibilities(posterior)
    return [
        SplitMerge(
            initializer,
            own,
            InitialAssignment(run.origin, found, run.u),
            neg_logp(objective.problem, own, posterior),
            diagnosis.states[-1] if diagnosis and diagnosis.component_set is own else None,
        )
        for own in sets
    ]


class SplitMerge:
    """Proposes moves in one component set. The likeliest come first, later ones are more random.

    `spare` is a state that is empty or a copy, and so the one to free. `r` is always an array of
    responsibilities (site, state).
    """

    def __init__(
        self,
        initializer: Initializer,
        component_set: ComponentSet,
        fit: InitialAssignment,
        neg_logp: np.ndarray,
        spare: int | None,
    ):
        self.initializer, self.component_set, self.fit = initializer, component_set, fit
        self.neg_logp, self.spare, self.rng = neg_logp, spare, initializer.rng
        self.features, self.r = (
            initializer.features[component_set],
            fit.responsibilities[component_set],
        )
        self.n_made, self.n_seeds, self.n_splits = 0, 0, np.zeros(component_set.n_states)
        self.tried: list[np.ndarray] = []
        """The shares of the bumps that have had a start, at unit length."""
        self.scanned = False
        """A grid of bumps is the same each time, unlike a regression's random planes."""
        self.states = np.eye(component_set.n_states)
        weighted = self.r * self.features.weights[:, None]
        self.mass = weighted.sum(0) + 1e-300
        centres = weighted.T @ self.features.response / self.mass[:, None]
        apart = np.linalg.norm(centres[:, None] - centres, axis=-1)
        self.overlap = weighted.T @ self.r / self.mass[:, None] + 1e-3 / (1e-2 + apart)
        np.fill_diagonal(self.overlap, 0)
        self.loss = self.mass / self.overlap.sum(1) ** 2
        """Rises with what the fit would lose without each state."""

    @cached_property
    def cheapest(self) -> tuple[int, float]:
        """The state that the fit would miss least, and the objective without it."""
        states = np.argsort(self.loss)[:3] if self.spare is None else [self.spare]
        merged = [self._start("merge", self._without(state)) for state in states]
        logps = self.initializer.objective.logps(self.initializer.points(merged))
        return states[logps.argmax()], logps.max()

    def planned(self, logp: float) -> list[InitialAssignment]:
        """The moves of that state which are worth making in any case, from a fit at `logp`."""
        kinds = self.to_dense_clusters, self.to_bumps, self.to_lone_sites, self.to_alternate_steps
        return [start for kind in kinds for start in kind(logp)]

    def has_spare(self, logp: float, more: float = 0) -> bool:
        """Whether the fit at `logp` loses less than `SPARE` nats without it, and so many `more`."""
        return logp - self.cheapest[1] < (SPARE + more) * self.initializer.objective.weight_scale

    def to_dense_clusters(self, logp: float) -> list[InitialAssignment]:
        """Give that state to each cluster that may take the objective above `logp`.

        Softening would widen it.
        """
        if not may_have_dense_clusters(self.initializer.objective.problem):
            return []
        return [
            self._given(np.isin(np.arange(len(self.r)), sites))
            for gain, sites in dense_clusters(self.features, self.neg_logp)
            if self._may_repay(gain, logp)
        ]

    def _may_repay(self, gain: float, logp: float) -> bool:
        """Whether a gain with the others held may outweigh the loss of that state, if all move."""
        return 3 * gain > logp - self.cheapest[1] - self.initializer.objective.weight_scale

    def to_bumps(self, logp: float) -> list[InitialAssignment]:
        """Give it to each new bump that may take the objective above `logp`."""
        objective, features = self.initializer.objective, self.features
        n_features, n_columns = features.response.shape[1], features.with_covariates.shape[1]
        is_regression = n_features == 1 < n_columns <= 1 + MOST_COVARIATES
        is_done, self.scanned = self.scanned and not is_regression, True
        if n_features > 2 or self.component_set.sparse or is_done:
            return []
        if not may_have_dense_clusters(objective.problem):
            return []
        if not self.has_spare(logp, 2 * (n_columns - 1)):
            return []
        freed = self.cheapest[0]
        r, starts = self._without(freed), list[InitialAssignment]()
        for gain, own in bands(self.rng, features, r) if is_regression else bumps(features, r):
            unit = own / (np.linalg.norm(own) + 1e-300)
            is_new = not is_regression or all(unit @ other < ALIKE for other in self.tried)
            if self._may_repay(gain, logp) and is_new and len(starts) < MOST_BUMPS:
                starts.append(self._given(own))
                self.tried.append(unit)
        return starts

    def to_lone_sites(self, logp: float) -> list[InitialAssignment]:
        """Give it, if it is spare, to each of the sites that fit worst: an outlier, or a group."""
        objective, component_set = self.initializer.objective, self.component_set
        n_rows = max(term.n_rows for term in objective.problem.terms)
        collapses = self.initializer.has_own_scale(component_set) and n_rows < 3 * len(self.r)
        if collapses or component_set.sparse or objective.problem.effects:
            return []
        if not self.has_spare(logp):
            return []
        usual = self.r @ (self.neg_logp * self.features.weights @ self.r / self.mass)
        sites = np.unique(usual - self.neg_logp, return_index=True)[1]
        sites = sites if self._has_few_sites else sites[:MOST_LONE_SITES]
        return [self._given(np.arange(len(self.r)) == site, origin="lone site") for site in sites]

    @property
    def _has_few_sites(self) -> bool:
        """Whether one site can hold its state's parameters near enough to keep itself there."""
        return len(self.r) <= FEW_SITES * len(self.states)

    def to_halves(self, points: np.ndarray | None = None) -> list[InitialAssignment]:
        """Give it half of each other state in turn, where random picks favour the heavy ones."""
        starts, freed = [], self.cheapest[0]
        points = self.features.response if points is None else points
        for state in np.flatnonzero(self._without(freed).max(0) > 0.5).tolist():
            self._halve(r := self._without(freed), [state, freed], points, True)
            starts.append(self._start(SPLIT, self.initializer.softened(r)))
        return starts

    def to_alternate_steps(self, logp: float) -> list[InitialAssignment]:
        """In a chain, a spare state may take turns with another, which no split by value shows."""
        own, problem = self.component_set, self.initializer.objective.problem
        times = [label.times for label in own.labels if label.times is not None]
        if len(times) < len(own.labels) or own.sparse or problem.effects:
            return []
        if not self.has_spare(logp):
            return []
        steps = np.concatenate(times)[:, None]
        # Each spell may begin with either state, so the turns are tried in two phases.
        phases = steps % 2.0, (steps + steps // 16) % 2.0
        return [start for points in phases for start in self.to_halves(points)]

    def borrow_from(self, other: "SplitMerge") -> InitialAssignment:
        """Give a state the sites of one that another fit has, and this one lacks."""
        own, others = (r / (np.linalg.norm(r, axis=0) + 1e-300) for r in (self.r, other.r))
        alike = own.T @ others
        freed = self._pick(-alike.max(1)) if self.rng.random() < 0.5 else self._to_free(True)
        return self._given(other.r[:, self._pick(-alike.max(0))], freed, "crossover")

    def _given(
        self, share: np.ndarray, freed: int | None = None, origin: str = "clump"
    ) -> InitialAssignment:
        freed = self.cheapest[0] if freed is None else freed
        r = self._without(freed) * (1.0 - share)[:, None]
        r[:, freed] = share
        return self._start(origin, r)

    def propose(self) -> InitialAssignment:
        features, sparse = self.features, self.component_set.sparse
        turn, self.n_made = self.n_made, self.n_made + 1
        if sparse and turn % 2 == 0:
            return self._start("merge", self._without(self._to_free(self.mass > 1e-6)))
        kind = KINDS[turn // (1 + sparse) % len(KINDS)]
        if kind == "swap" and not self.initializer.labelling.interchangeable(self.component_set):
            r, pair = self.r.copy(), self.rng.choice(len(self.states), 2, replace=False)
            r[:, pair] = r[:, pair[::-1]]
        elif kind == REDRAW or (kind == "swap" and self._has_few_sites):
            kind, r = REDRAW, self._redrawn()
        else:
            r = self._without(freed := self._to_free(True))
            if kind == "slab" and features.has_covariates:
                inside = partitions.slab(
                    self.rng, features.with_covariates, features.weights, len(self.states)
                )
                r[inside] = self.states[freed]
            elif kind in ("slab", "re-seed"):
                kind, r[self._neighbourhood()] = "re-seed", self.states[freed]
            else:
                kind = SPLIT
                self._split(r, freed)
        used = (r.sum(0) > 0) | (not sparse)
        return self._start(kind, np.where(used, self.initializer.softened(r), 0))

    def _start(self, origin: str, r: np.ndarray) -> InitialAssignment:
        responsibilities = self.fit.responsibilities | {self.component_set: r}
        return InitialAssignment(origin, responsibilities, self.fit.u)

    def _pick(self, scores: np.ndarray, n_tried: np.ndarray | int = 0) -> int:
        """An index with a high score, more often than not, unless it has often been tried."""
        odds = np.where(scores > -np.inf, 1 / (1.0 + np.argsort(np.argsort(-scores))) ** 1.3, 0)
        return int(partitions.draw(self.rng, odds / (1 + n_tried) ** 2))

    def _to_free(self, allowed: np.ndarray | bool) -> int:
        loss = self.loss if self.rng.random() < 0.7 else self.mass
        return self._pick(np.where(allowed, -loss, -np.inf)) if self.spare is None else self.spare

    def _without(self, freed: int) -> np.ndarray:
        """The responsibilities with one state's sites handed to those that overlap it."""
        heirs = self.r + 1e-6 * self.states[self.overlap[freed].argmax()]
        heirs[:, freed] = 0
        return heirs / np.maximum(heirs.sum(1, keepdims=True), 1e-300)

    def _redrawn(self) -> np.ndarray:
        """Labels drawn from flatter responsibilities, so flat that at least a few sites change."""
        logs = np.log(self.r + 1e-300)
        margins = np.sort(np.diff(np.sort(logs)[:, -2:])[:, 0])
        temperature = max(self.rng.uniform(1.5, 5), self.rng.choice(margins[:3]))
        return self.states[(logs + temperature * self.rng.gumbel(size=logs.shape)).argmax(1)]

    def _points(self) -> np.ndarray:
        return self.features.response if self.rng.random() < 0.7 else self.features.with_covariates

    def _split(self, r: np.ndarray, freed: int) -> None:
        weighted = r * self.features.weights[:, None]
        mass = weighted.sum(0)
        scores = self.neg_logp @ weighted / mass if self.rng.random() < 0.6 else mass
        state = self._pick(np.where(mass > 1e-6, scores, -np.inf), self.n_splits)
        if self.rng.random() < 0.2:  # Two states that overlap may divide their sites in other ways.
            state = int(self.overlap[freed].argmax())
        self.n_splits[state] += 1
        roll = self.rng.random()
        points = self.neg_logp[:, None] if roll < 0.25 else self._points()
        self._halve(r, [state, freed], points, roll < 0.6)

    def _halve(self, r: np.ndarray, pair: list[int], points: np.ndarray, evenly: bool) -> None:
        """Share the first state's sites between the two."""
        weights = r[:, pair[0]] * self.features.weights
        points = points - weights @ points / weights.sum()
        partition = partitions.slices if evenly else partitions.k_means
        r[:, pair] = r[:, pair[:1]] * partition(self.rng, points, weights, 2)

    def _neighbourhood(self) -> np.ndarray:
        """The sites, few or many, around one that tends to fit badly."""
        weights, points = self.features.weights, self._points()
        self.n_seeds += 1
        excess = np.maximum(self.neg_logp - np.median(self.neg_logp), 0) + 0.05
        site = partitions.draw(self.rng, weights * excess ** self.rng.choice([0, 2, 4]))
        if self.n_seeds == 1 and not self.initializer.has_own_scale(self.component_set):
            return np.arange(len(weights)) == excess.argmax()
        least = (points.shape[1] + 2) * min(np.median(weights), 1)
        most = max(weights.sum() / len(self.states), least)
        mass = least * (most / least) ** self.rng.random()
        return partitions.neighbourhood(points, weights, int(site), mass)
