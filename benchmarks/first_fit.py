"""Time the first fit in this process. `speed.py` runs it with empty caches.

Usage: first_fit.py {pymc_em,find_MAP} {w6,iris_full,earthquakes_hmm}. Prints the seconds by the
wall clock, which count the import of pymc_em, and the log-likelihood at the estimate.
"""

import sys
import time
import warnings
from pathlib import Path
from runpy import run_path

import pandas as pd
import pymc as pm
import workloads

ROOT = Path(__file__).parents[1]
DATA = {"iris_full": "iris.csv", "earthquakes_hmm": "earthquakes.csv"}


def build(case: str) -> pm.Model:
    if case == "w6":
        return workloads.w6().model
    models = run_path(str(ROOT / "tests/reference/models.py"))
    return models[case](pd.read_csv(ROOT / "data" / DATA[case]))


def main(method: str, case: str) -> None:
    model = build(case)
    began = time.perf_counter()
    if method == "find_MAP":
        with warnings.catch_warnings(action="ignore"):
            point = pm.find_MAP(model=model, progressbar=False)
        seconds = time.perf_counter() - began
    import pymc_em

    if method == "find_MAP":
        log_likelihood = pymc_em.EM(model).log_likelihood(point)
    else:
        idata = pymc_em.fit(model, random_seed=0, progressbar=False, executor=1)
        seconds = time.perf_counter() - began
        log_likelihood = idata.optimizer_result["log_likelihood"].item()
    print(seconds, log_likelihood)


if __name__ == "__main__":
    main(*sys.argv[1:])
