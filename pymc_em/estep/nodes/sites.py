"""The sites of all effects end to end, and free coordinates `t` that keep them in their domains."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from pymc_em.model.types.term import Slot
from pymc_em.model.types.variables import Latent


class Sites:
    """Maps `t` (..., site) to the effects' values. A discrete site is its own coordinate."""

    def __init__(self, latents: Sequence[Latent]):
        self.effects = [latent for latent in latents if not latent.is_label]
        ends = np.cumsum([0, *(effect.size for effect in self.effects)]).tolist()
        self.slices = {v.name: slice(a, b) for v, a, b in zip(self.effects, ends, ends[1:])}
        self.size = ends[-1]
        self.low, self.high = np.empty((2, self.size))
        self.discrete, self.free = np.zeros(self.size, bool), np.ones(self.size, bool)
        """A simplex has one site that is not free: its last, whose `t` stays zero."""
        self._simplices: list[np.ndarray] = []
        mapped = np.ones(self.size, bool)
        for effect in self.effects:
            at, domain = self.slices[effect.name], effect.domain
            self.low[at], self.high[at] = domain.low, domain.high
            self.discrete[at] = np.dtype(effect.value.dtype).kind != "f"
            mapped[at] = not domain.simplex
            if domain.simplex:
                self._simplices.append(np.arange(at.start, at.stop).reshape(-1, domain.simplex))
                self.free[self._simplices[-1][:, -1]] = False
        above, below = (np.isfinite(b) & mapped & ~self.discrete for b in (self.low, self.high))
        self._between, self._beyond = np.flatnonzero(above & below), np.flatnonzero(above ^ below)
        self._edge = np.where(above, self.low, self.high)[self._beyond]
        self._side = np.where(above, 1.0, -1.0)[self._beyond]
        self.is_plain = not (self._between.size or self._beyond.size or self._simplices)

    def read_by(self, slots: Sequence[Slot]) -> np.ndarray:
        """The site that each row reads in each slot, as (slot, row); -1 for none."""
        starts = [self.slices.get(slot.latent.name, slice(0, 0)).start for slot in slots]
        if starts == [0]:
            return slots[0].sites[None]
        return np.array([np.where(s.sites < 0, -1, s.sites + at) for s, at in zip(slots, starts)])

    def values(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The values, and each site's share of the log-Jacobian if there is one."""
        if self.is_plain:
            return t, None
        values, jacobian = t.copy(), np.zeros(t.shape)
        at = self._beyond
        values[..., at], jacobian[..., at] = (
            self._edge + self._side * np.exp(t[..., at]),
            t[..., at],
        )
        at = self._between
        odds, span = t[..., at], self.high[at] - self.low[at]
        less = np.exp(logs := -np.abs(odds))
        near = span * less / (1 + less)
        values[..., at] = np.where(odds < 0, self.low[at] + near, self.high[at] - near)
        jacobian[..., at] = np.log(span) + logs - 2 * np.log1p(less)
        for at in self._simplices:
            jacobian[..., at] = log_softmax(t[..., at], -1)
            values[..., at] = np.exp(jacobian[..., at])
        return values, jacobian

    def pull_back(self, values: np.ndarray, grad: np.ndarray) -> np.ndarray:
        """The gradient in `t` of a function plus the log-Jacobian, from that in `values`."""
        result, at = grad.copy(), self._beyond
        result[..., at] = grad[..., at] * (values[..., at] - self._edge) + 1
        at = self._between
        up, down = values[..., at] - self.low[at], self.high[at] - values[..., at]
        result[..., at] = (grad[..., at] * up * down + down - up) / (self.high - self.low)[at]
        for at in self._simplices:
            counts = grad[..., at] * values[..., at] + 1
            result[..., at] = counts - values[..., at] * counts.sum(-1, keepdims=True)
        return result
