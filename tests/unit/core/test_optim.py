"""Coordinate descent, on linear models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from deeptrackjax import InputError, optim
from deeptrackjax.core.flat_optimizer import flatten_state

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
SAMPLES = np.float32(RNG.normal(size=(20, 3, 2))), np.float32(RNG.normal(size=20))
PARAMS = np.float32(RNG.normal(size=(3, 2))), np.float32([1, 0.5, -1])


def compute_loss(params, samples):
    (cues, joint), (inputs, labels) = params, samples
    return jnp.mean(((inputs * jnp.asarray(cues)).sum(axis=2) @ joint - labels) ** 2)


def run_jitted(run, params, state=None, **options):
    return jax.jit(functools.partial(run, KEY, compute_loss, **options))(params, SAMPLES, state)


@pytest.mark.parametrize("container", [np.array, list])
def test_coordinate_descent_equals_algorithm_1_with_one_adam_per_cue(container):
    adam, compute_gradient = optax.adam(0.1), jax.jit(jax.grad(compute_loss))
    cues, joint = PARAMS[0].copy(), PARAMS[1]
    states, joint_state, update = [adam.init(cue) for cue in cues], adam.init(joint), jax.jit(adam.update)
    for index in 0, 1, 2, 0, 1:
        change, states[index] = update(compute_gradient((cues, joint), SAMPLES)[0][index], states[index])
        cues[index] += np.asarray(change)
        change, joint_state = update(compute_gradient((cues, joint), SAMPLES)[1], joint_state)
        joint = joint + change / 3

    run = functools.partial(run_jitted, optim.run_coordinate_descent, optimizer=adam)
    params, state, _ = run((container(PARAMS[0]), PARAMS[1]), max_steps=2)
    params, state, losses = run(params, state, max_steps=3)
    assert state.step_count == 5
    np.testing.assert_allclose(np.array(params[0]), cues, rtol=1e-4)
    np.testing.assert_allclose(params[1], joint, rtol=1e-4)
    assert losses[-1] == pytest.approx(float(compute_loss((cues, joint), SAMPLES)), rel=1e-4)


@pytest.mark.parametrize("container", [np.array, list])
def test_sgd_takes_a_gradient_step_on_all_parameters(container):
    initial = container(PARAMS[0]), PARAMS[1]
    params, _, _ = run_jitted(optim.run_sgd, initial, optimizer=optax.sgd(0.1), max_steps=1)
    gradient = jax.grad(compute_loss)(PARAMS, SAMPLES)
    np.testing.assert_allclose(np.array(params[0]), PARAMS[0] - 0.1 * gradient[0], rtol=1e-5)
    np.testing.assert_allclose(params[1], PARAMS[1] - 0.1 * gradient[1], rtol=1e-5)


def test_minibatch_training_stops_at_loss_tolerance():
    options = {"optimizer": optax.sgd(0.05), "max_steps": 50, "loss_tolerance": 1.5, "batch_size": 8}
    _, state, losses = jax.device_get(run_jitted(optim.run_coordinate_descent, PARAMS, **options))
    count = state.step_count
    assert 0 < count < 50 and losses[count] <= 1.5 < losses[:count].min()
    assert np.isnan(losses[count + 1 :]).all()


def test_line_search_trains_cues_of_different_shapes_without_joint_parameters():
    def compute_distance(params, _):
        return sum(((leaf - 2) ** 2).sum() for leaf in jax.tree.leaves(params))

    optimizer = optax.chain(optax.sgd(1), optax.scale_by_backtracking_linesearch(5, decrease_factor=0.5))
    params = [{"kernel": np.zeros((2, 2), np.float32)}, np.zeros(3, np.float32)], None
    _, _, losses = optim.run_coordinate_descent(
        KEY, compute_distance, params, optimizer=optimizer, max_steps=2
    )
    np.testing.assert_allclose(losses, [28, 12, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("loss_fn", "params", "message"),
    [
        (compute_loss, {"cues": PARAMS[0]}, "params must be a pair"),
        (compute_loss, ({"a": np.ones(2), "b": np.ones(3)}, None), "one leading axis in common"),
        (lambda params, _: params[1], PARAMS, "must return a scalar"),
    ],
)
def test_invalid_arguments_are_rejected(loss_fn, params, message):
    with pytest.raises(InputError, match=message):
        optim.run_coordinate_descent(KEY, loss_fn, params, SAMPLES)


@pytest.mark.parametrize(
    "optimizer", [optax.adagrad(0.1), optax.noisy_sgd(0.1, key=0)], ids=["adagrad", "noisy"]
)
def test_flat_state_starts_at_zero_and_gives_the_same_updates(optimizer):
    @jax.jit
    def compute_updates(params):
        def run_twice(transformation):
            state = transformation.update(params, transformation.init(params), params)[1]
            return transformation.update(params, state, params)[0]

        return run_twice(flatten_state(optimizer)), run_twice(optimizer)

    np.testing.assert_allclose(*compute_updates(PARAMS[1]), rtol=1e-6)
    assert not flatten_state(optimizer).init(PARAMS[1])["is_initialized"]
