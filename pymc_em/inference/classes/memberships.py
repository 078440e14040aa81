"""A label's posterior probabilities, read from a result alone."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from scipy.special import entr

from pymc_em.results.stored import stored_lengths


@dataclass(frozen=True, eq=False)
class Memberships:
    """The probability of each state, for each element of a label."""

    probs: xr.DataArray
    """With the states on the last axis."""
    units: np.ndarray
    """The row or sequence of each element, in flat order."""
    weights: np.ndarray
    """The frequency weight of each element; NaN if the units are not those of this label."""

    @classmethod
    def of(cls, idata: xr.DataTree, name: str) -> "Memberships":
        latents = idata["latent_posterior"]
        probs = latents.to_dataset()[f"{name}_probs"]
        shape, size = probs.shape[:-1], probs[..., 0].size
        lengths = stored_lengths(idata, name)
        if lengths is None:
            is_chain = f"{name}_filtered" in latents
            lengths = np.full(size // shape[-1], shape[-1]) if is_chain else np.ones(size, int)
        units, given = np.repeat(np.arange(len(lengths)), lengths), idata["fit_settings"]
        if "freq_weights" not in given:
            return cls(probs, units, np.ones(size))
        weights = given["freq_weights"].data.ravel()
        if len(weights) not in (len(lengths), *shape[:1]):
            return cls(probs, units, np.full(size, np.nan))
        if len(weights) != len(lengths):
            units = np.arange(size) // (size // len(weights))
        return cls(probs, units, weights[units])

    @property
    def table(self) -> np.ndarray:
        """The probabilities as (element, state)."""
        return self.probs.values.reshape(len(self.units), -1)


def state_names(probs: xr.DataArray) -> np.ndarray:
    """The components' labels if the model has any, and else the states' values."""
    dim = probs.dims[-1]
    labels = [own for name, own in probs.coords.items() if own.dims == (dim,) and name != dim]
    return (labels[0] if labels else probs[dim]).values


def label_names(idata: xr.DataTree) -> list[str]:
    """The result's labels. Those of the model's own leave out any inside a mixture."""
    latents = idata["latent_posterior"] if "latent_posterior" in idata else ()
    names = [str(n).removesuffix("_probs") for n in latents if str(n).endswith("_probs")]
    names = [name for name in names if not name.endswith("_subcomponent")]
    own = [name for name in names if not name.endswith("_component")]
    return [name for name in own if f"{name}_sd" not in latents] or names


def separation(idata: xr.DataTree) -> dict[str, float]:
    """The relative entropy, which is 1 if every class is certain, and the least share."""
    entropy, most, shares = 0.0, 0.0, []
    for name in label_names(idata):
        probs = idata["latent_posterior"].to_dataset()[f"{name}_probs"].data  # Perhaps lazy.
        probs = probs.reshape(-1, probs.shape[-1])
        weighted = "freq_weights" in idata["fit_settings"]
        weights = Memberships.of(idata, name).weights[:, None] if weighted else 1
        both = np.concatenate([weights * probs, weights * entr(probs)], axis=1)
        masses, entropies = np.split(np.asarray(both.sum(0)), 2)
        entropy += entropies.sum()
        most += masses.sum() * np.log(len(masses))
        shares.append(masses.min() / masses.sum())
    if not shares:  # No labels, unless `var_names` left them out.
        result = idata["optimizer_result"]
        shares.append(1.0 if result["icl"].item() == result["bic"].item() else np.nan)
    return {"entropy": 1 - entropy / most if most else np.nan, "smallest_share": np.min(shares)}
