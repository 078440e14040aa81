"""Recognise, for many data sets at once, end points that need no closer look.

Each test is sufficient and not necessary: with a wide margin, what passes it would pass the
diagnosis or the certificate. Everything else goes to those.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_em.estep.contract import Stack, StackedFit
from pymc_em.model.types.space import TransformKind
from pymc_em.mstep.newton import FD_STEP_IN_SE
from pymc_em.mstep.penalized_q import finite
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.degeneracy.collapse import chance_gain, narrow_width
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.optimize.solvers import boundary
from pymc_em.optimize.solvers.run import Run, Status
from pymc_em.optimize.thresholds import CERTIFIED, DUPLICATE, NARROW
from pymc_em.settings import SearchOptions

LEAST_ROWS = 2.0
LEAST_GAIN = 10.0
"""In nats for each parameter: what a narrow component must add to be real beyond doubt."""
INTERIOR = 7e-3
"""The least distance of a probability from its bounds."""
STEP = 1e-4
"""In standard errors."""
LEAST_EIGENVALUE = 1e-4
"""Of the information, once it has ones on its diagonal."""


def _at(context: SearchContext, stack: Stack, which: np.ndarray) -> EMObjective:
    return replace(context.full, marginal=stack.at(which))


def are_proper(
    context: SearchContext, stack: Stack, which: np.ndarray, runs: Sequence[Run]
) -> np.ndarray:
    """Whether each converged run plainly has no fault, on data set `which`."""
    objective, space = _at(context, stack, which), context.full.space
    problem = objective.problem
    others = (
        [t for t in problem.terms if t.kind != "data" and t.name != problem.labels[0].name]
        if problem.labels
        else []
    )
    if len(problem.labels) > 1 or others or context.has_sparse_prior:
        return np.zeros(len(runs), bool)
    u, grad, x = (np.array(own) for own in zip(*((r.u, r.grad, r.points[-1]) for r in runs)))
    proper = (
        np.abs(grad[:, space.scale != TransformKind.IDENTITY]) < 0.1 * objective.weight_scale
    ).all(1)
    if objective.prior.factors:  # Away from any pole.
        proper &= (boundary.distance(space, u) > 1e-8).all(1) & (np.abs(u) < 100)[
            :, space.unitless
        ].all(1)
        pull, logs = space.gradient(u, x, objective.prior(x)[1]), space.where[TransformKind.LOG]
        proper &= (np.abs(grad - pull) >= 1e-3 * np.abs(pull))[:, logs].all(1)
    shaken = space.constrain(u * (1 + 1e-11 * np.cos(np.arange(space.size))))
    proper &= np.abs(objective.evaluate(shaken).value - objective.evaluate(x).value) < 1e-5
    n_own = max((own.own.sum(1).max() for own in context.component_sets), default=0)
    apart: np.ndarray | float = 0.0
    for fit in stack.fits(x, which):
        if fit.term.response is None or len(fit.term.labels) > 1:
            return np.zeros(len(runs), bool)
        if fit.term.n_nodes > 1:
            proper &= _are_filled(fit, n_own)
            apart = np.fmax(apart, _mean_square_gaps(fit))
    if problem.labels:
        proper &= np.all(np.atleast_2d(apart) > (5 * DUPLICATE) ** 2, -1)
    return proper


def _are_filled(fit: StackedFit, n_own: int) -> np.ndarray:
    """Whether every node has rows, and is either broad or far more than a chance peak."""
    term, shares, mass = fit.term, fit.shares, fit.shares.sum(-1)
    sound = mass > LEAST_ROWS
    if term.continuous and term.response is not None:
        n_cells = len(term.response)
        needed = max(term.draw_size + 1, n_own / n_cells)
        gain = -(np.log(np.maximum(1 - shares, NARROW)) + shares).sum(-1)
        spread = -np.vecdot(shares, fit.table) / mass
        broad = spread - spread.max(1, keepdims=True) > np.log(1.5 * narrow_width(needed - 1))
        sound &= (gain > chance_gain(LEAST_GAIN * needed, n_own)) | broad & (n_cells == 1)
    return sound.all(1)


def _mean_square_gaps(fit: StackedFit) -> np.ndarray:
    """(point, pair of nodes): between their log-densities, over the rows that they hold."""
    a, b = np.triu_indices(fit.term.n_nodes, 1)
    mass = fit.shares[:, a] + fit.shares[:, b]
    return np.vecdot(mass, (fit.table[:, a] - fit.table[:, b]) ** 2) / mass.sum(-1)


def certify_regular(
    context: SearchContext,
    stack: Stack,
    which: np.ndarray,
    runs: Sequence[Run],
    options: SearchOptions,
) -> np.ndarray:
    """Whether each converged run is at an interior optimum that is nearly quadratic around it."""
    space, passed = context.full.space, np.zeros(len(runs), bool)
    if options.hard or context.full.may_kink or not space.size:
        return passed
    u, grad = np.array([run.u for run in runs]), np.array([run.grad for run in runs])
    inside = np.flatnonzero((boundary.distance(space, u) > INTERIOR).all(1))
    size = max(min(context.full.batch_size, 4096) // (space.size + 2), 1)
    for first in range(0, len(inside), size):
        at = inside[first : first + size]
        passed[at], weak = _are_regular(context, stack, which[at], u[at], grad[at], options.tol)
        for number, n_weak in zip(at, weak):
            if passed[number]:
                run = runs[number]
                run.limits, run.n_weak = np.zeros(space.size), int(n_weak)
                run.is_regular = not n_weak
    return passed


def _are_regular(
    context: SearchContext,
    stack: Stack,
    which: np.ndarray,
    u: np.ndarray,
    grad: np.ndarray,
    tol: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Also returns how many directions owe much of their curvature to the prior."""
    whole, space, (count, size) = context.full, context.full.space, u.shape
    errors = whole.m_step.newton.fd_steps / FD_STEP_IN_SE if whole.m_step.newton else 0.1 * abs(u)
    steps = (u + np.maximum(STEP * np.where(space.unitless, 0.1, errors), 1e-9 * np.abs(u))) - u
    moves = np.concatenate([np.zeros((count, 1, size)), steps[:, None] * np.eye(size)], 1)
    points = (u[:, None] + moves).reshape(-1, size)
    q, values, _ = _at(context, stack, which.repeat(size + 1)).evaluate(
        x := space.constrain(points)
    )

    def information(grads: np.ndarray) -> np.ndarray:
        grads = grads.reshape(count, size + 1, size) / whole.weight_scale
        return (grads[:, :1] - grads[:, 1:]) / steps[..., None] * free[..., None] * free[:, None]

    free = ~space.references(u)
    matrix = whole_matrix = information(q(points).gradient)
    diagonal = np.einsum("...ii->...i", matrix)
    lengths = steps * np.sqrt(diagonal)
    regular = (~free | (lengths > STEP / 300) & (lengths < STEP * 300)).all(1)
    regular &= np.isfinite(matrix).all((1, 2))
    unit = finite(diagonal**-0.5)
    matrix = finite(matrix * unit[..., None] * unit[:, None]) + ~free[:, None] * np.eye(size)
    curvatures, vectors = np.linalg.eigh((matrix + matrix.mT) / 2)
    noise = np.abs(matrix - matrix.mT).max((1, 2))
    regular &= curvatures[:, 0] > np.maximum(LEAST_EIGENVALUE, 10 * noise)
    axes = finite(vectors.mT / np.sqrt(curvatures)[..., None]) * unit[:, None]
    decrement = (np.matvec(axes, grad / whole.weight_scale) ** 2).sum(1) / 2
    regular &= decrement < max(2 * tol, CERTIFIED)
    regular &= (np.linalg.norm(axes, axis=1)[:, space.scale != TransformKind.IDENTITY] < 10).all(1)
    # An estimate on its way to infinity passes all of that, but is far from quadratic.
    move = 0.1 * np.cos(np.arange(size)) @ axes / np.linalg.norm(np.cos(np.arange(size)))
    sides = space.constrain(space.bounded(np.stack([u - move, u + move], 1).reshape(-1, size)))
    around = _at(context, stack, which.repeat(2)).evaluate(sides).value.reshape(-1, 2)
    falls = (values[:: size + 1] - around.mean(1)) / whole.weight_scale
    regular &= np.abs(2 * falls / np.vecdot(move, np.matvec(whole_matrix, move)) - 1) < 0.2
    if not whole.prior.factors:
        return regular, np.zeros(count)
    by_prior = information(space.gradient(points, x, whole.prior(x)[1]))
    return regular, (np.linalg.eigvalsh(finite(axes @ by_prior @ axes.mT)) > 0.2).sum(1)


def has_converged(run: Run) -> bool:
    """Whether the tests above apply to the run."""
    return run.status == Status.CONVERGED and bool(run.u.size)
