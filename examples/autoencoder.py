"""Trains DLT's sparse denoising autoencoder in an Optax loop of your own, and saves its encoder.

    python examples/autoencoder.py
    deeptrackjax demo --tracker=dlt --weights=bars_encoder.safetensors

The autoencoder and its loss are pure functions of parameters, a key and a batch, so `jax.jit` and `jax.grad`
apply to them. `deeptrackjax pretrain` runs all of the paper's stages with the same functions.
"""

import jax
import numpy as np
import optax
from jax import Array

from deeptrackjax import autoencoder, losses

STEP_COUNT = 400
OPTIMIZER = optax.adam(0.01)


def sample_bar_images(rng: np.random.Generator, count: int) -> np.ndarray:
    """Returns `count` flattened 32×32 images of random bars. The ideal code has one unit per bar."""
    rows, columns = (rng.random((2, count, 8)) < 0.1).repeat(4, axis=-1)
    return (rows[:, :, None] | columns[:, None, :]).reshape(count, -1).astype(np.float32)


@jax.jit
def train_step(layers: list[autoencoder.Layer], state: optax.OptState, key: Array, images: Array) -> tuple:
    # The keywords `reconstruction` and `penalty` replace the terms of the paper's Eq. 4 and Eq. 6.
    gradients = jax.grad(autoencoder.denoising_loss)(
        layers, key, images, corruption="masking", noise=0.1, sparsity_weight=10.0
    )
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(layers, updates), state


@jax.jit
def compute_error(layers: list[autoencoder.Layer], images: Array) -> Array:
    return losses.squared_error(images, autoencoder.decode(layers, autoencoder.encode(layers, images))).mean()


def main() -> None:
    rng, (init_key, noise_key) = np.random.default_rng(0), jax.random.split(jax.random.key(0))
    layers = autoencoder.init(init_key, input_size=32 * 32, widths=[64], sparsity=0.1)
    state, held_out_images = OPTIMIZER.init(layers), sample_bar_images(rng, 1000)
    print(f"first error: {compute_error(layers, held_out_images):.2f}")
    for key in jax.random.split(noise_key, STEP_COUNT):
        layers, state = train_step(layers, state, key, sample_bar_images(rng, 100))
    print(f"last error: {compute_error(layers, held_out_images):.2f}")
    print(f"mean activity: {autoencoder.encode(layers, held_out_images).mean():.3f}")
    autoencoder.save_encoder("bars_encoder.safetensors", layers)


if __name__ == "__main__":
    main()
