"""The crop effect: a fixed-size window that follows the targets."""

import itertools
from collections.abc import Iterable

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.annotations import track_table
from deeptrackjax.io.video.drawing import Canvas, Effect
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE, Frame, Size, copy_as_rgb
from deeptrackjax.postprocess import cuts
from deeptrackjax.postprocess.smoothing import fit_motion, subtract_local_median

MIN_CROP_FRACTION = 1 / 3  # Of the largest window that fits, so that a tiny target gives a usable video.
CROP_SIZE_PERCENTILE = 95  # The window is sized for this percentile of the targets' extent.
CROP_SMOOTHING_SECONDS = 2.0
# Each correction pass bends the window's path where the targets are offset by over a fraction of the slack.
CROP_CORRECTION_SECONDS = (1.0, 1.0, 0.5, 0.5, 0.25)
MAX_CROP_SLACK_FRACTION = 0.7
MAX_FRAME_SECONDS = 1.0  # A time-lapse with longer frames is played at the default rate.
# A step is a jump if it deviates from the median of its neighbors by these fractions of a box's size and of
# the window's height.
JUMP_NEIGHBOR_COUNT, MIN_JUMP_BOX_FRACTION, MIN_JUMP_WINDOW_FRACTION = 4, 0.5, 0.1
# A box that stays within this many sizes at a cut may take this many frames to reach the target. On the way,
# its steps exceed this fraction of its size plus this multiple of its median step.
MAX_STALE_BOX_SIZES, MAX_SETTLING_FRAMES, SETTLING_BOX_FRACTION, SETTLING_STEP_RATIO = 2, 12, 0.1, 4.0


def make_crop(
    rows: np.ndarray, frame_size: Size, margin: float, aspect: float, frames: Iterable[Frame] = ()
) -> Effect:
    """Returns an effect that follows the targets smoothly with a fixed-size window, interpolating over gaps.

    The window jumps at each cut, and wherever the targets do.

    Args:
        rows: Track rows.
        frame_size: The size of the input.
        margin: The padding on each side of the targets, as a fraction of their extent.
        aspect: The window's width over its height, in pixels.
        frames: The frames that will be cropped, which are read at once to find the cuts.
    """
    rows = rows[~rows["lost"]]
    if not len(rows):
        raise InputError("there is nothing to crop to: the target is lost on every frame")
    cut_numbers = _find_cut_numbers(frames)
    frame_numbers, corners = _compute_union_corners(rows, cut_numbers)
    top_left, bottom_right = corners.clip(0, frame_size)
    extent = bottom_right - top_left
    padded_extent = np.percentile(extent, CROP_SIZE_PERCENTILE, axis=0) * (1 + 2 * margin)
    window_size = _choose_window_size(padded_extent, frame_size, aspect)
    centered_path = (top_left + bottom_right - window_size) / 2
    min_jump = max(MIN_JUMP_BOX_FRACTION * _get_box_size(rows), MIN_JUMP_WINDOW_FRACTION * window_size[1])
    shot_ids = np.searchsorted(cut_numbers, frame_numbers, "right")
    # Frames are treated as evenly spaced, since timestamps can repeat.
    frame_seconds = np.ptp(rows["time"]) / max(np.ptp(rows["frame"]), 1)
    if not 0 < frame_seconds <= MAX_FRAME_SECONDS:
        frame_seconds = 1 / DEFAULT_FRAME_RATE
    path = _smooth_window_path(
        times=frame_numbers * frame_seconds,
        run_ids=shot_ids + np.cumsum([0, *_detect_jumps(frame_numbers, centered_path, min_jump)]),
        centered_path=centered_path,
        slack=np.maximum(window_size - extent, 0) / 2,
    )
    # `np.interp` would convert anything but contiguous floats on every call.
    coordinates, knots = path.clip(0, frame_size - window_size).T.copy(), frame_numbers.astype(float)

    def crop_frame(frame: Frame) -> np.ndarray:
        number = _clip_to_shot(np.array(frame.number), frame_numbers, cut_numbers)
        left, top = (round(np.interp(number, knots, values)) for values in coordinates)
        return copy_as_rgb(Canvas(frame.image).get_region(left, top, *window_size.tolist()))

    return crop_frame


def _find_cut_numbers(frames: Iterable[Frame]) -> np.ndarray:
    """Returns the numbers of the frames that start a new shot."""
    samples = {frame.number: cuts.sample_pixels(frame.luma_or_pixels) for frame in frames}
    return np.array(list(samples), int)[cuts.detect_cuts(list(samples.values()))]


def _get_box_size(rows: np.ndarray) -> float:
    return float(np.median(np.sqrt(rows["w"] * rows["h"])))


def _clip_to_shot(numbers: np.ndarray, knots: np.ndarray, cut_numbers: np.ndarray) -> np.ndarray:
    """Moves each of the frame `numbers` to a knot, if interpolating between `knots` would cross a cut."""
    index = np.searchsorted(knots, numbers)
    before, after = knots[np.maximum(index - 1, 0)], knots[np.minimum(index, len(knots) - 1)]
    shot_before, shot, shot_after = np.searchsorted(cut_numbers, [before, numbers, after], "right")
    return np.where(shot_before == shot_after, numbers, np.where(shot == shot_after, after, before))


def _drop_unsettled_rows(rows: np.ndarray, cut_numbers: np.ndarray) -> np.ndarray:
    """Returns one target's `rows`, without those after a cut on which the box has yet to reach the target."""
    numbers, box_size, is_kept = rows["frame"], _get_box_size(rows), np.ones(len(rows), bool)
    speeds = np.hypot(*np.diff(track_table.get_centers(rows), axis=0).T) / np.diff(numbers)
    bounds = itertools.pairwise([*np.searchsorted(numbers, cut_numbers), len(rows)])
    for cut_number, (start, stop) in zip(cut_numbers, bounds, strict=True):
        if 0 < start < stop - 1 and speeds[start - 1] < MAX_STALE_BOX_SIZES * box_size:
            shot_speeds = speeds[start : stop - 1]
            is_fast = shot_speeds > SETTLING_BOX_FRACTION * box_size + SETTLING_STEP_RATIO * np.median(
                shot_speeds
            )
            is_settling = is_fast & (numbers[start + 1 : stop] <= cut_number + MAX_SETTLING_FRAMES)
            is_kept[start : start + np.flatnonzero([True, *is_settling])[-1]] = False
    return rows[is_kept]


def _detect_jumps(frame_numbers: np.ndarray, path: np.ndarray, min_jump: float) -> np.ndarray:
    """Returns whether each step of `path` is too abrupt to smooth, which would overshoot on both sides."""
    if len(path) < 2:
        return np.zeros(0, bool)
    frame_counts = np.diff(frame_numbers)[:, None]
    velocities = np.diff(path, axis=0) / frame_counts
    return np.hypot(*(subtract_local_median(velocities, JUMP_NEIGHBOR_COUNT) * frame_counts).T) > min_jump


def _compute_union_corners(rows: np.ndarray, cut_numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the frames with a box, and the corners, `[2, frames, 2]`, around the targets that span each."""
    targets = [_drop_unsettled_rows(rows, cut_numbers) for _, rows in track_table.group_by_target(rows)]
    frame_numbers = np.unique(np.concatenate([rows["frame"] for rows in targets]))
    shot_ids = np.searchsorted(cut_numbers, frame_numbers, "right")
    top_left, bottom_right = np.full((2, len(frame_numbers), 2), np.nan)
    for rows in targets:
        numbers = _clip_to_shot(frame_numbers, rows["frame"], cut_numbers)
        boxes = np.column_stack(
            [np.interp(numbers, rows["frame"], rows[name]) for name in track_table.BOX_COLUMNS]
        )
        is_in_span = (rows["frame"][0] <= frame_numbers) & (frame_numbers <= rows["frame"][-1])
        boxes[~is_in_span | (np.searchsorted(cut_numbers, numbers, "right") != shot_ids)] = np.nan
        corner, size = np.hsplit(boxes, 2)
        top_left, bottom_right = np.fmin(top_left, corner), np.fmax(bottom_right, corner + size)
    return frame_numbers, np.array([top_left, bottom_right])


def _choose_window_size(requested_size: np.ndarray, frame_size: Size, aspect: float) -> np.ndarray:
    """Returns a width and a height near `requested_size` and `aspect`. Most players need both even."""
    frame_width, frame_height = frame_size
    max_height = min(frame_height, frame_width / aspect)
    height = max(requested_size[1], requested_size[0] / aspect)
    height = np.clip(height, MIN_CROP_FRACTION * max_height, max_height)
    # Searches the even heights within 10%, mainly for the most exact aspect.
    heights = np.arange(2 * np.ceil(0.45 * height), min(1.1 * height, max_height) + 1e-6, 2)
    widths = np.minimum(2 * np.rint(heights * aspect / 2), frame_width // 2 * 2)
    if not widths.any():
        raise InputError(f"no crop of that aspect fits in a frame of {frame_width}x{frame_height}")
    best_index = np.argmin(abs(widths / heights / aspect - 1) + abs(heights / height - 1) / 20)
    return np.array([widths[best_index], heights[best_index]], int)


def _smooth_window_path(
    times: np.ndarray, run_ids: np.ndarray, centered_path: np.ndarray, slack: np.ndarray
) -> np.ndarray:
    """Returns a smooth path, `[frames, 2]` at `times`, that stays within `slack` of `centered_path`."""

    def smooth_path(points: np.ndarray, window_seconds: float) -> np.ndarray:
        return fit_motion(times, points, run_ids, window_seconds).position

    path, tolerance = smooth_path(centered_path, CROP_SMOOTHING_SECONDS), MAX_CROP_SLACK_FRACTION * slack
    for window_seconds in CROP_CORRECTION_SECONDS:
        correction = path.clip(centered_path - tolerance, centered_path + tolerance) - path
        path += smooth_path(correction, window_seconds)
    return path.clip(centered_path - slack, centered_path + slack)
