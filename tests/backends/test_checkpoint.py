"""A search goes on from its checkpoint to where it would have ended."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pymc_em
from tests.backends.cases import QUIET, START, assert_same, case, mixture
from tests.plain import with_settings


class Crash(Exception):
    pass


def counting(calls, crash_at=None):
    def callback(point, objective, iteration):
        calls.append(iteration)
        if len(calls) == crash_at:
            raise Crash

    return callback


@pytest.fixture
def path(tmp_path, limits):
    limits(work_per_checkpoint=0)
    return tmp_path / "progress"


@pytest.fixture(scope="module")
def em():
    return pymc_em.EM(mixture(case("mixture").data["y"][:300]))


@pytest.mark.parametrize("start", [None, START])
@pytest.mark.slow
def test_resuming_repeats_no_work_and_needs_no_seed(em, path, start):
    whole, rest = [], []
    wanted = em.fit(initvals=start, callback=counting(whole), **QUIET)
    crash_at = 2 * len(whole) // 3
    with pytest.raises(Crash):
        em.fit(initvals=start, checkpoint=path, callback=counting([], crash_at), **QUIET)
    found = em.fit(checkpoint=path, callback=counting(rest), progressbar=False)
    assert_same(found, wanted, 1e-9)
    np.testing.assert_allclose(found["history"]["objective"], wanted["history"]["objective"])
    assert 0 < len(rest) <= len(whole) - crash_at + (1 if start else 20)


def test_a_short_fit_goes_on_with_more_iterations(em, path):
    options = {"initvals": START, "accelerate": False, "checkpoint": str(path), **QUIET}
    with pytest.warns(pymc_em.ConvergenceWarning):
        em.fit(max_iter=2, **options)
    calls = []
    assert em.fit(callback=counting(calls), **options)["optimizer_result"]["success"]
    assert calls[0] == 3


@pytest.mark.slow
def test_a_fit_in_blocks_resumes_on_all_of_the_data(path, small_blocks):
    em, calls = case("mixture").in_blocks(), []
    with pytest.raises(Crash):
        em.fit(checkpoint=path, callback=counting([], 3), **QUIET)
    found = em.fit(checkpoint=path, callback=counting(calls), **QUIET)
    assert calls[0] == 2
    assert_same(found, case("mixture").fitted, 1e-3, ["posterior"])


def test_a_failed_write_leaves_the_last_checkpoint(em, path, monkeypatch):
    em.fit(checkpoint=path, initvals=START, **QUIET)
    before = path.read_bytes()

    def half_written(file, **arrays):
        file.write(b"PK")
        raise Crash

    monkeypatch.setattr(np, "savez", half_written)
    with pytest.raises(Crash):
        em.fit(checkpoint=path, **QUIET)
    assert path.read_bytes() == before


def test_another_file_is_refused_and_left_alone(em, path):
    em.fit(checkpoint=path, initvals=START, **QUIET)
    others = (
        with_settings(em, objective="mle"),
        pymc_em.EM(mixture(case("mixture").data["y"][:301])),
    )
    for other in others:
        with pytest.raises(ValueError, match="another model, other data"):
            other.fit(checkpoint=path, **QUIET)
    path.write_text("notes")
    with pytest.raises(ValueError, match="not a checkpoint"):
        em.fit(checkpoint=path, **QUIET)
    assert path.read_text() == "notes"


KILLED = """
import os, sys, pymc_em
from tests.backends.cases import case, mixture
model = mixture(case("mixture").data["y"][:300])
die = lambda point, objective, iteration: iteration == 5 and os._exit(9)
pymc_em.fit(model, checkpoint=sys.argv[1], callback=die, progressbar=False, random_seed=0)
"""


@pytest.mark.slow
def test_resuming_after_the_process_died(em, path):
    died = subprocess.run([sys.executable, "-c", KILLED, path], cwd=Path(__file__).parents[2])
    assert died.returncode == 9
    assert path.exists()
    assert_same(em.fit(checkpoint=path, progressbar=False), em.fit(**QUIET), 1e-8)
