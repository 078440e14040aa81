"""The path of one start."""

from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.objective import Objective


class Status(StrEnum):
    """Whether a run goes on, and if not, why."""

    RUNNING = "climbing"
    CONVERGED = "converged"
    STALLED = "stalled"
    """No step gains what the gradient promises."""
    IMPOSSIBLE = "impossible"
    """The objective is not finite at the start."""


@dataclass(eq=False)
class Run:
    """One start's path. It is whole after every iteration, so an interruption loses nothing."""

    origin: str
    points: list[np.ndarray] = field(default_factory=list)
    """`x` at each iteration."""
    log_likelihoods: list[float] = field(default_factory=list)
    objectives: list[float] = field(default_factory=list)
    passes: list[int] = field(default_factory=list)
    """The E-steps used up to each iteration."""
    n_passes: int = 0
    parent: "Run | None" = None
    """The run on a coreset that this one continues."""
    secants: tuple[np.ndarray, ...] = ()
    """What the climb learnt of the curvature, which holds on the whole data too."""
    axes: np.ndarray | None = None
    """The same, once quasi-Newton has taken over."""
    u: np.ndarray = field(default_factory=lambda: np.empty(0))
    grad: np.ndarray = field(default_factory=lambda: np.empty(0))
    status: Status = Status.RUNNING
    limits: np.ndarray = field(default_factory=lambda: np.empty(0))
    """From the certificate: -1 or 1 for each coordinate whose optimum is that end of its range."""
    n_weak: int = 0
    """From the certificate: along how many directions the likelihood may be flat."""
    is_regular: bool = False
    """Whether the data are known to give every parameter a finite estimate and error there."""

    @property
    def objective(self) -> float:
        return self.objectives[-1] if self.objectives else -np.inf

    @property
    def n_iter(self) -> int:
        return len(self.points) - 1

    def record(self, x: np.ndarray, log_likelihood: float, objective: float) -> None:
        self.passes.append(self.n_passes)
        self.points.append(x)
        self.log_likelihoods.append(float(log_likelihood))
        self.objectives.append(float(objective))

    def extend(self, rest: "Run") -> None:
        """Take over the part of another path that lies above this one, and its end."""
        before, height = self.n_passes, self.objective
        if rest.objective > height:
            path = zip(rest.points, rest.log_likelihoods, rest.objectives, rest.passes)
            for x, *values, passes in path:
                if values[1] > height:
                    self.n_passes = before + passes
                    self.record(x, *values)
            self.u, self.grad, self.status = rest.u, rest.grad, rest.status
        self.n_passes = before + rest.n_passes

    def end_at(self, other: "Run") -> None:
        """Converge where another run ends. Any of this path that lies higher was rounding error."""
        count = int(np.searchsorted(self.objectives, other.objective))
        for entries in (self.points, self.log_likelihoods, self.objectives, self.passes):
            del entries[count:]
        self.record(other.points[-1], other.log_likelihoods[-1], other.objective)
        self.u, self.grad, self.status = other.u, other.grad, Status.CONVERGED


def run_at(objective: Objective, u: np.ndarray, origin: str = "") -> Run:
    """A run that has only evaluated its start."""
    u = objective.space.bounded(u)
    q, (value,), (log_likelihood,) = objective.evaluate((x := objective.space.constrain(u))[None])
    run = Run(origin, n_passes=1, u=u, grad=finite(q(u[None]).gradient[0]))
    run.record(x, log_likelihood, value)
    return run
