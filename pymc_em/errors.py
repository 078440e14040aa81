"""The errors and warnings that a fit can give."""


class UnsupportedModelError(ValueError):
    """The model has a structure that cannot be fitted correctly."""


class DegenerateFitError(ValueError):
    """No proper optimum was found: every start collapsed, emptied or duplicated a component."""


class ConvergenceWarning(UserWarning):
    """The fit stopped before it converged, so ``success`` is False."""


class CollapseWarning(UserWarning):
    """The fit is a proper optimum, but many starts collapsed, which says something of the data."""


class UncertaintyWarning(UserWarning):
    """Some parameters have no finite estimate or no standard error, or some replicates failed."""


class ModeWarning(UserWarning):
    """The chains missed a mode of comparable mass, or sit in a worse one than the fit."""
