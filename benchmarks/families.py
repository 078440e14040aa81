"""`select` over mclust's 14 families with 1 to 4 components on iris, beside scikit-learn's four.

It exits with status 1 if a fit misses the likelihood or the count of parameters that mclust has.
"""

import sys
import warnings
from itertools import product
from pathlib import Path

import pandas as pd
import pymc as pm
from measuring import duration, in_turns, options, print_setting, table
from sklearn.mixture import GaussianMixture

import pymc_em
from pymc_em.ready_made.gaussian import ALIASES, FAMILIES

DATA = Path(__file__).parents[1] / "data"
IRIS = pd.read_csv(DATA / "iris.csv")
MCLUST = pd.read_csv(DATA / "iris_mclust.csv", index_col=["family", "k"])


def ours(families: list[str], sizes: range) -> pd.DataFrame:
    def build(candidate: tuple[str, int]) -> pm.Model:
        return pymc_em.gaussian_mixture(IRIS, candidate[1], candidate[0])

    how = {"objective": "mle", "executor": 1, "random_seed": 0, "progressbar": False}
    candidates = list(product(families, sizes))
    return pymc_em.select(build, candidates, **how).table.set_axis(MCLUST.loc[candidates].index)


def theirs(sizes: range) -> dict[tuple[str, int], float]:
    X = IRIS.to_numpy()
    return {
        (name, k): GaussianMixture(k, covariance_type=name, n_init=10, random_state=0).fit(X).bic(X)
        for name, k in product(ALIASES, sizes)
    }


def main() -> int:
    quick = options(__doc__).quick
    families, sizes = (["EII", "VVV"], range(1, 3)) if quick else (FAMILIES, range(1, 5))
    warnings.simplefilter("ignore")
    print_setting("scikit-learn")
    row = table("Package", "Models", "CPU time", "Ratio", "Best by BIC")
    sides = [lambda: theirs(sizes), lambda: ours(families, sizes)]
    peer, (seconds, fits) = in_turns(sides, 1 if quick else 3)
    both = {"scikit-learn, ten starts": peer, "pymc_em": (seconds, fits["bic"])}
    for name, (seconds, bic) in both.items():
        best = pd.Series(bic).idxmin()
        found = f"{best[0]}, {best[1]} components: {bic[best]:.1f}"
        row(name, len(bic), duration(seconds), f"{seconds / peer[0]:.1f}", found)

    gap = fits[MCLUST.columns] - MCLUST.loc[fits.index]
    reached = (gap["n_params"] == 0) & (gap["log_likelihood"] > -0.01) & fits["success"]
    higher = (gap["log_likelihood"] > 0.01).sum()
    print(f"\n{reached.sum()} of {len(fits)} reach mclust's likelihood, and {higher} pass it.")
    if not reached.all():
        print(fits[~reached].to_string())
    return int(not reached.all())


if __name__ == "__main__":
    sys.exit(main())
