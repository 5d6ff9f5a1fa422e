"""The two passes of a tracking job: optionally backward from its marks, then forward."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from deeptrackjax.core import inputs, masks
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import LostIndex, Mark
from deeptrackjax.core.tracker import Estimate, Estimates, Tracker
from deeptrackjax.io.annotations import track_files
from deeptrackjax.io.annotations.cvat_jobs import CvatJob
from deeptrackjax.io.video import sources
from deeptrackjax.io.video.frames import Frame, MessageCallback, Source
from deeptrackjax.tracking.loop import check_marks, track_frames
from deeptrackjax.tracking.targets import Targets

UNCERTAINTY_EXPONENT = 4  # One poor frame, on which a pass may drift, outweighs many fair ones.
MIN_UNCERTAINTY = 1e-9  # Of two passes with confidence 1, the one from the nearer mark wins.


class TrackingJob(NamedTuple):
    """What to track in one source."""

    source: Source
    marks: Sequence[Mark]  # With ids assigned. Those past the end are used only by the backward pass.
    tracker: Tracker
    seed: int = 0
    backward: bool = False
    start_frame: int = 0
    end_frame: float = math.inf  # Inclusive. The job ends here or at `end_time`, whichever is first.
    end_time: float = math.inf
    notify: MessageCallback | None = None  # As for `track_frames`.
    cvat_job: CvatJob = CvatJob()  # The job that `marks` were exported from.


class Candidate(NamedTuple):
    """One pass's result for one target on one frame."""

    estimate: Estimate
    risk: float  # The frame's uncertainty times the uncertainty accumulated since the pass's last mark.


@dataclasses.dataclass
class JobProgress:
    """The mutable state of a job, which is enough to resume it."""

    targets: Targets  # Of the current pass, like `uncertainties`.
    uncertainties: dict[int, float] = dataclasses.field(default_factory=dict)  # Accumulated, by id.
    backward_frame: int | None = None  # The latest frame that each pass has finished.
    forward_frame: int | None = None
    # By frame and id, until the forward pass reaches that frame.
    backward_results: dict[int, dict[int, Candidate]] = dataclasses.field(default_factory=dict)
    log: bytearray = dataclasses.field(default_factory=bytearray)  # The final rows, packed by `track_files`.
    # The packed segments of `backward_results`, and with `keeps_segments` those of `log`, by frame and id.
    segments: dict[tuple[int, int], bytes] = dataclasses.field(default_factory=dict)
    keeps_segments: bool = False
    frame_size: tuple[int, int] = (0, 0)  # Width and height.
    is_complete: bool = False  # Whether the source has no more frames.
    is_mid_frame: bool = False  # Whether a frame is partly processed, which leaves the fields inconsistent.


def check_job(job: TrackingJob) -> None:
    """Raises `InputError` before tracking starts if the marks of `job` do not fit its range or its source."""
    marks = _get_box_marks(job)
    if (first := min(mark.frame for mark in marks)) > job.end_frame and not job.backward:
        raise InputError(f"the first box is given on frame {first}, after --end={job.end_frame}")
    if (last := max(mark.frame for mark in marks)) and not job.source.is_live:
        frame = sources.read_frame(job.source, last)
        job.cvat_job.check_frame_size(frame.get_size())
        check_marks(marks, frame)


def run_backward_pass(job: TrackingJob, progress: JobProgress) -> Iterator[int]:
    """Tracks from each mark back to the previous one, or to the start. Yields each frame's number."""
    resumed_frame = progress.backward_frame
    marks = _get_box_marks(job)
    last = max(mark.frame for mark in marks) if resumed_frame is None else resumed_frame - 1
    if last < job.start_frame:
        return
    marks = [mark for mark in marks if mark.frame <= last]
    frames = sources.read_backward(job.source, job.start_frame, last)
    frames = sources.require_frames(frames, (mark.frame for mark in marks), -1)
    frames = _begin_frames(job, progress, frames, LostIndex(job.marks))
    marked_ids = _group_ids_by_frame(marks)
    # Reinitialized, since the frames before a mark may show another scene than those after it.
    for frame, estimates in track_frames(frames, marks, progress.targets, True, job.notify):
        progress.backward_results[frame.number] = {
            id: Candidate(_store_segment(progress, frame, id, estimate), risk)
            for id, (estimate, risk) in _assess_risks(
                progress, estimates, marked_ids.get(frame.number)
            ).items()
        }
        progress.backward_frame, progress.is_mid_frame = frame.number, False
        yield frame.number


def run_forward_pass(
    job: TrackingJob, progress: JobProgress, replay: bool = False
) -> Iterator[tuple[Frame, Estimates]]:
    """Yields each remaining frame with the better pass's estimates.

    Args:
        job: What to track.
        progress: Where to continue from. It is updated in place.
        replay: Whether to first yield the frames that are already logged.
    """
    resumed_frame = progress.forward_frame
    if resumed_frame is None:
        progress.targets, progress.uncertainties = Targets(job.tracker, job.seed), {}
    elif replay:
        yield from _replay_log(job, progress, resumed_frame)
    if progress.is_complete:
        return
    first = job.start_frame if resumed_frame is None else resumed_frame + 1
    marks, lost_index = [mark for mark in _get_box_marks(job) if mark.frame >= first], LostIndex(job.marks)
    marked_ids, decoded = _group_ids_by_frame(marks), sources.read_ahead(job.source, first)
    with contextlib.closing(decoded):
        frames = sources.take_until(decoded, job.end_frame, job.end_time)
        frames = sources.require_frames(frames, (mark.frame for mark in marks))
        frames = _begin_frames(job, progress, frames, lost_index)
        for frame, estimates in track_frames(frames, marks, progress.targets, False, job.notify):
            forward_results = _assess_risks(progress, estimates, marked_ids.get(frame.number))
            best = _select_best(forward_results, progress.backward_results.pop(frame.number, {}))
            best |= {
                id: _make_lost_estimate(mark) for id, mark in lost_index.find_marks(frame.number).items()
            }
            for id, estimate in best.items():
                best[id] = _restore_segment(progress, frame, id, estimate)
                progress.segments.pop((frame.number, id), None)
                if progress.keeps_segments:
                    _store_segment(progress, frame, id, best[id])
            progress.log += track_files.pack_rows(frame.number, frame.time, best)
            progress.forward_frame, progress.is_mid_frame = frame.number, False
            yield frame, best
    has_end = math.isfinite(min(job.end_frame, job.end_time))
    last = progress.forward_frame or 0
    is_complete = not (has_end and sources.has_frame_after(job.source, last))
    if (later_frames := [number for number in marked_ids if number > last]) and (
        is_complete or not progress.log
    ):
        raise InputError(f"a box is given on frame {min(later_frames)}, but the frames end at {last}")
    progress.is_complete = is_complete


def _replay_log(job: TrackingJob, progress: JobProgress, last: int) -> Iterator[tuple[Frame, Estimates]]:
    rows = track_files.unpack_rows(progress.log)
    logged = {number: estimates for number, _, estimates in track_files.iterate_frames(rows)}
    for frame in sources.take_until(job.source.read_frames(job.start_frame), last, math.inf):
        estimates = logged.get(frame.number, {})
        yield frame, {id: _restore_segment(progress, frame, id, estimates[id]) for id in estimates}


def _get_box_marks(job: TrackingJob) -> list[Mark]:
    return [mark for mark in job.marks if not mark.lost]


def _begin_frames(
    job: TrackingJob, progress: JobProgress, frames: Iterable[Frame], lost_index: LostIndex
) -> Iterator[Frame]:
    """Yields each of `frames`, after removing the targets that are declared lost on it."""
    for frame in frames:
        progress.is_mid_frame = True
        if not progress.frame_size[0]:
            inputs.validate_frame(frame.image)  # A caller's iterable may hold anything.
            progress.frame_size = frame.get_size()
            job.cvat_job.check_frame_size(progress.frame_size)
        if lost_marks := lost_index.find_marks(frame.number):
            for id in lost_marks.keys() & progress.targets.get_ids():
                progress.targets.remove(id)
        yield frame


def _make_lost_estimate(mark: Mark) -> Estimate:
    return Estimate._make(
        [np.array(mark.box, np.float32), np.float32(mark.confidence), np.True_, np.False_, None, None]
    )


def _group_ids_by_frame(marks: Sequence[Mark]) -> dict[int, set[int | None]]:
    marked_ids = collections.defaultdict(set)
    for mark in marks:
        marked_ids[mark.frame].add(mark.id)
    return marked_ids


def _assess_risks(
    progress: JobProgress, estimates: Estimates, marked_ids: set | None
) -> dict[int, Candidate]:
    candidates = {}
    for id, estimate in estimates.items():
        uncertainty = 1.0
        if not estimate.lost:
            uncertainty = (1 - float(estimate.confidence)) ** UNCERTAINTY_EXPONENT + MIN_UNCERTAINTY
        total = 0.0 if id in (marked_ids or ()) else progress.uncertainties[id] + uncertainty
        progress.uncertainties[id], candidates[id] = total, Candidate(estimate, uncertainty * total)
    return candidates


def _select_best(forward: dict[int, Candidate], backward: dict[int, Candidate]) -> Estimates:
    """Prefers the pass that has not lost the target, then the lower risk, then the forward pass."""
    best = {}
    for id in sorted(forward.keys() | backward.keys()):
        candidates = [results[id] for results in (forward, backward) if id in results]
        best[id] = min(candidates, key=lambda item: (bool(item.estimate.lost), item.risk)).estimate
    return best


def _store_segment(progress: JobProgress, frame: Frame, id: int, estimate: Estimate) -> Estimate:
    """Packs any segment into `progress`, and returns the estimate without it."""
    if estimate.segment is not None:
        progress.segments[frame.number, id] = masks.pack(estimate.segment)
    return estimate._replace(segment=None)


def _restore_segment(progress: JobProgress, frame: Frame, id: int, estimate: Estimate) -> Estimate:
    if estimate.segment is None and (packed := progress.segments.get((frame.number, id))):
        return estimate._replace(segment=masks.unpack(packed))
    return estimate
