"""Scaling pixels of high bit depth to uint8, by the range of intensities that the data actually use."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

SAMPLE_FRAME_COUNT = 16  # Evenly spaced frames from which a sequence's range is estimated.
SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
MIN_SENSOR_RANGE_FRACTION = 0.25  # Data that span this much of a sensor's range are not stretched.
FENCE_PERCENTILES = (1, 99)
FENCE_FACTOR = 4  # A value that lies this many interval widths outside an interval is an outlier.
TELEMETRY_ROW_FRACTION = 1 / 16  # Cameras write telemetry into this many top and bottom rows.
SUBSAMPLE_PIXEL_COUNT = 2**16  # Enough to estimate percentiles.


class IntensityRange(NamedTuple):
    """The intensities that map to black and to white."""

    black: float
    white: float

    def scale_to_uint8(self, pixels: np.ndarray) -> np.ndarray:
        """Returns `pixels` as uint8. A frame whose median has drifted out of the range uses its own range."""
        if pixels.dtype == np.uint8:
            return pixels
        black, white = self
        values = _subsample_finite_values(pixels)
        if values.size and not black <= np.median(values) <= white:
            black, white = _estimate_frame_range(pixels) or self
        # Wide integers and float64 can have an offset so large that float32 would round the signal away.
        scaled = np.subtract(pixels, black, dtype=np.result_type(pixels.dtype, np.float32))
        scaled *= 256 / (white - black)
        return np.fmin(np.fmax(scaled, 0), 255).astype(np.uint8)  # NaN becomes black.


FULL_16_BIT_RANGE = IntensityRange(0, 2**16)


def estimate_range(sample_frames: Iterable[np.ndarray]) -> IntensityRange:
    """Returns one range for a sequence, which a few blank or overexposed `sample_frames` do not affect."""
    ranges = np.array(list(filter(None, map(_estimate_frame_range, sample_frames))))
    if not len(ranges):
        return IntensityRange(0, 256)
    lower_fence, upper_fence = _compute_fences(*np.median(ranges, axis=0))
    inliers = ranges[(ranges[:, 1] >= lower_fence) & (ranges[:, 0] <= upper_fence)]
    inliers = np.clip(inliers, lower_fence, upper_fence) if len(inliers) else ranges[:1]
    low, high = float(inliers.min()), float(inliers.max())
    # In the sensor's range, 12-bit data in a 16-bit file, or floats from 0 to 1, equal the 8-bit image.
    white = 1 if high <= 1 else next((2**bits for bits in SENSOR_BIT_DEPTHS if high < 2**bits), math.inf)
    if low >= 0 and high - low >= MIN_SENSOR_RANGE_FRACTION * white:
        return IntensityRange(0, white)
    return IntensityRange(low, high)


def _estimate_frame_range(pixels: np.ndarray) -> tuple[float, float] | None:
    """Returns the extremes without hot pixels, borders or saturated regions, or None for a constant frame."""
    if pixels.dtype.kind == "f":
        pixels = np.where(np.isfinite(pixels), pixels, np.nan)
        if np.isnan(pixels).all():
            return None
    # Percentiles alone would clip a small target to the noise. It covers 2x2 pixels; a hot pixel does not.
    low = float(np.fmin.reduce(_pool_2x2(np.fmax, pixels), axis=None, initial=np.nanmax(pixels)))
    high = float(np.fmax.reduce(_pool_2x2(np.fmin, pixels), axis=None, initial=np.nanmin(pixels)))
    if low >= high:
        low, high = float(np.nanmin(pixels)), float(np.nanmax(pixels))
    margin = int(len(pixels) * TELEMETRY_ROW_FRACTION)
    values = _subsample_finite_values(pixels[margin : len(pixels) - margin])
    values = values[(low < values) & (values < high)]  # Padding and saturation have one extreme value each.
    if values.size:
        lower_fence, upper_fence = _compute_fences(*np.percentile(values, FENCE_PERCENTILES))
        if lower_fence < upper_fence:
            low, high = max(low, lower_fence), min(high, upper_fence)
    return (low, high) if low < high else None


def _compute_fences(low: float, high: float) -> tuple[float, float]:
    """Returns the outlier limits around the interval from `low` to `high`, as in Tukey's fences."""
    return float(low - FENCE_FACTOR * (high - low)), float(high + FENCE_FACTOR * (high - low))


def _pool_2x2(reducer: np.ufunc, pixels: np.ndarray) -> np.ndarray:
    """Applies `reducer` over every 2x2 window of `pixels`, with a stride of 1."""
    rows = reducer(pixels[:-1], pixels[1:])
    return reducer(rows[:, :-1], rows[:, 1:])


def _subsample_finite_values(pixels: np.ndarray) -> np.ndarray:
    step = max(math.isqrt(pixels.size // SUBSAMPLE_PIXEL_COUNT), 1)
    values = pixels[::step, ::step].astype(np.float64)
    return values[np.isfinite(values)]
