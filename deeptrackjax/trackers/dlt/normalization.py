"""Converts image patches to the inputs of DLT's network."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from deeptrackjax.core import cues, poses
from deeptrackjax.core.poses import Patches, Poses
from deeptrackjax.core.views import View
from deeptrackjax.trackers.dlt.architecture import MID_GRAY, PATCH_SIZE

CONTRAST_FLOOR = 0.01  # Keeps normalization from amplifying the noise of a flat patch.
LOCAL_SIGMA = 4.0  # Of the Gaussian window for local statistics, in patch pixels.


class PatchNormalization(NamedTuple):
    """The settings of these names. They are part of the state, since its network was trained with them."""

    context: Float[Array, ""]
    contrast: Float[Array, ""]
    local_contrast: Float[Array, ""]


def extract_inputs(
    view: View, samples: Poses, normalization: PatchNormalization, is_color: bool
) -> Float[Array, "n inputs"]:
    """Returns `normalize_patches` of the patch of `view` at each of the poses `samples`."""
    patches = poses.extract_patches(
        view, samples, patch_size=PATCH_SIZE, context=normalization.context, color=is_color
    )
    return normalize_patches(patches, normalization)


def normalize_patches(patches: Patches, normalization: PatchNormalization) -> Float[Array, "n inputs"]:
    """Flattens `patches`, each with a mean of 1/2 and a standard deviation of `contrast` unless it is 0."""
    raw = jnp.moveaxis(patches.reshape(*patches.shape[:3], -1), -1, 1)
    normalized = MID_GRAY + normalization.contrast * _standardize_patches(raw, normalization.local_contrast)
    return jnp.moveaxis(jnp.where(normalization.contrast > 0, normalized, raw), 1, -1).reshape(len(raw), -1)


def _standardize_patches(images: Float[Array, "n channels size size"], local_weight: Array) -> Array:
    """Standardizes `images` by a mix of local statistics, with `local_weight`, and whole-patch statistics."""

    def compute_mean(x: Array) -> Array:
        local_mean = local_weight * cues.blur(x, LOCAL_SIGMA)
        return local_mean + (1 - local_weight) * x.mean(axis=(1, 2, 3), keepdims=True)

    residual = images - compute_mean(images)
    return residual * jax.lax.rsqrt(compute_mean(residual**2) + CONTRAST_FLOOR**2)
