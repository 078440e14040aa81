"""Choose among a point's relabellings: by the priors, in a fixed order, or to match another."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np
import scipy  # It loads `optimize`, which is slow to import, on first use.

from pymc_em.model.types.space import ParameterSpace, TransformKind, shortest_turn
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.labels.labelling import Labelling
from pymc_em.optimize.labels.relabelling import Relabelling, Symmetry

_sort_keys: WeakKeyDictionary[Symmetry, tuple] = WeakKeyDictionary()
"""The coordinates (key, state) to sort by, the first key last; what ties in each; the sign."""


def favoured(labelling: Labelling, u: np.ndarray) -> np.ndarray:
    """`u` sorted unless the prior objects, and then swapped for as long as the prior gains."""
    objective, space, swaps = labelling.objective, labelling.objective.space, []

    def gains(points: list[np.ndarray]) -> np.ndarray:
        now, *logps = np.fmax(objective.prior(space.constrain(np.stack([u, *points])))[0], -1e300)
        return (np.array(logps) - now) / max(abs(now), 1)

    for symmetry, unsettled in _in_turn(labelling):
        candidate = symmetry.to_order(_sorted_order(objective, symmetry, unsettled, u))(u)
        if (ordered := _is_ordered(space, symmetry)) or gains([candidate])[0] >= -1e-9:
            u = candidate
        swaps += symmetry.swaps if objective.prior.factors and not ordered else []
    while swaps and (found := gains([swap(u) for swap in swaps])).max() > 1e-9:
        u = swaps[found.argmax()](u)
    return u


def usual_order(labelling: Labelling, u: np.ndarray) -> Iterator[tuple[np.ndarray, Relabelling]]:
    """The maps that, in turn, sort the states that can trade places with no change of objective.

    Each comes with the rows of `u` that it is for.
    """
    u = u.copy()
    for symmetry, unsettled in _in_turn(labelling):
        for alike in symmetry.alike_under_prior(labelling.objective, u):
            orders = _sorted_order(labelling.objective, alike, unsettled, u)
            for order in set(map(tuple, orders.tolist())) - {tuple(range(orders.shape[1]))}:
                rows, relabelling = (orders == order).all(1), alike.to_order(order)
                yield rows, relabelling
                u[rows] = relabelling(u[rows])


def _in_turn(labelling: Labelling) -> Iterator[tuple[Symmetry, np.ndarray]]:
    """Each symmetry, with the coordinates that later ones still move, and that cannot be its key.

    One comes late if others move all that its states own, as a class of groups has only the shares
    of its rows' classes.
    """
    space = labelling.objective.space
    moved = {own: np.zeros(space.size, int) for own in labelling.symmetries}
    for symmetry, flags in moved.items():
        flags[symmetry.coordinates] = flags[symmetry.with_first[0].mixed] = 1
    left = sum(moved.values(), np.zeros(space.size, int))

    def is_late(symmetry: Symmetry) -> bool:
        return bool((left > 1)[symmetry.component_set.own[symmetry.states[0], space.places]].all())

    for symmetry in sorted(moved, key=is_late):
        yield symmetry, (left := left - moved[symmetry]) > 0


def _directions(space: ParameterSpace) -> np.ndarray:
    """1 or -1 at each position in `x` that must rise or fall, and 0 elsewhere."""
    parameters = space.layout.parameters.items()
    return space.layout.pack({n: np.full(p.shape, space.supports[n].order) for n, p in parameters})


def _is_ordered(space: ParameterSpace, symmetry: Symmetry) -> bool:
    component_set = symmetry.component_set
    return bool(_directions(space)[component_set.own.any(0) | component_set.weights].any())


def _places(space: ParameterSpace, symmetry: Symmetry) -> np.ndarray:
    """The symmetry's coordinates. Two states own every pair of them, so say which is whose."""
    at = symmetry.coordinates
    own = symmetry.component_set.own[symmetry.states[0], space.places]
    return at[:, own[at[0]] | (~own[at[1]] & (at[0] < at[1]))] if len(at) == 2 else at


def _sorted_order(
    objective: EMObjective, symmetry: Symmetry, unsettled: np.ndarray, u: np.ndarray
) -> np.ndarray:
    """By a parameter that must be ordered, else by the first location, else by the first of any.

    Values that differ only by where a climb happened to stop are tied, and the next key decides.
    """
    space = objective.space
    if symmetry not in _sort_keys:
        at = _places(space, symmetry)
        direction = _directions(space)[space.places[at[0]]]
        own = symmetry.component_set.own[symmetry.states[0], space.places[at[0]]]
        is_location = space.scale[at[0]] == TransformKind.IDENTITY
        ranking = np.lexsort((~is_location, ~own, unsettled[at[0]], direction == 0))
        at, direction = at[:, ranking[::-1]].T, direction[ranking[::-1], None]
        tie = objective.m_step.resolution(objective.pooled)[at].max(1, keepdims=True)
        _sort_keys[symmetry] = at, tie * (direction == 0), direction[-1, 0] or 1
    at, tie, sign = _sort_keys[symmetry]
    x = space.constrain(u)[..., space.places]
    values = np.where(space.unitless, np.sign(space.span) * u, x)
    keys = sign * np.where(space.probabilities, space.fractions(u), values)[..., at]
    order = keys.argsort(-1)
    rising = np.take_along_axis(keys, order, -1)
    ranks = (np.diff(rising, prepend=rising[..., :1]) > tie).cumsum(-1)
    return np.lexsort(np.take_along_axis(ranks, order.argsort(-1), -1).swapaxes(0, -2))


def align(
    labelling: Labelling, x: np.ndarray, reference: np.ndarray
) -> tuple[np.ndarray, list[tuple[Symmetry, np.ndarray]]]:
    """Each row of `x` in the label order of `reference`, as far as that keeps the objective.

    Each component goes where it costs least under the quadratic approximation to the reference's Q,
    so the match does not depend on the parameters' units, nor on the other points. Also returns,
    for each symmetry, (point, state): which state was moved to each place.
    """
    objective, space, orders = labelling.objective, labelling.objective.space, []
    x, target = x.copy(), space.unconstrain(reference)
    jitter = np.random.default_rng(0).uniform(0.1, 0.5, (3, space.size))
    centre = space.unconstrain(objective.model_graph.typical)
    trials = centre + jitter * np.where(space.scale == TransformKind.IDENTITY, abs(centre) + 1, 1)
    trials = np.vstack([trials, objective.off_boundary(target)])
    for symmetry in labelling.symmetries:
        if not _is_ordered(space, symmetry):
            for alike in symmetry.alike_under_prior(objective, trials):
                orders.append((alike, _matching(objective, alike, space.unconstrain(x), target)))
                distinct, numbers = np.unique(orders[-1][1], axis=0, return_inverse=True)
                for number, order in enumerate(distinct):
                    x[numbers == number] = alike.to_order(order).of_values(
                        space, x[numbers == number]
                    )
    return x, orders


def _matching(
    objective: EMObjective, symmetry: Symmetry, u: np.ndarray, reference: np.ndarray
) -> np.ndarray:
    space, at = objective.space, _places(objective.space, symmetry)
    values, targets = _stabilised(space, u)[:, at], _stabilised(space, reference)[at]
    costs = np.empty((len(u), len(at), len(at)))
    for place, metric in enumerate(_information(objective, at, reference)):
        gaps = values - targets[place]
        gaps = np.where(space.circular[at], shortest_turn(gaps), gaps)
        costs[:, place] = (gaps @ metric * gaps).sum(-1)
    costs = np.nan_to_num(costs, posinf=1e300)
    return np.array([scipy.optimize.linear_sum_assignment(cost)[1] for cost in costs])


def _stabilised(space: ParameterSpace, u: np.ndarray) -> np.ndarray:
    """Probabilities on the scale where their information is the same everywhere, 0 and 1 too."""
    fractions = space.fractions(u)
    angles = np.where(space.scale == TransformKind.LOGIT, np.arcsin(fractions**0.5), fractions**0.5)
    return np.where(space.probabilities, angles, u)


def _information(objective: EMObjective, at: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """(state, coordinate, coordinate): the complete data's information about `_stabilised`."""
    space, u = objective.space, objective.off_boundary(reference)
    evaluation = objective.marginal.evaluate(space.constrain(u[None]))
    plain = space.scale[at] == TransformKind.IDENTITY
    steps = 1e-5 * np.where(plain, np.ptp(u[at], axis=0) + 1e-3 * np.abs(u[at]) + 1e-30, 1)

    def grad(sign: int, column: int) -> np.ndarray:
        moved = u[None].copy()
        moved[0, at[:, column]] += sign * steps[:, column]  # In all states at once: Q separates.
        x = space.constrain(moved)
        return space.gradient(moved, x, evaluation.q(x)[1])[0, at]

    bends = np.stack([grad(-1, c) - grad(1, c) for c in range(at.shape[1])], -1)
    p, scale = space.fractions(u)[at], space.scale[at]
    rates = np.select(
        [scale == TransformKind.LOGIT, scale == TransformKind.SIMPLEX],
        [(p * (1 - p)) ** 0.5 / 2, p**0.5 / 2],
        1.0,
    )
    matrix = np.nan_to_num(bends / (2 * steps * rates)[:, None] / rates[:, :, None])
    return (matrix + matrix.mT) / 2
