"""Q, the expected complete-data log-likelihood, as a sum of terms.

Parameters come as `x` (..., start, P). Each start has an E-step of its own behind it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

type ValueAndGrad = tuple[np.ndarray, np.ndarray]


class QTerm(ABC):
    """A part of Q."""

    @property
    def work(self) -> float:
        """About how many numbers it goes through for one point; infinite if that is unknown."""
        return math.inf

    @abstractmethod
    def take(self, starts: np.ndarray) -> "QTerm":
        """The term for some of the starts."""

    @abstractmethod
    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        """Add the term at `x` to `value`, and its gradient to `grad`."""

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        """Add a gradient that need only be right in the named parameters."""
        self.add_to(np.zeros(x.shape[:-1]), grad, x)

    def __call__(self, x: np.ndarray) -> ValueAndGrad:
        value, grad = np.zeros(x.shape[:-1]), np.zeros(x.shape)
        self.add_to(value, grad, x)
        return value, grad


@dataclass(frozen=True)
class Q(QTerm):
    """The sum of some terms."""

    terms: Sequence[QTerm]

    @property
    def work(self) -> float:
        return sum(term.work for term in self.terms)

    def take(self, starts: np.ndarray) -> "Q":
        return type(self)([term.take(starts) for term in self.terms])

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        for term in self.terms:
            term.add_to(value, grad, x)

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        for term in self.terms:
            term.add_grad(grad, x, names)


@dataclass(frozen=True)
class EachStart(QTerm):
    """Q for starts that have draws or nodes of their own."""

    parts: list[Q]

    def take(self, starts: np.ndarray) -> "EachStart":
        return EachStart([self.parts[start] for start in starts])

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        for start, part in enumerate(self.parts):
            own = part(x[..., [start], :])
            value[..., [start]] += own[0]
            grad[..., [start], :] += own[1]


@dataclass(frozen=True)
class SomeStarts(QTerm):
    """A term that only the starts which are `chosen` have."""

    chosen: np.ndarray
    term: QTerm

    @property
    def work(self) -> float:
        return self.term.work * self.chosen.mean() if self.chosen.any() else 0

    def take(self, starts: np.ndarray) -> "SomeStarts":
        chosen, places = self.chosen[starts], np.cumsum(self.chosen)[starts] - 1
        return SomeStarts(chosen, self.term.take(places[chosen]) if chosen.any() else Q(()))

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        if (at := np.flatnonzero(self.chosen)).size:
            own_value, own_grad = self.term(x.take(at, -2))
            value[..., at] += own_value
            grad[..., at, :] += own_grad

    def add_grad(self, grad: np.ndarray, x: np.ndarray, names: Collection[str]) -> None:
        if (at := np.flatnonzero(self.chosen)).size:
            x = x.take(at, -2)
            self.term.add_grad(own := np.zeros(x.shape), x, names)
            grad[..., at, :] += own


@dataclass(frozen=True)
class RecomputedQ(QTerm):
    """A term whose weights are on a device, a worker or disk, or are too many to keep."""

    compute: Callable[[np.ndarray, np.ndarray], Sequence[np.ndarray]]
    """From the numbers of some starts and `x`, to the value and the gradient."""
    starts: np.ndarray
    known: tuple[np.ndarray, ...] = ()
    """The E-step's own `x` with the value and the gradient there, where an M-step begins."""

    def take(self, starts: np.ndarray) -> "RecomputedQ":
        return replace(self, starts=self.starts[starts], known=tuple(a[starts] for a in self.known))

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        if x.size:
            is_known = self.known and np.array_equal(x, self.known[0])
            own_value, own_grad = self.known[1:] if is_known else self.compute(self.starts, x)
            value += own_value
            grad += own_grad
