"""Count the ways to rotate factor loadings without changing the likelihood."""

from collections.abc import Callable, Iterator
from itertools import combinations

import numpy as np

from pymc_em.model.types.space import Layout, TransformKind
from pymc_em.optimize.em_objective import EMObjective

LEVEL = 1e-4
"""The score along a rotation is below this share of its terms, even under quadrature."""


def count_rotations(objective: EMObjective, point: Callable[[], np.ndarray]) -> int:
    """How many rotations leave the likelihood and the fixed values as they are, around a point.

    That may be costly to find, so it is asked for only if there are loadings.
    """
    space, layout = objective.space, objective.space.layout
    matrices = [
        name
        for name, parameter in layout.parameters.items()
        if len(parameter.shape) > 1 and (space.supports[name].scale == TransformKind.IDENTITY).all()
    ]
    most = max(len(term.effects) for term in objective.problem.terms)
    most = most or max((min(layout.parameters[name].shape) for name in matrices), default=0)
    planes = [plane for size in range(2, most + 1) for plane in _planes(layout, matrices, size)]
    if not planes:
        return 0
    x = space.constrain(point())
    turns = [(np.r_[a, b], np.r_[x[b], -x[a]]) for a, b in planes]
    score = objective.marginal.evaluate(x[None]).score()[0]
    level = [
        (at, move)
        for at, move in turns
        if abs(score[at] @ move) < LEVEL * abs(score[at]) @ abs(move)
    ]
    moves = np.zeros((len(level), layout.size))
    for row, (at, move) in zip(moves, level):
        row[at] = move
    moves /= np.maximum(np.abs(moves).max(0, initial=0), 1e-300)
    return _rank(moves) - _rank(moves[:, ~np.isnan(space.fixed)])


def _rank(matrix: np.ndarray) -> int:
    return int(np.linalg.matrix_rank(matrix, 1e-9)) if matrix.size else 0


def _planes(layout: Layout, names: list[str], size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The places in `x` of each two columns of any loadings on `size` factors."""
    sets, shared, places_of = [], [], layout.places
    for name in names:
        places = places_of[name]
        for axis in np.flatnonzero(np.equal(places.shape, size)):
            by_factor = np.moveaxis(places, axis, 0)
            shared.append(by_factor.reshape(size, -1))
            # Each component of a mixture may turn by itself.
            for other in range(1, places.ndim) if places.ndim > 2 else ():
                sets += [part.reshape(size, -1) for part in np.moveaxis(by_factor, other, 0)]
    if len(names) > 1 and len(shared) > 1:  # Several responses may load on the same factors.
        sets.append(np.hstack(shared))
    for places in sets + shared:
        yield from combinations(places, 2)
