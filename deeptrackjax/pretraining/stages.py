"""The stages of DLT's offline training (section 3.1.2): patches, single layers, then the whole network."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from deeptrackjax.pretraining import autoencoder
from deeptrackjax.pretraining.autoencoder import Diagnostics, Objective
from deeptrackjax.pretraining.recipes import PATCH_COUNT, PretrainConfig
from deeptrackjax.trackers.dlt.architecture import PATCH_SIZE
from deeptrackjax.trackers.dlt.network import Params

Layers = list[Params]


class Stage(NamedTuple):
    """One stage of training, with its own trainable layers, loss and learning rate schedule."""

    name: str
    epoch_count: int
    peak_learning_rate: float
    # (key, the previous stage's layers) -> (frozen layers, trainable layers)
    init: Callable[[Array, Layers], tuple[Layers, Layers]]
    # (trainable layers, frozen layers, key, flattened images in [0, 1]) -> (loss, diagnostics)
    loss: Callable[[Layers, Layers, Array, Array], tuple[Array, Diagnostics]]


def build_stages(config: PretrainConfig, objective: Objective) -> list[Stage]:
    """Returns the stages that train the encoder of `config` on `objective`, in order.

    The first trains five patch autoencoders, which are merged into the first layer. Then each layer is
    trained on the output of the frozen layers below it. The last stage fine-tunes all layers together.
    """
    denoising_loss = functools.partial(autoencoder.denoising_loss, config, objective)
    patch_indices = get_patch_indices(config)

    def init_patches(key: Array, _layers: Layers) -> tuple[Layers, Layers]:
        shape = patch_indices.shape[1], config.widths[0] // PATCH_COUNT
        patch_keys = jax.random.split(key, PATCH_COUNT)
        return [], [autoencoder.new_layer(patch_key, config, 0, *shape) for patch_key in patch_keys]

    def init_first_layer(_key: Array, patch_layers: Layers) -> tuple[Layers, Layers]:
        return [], [merge_patch_layers(config, patch_layers)]

    def init_next_layer(key: Array, layers: Layers) -> tuple[Layers, Layers]:
        depth = len(layers)
        return layers, [autoencoder.new_layer(key, config, depth, *config.widths[depth - 1 : depth + 1])]

    def unfreeze_layers(_key: Array, layers: Layers) -> tuple[Layers, Layers]:
        return [], layers

    def patch_loss(layers: Layers, _frozen: Layers, key: Array, images: Array) -> tuple[Array, Diagnostics]:
        patch_keys = jax.random.split(key, PATCH_COUNT)
        results = [
            denoising_loss(0, [layer], patch_key, images[:, indices])
            for layer, patch_key, indices in zip(layers, patch_keys, patch_indices, strict=True)
        ]
        losses, diagnostics = jax.tree.map(lambda *values: jnp.stack(values), *results)
        return losses.sum(), jax.tree.map(jnp.mean, diagnostics)

    def stack_loss(layers: Layers, frozen: Layers, key: Array, images: Array) -> tuple[Array, Diagnostics]:
        return denoising_loss(len(frozen), layers, key, autoencoder.encode(config, frozen, images))

    layer_inits = [init_first_layer] + [init_next_layer] * (len(config.widths) - 1)
    return [
        Stage("patches", config.patch_epochs, config.patch_rate, init_patches, patch_loss),
        *(
            Stage(f"layer {number}", config.layer_epochs, config.layer_rate, init, stack_loss)
            for number, init in enumerate(layer_inits, 1)
        ),
        Stage("unrolled", config.finetune_epochs, config.finetune_rate, unfreeze_layers, stack_loss),
    ]


def get_patch_indices(config: PretrainConfig) -> Int[np.ndarray, "patches values"]:
    """Returns the indices, in a flattened image, of the four corner patches and the center patch."""
    size = PATCH_SIZE // 2
    indices = np.arange(config.architecture.input_size).reshape(PATCH_SIZE, PATCH_SIZE, -1)
    origins = [(0, 0), (0, size), (size, 0), (size, size), (size // 2, size // 2)]
    return np.stack([indices[top : top + size, left : left + size].ravel() for top, left in origins])


def merge_patch_layers(config: PretrainConfig, patch_layers: Layers) -> Params:
    """Returns a first layer that has the filters of `patch_layers` on their patches, and zeros elsewhere.

    Where patches overlap, the decoder averages them. `config` gives the image shape and weight tying.
    """
    patch_indices = get_patch_indices(config)
    coverage = np.bincount(patch_indices.ravel())

    def scatter_to_image(name: str) -> list[Array]:
        zeros = jnp.zeros((len(coverage), *patch_layers[0][name].shape[1:]))
        return [
            zeros.at[indices].set(layer[name])
            for layer, indices in zip(patch_layers, patch_indices, strict=True)
        ]

    merged = {
        "kernel": jnp.hstack(scatter_to_image("kernel")),
        "bias": jnp.concatenate([layer["bias"] for layer in patch_layers]),
        "decoder_bias": sum(scatter_to_image("decoder_bias")) / coverage,
    }
    if not config.tied:
        merged["decoder_kernel"] = jnp.hstack(scatter_to_image("decoder_kernel")) / coverage[:, None]
    return merged
