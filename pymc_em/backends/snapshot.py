"""The state of a solver as plain arrays, to save in a file or to send to a worker."""

from collections.abc import Callable

import numpy as np

from pymc_em.optimize.solvers.em import AcceleratedEM
from pymc_em.optimize.solvers.run import Run, Status

Snapshot = dict[str, np.ndarray]
_PATHS = ("points", "log_likelihoods", "objectives", "passes")
_REALS = ("u", "grad", "value", "em_step", "move", "gain", "left", "left_before", "stretch")
_COUNTS = ("tries", "escapes", "n_iter", "n_failed", "ended", "idle", "plain_until")


def _by_start(solver: AcceleratedEM) -> dict[str, np.ndarray]:
    """Views of the solver's own arrays, with the starts on their first axis."""
    arrays = {name: getattr(solver, name) for name in (*_REALS, *_COUNTS, "hessians")}
    secants = solver.secants
    return arrays | {name: getattr(secants, name) for name in ("pairs", "curvatures", "n_learnt")}


def snapshot(solver: AcceleratedEM, starts: np.ndarray) -> Snapshot:
    """All that these starts need to go on."""
    runs = [solver.runs[start] for start in starts]
    paths = {name: np.array([v for run in runs for v in getattr(run, name)]) for name in _PATHS}
    by_run = {
        "path_lengths": np.array([len(run.points) for run in runs]),
        "n_passes": np.array([run.n_passes for run in runs]),
        "states": np.array([run.status for run in runs]),
    }
    return {name: array[starts] for name, array in _by_start(solver).items()} | paths | by_run


def restore(
    solver: AcceleratedEM,
    starts: np.ndarray,
    saved: Snapshot,
    observe: Callable[[Run], None] = lambda run: None,
) -> None:
    """Bring the starts up to the first of those `saved`, and observe each iteration that is new."""
    for name, array in _by_start(solver).items():
        array[starts] = saved[name][: len(starts)]
    ends = np.cumsum(saved["path_lengths"])
    for number, start in enumerate(starts):
        run, length = solver.runs[start], saved["path_lengths"][number]
        if length:
            run.u, run.grad = solver.u[start].copy(), solver.grad[start].copy()
        for at in range(ends[number] - length + len(run.points), ends[number]):
            run.n_passes = int(saved["passes"][at])
            run.record(saved["points"][at], saved["log_likelihoods"][at], saved["objectives"][at])
            observe(run)
        run.n_passes, run.status = int(saved["n_passes"][number]), Status(saved["states"][number])
