"""DeepTrack's training samples (section 2.3)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from deeptrackjax.core import boxes, memory, particles
from deeptrackjax.core.boxes import Box
from deeptrackjax.core.candidates import Candidates
from deeptrackjax.core.memory import Memory
from deeptrackjax.core.views import View
from deeptrackjax.trackers.deeptrack import network
from deeptrackjax.trackers.deeptrack.config import DeepTrackConfig
from deeptrackjax.trackers.deeptrack.cues import Cue, Regions, compute_cue_images, crop_regions
from deeptrackjax.trackers.deeptrack.network import CueSpectra

UNIT_BOX = np.array([0, 0, 1, 1], np.float32)
RESCALED_OVERSAMPLING = 0.13  # The factor on `focus` for patches at a wrong scale.


class TrainingFrame(NamedTuple):
    """One frame's regions around the target: at its own scale, a smaller one and a larger one."""

    regions: Regions
    iou: Float[Array, "3 rows columns"]  # Of each grid patch with the target.


class Batch(NamedTuple):
    """The N training samples of Eq. 2, as grid patches of a few regions."""

    spectra: CueSpectra
    indices: Int[Array, " n"]  # Into the regions' flattened grids.
    labels: Candidates


def extract_training_frame(
    view: View, box: Box, context: Array, *, config: DeepTrackConfig, cues: Sequence[Cue]
) -> TrainingFrame:
    """Crops the regions around `box` from `view`, and labels each patch with its IoU, Θ of Eq. 3.

    `context` is the size of a patch relative to `box`.
    """
    patch_boxes = boxes.scaled(box, context * _get_region_scales(config)[:, None])
    regions = crop_regions(view, patch_boxes, config.region, cues)
    return TrainingFrame(regions, boxes.overlap(_make_grid_boxes(config, context), UNIT_BOX))


def sample_batch(
    key: Array,
    frame: TrainingFrame,
    replay_buffer: Memory[TrainingFrame],
    replay_count: int,
    context: Array,
    *,
    config: DeepTrackConfig,
    cues: Sequence[Cue],
) -> Batch:
    """Samples N patches from the current `frame` and from `replay_count` frames of `replay_buffer`."""
    patch_key, replay_key, first_frame_key = jax.random.split(key, 3) if replay_count else [key] * 3
    slots = jax.random.randint(replay_key, (replay_count,), 0, replay_buffer.filled)
    is_first_frame = jax.random.bernoulli(first_frame_key, config.first_frame_probability, slots.shape)
    slots = jnp.where(is_first_frame, 0, slots)
    replayed = memory.take(replay_buffer.samples, slots)
    regions, iou = jax.tree.map(lambda current, past: jnp.concatenate([current, *past]), frame, replayed)
    density = jnp.tile(_compute_sampling_density(config, frame.iou[0]), (1 + replay_count, 1, 1))
    indices = particles.draw_systematically(patch_key, density.ravel(), config.training_samples)
    frame_indices, patch_indices = jnp.divmod(indices, frame.iou.size)
    ages = jnp.pad(memory.ages(replay_buffer, slots), (1, 0)).astype(jnp.float32)
    grid_boxes = _make_grid_boxes(config, context).reshape(-1, 4)
    labels = Candidates(iou.ravel()[indices], grid_boxes[patch_indices], ages[frame_indices])
    return Batch(network.transform_images(compute_cue_images(cues, regions)), indices, labels)


def _compute_sampling_density(
    config: DeepTrackConfig, iou: Float[Array, "rows columns"]
) -> Float[Array, "3 rows columns"]:
    """Returns each patch's weight: a Gaussian around the target, times 1 + focus · `iou`^focus_power.

    The second factor oversamples the few patches that are centered on the target, at all three scales.
    """
    gaussian = jnp.exp(-(network.make_grid(config.region) ** 2).sum(axis=-1) / (2 * config.training_sigma**2))
    scale_weights = jnp.array([1, RESCALED_OVERSAMPLING, RESCALED_OVERSAMPLING])[:, None, None]
    return gaussian * (1 + config.focus * scale_weights * iou**config.focus_power)


def _get_region_scales(config: DeepTrackConfig) -> Float[Array, "3"]:
    return jnp.exp(jnp.array([0.0, -1.0, 1.0]) * config.training_scale)


def _make_grid_boxes(config: DeepTrackConfig, context: Array) -> Float[Array, "3 rows columns 4"]:
    """Returns the box of each patch of a `TrainingFrame`, in coordinates where the target is UNIT_BOX."""
    sizes = _get_region_scales(config)[:, None, None, None] * jnp.ones_like(network.make_grid(config.region))
    return boxes.from_centre(0.5 + sizes * context * network.make_grid(config.region), sizes)
