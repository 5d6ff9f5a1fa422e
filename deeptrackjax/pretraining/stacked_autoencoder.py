"""DLT's stacked denoising autoencoder (section 3.1.2), as pure functions that need no config."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from deeptrackjax import __version__
from deeptrackjax.core import autoencoder_losses as losses
from deeptrackjax.core import plugins
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import files
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dlt.architecture import MID_GRAY, PATCH_SIZE, Architecture
from deeptrackjax.trackers.dlt.network import ACTIVATIONS, Params, get_layer_name

Inputs = Float[Array, "*n inputs"]
Codes = Float[Array, "*n units"]

CORRUPTIONS = "gaussian", "masking", "salt_and_pepper"
NOISE = 0.0004  # The variance of the Gaussian corruption, from section 4.1.
PENALTY_KEYWORDS = "params", "inputs", "encode", "key"


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params"],
    meta_fields=["activation", "input_mean", "sparsity"],
)
@dataclasses.dataclass(frozen=True)
class Layer:
    """One autoencoder of a stack. It is a pytree whose only leaves are `params`, so Optax can update it.

    The other fields are static. They stay with the parameters, so no two calls can disagree on them.
    """

    # W is "kernel", [inputs, units], and b is "bias". b' is "decoder_bias". Unless the weights are tied, W'ᵀ
    # is "decoder_kernel".
    params: Params
    activation: str = "sigmoid"  # f: "sigmoid" or "tanh".
    input_mean: float = 0.0  # μ. Subtracting it reparameterizes b, which conditions gradient descent.
    sparsity: float = losses.SPARSITY  # ρ, the target mean of the activations when scaled to [0, 1].


def init(
    key: Array,
    input_size: int = Architecture().input_size,
    widths: Sequence[int] = Architecture().widths,
    *,
    activation: str = "sigmoid",
    sparsity: float = losses.SPARSITY,
    tied: bool = True,
) -> list[Layer]:
    """Returns the layers of a new autoencoder for inputs in [0, 1]. Any slice of them is an autoencoder too.

    Args:
        key: A random key.
        input_size: The number of values in an input. `dlt` takes 1024 (32×32 gray) or 3072 (32×32×3 RGB).
        widths: The number of units in each layer.
        activation: f in Eq. 5: "sigmoid" or "tanh".
        sparsity: ρ in Eq. 6. The units start at this mean, and `denoising_loss` holds them to it.
        tied: Whether the decoder uses the encoder's weights, W' = Wᵀ.
    """
    if np.ndim(input_size) or np.ndim(widths) != 1 or not len(widths) or min(input_size, *widths) < 1:
        raise InputError(
            f"expected a positive input_size and a list of widths, not {input_size} and {widths}"
        )
    if activation not in ACTIVATIONS:
        raise InputError(f"activation must be {' or '.join(ACTIVATIONS)}, not {activation!r}")
    if not 0 < sparsity < 1:
        raise InputError(f"sparsity must be above 0 and below 1, not {sparsity}")
    sizes, layers = (input_size, *widths), []
    for depth, layer_key in enumerate(jax.random.split(key, len(widths))):
        params = init_params(layer_key, depth, *sizes[depth : depth + 2], activation, sparsity, tied)
        layers.append(make_layer(params, depth, activation, sparsity))
    return layers


def corrupt(key: Array, x: Inputs, kind: str = "gaussian", noise: float = NOISE) -> Inputs:
    """Returns x̃ of Eq. 5: the input `x`, corrupted with the random `key`.

    The `kind` "gaussian" adds noise of variance `noise`. "masking" sets a fraction `noise` of the values to
    0, and "salt_and_pepper" sets that fraction to 0 or 1 with equal probability.
    """
    if kind not in CORRUPTIONS:
        raise InputError(f"the corruption must be one of {', '.join(CORRUPTIONS)}, not {kind!r}")
    if kind == "gaussian":
        return x + noise**0.5 * jax.random.normal(key, x.shape)
    uniform = jax.random.uniform(key, x.shape)
    return jnp.where(uniform < noise, 0.0 if kind == "masking" else uniform < noise / 2, x)


def encode(layers: Sequence[Layer], x: Inputs) -> Codes:
    """Returns the code of `x`, one flattened input or a batch: h = f(W (x - μ) + b) in each of `layers`."""
    for layer in layers:
        _check_inputs(layer, x)
        preactivation = (x - layer.input_mean) @ layer.params["kernel"] + layer.params["bias"]
        x = ACTIVATIONS[layer.activation](preactivation)
    return x


def decode(layers: Sequence[Layer], codes: Codes) -> Inputs:
    """Returns the reconstruction from `codes`: x̂ = f(W' (h - μₕ) + b') in each of `layers`, last to first.

    μₕ is the target mean of h: ρ for the sigmoid, and 2 ρ - 1 for tanh.
    """
    for layer in reversed(layers):
        if "decoder_bias" not in layer.params:
            raise InputError("these layers have no decoder, since a weights file stores only the encoder")
        centered = codes - _get_code_mean(layer.activation, layer.sparsity)
        preactivation = jnp.einsum("...u,iu->...i", centered, get_kernels(layer)[1])
        codes = ACTIVATIONS[layer.activation](preactivation + layer.params["decoder_bias"])
    return codes


def denoising_loss(
    layers: Sequence[Layer],
    key: Array,
    x: Float[Array, "n inputs"],
    *,
    corruption: str = "gaussian",
    noise: float = NOISE,
    weight_decay: float = losses.WEIGHT_DECAY,
    sparsity_weight: float = losses.SPARSITY_WEIGHT,
    reconstruction: losses.Reconstruction = losses.squared_error,
    penalty: losses.Penalty = losses.sparsity_cross_entropy,
) -> Float[Array, ""]:
    """Returns `losses.sparsity_penalized_loss` of x̂ = decode(layers, encode(layers, corrupt(key, x))).

    That is mean ‖x - x̂‖² + Σ over layers of [λ (‖W‖² + ‖W'‖²) + β H(ρ ‖ ρ̂)], with the ρ given to `init`.

    Args:
        layers: The autoencoder. To train only layer i, pass `layers[i : i + 1]` and `encode(layers[:i], x)`.
        key: The random key of the corruption.
        x: A batch of clean inputs.
        corruption: The `kind` of `corrupt`.
        noise: The `noise` of `corrupt`.
        weight_decay: λ.
        sparsity_weight: β.
        reconstruction: Replaces ‖x - x̂‖². It maps x and x̂ to one error per sample.
        penalty: Replaces H. It maps a layer's `[n, units]` activations, scaled to [0, 1], and ρ to a scalar.
            By naming them as keywords, it also gets the layer's `params`, its `[n, inputs]` `inputs`, the
            function `encode` from those to the activations, and a random `key`.
    """
    if x.ndim != 2:
        raise InputError(f"x must be a batch of flattened inputs, [n, inputs], not shape {x.shape}")
    _check_inputs(layers[0], x)
    hidden, activity, penalties = corrupt(key, x, corruption, noise), [], []
    for index, layer in enumerate(layers):
        keywords = get_penalty_keywords(penalty, layer, hidden, jax.random.fold_in(key, index))
        penalties.append(functools.partial(penalty, **keywords))
        hidden = encode([layer], hidden)
        activity.append(scale_to_activity(layer, hidden))
    return losses.sparsity_penalized_loss(
        x,
        decode(layers, hidden),
        activity,
        [get_kernels(layer) for layer in layers],
        weight_decay=weight_decay,
        sparsity=[layer.sparsity for layer in layers],
        sparsity_weight=sparsity_weight,
        reconstruction=reconstruction,
        penalty=penalties,
    )


def save_encoder(
    path: str | Path, layers: Sequence[Layer], provenance: Mapping[str, object] | None = None
) -> None:
    """Writes the encoder of `layers` to `path` in float32, for `--tracker=dlt --weights=PATH`.

    Raises `InputError`, and writes nothing, if `dlt` cannot use the layers or a weight is not finite.
    `provenance` is any JSON data to record in the file.
    """
    architecture = _infer_architecture(layers)
    files.check_writable(Path(path))
    metadata = {"version": __version__, "provenance": provenance}
    weight_files.save_encoder(Path(path), convert_to_encoder(layers), architecture, metadata, np.float32)


def load_encoder(path: str | Path | None = None) -> list[Layer]:
    """Returns the layers of the weights file `path`, or of the bundled encoder. They have no decoder."""
    architecture, params = weight_files.load_encoder(Path(path or weight_files.ENCODER_PATH))
    return [Layer(params[get_layer_name(depth)], architecture.activation) for depth in range(len(params))]


def declare_params(
    scope: flax.core.Scope | nn.Module,
    depth: int,
    input_size: int,
    width: int,
    activation: str,
    sparsity: float,
    tied: bool,
) -> Params:
    """Declares in `scope` the parameters of the layer at index `depth`. See `init` for the rest."""
    kernel_init = nn.initializers.variance_scaling(0.25, "fan_in", "normal")
    # Units are initialized to the target sparsity. For tanh, (tanh(z) + 1) / 2 = sigmoid(2 z).
    initial_bias = jax.scipy.special.logit(sparsity) / (2 if activation == "tanh" else 1)
    initializers = {
        "kernel": (kernel_init, (input_size, width)),
        "bias": (nn.initializers.constant(initial_bias), (width,)),
        "decoder_bias": (nn.initializers.constant(initial_bias if depth else 0.0), (input_size,)),
    }
    if not tied:
        initializers["decoder_kernel"] = initializers["kernel"]
    return {name: scope.param(name, *arguments) for name, arguments in initializers.items()}


def init_params(key: Array, *arguments: object) -> Params:
    """Returns the parameters of `declare_params(scope, *arguments)`, sampled with `key`."""
    return flax.core.init(declare_params)(key, *arguments)[0]


def make_layer(params: Params, depth: int, activation: str, sparsity: float) -> Layer:
    """Returns the layer at index `depth` of a stack whose layers all have `activation` and `sparsity`."""
    return Layer(params, activation, _get_code_mean(activation, sparsity) if depth else MID_GRAY, sparsity)


def get_kernels(layer: Layer) -> tuple[Array, Array]:
    """Returns W and W'ᵀ of `layer`, which are the same array if its weights are tied."""
    return layer.params["kernel"], layer.params.get("decoder_kernel", layer.params["kernel"])


def scale_to_activity(layer: Layer, codes: Codes) -> Codes:
    """Scales the `codes` of `layer` from the range of its activation function to [0, 1]."""
    return (codes + 1) / 2 if layer.activation == "tanh" else codes


def get_penalty_keywords(penalty: losses.Penalty, layer: Layer, inputs: Inputs, key: Array) -> dict:
    """Returns the `PENALTY_KEYWORDS` that `penalty` names and has not bound, as a pytree."""
    encode_inputs = jax.tree_util.Partial(_compute_activity, layer)
    values = dict(zip(PENALTY_KEYWORDS, (layer.params, inputs, encode_inputs, key), strict=True))
    names = plugins.list_keywords(penalty, 1, reserved_names=getattr(penalty, "keywords", ()))
    return {name: value for name, value in values.items() if name in names}


def convert_to_encoder(layers: Sequence[Layer]) -> Params:
    """Returns the parameters of DLT's `Encoder` that compute the codes of `layers`, with μ folded into b."""
    return {
        get_layer_name(depth): {
            "kernel": layer.params["kernel"],
            "bias": layer.params["bias"] - layer.input_mean * layer.params["kernel"].sum(axis=0),
        }
        for depth, layer in enumerate(layers)
    }


def _compute_activity(layer: Layer, inputs: Inputs) -> Codes:
    return scale_to_activity(layer, encode([layer], inputs))


def _get_code_mean(activation: str, sparsity: float) -> float:
    return 2 * sparsity - 1 if activation == "tanh" else sparsity


def _check_inputs(layer: Layer, x: Inputs) -> None:
    input_size = len(layer.params["kernel"])
    if x.shape[-1:] != (input_size,):
        raise InputError(f"x must be flattened to {input_size} values per input, not shape {x.shape}")
    if x.dtype == np.uint8:
        raise InputError("x must be floats in [0, 1], not uint8: divide it by 255")


def _infer_architecture(layers: Sequence[Layer]) -> Architecture:
    """Returns the architecture of `layers`. Raises `InputError` if `dlt` cannot use them."""
    if not (isinstance(layers, Sequence) and layers and all(isinstance(layer, Layer) for layer in layers)):
        raise InputError("layers must be a nonempty list of autoencoder.Layer, as autoencoder.init returns")
    activations = sorted({layer.activation for layer in layers})
    if len(activations) > 1 or activations[0] not in ACTIVATIONS:
        raise InputError(f"dlt needs all layers to use sigmoid or all to use tanh, not {activations}")
    input_size = len(layers[0].params["kernel"])
    widths = tuple(layer.params["kernel"].shape[-1] for layer in layers)
    architecture = Architecture(widths, activations[0], colour=input_size != PATCH_SIZE**2)
    if input_size != architecture.input_size:
        raise InputError(
            f"dlt needs an input_size of 1024 (32x32 gray) or 3072 (32x32 RGB), not {input_size}"
        )
    for depth, (layer, size, width) in enumerate(zip(layers, (input_size, *widths), widths, strict=False)):
        shapes = layer.params["kernel"].shape, layer.params["bias"].shape
        if shapes != (expected := ((size, width), (width,))):
            raise InputError(
                f"the kernel and bias of layer {depth} must have shapes {expected}, not {shapes}"
            )
    return architecture
