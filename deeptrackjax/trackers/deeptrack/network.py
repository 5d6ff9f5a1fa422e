"""DeepTrack's CNN (sections 2.1 and 2.2).

Each cue has two stages of convolution, sigmoid and 2x2 average pooling: 32x32 → 10x10x9 → 1x1x18. A sigmoid
is centered, σ(z) - 1/2 = tanh(z / 2) / 2. The next bias can absorb the offset, which conditions SGD.

The CNN is fully convolutional. A 32x32 patch gets one score, and a larger region gets a score for each
patch of a grid with a stride of two pixels.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from deeptrackjax.core import backend, memory
from deeptrackjax.core.control_flow import Tree
from deeptrackjax.trackers.deeptrack import convolution
from deeptrackjax.trackers.deeptrack.convolution import Kernel, Maps, Spectra

PATCH_SIZE = 32
STRIDE = 2
GRID_SPACING = STRIDE / PATCH_SIZE  # The stride in patch sizes.
FIRST_SIZE, SECOND_SIZE = 13, 9  # Of the two layers' kernels.
HIDDEN_COUNT = 9  # The first layer's filters per cue.
FEATURE_COUNT = 18  # Per cue and patch.
WINDOW_DECAY = 0.6  # The second layer's kernels are multiplied by exp(-0.6 r²), with r = 1 at their edges.
# With small initial weights, the second layer becomes a matched filter, whose score peaks on the target.
SECOND_INIT_GAIN = 0.05
EDGE_SIGMA = 1.3  # Of the first layer's initial edge filters, in pixels.

Params = dict[str, PyTree]  # Under "params". A kernel's axes are (rows, outputs, columns, inputs).
CueImages = Float[Array, "cue region size size"]
CueSpectra = Float[Array, "cue frequency values"]  # The CNN's input, from `transform_images`.
Features = Float[Array, "*cue feature rows columns*region"]  # tanh(z / 2) of the second layer's logits z.
Scores = Float[Array, "region rows columns"]  # z = log(s1 / s2) of each patch.


class Weights(NamedTuple):
    """Ω of section 3.1."""

    filters: Params  # w_cov: the kernel and bias of the layers "first" and "second", with a leading cue axis.
    joint: Params  # w_fc: the kernel and bias of a logistic regression from all features to (s1, s2).

    @property
    def cue_count(self) -> int:
        """K: the number of cues in `filters`."""
        return len(jax.tree.leaves(self.filters)[0])


class Activations(NamedTuple):
    """The results of a forward pass that its gradient needs."""

    logits: Maps  # Of the first layer.
    hidden: Spectra  # The second layer's input.
    features: Features


def transform_images(images: CueImages) -> CueSpectra:
    """Returns the input of the CNN for `images`. It does not depend on the weights, so CNNs can share it."""
    cue_count, _, size, _ = images.shape
    # Even and odd columns become two channels, so that pooling adds slices of a row instead of neighbors.
    return convolution.transform_rows(_split_columns(images).reshape(cue_count, size, -1))


def compute_scores(weights: Weights, spectra: CueSpectra) -> Scores:
    """Applies the whole CNN f(x, Ω) to `spectra` (section 2.1)."""
    features = map_cues(lambda *inputs: compute_activations(*inputs).features, weights.filters, spectra)
    return compute_joint_scores(weights.joint, features)


@jax.jit  # Traces it once per shape.
def compute_activations(filters: Params, spectra: Spectra) -> Activations:
    """Applies a cue's `filters` to its `spectra`. Both may have a leading cue axis."""
    logits = _apply_first_layer(filters["params"]["first"], spectra)
    corners = _group_corners(logits)
    # Each corner is activated separately, so that XLA pools in the same kernel.
    pooled = functools.reduce(jnp.add, [jnp.tanh(corners[..., i, :] / 2) for i in range(4)]) / 8
    hidden = convolution.transform_rows(pooled)
    outputs = _apply_second_layer(filters["params"]["second"], hidden)
    return Activations(logits, hidden, _activate_outputs(outputs))


@jax.jit
def compute_filter_gradient(
    weights: Weights,
    spectra: CueSpectra,
    activations: Activations,
    score_gradient: Scores,
    cues: Int[Array, "*cue"],
) -> Params:
    """Returns the gradient of the filters of `cues`, given the gradient of the CNN's scores.

    It equals that part of the VJP of `compute_scores(weights, spectra)`, but reads the forward pass from
    `activations`. XLA removes the forward passes here, whose results are unused.
    """
    layers, joint_kernel, spectra, (logits, hidden, features) = memory.take(
        (weights.filters["params"], _get_joint_kernel(weights.joint), spectra, activations), cues
    )
    size, corners = features.shape[-2], _group_corners(logits)
    score_logits = jax.ShapeDtypeStruct((size, size, len(score_gradient)), jnp.float32)
    [gradient] = jax.linear_transpose(_pool_scores, score_logits)(score_gradient)
    gradient = _backpropagate_outputs(gradient.reshape(size, -1), joint_kernel, features)
    outputs, second_vjp = jax.vjp(_apply_second_layer, layers["second"], hidden)
    second, gradient = second_vjp(gradient.reshape(outputs.shape))
    [gradient] = jax.linear_transpose(convolution.transform_rows, corners[..., 0, :])(gradient)
    _, first_vjp = jax.vjp(lambda layer: _apply_first_layer(layer, spectra), layers["first"])
    [first] = first_vjp(_backpropagate_pooling(gradient, corners).reshape(logits.shape))
    return {"params": {"first": first, "second": second}}


def map_cues(function: Callable[..., Tree], *arguments: PyTree) -> Tree:
    """Returns `function(*arguments)`, for a function whose leading cue axis is optional."""
    # One cue at a time fits in a CPU's cache. All at once need fewer kernel launches on a GPU.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.map(lambda entries: function(*entries), arguments),
        default=lambda: function(*arguments),
    )


def compute_joint_scores(joint: Params, features: Features) -> Scores:
    """Applies the `joint` layer to the `features` of all cues."""
    size, bias = features.shape[2], joint["params"]["bias"]
    # The second pooling commutes with this linear layer, so it is applied to one map instead of all features.
    logits = _sum_features(_get_joint_kernel(joint), features).reshape(size, size, -1)
    return _pool_scores(logits) + (bias[0] - bias[1])


def compute_paper_score(logit: Array) -> Array:
    """Returns S = s1 exp(s1 - s2) of section 2.1, which increases from 0 to e with the `logit` z."""
    positive, negative = jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)
    return positive * jnp.exp(positive - negative)


def get_grid_size(region_size: int) -> int:
    """Returns the number of patches per row or column of a region of `region_size` pixels."""
    return (region_size - PATCH_SIZE) // STRIDE + 1


def make_grid(region_size: int) -> Float[Array, "rows columns 2"]:
    """Returns the (x, y) offset of each patch of a region from the central patch, in patch sizes."""
    grid_size = get_grid_size(region_size)
    coordinates = (jnp.arange(grid_size) - grid_size // 2) * GRID_SPACING
    return jnp.stack(jnp.meshgrid(coordinates, coordinates), axis=-1)


def init_weights(key: Array, cue_count: int) -> Weights:
    """Returns weights for `cue_count` cues, with Gaussian kernels and zero biases."""
    shapes = [
        (cue_count, FIRST_SIZE, HIDDEN_COUNT, FIRST_SIZE, 1),
        (cue_count, SECOND_SIZE, FEATURE_COUNT, SECOND_SIZE, HIDDEN_COUNT),
        (2, cue_count, FEATURE_COUNT),
    ]
    # One draw, since each call of the generator is compiled separately.
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    first, second, joint = map(jnp.reshape, jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1]), shapes)
    layers = {
        "first": {"kernel": first / FIRST_SIZE, "bias": jnp.zeros((cue_count, HIDDEN_COUNT))},
        "second": {
            "kernel": second * (SECOND_INIT_GAIN / (SECOND_SIZE * HIDDEN_COUNT**0.5)),
            "bias": jnp.zeros((cue_count, FEATURE_COUNT)),
        },
    }
    return Weights({"params": layers}, {"params": {"kernel": joint, "bias": jnp.zeros(2)}})


def init_edge_filters(weights: Weights, gains: Float[Array, " cue"]) -> Weights:
    """Sets the first layer of `weights` to Gaussian derivatives at evenly spaced orientations.

    `gains` scales each cue's filters; a cue with a gain of 0 is unchanged. A negative bias keeps each filter
    nearly inactive except on an edge of its orientation.
    """
    layers = weights.filters["params"]
    cue_count, size, filter_count = layers["first"]["kernel"].shape[:3]
    y, x = np.mgrid[:size, :size][:, :, None] - size // 2
    orientations = np.arange(filter_count) + np.arange(cue_count)[:, None] / cue_count
    angles = 2 * np.pi * orientations[:, None, :, None] / filter_count
    edges = (x * np.cos(angles) + y * np.sin(angles)) * np.exp(-(x**2 + y**2) / (2 * EDGE_SIGMA**2))
    edges /= np.linalg.norm(edges, axis=(1, 3), keepdims=True)
    gain = gains.reshape(-1, 1, 1, 1, 1)
    kernel = gain * edges[..., None] + jnp.where(gain > 0, 0.1, 1) * layers["first"]["kernel"]
    first_layer = {"kernel": kernel, "bias": layers["first"]["bias"] - gains[:, None]}
    return weights._replace(filters={"params": layers | {"first": first_layer}})


def add_class_cue(weights: Weights, detector: Weights, gain: float) -> Weights:
    """Extends the joint layer of `weights` by `gain` times the output layer of `detector` (section 3.3)."""
    joint, output = weights.joint["params"], detector.joint["params"]
    kernel = jnp.concatenate([joint["kernel"], gain * output["kernel"]], axis=1)
    bias = joint["bias"] + gain * output["bias"]
    return weights._replace(joint={"params": {"kernel": kernel, "bias": bias}})


def append_class_filters(weights: Weights, class_filters: Params | None) -> Weights:
    """Returns `weights` with the frozen `class_filters`, if any, as the filters of a last cue."""
    if class_filters is None:
        return weights
    filters = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), weights.filters, class_filters)
    return weights._replace(filters=filters)


def _apply_first_layer(layer: Params, spectra: Spectra) -> Maps:
    """Returns the logits, with the even columns of all filters followed by the odd columns."""
    kernel = layer["kernel"][..., 0]
    # The odd columns are the even columns of a shifted kernel.
    phases = [jnp.pad(kernel, [(0, 0)] * (kernel.ndim - 1) + [(i, 1 - i)]) for i in range(STRIDE)]
    kernel = _append_bias(jnp.concatenate(phases, axis=-2), jnp.tile(layer["bias"], STRIDE))
    region_count = spectra.shape[-1] // (4 * spectra.shape[-2])
    return convolution.correlate_spectra(spectra, kernel, STRIDE, region_count)


def _apply_second_layer(layer: Params, hidden: Spectra) -> Maps:
    kernel = _make_second_kernel(layer["kernel"].reshape(*layer["kernel"].shape[:-2], -1), layer["bias"])
    region_count = hidden.shape[-1] // (4 * hidden.shape[-2] * HIDDEN_COUNT)
    return convolution.correlate_spectra(hidden, kernel, HIDDEN_COUNT, region_count)


@backend.no_inline()
def _make_second_kernel(kernel: Array, bias: Array) -> Kernel:
    # A reparameterization that slows learning at the border, which mostly covers background.
    profile = np.exp(-WINDOW_DECAY * np.linspace(-1, 1, SECOND_SIZE, dtype=np.float32) ** 2)
    window = profile[:, None, None] * profile.repeat(HIDDEN_COUNT)
    return _append_bias(kernel * (window / np.sqrt(np.mean(window**2))), bias)


def _append_bias(kernel: Array, bias: Array) -> Kernel:
    column = jnp.broadcast_to(bias[..., None, :, None] / kernel.shape[-3], (*kernel.shape[:-1], 1))
    return jnp.concatenate([kernel, column], axis=-1)


def _get_joint_kernel(joint: Params) -> Float[Array, "cue feature"]:
    return joint["params"]["kernel"][0] - joint["params"]["kernel"][1]


def _group_corners(logits: Maps) -> Float[Array, "*cue rows 4 filter*columns*region"]:
    """Reshapes the first layer's `logits` so that the axis of 4 spans a 2x2 pooling window."""
    return logits.reshape(*logits.shape[:-2], logits.shape[-2] // STRIDE, 4, -1)


def _pool_scores(logits: Float[Array, "rows columns region"]) -> Scores:
    """Returns the 2x2 means of `logits`, halved since a feature is twice the centered sigmoid."""
    return jnp.moveaxis(logits[:-1, :-1] + logits[:-1, 1:] + logits[1:, :-1] + logits[1:, 1:], -1, 0) / 8


@backend.no_inline()
def _split_columns(images: CueImages) -> Float[Array, "cue rows 2 columns region"]:
    return images.reshape(*images.shape[:-1], -1, STRIDE).transpose(0, 2, 4, 3, 1)


@backend.no_inline()
def _activate_outputs(outputs: Maps) -> Features:
    return jnp.tanh(outputs.reshape(*outputs.shape[:-1], FEATURE_COUNT, -1).swapaxes(-3, -2) / 2)


@backend.no_inline()
def _sum_features(joint_kernel: Array, features: Features) -> Array:
    return joint_kernel.ravel() @ features.reshape(joint_kernel.size, -1)


@backend.no_inline()
def _backpropagate_outputs(gradient: Array, joint_kernel: Array, features: Features) -> Array:
    """Returns the gradient of the second layer's logits, given the `gradient` of `_sum_features`."""
    return gradient[:, None] * joint_kernel[..., None, :, None] * (1 - features.swapaxes(-3, -2) ** 2) / 2


@backend.no_inline()
def _backpropagate_pooling(gradient: Maps, corners: Array) -> Array:
    """Returns the gradient of the first layer's logits `corners`, given the `gradient` of the pooled maps."""
    return gradient[..., None, :] * (1 - jnp.tanh(corners / 2) ** 2) / 16
