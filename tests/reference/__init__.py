"""Real data sets with known answers, and the models that they were fitted with."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from pymc.exceptions import ImputationWarning

import pymc_em
from tests.reference import models

DATA = Path(__file__).parents[2] / "data"
CASES = json.loads((Path(__file__).parent / "cases.json").read_text())


def names(family):
    return [name for name, case in CASES.items() if case["family"] == family]


def table(name):
    return pd.read_csv(DATA / CASES[name]["data"])


def model(name):
    with warnings.catch_warnings(action="ignore", category=ImputationWarning):
        return getattr(models, name)(table(name))


def optimum(name):
    return {key: np.asarray(value) for key, value in CASES[name]["params"].items()}


def em(name, **options):
    case = CASES[name]
    defaults = {
        "objective": "mle",
        "latent": [latent for latent in case["latent"] if latent != "y_unobserved"],
        "freq_weights": case["freq_weights"] and table(name)[case["freq_weights"]].to_numpy(),
    }
    return pymc_em.EM(model(name), **defaults | options)
