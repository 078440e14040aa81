"""Taking the units a span at a time, to bound the memory, changes no result."""

import cloudpickle
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pymc_em
from pymc_em.backends import spill
from pymc_em.backends.shards import Shard
from pymc_em.optimize.coreset import units
from tests.backends.cases import SOME_SLOW, START, STEPS, assert_same, case, grouped
from tests.plain import with_settings


@pytest.fixture
def short_spans(limits):
    limits(report_entries=2000, block_entries=2000)


@pytest.mark.parametrize("kind", ["grouped", "ragged"])
@pytest.mark.slow
def test_spans_give_the_same_result(kind, request):
    own = case(kind)
    wanted = own.stepped
    request.getfixturevalue("short_spans")
    em = with_settings(own.em)
    assert "in blocks" in repr(em)
    assert_same(em.fit(initvals=own.start, **STEPS), wanted, 1e-9)


def test_spans_of_groups_whose_rows_are_scattered(request):
    order = np.random.default_rng(0).permutation(len(case("grouped").data["y"]))
    model = grouped(**{name: values[order] for name, values in case("grouped").data.items()})
    wanted = case("grouped").stepped
    request.getfixturevalue("short_spans")
    found = pymc_em.fit(model, initvals=START, var_names=["z"], **STEPS)
    np.testing.assert_allclose(*(fit["latent_posterior"]["z_probs"] for fit in (found, wanted)))


def test_a_summary_by_spans_stands_for_the_data(limits):
    limits(coreset_span=1000)
    y = case("mixture").data["y"]
    kept, weights = units.choose_units(case("mixture").em._estimator.analysis.problem, 120)
    assert (np.diff(kept) > 0).all()
    np.testing.assert_allclose(weights.sum(), len(y))
    np.testing.assert_allclose(weights @ y[kept] / len(y), y.mean(), atol=y.std() / np.sqrt(120))


@given(st.permutations([0, 1, 2]), st.sampled_from([1, 2, -1]), st.sampled_from("?lfd"))
@pytest.mark.slow
def test_a_spilled_array_keeps_its_values_and_leaves_the_heap(order, step, dtype):
    whole = np.random.default_rng(0).integers(0, 3, (3, 50, 400)).astype(dtype)
    view = np.broadcast_to(
        whole.transpose(order)[::step], (2, *whole.transpose(order)[::step].shape)
    )
    holder = {"arrays": (view, view.copy())}
    spill.SpillStore().spill(holder)
    assert spill.heap_bytes(holder) == 0
    for stowed in holder["arrays"]:
        np.testing.assert_array_equal(stowed, view, strict=True)


@pytest.mark.parametrize("kind", SOME_SLOW)
def test_a_shard_gives_the_same_digits_wherever_its_blocks_were_read(kind, small_blocks):
    analysis = case(kind).in_blocks(executor=1)._estimator.analysis
    shard, x = analysis.shards.shard, analysis.read_point(case(kind).start)[None]
    other = analysis.space.constrain(analysis.space.unconstrain(x) + np.linspace(0, 1, 8)[:, None])
    moved = Shard([cloudpickle.loads(cloudpickle.dumps(block)) for block in shard.blocks])
    with np.errstate(all="ignore"):
        first, *others = (
            [*own.evaluate(x, False), *own.q(x, False, other[:, None])]
            for own in (shard, shard, moved)
        )
    assert all(np.isfinite(part).all() for part in first)
    np.testing.assert_equal(others, [first, first])
