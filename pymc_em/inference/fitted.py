"""A result joined again with the model that it came from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.em import EM
from pymc_em.results.stored import store_target, stored_point, stored_target
from pymc_em.settings import Effort

ModelLike = pm.Model | EM | None


@dataclass(frozen=True, eq=False)
class Fitted:
    """A fit, with an analysis of its model under the settings that it was fitted with."""

    idata: xr.DataTree
    em: EM
    analysis: Analysis
    x: np.ndarray
    """The estimate."""

    @property
    def hard(self) -> bool:
        return self.idata["fit_settings"].attrs["assignment"] == "hard"

    def check_data(self) -> None:
        """Refuse a model under which the estimate has another likelihood than the fit found."""
        then = float(self.idata["optimizer_result"]["log_likelihood"])
        now = float(self.analysis.e_step.expect(self.x[None]).log_likelihood[0])
        if not np.isclose(now, then, rtol=1e-7, atol=1e-3):
            raise ValueError(
                f"The estimate has a log-likelihood of {now:.3f} under this model, but {then:.3f} "
                "in the fit, so the model or its data have changed. Pass the model with the data "
                "that it was fitted to, or fit again."
            )


def resolve(idata: xr.DataTree, model: ModelLike = None, **changes: Any) -> Fitted:
    """Join a result with `model`. `changes` replace stored settings, such as the objective."""
    em = matching_em(idata, model, **changes)
    point, parameters = stored_point(idata), em.analysis.layout.parameters
    for name, parameter in parameters.items():
        if name not in point or point[name].shape != parameter.shape:
            raise ValueError(
                f"The result has no '{name}' of shape {parameter.shape}, so it is not a fit of "
                "this model."
            )
    return Fitted(idata, em, em.analysis, em.analysis.layout.pack(point))


def matching_em(idata: xr.DataTree, model: ModelLike = None, **changes: Any) -> EM:
    """An `EM` with the result's settings: `model` itself, if it is one that has them."""
    settings = vars(stored_target(idata)) | changes
    if not isinstance(model, EM):
        return EM(model, **settings)
    stored, own = idata["fit_settings"], store_target(model.analysis, Effort())
    same = (
        all(getattr(model.target, name) == settings[name] for name in ("objective", "e_step"))
        and own.attrs["latent"] == stored.attrs["latent"]
        and own.attrs["fixed"] == (stored.attrs["fixed"] if settings["fixed"] else "{}")
        and np.array_equal(model.target.freq_weights, settings["freq_weights"])
    )
    return model if same else EM(model.model, **settings)
