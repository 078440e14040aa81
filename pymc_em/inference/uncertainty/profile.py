"""Profile-likelihood intervals.

An end of one is the least or greatest value that a scalar takes where the objective is within half
a chi-squared quantile of its maximum. Put so, it needs no value held, and serves Deterministics.
"""

import warnings
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import pandas as pd
import scipy  # It loads `optimize`, which is slow to import, on first use.
import xarray as xr
from scipy.special import ndtri

from pymc_em.errors import UncertaintyWarning
from pymc_em.inference.curvature import BOUNDARY, UNIDENTIFIED, ObservedInformation, at_jumps
from pymc_em.inference.edges import EdgeInformation, Edges
from pymc_em.inference.fitted import ModelLike, resolve
from pymc_em.inference.uncertainty.scalars import Scalars, unwrapped
from pymc_em.inference.uncertainty.standard_errors import estimates_table
from pymc_em.optimize.information import measure_information
from pymc_em.optimize.local import LocalObjective
from pymc_em.optimize.objective import Objective
from pymc_em.settings import check_probability, chosen_names

LARGEST_DETERMINISTIC = 25
"""Each element takes two searches, so a larger one is left out unless it is named."""
FARTHEST = 300.0
"""In standard errors."""
ENDLESS = 1e10
"""If a scalar can grow by this factor, any fall of the objective beyond is rounding error."""
RELEASED = 0.05
"""In nats: how far a coordinate on a boundary is moved inward, so that it has a gradient."""
STEEP = 4.0
"""In nats: more than an axis of one standard error should fall."""
ON_CONTOUR = 2e-3
"""In nats."""


def profile(
    idata: xr.DataTree,
    var_names: str | Sequence[str] | None = None,
    ci_prob: float = 0.95,
    *,
    model: ModelLike = None,
) -> pd.DataFrame:
    """Intervals from the profile likelihood, which follow its skew and may reach a boundary.

    Under "map" the profile is that of the objective, with the priors.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of a fit.
    var_names : str or list of str, optional
        By default, every parameter, and the Deterministics with up to 25 elements.
    ci_prob : float
    model : pm.Model or EM, optional
        By default, the model on the context stack.

    Returns
    -------
    pandas.DataFrame
        One row for each scalar: ``estimate``, ``lb`` and ``ub``. An end that the data do not
        limit is that of the support. A scalar that is not identified has NaN, with a warning.

    Examples
    --------
    >>> with pm.Model():
    ...     _ = pm.Poisson("y", pm.HalfFlat("rate"), observed=[0, 1, 2, 1])
    ...     table = pymc_em.profile(pymc_em.fit(progressbar=False))
    >>> table.round(2)
          estimate    lb    ub
    rate       1.0  0.31  2.32
    """
    check_probability("ci_prob", ci_prob)
    fitted = resolve(idata, model)
    known = {
        str(name): a for name, a in idata["posterior"].data_vars.items() if a.dtype.kind == "f"
    }
    if var_names is None:
        parameters = fitted.analysis.layout.parameters
        var_names = [n for n in known if n in parameters or known[n].size <= LARGEST_DETERMINISTIC]
    arrays = [known[name] for name in chosen_names(var_names, known)]
    table = estimates_table(arrays)
    ends = []
    with fitted.estimator.working():
        analysis = fitted.analysis
        if analysis.marginal.traits.noisy or fitted.emptied.size:
            raise ValueError(
                "profile needs an objective with an exact value and a finite maximum, which a "
                "sampled E-step or a sparse prior does not give. Use `summary` or `bootstrap`."
            )
        region = Region.of(analysis.objective, fitted.curvature())
        for array in arrays:
            name, estimates = str(array.name), array.values.reshape(-1, 1)
            own = region.intervals(analysis.model_graph.elements_of(name), ci_prob)
            if name in analysis.space.supports and analysis.space.supports[name].circular:
                own = np.clip(own, estimates - np.pi, estimates + np.pi)
            ends += list(own)
    table[["lb", "ub"]] = np.reshape(ends, (-1, 2))
    if len(open_ := table.index[table.isna().any(axis=1)]):
        message = f"{', '.join(open_[:6])}: not identified, or no end of the interval was found."
        warnings.warn(f"Some intervals are NaN. {message}", UncertaintyWarning, stacklevel=2)
    return table


@dataclass(frozen=True, eq=False)
class Region:
    """The neighbourhood of the estimate, as ``centre + z @ axes`` with `z` in standard errors."""

    objective: Objective
    curvature: ObservedInformation
    top: float
    centre: np.ndarray
    axes: np.ndarray

    @classmethod
    def of(cls, objective: Objective, curvature: ObservedInformation) -> "Region":
        if not curvature.at_maximum:
            raise ValueError("The objective still rises from the estimate. Fit to convergence.")
        objective, space = objective.in_space(curvature.space), curvature.space
        if (jumps := at_jumps(objective, curvature.u)).size:
            name = space.layout.label(space.places[jumps[0]])
            raise ValueError(
                f"The objective jumps at the estimate of {name}, so a profile cannot cross it. "
                "Hold it with `fixed=`, or use `bootstrap`."
            )
        centre, (top,) = curvature.u.copy(), objective.logps(curvature.u[None])
        if curvature.infinite:
            return cls._inside(objective, curvature, top, curvature.infinite.outward[0])
        across = curvature.across if isinstance(curvature, EdgeInformation) else curvature.root[:0]
        held = np.flatnonzero((curvature.held == BOUNDARY) & ~across.any(0))
        for at in held:
            path = np.tile(curvature.u, (60, 1))
            path[:, at] += np.linspace(0, curvature.inward[at], len(path))
            near = objective.logps(path) >= top - RELEASED / len(held) ** 0.5
            centre[at] = path[max(np.cumprod(near).sum() - 1, 0), at]
        lengths = np.where(space.unitless, 1, np.abs(centre - curvature.u) + 1e-9)
        released = _gentle(LocalObjective(objective, centre), np.diag(lengths)[held])
        return cls(objective, curvature, top, centre, np.vstack([curvature.root, across, released]))

    @classmethod
    def _inside(
        cls, objective: Objective, curvature: ObservedInformation, top: float, inner: np.ndarray
    ) -> "Region":
        """Infinite estimates have no gradient, so the centre lies where they begin to matter."""
        space, centre, finite = curvature.space, curvature.u, curvature.finite
        shares = np.r_[np.logspace(0, -40, 400), 0][:, None]
        moved = np.flatnonzero(~np.isclose(finite, space.constrain(centre), 1e-6, 0))
        paths = [moved, *moved[:, None]]  # Together, and then any that has further to go.
        if (
            objective.values(inner[None])[0] > top - 10 * RELEASED
        ):  # No line follows a curved ridge.
            centre, paths = space.bounded(space.unconstrain(inner)), []
        for at in paths:
            path = np.tile(space.constrain(centre), (len(shares), 1))
            path[:, at] = finite[at] + shares * (path[:, at] - finite[at])
            path, level = (
                space.unconstrain(path),
                objective.logps(centre[None])[0] - RELEASED / len(moved),
            )
            fallen = bisect(path, False, key=lambda u: not objective.logps(u[None])[0] > level)
            centre = path[max(fallen - 1, 0)]
        free = np.flatnonzero(~space.references(centre))
        axes = measure_information(local := LocalObjective(objective, centre), free).basis
        return cls(objective, curvature, top, centre, _gentle(local, axes))

    def intervals(self, of_x: Callable[[np.ndarray], np.ndarray], probability: float) -> np.ndarray:
        """(scalar, end), for a function from `x` (point, P) to (point, scalar)."""

        def values(u: np.ndarray) -> np.ndarray:
            return of_x(unwrapped(self.curvature, u))

        reach = float(ndtri((1 + probability) / 2))
        lost = Scalars(self.curvature, values).reasons == UNIDENTIFIED
        c, ends = self.curvature, np.full((len(lost), 2), np.nan)
        inside, endless = values(c.u[None])[0], np.zeros(len(lost))
        regions, limits = [self] * len(lost), np.zeros(len(lost))
        if c.infinite:
            # A scalar that keeps pace with an infinite estimate has no end on that side,
            # and one that falls in proportion ends at zero.
            inner, here, outer = of_x(c.infinite.outward)
            keeps_pace = (outer - here) / (here - inner) > 0.5
            moved = ~np.isclose(here, inner, 1e-6, 1e-9)
            vanishes = np.isclose(outer * inner, here**2, 0.3, 0) & (outer / here < 0.7)
            endless = np.sign(here - inner) * ((keeps_pace | vanishes) & moved)
            limits = np.where(keeps_pace, np.copysign(np.inf, endless), 0)
            # For the others the infinite estimates stay put, which keeps the region round.
            plain = Region.of(self.objective, replace(c, infinite=None))
            regions = [self if own else plain for own in np.ravel(moved)]
            inside = np.where(moved, values(self.centre[None]), values(plain.centre[None]))[0]
        for at in np.flatnonzero(~lost).tolist():
            ends[at] = [
                limits[at]
                if side == endless[at]
                else regions[at].end(values, at, inside[at], side * reach)
                for side in (-1, 1)
            ]
        return ends

    @cached_property
    def noise(self) -> float:
        """In nats: how rough a numerical integral leaves the objective. No solver can do better."""
        x = self.objective.space.constrain(self.centre)
        return min(self.objective.marginal.integration_error(x), 0.01)

    def point(self, z: np.ndarray) -> np.ndarray:
        return self.objective.space.bounded(self.centre + z @ self.axes)

    def end(self, values: Callable, at: int, estimate: float, reach: float) -> float:
        """The end of one scalar's interval that is normally `reach` standard errors away."""
        sign, count = np.sign(reach), len(self.axes)
        fd_steps = 1e-4 * np.concatenate([np.zeros((1, count)), np.eye(count), -np.eye(count)])

        def scalar(z: np.ndarray) -> tuple[float, np.ndarray]:
            found = sign * (values(self.point(z + fd_steps))[:, at] - estimate)
            return found[0], np.nan_to_num(found[1 : count + 1] - found[count + 1 :]) / 2e-4

        direction = scalar(np.zeros(count))[1]
        if not (se := np.linalg.norm(direction)) > 1e-11 * abs(estimate):
            return estimate

        def loss(z: np.ndarray) -> tuple[float, np.ndarray]:
            # Far out it grows as a logarithm, so that a scale without an end cannot overflow.
            value, grad = (own / (10 * se) for own in scalar(z))
            return -20 * np.arcsinh(value), -20 * grad / np.hypot(1, value)

        # Hard constraints are stated to the solver, which would otherwise meet a cliff.
        objective = self.objective.with_prior(self.objective.prior.unlimited)
        edges, limits = Edges(self.objective, self.centre, self.axes), []
        if self.objective.prior.support.factors:
            units = np.linalg.norm(edges.normals(np.zeros(count)), axis=1)
            units[units == 0] = 1
            fun, jac = lambda z: edges.margins(z) / units, lambda z: (edges.normals(z).T / units).T
            limits.append({"type": "ineq", "fun": fun, "jac": jac})

        @lru_cache(1)
        def drop(key: bytes) -> tuple[float, np.ndarray]:
            u = self.point(np.frombuffer(key))[None]
            q, (value,), _ = objective.evaluate(objective.space.constrain(u))
            grad = np.nan_to_num(self.axes @ q(u).gradient[0], posinf=0, neginf=0)
            return np.fmin(self.top - value, 1e6), -grad

        ftol = 1e-9 if self.curvature.infinite else 1e-6  # Gains towards infinity are slow.
        # First from the Wald interval's end; then by short stages, which follow a curved ridge.
        for start, stages in ((1, [1]), (0.125, [0.25, 0.5, 0.75, 1])):
            z = direction / se * abs(reach) * start
            if start == 1 and not drop(z.tobytes())[0] < reach**2:
                z /= 2
            for level in (reach * np.array(stages)) ** 2 / 2:
                inside = {
                    "type": "ineq",
                    "fun": lambda z, level=level: level - drop(z.tobytes())[0],
                    "jac": lambda z: -drop(z.tobytes())[1],
                }
                found = scipy.optimize.minimize(
                    loss,
                    z,
                    jac=True,
                    method="SLSQP",
                    bounds=[(-FARTHEST, FARTHEST)] * count,
                    constraints=[inside, *limits],
                    callback=_stop_within(self.noise, z) if self.noise else None,
                    options={"ftol": ftol, "maxiter": 200},
                )
                z, room = found.x, level - drop(found.x.tobytes())[0]
            distance, slack = max(scalar(z)[0], 0), ON_CONTOUR + 2 * self.noise
            if room > -slack and distance > ENDLESS * (se + abs(estimate)):
                return sign * np.inf
            far_out = np.abs(z).max() > FARTHEST / 2
            if abs(room) < slack and found.nit < 200 and np.abs(z).max() < 0.999 * FARTHEST:
                return estimate + sign * distance
            if room > 0 and found.success and limits and edges.reached(z).any():
                return estimate + sign * distance
            if (room > 0 and found.success) or (room > -slack and far_out):
                # The objective never falls that far: the end is the scalar's own limit.
                far = np.fmax(
                    scalar(z + 1e5 * scalar(z)[1] / np.abs(scalar(z)[1]).max())[0], distance
                )
                limit = estimate + sign * (np.inf if far > 1e4 * (se + abs(estimate)) else far)
                return round(limit) if abs(limit - np.round(limit)) < 1e-6 * se else limit
        return np.nan


def _gentle(local: LocalObjective, axes: np.ndarray) -> np.ndarray:
    """The axes, shortened where the curvature is slight but grows fast on the way in."""
    for _ in range(12):
        if not (steep := ~(local.falls(axes)[1] < STEEP)).any():
            break
        axes[steep] /= 2
    return axes


def _stop_within(least: float, start: np.ndarray) -> Callable[[np.ndarray], None]:
    """A callback that ends a search at its first step of fewer standard errors."""
    last = start.copy()

    def callback(z: np.ndarray) -> None:
        if np.abs(z - last).max() < least:
            raise StopIteration
        last[:] = z

    return callback
