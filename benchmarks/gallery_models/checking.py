"""The verdict on one fit.

| Verdict | When |
|---|---|
| right | Every estimate is within the tolerance, or a due refusal or failure names the variable |
| wrong | The fit reports success, and is not right |
| refused | It raises one of the package's errors, where there is an answer or without the name |
| crashed | It raises any other error |
| not converged | Its `success` is false, where there is an answer or without the name |
"""

import re
import traceback
from pathlib import Path

import numpy as np
import xarray as xr

import pymc_em

from .oracle import Case, Refusal, flatten

# In standard errors of the answer. The second is for Monte Carlo on either side, and adds three
# times the largest error at which a sampled fit may stop.
TOLERANCE, MONTE_CARLO_TOLERANCE = 0.05, 0.35
MOST_SHORT = 1e-3
"""In nats below the optimum that SciPy finds, unless either side is Monte Carlo."""


def attempt(case: Case | Refusal) -> xr.DataTree | Exception:
    try:
        return pymc_em.fit(case.model, random_seed=0, progressbar=False)
    except Exception as error:
        return error


def _is_due(case: Case | Refusal, message: str) -> bool:
    """Whether the model has no answer, and the message names a variable at fault."""
    names = case.names if isinstance(case, Refusal) else []
    return any(re.search(rf"\b{re.escape(name)}\b", message) for name in names)


def judge(case: Case | Refusal, outcome: xr.DataTree | Exception) -> tuple[str, str]:
    """The verdict on what `attempt` returned, and the grounds for it."""
    if isinstance(outcome, pymc_em.UnsupportedModelError | pymc_em.DegenerateFitError):
        if _is_due(case, str(outcome)):
            return "right", "refused, as it should be"
        return "refused", str(outcome)[:300]
    if isinstance(outcome, Exception):
        frame = traceback.extract_tb(outcome.__traceback__)[-1]
        return "crashed", f"{outcome!r:.200} at {Path(frame.filename).name}:{frame.lineno}"
    message = outcome.optimizer_result["message"].item()[:300]
    if not outcome.optimizer_result["success"].item():
        if _is_due(case, message):
            return "right", "failed, as it should"
        return "not converged", message
    if isinstance(case, Refusal):
        return "wrong", f"should be refused, but: {message}"
    if absent := [name for name in case.start if name not in outcome.get("posterior", {})]:
        return "wrong", f"no estimate of {', '.join(absent)}"

    estimate = [outcome.posterior[name].values[0, 0] for name in case.start]
    mode, errors = case.solve()
    ours, theirs = (flatten(case.identified(*values)) for values in (estimate, mode))
    # The floor is for entries that cannot vary, such as a correlation matrix's diagonal.
    distances = np.abs(ours - theirs) / np.maximum(errors, 1e-6)
    worst = np.argmax(distances)
    sampled = case.monte_carlo or "mcse" in outcome.children
    short = case.log_posterior(mode) - case.log_posterior(estimate)
    grounds = f"{distances[worst]:.3f} se, {short:.1g} nats short" + " (Monte Carlo)" * sampled
    close = distances[worst] <= TOLERANCE and short < MOST_SHORT
    if distances[worst] <= MONTE_CARLO_TOLERANCE if sampled else close:
        return "right", grounds
    difference = f"value {worst} is {ours[worst]:.4g} for {theirs[worst]:.4g}"
    return "wrong", f"{grounds}: {difference}. {message}"
