"""The sparse factorisation against dense linear algebra."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse.linalg import splu

from pymc_em.estep.gaussian.sparse import Factorisation
from pymc_em.estep.gaussian.symbolic import SymbolicCholesky, TooDenseError


def factored(n_sites, first, second, rng, n_matrices=2):
    matrices = np.zeros((n_sites, n_sites, n_matrices))
    matrices[first, second] = rng.normal(size=(len(first), n_matrices))
    matrices += matrices.swapaxes(0, 1)
    matrices[np.diag_indices(n_sites)] = np.abs(matrices).sum(0) + 0.1
    pattern = SymbolicCholesky(n_sites, first, second)
    rows, columns = np.nonzero(matrices[..., 0])
    entries = pattern.entries(pattern.positions[rows], pattern.positions[columns])
    values = np.zeros((pattern.n_entries, n_matrices))
    values[entries] = matrices[rows, columns]
    return matrices.T, pattern, values, (rows, columns, entries)


def check(n_sites, first, second, rng):
    matrices, pattern, values, (rows, columns, entries) = factored(n_sites, first, second, rng)
    factors, inverses = Factorisation(pattern, values), np.linalg.inv(matrices)
    right = rng.normal(size=(n_sites, 2))
    solution = factors.solve(right[np.argsort(pattern.positions)])[pattern.positions]
    assert_allclose(np.log(factors.pivots).sum(0), np.linalg.slogdet(matrices)[1])
    assert_allclose(solution, np.einsum("bij,jb->ib", inverses, right), atol=1e-12)
    assert_allclose(factors.covariances()[entries], inverses[:, rows, columns].T, atol=1e-12)
    one = Factorisation(pattern, values[:, :1])
    root = one.correlate(np.eye(n_sites))[pattern.positions]
    assert_allclose(root @ root.T, inverses[0], atol=1e-12)
    return pattern


def grid(side):
    sites = np.arange(side**2).reshape(side, side)
    return side**2, np.append(sites[1:], sites[:, 1:]), np.append(sites[:-1], sites[:, :-1])


@pytest.mark.slow
def test_a_field_with_borders_and_padding():
    rng = np.random.default_rng(0)
    n_cells, first, second = grid(12)
    near = np.eye(n_cells, dtype=bool)
    near[first, second] = True
    cells = np.repeat(np.arange(n_cells), rng.integers(4, 6, n_cells))
    pattern = check(len(cells), *np.nonzero(near[cells][:, cells]), rng)
    assert any((own.sites == len(cells)).any() and own.border.size for own in pattern.supernodes)


def test_a_field_fills_about_as_little_as_under_superlu():
    n_sites, first, second = grid(100)
    ties = scipy.sparse.csc_array((np.ones(len(first)), (first, second)), (n_sites, n_sites))
    peer = splu(5 * scipy.sparse.eye_array(n_sites, format="csc") - ties - ties.T, "MMD_AT_PLUS_A")
    # Ours are whole squares, with padding.
    assert SymbolicCholesky(n_sites, first, second).n_addresses < 2.5 * peer.L.nnz


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 400), st.floats(0, 3), st.integers(0, 2**32))
def test_any_graph(n_sites, ties_per_site, seed):
    rng = np.random.default_rng(seed)
    check(n_sites, *rng.integers(n_sites, size=(2, int(ties_per_site * n_sites))), rng)


def test_dense_blocks_of_several_sizes():
    blocks = np.repeat(np.arange(60), np.tile([6, 7, 30], 20))
    pattern = check(len(blocks), *np.nonzero(blocks == blocks[:, None]), np.random.default_rng(0))
    assert not any(own.border.size for own in pattern.supernodes)


@pytest.mark.parametrize("lags", [1, 3])
def test_a_series_takes_work_linear_in_its_length(lags):
    def pattern(length):
        later = np.arange(lags, length)
        earlier = np.concatenate([later - lag for lag in range(1, lags + 1)])
        return SymbolicCholesky(length, np.tile(later, lags), earlier)

    short, long = pattern(2_000), pattern(20_000)
    assert long.work < 11 * short.work
    assert len(long.supernodes) < 3 * len(short.supernodes)


def test_crossed_effects_leave_only_the_smaller_factor_dense():
    rng = np.random.default_rng(0)
    pattern = check(840, np.repeat(np.arange(800), 4), rng.integers(800, 840, 3200), rng)
    assert max(len(own.sites) for own in pattern.supernodes) <= 40


def test_a_matrix_that_is_not_positive_definite_spoils_only_itself():
    _, pattern, values, _ = factored(6, *np.triu_indices(6, 1), np.random.default_rng(0))
    values[0, 0] = -1
    pivots = Factorisation(pattern, values).pivots
    assert np.isnan(pivots[:, 0]).all()
    assert (pivots[:, 1] > 0).all()


def test_a_block_that_is_not_positive_definite_spoils_no_other():
    blocks = np.repeat([0, 1], [6, 7])
    ties = np.nonzero(blocks == blocks[:, None])
    matrices, pattern, values, _ = factored(13, *ties, np.random.default_rng(0))
    values[pattern.positions[0]] = -1
    solution = Factorisation(pattern, values).solve(np.ones((13, 2)))[pattern.positions]
    assert_allclose(solution[6:].T, np.linalg.inv(matrices[:, 6:, 6:]).sum(-1))


def test_a_factor_too_large_to_hold_is_not_planned():
    with pytest.raises(TooDenseError):
        SymbolicCholesky(20_000, *np.random.default_rng(0).integers(20_000, size=(2, 200_000)))
