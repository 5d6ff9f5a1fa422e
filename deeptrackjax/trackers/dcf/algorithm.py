"""The state of `fast` and `robust`, and their `init`, `step` and `correct`.

A step locates the target with the correlation filters, refines its box with the box head, estimates the
confidence, and updates the model. `config`, `loss`, `cues` and `weights` are as for `make_algorithm`.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from deeptrackjax.core import boxes, control_flow
from deeptrackjax.core.boxes import Box, Pair
from deeptrackjax.core.diagnostics import Info, TrainingInfo
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.tracker import Algorithm, Estimate, MutualExclusion, Redetector
from deeptrackjax.core.views import View
from deeptrackjax.trackers.dcf import appearance, box_head, fourier, redetection, refinement, resnet
from deeptrackjax.trackers.dcf import motion as motion_model
from deeptrackjax.trackers.dcf.appearance import AppearanceModel
from deeptrackjax.trackers.dcf.config import FastConfig, RobustConfig
from deeptrackjax.trackers.dcf.features import Cue
from deeptrackjax.trackers.dcf.fourier import GRID_SHIFTS, Scalar
from deeptrackjax.trackers.dcf.motion import MotionState

VIEW_SIZE = 256

REGION_SQUARENESS = 0.49  # 1 makes the search region square, and 0 gives it the target's aspect ratio.
MAX_ELONGATION = 1.8  # Limits that correction, so that the region stays much longer than a thin target.
MAX_REGION_FACTOR = 9.0  # In a larger region, a small target would cover too few cells.

# The confidence.
ODDS_CALIBRATION = 0.6  # Corrects the box head's overconfidence on footage that it was not trained on.
RESPONSE_EXPONENT = 0.9  # The odds are multiplied by this power of the normalized response.
MIN_IOU_FROM_RESPONSE = 0.5  # The lower bound of the predicted IoU at a normalized response of 1.
LOW_MEAN_CONFIDENCE = 0.45  # Below this mean confidence, the thresholds for a lost target are relaxed.

# The update weight rises linearly from 0 to 1 over this range of confidence.
MIN_UPDATE_CONFIDENCE = 0.05
UPDATE_CONFIDENCE_RANGE = 0.3
WARMUP_FRAMES = 6  # After a user's box, the filters are trained on each of this many detections.
TEMPLATE_UPDATE_RATE = 0.6
CENTER_FEEDBACK = 0.8  # The fraction of the box's offset from the peak that the filters learn.
MIN_REFINEMENT_WEIGHT = 0.2  # Of the box head's correction, at an update weight of 0.
MIN_SKIP_RESPONSE = 0.65  # The box head is skipped only above this normalized response.

Weights = tuple[box_head.Params, resnet.Params | None]


class DCFState(NamedTuple):
    """One target's state."""

    motion: MotionState
    appearance: AppearanceModel
    templates: box_head.Templates
    can_skip_refinement: Bool[Array, ""]  # Whether the next frame may skip the box head.
    migration_marker: Bool[Array, " 0"]  # Not empty in a state that `migration` must complete.


def make_algorithm(
    config: FastConfig, loss: Loss | None, cues: Sequence[Cue], weights: Weights
) -> Algorithm[DCFState]:
    """Binds the tracker's functions to the arguments that all targets share.

    Args:
        config: The settings of `fast` or `robust`.
        loss: A user's loss for the filters, or None for squared error, which has a faster solver.
        cues: The functions that `config.cues` names.
        weights: The box head's parameters, and the ResNet's or None.
    """
    filter_sizes = [config.cells, config.deep_cells] if isinstance(config, RobustConfig) else [config.cells]
    return Algorithm(
        view_side=VIEW_SIZE,
        surroundings=lambda box: boxes.scaled(box, _compute_region_factor(config, boxes.size(box))),
        region=lambda state: state.motion.search_region,
        start=lambda _weights, _key, view, box: init(config, loss, cues, weights, view, box),
        advance=functools.partial(step, config, loss, cues, weights),
        correct=functools.partial(correct, config, loss, cues, weights),
        redetector=Redetector(
            view_side=redetection.VIEW_SIZE,
            is_needed=lambda state: state.motion.lost_frames > config.redetection_delay,
            get_region=lambda state: redetection.get_tile(config, state.motion),
            search=lambda state, view: state._replace(
                motion=redetection.search_tile(config, cues, state.appearance, state.motion, view)
            ),
        ),
        exclusion=MutualExclusion(
            max_neighbors=motion_model.MAX_NEIGHBORS,
            get_predicted_box=lambda state: state.motion.prediction,
            set_neighbor_boxes=lambda state, neighbors: state._replace(
                motion=state.motion._replace(neighbors=neighbors)
            ),
        ),
        diverged=_has_diverged,
        loss_sizes=tuple(size**2 for size in filter_sizes),
    )


def init(
    config: FastConfig, loss: Loss | None, cues: Sequence[Cue], weights: Weights, view: View, box: Box
) -> DCFState:
    """Returns the state for the target in `box`. `view` covers its search region."""
    head_params, resnet_params = weights
    region_factor = _compute_region_factor(config, boxes.size(box))
    region = boxes.scaled(box, region_factor)
    return DCFState(
        motion=motion_model.init_motion(box, region_factor, view.frame_size),
        appearance=appearance.init_model(config, loss, cues, resnet_params, view, region, region_factor),
        templates=refinement.init_templates(head_params, config.mirrors, view, box),
        can_skip_refinement=jnp.bool_(False),
        migration_marker=jnp.zeros(0, bool),
    )


def step(
    config: FastConfig, loss: Loss | None, cues: Sequence[Cue], weights: Weights, state: DCFState, view: View
) -> tuple[DCFState, Estimate, Info]:
    """Locates the target of `state` in `view`, and learns from the frame in proportion to the confidence."""
    head_params, resnet_params = weights
    motion, model = state.motion._replace(frame_size=view.frame_size), state.appearance
    detection_count = motion.detection_count
    is_update_due = (detection_count < WARMUP_FRAMES) | (detection_count % config.update_every == 0)

    # Locate.
    observation = appearance.extract_observation(config, cues, view, motion.search_region)
    if isinstance(config, RobustConfig) and resnet_params:
        is_needed = is_update_due | (motion.confidence < config.deep_below)
        observation = appearance.add_deep_features(
            resnet_params, model, observation, view, motion.search_region, is_needed
        )
    response = appearance.compute_response(config, model, motion, observation)

    # Refine.
    peak_response = fourier.get_score_at(response.normalized, fourier.find_peak(response.scores)[0])
    skip = state.can_skip_refinement & (peak_response > MIN_SKIP_RESPONSE)
    detection = refinement.detect_target(
        config, head_params, state.templates, motion, view, response.scores, skip
    )
    detection_response = fourier.get_score_at(response.normalized, detection.shift)
    confidence = jnp.where(
        skip, motion.confidence, compute_confidence(detection.predicted_iou, detection_response)
    )
    update_weight = jnp.clip((confidence - MIN_UPDATE_CONFIDENCE) / UPDATE_CONFIDENCE_RANGE, 0, 1)
    # Where two targets overlap, neither the edges nor the appearance can be attributed to one of them.
    separation = motion_model.compute_separation(motion, detection.proposal)
    refinement_weight = separation * (MIN_REFINEMENT_WEIGHT + (1 - MIN_REFINEMENT_WEIGHT) * update_weight)
    box = refinement.interpolate_box(detection, refinement_weight, config.size_gain)
    growth = boxes.size(box) / motion.initial_size
    box = boxes.scaled(box, (growth[::-1] / growth) ** (config.aspect_pull / 2))
    box = boxes.bounded(box, motion.initial_size, view.frame_size)
    lost = is_lost(config, motion, box, confidence, separation) | motion_model.is_duplicate_track(motion, box)

    # Update.
    update_weight *= separation * ~lost
    should_train = is_update_due & (update_weight > 0)
    box_offset = (boxes.centre(box) - motion.search_center) / motion.smoothed_size
    peak_offset = box_offset - detection.shift * motion.region_factor
    shift = detection.shift + CENTER_FEEDBACK * peak_offset / motion.region_factor
    model, losses = appearance.update_model(
        config, loss, model, observation, motion.region_factor, shift, update_weight, should_train
    )
    is_stable = boxes.overlap(detection.proposal, detection.box) > config.skip_refinement_iou
    state = state._replace(
        motion=control_flow.tree_where(
            lost,
            motion_model.update_on_miss(motion, confidence),
            motion_model.update_on_detection(motion, box, peak_offset, confidence),
        ),
        appearance=appearance.update_mean_peaks(
            model, observation, response, detection.shift, detection_count, update_weight
        ),
        templates=refinement.update_templates(
            state.templates, detection, box, TEMPLATE_UPDATE_RATE * update_weight * ~skip
        ),
        can_skip_refinement=~skip & (update_weight == 1) & is_stable,
    )

    shifts = np.stack(np.meshgrid(GRID_SHIFTS, GRID_SHIFTS), axis=-1).reshape(-1, 2)
    candidates = boxes.from_centre(motion_model.get_target_center(motion, shifts), motion.smoothed_size)
    info = Info(candidates, response.scores.ravel(), training=TrainingInfo(losses))
    return state, Estimate(state.motion.box, confidence, lost, should_train), info


def correct(
    config: FastConfig,
    loss: Loss | None,
    cues: Sequence[Cue],
    weights: Weights,
    state: DCFState,
    view: View,
    box: Box,
) -> DCFState:
    """Moves `state` to `box`, which replaces the templates and is added to the filters' samples."""
    head_params, resnet_params = weights
    motion = motion_model.init_motion(box, state.motion.region_factor, view.frame_size)
    observation = appearance.extract_observation(config, cues, view, motion.search_region)
    if resnet_params:
        observation = appearance.add_deep_features(
            resnet_params, state.appearance, observation, view, motion.search_region, jnp.bool_(True)
        )
    return state._replace(
        motion=motion,
        appearance=appearance.correct_model(
            config, loss, state.appearance, observation, motion.region_factor
        ),
        templates=refinement.init_templates(head_params, config.mirrors, view, box),
        can_skip_refinement=jnp.bool_(False),
    )


def compute_confidence(predicted_iou: Scalar, response: Scalar) -> Scalar:
    """Returns the box head's `predicted_iou`, at lower odds if the normalized `response` is below 1."""
    # The filters adapt to changes of appearance after which the head no longer recognizes the target.
    iou = jnp.maximum(predicted_iou, MIN_IOU_FROM_RESPONSE * jnp.clip(response, 0, 1) ** 2)
    evidence = ODDS_CALIBRATION * iou * jnp.clip(response, 0.02, 1) ** RESPONSE_EXPONENT
    return evidence / (evidence + 1 - iou)


def is_lost(
    config: FastConfig, motion: MotionState, box: Box, confidence: Scalar, separation: Scalar
) -> Bool[Array, ""]:
    """Thresholds the confidence with hysteresis: recovery needs more, and more again far from the last box.

    Args:
        config: The thresholds.
        motion: The target's motion before this frame.
        box: The detection.
        confidence: Its confidence.
        separation: From `compute_separation`. A target that is crossing a neighbor is never lost, and
            recovery there needs as much confidence as far away.
    """
    distance = jnp.linalg.norm((boxes.centre(box) - boxes.centre(motion.box)) / motion.smoothed_size)
    far_weight = jnp.clip(distance - 1, 1 - separation, 1)
    recovery_threshold = config.found_above + (config.far_found_above - config.found_above) * far_weight
    # A target whose confidence was low before it was lost will not have a high one when it returns.
    relaxation = jnp.clip(motion.mean_confidence / LOW_MEAN_CONFIDENCE, 0.25, 1)
    lost_threshold = jnp.maximum(config.lost_below, config.lost_drop * motion.confidence * (relaxation == 1))
    return confidence < jnp.where(
        motion.lost_frames > 0, recovery_threshold * relaxation, lost_threshold * (separation > 0)
    )


def _has_diverged(state: DCFState) -> Bool[Array, ""]:
    return ~jnp.isfinite(sum(filter.squared_gradient_norm for filter in state.appearance.filters.values()))


def _compute_region_factor(config: FastConfig, size: Pair) -> Pair:
    """Returns the search region's width and height in units of the target's `size`."""
    elongation = jnp.clip((size[0] / size[1]) ** (REGION_SQUARENESS / 2), 1 / MAX_ELONGATION, MAX_ELONGATION)
    min_factor = jnp.minimum(config.min_region_size / jnp.sqrt(size.prod()), MAX_REGION_FACTOR)
    return jnp.maximum(config.region, min_factor) * jnp.stack([1 / elongation, elongation])
