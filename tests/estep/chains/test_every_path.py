"""The E-step against a sum over every path, for each way to write a chain."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import pymc_em
from tests.estep.chains.idioms import IDIOMS


def random_point(em, rng):
    point = {}
    for name, parameter in em._estimator.analysis.layout.parameters.items():
        values, op = rng.uniform(0.1, 0.9, parameter.shape), em.model[name].owner.op
        if isinstance(op, pm.Dirichlet):
            values = values / values.sum(-1, keepdims=True)
        point[name] = 4 * values - 2 if isinstance(op, pm.Normal) else values
    return point


def every_value(labels):
    """For each label, its value in every joint state of them all."""
    grid = np.indices([label.n_states for label in labels for _ in range(label.size)])
    columns = np.split(grid.reshape(len(grid), -1).T, np.cumsum([v.size for v in labels]), 1)
    return {v.name: part.reshape(-1, *v.shape) for v, part in zip(labels, columns)}


def shares(log_weights, values, n_states):
    return np.tensordot(softmax(log_weights), np.eye(n_states)[values], 1)


@pytest.mark.parametrize("name", IDIOMS)
@np.errstate(divide="ignore", invalid="ignore")
def test_the_e_step_is_the_sum_over_every_path(name, recursion):
    with pm.Model():
        terms = IDIOMS[name]()
        em = pymc_em.EM(objective="mle", latent=[])
    rng, labels = np.random.default_rng(1), em._estimator.analysis.problem.labels
    point, other, values = random_point(em, rng), random_point(em, rng), every_value(labels)
    state = values["state"].reshape(len(values["state"]), -1)
    by_step = terms(point, **values).reshape(state.shape)
    joint, other_joint = by_step.sum(1), terms(other, **values).reshape(state.shape).sum(1)

    e, posterior = em.e_step(point), softmax(joint)
    assert e.log_likelihood == pytest.approx(logsumexp(joint), rel=1e-11)
    assert em.Q(e, other) == pytest.approx(
        posterior[joint > -np.inf] @ other_joint[joint > -np.inf]
    )
    for label in labels:
        wanted = shares(joint, values[label.name], label.n_states)
        assert_allclose(e.latents[f"{label.name}_probs"], wanted, atol=1e-11)

    n_states = e.latents.sizes["state_state"]
    filtered = [shares(past, now, n_states) for past, now in zip(by_step.cumsum(1).T, state.T)]
    assert_allclose(e.latents["state_filtered"].values.reshape(-1, n_states), filtered, atol=1e-11)

    # The Viterbi path sums the labels of single steps out, and holds those of whole sequences.
    chains = np.hstack(
        [values[v.name].reshape(len(state), -1) for v in labels if v.times is not None]
    )
    held = [values[n] == e.latents[f"{n}_mode"].values for n in {"kind", "first"} & set(values)]
    allowed = np.c_[np.ones(len(state)), *held].all(1)
    paths, which = np.unique(chains, axis=0, return_inverse=True)
    found = [e.latents[f"{v.name}_mode"].values.ravel() for v in labels if v.times is not None]
    assert_allclose(np.hstack(found), paths[np.bincount(which, posterior * allowed).argmax()])

    hard = em.e_step(point, assignment="hard")
    assert em.Q(hard, other) == pytest.approx(other_joint[joint.argmax()])
