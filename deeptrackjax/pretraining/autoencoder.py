"""The functions of `deeptrackjax.autoencoder`, bound to a `PretrainConfig` as `pretrain` calls them.

Here a layer is a dictionary of parameters, and the config provides its activation function and sparsity.
"""

from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array, Float

from deeptrackjax.core import autoencoder_losses as losses
from deeptrackjax.core.autoencoder_losses import Batch, sparsity_cross_entropy, squared_error
from deeptrackjax.pretraining import stacked_autoencoder as stacked
from deeptrackjax.pretraining.recipes import PretrainConfig
from deeptrackjax.pretraining.stacked_autoencoder import corrupt
from deeptrackjax.trackers.dlt.network import Params


class Objective(NamedTuple):
    """The replaceable terms of the loss, as `deeptrackjax.autoencoder.denoising_loss` takes them."""

    reconstruction: losses.Reconstruction = squared_error
    penalty: losses.Penalty = sparsity_cross_entropy


class Diagnostics(NamedTuple):
    """The mean reconstruction error and the mean hidden activation of a batch."""

    error: Float[Array, ""]
    activity: Float[Array, ""]  # Of the innermost layer, scaled to [0, 1].


class Layer(nn.Module):
    """One autoencoder of Eq. 5, as a Flax module. Calling it returns h = f(W x + b).

    Attributes:
        config: Provides the activation function, the target sparsity and the weight tying.
        depth: The layer's index in the stack. At depth 0, x is pixels.
        inputs: The size of x.
        units: The size of h.
    """

    config: PretrainConfig
    depth: int
    inputs: int
    units: int

    def setup(self) -> None:
        """Declares W, b, b' and, unless the weights are tied, W'."""
        options = self.config.activation, self.config.sparsity, self.config.tied
        params = stacked.declare_params(self, self.depth, self.inputs, self.units, *options)
        self.layers = bind_layers(self.config, [params], self.depth)

    def __call__(self, x: Batch) -> Float[Array, "n units"]:
        """Returns the code h = f(W x + b) of Eq. 5."""
        return stacked.encode(self.layers, x)

    def decode(self, hidden: Float[Array, "n units"]) -> Batch:
        """Returns the reconstruction x̂ = f(W' h + b') of Eq. 5. With tied weights, W' = Wᵀ."""
        return stacked.decode(self.layers, hidden)

    def squared_weights(self) -> Float[Array, ""]:
        """Returns ‖W‖² + ‖W'‖² in the Frobenius norm: the second term of Eq. 4, without λ."""
        return losses.weight_penalty(stacked.get_kernels(*self.layers), 1)


def new_layer(key: Array, config: PretrainConfig, depth: int, inputs: int, units: int) -> Params:
    """Returns initial parameters for `Layer(config, depth, inputs, units)`, sampled with `key`."""
    return stacked.init_params(key, depth, inputs, units, config.activation, config.sparsity, config.tied)


def bind_layers(config: PretrainConfig, layers: Sequence[Params], depth: int = 0) -> list[stacked.Layer]:
    """Returns `layers`, built with `config` from index `depth`, as `deeptrackjax.autoencoder` takes them."""
    return [
        stacked.make_layer(params, index, config.activation, config.sparsity)
        for index, params in enumerate(layers, depth)
    ]


def encode(config: PretrainConfig, layers: Sequence[Params], x: Batch) -> Array:
    """Returns the code h of the last of `layers`, which were built with `config`, for clean pixels `x`."""
    return stacked.encode(bind_layers(config, layers), x)


def denoising_loss(
    config: PretrainConfig, objective: Objective, depth: int, layers: Sequence[Params], key: Array, x: Batch
) -> tuple[Float[Array, ""], Diagnostics]:
    """Returns the sum of Eq. 4 and Eq. 6, and the batch's diagnostics.

    Args:
        config: Provides the corruption, λ, ρ and sparsity_weight.
        objective: The reconstruction error and the sparsity penalty.
        depth: The index in the stack of the first of `layers`.
        layers: The parameters of consecutive layers. They encode in order and decode in reverse order.
        key: The random key of the corruption.
        x: The clean input of the first of `layers`.
    """
    stack = bind_layers(config, layers, depth)
    names = "corruption", "noise", "weight_decay", "sparsity_weight"
    keywords = {name: getattr(config, name) for name in names} | objective._asdict()
    loss = stacked.denoising_loss(stack, key, x, **keywords)
    # Under `jax.jit`, this forward pass is merged with that of the loss.
    codes = stacked.encode(stack, corrupt(key, x, config.corruption, config.noise))
    error = objective.reconstruction(x, stacked.decode(stack, codes)).mean()
    return loss, Diagnostics(error, stacked.scale_to_activity(stack[-1], codes).mean())


def encoder_weights(config: PretrainConfig, layers: Sequence[Params]) -> Params:
    """Converts `layers`, which were built with `config`, to equivalent parameters of DLT's `Encoder`."""
    return stacked.convert_to_encoder(bind_layers(config, layers))
