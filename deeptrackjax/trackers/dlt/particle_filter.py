"""The observation and motion models of DLT's particle filter (sections 2 and 3.2).

`core.particles` has the filter's generic steps, and `algorithm.step` composes the two.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from deeptrackjax.core import particles
from deeptrackjax.core.backend import supports_bfloat16
from deeptrackjax.core.poses import Pose, Poses
from deeptrackjax.core.views import View
from deeptrackjax.trackers.dlt import network
from deeptrackjax.trackers.dlt.architecture import PATCH_SIZE, Architecture
from deeptrackjax.trackers.dlt.config import DLTConfig
from deeptrackjax.trackers.dlt.network import Params
from deeptrackjax.trackers.dlt.normalization import PatchNormalization, normalize_patches

MASKED_SCORE = -30.0  # Of a particle that the prefilter rejects.
TEMPLATE_GAIN = 4.0  # Scales correlations to the range of the network's scores.
MAX_CPU_BATCH_SIZE = 500  # More need over 32 MB of scratch memory, which glibc would map anew in every step.
WIDE_STEP_INTERVAL = 3  # Every third particle takes wide steps.


def score_poses(
    poses: Poses,
    view: View,
    params: Params,
    templates: Float[Array, "positives inputs"],
    normalization: PatchNormalization,
    *,
    architecture: Architecture,
    scorer: str = "network",
    prefilter_top_k: int = 0,
    use_bfloat16: bool = False,
) -> Float[Array, " n"]:
    """Scores each particle by a forward pass on its patch (section 3.2). The confidence is σ(score).

    Args:
        poses: The particles.
        view: The search region of the current frame.
        params: The classifier's parameters.
        templates: The positive samples, for `match_templates`.
        normalization: Converts patches to inputs.
        architecture: The classifier's architecture.
        scorer: "network", or "template" to score by `match_templates` alone.
        prefilter_top_k: If positive, the network scores only this many particles, the best by
            `match_templates`. The others get MASKED_SCORE.
        use_bfloat16: Whether to multiply in bfloat16 on devices that support it.
    """
    if use_bfloat16 and supports_bfloat16():
        params = network.cast_to_bfloat16(params)

    def score_with(score_inputs: Callable[[Array], Array], poses: Poses) -> Array:
        return particles.score_particles(
            lambda patches: score_inputs(normalize_patches(patches, normalization)),
            view,
            poses,
            patch_size=PATCH_SIZE,
            context=normalization.context,
            color=architecture.colour,
            cpu_batch_size=MAX_CPU_BATCH_SIZE,
        )

    apply_network = functools.partial(network.compute_scores, architecture, params)
    apply_templates = functools.partial(match_templates, templates=templates)
    if scorer == "template":
        return score_with(apply_templates, poses)
    if not 0 < prefilter_top_k < len(poses):
        return score_with(apply_network, poses)
    indices = jax.lax.top_k(score_with(apply_templates, poses), prefilter_top_k)[1]
    return jnp.full(len(poses), MASKED_SCORE).at[indices].set(score_with(apply_network, poses[indices]))


def match_templates(
    patches: Float[Array, "n inputs"], templates: Float[Array, "positives inputs"]
) -> Float[Array, " n"]:
    """Scores each of `patches` by its maximum plus its mean normalized cross-correlation with `templates`."""
    correlations = jax.nn.standardize(patches) @ jax.nn.standardize(templates).T / patches.shape[1]
    return TEMPLATE_GAIN * (correlations.max(axis=1) + correlations.mean(axis=1) - 1)


def compute_motion_sigmas(config: DLTConfig, pose: Pose) -> Pose:
    """Returns the standard deviations of the transition q(sᵗ | sᵗ⁻¹) from `pose` (section 3.2)."""
    width, aspect = pose[2], pose[4]
    translation_unit, scale_unit = (
        (width * jnp.sqrt(aspect), width) if config.motion_units == "relative" else (1, PATCH_SIZE)
    )
    xy_sigma, aspect_sigma = config.translation_sigma * translation_unit, config.aspect_sigma * aspect
    width_sigma = config.scale_sigma * scale_unit
    return jnp.array(
        [xy_sigma, xy_sigma, width_sigma, config.rotation_sigma, aspect_sigma, config.skew_sigma]
    )


def compute_particle_sigmas(config: DLTConfig, pose: Pose) -> Poses:
    """Returns each particle's `compute_motion_sigmas`. Some are widened in x and y, to cover fast motion."""
    is_wide = (np.arange(config.particles)[:, None] % WIDE_STEP_INTERVAL == 0) & (np.arange(6) < 2)
    return compute_motion_sigmas(config, pose) * jnp.where(is_wide, config.leap, 1)


def compute_motion_penalty(config: DLTConfig, last_pose: Pose, poses: Poses) -> Float[Array, " n"]:
    """Returns motion_prior · log(1 + (d / σ)²), a Student-t prior on the distance d from `last_pose`."""
    offsets = (poses - last_pose)[:, :2] / jnp.maximum(compute_motion_sigmas(config, last_pose)[0], 1e-6)
    return config.motion_prior * jnp.log1p((offsets**2).sum(axis=1))
