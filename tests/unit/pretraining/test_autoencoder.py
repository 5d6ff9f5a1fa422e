"""The autoencoder's equations, and the merging of the patch autoencoders."""

import math

import jax
import numpy as np
import pytest

from deeptrackjax.pretraining import autoencoder, stages
from deeptrackjax.pretraining.recipes import PretrainConfig
from deeptrackjax.trackers.dlt.network import Encoder

KEY = jax.random.key(0)


def sample_layer(rng, config, input_size, unit_count):
    shapes = jax.eval_shape(lambda: autoencoder.new_layer(KEY, config, 0, input_size, unit_count))
    return jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(np.float32), shapes)


def test_sparsity_penalty_matches_equation_6():
    expected = -sum(0.05 * math.log(mean) + 0.95 * math.log(1 - mean) for mean in (0.2, 0.5))
    penalty = jax.jit(autoencoder.sparsity_cross_entropy)(np.array([[0.1, 0.9], [0.3, 0.1]]), 0.05)
    assert penalty == pytest.approx(expected)


@pytest.mark.parametrize(
    ("tied", "activation", "activate", "hidden_mean"),
    [(True, "sigmoid", lambda z: 1 / (1 + np.exp(-z)), 0.05), (False, "tanh", np.tanh, -0.9)],
)
def test_denoising_loss_matches_equations_4_and_5(tied, activation, activate, hidden_mean):
    config = PretrainConfig(tied=tied, activation=activation, noise=0, weight_decay=0.5)
    rng = np.random.default_rng(0)
    layer, x = sample_layer(rng, config, 4, 3), rng.random((5, 4), np.float32)
    decoder = layer["kernel" if tied else "decoder_kernel"]
    hidden = activate((x - 0.5) @ layer["kernel"] + layer["bias"])
    reconstruction = activate((hidden - hidden_mean) @ decoder.T + layer["decoder_bias"])
    error = ((x - reconstruction) ** 2).sum(axis=1).mean()
    weight_penalty = 0.5 * ((layer["kernel"] ** 2).sum() + (decoder**2).sum())
    objective = autoencoder.Objective(penalty=lambda activity, target: 10.0)
    loss, diagnostics = jax.jit(lambda: autoencoder.denoising_loss(config, objective, 0, [layer], KEY, x))()
    assert loss == pytest.approx(error + weight_penalty + 10 * config.sparsity_weight, rel=1e-5)
    assert diagnostics.error == pytest.approx(error, rel=1e-5)


def test_flax_layer_matches_the_functions():
    config, x = (
        PretrainConfig(tied=False, noise=0, weight_decay=1, sparsity_weight=0),
        np.eye(4, dtype=np.float32),
    )

    @jax.jit
    def compute_both_losses():
        module = autoencoder.Layer(config, 1, 4, 3)
        layer = module.bind(module.init(KEY, x))
        loss = autoencoder.squared_error(x, layer.decode(layer(x))).mean() + layer.squared_weights()
        layers = [autoencoder.new_layer(KEY, config, 1, 4, 3)]
        return loss, autoencoder.denoising_loss(config, autoencoder.Objective(), 1, layers, KEY, x)[0]

    np.testing.assert_allclose(*compute_both_losses(), rtol=1e-5)


def test_corruptions_have_the_requested_strength():
    @jax.jit
    def corrupt_all(x):
        levels = {"gaussian": 0.0004, "masking": 0.2, "salt_and_pepper": 0.2}
        return {kind: autoencoder.corrupt(KEY, x, kind, noise) for kind, noise in levels.items()}

    corrupted = jax.device_get(corrupt_all(np.full((200, 200), 0.5)))
    assert corrupted["gaussian"].std() == pytest.approx(0.02, rel=0.03)
    for kind, expected in ("masking", [0.2, 0.8, 0]), ("salt_and_pepper", [0.1, 0.8, 0.1]):
        fractions = [(corrupted[kind] == value).mean() for value in (0, 0.5, 1)]
        np.testing.assert_allclose(fractions, expected, atol=0.01)


def test_exported_first_layer_equals_the_five_patch_encoders():
    config, rng = PretrainConfig(widths=(10,)), np.random.default_rng(0)
    origins = [(0, 0), (0, 16), (16, 0), (16, 16), (8, 8)]

    @jax.jit
    def encode_both_ways(layers, images):
        patch_codes = [
            autoencoder.encode(config, [layer], images[:, top : top + 16, left : left + 16].reshape(3, -1))
            for layer, (top, left) in zip(layers, origins, strict=True)
        ]
        params = autoencoder.encoder_weights(config, [stages.merge_patch_layers(config, layers)])
        return Encoder(config.architecture).apply({"params": params}, images.reshape(3, -1)), patch_codes

    layers = [sample_layer(rng, config, 256, 2) for _ in origins]
    code, patch_codes = encode_both_ways(layers, rng.random((3, 32, 32), np.float32))
    np.testing.assert_allclose(code, np.hstack(patch_codes), atol=1e-5)
