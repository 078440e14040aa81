"""Newton's step on PyTensor's gradient, for the coordinates that have no closed form.

They fall into blocks that Q does not link, such as one for each component. One evaluation moves
a coordinate of every block, so a Hessian costs as many evaluations as the largest block is wide.
A few coordinates that link all blocks, such as a slope beside fixed effects, make a border.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import scipy.sparse

from pymc_em.mstep.inverses import are_saddles, curvatures, inverse_root, off_saddle
from pymc_em.mstep.penalized_q import PenalizedQ, QValue, finite
from pymc_em.mstep.shear import WEAK, ShearedQ, conjugation, is_curved, times

FD_STEP_IN_SE = 1e-2
"""In standard errors: small against the curvature's change, and large against rounding."""
FIXED_FD_STEP, LONGEST_FD_STEP = 1e-5, 1e-3
"""For a logarithm or a logit."""
LONGEST_STEP = 3.0
"""For a logarithm or a logit, where Q is far from quadratic."""
LEAST_GRADIENT = 1e-16
"""As a share of Q. Less is lost in its rounding."""
MOST_SHEARS, BISECTIONS = 4, 14
FLAT = 1e9
"""An axis whose standard error is so many times its coordinate's has no curvature at all."""


@dataclass(frozen=True)
class Newton:
    """`blocks` holds arrays (block, member) of coordinates, one array for each width."""

    blocks: tuple[np.ndarray, ...]
    has_units: np.ndarray
    """Whether each coordinate of `u` is on the data's scale, so that its step must adapt."""
    unitless: np.ndarray
    """Whether it is a logarithm or a logit. That of a wide interval has units too."""
    fd_steps: np.ndarray
    bordered: bool = False
    """Whether the last array is a single block, which Q may link with every other."""
    shear: tuple[scipy.sparse.csr_array, np.ndarray] | None = None
    """Axes to take in place of the coordinates, and their own `fd_steps`."""
    quadratic: bool = False
    """Whether Q seems quadratic in the coordinates, so that no difference is too long."""
    at_saddle: bool = False
    """Whether it was tuned at one, such as that of loadings which are all zero."""
    description = "Newton's method"

    @cached_property
    def coordinates(self) -> np.ndarray:
        return np.concatenate([block.ravel() for block in self.blocks])

    @cached_property
    def _turns(self) -> list[np.ndarray]:
        """For each array of blocks, the point that moves each member. A border moves alone."""
        turns = [np.arange(block.shape[1]) for block in self.blocks]
        if self.bordered:
            turns[-1] += max(map(len, turns[:-1]))
        return turns

    @cached_property
    def _moves(self) -> np.ndarray:
        """(point, 1, coordinate): which coordinates each point moves."""
        moves = np.zeros((max(t[-1] for t in self._turns) + 1, 1, len(self.fd_steps)), bool)
        for block, turns in zip(self.blocks, self._turns):
            moves[turns, 0, block] = True
        return moves

    @property
    def n_points(self) -> int:
        return len(self._moves)

    def points(self, u: np.ndarray, fd_steps: np.ndarray) -> np.ndarray:
        """(point, start, coordinate): where the Hessians need the gradient."""
        return np.where(self._moves, _stepped(u, fd_steps), u)

    def hessians(
        self,
        q: PenalizedQ | ShearedQ,
        u: np.ndarray,
        grad: np.ndarray,
        fd_steps: np.ndarray,
        tries: int,
        grads: np.ndarray | None = None,
        tunes: bool = True,
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Minus the Hessians (start, block, member, member), and the steps that suited them.

        A border's whole columns (start, coordinate, member) come last. `grads` are those at
        `points`, if they are known. Without `tunes`, steps that served are returned as they came.
        """
        if grads is None:
            grads = q.grads(self.points(u, fd_steps), self.coordinates)
        change, fd_steps = grad - grads, _stepped(u, fd_steps) - u
        hessians, curvature = [], np.zeros_like(u)
        for block, turns in zip(self.blocks, self._turns):
            own = change[turns[0] : turns[-1] + 1]
            hessians.append(own[:, :, block].transpose(1, 2, 3, 0) / fd_steps[:, block][:, :, None])
            curvature[:, block] = np.abs(hessians[-1].diagonal(0, -2, -1))
        if self.bordered:
            hessians.append(own.transpose(1, 2, 0) / fd_steps[:, block])
        size, largest = fd_steps * np.sqrt(curvature), 1e4 if self.quadratic else 1
        if not tunes and ((size <= largest) & (size >= 1e-6))[:, self.has_units].all():
            return hessians, fd_steps
        for block, hessian in zip(self.blocks, hessians):
            curvature[:, block] = curvatures(hessian)
        size = np.fmin(fd_steps * np.sqrt(curvature), np.inf)
        unsuited = (size > largest) & (fd_steps > 2e-13 * np.abs(u))
        unsuited = (unsuited | (size < 1e-6) & (np.abs(grad) > 1e-30)) & self.has_units
        scaled = fd_steps * np.minimum(np.maximum(FD_STEP_IN_SE / size, 1e-4), 1e4)
        suited = np.where(self.has_units & ((size > 0) | unsuited), scaled, fd_steps)
        unsuited &= ~self.unitless | (size > largest)
        suited = np.where(self.unitless, np.minimum(suited, LONGEST_FD_STEP), suited)
        again = (unsuited.any(1) & np.isfinite(grad).all(1)).nonzero()[0]
        if tries > 1 and again.size:
            redone, suited[again] = self.hessians(
                q.take(again), u[again], grad[again], suited[again], tries - 1
            )
            for hessian, better in zip(hessians, redone):
                hessian[again] = better
        return hessians, suited

    def tuned(self, q: PenalizedQ, u: np.ndarray) -> "Newton":
        """The update with difference steps and axes that suit the neighbourhood of one point."""
        grad = q(u).gradient
        hessians, (own_steps,) = self.hessians(q, u, grad, self.fd_steps, 8)
        at_saddle = any(are_saddles(own).any() for own in hessians[: len(self.blocks)])
        plain = replace(self, fd_steps=own_steps, at_saddle=at_saddle)
        if not self.unitless[self.coordinates].any():
            plain = replace(plain, quadratic=plain._is_quadratic(q, u, grad))
        if self.n_points == 1:
            return plain
        axes = identity = scipy.sparse.eye_array(len(own_steps), format="csr")
        steps, sheared, flat = own_steps, *np.zeros((2, len(own_steps)), bool)
        for left in reversed(range(MOST_SHEARS + 1)):
            added, kept = conjugation(self.blocks, hessians, self.has_units & ~flat, sheared)
            if not (left and (kept < WEAK).any()):
                break
            axes, sheared = axes + added @ axes, sheared | (kept < WEAK)
            steps = steps / np.sqrt(np.where(kept < WEAK, np.maximum(kept, 1e-10), 1))
            view = ShearedQ(q, u, axes)
            hessians, (steps,) = self.hessians(view, u, view.along(grad), steps, 4)
            for block, hessian in zip(self.blocks, hessians):
                flat[block] |= ~(np.abs(hessian[0].diagonal(0, -2, -1)) > 0)
            flat |= ~(steps < FLAT * own_steps)
            axes = identity + (axes - identity).multiply(~flat[:, None])
            steps = np.where(flat, own_steps, steps)
        sheared &= ~flat & (kept >= WEAK)
        for at in np.flatnonzero(sheared):
            sheared[at] = is_curved(q, u, steps[at] / FD_STEP_IN_SE * axes[[at]].toarray())
        if not sheared.any():
            return plain
        axes = identity + (axes - identity).multiply(sheared[:, None])
        steps = np.asarray(np.where(sheared, steps, own_steps))
        return replace(plain, shear=(axes.tocsr(), steps))

    def _is_quadratic(self, q: PenalizedQ, u: np.ndarray, grad: np.ndarray) -> bool:
        """Whether the gradient changes evenly along a line that moves all by many errors."""
        at, move = self.coordinates, np.zeros(u.shape)
        move[:, at] = 1e3 * self.fd_steps[at] * np.cos(1 + np.arange(len(at)))
        grads = np.concatenate([grad[None], q.grads(np.stack([u + move, u + 2 * move]), at)])
        first, second = (np.diff(grads, axis=0) * self.fd_steps)[..., at]
        return np.allclose(first, second, 1e-7, 1e-9 * np.abs(first).max())

    @cached_property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Of the parts of `factored`: a root for each array of blocks, and a border's links."""
        shapes: list[tuple[int, ...]] = [(*block.shape, block.shape[1]) for block in self.blocks]
        return shapes + [(len(self.fd_steps), self.blocks[-1].size)] * self.bordered

    @property
    def n_factored(self) -> int:
        return sum(map(math.prod, self._shapes))

    def factored(
        self, q: PenalizedQ, u: np.ndarray, grad: np.ndarray, grads: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Roots of the inverse Hessians. A border's is that of its Schur complement."""
        if self.shear:
            view = ShearedQ(q, u, self.shear[0])
            hessians = self.hessians(view, u, view.along(grad), self.shear[1], 4)[0]
        else:
            hessians = self.hessians(q, u, grad, self.fd_steps, 4, grads, tunes=False)[0]
        if not self.bordered:
            return list(map(inverse_root, hessians))
        (*inner, corner, columns), (border,) = hessians, self.blocks[-1]
        columns, count = finite(columns), len(self.coordinates)
        least = finite(columns**2 / np.abs(corner.diagonal(0, -2, -1))).max(-1)
        roots, links = [], np.zeros(columns.shape)
        for block, hessian in zip(self.blocks, inner):
            roots.append(root := inverse_root(off_saddle(hessian, least[:, block], count)))
            links[:, block] = root @ finite(root.mT @ columns[:, block])
        return [*roots, inverse_root(columns[:, border] - columns.mT @ links)[:, None], links]

    def unpacked(self, flat: np.ndarray) -> list[np.ndarray]:
        """The parts of `factored`, as views of an array (start, `n_factored`)."""
        ends = pairwise(accumulate(map(math.prod, self._shapes), initial=0))
        return [flat[:, a:b].reshape(-1, *shape) for (a, b), shape in zip(ends, self._shapes)]

    def step(self, factored: list[np.ndarray], here: QValue) -> np.ndarray:
        """The step for every coordinate of `u`; zero outside the blocks."""
        grad = here.gradient
        if self.shear:
            grad = times(grad, self.shear[0].T)
        else:  # The step ignores scale, and would move a logit on which next to nothing depends.
            matters = ~self.unitless | (np.abs(grad) > LEAST_GRADIENT * np.abs(here.value)[:, None])
            grad = np.where(matters, grad, 0)
        step, grad = np.zeros(grad.shape), finite(grad)
        if self.bordered:
            grad[:, self.blocks[-1][0]] -= np.vecmat(grad, factored[-1])
        for block, root in zip(self.blocks, factored):
            step[:, block] = np.matvec(root, finite(np.vecmat(grad[:, block], root)))
        if self.bordered:
            step -= np.matvec(factored[-1], step[:, self.blocks[-1][0]])
        step = times(step, self.shear[0]) if self.shear else step
        for block in self._limited:
            move = step[:, block]
            longest = np.abs(np.where(self.unitless[block], move, 0)).max(-1, keepdims=True)
            step[:, block] = move / np.maximum(longest / LONGEST_STEP, 1)
        return step

    def bisected(self, q: PenalizedQ, u: np.ndarray) -> np.ndarray:
        """Each coordinate with units at its own maximum, by the sign of its gradient alone.

        Between kinks, as in a Laplace density, Q has no curvature to go by.
        """
        for moves in self._moves & self.has_units:
            sign = np.sign(finite(q(u).gradient)) * moves
            low, high = 1e-9 * self.fd_steps + 1e-13 * np.abs(u), 1e18 * (self.fd_steps + np.abs(u))
            least, most = low, high
            for _ in range(BISECTIONS):
                middle = np.sqrt(low * high)
                rises = q(u + sign * middle).gradient * sign > 0
                low, high = np.where(rises, middle, low), np.where(rises, high, middle)
            moved = u + sign * low * ((low > least) & (high < most))
            u = np.where((q(moved).value > q(u).value)[:, None], moved, u)
        return u

    @cached_property
    def _limited(self) -> list[np.ndarray]:
        return [block for block in self.blocks if self.unitless[block].any()]


def _stepped(u: np.ndarray, fd_steps: np.ndarray) -> np.ndarray:
    return u + np.maximum(fd_steps, 1e-13 * np.abs(u))
