"""Evaluation protocols, which choose the frames and boxes that a tracker starts from."""

import hashlib
from typing import NamedTuple

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.datasets import Sequence

TRE_SEGMENT_COUNT = 20
MIN_TRE_SEGMENT_LENGTH = 20
SRE_SHIFT = 0.1  # As a fraction of the box's size.
SRE_SCALES = (0.8, 0.9, 1.1, 1.2)
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


class Trial(NamedTuple):
    """One start of a tracker on a sequence."""

    name: str  # The result's subdirectory. It is empty for one-pass evaluation.
    start: int  # The index of the first frame.
    box: tuple[float, ...]  # In the data set's coordinates.
    length: int | None = None  # In frames. None runs to the end of the sequence.
    seed_offset: int = 0  # Added to the run's seed.


def make_trials(sequence: Sequence, protocol: str) -> list[Trial]:
    """Returns the trials of one of OTB's protocols (Wu, Lim and Yang, CVPR 2013).

    Args:
        sequence: The sequence.
        protocol: `ope` starts once, from the first box. `sre` starts from 12 shifted or scaled copies of that
            box. `tre` starts from the ground truth of up to 20 evenly spaced frames with a visible target.
    """
    ground_truth = sequence.ground_truth
    first_box = ground_truth[0]
    if not (np.isfinite(first_box).all() and (first_box[2:] > 0).all()):
        raise InputError(f"{sequence.ground_truth_path} does not begin with a box")
    if protocol == "ope":
        return [Trial("", 0, tuple(first_box))]
    if protocol == "sre":
        return [Trial(f"sre{index:02}", 0, tuple(box)) for index, box in enumerate(_perturb_box(first_box))]
    start_limit = max(len(ground_truth) - MIN_TRE_SEGMENT_LENGTH + 1, 0)
    valid_starts = np.union1d([0], np.flatnonzero(sequence.is_visible[:start_limit]))
    starts = np.unique(valid_starts[np.linspace(0, len(valid_starts) - 1, TRE_SEGMENT_COUNT).astype(int)])
    return [
        Trial(f"tre{index:02}", start, tuple(ground_truth[start]))
        for index, start in enumerate(starts.tolist())
    ]


def make_clip_trials(sequence: Sequence, clip_count: int, clip_length: int) -> list[Trial]:
    """Returns `clip_count` clips of up to `clip_length` frames, which may overlap in a short `sequence`.

    Each clip starts from the ground truth, so that one tracking failure cannot dominate a sequence's score.
    The starts follow a golden-ratio low-discrepancy sequence: any number of clips is evenly spread, and a
    larger `clip_count` keeps the earlier clips.

    Each clip has its own seed offset. With one seed for all, a good random initialization would help on
    every sequence at once, and a confidence interval over sequences could not account for that.
    """
    valid_starts, ground_truth = _find_clip_starts(sequence, clip_length), sequence.ground_truth
    digest = hashlib.sha256(ground_truth[valid_starts].astype("<f8").tobytes()).digest()
    rng = np.random.default_rng(int.from_bytes(digest[:8]))
    positions = (rng.random() + GOLDEN_RATIO_CONJUGATE * np.arange(clip_count)) % 1
    starts = valid_starts[(positions * len(valid_starts)).astype(int)].tolist()
    return [
        Trial(
            name=f"clip{index}of{clip_length}",
            start=start,
            box=tuple(ground_truth[start]),
            length=clip_length,
            seed_offset=int(rng.integers(2**32)),
        )
        for index, start in enumerate(starts)
    ]


def _perturb_box(box: np.ndarray) -> list[np.ndarray]:
    """Returns four shifts of the whole box, four shifts of one corner, and four scalings."""
    corner, size = box[:2], box[2:]
    shifts = SRE_SHIFT * size * np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
    corner_shifts = SRE_SHIFT * size * np.array([(1, 1), (0, 1), (1, 0), (0, 0)])
    return [
        *(np.r_[corner + shift, size] for shift in shifts),
        *(np.r_[corner - shift, size * (1 + SRE_SHIFT)] for shift in corner_shifts),
        *(np.r_[corner + size * (1 - scale) / 2, size * scale] for scale in SRE_SCALES),
    ]


def _find_clip_starts(sequence: Sequence, clip_length: int) -> np.ndarray:
    """Returns the frames with a valid initial box, a next box to score and, if possible, a full clip left."""
    ground_truth, visible = sequence.ground_truth, sequence.is_visible
    centers = ground_truth[:, :2] + ground_truth[:, 2:] / 2
    is_inside = ((centers >= 0) & (centers <= sequence.frame_size)).all(axis=1)
    can_start = visible & is_inside & (ground_truth[:, 2:] > 1).all(axis=1)
    starts = np.flatnonzero(can_start[:-1] & visible[1:])
    if not len(starts):
        raise InputError(
            f"{sequence.ground_truth_path} has no two consecutive boxes, so there is nothing to score"
        )
    return starts[starts <= max(len(ground_truth) - clip_length, starts[0])]
