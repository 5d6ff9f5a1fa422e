"""The motion model of `precise`, and the crop that it selects for SAM on each frame."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from deeptrackjax.core import boxes
from deeptrackjax.core.boxes import Box, Pair
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.trackers.sam2.config import PreciseConfig

Scalar = Float[Array, ""]

SIZE_DECAY = 0.96  # The minimum ratio of `envelope_size` between consecutive frames.
MIN_CROP_FACTOR = 1.5  # The crop's minimum length over the target's, along either axis.
SEARCH_SCALE_COUNT = 3  # The steps in which the crop for a lost target grows to the whole frame.


class MotionState(NamedTuple):
    """A target's position and motion. A correction resets it."""

    box: Box  # Of the last accepted mask.
    envelope_size: Pair  # Its size, but slow to shrink, so that a partly occluded target still fits the crop.
    velocity: Pair  # In pixels per frame.
    confidence: Scalar
    base_box: Box  # The base tracker's box on the last frame.
    missed_frames: Int[Array, ""]  # Consecutive frames without an accepted mask.
    skip_budget: Int[Array, ""]  # The further frames on which SAM may be skipped.


def init_motion(box: Box) -> MotionState:
    """Returns the state of a stationary target in `box`."""
    return MotionState(box, boxes.size(box), jnp.zeros(2), jnp.float32(1), box, jnp.int32(0), jnp.int32(0))


def predict_box(motion: MotionState, base_estimate: Estimate) -> Box:
    """Moves the box of `motion` as the base tracker's moved, or at its velocity if that tracker is lost."""
    base_displacement = boxes.centre(base_estimate.box) - boxes.centre(motion.base_box)
    displacement = jnp.where(base_estimate.lost, motion.velocity, base_displacement)
    moved_box = motion.box.at[:2].add(displacement * (motion.missed_frames == 0))
    return jnp.where(_should_search_base_box(motion, base_estimate), base_estimate.box, moved_box)


def update_on_detection(
    motion: MotionState, box: Box, confidence: Scalar, skip_budget: Int[Array, ""]
) -> MotionState:
    """Updates `motion` for a target in `box`, and stores the new `confidence` and `skip_budget`."""
    velocity = (boxes.centre(box) - boxes.centre(motion.box)) * (motion.missed_frames == 0)
    envelope_size = jnp.maximum(boxes.size(box), SIZE_DECAY * motion.envelope_size)
    return MotionState(box, envelope_size, velocity, confidence, motion.base_box, jnp.int32(0), skip_budget)


def update_on_miss(motion: MotionState) -> MotionState:
    """Updates `motion` for a frame without an accepted mask."""
    return motion._replace(missed_frames=motion.missed_frames + 1, skip_budget=jnp.int32(0))


def get_context_crop(config: PreciseConfig, box: Box) -> Box:
    """Returns the crop of `config.context` around `box`. It is square unless the box is too elongated."""
    side = jnp.maximum(config.context * jnp.sqrt(boxes.size(box).prod()), config.least_crop)
    return boxes.from_centre(boxes.centre(box), jnp.maximum(side, MIN_CROP_FACTOR * boxes.size(box)))


def get_search_crop(config: PreciseConfig, motion: MotionState, frame_size: Pair) -> Box:
    """Returns a crop around the last mask. After each odd miss it is larger, cycling up to `frame_size`."""
    crop = get_context_crop(config, boxes.from_centre(boxes.centre(motion.box), motion.envelope_size))
    misses = motion.missed_frames
    exponent = misses % 2 * (misses // 2 % SEARCH_SCALE_COUNT + 1) / SEARCH_SCALE_COUNT
    return boxes.scaled(crop, jnp.maximum(frame_size.max() / boxes.size(crop).min(), 1) ** exponent)


def select_crop(config: PreciseConfig, motion: MotionState, base_estimate: Estimate, frame_size: Pair) -> Box:
    """Returns SAM's crop for this frame. It is inside the frame, since SAM was trained without padding.

    Args:
        config: The crop's settings.
        motion: The target's motion before this frame.
        base_estimate: The base tracker's estimate on this frame.
        frame_size: The frame's width and height.
    """
    center = boxes.centre(predict_box(motion, base_estimate))
    predicted_crop = get_context_crop(config, boxes.from_centre(center, motion.envelope_size))
    # The last box stays in the crop, in case it is the base tracker that has drifted.
    tracking_crop = boxes.hull(predicted_crop, boxes.scaled(motion.box, MIN_CROP_FACTOR))
    search_crop = jnp.where(
        _should_search_base_box(motion, base_estimate),
        predicted_crop,
        get_search_crop(config, motion, frame_size),
    )
    return boxes.inside(jnp.where(motion.missed_frames == 0, tracking_crop, search_crop), frame_size)


def _should_search_base_box(motion: MotionState, base_estimate: Estimate) -> Bool[Array, ""]:
    """Returns true on every second frame while SAM misses the target and the base tracker has it."""
    return (motion.missed_frames > 0) & (motion.missed_frames % 2 == 0) & ~base_estimate.lost
