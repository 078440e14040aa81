"""From the curvature to the standard error and interval of each parameter and deterministic."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit, logit, ndtri

from pymc_em.inference.curvature import (
    BOUNDARY,
    NO_MAXIMUM,
    NOISE,
    UNIDENTIFIED,
    ObservedInformation,
)
from pymc_em.model.types.ranges import parts_of
from pymc_em.model.types.space import ParameterSpace, TransformKind

MOVED = 2e-3
"""A scalar that an axis without information moves by this many complete-data errors is lost."""
MOVED_IF_SAMPLED = 0.05
SQUEEZED = 0.02
"""A standard error this much smaller than it is inside the support is the boundary's doing."""
FD_STEP = 1e-2
ROUNDING = 2e-15
DRAWS_IN_TAILS = 25


@dataclass(frozen=True, eq=False)
class Scalars:
    """Functions of the parameters. `values` maps `u` (point, coordinate) to (point, scalar)."""

    curvature: ObservedInformation
    values: Callable[[np.ndarray], np.ndarray]

    def rates(self, u: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """(move, scalar): the linear part of the change along each move from `u`."""
        lengths = FD_STEP / np.maximum(self._log_lengths(moves), 1)
        ends = self.values(np.concatenate([u[None], u - lengths * moves, u + lengths * moves]))
        change = np.subtract(*np.split(ends[1:], 2)[::-1])
        return np.where(np.abs(change) <= ROUNDING * np.abs(ends[0]), 0, change / (2 * lengths))

    def _log_lengths(self, moves: np.ndarray) -> np.ndarray:
        curved = np.isin(
            self.curvature.space.scale,
            (TransformKind.LOG, TransformKind.LOGIT, TransformKind.SIMPLEX),
        )
        return np.abs(moves[:, curved]).max(1, initial=0, keepdims=True)

    @cached_property
    def _along_axes(self) -> np.ndarray:
        return self.rates(self.curvature.u, self.curvature.root)

    @cached_property
    def _lengths(self) -> np.ndarray:
        return np.linalg.norm(self._along_axes, axis=0)

    @property
    def _constrained_jointly(self) -> np.ndarray | bool:
        """Whether a scalar can slide along its boundary, as one of two tied values does."""
        return False

    @cached_property
    def reasons(self) -> np.ndarray:
        """Why each scalar has no standard error, or ""."""
        c, se = self.curvature, self._lengths
        if not c.at_maximum:
            return np.full(len(se), NO_MAXIMUM, object)
        inside, elsewhere = c.released(BOUNDARY), c.released(UNIDENTIFIED)
        here, *there = self.values(np.stack([c.u, inside, elsewhere]))
        bounded, lost = ~np.isclose(there, here, rtol=1e-13, atol=0)
        if bounded.any():
            squeezed = se <= SQUEEZED * np.linalg.norm(self.rates(inside, c.root), axis=0)
            bounded &= squeezed | self._constrained_jointly
        unmeasured = np.zeros(len(se), bool)
        if len(c.null_space):
            given_latents = np.linalg.norm(self.rates(c.u, np.diag(c.spreads)), axis=0)
            most = (MOVED_IF_SAMPLED if c.sampled else MOVED) * given_latents
            unmeasured = np.linalg.norm(self.rates(c.u, c.null_space), axis=0) > most
        reasons = np.where(lost | ~np.isfinite(se), UNIDENTIFIED, "").astype(object)
        reasons[unmeasured] = NOISE if c.sampled else UNIDENTIFIED
        if c.infinite:
            (inward,) = self.values(c.space.unconstrain(c.finite)[None])
            runs_off = (reasons == UNIDENTIFIED) | (np.abs(inward - here) > 10 * se)
            bounded |= runs_off & ~np.isclose(inward, here, rtol=1e-6, atol=0)
        reasons[bounded] = BOUNDARY
        return reasons

    @property
    def se(self) -> np.ndarray:
        return np.where(self.reasons == "", self._lengths, np.nan)

    def interval(self, probability: float) -> np.ndarray:
        """(end, scalar): quantiles under the Gaussian in `u`, so both ends are possible values.

        The draws' linear parts have known quantiles, and their ranks say which of the draws to
        read. That removes the Monte Carlo error, wholly for a monotone function of a linear one.
        """
        c, z = self.curvature, ndtri((1 + probability) / 2)
        count = int(DRAWS_IN_TAILS / (1 - probability))
        noise = np.random.default_rng(0).standard_normal((max(count, 500), len(c.root)))
        values = np.sort(self.values(c.u + noise @ c.root), 0)
        linear = np.sort(noise @ self._along_axes / np.where(self.se > 0, self.se, 1), 0)
        ends = [np.interp([-z, z], *pair) for pair in zip(linear.T, values.T)]
        return np.where(np.isnan(self.se), np.nan, np.reshape(ends, (-1, 2)).T)


def unwrapped(curvature: ObservedInformation, u: np.ndarray) -> np.ndarray:
    """The `x` of `u`, with angles that run on past pi, so that their functions have no jump."""
    space = curvature.space
    x = space.constrain(space.bounded(u))
    if space.circular.any():
        at, turns = space.places[space.circular], (u - curvature.u)[..., space.circular]
        x[..., at] = space.constrain(curvature.u)[at] + turns
    return x


class Parameters(Scalars):
    """The elements of `x`, whose derivatives and supports are known exactly."""

    def __init__(self, curvature: ObservedInformation):
        super().__init__(curvature, curvature.space.constrain)

    def rates(self, u: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return np.hstack([np.empty((len(moves), 0)), *self._rates_in_parts(u, moves)])

    @cached_property
    def _lengths(self) -> np.ndarray:
        parts = self._rates_in_parts(self.curvature.u, self.curvature.root)
        return np.concatenate([[], *(np.linalg.norm(part, axis=0) for part in parts)])

    def _rates_in_parts(self, u: np.ndarray, moves: np.ndarray) -> Iterator[np.ndarray]:
        space = self.curvature.space
        size, x = space.layout.size, space.constrain(u)
        for part in parts_of(size, 128):
            seeds = np.eye(count := part.stop - part.start, size, part.start)
            jacobian = space.gradient(np.tile(u, (count, 1)), np.tile(x, (count, 1)), seeds)
            used = jacobian.any(0)
            yield moves[:, used] @ jacobian[:, used].T

    @property
    def _constrained_jointly(self) -> np.ndarray:
        space, held = self.curvature.space, self.curvature.held
        flags = _supports(space)[0] == TransformKind.OTHER
        for name, at in space.blocks.items():
            if space.supports[name].monotone:  # A closed gap does not bind the values after it.
                flags[space.places[at]] = held[at] == BOUNDARY
        return flags

    def interval_around(self, x: np.ndarray, probability: float) -> np.ndarray:
        """(end, scalar): symmetric in the value, its logarithm or its log-odds, by its support."""
        space, reach = self.curvature.space, ndtri((1 + probability) / 2) * np.array([[-1], [1]])
        scale, origin, span = _supports(space)
        fraction, step = (x - origin) / span, reach * self.se / span
        ends = np.select(
            [
                self.se == 0,
                scale == TransformKind.LOG,
                np.isin(scale, (TransformKind.LOGIT, TransformKind.SIMPLEX)),
            ],
            [
                x,
                origin + span * fraction * np.exp(step / fraction),
                origin + span * expit(logit(fraction) + step / (fraction * (1 - fraction))),
            ],
            x + reach * self.se,
        )
        other = scale == TransformKind.OTHER
        other[space.places[space.circular]] = False  # An angle's interval may run past pi.
        return np.where(other, self.interval(probability), ends) if other.any() else ends


def _supports(space: ParameterSpace) -> list[np.ndarray]:
    """The scale, origin and span of each element of `x`."""
    fields = [
        space.layout.pack({name: getattr(s, field) for name, s in space.supports.items()})
        for field in ("scale", "origin", "span")
    ]
    fields[2][space.places] = space.span  # The free entries of a simplex share what is left.
    return fields
