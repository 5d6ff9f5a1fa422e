"""Finds the repeated frames in a track, which a rate conversion or a screen recording inserts."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from deeptrackjax.postprocess.smoothing import fit_motion

MAX_REPEAT_COUNT = 14  # In a row, as for 2 fps stored at 30.
# On a repeat, the change is under this fraction of that on the new images before and after it.
MAX_REPEAT_CHANGE_FRACTION = 0.35
MIN_NEW_IMAGE_FRACTION = 0.5  # Of the largest change of the image nearby.
MIN_CHANGE = 1.5  # Pixels or gray levels. Less may be rounding, and smoothing evens it out.
MAX_JITTER_FRACTION = 0.15  # Of the box's size. Beside smaller steps, only an identical box is a repeat.
# The new images on each side whose speed a candidate is compared with, and those whose repeats it may share.
SPEED_RADIUS, CADENCE_RADIUS = 3, 8
MAX_SPEED_RATIO, END_HOLD_RATIO = 3.0, 2
CADENCE_WINDOW = 30  # New images. It is a multiple of the periods of common rate conversions.


def detect_repeats(
    points: np.ndarray, box_size: float, image_changes: np.ndarray, is_gap: np.ndarray
) -> np.ndarray:
    """Returns whether each of a target's frames shows the same image as the one before.

    Frames without change are repeats if the target keeps its direction and about its speed across them.
    It is much slower across a real stop, and much faster across a correction or a cut.

    Args:
        points: The target's centers in pixels, as complex numbers.
        box_size: Its usual size in pixels.
        image_changes: For each frame, the difference from the previous one around the target, in gray levels.
            It reveals repeats on which the box moves, and is 0 without the video.
        is_gap: Whether frames are missing or cut between each point and the next.
    """
    changes = np.array([abs(np.diff(points, prepend=points[0])), image_changes])
    changes[:, np.r_[True, is_gap]] = np.nan
    is_candidate = _detect_holds(changes[0], MAX_JITTER_FRACTION * box_size, box_size)
    # A box also stalls on a new image, which differs from the last about as much as its neighbors do.
    neighbor_changes = _get_neighbors(image_changes, MAX_REPEAT_COUNT // 2)
    is_candidate &= image_changes <= np.maximum(
        MIN_NEW_IMAGE_FRACTION * np.nanmax(neighbor_changes, axis=1), MIN_CHANGE
    )
    is_candidate |= _detect_holds(changes[1])
    if not is_candidate.any():
        return is_candidate
    indices = np.flatnonzero(~is_candidate)
    steps, frame_counts = np.diff(points[indices]), np.diff(indices)
    speeds = abs(steps) / frame_counts
    usual_speeds = np.nanmedian(_get_neighbors(speeds, SPEED_RADIUS), axis=1)
    is_steady = (speeds < MAX_SPEED_RATIO * usual_speeds) & (usual_speeds < MAX_SPEED_RATIO * speeds)
    is_steady[1:] &= (steps[1:] * steps[:-1].conj()).real > 0
    is_steady &= (abs(steps) > MIN_CHANGE) & (len(steps) >= np.minimum(frame_counts, SPEED_RADIUS + 1))

    nearby_counts = _get_neighbors(np.where(is_steady, frame_counts - 1.0, 0), CADENCE_RADIUS)
    return _mark_repeats(changes, is_candidate, np.nanmax(nearby_counts, axis=1).astype(int))


def _mark_repeats(changes: np.ndarray, is_candidate: np.ndarray, hold_counts: np.ndarray) -> np.ndarray:
    """Marks the unchanged frames on both sides of each new image but the first, up to its `hold_counts`.

    These counts come from steady motion nearby, so they also cover a stop, a bounce or a jump.
    """
    indices, frame_count = np.flatnonzero(~is_candidate)[1:], len(is_candidate)
    # The image decides where it changes enough, and otherwise the box.
    signal_indices = (changes[1, indices] > MIN_CHANGE).astype(int)
    new_changes = changes[signal_indices, indices]
    limits = np.where(new_changes > MIN_CHANGE, MAX_REPEAT_CHANGE_FRACTION * new_changes, 0)
    is_repeat = np.zeros(frame_count, bool)
    for direction, end_distances in (-1, indices - 1), (1, frame_count - 1 - indices):
        # At an end, a hold cannot be tested for its speed, so it may be longer than its neighbors.
        is_near_end = (hold_counts > 0) & (end_distances <= END_HOLD_RATIO * (hold_counts + 1))
        max_distances, is_held = (
            np.where(is_near_end, end_distances, hold_counts),
            np.ones(len(indices), bool),
        )
        for distance in range(1, max_distances.max() + 1):
            others = (indices + direction * distance).clip(0, frame_count - 1)
            is_unchanged = changes[signal_indices, others] < limits
            is_held &= (distance <= max_distances) & (is_candidate[others] | is_unchanged)
            is_repeat[others[is_held]] = True
    return is_repeat


def restore_times(
    times: np.ndarray, points: np.ndarray, run_ids: np.ndarray, frame_seconds: float
) -> np.ndarray:
    """Returns the times at which a track's new images were captured.

    A rate conversion rounds evenly spaced times to its own frames, whereas a recorder that drops images keeps
    the others' times. This returns whichever of the two gives the smoother motion.

    Args:
        times: The time at which each image first appears.
        points: The target's center in each, as complex numbers.
        run_ids: As for `fit_motion`.
        frame_seconds: The duration of a frame of the video.
    """
    indices = np.arange(len(times), dtype=float)
    even_times = fit_motion(indices, times[:, None], run_ids, CADENCE_WINDOW, max_degree=1).position[:, 0]
    # The first image may have appeared before the track starts.
    even_times[1:] = even_times.clip(times - 0.49 * frame_seconds, times + 0.49 * frame_seconds)[1:]
    is_within_run = run_ids[2:] == run_ids[:-2]
    return min(
        times,
        even_times if (np.diff(even_times) > 0).all() else times,
        key=lambda times: abs(np.diff(np.diff(points) / np.diff(times)))[is_within_run].sum(),
    )


def _detect_holds(changes: np.ndarray, jitter: float = 0, max_total: float = np.inf) -> np.ndarray:
    """Returns whether each of `changes` is in a short interval that lies far below the values at its ends.

    The interval's sum is under `max_total`, and is 0 unless both ends exceed `jitter`.
    """
    is_held, maxima, totals = np.zeros(len(changes), bool), changes[1:-1], changes[1:-1]
    for length in range(1, min(MAX_REPEAT_COUNT, len(changes) - 2) + 1):
        ends = np.minimum(changes[: -length - 1], changes[length + 1 :])
        is_low = (maxima < MAX_REPEAT_CHANGE_FRACTION * ends) & (ends > MIN_CHANGE)
        starts = 1 + np.flatnonzero(is_low & (totals <= np.where(ends > jitter, max_total, 0)))
        is_held[starts[:, None] + np.arange(length)] = True
        maxima, totals = np.maximum(maxima[:-1], maxima[1:]), totals[:-1] + changes[length + 1 : -1]
    return is_held


def _get_neighbors(values: np.ndarray, radius: int) -> np.ndarray:
    """Returns the window around each of `values`, padded with NaN."""
    return sliding_window_view(np.pad(values, radius, constant_values=np.nan), 2 * radius + 1)
