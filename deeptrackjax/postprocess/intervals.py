"""Finds intervals of frames on which a condition holds, such as those on which a track is doubtful."""

from typing import NamedTuple

import numpy as np

from deeptrackjax.io.annotations import track_table
from deeptrackjax.io.annotations.track_table import TrackLike, read_track
from deeptrackjax.postprocess.smoothing import subtract_local_median

LOW_CONFIDENCE_THRESHOLD = 0.5
MIN_LOW_CONFIDENCE_FRAMES = 3  # An interval with fewer frames below the threshold is not reported.
MAX_GAP_FRAMES = 5  # Doubtful intervals that are at most this far apart are merged.
# A box slides off its target at a confidence that is not low, but is below this fraction of the usual one.
REDUCED_CONFIDENCE_RATIO = 0.85
USUAL_CONFIDENCE_PERCENTILE = 75
# A step is a jump if it deviates from the median step by these multiples of the box's size.
MIN_JUMP_DEVIATION = 1.0
MIN_CORRECTION_DEVIATION = 0.4  # For a step to a box that the user gave.
JUMP_NEIGHBOR_COUNT = 2  # The steps on each side from which that median is taken.


class Span(NamedTuple):
    """An interval of frames on which a target is lost or doubtful. Both ends are included."""

    id: int
    first: int
    last: int
    start: float  # The times of `first` and `last`, in seconds.
    end: float
    lost: bool  # False for a doubtful interval.


def find_intervals(mask: np.ndarray, max_gap: int = 0, barriers: np.ndarray | None = None) -> list[range]:
    """Returns the index ranges over which `mask` is true, in ascending order.

    Args:
        mask: Booleans, `[n]`.
        max_gap: Ranges with at most this many indices between them are merged.
        barriers: Booleans, `[n]`. Ranges are never merged across an index where this is true.
    """
    indices = np.flatnonzero(mask)
    is_break = np.diff(indices) > max_gap + 1
    if barriers is not None:
        is_break |= np.diff(np.cumsum(barriers)[indices]) > 0
    groups = np.split(indices, np.flatnonzero(is_break) + 1)
    return [range(group[0], group[-1] + 1) for group in groups if len(group)]


def get_bounds(rows: np.ndarray, interval: range) -> tuple[int, int, float, float]:
    """Returns the first frame, last frame, start time and end time of `rows[interval]`."""
    first, last = rows[interval[0]], rows[interval[-1]]
    return int(first["frame"]), int(last["frame"]), float(first["time"]), float(last["time"])


def format_interval(first_frame: int, last_frame: int, start_time: float, end_time: float) -> str:
    """Returns text such as "frames 5 to 8 (0.20 to 0.32 s)"."""
    if first_frame == last_frame:
        return f"frame {first_frame} ({start_time:.2f} s)"
    return f"frames {first_frame} to {last_frame} ({start_time:.2f} to {end_time:.2f} s)"


def doubtful_spans(track: TrackLike, below: float = LOW_CONFIDENCE_THRESHOLD) -> list[Span]:
    """Returns the intervals on which each target is lost or doubtful, by id and then by frame.

    Args:
        track: The path of `track`'s CSV, or a table such as the result of `read_track`.
        below: The threshold below which a confidence is low.
    """
    return find_spans(read_track(track), below)


def find_spans(rows: np.ndarray, threshold: float = LOW_CONFIDENCE_THRESHOLD) -> list[Span]:
    """Returns `doubtful_spans(rows, threshold)`, without validating `rows`."""
    spans = []
    for id, target_rows in track_table.group_by_target(rows):
        for is_lost, mask in (True, target_rows["lost"]), (False, is_doubtful(target_rows, threshold)):
            spans += [
                Span(id, *get_bounds(target_rows, interval), is_lost) for interval in find_intervals(mask)
            ]
    return sorted(spans)


def is_doubtful(rows: np.ndarray, threshold: float = LOW_CONFIDENCE_THRESHOLD) -> np.ndarray:
    """Returns whether each of one target's `rows` is doubtful. A lost row is not.

    An interval of reduced confidence is doubtful if it has enough frames below `threshold` or a jump, or if
    a loss or a correction follows it.
    """
    is_lost, is_given, is_jump = rows["lost"], is_user_box(rows), detect_jumps(rows)
    mask = np.zeros(len(rows), bool)
    if is_lost.all():
        return mask
    confidence = np.where(is_lost, np.nan, rows["confidence"].astype(float).round(4))  # As in the CSV.
    usual_confidence = np.nanpercentile(confidence, USUAL_CONFIDENCE_PERCENTILE)
    reduced_threshold = REDUCED_CONFIDENCE_RATIO * usual_confidence * threshold / LOW_CONFIDENCE_THRESHOLD
    is_low, is_tracker_jump = confidence < threshold, is_jump & ~is_given
    is_reduced = is_low | is_tracker_jump | (confidence < reduced_threshold)
    for interval in find_intervals(is_reduced, MAX_GAP_FRAMES, barriers=is_lost | is_given):
        next_rows = slice(interval.stop, interval.stop + MAX_GAP_FRAMES + 1)
        mask[interval] = (
            is_low[interval].sum() >= MIN_LOW_CONFIDENCE_FRAMES
            or is_tracker_jump[interval].any()
            or (is_lost[next_rows] | is_jump[next_rows]).any()
        )
    return mask


def is_user_box(rows: np.ndarray) -> np.ndarray:
    """Returns whether each row has a box that the user gave, which a confidence of 1 marks."""
    return ~rows["lost"] & (rows["confidence"].astype(float).round(4) == 1)


def detect_jumps(rows: np.ndarray) -> np.ndarray:
    """Returns whether the box of each of one target's `rows` breaks with its motion up to that row."""
    boxes = track_table.get_boxes(rows).astype(float).round(2)  # As in the CSV.
    boxes[rows["lost"]] = np.nan
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    steps = np.diff(corners, axis=0) / np.diff(rows["frame"])[:, None]
    is_valid, is_jump = ~np.isnan(steps[:, 0]), np.zeros(len(rows), bool)
    if is_valid.any():
        steps, indices = steps[is_valid], np.flatnonzero(is_valid) + 1
        box_sizes = np.sqrt(boxes[indices - 1, 2:].prod(axis=1))
        deviations = abs(subtract_local_median(steps, JUMP_NEIGHBOR_COUNT)).max(axis=1) / box_sizes
        is_given = is_user_box(rows)
        min_deviations = np.where(is_given[indices], MIN_CORRECTION_DEVIATION, MIN_JUMP_DEVIATION)
        is_jump[indices] = (deviations > min_deviations) & ~(is_given[indices] & is_given[indices - 1])
    return is_jump
