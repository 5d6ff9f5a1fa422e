"""The public modules `deeptrackjax.autoencoder` and `deeptrackjax.losses`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deeptrackjax import InputError, autoencoder, losses
from deeptrackjax.core.losses import BUILT_IN_LOSSES
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dlt.network import Encoder

KEY = jax.random.key(0)


def sample_layers(input_size, widths, **options):
    rng, shapes = (
        np.random.default_rng(0),
        jax.eval_shape(lambda: autoencoder.init(KEY, input_size, widths, **options)),
    )
    return jax.tree.map(lambda leaf: rng.normal(0, 0.1, leaf.shape).astype(np.float32), shapes)


def sample_inputs(input_size):
    return np.random.default_rng(1).random((5, input_size), np.float32)


def test_losses_exports_every_built_in_loss():
    assert set(BUILT_IN_LOSSES.values()) <= {getattr(losses, name) for name in losses.__all__}


def test_sparsity_penalized_loss_sums_equations_4_and_6():
    arrays = np.ones((2, 3)), np.zeros((2, 3)), np.full((2, 4), 0.5), {"w": np.full((3, 4), 2.0)}
    assert jax.jit(losses.sparsity_penalized_loss)(*arrays) == pytest.approx(
        3 + 1e-4 * 48 + 0.4 * 4 * np.log(2)
    )


@pytest.mark.parametrize(("activation", "expected"), [("sigmoid", 0.2), ("tanh", -0.6)])
def test_every_layer_starts_at_the_sparsity_given_to_init(activation, expected):
    @jax.jit
    def encode_gray():
        layers = autoencoder.init(KEY, 4, [3, 2], activation=activation, sparsity=0.2)
        target_sum = autoencoder.denoising_loss(
            *(layers, KEY, jnp.zeros((1, 4))),
            weight_decay=0,
            sparsity_weight=1,
            reconstruction=lambda clean, _: clean[:, 0],
            penalty=lambda _, target: target,
        )
        return autoencoder.encode(layers, jnp.full(4, 0.5)), target_sum

    codes, target_sum = encode_gray()
    np.testing.assert_allclose(codes, [expected] * 2, atol=1e-5)
    assert target_sum == pytest.approx(0.4)


def test_penalty_gets_the_keywords_that_it_names():
    layers, x, calls = sample_layers(4, [3, 2], activation="tanh"), sample_inputs(4), []

    def record_call(activity, target, *, params, inputs, encode, key):
        calls.append((params["kernel"], inputs, activity, encode(inputs), jax.random.key_data(key)))
        return 0.0

    @jax.jit
    def record_calls():
        autoencoder.denoising_loss(layers, KEY, x, noise=0.1, penalty=record_call)
        return calls, autoencoder.corrupt(KEY, x, noise=0.1)

    (first, second), corrupted = jax.device_get(record_calls())
    np.testing.assert_array_equal(second[0], layers[1].params["kernel"])
    np.testing.assert_allclose(first[1], corrupted, atol=1e-6)
    np.testing.assert_allclose(second[1], 2 * first[2] - 1, atol=1e-6)
    np.testing.assert_allclose(second[3], second[2], atol=1e-6)
    assert first[4].tolist() != second[4].tolist()


@pytest.mark.parametrize(("input_size", "activation"), [(1024, "sigmoid"), (3072, "tanh")])
def test_saved_encoder_computes_the_same_codes_in_the_tracker(tmp_path, input_size, activation):
    layers, x = (
        sample_layers(input_size, [6, 3], activation=activation, sparsity=0.2),
        sample_inputs(input_size),
    )
    autoencoder.save_encoder(str(tmp_path / "encoder"), layers)
    architecture, params = weight_files.load_encoder(tmp_path / "encoder")
    expected = jax.jit(autoencoder.encode)(layers, x)
    np.testing.assert_allclose(
        jax.jit(Encoder(architecture).apply)({"params": params}, x), expected, atol=1e-5
    )
    loaded = autoencoder.load_encoder(tmp_path / "encoder")
    np.testing.assert_allclose(jax.jit(autoencoder.encode)(loaded, x), expected, atol=1e-5)


def test_bundled_encoder_encodes_and_has_no_decoder():
    layers = autoencoder.load_encoder()
    codes = jax.eval_shape(autoencoder.encode, layers, sample_inputs(1024))
    assert codes.shape == (5, 256)
    with pytest.raises(InputError, match="no decoder"):
        autoencoder.decode(layers, codes)


def test_save_rejects_layers_that_dlt_cannot_use(tmp_path):
    first, second, third = sample_layers(1024, [6, 3, 2])
    for layers, message in [
        ([second], "input_size of 1024 .* not 6"),
        ([first, third], "layer 1 must have shapes"),
        ([first, dataclasses.replace(second, activation="tanh")], "all layers to use sigmoid or"),
        ([first.params], "list of autoencoder.Layer"),
        (jax.tree.map(lambda leaf: leaf * np.nan, [first]), "NaN or infinite"),
    ]:
        with pytest.raises(InputError, match=message):
            autoencoder.save_encoder(tmp_path / "encoder", layers)
    assert list(tmp_path.iterdir()) == []


def test_invalid_arguments_are_rejected():
    encode = functools.partial(autoencoder.encode, sample_layers(4, [3]))
    for call, message in [
        (lambda: autoencoder.init(KEY, widths=8), "list of widths"),
        (lambda: autoencoder.init(KEY, activation="relu"), "sigmoid or tanh"),
        (lambda: autoencoder.init(KEY, sparsity=0), "sparsity must be above 0"),
        (lambda: autoencoder.corrupt(KEY, sample_inputs(4), "mask"), "one of gaussian"),
        (lambda: encode(np.zeros((5, 2, 2))), "flattened to 4 values"),
        (lambda: encode(np.zeros((5, 4), np.uint8)), "divide it by 255"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
