"""Analyse a model for `data=`: in blocks, with lazy reports, unless the data are small."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_em.analysis import Analysis
from pymc_em.backends.arrays import left_out, read_data
from pymc_em.backends.blocked import ROW_CELLS, BlockedAnalysis
from pymc_em.backends.dataset import Dataset
from pymc_em.backends.lazy import lazy_groups
from pymc_em.backends.pieces import CannotCutError
from pymc_em.backends.template import Template
from pymc_em.compute.executor import Executor
from pymc_em.estep.contract import MakeMarginal
from pymc_em.limits import LIMITS
from pymc_em.results.groups import Groups, Totals, report, report_units
from pymc_em.settings import ModelOptions


def analyse_data(
    model: pm.Model,
    data: Mapping[str, Any],
    target: ModelOptions,
    make_marginal: MakeMarginal,
    executor: Executor,
) -> Analysis:
    """The analysis of `model` with `data` in its `pm.Data`: in blocks, unless they are small."""
    try:
        import dask.array  # noqa: F401
    except ImportError as error:
        raise ImportError("data= needs Dask: pip install 'pymc-em[dask]'") from error
    arrays = read_data(model, data)
    few = Analysis(model, replace(target, freq_weights=None), make_marginal).problem
    dataset = Dataset.of(model, arrays, [latent.name for latent in few.latents], executor)
    held = max(model[name].get_value(borrow=True).size for name in dataset.row_layout.by_row)
    widest = max(arrays[name].width for name in dataset.row_layout.by_row)
    table = max(t.n_nodes * max(min(t.n_rows / max(held, 1), 1) * widest, 1) for t in few.terms)
    block_rows = max(int(LIMITS.data_block_cells / (dataset.width + table + ROW_CELLS)), 1)
    if dataset.n_rows > block_rows:
        try:
            return _in_blocks(model, dataset, target, make_marginal, block_rows)
        except CannotCutError as error:
            if dataset.n_rows > (limit := LIMITS.most_blocks_as_one * block_rows):
                raise CannotCutError(
                    f"{error} Otherwise `data=` can read this model's rows only whole, which it "
                    f"does up to {limit:,} rows; for more, put them in the model itself."
                ) from error.__cause__
    template = Template(model, dataset.row_layout, target, make_marginal)
    whole = template.model(dataset.piece(dataset.whole), dataset.coords)
    try:
        return Analysis(whole, target, make_marginal)
    except ValueError as error:
        for name in left_out(model, arrays):
            error.add_note(f"`data` leaves out '{name}'. Add it, if it has a value for each row.")
        raise


def _in_blocks(
    model: pm.Model,
    dataset: Dataset,
    target: ModelOptions,
    make_marginal: MakeMarginal,
    block_rows: int,
) -> BlockedAnalysis:
    dataset = dataset.in_order().with_weights(target.freq_weights)
    levels = dataset.row_layout.levels
    try:
        return BlockedAnalysis(model, dataset, target, make_marginal, block_rows)
    except CannotCutError:
        if not any(level.renumbered and not level.is_lengths for level in levels):
            raise
    # The model may hold something for each group itself, such as a covariate.
    dataset = dataset.with_levels([replace(v, renumbered=v.is_lengths) for v in levels])
    return BlockedAnalysis(model, dataset, target, make_marginal, block_rows)


@report.register
def _report(
    analysis: BlockedAnalysis, x: np.ndarray, hard: bool, var_names: Collection[str] | None
) -> tuple[Groups, Totals]:
    return lazy_groups(analysis, x, hard, var_names), analysis.totals(x)


@report_units.register
def _units(analysis: BlockedAnalysis, x: np.ndarray, hard: bool) -> tuple[xr.Dataset, xr.Dataset]:
    groups = lazy_groups(analysis, x, hard, None)
    return groups["latent_posterior"], groups["log_likelihood"]
