"""Arrays with the model's dims and coords, in a form that netCDF can hold."""

from collections.abc import Collection, Mapping, Sequence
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
    variable, coords = _with_dims(model, name, values, dims, lead)
    return xr.DataArray(variable, coords={dim: _index(model, dim, *own) for dim, own in coords})


def _with_dims(
    model: pm.Model, name: str, values: Any, dims: Dims, lead: Sequence[str]
) -> tuple[xr.Variable, list[tuple[str, tuple[str | None, int]]]]:
    """The array, and for each of its own dims the model's name for it and its length."""
    values = np.asarray(values)
    given = [*(dims or ())] + [None] * (values.ndim - len(lead))
    names, coords = [*lead], []
    for axis, (dim, length) in enumerate(zip(given, values.shape[len(lead) :])):
        own = unused(f"{name}_dim_{axis}", model.coords) if dim is None or dim in names else dim
        names.append(own)
        coords.append((own, (dim, length)))
    return xr.Variable(names, values), coords


def _index(model: pm.Model, own: str, dim: str | None, length: int) -> Any:
    labels = model.coords.get(dim)
    fits = labels is not None and len(labels) == length
    return coordinate(own, labels) if fits else pd.RangeIndex(length)


def coordinate(dim: str, labels: Sequence[Any]) -> xr.Variable:
    """The labels with their own types. Those that netCDF has no type for are saved as text."""
    if all(isinstance(label, str) for label in labels):
        return xr.Variable(dim, np.array(labels, str))
    index = pd.Index(list(labels), tupleize_cols=False)
    if isinstance(index.dtype, np.dtype) and index.dtype != object:
        return xr.Variable(dim, index.to_numpy())
    # NumPy's fixed-width text would take a tuple for a row of values.
    text = "T" if any(isinstance(label, tuple) for label in labels) else "U"
    objects = pd.Index(list(labels), object, tupleize_cols=False)
    return xr.Variable(dim, objects, encoding={"dtype": text})


def unused(name: str, taken: Collection[Any]) -> str:
    """The name, with as many trailing underscores as set it apart."""
    return unused(f"{name}_", taken) if name in taken else name


def as_dataset(arrays: Mapping[str, xr.DataArray], ours: Collection[str] = ()) -> xr.Dataset:
    """Names are unique in a Dataset: a variable gives way to `ours`, and a dim to a variable."""
    dims = {dim for array in arrays.values() for dim in array.dims}
    taken = {*arrays, *dims, *ours}
    moved = {dim: unused(str(dim), taken) for dim in dims & set(arrays) - set(ours)}
    if moved:
        arrays = {
            name: array.rename({dim: moved[dim] for dim in array.dims if dim in moved})
            for name, array in arrays.items()
        }
    return xr.Dataset({unused(n, taken) if n in ours else n: a for n, a in arrays.items()})


def by_model_dims(
    model: pm.Model, values: Mapping[str, Any], lead: Sequence[str] = (), **coords: np.ndarray
) -> xr.Dataset:
    """A Dataset of the model's variables, in the order of `values`. `coords` label `lead`."""
    dims = model.named_vars_to_dims
    found = {n: _with_dims(model, n, v, dims.get(n), lead) for n, v in values.items()}
    axes = {axis for _, own in found.values() for axis in own}
    if len(dict(axes)) < len(axes) or not values.keys().isdisjoint([*dict(axes), *lead]):
        arrays = {n: labelled(model, n, v, dims.get(n), lead) for n, v in values.items()}
        return as_dataset(arrays, lead).assign_coords(coords)
    # Without clashes, the variables can share each index. Aligning their own takes far longer.
    in_order = dict(axis for _, own in found.values() for axis in own)
    indexes = {dim: _index(model, dim, *own) for dim, own in in_order.items()}
    return xr.Dataset({name: variable for name, (variable, _) in found.items()}, indexes | coords)


def with_ours(dataset: xr.Dataset, ours: Mapping[str, Any]) -> xr.Dataset:
    """The Dataset with some more variables, to which the model's own names give way."""
    taken = {*dataset.variables, *dataset.dims}
    clashes = {name: unused(name, taken) for name in ours if name in taken}
    return (dataset.rename(clashes) if clashes else dataset).assign(ours)
