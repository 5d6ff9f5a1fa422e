"""Sampling and augmentation of the box head's training examples.

An example is a triplet of crops: the first frame's template, a recent frame's template, and the search crop.
Positions are in target coordinates, in which the target's tight box spans -0.5 to 0.5 in every frame.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from deeptrackjax.core import cues
from deeptrackjax.pretraining.box_head import synthetic_objects
from deeptrackjax.pretraining.box_head.crop_dataset import CropDataset, Plane
from deeptrackjax.pretraining.box_head.synthetic_objects import RandomStream, SyntheticObject
from deeptrackjax.trackers.dcf import box_head

BACKGROUND_TARGET_PROBABILITY = 0.2  # That a target which is not an annotated one is a background patch.
ABSENT_PROBABILITY = 0.14
MIN_VISIBLE_FRACTION = 0.25  # A target that is occluded further counts as absent.
IS_SEARCH_CROP = np.array([False, False, True])
EDGE_SIGNS = np.array([-1, -1, 1, 1])  # The outward directions of the left, top, right and bottom edges.

Crops = Float[Array, "crops 3 size size"]
Coordinates = Float[Array, "crops 2 size"]  # The x of each column and the y of each row.


class Triplet(NamedTuple):
    """One training example, with the labels of its search crop."""

    crops: Float[Array, "3 size size 3"]
    edges: Float[Array, "4"]  # The target's edges, in the units of `box_head.Prediction`.
    is_present: Bool[Array, ""]
    is_synthetic: Bool[Array, ""]
    mask: Float[Array, "cells cells"]  # The fraction of each cell that a synthetic target covers.


def sample_triplet(key: Array, dataset: CropDataset, real_probability: float) -> Triplet:
    """Samples an example from `dataset` with the random `key`.

    With `real_probability` its target is an annotated one, and otherwise a synthetic object or a patch of
    background.
    """
    key, objects_key, photometric_key = jax.random.split(key, 3)
    rng = RandomStream(key)
    is_real = rng.bernoulli(real_probability)
    is_synthetic = ~is_real & ~rng.bernoulli(BACKGROUND_TARGET_PROBABILITY)
    # The target may be missing from the search crop and, as after a drift, from the recent template too.
    is_missing = rng.bernoulli(ABSENT_PROBABILITY) & jnp.array([False, rng.bernoulli(0.25), True])

    edges = _sample_annotation(rng)
    centers, sizes = _sample_crop_boxes(rng, edges)
    pixel_centers = box_head.get_cell_centers(box_head.CROP_SIZE)[0, :, 0]
    coordinates = centers[..., None] + sizes[..., None] * pixel_centers
    # A simulated frame border repeats its pixels outward and clips the box.
    borders = jnp.where(rng.bernoulli(0.035, 4), rng.uniform(0, 0.7, 4), 9) * EDGE_SIGNS
    coordinates = coordinates.at[2].set(jnp.clip(coordinates[2], borders[:2, None], borders[2:, None]))
    edges = jnp.r_[jnp.maximum(edges[:2], borders[:2]), jnp.minimum(edges[2:], borders[2:])]

    source_indices = _sample_source_indices(rng, dataset, is_real, is_synthetic, is_missing)
    crops = _warp_sources(rng, dataset, source_indices, coordinates, is_real, is_synthetic)
    crops, target_mask, occluded_fraction = _composite_objects(
        objects_key, dataset, crops, coordinates, source_indices[0], is_synthetic, is_missing
    )
    edges = (edges - jnp.tile(centers[2], 2)) / jnp.tile(sizes[2], 2)
    is_in_crop = (jnp.abs(edges[:2] + edges[2:]) < box_head.CONTEXT_FACTOR).all()
    return Triplet(
        crops=jnp.moveaxis(_apply_photometric_augmentation(photometric_key, crops), 1, -1),
        edges=edges,
        is_present=~is_missing[2] & (occluded_fraction < 1 - MIN_VISIBLE_FRACTION) & is_in_crop,
        is_synthetic=is_synthetic,
        mask=cues.mean_pool(target_mask[::2, ::2], box_head.STRIDE // 2),
    )


def _sample_annotation(rng: RandomStream) -> Float[Array, "4"]:
    """Samples the edges of a user's box: usually tight, sometimes padded or around a part of the target."""
    padding = jnp.where(rng.bernoulli(0.08), rng.uniform(0, 0.55), 0)
    jitter_std = jnp.where(rng.bernoulli(0.25), rng.uniform(0, 0.12), 0.01)
    margins = (padding + rng.normal(jitter_std, 4)).clip(-0.3)
    return (0.5 + margins) * EDGE_SIGNS


def _sample_crop_boxes(rng: RandomStream, edges: Array) -> tuple[Float[Array, "3 2"], Float[Array, "3 2"]]:
    """Samples the centers and sizes of the boxes that the three crops are taken around.

    The first equals `edges`. The recent one has a tracker's error, which the search box often inherits.
    """

    def sample_error(shift_std: Array, scale_std: Array) -> Array:
        return jnp.stack([rng.normal(shift_std, 2), rng.normal(scale_std) + rng.normal(scale_std, 2)])

    drift_std = rng.log_uniform(0.015, 0.3)
    recent_error = sample_error(0.7 * drift_std, drift_std)
    shift_std = jnp.where(rng.bernoulli(0.08), 0.4, rng.log_uniform(0.03, 0.25))
    search_error = recent_error * rng.bernoulli(0.6) + sample_error(shift_std, rng.log_uniform(0.02, 0.18))
    errors = jnp.stack([jnp.zeros((2, 2)), recent_error, search_error])
    size = edges[2:] - edges[:2]
    return (edges[:2] + edges[2:]) / 2 + size * errors[:, 0], size * jnp.exp(errors[:, 1])


def _sample_source_indices(
    rng: RandomStream, dataset: CropDataset, is_real: Array, is_synthetic: Array, is_missing: Bool[Array, "3"]
) -> Int[Array, "3"]:
    """Samples the index of the crop in `dataset` that each crop of the triplet is resampled from."""
    frame_count = len(dataset.sequence_ranges)
    frame = rng.randint(0, frame_count)
    start, stop = dataset.sequence_ranges[frame]
    first = jnp.where(rng.bernoulli(0.8), rng.randint(start, stop), frame + rng.randint(-8, 9))
    recent = jnp.where(rng.bernoulli(0.12), first, frame + rng.randint(1, 6) * jnp.sign(rng.normal(1)))
    targets = 2 * jnp.clip(jnp.stack([first, recent, frame]), start, stop - 1).astype(jnp.int32)
    background, other_background = 2 * frame + 1, 2 * rng.randint(0, frame_count) + 1
    first_background = jnp.where(is_synthetic & rng.bernoulli(0.6), other_background, background)
    backgrounds = jnp.stack([first_background, background, background])
    # A missing annotated target is replaced by its frame's background, or by another sequence's target.
    other_frame = rng.randint(0, frame_count)
    use_other_target = ((other_frame < start) | (other_frame >= stop)) & rng.bernoulli(0.25)
    replacement = jnp.where(
        is_real, jnp.where(use_other_target, 2 * other_frame, background), other_background
    )
    return jnp.where(is_missing & ~is_synthetic, replacement, jnp.where(is_real, targets, backgrounds))


def _warp_sources(
    rng: RandomStream,
    dataset: CropDataset,
    source_indices: Int[Array, "3"],
    coordinates: Coordinates,
    is_real: Array,
    is_synthetic: Array,
) -> Crops:
    """Resamples the crops `source_indices` of `dataset` at `coordinates`, under random affine transforms.

    The transforms flip, transpose and shear. Behind a synthetic target they also scale and translate.
    """
    flips = jnp.where(rng.bernoulli(np.array([0.5, 0.2]), 2), -1, 1)
    flips = jnp.tile(flips, (3, 1)).at[0, 0].multiply(jnp.where(is_real & rng.bernoulli(0.2), -1, 1))
    ages = np.array([1, 0.3, 0])[:, None]
    shears = rng.normal(0.05, 2) + ages * rng.normal(0.08, 3, 2)
    matrices = (np.eye(2) + shears[..., None] * (1 - np.eye(2))) * flips[:, None]
    matrices = jnp.where(rng.bernoulli(0.25), matrices[:, ::-1], matrices)
    matrices *= jnp.where(is_synthetic, rng.log_uniform(0.5, 1.5), 1)
    shifts = 0.5 + is_synthetic * rng.normal(1, 3, 2) * ages * rng.log_uniform(0.1, 2)

    def warp_source(arguments: tuple[Array, Array, Array, Array]) -> Array:
        index, matrix, shift, (columns, rows) = arguments
        box = dataset.boxes[index]
        x, y = (
            box[axis]
            + box[2 + axis] * (shift[axis] + matrix[axis, 0] * columns + matrix[axis, 1] * rows[:, None])
            for axis in range(2)
        )
        return dataset.sample_colors(index, x, y)

    crops = jax.lax.map(warp_source, (source_indices, matrices, shifts, coordinates))
    # Some backgrounds are blended with a uniform color, to imitate skies, walls and laboratory floors.
    blend_weight = is_synthetic * rng.bernoulli(0.2) * rng.uniform(0.7, 1.2).clip(max=1)
    return crops + blend_weight * (rng.uniform(0, 1) + rng.normal(0.07, 3, 1, 1) - crops)


def _composite_objects(
    key: Array,
    dataset: CropDataset,
    crops: Crops,
    coordinates: Coordinates,
    first_source_index: Array,
    is_synthetic: Array,
    is_missing: Bool[Array, "3"],
) -> tuple[Crops, Plane, Float[Array, ""]]:
    """Draws three optional layers over each crop: a distractor, the synthetic target and an occluder.

    Args:
        key: The random key.
        dataset: The source of textures.
        crops: The crops to draw over.
        coordinates: The target coordinates of their pixels.
        first_source_index: The source of the first crop, whose texture a distractor may share.
        is_synthetic: Whether the target is a synthetic object.
        is_missing: Whether the target is missing from each crop.

    Returns:
        The crops, and the target's mask and occluded fraction in the search crop.
    """
    key, objects_key, deformation_key = jax.random.split(key, 3)
    rng = RandomStream(key)
    textures = jnp.stack([rng.randint(0, len(dataset.boxes)) for _ in range(3)])
    textures = textures.at[0].set(
        jnp.where(~is_synthetic & rng.bernoulli(0.6), first_source_index, textures[0])
    )
    objects = jax.vmap(lambda key, index: synthetic_objects.sample_object(RandomStream(key), dataset, index))(
        jax.random.split(objects_key, 3), textures
    )
    # From here on, the leading axes are [layer, crop]. A distractor or occluder may be a copy of the target.
    is_target_copy = is_synthetic & rng.bernoulli(np.array([0.45, 0, 0.15]), 3)
    object_indices = jnp.tile(jnp.where(is_target_copy, 1, np.arange(3))[:, None], 3)
    object_indices = object_indices.at[1].set(jnp.where(is_missing, 2, 1))
    crop_strengths = rng.log_uniform(0.15, 1.3) * jnp.stack([1, rng.uniform(0.05, 0.5), 0])
    strengths = jnp.tile(crop_strengths, (3, 1)).at[::2].add(0.15)

    phases = rng.uniform(0, 2 * np.pi, 3, 1, 1) + np.array([0, np.pi / 2])
    distances = jnp.stack([rng.uniform(0.7, 1.4), 0, rng.uniform(0.1, 1)])[:, None, None]
    motion = rng.normal(1, 3, 3, 2) * np.array([1, 0, 1])[:, None, None] * np.array([0.4, 0.25, 0])[:, None]
    centers = distances * jnp.cos(phases) + motion
    sizes = jnp.exp(rng.normal(1, 3, 1, 2) * np.array([0.2, 0, 0.5])[:, None, None])
    has_distractor = rng.bernoulli(jnp.where(is_synthetic, 0.5, 0.15)) & (
        IS_SEARCH_CROP | rng.bernoulli(0.5, 3)
    )
    has_occluder = rng.bernoulli(0.22) & (IS_SEARCH_CROP | rng.bernoulli(np.array([0.05, 0.5, 1]), 3))
    is_drawn = jnp.stack([has_distractor, is_synthetic & (~is_missing | rng.bernoulli(0.3)), has_occluder])

    def deform_layer(key: Array, index: Array, strength: Array) -> SyntheticObject:
        original = jax.tree.map(lambda field: field[index], objects)
        return synthetic_objects.deform_object(RandomStream(key), original, strength)

    deformed = jax.vmap(jax.vmap(deform_layer))(
        jax.random.split(deformation_key, (3, 3)), object_indices, strengths
    )
    object_coordinates = (coordinates - centers[..., None]) / sizes[..., None]

    def add_layer(crop: Array, layer: tuple[Array, SyntheticObject, Array]) -> tuple[Array, Array]:
        should_draw, synthetic, (x, y) = layer

        def draw_object() -> tuple[Array, Array]:
            colors, opacity = synthetic_objects.rasterize_object(
                synthetic, dataset, jnp.stack(jnp.meshgrid(x, y))
            )
            return crop + opacity * (colors - crop), opacity

        return jax.lax.cond(should_draw, draw_object, lambda: (crop, jnp.zeros(crop.shape[1:])))

    layers = jax.tree.map(lambda field: field.swapaxes(0, 1), (is_drawn, deformed, object_coordinates))
    crops, opacities = jax.lax.map(lambda arguments: jax.lax.scan(add_layer, *arguments), (crops, layers))
    # Other targets have no mask, so the ellipse inscribed in the box approximates it.
    ellipse = coordinates[2, 0] ** 2 + coordinates[2, 1, :, None] ** 2 < 0.25
    target_mask = jnp.where(is_synthetic, opacities[2, 1], ellipse)
    return crops, target_mask, (target_mask * opacities[2, 2]).sum() / (target_mask.sum() + 1e-3)


def _apply_photometric_augmentation(key: Array, crops: Crops) -> Crops:
    """Randomizes the color, exposure, noise and blur of `crops`.

    Most changes are common to the three crops. The lighting differs most in the first, which is the oldest.
    """
    key, noise_key = jax.random.split(key)
    rng, size = RandomStream(key), crops.shape[-1]
    permutation = jnp.where(rng.bernoulli(0.4), rng.uniform(0, 1, 3).argsort(), np.arange(3))
    channels = jnp.split(crops, 3, axis=1)
    red, green, blue = (channel * (permutation == i)[:, None, None] for i, channel in enumerate(channels))
    crops, gray = red + green + blue, sum(channels) / 3
    crops = gray + (crops - gray) * rng.log_uniform(0.5, 1.7) * rng.bernoulli(0.85)
    crops = jnp.where(rng.bernoulli(0.08), 1 - crops, crops)
    strengths = np.array([1, 0.35, 0.2])[:, None, None, None] * rng.log_uniform(0.1, 1.5)
    log_gain = rng.normal(0.25) + rng.normal(0.08, 3, 1, 1) + strengths * rng.normal(0.3, 3, 1, 1, 1)
    log_gain += strengths * rng.normal(0.08, 3, 3, 1, 1)
    crops = crops * jnp.exp(log_gain - 0.1) + rng.normal(0.06) + strengths * rng.normal(0.06, 3, 1, 1, 1)

    # A low resolution blurs all three crops, and motion blurs single ones.
    base_sigmas = jnp.where(rng.bernoulli(0.4), rng.uniform(0.5, 2), 0.4) * jnp.exp(rng.normal(0.25, 2))
    sigmas = base_sigmas * jnp.exp(rng.normal(0.2, 3, 1)) + rng.uniform(0, 3, 3, 2) * rng.bernoulli(
        0.07, 3, 2
    )
    distances = np.arange(size) - np.arange(size)[:, None]
    kernels = jnp.maximum(1 - (distances / (2.6 * sigmas[..., None, None])) ** 2, 0) ** 2
    kernels /= kernels.sum(axis=-1, keepdims=True)
    noise = jax.random.bits(noise_key, (3, 1, size, size), jnp.uint8) / 127.5 - 1
    crops += noise * rng.log_uniform(0.003, 0.07)
    crops = jnp.einsum("tchw,txw->tchx", crops, kernels[:, 0])
    return jnp.clip(jnp.einsum("tyh,tchx->tcyx", kernels[:, 1], crops), 0, 1)
