"""Arrays with the model's dims and coords, in a form that netCDF can hold."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

Dims = Sequence[str | None] | None


def labelled(
    model: pm.Model, name: str, values: Any, dims: Dims, lead: Sequence[str] = ()
) -> xr.DataArray:
    """`values` with the axes `lead` and then `dims`; unnamed ones are named as ArviZ names them."""
    values = np.asarray(values)
    given = [*(dims or ())] + [None] * (values.ndim - len(lead))
    names, coords = [*lead], {}
    for axis, length in enumerate(values.shape[len(lead) :]):
        dim = given[axis]
        names.append(f"{name}_dim_{axis}" if dim is None or dim in names else dim)
        labels = model.coords.get(dim)
        fits = labels is not None and len(labels) == length
        coords[names[-1]] = _storable(labels) if fits else pd.RangeIndex(length)
    return xr.DataArray(values, dims=names, coords=coords)


def _storable(labels: Sequence[Any]) -> np.ndarray:
    index = pd.Index(list(labels), tupleize_cols=False)
    plain = isinstance(index.dtype, np.dtype) and index.dtype != object
    return index.to_numpy() if plain else np.array([str(label) for label in labels])


def by_model_dims(
    model: pm.Model, values: Mapping[str, Any], lead: Sequence[str] = ()
) -> xr.Dataset:
    """A Dataset of the model's variables."""
    dims = model.named_vars_to_dims
    return xr.Dataset({n: labelled(model, n, v, dims.get(n), lead) for n, v in values.items()})
