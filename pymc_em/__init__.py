"""Expectation-maximisation for any PyMC model."""

from pymc_em.em import EM, fit
from pymc_em.errors import (
    CollapseWarning,
    ConvergenceWarning,
    DegenerateFitError,
    UnsupportedModelError,
)

__all__ = [
    "EM",
    "CollapseWarning",
    "ConvergenceWarning",
    "DegenerateFitError",
    "UnsupportedModelError",
    "fit",
]
