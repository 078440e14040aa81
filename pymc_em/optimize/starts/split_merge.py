"""Starts near the best fit so far: free one component, and give it better work."""

from itertools import combinations, compress

import numpy as np

from pymc_em.estep.contract import Posterior
from pymc_em.optimize.degeneracy.diagnosis import Diagnosis
from pymc_em.optimize.labels.components import ComponentSet
from pymc_em.optimize.solvers.run import Run
from pymc_em.optimize.starts import partitions
from pymc_em.optimize.starts.features import neg_logp
from pymc_em.optimize.starts.initializer import InitialAssignment, Initializer
from pymc_em.optimize.thresholds import CLOSE, SAME_OPTIMUM

SPLIT, SWAP, REDRAW, RESIZE = "split and merge", "swap", "redraw", "resize"
MOST_SWAPPED = 8
KINDS = (SPLIT, "re-seed", SPLIT, "slab", SWAP, RESIZE, REDRAW)
RENEWED = 0.9
"""The change in a state's sites, as a share of them, that makes it a new state."""
FEW_SITES = 10
"""For each state, on average."""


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
            posterior,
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
        posterior: Posterior,
        spare: int | None,
    ):
        self.initializer, self.component_set, self.fit = initializer, component_set, fit
        self.term_fits, self.spare, self.rng = posterior.fits, spare, initializer.rng
        self.neg_logp = neg_logp(initializer.objective.problem, component_set, posterior)
        self.features, self.r = (
            initializer.features[component_set],
            fit.responsibilities[component_set],
        )
        self.n_made, self.n_seeds, self.n_splits = 0, 0, np.zeros(component_set.n_states)
        self.states = np.eye(component_set.n_states)
        weighted = self.r * self.features.weights[:, None]
        self.mass = weighted.sum(0) + 1e-300
        centres = weighted.T @ self.features.response / self.mass[:, None]
        apart = np.linalg.norm(centres[:, None] - centres, axis=-1)
        self.overlap = weighted.T @ self.r / self.mass[:, None] + 1e-3 / (1e-2 + apart)
        np.fill_diagonal(self.overlap, 0)
        self.loss = self.mass / self.overlap.sum(1) ** 2
        """Rises with what the fit would lose without each state."""
        self._by_ward = apart**2 / (1 / self.mass + 1 / self.mass[:, None])
        self._heirs: dict[int, int] = {}
        """For a state that is best merged whole into another, that one."""

    def cheapest(self) -> tuple[int, float]:
        """The state that the fit would miss least, and the objective one M-step after its loss.

        Two parts of one class need not overlap, since a probability of zero may divide them.
        """
        states = np.argsort(self.loss)[:3].tolist() if self.spare is None else [self.spare]
        options = [self.without(state) for state in states]
        if may_merge := len(self.states) > 2 and self.spare is None:
            pairs = combinations(np.argsort(self.mass).tolist(), 2)
            lighter, heir = min(pairs, key=self._by_ward.__getitem__)
            states, options = [*states, lighter], [*options, self._merged(lighter, heir)]
        logps = self.initializer.logps([self.start("merge", r) for r in options])
        best, nat = int(logps.argmax()), self.initializer.objective.weight_scale
        if may_merge and logps[-1] > logps[:-1].max() + nat:
            self._heirs[lighter], self.loss[lighter] = heir, 0
        return states[best], logps[best]

    def _merged(self, freed: int, heir: int) -> np.ndarray:
        return self.r + self.r[:, [freed]] * (self.states[heir] - self.states[freed])

    @property
    def has_few_sites(self) -> bool:
        """Whether one site can hold its state's parameters near enough to keep itself there."""
        return len(self.r) <= FEW_SITES * len(self.states)

    def borrow_from(self, other: "SplitMerge") -> InitialAssignment:
        """Give a state the sites of one that another fit has, and this one lacks."""
        own, others = (r / (np.linalg.norm(r, axis=0) + 1e-300) for r in (self.r, other.r))
        alike = own.T @ others
        freed = self._pick(-alike.max(1)) if self.rng.random() < 0.5 else self._to_free()
        return self.given(other.r[:, self._pick(-alike.max(0))], freed, "crossover")

    def given(self, share: np.ndarray, freed: int, origin: str) -> InitialAssignment:
        """The start in which a state gives up its sites, and takes this share of each."""
        r = self.without(freed) * (1.0 - share)[:, None]
        r[:, freed] = share
        return self.start(origin, r)

    def propose(self) -> InitialAssignment:
        features, sparse = self.features, self.component_set.sparse
        turn, self.n_made = self.n_made, self.n_made + 1
        if sparse and turn % 2 == 0:
            return self.start("merge", self.without(self._to_free(self.mass > 1e-6)))
        kind = KINDS[turn // (1 + sparse) % len(KINDS)]
        states_differ = not self.initializer.labelling.interchangeable(self.component_set)
        if kind == SWAP and states_differ:
            r = self.swapped(*self.rng.choice(len(self.states), 2, replace=False))
        elif kind in (RESIZE, REDRAW) and self.may_resize:
            return self.resized(int(partitions.draw(self.rng, 1 / (self.mass + 1))))
        elif kind == REDRAW or (kind == SWAP and self.has_few_sites):
            kind, r = REDRAW, self._redrawn()
        elif (kind == SWAP or (kind == "slab" and not features.has_covariates)) and self._has_shape:
            return self._to_subsample()
        else:
            r = self.without(freed := self._to_free())
            if kind == "slab" and features.has_covariates:
                inside = partitions.slab(
                    self.rng, features.with_covariates, features.weights, len(self.states)
                )
                r[inside] = self.states[freed]
            elif kind in ("slab", "re-seed", RESIZE):
                kind, r[self._neighbourhood()] = "re-seed", self.states[freed]
            else:
                kind = SPLIT
                self._split(r, freed)
            if states_differ and not sparse and turn % 2 == 0:  # The model may hold their order.
                r[:, features.order_of(self.r)] = r[:, features.order_of(r)]
        used = (r.sum(0) > 0) | (not sparse)
        return self.start(kind, np.where(used, self.initializer.softened(r), 0))

    @property
    def may_resize(self) -> bool:
        """Whether a state has a spread of its own, and so optima that differ by a few sites."""
        own = self.component_set
        return self.initializer.has_own_scale(own) and not (own.sparse or self.has_few_sites)

    def resized(self, state: int) -> InitialAssignment:
        """Give a state from half to twice as many sites, mostly those that suit it best."""
        own, others = self.r[:, state] + 1e-300, np.delete(self.r, state, 1).sum(1) + 1e-300
        noise = self.rng.uniform(0, 2) * self.rng.logistic(size=len(own))
        order, share = np.argsort(np.log(others / own) + noise), np.full(len(own), 1e-6)
        mass = self.mass[state] * 2 ** self.rng.uniform(-1, 1)
        count = self.features.weights[order].cumsum().searchsorted(mass)
        share[order[: max(count, self._least_sites)]] = 1
        return self.given(share, state, RESIZE)

    @property
    def _least_sites(self) -> int:
        """Those that give a state a spread."""
        return self.features.with_covariates.shape[1] + 2

    @property
    def _has_shape(self) -> bool:
        """Whether a state has a spread of its own, and may be thin in one of several directions."""
        own, n_features = self.component_set, self.features.with_covariates.shape[1]
        return n_features > 1 and self.initializer.has_own_scale(own) and not own.sparse

    def _to_subsample(self) -> InitialAssignment:
        """Give a state a few random sites of another, which are seldom neighbours."""
        freed, least = self._to_free(), self._least_sites
        rest = self.without(freed)
        mass = self.features.weights @ rest
        parent = partitions.draw(self.rng, np.where(mass > least, mass, np.inf) ** -0.5)
        odds, share = rest[:, parent] * self.features.weights, np.full(len(rest), 1e-6)
        share[partitions.draw(self.rng, odds, int(self.rng.integers(least, 2 * least + 1)))] = 1
        return self.given(share, freed, "subsample")

    def close_swaps(self, logp: float) -> list[InitialAssignment]:
        """The trades of two states that change the fit's objective `logp`, but not by much."""
        own, initializer = self.component_set, self.initializer
        if not 1 < len(own.components) <= MOST_SWAPPED or own.sparse:
            return []
        if initializer.objective.problem.effects or initializer.labelling.interchangeable(own):
            return []
        starts = [self.start(SWAP, self.swapped(*pair)) for pair in combinations(own.components, 2)]
        losses = (logp - initializer.logps(starts)) / initializer.objective.weight_scale
        return list(compress(starts, (np.abs(losses) > SAME_OPTIMUM) & (losses < CLOSE)))

    def swapped(self, a: int, b: int) -> np.ndarray:
        """The responsibilities with two states traded."""
        r = self.r.copy()
        r[:, [a, b]] = r[:, [b, a]]
        return r

    def start(self, origin: str, r: np.ndarray) -> InitialAssignment:
        """A state with new sites begins afresh: its old parameters might rule them out."""
        own, initializer = self.component_set, self.initializer
        lost = self.features.weights @ np.abs(r - self.r) > RENEWED * self.mass
        renewed = own.own[lost].any(0)[initializer.objective.space.places]
        u = np.where(renewed, initializer.base_point, self.fit.u)
        return InitialAssignment(origin, self.fit.responsibilities | {own: r}, u)

    def _pick(self, scores: np.ndarray, n_tried: np.ndarray | int = 0) -> int:
        """An index with a high score, more often than not, unless it has often been tried."""
        odds = np.where(scores > -np.inf, 1 / (1.0 + np.argsort(np.argsort(-scores))) ** 1.3, 0)
        return int(partitions.draw(self.rng, odds / (1 + n_tried) ** 2))

    def _to_free(self, allowed: np.ndarray | bool = True) -> int:
        """A state that the fit would miss little, more often than not."""
        loss = self.loss if self.rng.random() < 0.7 else self.mass
        return self._pick(np.where(allowed, -loss, -np.inf)) if self.spare is None else self.spare

    def without(self, freed: int) -> np.ndarray:
        """The responsibilities with one state's sites handed to those that overlap it."""
        if freed in self._heirs:
            return self._merged(freed, self._heirs[freed])
        heirs = self.r + 1e-6 * self.r[:, [freed]] * self.states[self.overlap[freed].argmax()]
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
            state = int((self.overlap[freed] * (mass > 1e-6)).argmax())
        self.n_splits[state] += 1
        roll = self.rng.random()
        points = self.neg_logp[:, None] if roll < 0.25 else self._points()
        self.halve(r, [state, freed], points, roll < 0.6)

    def halve(self, r: np.ndarray, pair: list[int], points: np.ndarray, evenly: bool) -> None:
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
