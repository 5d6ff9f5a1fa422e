"""Reads VOT's ground truth since 2020, in which each line is a run-length mask, a box or a polygon."""

import re
from pathlib import Path

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.annotations import delimited

ABSENT_BOX = (np.nan,) * 4


def has_masks(path: Path) -> bool:
    """Returns whether any line of the file is a mask."""
    return any(re.match(r"\s*m-?\d+,", line) for line in delimited.read_lines(path))


def read_boxes(path: Path) -> np.ndarray:
    """Returns the bounding box of each line's region, `[frames, 4]`, with NaN for an empty region."""
    boxes = []
    for line_number, line in enumerate(map(str.strip, delimited.read_lines(path)), 1):
        try:
            boxes += [_parse_region(line)] if line else []
        except (ValueError, OverflowError) as error:
            raise InputError(f"{path}, line {line_number} is not a VOT mask, box or polygon") from error
    return np.array(boxes, float)


def _parse_region(line: str) -> tuple[float, ...]:
    if line.startswith("m"):
        x, y, width, height, *run_lengths = map(int, line[1:].split(","))
        return _compute_mask_box(x, y, width, height, np.array(run_lengths, np.int64))
    values = [float(value) for value in line.split(",")]
    if len(values) == 1:  # A status code, for a frame with no region.
        return ABSENT_BOX
    if len(values) == 4:
        return tuple(values)
    corners = np.reshape(values, (-1, 2))
    return *corners.min(axis=0), *np.ptp(corners, axis=0)


def _compute_mask_box(x: int, y: int, width: int, height: int, run_lengths: np.ndarray) -> tuple[float, ...]:
    """`run_lengths` alternate between background and target, in row-major order over the given rectangle."""
    if min(width, height, *run_lengths) < 0 or run_lengths.sum() > width * height:
        raise ValueError("the run lengths do not fit the rectangle")
    lengths, ends = run_lengths[1::2], np.cumsum(run_lengths)[1::2]
    if not lengths.any():
        return ABSENT_BOX
    first_rows, first_columns = np.divmod((ends - lengths)[lengths > 0], width)
    last_rows, last_columns = np.divmod(ends[lengths > 0] - 1, width)
    wraps_around = (first_rows < last_rows).any()  # Such a run touches both sides of the rectangle.
    left, right = (0, width - 1) if wraps_around else (first_columns.min(), last_columns.max())
    return x + left, y + first_rows[0], right - left + 1, last_rows[-1] - first_rows[0] + 1
