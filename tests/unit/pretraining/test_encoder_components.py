"""A user's penalty, reconstruction error and optimizer: their arguments, validation and hashes."""

import jax
import numpy as np
import optax
import pytest

from deeptrackjax.pretraining import components
from deeptrackjax.pretraining.autoencoder import Objective
from deeptrackjax.pretraining.recipes import PretrainConfig

SOURCE = """
import jax.numpy as jnp
def per_unit(activity, target): return activity.mean(axis=0)
def negative_log(activity, target): return jnp.log(-activity.mean())
def zero_norm(activity, target): return jnp.linalg.norm(0 * activity)
def missing_key(activity, target, *, params): return params["W"]
def unknown_parameter(activity, target, *, weights): return 0.0
def no_target(activity, params): return 0.0
def per_value(clean, reconstruction): return clean - reconstruction
"""


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--penalty=terms.py:per_unit", "penalty must return a scalar, not shape (1,)"),
        ("--penalty=terms.py:negative_log", "negative_log returns NaN or inf"),
        ("--penalty=terms.py:zero_norm", "has a gradient of NaN or inf"),
        (
            "--penalty=terms.py:missing_key",
            "missing_key failed on a layer with 256 inputs and 1 units: KeyError",
        ),
        (
            "--penalty=terms.py:unknown_parameter",
            "then any of params, inputs, encode, key: TypeError: missing",
        ),
        ("--penalty=terms.py:no_target", "must take (activity, target)"),
        ("--penalty=terms.py:missing_key(params=1)", "has no params to set"),
        ("--reconstruction=terms.py:per_value", "one value per sample, shape (8,), not shape (8, 256)"),
        ("--optimizer=adam(beta=0.5)", "the optimizer adam has no beta to set"),
        ("--optimizer=adamm", "Optax has no optimizer 'adamm'"),
        ("--optimizer=optax:constant_schedule", "called with a learning rate schedule, failed"),
    ],
)
def test_invalid_function_is_rejected_before_training(assert_cli_error, tmp_path, monkeypatch, flag, message):
    monkeypatch.chdir(tmp_path)
    np.save("images.npy", np.zeros((20, 32, 32), np.uint8))
    (tmp_path / "terms.py").write_text(SOURCE)
    assert_cli_error(message, "pretrain", "images.npy", "--out=weights", "--widths=5", "--batch_size=8", flag)
    assert not list(tmp_path.glob("weights*"))


def test_hash_covers_what_a_penalty_computes_from_its_keywords():
    def hash_penalty(name):
        objective = Objective(penalty=lambda activity, target, params: params[name].sum())
        images = np.zeros((8, 1024), np.float32)
        return components.check_objective(PretrainConfig(widths=(5,)), objective, images)

    assert hash_penalty("bias") == hash_penalty("bias") != hash_penalty("kernel")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("sgd", -2.0), ("sgd(nesterov=True)", -3.0), ("optax:sgd(learning_rate=0.25)", -0.25)],
)
def test_optimizer_takes_literal_arguments(text, expected):
    make_optimizer = components.resolve_optimizer(PretrainConfig(optimizer=text, momentum=0.5))
    optimizer = make_optimizer(optax.constant_schedule(2.0))
    assert jax.jit(lambda x: optimizer.update(x, optimizer.init(x))[0])(1.0) == expected
