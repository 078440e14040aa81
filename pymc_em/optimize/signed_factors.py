"""Let the diagonal of a Cholesky factor pass through zero.

A column of the factor may change its sign and leave the covariance as it was. So a diagonal entry
of zero is a boundary of the parametrisation alone, at which a logarithm hides the way up.
"""

from dataclasses import replace

import numpy as np

from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.information import measure_information
from pymc_em.optimize.local import LocalObjective
from pymc_em.optimize.solvers.quasi_newton import quasi_newton
from pymc_em.optimize.solvers.run import run_at

TOL, MOST_ITERATIONS = 1e-3, 60


class SignedSpace(ParameterSpace):
    """`space`, but the first coordinate of each of the `columns` is a signed diagonal entry."""

    def __init__(self, space: ParameterSpace, columns: list[np.ndarray]):
        kinds = space.layout.pack({name: own.scale for name, own in space.supports.items()})
        kinds[space.places[[column[0] for column in columns]]] = TransformKind.IDENTITY
        supports = {
            name: replace(own, scale=space.layout.value(kinds, name))
            for name, own in space.supports.items()
        }
        super().__init__(space.layout, supports, space.fixed)
        self.columns = columns

    def _signs(self, u: np.ndarray) -> np.ndarray:
        signs = np.ones(u.shape)
        for column in self.columns:
            signs[..., column] = np.where(u[..., column[:1]] < 0, -1, 1)
        return signs

    def constrain(self, u: np.ndarray) -> np.ndarray:
        return super().constrain(u * self._signs(u))

    def gradient(self, u: np.ndarray, x: np.ndarray, grad: np.ndarray) -> np.ndarray:
        return super().gradient(u, x, grad) * self._signs(u)


def through_zero(objective: EMObjective, u: np.ndarray, limits: np.ndarray) -> list[np.ndarray]:
    """Where quasi-Newton goes from `u`, if the `limits` hold a diagonal entry with others below."""
    space, columns = objective.space, []
    for entries in (entries for group in objective.triangles for entries in group):
        numbers = np.tril_indices(int(np.sqrt(2 * len(entries))))[1]
        columns += [entries[numbers == number] for number in range(numbers[-1])]
    if not (columns := [column for column in columns if limits[column[0]] < 0]):
        return []
    signed = objective.in_space(SignedSpace(space, columns))
    run = run_at(signed, signed.space.unconstrain(space.constrain(u)))
    free = np.flatnonzero(
        ~space.references(u) & ((limits == 0) | (signed.space.scale != space.scale))
    )
    axes = measure_information(LocalObjective(signed, run.u), free).basis
    quasi_newton(signed, run, axes, TOL, MOST_ITERATIONS)
    return [space.unconstrain(run.points[-1])]
