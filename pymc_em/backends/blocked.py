"""Data in blocks: search on a sample of the rows, and finish on all of them."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pymc as pm

from pymc_em.analysis import Analysis
from pymc_em.backends.block_stats import in_block, read_block
from pymc_em.backends.dataset import Dataset
from pymc_em.backends.pieces import CannotCutError, Cut, joined
from pymc_em.backends.placement import place_blocks
from pymc_em.backends.probe import Probe, parameter_shapes, probe
from pymc_em.backends.shards import Shard, ShardedMarginal
from pymc_em.backends.template import Template
from pymc_em.compute.executor import on_worker
from pymc_em.estep.contract import MakeMarginal
from pymc_em.limits import LIMITS
from pymc_em.optimize.context import SearchContext
from pymc_em.optimize.coreset.choose import coreset
from pymc_em.optimize.em_objective import EMObjective
from pymc_em.results.groups import Totals
from pymc_em.settings import ModelOptions

ROW_CELLS = 5
LEAST_SAMPLE = 200


class BlockedAnalysis(Analysis):
    """`marginal` and `objective` cover all of the data; `model` and `problem` hold the sample."""

    in_blocks, may_sample_instead = True, False

    def __init__(
        self,
        model: pm.Model,
        dataset: Dataset,
        target: ModelOptions,
        make_marginal: MakeMarginal,
        block_rows: int,
    ):
        import dask

        template = Template(model, dataset.row_layout, target, make_marginal)
        self.dataset, self.template, self.own_coords = dataset, template, dict(model.coords)
        self.probes: tuple[Probe, Probe] = probe(dataset, template, block_rows)
        n_blocks = -(-dataset.n_rows // block_rows)
        self.cuts = dataset.cuts(np.arange(1, n_blocks) * -(-dataset.n_rows // n_blocks))
        if (
            max(cut.rows.stop - cut.rows.start for cut in self.cuts)
            > LIMITS.most_blocks_as_one * block_rows
        ):
            raise CannotCutError("One group of rows is too long to fit a block.")

        levels = dataset.row_layout.levels
        per_cluster = dataset.n_rows / (levels[0].size if levels else dataset.n_rows)
        rows = max(LIMITS.data_sample_cells // (dataset.width + ROW_CELLS) / n_blocks, LEAST_SAMPLE)
        size = max(int(rows / per_cluster), -(-LEAST_SAMPLE // n_blocks), 2)
        task = dask.delayed(on_worker)
        job = read_block, self.delayed_template, parameter_shapes(self.probes[1].analysis), size
        blocks = [task(*job, cut, dataset.unread(cut)) for cut in self.cuts]
        self.shards = place_blocks(blocks, dataset.executor)
        self.block_stats = [stats for own in self.shards.call(Shard.block_stats) for stats in own]
        if not (samples := [stats.sample for stats in self.block_stats if stats.sample]):
            raise ValueError("freq_weights are all zero, which leaves nothing to fit.")

        self.sample = sample = joined(samples)
        plain = template.analyse(sample).problem
        clusters = template.clusters_of_units(plain, sample)
        weights = template.unit_weights(plain, sample, clusters, True)
        weights = np.concatenate(
            [weights[part.units] for part in plain.units.parts if part.counted]
        )
        on_sample = replace(template.target, freq_weights=weights)
        super().__init__(template.model(sample), on_sample, template.make_marginal)
        self.target = target
        self.data_note = f"Data: {dataset.n_rows:,} rows; the latents above are a sample's"

    @cached_property
    def delayed_template(self) -> Any:
        import dask

        return dask.delayed(self.template, traverse=False, pure=False)

    @cached_property
    def marginal(self) -> ShardedMarginal:  # type: ignore[override]
        return ShardedMarginal(self.shards, self._counted.marginal)

    @cached_property
    def context(self) -> SearchContext:
        n_units = sum(stats.n_weighted for stats in self.block_stats)
        scale = min(sum(stats.weight for stats in self.block_stats) / n_units, 1.0)
        full = replace(self._counted, marginal=self.marginal, weight_scale=scale)
        sample = replace(self._counted, weight_scale=scale * n_units / len(full.problem.units))
        for guide in map(EMObjective.prepare, (coreset(sample), sample)):
            if self.marginal.is_possible(x := self.space.constrain(guide.pooled)):
                return SearchContext(guide, guide.extended_to(full))
        self._refuse_impossible(x)

    def totals(self, x: np.ndarray) -> Totals:
        counts = np.sum([stats.counts for stats in self.block_stats], 0)
        return Totals(*self._tallies(x).sum(0).tolist(), *counts.tolist())

    def _tallies(self, x: np.ndarray) -> np.ndarray:
        """Each block's log-likelihood, and its labels' entropy."""
        return np.concatenate(self.shards.call(Shard.tallies, x))

    def _refuse_impossible(self, x: np.ndarray) -> NoReturn:
        cut: Cut = self.cuts[int(np.isfinite(self._tallies(x)[:, 0]).argmin())]
        try:
            self.template.analyse(self.dataset.piece(cut))._refuse_impossible(x)
        except ValueError as error:
            raise in_block(error, cut) from None
