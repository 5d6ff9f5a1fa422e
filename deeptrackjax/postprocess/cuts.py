"""Detects the cuts between a video's shots, from a grid of pixels of each frame."""

from collections.abc import Sequence

import numpy as np

GRID_SIZE = 32
# At a cut, the mean absolute difference exceeds this many levels, plus this multiple of its usual value.
MIN_CUT_DIFFERENCE, MIN_CUT_RATIO = 4.0, 1.5
MAX_CUT_CORRELATION = 0.6  # A change of exposure has a higher one.
NEIGHBOR_COUNT = 5  # The steps on each side that give the usual difference.


def sample_pixels(pixels: np.ndarray) -> np.ndarray:
    """Returns the gray levels of a frame's `pixels` on a grid, as uint8 `[GRID_SIZE**2]`."""
    rows, columns = (np.arange(1, 2 * GRID_SIZE, 2) * size // (2 * GRID_SIZE) for size in pixels.shape[:2])
    return np.atleast_3d(pixels)[rows[:, None], columns].mean(axis=2).astype(np.uint8).ravel()


def detect_cuts(samples: Sequence[np.ndarray]) -> np.ndarray:
    """Returns whether each frame starts a new shot, given the frames' results of `sample_pixels`."""
    last_index = len(samples) - 1
    differences = np.array([0, *map(_compute_difference, samples, samples[1:])])
    is_cut = np.zeros(len(samples), bool)
    for index in np.flatnonzero(differences > MIN_CUT_DIFFERENCE).tolist():
        start = max(index - NEIGHBOR_COUNT, 1)
        neighbors = np.sort(np.delete(differences[start : index + NEIGHBOR_COUNT + 1], index - start))
        # The upper quartile, since frames may repeat and other cuts may be near.
        usual_difference = neighbors[3 * len(neighbors) // 4] if len(neighbors) else np.inf
        threshold = MIN_CUT_DIFFERENCE + MIN_CUT_RATIO * usual_difference
        # The wider pairs span a flash of one frame, which is no cut.
        pairs = (index - 1, index), (max(index - 2, 0), index), (index - 1, min(index + 1, last_index))
        is_cut[index] = all(
            _is_other_shot(samples[first], samples[second], threshold) for first, second in pairs
        )
    return is_cut


def _compute_difference(first: np.ndarray, second: np.ndarray) -> float:
    return abs(first.astype(np.int16) - second).mean()


def _is_other_shot(first: np.ndarray, second: np.ndarray, min_difference: float) -> bool:
    return (
        _compute_difference(first, second) > min_difference
        and np.cov(first, second, bias=True)[0, 1] <= MAX_CUT_CORRELATION * first.std() * second.std()
    )
