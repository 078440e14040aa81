"""Choose an update for each parameter, by probing the form of Q's gradient.

A wrong choice could only slow the fit: every step is checked to raise Q, and a fit only ends
where the gradient vanishes.
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from pymc_em.model.types.space import TransformKind
from pymc_em.model.types.units import components
from pymc_em.mstep.closed_forms import ClosedForm, Counts, Mean, Odds, Power, Scatter
from pymc_em.mstep.newton import FIXED_FD_STEP, Newton
from pymc_em.mstep.penalized_q import PenalizedQ

WIDEST_BLOCK = 1000
MOST_PROBES = 3000
ALWAYS_BORDERED = 100
"""Fewer coordinates stay in one block if that is cheap or needs a shear, which no border takes."""
CHEAP = 1500
"""In numbers that Q goes through for one Hessian."""
WIDEST_EXACT = 32
"""A longer mean takes its closed form even under a prior, where that is only a good step."""
MANY_GROUPS = 16
_BATCH = 64


class Prober:
    """Evaluates one start's penalised Q near a point."""

    def __init__(self, q: PenalizedQ, u: np.ndarray):
        self.q, self.likelihood = q, replace(q, prior=None)
        self.space, rng = q.space, np.random.default_rng(0)
        plain = self.space.coefficients
        self.shift = rng.uniform(0.5, 1, len(u)) * np.where(plain, 1e-3 * np.abs(u) + 1e-6, 0.3)
        self._shorten(u, np.flatnonzero(plain))
        self.u = np.where(plain | (self.space.scale == TransformKind.OTHER), u + self.shift, u)
        bounded = self.space.probabilities & ~plain
        self.u[bounded] = np.clip(u[bounded], -3, 3) + self.shift[bounded]

    def _shorten(self, u: np.ndarray, plain: np.ndarray) -> None:
        """Cut shifts to a standard error. On a large covariate they would saturate a link."""
        for _ in range(6 * bool(plain.size)):
            points = np.stack([u, u])[:, None]
            points[1, 0, plain] += self.shift[plain]
            before, after = self.q(points).gradient[:, 0, plain]
            size = np.sqrt(np.abs(after - before) * self.shift[plain])
            size = np.where(np.isfinite(before), np.fmin(size, 1e4), 0)
            if not (size > 10).any():
                return
            shorter = self.shift[plain] / np.maximum(size, 1)
            self.shift[plain] = np.maximum(shorter, 1e-6 * (1e-3 * np.abs(u[plain]) + 1e-30))

    def moved(self, groups: list[np.ndarray], times: float = 1) -> np.ndarray:
        points = np.repeat(self.u[None, None], len(groups), 0)
        for point, group in zip(points, groups):
            point[0, group] += times * self.shift[group]
        return points

    def reach(self, groups: list[np.ndarray]) -> np.ndarray:
        """(group, coordinate): whether moving the group changes that coordinate's gradient."""
        reached = [np.empty((0, len(self.u)), bool)]
        for start in range(0, len(groups), _BATCH):
            points = self.moved([np.empty(0, int), *groups[start : start + _BATCH]])
            grads = self.q(points).gradient[:, 0]
            reached.append(grads[1:] != grads[0])
        return np.concatenate(reached)

    def lonely(self, coordinates: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Whether Q links each coordinate to no other, or to none outside its numbered group.

        Any two numbers differ in some bit.
        """
        numbers = np.arange(len(coordinates)) if groups is None else groups
        bits = [numbers >> bit & 1 == 1 for bit in range(int(numbers.max(initial=0)).bit_length())]
        halves = np.array([*bits, *(~bit for bit in bits)], bool).reshape(-1, len(coordinates))
        reached = self.reach([coordinates[half] for half in halves])[:, coordinates]
        return ~(reached & ~halves).any(0)

    def groups_along_axis(self, coordinates: np.ndarray) -> np.ndarray | None:
        """The index along a long axis that all their parameters have, if Q links no two indices."""
        layout, places = self.space.layout, self.space.places[coordinates]
        owners = [
            (layout.parameters[name].shape, places[own] - at.start)
            for name, at in layout.slices.items()
            if (own := (places >= at.start) & (places < at.stop)).any()
        ]
        lengths = set.intersection(*(set(shape) for shape, _ in owners))
        for length in sorted((n for n in lengths if n > MANY_GROUPS), reverse=True):
            indices = [np.unravel_index(flat, shape)[shape.index(length)] for shape, flat in owners]
            groups = np.concatenate(indices)
            if len(set(groups)) < len(groups) and self.lonely(coordinates, groups).all():
                return groups
        return None

    def linked_groups(self, coordinates: np.ndarray) -> np.ndarray:
        """Number the groups that Q links, with a few probes for each group."""
        size, links = len(coordinates), []

        def probe(groups: list[np.ndarray]) -> np.ndarray:
            moved, reached = self.reach([coordinates[g] for g in groups])[:, coordinates].nonzero()
            links.append((np.array([group[0] for group in groups])[moved], reached))
            return reached

        unseen = np.arange(size)
        while unseen.size:
            seeds = unseen[:: -(-unseen.size // _BATCH)]
            unseen = np.setdiff1d(unseen, np.r_[seeds, probe(list(seeds[:, None]))])
        numbers, count = components(size, links), size
        while size > _BATCH and 1 < (found := numbers.max() + 1) < count:
            # Some coordinates have not moved yet, so move whole groups until none reaches another.
            probe([np.flatnonzero(numbers == number) for number in range(found)])
            numbers, count = components(size, links), found
        return numbers

    def border(self, coordinates: np.ndarray) -> np.ndarray:
        """Whether each coordinate is one of a few that Q links with most of the others."""
        seeds = np.random.default_rng(0).permutation(coordinates)[:12, None]
        shared = self.reach(list(seeds))[:, coordinates].mean(0) > [[0.5], [0.9], [1]]
        return shared[(shared.sum(1) <= min(len(coordinates) / 4, WIDEST_BLOCK)).argmax()]

    def scalar_form(self, coordinates: np.ndarray) -> Odds | Power | None:
        points = np.concatenate([self.moved([coordinates], times) for times in (0, 1, -2)])
        grads = self.likelihood(points).gradient[:, 0, coordinates]
        forms: list[Odds | Power] = [Power(coordinates, power) for power in (1, -2, -1, 2)]
        if self.space.scale[coordinates[0]] == TransformKind.LOGIT:
            forms = [Odds(coordinates)]
        errors = [np.abs(f.predict(points[:, 0, coordinates], grads) - grads[2]) for f in forms]
        best = int(np.argmin([error.max() for error in errors]))
        exact = grads.any() and (errors[best] <= 1e-6 * np.abs(grads).max(0)).all()
        return forms[best] if exact and self.lonely(coordinates).all() else None

    def counts_form(self, coordinates: np.ndarray) -> Counts | None:
        counts = self.q(self.moved([np.empty(0, int), np.arange(len(self.u))])).counts
        counts = counts[:, 0, np.searchsorted(self.space.where[TransformKind.SIMPLEX], coordinates)]
        exact = np.allclose(counts[0], counts[1], rtol=1e-7, atol=1e-9 * np.abs(counts).max())
        return Counts(coordinates, self.space) if exact else None

    def scatter_form(self, triangles: np.ndarray) -> Scatter | None:
        form, points = Scatter(triangles), np.repeat(self.u[None, None], 3, 0)
        points[0][:, triangles] = form.well_conditioned(points[0][:, triangles])
        for before, after in pairwise(points):
            after[:] = before
            after[:, form.coordinates] += form.fd_step(before)
        grads = self.likelihood(points).gradient
        excess = form.excess(points[..., triangles], grads[..., triangles])[1]
        first, second = np.diff(excess, axis=0)
        error = np.abs(second - first * np.exp(-2 * form.fd_step(self.u[None])[0, 0]))
        return form if error.max() <= 1e-6 * np.abs(excess).max() else None

    def mean_form(self, scatter: Scatter, left: np.ndarray) -> Mean | None:
        """The vectors among the coordinates `left` whose covariance is one of `scatter`'s."""
        points, triangles = np.repeat(self.u[None, None], 2, 0), scatter.triangles
        points[..., triangles] = scatter.well_conditioned(self.u[triangles])
        factors = scatter.factor(points[0, 0, triangles])
        order, plain = factors.shape[-1], left & (self.space.scale == TransformKind.IDENTITY)
        owned = [block.start + np.flatnonzero(plain[block]) for block in self.space.blocks.values()]
        vectors = np.concatenate([own for own in [*owned, np.arange(0)] if own.size % order == 0])
        if not (vectors := vectors.reshape(-1, order)).size:
            return None
        sizes = np.linalg.norm(factors, axis=-1).max(0)
        points[1, 0, vectors] += np.random.default_rng(0).uniform(0.5, 1, vectors.shape) * sizes
        before, after = (self.q if order <= WIDEST_EXACT else self.likelihood)(points).gradient
        pulls = (before - after)[0, vectors] @ factors @ factors.mT
        counts = pulls / (points[1] - points[0])[0, vectors]
        errors = np.fmin(np.ptp(counts, axis=-1) / np.maximum(counts.min(-1), 0), np.inf)
        found = errors.min(0) < 1e-6
        partners = Scatter(triangles[errors.argmin(0)[found]])
        return Mean(vectors[found], partners) if found.any() else None


def choose_updates(
    q: PenalizedQ, u: np.ndarray, triangles: list[np.ndarray]
) -> tuple[Newton | None, list[list[ClosedForm]]]:
    """The Newton update, and the closed forms in stages. The first stage runs beside Newton's."""
    prober, space = Prober(q, u), q.space
    scatters = list(filter(None, map(prober.scatter_form, triangles)))
    forms: list[ClosedForm] = [*scatters]
    left = np.ones(space.size, bool)
    for scatter in scatters:
        left[scatter.coordinates] = False
    for scatter in scatters:
        if mean := prober.mean_form(scatter, left):
            forms.insert(0, mean)
            left[mean.coordinates] = False
    for block in space.blocks.values():
        for scale in (TransformKind.SIMPLEX, TransformKind.LOGIT, TransformKind.LOG):
            own = left[block] & (space.scale[block] == scale) & ~space.intervals[block]
            own = block.start + np.flatnonzero(own)
            find = prober.counts_form if scale == TransformKind.SIMPLEX else prober.scalar_form
            if own.size and (found := find(own)):
                forms.append(found)
                left[own] = False
    curved = np.flatnonzero(left & (space.scale != TransformKind.IDENTITY))
    *reach, with_curved = prober.reach([*(form.coordinates for form in forms), curved])
    for form in forms:  # A rate and its shape move far better together than in turn.
        if isinstance(form, Power | Odds) and with_curved[form.coordinates].any():
            left[form.coordinates] = True
    stages: list[list[ClosedForm]] = [[]]
    claimed = [left.copy()]
    for form, reached in zip(forms, reach):
        stage = next((i for i, taken in enumerate(claimed) if not (reached & taken).any()), None)
        if stage is None:
            stages.append([])
            claimed.append(np.zeros(space.size, bool))
        stages[-1 if stage is None else stage].append(form)
        claimed[-1 if stage is None else stage][form.coordinates] = True
    return _newton(prober, np.flatnonzero(left)) if left.any() else None, stages


def _newton(prober: Prober, coordinates: np.ndarray) -> Newton:
    lonely = prober.lonely(coordinates)
    single, linked, border = coordinates[lonely], coordinates[~lonely], coordinates[:0]
    if linked.size and (groups := prober.groups_along_axis(linked)) is not None:
        return _in_blocks(prober, single, linked, groups, border)
    whole = None
    if len(linked) <= ALWAYS_BORDERED:
        whole = _in_blocks(prober, single, linked, None, border)
        if whole.shear or whole.n_points < 4 or whole.n_points * prober.q.q.work < CHEAP:
            return whole
    if (shared := prober.border(linked)).any():
        border, linked = linked[shared], linked[~shared]
        lonely = prober.lonely(linked)
        single, linked = np.r_[single, linked[lonely]], linked[~lonely]
        groups = prober.groups_along_axis(linked) if linked.size else linked
    elif whole:
        return whole
    bordered = _in_blocks(prober, single, linked, groups, border)
    # A border that saves little has split coordinates which are linked after all.
    return whole if whole and bordered.n_points > 0.4 * whole.n_points else bordered


def _in_blocks(
    prober: Prober,
    single: np.ndarray,
    linked: np.ndarray,
    groups: np.ndarray | None,
    border: np.ndarray,
) -> Newton:
    if groups is None:
        probed = 0 < len(linked) <= MOST_PROBES
        groups = prober.linked_groups(linked) if probed else np.zeros(len(linked), int)
    by_width: dict[int, list] = {1: list(single[:, None])} if single.size else {}
    for group in np.unique(groups):
        members = linked[groups == group]
        for piece in np.array_split(members, -(-len(members) // WIDEST_BLOCK)):
            by_width.setdefault(len(piece), []).append(piece)
    has_units, coordinates = np.zeros(len(prober.u), bool), np.r_[single, linked, border]
    unitless, steps = prober.space.unitless, np.full(len(prober.u), FIXED_FD_STEP)
    has_units[coordinates] = (~unitless | prober.space.intervals)[coordinates]
    blocks = tuple(np.array(pieces) for pieces in by_width.values())
    blocks += (border[None],) * bool(border.size)
    newton = Newton(blocks, has_units, unitless, steps, bool(border.size))
    return newton.tuned(prober.q, prober.u[None])
