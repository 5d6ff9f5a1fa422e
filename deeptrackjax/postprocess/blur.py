"""The blur effect, which hides the targets. It is for privacy, so uncertainty enlarges what it covers."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from deeptrackjax.io.annotations import track_table
from deeptrackjax.io.video.drawing import Canvas
from deeptrackjax.io.video.frames import Frame, Size, copy_as_rgb
from deeptrackjax.postprocess import intervals

LOST_MODES = ("auto", "frame", "boxes")
DEFAULT_MARGIN = 0.5
MIN_PADDING_PIXELS = 8  # A codec smears a small target this far.
SIZE_DECAY = 0.002  # Per frame, of the log of the size that is padded: a box may shrink to part of a target.

# Uncertainty is the mean of 1 - confidence over a window. Its peaks decay by a constant per frame in both
# directions, since a box that was uncertain may have switched objects, or may have drifted beforehand.
UNCERTAINTY_WINDOW_FRAMES = 13
UNCERTAINTY_DECAY = 0.003
# The further padding, in units of `_compute_drift_scale`, is GAIN * (uncertainty - tolerance) ** EXPONENT.
UNCERTAINTY_TOLERANCE = 0.2
UNCERTAINTY_GAIN = 7.0
UNCERTAINTY_EXPONENT = 1.5
USUAL_UNCERTAINTY_DISCOUNT = 0.3  # A target that is hard to recognize is not thereby off its box.
GAP_GROWTH = 0.2  # In the same units, per frame from the nearest box.
REFERENCE_SIZE_FRACTION = 0.15  # Of the frame's size.

SUSPECT_FRAMES = 30  # How long a box may have been wrong before a loss, a jump or a correction.
MIN_USABLE_CONFIDENCE = 0.4
MAX_BRIDGED_FRAMES = 15  # A longer interval without a usable box is covered whole.
MAX_REGION_FRACTION = 0.95  # A region that covers more of the frame counts as the whole frame.
MIN_WHOLE_SECONDS = 0.5  # Shorter intervals of whole frames, or between them, would flash.

GRID_SIZE = 3  # A covered region keeps only this many colors per axis.
MAX_COLOR_SAMPLES = 96  # The pixels per axis from which those colors are averaged.


class Coverage(NamedTuple):
    """What a blur covers on each frame of a video, from frame 0."""

    regions: list[tuple[int, np.ndarray]]  # Per target: a frame number, and the corners from that frame on.
    is_whole: np.ndarray  # Whether the whole frame is covered. The last value holds for later frames too.

    def is_frame_whole(self, number: int) -> bool:
        """Returns whether all of frame `number` is covered."""
        return bool(self.is_whole[min(number, len(self.is_whole) - 1)])

    def list_corners(self, number: int) -> list[list[int]]:
        """Returns each target's left, top, right and bottom on frame `number`, or on its nearest frame."""
        return [
            corners[min(max(number - first, 0), len(corners) - 1)].tolist() for first, corners in self.regions
        ]


def compute_coverage(
    rows: np.ndarray,
    frame_size: Size,
    frame_numbers: range,
    frame_rate: float,
    margin: float = DEFAULT_MARGIN,
    lost: str = "auto",
) -> Coverage:
    """Returns what must be covered to hide the targets of a track.

    Args:
        rows: Track rows.
        frame_size: The size of the input.
        frame_numbers: The frames that will be rendered. Those outside do not lengthen a whole-frame interval.
        frame_rate: The frames per second at which the output plays.
        margin: The padding on each side of a confident box, as a fraction of its size.
        lost: What to cover without a reliable box: the whole "frame", the nearest "boxes", or for "auto" an
            enlarged region in a short gap, and the whole frame in a long one.
    """
    regions, is_whole = [], np.zeros(max(frame_numbers.stop, rows["frame"][-1] + 1), bool)
    max_area = MAX_REGION_FRACTION * math.prod(frame_size)
    for _, target_rows in track_table.group_by_target(rows):
        target_rows = _fill_gaps(target_rows, frame_size)
        if target_rows["lost"].all():
            return Coverage([], np.ones(1, bool))
        first, stop = target_rows["frame"][0], target_rows["frame"][-1] + 1
        corners = _compute_corners(target_rows, frame_size, margin, trusts_boxes=lost == "boxes")
        regions.append((int(first), corners))
        is_whole[:first] = is_whole[stop:] = True
        is_whole[first:stop] |= (corners[:, 2:] - corners[:, :2]).prod(axis=1) > max_area
        is_whole[first:stop] |= _is_unlocated(target_rows, bridges_gaps=lost == "auto")
    if lost == "boxes":
        return Coverage(regions, np.zeros(1, bool))
    rendered = slice(frame_numbers.start, frame_numbers.stop)
    is_whole[rendered] = _remove_flashes(is_whole[rendered], math.ceil(MIN_WHOLE_SECONDS * frame_rate) + 1)
    return Coverage(regions, np.append(is_whole, True))


def blur_frame(coverage: Coverage, frame: Frame) -> Canvas:
    """Returns `frame` with its part of `coverage` hidden."""
    canvas = Canvas(frame.image)
    is_whole, (height, width) = coverage.is_frame_whole(frame.number), canvas.shape[:2]
    rectangles = [[0, 0, width, height]] if is_whole else coverage.list_corners(frame.number)
    for left, top, right, bottom in rectangles:
        rectangle = left, top, right - left, bottom - top
        canvas.fill_rectangle(*rectangle, _average_colors(canvas.get_region(*rectangle)))
    return canvas


def is_reliable(rows: np.ndarray, frame_size: Size) -> np.ndarray:
    """Returns whether each of one target's `rows` has a box in the frame, and is not doubtful."""
    return _has_box(rows, frame_size) & ~intervals.is_doubtful(rows)


def _has_box(rows: np.ndarray, frame_size: Size) -> np.ndarray:
    top_left, size = np.hsplit(track_table.get_boxes(rows), 2)
    return ((top_left < frame_size) & (top_left + size > 0)).all(axis=1)


def _fill_gaps(rows: np.ndarray, frame_size: Size) -> np.ndarray:
    """Returns a row for each frame in the range of one target's `rows`.

    A frame without a box in the frame is lost, with a confidence of 0 and an interpolated box.
    """
    filled_rows = np.zeros(np.ptp(rows["frame"]) + 1, rows.dtype)
    filled_rows["frame"], filled_rows["lost"] = rows["frame"][0] + np.arange(len(filled_rows)), True
    if len(rows := rows[_has_box(rows, frame_size)]):
        filled_rows[rows["frame"] - filled_rows["frame"][0]] = rows
        for name in track_table.BOX_COLUMNS:
            filled_rows[name] = np.interp(filled_rows["frame"], rows["frame"], rows[name])
    return filled_rows


def _compute_corners(rows: np.ndarray, frame_size: Size, margin: float, trusts_boxes: bool) -> np.ndarray:
    """Returns the left, top, right and bottom of the region to cover for each of `rows`, `[rows, 4]`.

    With `trusts_boxes`, a gap does not enlarge the padding.
    """
    top_left, size = np.hsplit(track_table.get_boxes(rows), 2)
    is_lost, is_given, indices = rows["lost"], intervals.is_user_box(rows), np.arange(len(rows))
    # A thin box is padded like a square of its area.
    log_size = np.log(np.maximum(size, np.sqrt(size.prod(axis=1, keepdims=True))))
    padded_size = np.exp([_hold_peaks(values, SIZE_DECAY, is_given) for values in log_size.T]).T
    if trusts_boxes:
        confidence = np.interp(indices, indices[~is_lost], rows["confidence"][~is_lost])
        drift = _estimate_drift(confidence, is_given)
    else:
        drift = _estimate_drift(rows["confidence"], is_given)
        for gap in intervals.find_intervals(is_lost):
            # The distance to the nearest box. A gap at either end of the track has one on one side only.
            anchors = [index for index in (gap.start - 1, gap.stop) if 0 <= index < len(rows)]
            drift[gap] += GAP_GROWTH * abs(np.subtract.outer(gap, anchors)).min(axis=1)
    drift_padding = drift[:, None] * _compute_drift_scale(padded_size, frame_size) / DEFAULT_MARGIN
    padding = np.maximum(margin * (padded_size + drift_padding), MIN_PADDING_PIXELS)
    # Motion blur extends toward the previous and next positions, and a box can lag, so they are covered too.
    corners = _unite_neighbors(np.hstack([top_left - padding, top_left + size + padding]), 1)
    # On a suspect frame, the target may be anywhere between the boxes of the frames around it.
    for interval in intervals.find_intervals(is_lost if trusts_boxes else _is_suspect(rows)):
        anchored = corners[max(interval.start - 1, 0) : interval.stop + 1]
        anchored[:] = (
            _unite_corners(anchored.T) if trusts_boxes else _unite_neighbors(anchored, SUSPECT_FRAMES)
        )
    corners = np.hstack([np.floor(corners[:, :2]), np.ceil(corners[:, 2:])])
    return corners.clip(0, frame_size * 2).astype(np.int32)


def _estimate_drift(confidence: np.ndarray, is_given: np.ndarray) -> np.ndarray:
    """Returns how far the target may be from each box, in units of `_compute_drift_scale`."""
    uncertainty, indices, radius = 1 - confidence, np.arange(len(confidence)), UNCERTAINTY_WINDOW_FRAMES // 2
    # The window stops at a box that the user gave, so that a correction takes effect at once.
    segments = np.cumsum(is_given)
    starts = np.maximum(indices - radius, np.searchsorted(segments, segments))
    stops = np.minimum(indices + radius + 1, np.searchsorted(segments, segments, "right"))
    totals = np.r_[0, np.cumsum(uncertainty)]
    means = (totals[stops] - totals[starts]) / (stops - starts)
    earlier_peaks = _hold_peaks(means, UNCERTAINTY_DECAY, is_given)
    later_peaks = _hold_peaks(means[::-1], UNCERTAINTY_DECAY, np.roll(is_given[::-1], 1))[::-1]
    usual_uncertainty = 1 - np.percentile(confidence, intervals.USUAL_CONFIDENCE_PERCENTILE)
    tolerance = UNCERTAINTY_TOLERANCE + USUAL_UNCERTAINTY_DISCOUNT * max(
        usual_uncertainty - UNCERTAINTY_TOLERANCE, 0
    )
    excess = np.maximum.reduce([earlier_peaks, later_peaks, uncertainty / 2]) - tolerance
    return UNCERTAINTY_GAIN * excess.clip(0) ** UNCERTAINTY_EXPONENT


def _compute_drift_scale(size: np.ndarray, frame_size: Size) -> np.ndarray:
    """Returns a length in pixels for each `size`. Relative to its size, a small box drifts much farther."""
    reference_size = REFERENCE_SIZE_FRACTION * math.sqrt(math.prod(frame_size))
    return np.cbrt(size * reference_size**2)


def _hold_peaks(values: np.ndarray, decay: float, is_reset: np.ndarray) -> np.ndarray:
    """Returns a running maximum of `values` that falls by `decay` per index and restarts at `is_reset`."""
    ramp = decay * np.arange(len(values)) + np.ptp(values) * np.cumsum(is_reset)
    return np.maximum.accumulate(values + ramp) - ramp


def _unite_neighbors(corners: np.ndarray, radius: int) -> np.ndarray:
    """Returns, for each row of `corners`, the corners of the union of the rows within `radius` of it."""
    padded = np.pad(corners, [(radius, radius), (0, 0)], "edge")
    return _unite_corners(sliding_window_view(padded, 2 * radius + 1, axis=0))


def _unite_corners(corners: np.ndarray) -> np.ndarray:
    """Returns the corners, `[..., 4]`, of the union of the boxes along the last axis of `[..., 4, boxes]`."""
    return np.concatenate([corners[..., :2, :].min(axis=-1), corners[..., 2:, :].max(axis=-1)], axis=-1)


def _is_uncertain(rows: np.ndarray) -> np.ndarray:
    """Returns whether each row is lost or doubtful, or has a low confidence too briefly to be doubtful."""
    return intervals.is_doubtful(rows) | (rows["confidence"] < intervals.LOW_CONFIDENCE_THRESHOLD)


def _is_suspect(rows: np.ndarray) -> np.ndarray:
    """Returns whether each row is uncertain, precedes a loss or a jump, or follows a tracker's jump."""
    is_given, is_jump = intervals.is_user_box(rows), intervals.detect_jumps(rows)
    mask = _is_uncertain(rows)
    for index in np.flatnonzero(is_jump | rows["lost"]):
        mask[max(index - SUSPECT_FRAMES, 0) : index] = True
    for index in np.flatnonzero(is_jump & ~is_given):
        mask[index : index + SUSPECT_FRAMES] = True
    return mask & ~is_given


def _is_unlocated(rows: np.ndarray, bridges_gaps: bool) -> np.ndarray:
    """Returns whether the target may be anywhere in the frame, for each of its `rows`."""
    if not bridges_gaps:
        return _is_uncertain(rows)
    mask = rows["confidence"] < MIN_USABLE_CONFIDENCE
    for interval in intervals.find_intervals(mask):
        mask[interval] = (
            len(interval) > MAX_BRIDGED_FRAMES or interval.start == 0 or interval.stop == len(rows)
        )
    return mask


def _remove_flashes(is_whole: np.ndarray, min_length: int) -> np.ndarray:
    """Extends `is_whole` until each of its intervals, and each gap between two, has `min_length` frames."""
    extended = is_whole.copy()
    for interval in intervals.find_intervals(is_whole):
        centered_start = (interval.start + interval.stop - min_length) // 2
        start = max(min(centered_start, len(is_whole) - min_length), 0)
        extended[start : start + min_length] = True
    for interval in intervals.find_intervals(extended, max_gap=min_length - 1):
        extended[interval.start : interval.stop] = True
    return extended


def _average_colors(pixels: np.ndarray) -> np.ndarray:
    """Downsamples `pixels` to nine colors. A convolution could be inverted, but these hold no detail."""
    y_stride, x_stride = (math.ceil(size / MAX_COLOR_SAMPLES) for size in pixels.shape[:2])
    samples = Image.fromarray(copy_as_rgb(pixels[::y_stride, ::x_stride]))
    return np.asarray(samples.resize((GRID_SIZE, GRID_SIZE), Image.Resampling.BILINEAR))
