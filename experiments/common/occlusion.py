"""The occlusion test: real sequences are edited so that the target disappears and reappears elsewhere."""

import itertools
from collections.abc import Iterable

import numpy as np
import pandas as pd

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Tracker
from deeptrackjax.evaluation import metrics, trials
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.io.video.frames import copy_as_rgb

EDITS = ("covered", "out of frame")
OCCLUSION_START = 30  # The first frame without the target.
OCCLUSION_END = 60  # The frame on which it reappears.
CLIP_LENGTH = 70
OCCLUDER_SCALE = 1.5  # Relative to the target's size.
POSITION_CANDIDATE_COUNT = 8
MIN_IOU = 0.5  # A box is on the target if its IoU is greater.


def measure_recovery(tracker: Tracker, sequences: list[Sequence]) -> ResultTable:
    """Runs `tracker` on `sequences`, with each of `EDITS` and unedited, and tabulates its use of `lost`."""
    sequences = [sequence for sequence in sequences if len(sequence.ground_truth) >= CLIP_LENGTH]
    if len({sequence.directory for sequence in sequences}) < 2:
        raise InputError(f"the occlusion test needs two or more sequences of at least {CLIP_LENGTH} frames")
    scores: dict[str, list[tuple[float, bool]]] = {edit: [] for edit in EDITS}
    false_alarms = []
    for index, sequence in enumerate(sequences):
        ground_truth = sequence.ground_truth - sequence.origin
        texture = next(sequences[index - len(sequences) // 2].read_frames())
        for edit in EDITS:
            clip, clip_ground_truth = make_occluded_clip(
                sequence.read_frames(), ground_truth, texture, edit, index
            )
            result = trials.run_trial(tracker, clip, ground_truth[0])
            scores[edit].append(score_recovery(result.boxes, result.lost, clip_ground_truth))
        result = trials.run_trial(tracker, sequence.read_frames(), ground_truth[0])
        false_alarms.append(result.lost[is_on_target(result.boxes, ground_truth)])
    rows = [[edit, *np.mean(scores[edit], axis=0)] for edit in EDITS]
    rows.append(["unedited, box on target", np.concatenate(false_alarms).mean(), np.nan])
    header = ["Frames", "Share marked lost", f"Share found within {CLIP_LENGTH - OCCLUSION_END} frames"]
    title = f"{tracker.name}: losing and finding {len(sequences)} targets"
    return ResultTable(title, pd.DataFrame(rows, columns=header))


def make_occluded_clip(
    frames: Iterable[np.ndarray], ground_truth: np.ndarray, texture: np.ndarray, edit: str, seed: int
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the first `CLIP_LENGTH` frames with the target hidden for a while, and their ground truth.

    When the target reappears, the image is rolled to move it to the farthest of a few random positions.

    Args:
        frames: A sequence's frames.
        ground_truth: Its `[frames, 4]` boxes, in frame coordinates.
        texture: An image of another scene, which hides the target.
        edit: One of `EDITS`.
        seed: The random seed.
    """
    clip = [copy_as_rgb(frame) for frame in itertools.islice(frames, CLIP_LENGTH)]
    boxes, rng = ground_truth[:CLIP_LENGTH].copy(), np.random.default_rng(seed)
    frame_size = np.array(clip[0].shape[1::-1])
    texture = np.roll(copy_as_rgb(texture), rng.integers(frame_size), (0, 1))
    texture = np.tile(texture, (*(frame_size[::-1] // texture.shape[:2] + 1), 1))
    texture = texture[: frame_size[1], : frame_size[0]]
    hide_target = _cover_target if edit == "covered" else _shift_target_out
    for index in range(OCCLUSION_START, OCCLUSION_END):
        clip[index] = hide_target(clip[index], boxes[index], texture)

    final_boxes = boxes[OCCLUSION_END:]
    top_left, bottom_right = (
        final_boxes[:, :2].min(axis=0),
        (final_boxes[:, :2] + final_boxes[:, 2:]).max(axis=0),
    )
    positions = rng.random((POSITION_CANDIDATE_COUNT, 2)) * np.maximum(
        frame_size - (bottom_right - top_left), 0
    )
    distances = np.linalg.norm(positions - boxes[OCCLUSION_START - 1, :2], axis=1)
    shift = (positions[distances.argmax()] - top_left).astype(int)
    clip[OCCLUSION_END:] = [np.roll(frame, shift, (1, 0)) for frame in clip[OCCLUSION_END:]]
    boxes[OCCLUSION_END:, :2] += shift
    return clip, boxes


def score_recovery(boxes: np.ndarray, lost: np.ndarray, ground_truth: np.ndarray) -> tuple[float, bool]:
    """Scores a tracker's `boxes` and `lost` flags on an occluded clip against its `ground_truth`.

    Returns:
        The fraction of the occluded frames that are marked lost, and whether any later box is on the target
        and not marked lost.
    """
    is_found = is_on_target(boxes, ground_truth) & ~lost
    return float(lost[OCCLUSION_START:OCCLUSION_END].mean()), bool(is_found[OCCLUSION_END:].any())


def is_on_target(boxes: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Returns whether the IoU of each of `boxes` with its `ground_truth` exceeds `MIN_IOU`."""
    return metrics.compute_errors(boxes, ground_truth).overlap > MIN_IOU


def _cover_target(frame: np.ndarray, box: np.ndarray, texture: np.ndarray) -> np.ndarray:
    left, top = np.maximum(box[:2] - box[2:] * (OCCLUDER_SCALE - 1) / 2, 0).astype(int)
    width, height = (box[2:] * OCCLUDER_SCALE).astype(int)
    region = frame[top : top + height, left : left + width]
    region[:] = texture[: region.shape[0], : region.shape[1]]
    return frame


def _shift_target_out(frame: np.ndarray, box: np.ndarray, texture: np.ndarray) -> np.ndarray:
    """Simulates a pan: shifts `frame` left until `box` is outside it, and fills the gap with `texture`."""
    shift = min(int(box[0] + 1.1 * box[2]), frame.shape[1])
    return np.hstack([frame[:, shift:], texture[:, :shift]])
