"""DLT's encoder (Fig. 1b) and the classifier built on it (Fig. 1c)."""

from collections.abc import Callable
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from deeptrackjax.trackers.dlt.architecture import Architecture

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh}

Params = dict[str, PyTree]  # A Flax module's parameters.


def get_layer_name(index: int) -> str:
    """Returns the name of encoder layer `index` in parameter trees and weight files."""
    return f"layer{index}"


class Encoder(nn.Module):
    """Maps flattened patches to features, by h ← f(W h + b) in each layer (Eq. 5)."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, "n features"]:
        for index, width in enumerate(self.architecture.widths):
            x = ACTIVATIONS[self.architecture.activation](nn.Dense(width, name=get_layer_name(index))(x))
        return x


class Classifier(nn.Module):
    """The encoder with a linear head. It outputs a score, whose sigmoid is the confidence."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Float[Array, "n inputs"]) -> Float[Array, " n"]:
        return nn.Dense(1, name="head")(Encoder(self.architecture, name="encoder")(x))[:, 0]


def init_encoder(key: Array, architecture: Architecture) -> Params:
    """Returns random parameters for an `Encoder` of `architecture`."""
    return Encoder(architecture).init(key, jnp.zeros((1, architecture.input_size)))["params"]


def init_classifier(
    key: Array, architecture: Architecture, encoder: Params, head_init_scale: float = 0.5
) -> Params:
    """Returns a `Classifier`'s parameters: `encoder`, and head weights uniform within ± `head_init_scale`."""
    shape = architecture.widths[-1], 1
    kernel = jax.random.uniform(key, shape, minval=-head_init_scale, maxval=head_init_scale)
    # Covers any further layers that are added to `Classifier`.
    params = Classifier(architecture).init(key, jnp.zeros((1, architecture.input_size)))["params"]
    return {**params, "encoder": encoder, "head": {"kernel": kernel, "bias": jnp.zeros(1)}}


def compute_scores(
    architecture: Architecture, params: Params, patches: Float[Array, "n inputs"]
) -> Float[Array, " n"]:
    """Applies the `Classifier` of `architecture` with `params` to `patches`, in mixed precision.

    Each dense layer multiplies in the dtype of its kernel and accumulates in float32.
    """

    def apply_dense(layer: nn.Dense, x: Array) -> Array:
        kernel, bias = layer.variables["params"]["kernel"], layer.variables["params"].get("bias", 0)
        return jnp.dot(x.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32) + bias

    return apply_with_custom_dense(Classifier(architecture), params, patches, apply_dense)


def cast_to_bfloat16(params: Params) -> Params:
    """Returns `params` with bfloat16 kernels, for `compute_scores`."""
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.ndim == 2 else x, params)


def apply_with_custom_dense(
    module: nn.Module, params: Params, inputs: Array, apply_dense: Callable[[nn.Dense, Array], Array]
) -> Array:
    """Applies `module` with `params` to `inputs`, calling `apply_dense(layer, x)` for each `nn.Dense`."""

    def intercept_call(
        method: Callable, args: tuple, kwargs: dict, context: nn.module.InterceptorContext
    ) -> object:
        if type(context.module) is nn.Dense and context.method_name == "__call__":
            return apply_dense(context.module, *args, *kwargs.values())
        return method(*args, **kwargs)

    with nn.intercept_methods(intercept_call):
        return cast(Array, module.apply({"params": params}, inputs))
