"""The values at which to try one coordinate."""

import numpy as np

from pymc_em.model.properties.coordinates import find_log_scales
from pymc_em.model.properties.smoothness import compared_data, coordinates_of
from pymc_em.model.types.space import ParameterSpace, TransformKind
from pymc_em.optimize.em_objective import EMObjective

MOST_COORDINATES = 40
GRID = 200
CLEARANCE = 1e-11
"""A bound stays this far from a row, so that rounding does not put the row outside it."""


def scanned(space: ParameterSpace, names: frozenset[str]) -> np.ndarray:
    """The coordinates of these parameters; none if they are too many to scan."""
    coordinates = coordinates_of(space, names)
    return coordinates if len(coordinates) <= MOST_COORDINATES else coordinates[:0]


def on_grid(objective: EMObjective, u: np.ndarray, coordinate: int, size: int) -> np.ndarray:
    """Rising values of the coordinate, across its likely range and with its present one."""
    space, here = objective.space, u[coordinate]
    typical = space.unconstrain(objective.model_graph.typical)[coordinate]
    even = (np.arange(size) + 0.5) / size
    match space.scale[coordinate]:
        case TransformKind.LOGIT:
            values = np.log(even / (1 - even))
        case TransformKind.IDENTITY:
            values = (2 * even - 1) * 3 * (max(abs(here), abs(typical)) or 1)
        case _:
            values = max(here, typical) + 2 + np.log(even)
    return np.union1d(values, here)


def at_data(objective: EMObjective, u: np.ndarray, coordinate: int, count: int) -> np.ndarray:
    """The values that put the parameter just either side of some data, the extremes among them."""
    space = objective.space
    if space.scale[coordinate] == TransformKind.OTHER:
        return u[[coordinate]]
    names = [name for name, block in space.blocks.items() if block.start <= coordinate < block.stop]
    columns = [c[np.isfinite(c)] for c in compared_data(objective.problem.terms, names)]
    columns = [np.unique(c).astype(float) for c in columns if c.size]
    if not columns:
        return u[[coordinate]]
    data = np.concatenate([c[np.linspace(0, len(c) - 1, count).astype(int)] for c in columns])
    data = np.unique([data + side * CLEARANCE * np.abs(data) for side in (-1, 1)])
    is_plain = space.scale[coordinate] == TransformKind.IDENTITY
    if is_plain and find_log_scales(space, objective.problem.terms)[coordinate]:
        data = np.log(data[data > 0])
    x = np.repeat(space.constrain(u)[None], len(data), 0)
    x[:, space.places[coordinate]] = data
    values = space.unconstrain(x)[:, coordinate]
    return values[np.isfinite(values)]


def along(u: np.ndarray, coordinate: int, values: np.ndarray) -> np.ndarray:
    """`u` with the coordinate at each value."""
    points = np.repeat(u[None], len(values), 0)
    points[:, coordinate] = values
    return points
