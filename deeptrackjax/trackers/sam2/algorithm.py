"""The state of `precise`, and its `init`, `step` and `correct`.

In a step the base tracker moves the crop, SAM segments the target, and each can correct the other.
`config`, `sam` and `base` are as for `make_algorithm`.
"""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from deeptrackjax.core import boxes
from deeptrackjax.core.boxes import Box
from deeptrackjax.core.control_flow import tree_where
from deeptrackjax.core.diagnostics import Info
from deeptrackjax.core.masks import Segment
from deeptrackjax.core.tracker import Algorithm, Estimate, MutualExclusion, Redetector
from deeptrackjax.core.views import View
from deeptrackjax.trackers.sam2 import mask_ops, memory, segmentation
from deeptrackjax.trackers.sam2 import motion as motion_model
from deeptrackjax.trackers.sam2.config import PreciseConfig
from deeptrackjax.trackers.sam2.motion import MotionState
from deeptrackjax.trackers.sam2.network import Sam

DRIFT_IOU = 0.5  # The base tracker is corrected if its box has a lower IoU with SAM's.
JUMP_IOU = 0.1  # A mask has jumped if its box has a lower IoU with every predicted box.
VIEW_MARGIN = 1.4  # The view's size over the last crop's, since the next crop moves with the target.


class SAMState(NamedTuple):
    """One target's state."""

    base: object  # The base tracker's state.
    bank: memory.MemoryBank
    prompt_fit: segmentation.PromptFit
    motion: MotionState
    segment: Segment  # The mask on the last frame. It is empty if the target was not detected.


def make_algorithm(config: PreciseConfig, sam: Sam, base: Algorithm) -> Algorithm[SAMState]:
    """Binds the tracker's functions to the arguments that all targets share.

    Args:
        config: The tracker's settings.
        sam: The network, bound to its weights.
        base: A fast box tracker. It also provides the redetector, the mutual exclusion and the loss.
    """
    redetector, exclusion = base.redetector, base.exclusion
    assert redetector and exclusion

    def get_search_region(state: SAMState) -> Box:
        frame_size = state.segment.frame_size
        crop = boxes.scaled(motion_model.get_search_crop(config, state.motion, frame_size), VIEW_MARGIN)
        return boxes.inside(boxes.hull(crop, base.region(state.base)), frame_size)

    return Algorithm(
        # Large enough to keep the crop's resolution when the view also covers the base tracker's region.
        view_side=max(config.crop_size * 5 // 2, 256),
        surroundings=lambda box: boxes.hull(
            motion_model.get_context_crop(config, box), base.surroundings(box)
        ),
        within_frame=True,
        region=get_search_region,
        start=lambda _weights, key, view, box: init(config, sam, base, key, view, box),
        advance=functools.partial(step, config, sam, base),
        correct=functools.partial(correct, config, sam, base),
        segment=lambda state: state.segment,
        enclose=functools.partial(segmentation.segment_point, config, sam),
        redetector=Redetector(
            view_side=redetector.view_side,
            is_needed=lambda state: redetector.is_needed(state.base),
            get_region=lambda state: redetector.get_region(state.base),
            search=lambda state, view: state._replace(base=redetector.search(state.base, view)),
        ),
        exclusion=MutualExclusion(
            max_neighbors=exclusion.max_neighbors,
            get_predicted_box=lambda state: exclusion.get_predicted_box(state.base),
            set_neighbor_boxes=lambda state, neighbors: state._replace(
                base=exclusion.set_neighbor_boxes(state.base, neighbors)
            ),
        ),
        diverged=lambda state: base.diverged(state.base),
        loss_sizes=base.loss_sizes,
    )


def init(config: PreciseConfig, sam: Sam, base: Algorithm, key: Array, view: View, box: Box) -> SAMState:
    """Returns the state for the target in `box` of `view`. `key` is passed to the base tracker."""
    segment, fit, entry = segmentation.segment_box(config, sam, view, box)
    bank = memory.init_bank(entry, config.memories)
    return SAMState(base.start(None, key, view, box), bank, fit, motion_model.init_motion(box), segment)


def step(
    config: PreciseConfig, sam: Sam, base: Algorithm, state: SAMState, view: View
) -> tuple[SAMState, Estimate, Info]:
    """Locates the target of `state` in `view`. The diagnostics are the base tracker's."""
    base_state, base_estimate, info = cast(tuple[object, Estimate, Info], base.advance(state.base, view))
    fit, last_motion = state.prompt_fit, state.motion
    predicted_box = motion_model.predict_box(last_motion, base_estimate)
    moved_mask = mask_ops.translate_mask(state.segment, last_motion.box, predicted_box)
    state = state._replace(segment=moved_mask._replace(frame_size=view.frame_size))

    def skip_sam(state: SAMState) -> SAMState:
        motion = motion_model.update_on_detection(
            last_motion, predicted_box, last_motion.confidence, last_motion.skip_budget - 1
        )
        return state._replace(
            motion=tree_where(fit.is_usable, motion, motion_model.init_motion(base_estimate.box)),
            segment=tree_where(fit.is_usable, state.segment, mask_ops.clear_mask(state.segment)),
        )

    is_base_confident = _is_confident(config, base_estimate)
    should_skip = ~fit.is_usable | (last_motion.skip_budget > 0) & is_base_confident
    state = jax.lax.cond(
        should_skip, skip_sam, lambda state: _run_sam(config, sam, state, view, base_estimate), state
    )

    motion = state.motion
    has_mask_box = fit.is_tight & (motion.missed_frames == 0)
    has_drifted = base_estimate.lost | (boxes.overlap(base_estimate.box, motion.box) < DRIFT_IOU)
    has_drifted &= has_mask_box & (motion.confidence > config.trust_above)
    state = state._replace(
        base=jax.lax.cond(
            has_drifted, lambda: base.correct(base_state, view, motion.box), lambda: base_state
        ),
        motion=motion._replace(base_box=jnp.where(has_drifted, motion.box, base_estimate.box)),
    )
    extended_box = segmentation.extend_box(fit, motion.box, base_estimate.box)
    estimate = Estimate(
        box=jnp.where(has_mask_box, extended_box, base_estimate.box),
        confidence=jnp.where(has_mask_box, motion.confidence, base_estimate.confidence),
        lost=jnp.where(fit.is_tight, ~has_mask_box & ~is_base_confident, base_estimate.lost),
        trained=base_estimate.trained | has_drifted,
    )
    return state, estimate, info


def correct(
    config: PreciseConfig, sam: Sam, base: Algorithm, state: SAMState, view: View, box: Box
) -> SAMState:
    """Moves `state` to `box`, and drops the tracked frames from the bank, which may show another object.

    The first frame is kept if its mask fitted its box.
    """
    segment, fit, entry = segmentation.segment_box(config, sam, view, box)
    bank = tree_where(
        state.prompt_fit.is_tight,
        memory.add_entry(memory.reset_bank(state.bank), entry, 1),
        memory.init_bank(entry, config.memories),
    )
    return SAMState(base.correct(state.base, view, box), bank, fit, motion_model.init_motion(box), segment)


def _run_sam(
    config: PreciseConfig, sam: Sam, state: SAMState, view: View, base_estimate: Estimate
) -> SAMState:
    """Updates the bank, the motion and the mask. `state.segment` is the last mask at the predicted box."""
    _, bank, fit, motion, moved_mask = state
    detection = segmentation.detect_mask(config, sam, view, bank, fit, motion, base_estimate)
    is_accepted = _is_accepted(config, motion, detection, base_estimate)
    is_reliable = is_accepted & (detection.predicted_iou > config.trust_above)
    is_stable = is_reliable & (mask_ops.compute_mask_iou(detection.segment, moved_mask) > config.rest_above)
    detected_motion = motion_model.update_on_detection(
        motion,
        box=boxes.bounded(detection.box, fit.initial_size, view.frame_size),
        confidence=detection.predicted_iou * jax.nn.sigmoid(detection.object_score),
        skip_budget=config.most_rests * is_stable,
    )
    return state._replace(
        bank=tree_where(is_reliable, memory.add_entry(bank, detection.entry, config.memory_every), bank),
        motion=tree_where(is_accepted, detected_motion, motion_model.update_on_miss(motion)),
        segment=tree_where(is_accepted, detection.segment, mask_ops.clear_mask(detection.segment)),
    )


def _is_accepted(
    config: PreciseConfig, motion: MotionState, detection: segmentation.MaskDetection, base_estimate: Estimate
) -> Bool[Array, ""]:
    """A mask that has jumped needs a higher predicted IoU, and must outlast a confident base tracker."""
    predicted_boxes = jnp.stack([motion.box, motion.box.at[:2].add(motion.velocity), base_estimate.box])
    has_jumped = boxes.overlap(detection.box, predicted_boxes).max() < JUMP_IOU
    is_overridden = _is_confident(config, base_estimate) & (motion.missed_frames < config.patience)
    is_present = (detection.object_score > 0) & (detection.predicted_iou > 0)
    return is_present & (~has_jumped | ~is_overridden & (detection.predicted_iou > config.found_above))


def _is_confident(config: PreciseConfig, base_estimate: Estimate) -> Bool[Array, ""]:
    return ~base_estimate.lost & (base_estimate.confidence > config.guide_sure)
