"""Filters for a path: Savitzky-Golay smoothing for uneven times, and deviations from a moving median."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MIN_SAMPLES_BY_DEGREE = (1, 2, 3, 7)  # With fewer than seven samples, a cubic would mostly fit the noise.
MAX_DEGREE = len(MIN_SAMPLES_BY_DEGREE) - 1
WINDOW_TOLERANCE = 1.001  # So that rounding does not decide whether a sample at a window's edge is included.


class Motion(NamedTuple):
    """Arrays of `[samples, axes]`, with NaN where a run has too few samples."""

    position: np.ndarray
    velocity: np.ndarray
    acceleration: np.ndarray


def fit_motion(
    times: np.ndarray,
    points: np.ndarray,
    run_ids: np.ndarray,
    window_seconds: float,
    max_degree: int = MAX_DEGREE,
) -> Motion:
    """Fits a cubic for position and velocity, and a quadratic for acceleration. A parabola is fitted exactly.

    Args:
        times: Increasing times in seconds, `[samples]`.
        points: Positions, `[samples, axes]`.
        run_ids: Non-decreasing ids of uninterrupted runs, `[samples]`. No window spans two runs.
        window_seconds: The length of a window.
        max_degree: A lower degree to fit instead.
    """
    starts, stops = _find_windows(times, run_ids, window_seconds)
    sample_counts = stops - starts

    # Accumulates the normal equations, in a time t that is 0 at the sample and 1 a window's length later:
    # moments[k] = sum(t^k), and projections[k] = sum(t^k * displacement).
    time_scale = np.where(sample_counts > 1, times[stops - 1] - times[starts], 1)
    moments, projections = (
        np.zeros((2 * MAX_DEGREE + 1, len(times))),
        np.zeros((MAX_DEGREE + 1, *points.T.shape)),
    )
    for offset in range(sample_counts.max()):
        indices = np.minimum(starts + offset, stops - 1)
        relative_time, displacement = (times[indices] - times) / time_scale, (points[indices] - points).T
        power = (offset < sample_counts).astype(float)
        for order in range(len(moments)):
            moments[order] += power
            if order <= MAX_DEGREE:
                projections[order] += power * displacement
            power *= relative_time

    derivatives = np.full((3, *points.shape), np.nan)
    for degree, min_samples in enumerate(MIN_SAMPLES_BY_DEGREE[: max_degree + 1]):  # The highest remains.
        mask, orders = sample_counts >= min_samples, np.arange(degree + 1)
        matrices = moments.T[mask][:, orders[:, None] + orders] + 1e-12 * np.eye(degree + 1)
        coefficients = np.linalg.solve(matrices, projections[orders].transpose(2, 0, 1)[mask])
        for order in range(2 if degree == MAX_DEGREE else degree + 1):
            scale = time_scale[mask, None] ** order
            derivatives[order, mask] = math.factorial(order) * coefficients[:, order] / scale
    return Motion(points + derivatives[0], derivatives[1], derivatives[2])


def subtract_local_median(values: np.ndarray, radius: int) -> np.ndarray:
    """Returns each of `values`, `[samples, axes]`, minus the median of the samples within `radius` of it."""
    padded = np.pad(values, [(radius, radius), (0, 0)], "reflect")
    return values - np.median(sliding_window_view(padded, 2 * radius + 1, axis=0), axis=2)


def _find_windows(
    times: np.ndarray, run_ids: np.ndarray, window_seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and stop index of each sample's window.

    A window shifts inward at the ends of its run, and has at least three samples if the run has.
    """
    run_starts, run_stops = np.searchsorted(run_ids, run_ids), np.searchsorted(run_ids, run_ids, "right")
    start_times = np.minimum(times - window_seconds / 2, times[run_stops - 1] - window_seconds)
    center_times = np.maximum(start_times, times[run_starts]) + window_seconds / 2
    radius, indices = WINDOW_TOLERANCE * window_seconds / 2, np.arange(len(times))
    starts = np.minimum.reduce([np.searchsorted(times, center_times - radius), indices - 1, run_stops - 3])
    stops = np.maximum.reduce(
        [np.searchsorted(times, center_times + radius, "right"), indices + 2, run_starts + 3]
    )
    return np.maximum(starts, run_starts), np.minimum(stops, run_stops)
