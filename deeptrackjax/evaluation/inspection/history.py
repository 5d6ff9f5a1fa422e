"""Records a few statistics of each frame's diagnostics, and finds the frames where tracking fails."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from deeptrackjax.core import boxes
from deeptrackjax.core.diagnostics import Info
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.evaluation.metrics import ON_TARGET_IOU_THRESHOLD
from deeptrackjax.postprocess.intervals import find_intervals

IOU_BIN_COUNT = 20
# Per frame. Most candidates miss the target, so a uniform sample would contain few with a high IoU.
MAX_CANDIDATES_PER_BIN = 4
FAILURE_IOU_THRESHOLD = 0.5
MIN_FAILURE_FRAMES = 3  # Also the minimum gap between two failures that are reported separately.
MAX_FAILURES = 3


class FrameRecord(NamedTuple):
    """One row of frames.csv. A value that needs missing diagnostics or ground truth is NaN."""

    frame: int
    x: float
    y: float
    w: float
    h: float
    confidence: float
    lost: bool
    trained: bool
    overlap: float  # The IoU with the ground truth, as are the other overlaps.
    closest_overlap: float = np.nan  # The highest of any scored candidate.
    closest_score: float = np.nan  # That candidate's score.
    top_overlap: float = np.nan  # That of the top-scoring candidate.
    top_score: float = np.nan
    effective_particles: float = np.nan  # 1 / Σ w².
    spread: float = np.nan  # The weighted standard deviation of the particles' centers, in pixels.


class PoolRecord(NamedTuple):
    """A frame's `PoolInfo`, with only the prototype of the slot `stored`."""

    frame: int
    ranks: np.ndarray
    prototype: np.ndarray
    selected: int
    stored: int
    added: bool


class Failure(NamedTuple):
    """The start of an interval of bad frames."""

    record_index: int
    description: str


class History:
    """The records of a run, at a few kilobytes per frame."""

    def __init__(self, records: Iterable[FrameRecord] = ()) -> None:
        self.records = list(records)
        self.candidate_samples: list[np.ndarray] = []  # Each frame's, as `[n, 2]` rows of IoU and score.
        self.training_losses: dict[int, np.ndarray] = {}  # By frame number.
        self.pool_records: list[PoolRecord] = []
        self.last_info: Info | None = None
        self._rng = np.random.default_rng(0)

    def add_frame(
        self, frame_number: int, estimate: Estimate, info: Info | None, ground_truth_box: np.ndarray | None
    ) -> FrameRecord:
        """Records a frame, and returns its record.

        Args:
            frame_number: The frame's number in the input.
            estimate: The tracker's result.
            info: The tracker's diagnostics, if any.
            ground_truth_box: NaN where the target is absent. If None, the IoUs in `candidate_samples` are
                with the estimate.
        """
        box = np.asarray(estimate.box)
        true_box = np.full(4, np.nan) if ground_truth_box is None else ground_truth_box
        x, y, width, height = box.tolist()
        status = float(estimate.confidence), bool(estimate.lost), bool(estimate.trained)
        record = FrameRecord(frame_number, x, y, width, height, *status, float(boxes.overlap(box, true_box)))
        if info is not None:
            record = _add_particle_statistics(_add_search_statistics(record, info, true_box), info)
            self._sample_candidates(info, box if ground_truth_box is None else true_box)
            if info.training is not None:
                losses = np.asarray(info.training.losses)
                self.training_losses[frame_number] = losses[np.isfinite(losses)]
            if (pool := info.pool) is not None:
                ranks, prototype = np.array(pool.ranks), np.array(pool.prototypes[pool.stored], np.float16)
                slots = int(pool.selected), int(pool.stored)
                self.pool_records.append(PoolRecord(frame_number, ranks, prototype, *slots, bool(pool.added)))
            self.last_info = info
        self.records.append(record)
        return record

    def get_column(self, name: str) -> np.ndarray:
        """Returns the field `name` of every record."""
        return np.array([getattr(record, name) for record in self.records])

    def has_ground_truth(self) -> bool:
        """Returns whether any frame after the first has ground truth."""
        return bool(np.isfinite(self.get_column("overlap")[1:]).any())

    def _sample_candidates(self, info: Info, reference_box: np.ndarray) -> None:
        """Keeps a random sample that is stratified by IoU with `reference_box`."""
        pairs = np.column_stack([boxes.overlap(info.boxes, reference_box), info.scores]).astype(np.float32)
        pairs = pairs[np.isfinite(pairs).all(axis=1)]
        bins = compute_iou_bins(pairs[:, 0])
        order = np.argsort(bins + self._rng.random(len(bins)))
        rank_in_bin = np.arange(len(order)) - np.searchsorted(bins[order], bins[order])
        self.candidate_samples.append(pairs[order[rank_in_bin < MAX_CANDIDATES_PER_BIN]])


def compute_iou_bins(iou: np.ndarray) -> np.ndarray:
    """Returns the index of each `iou` among `IOU_BIN_COUNT` uniform bins."""
    return np.minimum((iou * IOU_BIN_COUNT).astype(int), IOU_BIN_COUNT - 1)


def find_failures(history: History) -> list[Failure]:
    """Returns the first intervals of low IoU or, without ground truth, of low confidence."""
    records, iou = history.records, history.get_column("overlap")
    if not history.has_ground_truth():
        confidence = history.get_column("confidence")
        is_uncertain = history.get_column("lost") | (confidence < np.median(confidence) / 2)
        starts = _find_failure_starts(is_uncertain)[:MAX_FAILURES]
        return [Failure(index, _describe_low_confidence(records[index])) for index in starts]
    # The first complete miss is always reported, however many failures precede it.
    thresholds = {
        index: threshold
        for threshold, count in [(FAILURE_IOU_THRESHOLD, MAX_FAILURES), (ON_TARGET_IOU_THRESHOLD, 1)]
        for index in _find_failure_starts(iou < threshold)[:count]
    }
    return [
        Failure(index, _describe_low_iou(records[index], thresholds[index])) for index in sorted(thresholds)
    ]


def find_worst_frame(history: History) -> Failure:
    """Returns the frame of the lowest IoU or, without ground truth, the lowest confidence."""
    column = "overlap" if history.has_ground_truth() else "confidence"
    index = int(np.nanargmin(history.get_column(column)))
    frame_number = history.records[index].frame
    return Failure(index, f"There is no sustained failure. The lowest {column} is on frame {frame_number}.")


def _find_failure_starts(is_bad: np.ndarray) -> list[int]:
    """Ignores short intervals, unless the run ends in one, and merges the rest across short gaps."""
    is_sustained = np.zeros_like(is_bad)
    for interval in find_intervals(is_bad):
        is_sustained[interval] = len(interval) >= MIN_FAILURE_FRAMES or interval.stop == len(is_bad)
    return [interval.start for interval in find_intervals(is_sustained, max_gap=MIN_FAILURE_FRAMES - 1)]


def _describe_low_confidence(record: FrameRecord) -> str:
    event = "reports the target as lost" if record.lost else "has under half of its median confidence"
    return f"On frame {record.frame}, the tracker {event}: {record.confidence:.2f}."


def _describe_low_iou(record: FrameRecord, threshold: float) -> str:
    """Says whether the search, the scores or the final box caused the failure, if the diagnostics show it."""
    event = f"On frame {record.frame}, the overlap falls under {threshold}."
    if np.isnan(record.closest_overlap):
        return event
    if record.closest_overlap < FAILURE_IOU_THRESHOLD:
        return (
            f"{event} No scored candidate overlapped the target by more than {record.closest_overlap:.2f}, "
            "so no loss could have found it on this frame."
        )
    if record.top_overlap < FAILURE_IOU_THRESHOLD:
        return (
            f"{event} A candidate with an overlap of {record.closest_overlap:.2f} scored "
            f"{record.closest_score:.2f}, but one with {record.top_overlap:.2f} "
            f"scored {record.top_score:.2f}."
        )
    return (
        f"{event} The top-scoring candidate had an overlap of {record.top_overlap:.2f}, "
        "but the tracker returned another box."
    )


def _add_search_statistics(record: FrameRecord, info: Info, true_box: np.ndarray) -> FrameRecord:
    is_scored = np.isfinite(info.scores)
    if not is_scored.any():
        return record
    scores, iou = np.asarray(info.scores)[is_scored], boxes.overlap(info.boxes[is_scored], true_box)
    return record._replace(
        closest_overlap=float(iou.max()),
        closest_score=float(scores[iou.argmax()]) if np.isfinite(true_box).all() else np.nan,
        top_overlap=float(iou[scores.argmax()]),
        top_score=float(scores.max()),
    )


def _add_particle_statistics(record: FrameRecord, info: Info) -> FrameRecord:
    if info.weights is None:
        return record
    weights, centers = np.asarray(info.weights, float), np.asarray(boxes.centre(info.boxes))
    variance = weights @ ((centers - weights @ centers) ** 2).sum(axis=1)
    return record._replace(effective_particles=float(1 / (weights @ weights)), spread=float(variance**0.5))
