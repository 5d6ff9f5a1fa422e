"""Runs SAM on a crop and selects one of its masks: from a box, from a point, or from the memory bank.

`config` is the tracker's, `sam` is the network bound to its weights, and `view` has the frame's pixels.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from deeptrackjax.core import boxes, patches
from deeptrackjax.core.boxes import Box, Pair
from deeptrackjax.core.masks import Segment
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.core.views import View
from deeptrackjax.trackers.sam2 import mask_ops
from deeptrackjax.trackers.sam2.config import PreciseConfig
from deeptrackjax.trackers.sam2.decoder import MaskPredictions, PointLabel
from deeptrackjax.trackers.sam2.hiera import Features
from deeptrackjax.trackers.sam2.memory import MemoryBank, MemoryEntry
from deeptrackjax.trackers.sam2.motion import MotionState, Scalar, get_context_crop, predict_box, select_crop
from deeptrackjax.trackers.sam2.network import Sam

# Box prompts.
PROMPT_SCALES = (1.0, 0.75)  # SAM segments the background for a loose box, so it also gets a smaller one.
# For each scale, the bonus of SAM's mask for unambiguous prompts. The others often span a box by a speck.
FIRST_MASK_BONUSES = (0.6, 0.5)
PREDICTED_IOU_WEIGHT = 2.0  # Relative to the IoU of a mask's box with the prompt.
CENTER_COVERAGE_WEIGHT = 0.5  # Of the fraction of the prompt's center that a mask covers.
MAX_MASK_SCALE = 1.3  # The mask is clipped to the prompt, scaled by this.
MAX_MARGIN = 0.5
MARGIN_SHRINKAGE = 0.75  # The rest of the margin is attributed to the error of a single annotation.
MIN_PROMPT_IOU = 0.35
MIN_CONTAINMENT = 0.7
EXTENSION_GAIN = 3.0  # The weight of the base tracker's box, per unit of IoU that the first mask lacked.

# Point prompts.
WHOLE_OBJECT_INDEX = 1  # Of the masks for a point, this one is usually the whole object and the rest parts.
BORDER_TOLERANCE = 0.02  # A mask this near to the crop's border touches it, in fractions of the crop's side.
CROP_BORDER_PENALTY = 4.0
FRAME_BORDER_PENALTY = 0.3

SEED_SCALE = 0.8  # While tracking, a mask's components must touch the predicted box, scaled by this.


class PromptFit(NamedTuple):
    """How the user's box relates to the bounding box of its mask."""

    margin: Float[Array, "4"]  # From the mask's left, top, right and bottom, in fractions of its size.
    iou: Scalar  # Of the two boxes.
    containment: Scalar  # The fraction of the mask's box inside the user's. It is 0 for an empty mask.
    initial_size: Pair  # Of the user's box.

    @property
    def is_tight(self) -> Bool[Array, ""]:
        """Whether masks can determine the box. If not, the box is the base tracker's."""
        return self.iou > MIN_PROMPT_IOU

    @property
    def is_usable(self) -> Bool[Array, ""]:
        """Whether the mask is of an object inside the box, however loose. If not, SAM does not run."""
        return self.is_tight | (self.containment > MIN_CONTAINMENT)


class MaskDetection(NamedTuple):
    """The mask that was selected on a tracked frame."""

    segment: Segment
    box: Box  # With the margin of the user's box.
    predicted_iou: Scalar
    object_score: Scalar  # The logit that the target is in the crop.
    entry: MemoryEntry


def segment_box(
    config: PreciseConfig, sam: Sam, view: View, box: Box
) -> tuple[Segment, PromptFit, MemoryEntry]:
    """Returns the mask that best fills the user's `box`, its fit to the box, and its memory entry."""
    crop = boxes.inside(get_context_crop(config, box), view.frame_size)
    features = _encode_crop(sam, view, crop, config.crop_size)
    visible_box = _clip_box(box, jnp.r_[0, 0, view.frame_size])

    def decode_at_scale(scale: Scalar) -> MaskPredictions:
        corners = boxes.corners(boxes.scaled(visible_box, scale)).reshape(2, 2)
        labels = PointLabel.TOP_LEFT, PointLabel.BOTTOM_RIGHT
        return sam.decode_with_prompt(features, _normalize_points(corners, crop), labels)

    predictions = jax.vmap(decode_at_scale)(jnp.array(PROMPT_SCALES))
    size = predictions.logits.shape[-1]
    seeds = mask_ops.rasterize_box(box, crop, size)
    masks = jax.vmap(mask_ops.select_components, (0, None))(jnp.concatenate(predictions.logits), seeds)
    mask_boxes = jax.vmap(mask_ops.compute_bounding_box, (0, None))(masks, crop)
    ious = boxes.overlap(mask_boxes, visible_box)
    sam_scores = (
        (PREDICTED_IOU_WEIGHT * predictions.predicted_iou).at[:, 0].add(jnp.array(FIRST_MASK_BONUSES))
    )
    center_cells = mask_ops.rasterize_box(boxes.scaled(visible_box, 1 / 3), crop, size)
    center_coverage = (masks > 0).mean(axis=(1, 2), where=center_cells)
    best = (ious + sam_scores.ravel() + CENTER_COVERAGE_WEIGHT * center_coverage).argmax()

    allowed_cells = mask_ops.rasterize_box(boxes.scaled(box, MAX_MASK_SCALE), crop, size)
    logits = mask_ops.restrict_mask(masks[best], allowed_cells)
    mask_box = mask_ops.compute_bounding_box(logits, crop)
    margin = boxes.corners(visible_box) - boxes.corners(mask_box)
    margin /= jnp.tile(jnp.maximum(boxes.size(mask_box), 1), 2)
    fit = PromptFit(
        margin=MARGIN_SHRINKAGE * margin.clip(-MAX_MARGIN, MAX_MARGIN),
        iou=ious[best],
        containment=boxes.overlap(mask_boxes[best], _clip_box(mask_boxes[best], visible_box)),
        initial_size=boxes.size(box),
    )
    entry = sam.encode_memory(features, logits, jnp.concatenate(predictions.tokens)[best], binarize=True)
    return Segment(logits, crop, view.frame_size), fit, entry


def segment_point(config: PreciseConfig, sam: Sam, view: View, crop: Box, point: Pair) -> tuple[Box, Scalar]:
    """Returns the box of the object at `point`, and a score that is low if `crop` truncates it."""
    features = _encode_crop(sam, view, crop, config.crop_size)
    predictions = sam.decode_with_prompt(features, _normalize_points(point[None], crop), (PointLabel.INSIDE,))
    logits = predictions.logits[WHOLE_OBJECT_INDEX]
    seeds = mask_ops.rasterize_box(boxes.from_centre(point, jnp.ones(2)), crop, len(logits))
    # The mask may cover a group of similar objects, so no gap is bridged.
    box = mask_ops.compute_bounding_box(mask_ops.select_components(logits, seeds, radius=1), crop)
    border_distances = jnp.abs(boxes.corners(box) - boxes.corners(crop))
    touches_border = border_distances < BORDER_TOLERANCE * jnp.tile(boxes.size(crop), 2)
    # The frame's border may truncate an object. At any other border, the crop is too small.
    is_inner_border = jnp.abs(boxes.corners(crop) - jnp.r_[0, 0, view.frame_size]) > 1
    penalty = (touches_border * jnp.where(is_inner_border, CROP_BORDER_PENALTY, FRAME_BORDER_PENALTY)).sum()
    return box, predictions.predicted_iou[WHOLE_OBJECT_INDEX] * (boxes.size(box).min() > 0) - penalty


def detect_mask(
    config: PreciseConfig,
    sam: Sam,
    view: View,
    bank: MemoryBank,
    fit: PromptFit,
    motion: MotionState,
    base_estimate: Estimate,
) -> MaskDetection:
    """Selects a mask by its predicted IoU, by motion as in SAMURAI (Yang and others, 2024), and by `fast`.

    `bank`, `fit` and `motion` are the target's state, and `base_estimate` is that of `fast` on this frame.
    """
    predicted_box = predict_box(motion, base_estimate)
    crop = select_crop(config, motion, base_estimate, view.frame_size)
    features = _encode_crop(sam, view, crop, config.crop_size)
    predictions = sam.decode_with_memory(features, bank)

    def compute_box_with_margin(logits: mask_ops.Logits) -> Box:
        box = mask_ops.compute_bounding_box(logits, crop)
        return boxes.from_corners(boxes.corners(box) + fit.margin * jnp.tile(boxes.size(box), 2))

    seeds = mask_ops.rasterize_box(
        boxes.scaled(predicted_box, SEED_SCALE), crop, predictions.logits.shape[-1]
    )
    masks = jax.vmap(mask_ops.select_components, (0, None))(predictions.logits[1:], seeds)
    mask_boxes = jax.vmap(compute_box_with_margin)(masks)
    predicted_iou = predictions.predicted_iou[1:] * (masks > 0).any(axis=(1, 2))
    motion_scores = (
        config.motion_weight * (motion.missed_frames == 0) * boxes.overlap(mask_boxes, predicted_box)
    )
    base_scores = (
        config.guide_weight * base_estimate.confidence * boxes.overlap(mask_boxes, base_estimate.box)
    )
    best = (predicted_iou + motion_scores + base_scores).argmax()
    return MaskDetection(
        segment=Segment(masks[best], crop, view.frame_size),
        box=mask_boxes[best],
        predicted_iou=predicted_iou[best],
        object_score=predictions.object_score,
        entry=sam.encode_memory(features, masks[best], predictions.tokens[1 + best]),
    )


def extend_box(fit: PromptFit, box: Box, base_box: Box) -> Box:
    """Extends `box` toward `base_box`, as masks miss thin and occluded parts; further after a poor `fit`."""
    weight = jnp.minimum(EXTENSION_GAIN * (1 - fit.iou), 1) * (boxes.overlap(box, base_box) > 0)
    return box + weight * (boxes.hull(box, base_box) - box)


def _encode_crop(sam: Sam, view: View, crop: Box, size: int) -> Features:
    """Encodes `crop` at `size` by `size` pixels. Each is the mean of four samples, for antialiasing."""
    planes = patches.colour_planes(view, crop, 2 * size)
    image = sum(planes[:, i::2, j::2] for i in range(2) for j in range(2)) / 4
    return sam.encode_image(jnp.moveaxis(image, 0, -1))


def _normalize_points(points: Float[Array, "n 2"], crop: Box) -> Float[Array, "n 2"]:
    return (points - crop[:2]) / boxes.size(crop)


def _clip_box(box: Box, bounds: Box) -> Box:
    low, high = boxes.corners(bounds).reshape(2, 2)
    return boxes.from_corners(boxes.corners(box).reshape(2, 2).clip(low, high).ravel())
