"""`track`, and `run_job`, which drives a job's passes and outputs for both Python and the command line."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import FrameLike
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.marks import Mark, assign_target_ids, is_point
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import Estimates, Tracker
from deeptrackjax.io import files
from deeptrackjax.io.annotations import annotation_files, track_files
from deeptrackjax.io.annotations.cvat_jobs import Annotations
from deeptrackjax.io.video import sources, stream_names
from deeptrackjax.io.video.frames import Frame, Source, emit_warning
from deeptrackjax.tracking import factory, passes, registry
from deeptrackjax.tracking.checkpoint import InputFile
from deeptrackjax.tracking.passes import JobProgress, TrackingJob
from deeptrackjax.tracking.targets import Targets, check_accepts_points
from deeptrackjax.tracking.writer import Sink, TrackWriter


def track(
    source: str | os.PathLike | Iterable[FrameLike],
    boxes: ArrayLike | Mark | Sequence[ArrayLike | Mark] | str | os.PathLike,
    tracker: str | TrackerSpec | Tracker = registry.DEFAULT_TRACKER,
    *,
    loss: str | Loss | None = None,
    weights: str | os.PathLike | None = None,
    preset: str | None = None,
    seed: int = 0,
    backward: bool = False,
    out: str | os.PathLike | None = None,
    resume: bool = False,
    fps: float | None = None,
    channel: int | None = None,
    slice: int | None = None,
    **settings: object,
) -> Iterator[Any]:
    """Tracks boxes through a video, and yields the estimates of each frame, including the first.

    Args:
        source: A video file, a directory of frames, a camera, a stream ("-", a pipe or a URL), or any
            iterable of uint8 frames.
        boxes: One `[x, y, w, h]` on the first frame, which yields an `Estimate` per frame. Or a list of
            boxes and `Mark`s, or the path of a box file, which yield a list per frame, indexed by id, with
            None until a target starts. `precise` also takes a point `[x, y]` in place of any box.
        tracker: A tracker from `make_tracker`, or a name or `TrackerSpec` to pass to it.
        loss: As for `make_tracker`.
        weights: As for `make_tracker`.
        preset: As for `make_tracker`.
        seed: The seed of the tracker's random numbers.
        backward: Whether to also track each box back to the previous one, or to the first frame, and keep
            the better pass on each frame. An iterable's frames are kept in memory up to the last box.
        out: A file to write while the estimates are consumed: `.csv`, CVAT's `.xml`, or a MOT `.zip`.
        resume: Whether to continue a stopped run with the same arguments. Its frames are yielded again
            without tracking.
        fps: The frame rate of images, or of a video that has no timestamps.
        channel: The channel of a TIFF to read, from 0.
        slice: The Z slice of a TIFF to read, from 0.
        **settings: As for `make_tracker`, including its `optimizer` and `likelihood`.
    """
    if not isinstance(tracker, Tracker):
        spec = registry.resolve_spec(tracker, loss, weights, preset, **settings)
        # A user's function or weights may be edited between calls, so a tracker that uses one is not cached.
        user_values = loss, spec.weights, *spec.components.values()
        is_cacheable = all(value is None for value in user_values) and isinstance(spec.loss, Hashable)
        build = functools.partial(factory.build_tracker, donate=True, use_disk_cache=True)
        tracker = factory.get_cached_tracker(spec) if is_cacheable else build(spec)
    elif loss is not None or weights is not None or preset is not None or settings:
        raise InputError(
            "give loss, weights, preset and settings to make_tracker, or give the tracker by name"
        )
    if resume and out is None:
        raise InputError("resume=True needs out, the output file of the run to continue")
    inputs.check_positive(fps=fps)

    opened_source: Source
    if isinstance(source, str | os.PathLike):
        source = stream_names.normalize_name(os.fspath(source))
        opened_source = sources.open_source(source, fps, channel, slice)
        (marks, cvat_job), is_single_box = _parse_marks(boxes, opened_source, os.fspath(source))
    elif channel is None and slice is None:
        (marks, cvat_job), is_single_box = _parse_marks(boxes, None, "")
        buffered_count = 1 + max(mark.frame for mark in marks) if backward else 0
        opened_source = sources.IterableSource(source, fps, buffered_count)
    else:
        raise InputError("channel and slice apply to a TIFF file, not to an iterable of frames")
    if any(is_point(mark.box) for mark in marks):
        check_accepts_points(tracker)
    job, writer = TrackingJob(opened_source, marks, tracker, seed, backward, cvat_job=cvat_job), None
    if out is not None:
        input_paths = [Path(path) for path in (source, boxes, weights) if isinstance(path, str | os.PathLike)]
        files.check_writable(Path(out), *input_paths)
        input_file = None
        if isinstance(source, str | os.PathLike) and not opened_source.is_live:
            input_file = InputFile(Path(source), channel, slice)
        format = track_files.infer_format(Path(out))
        writer = TrackWriter(Path(out), format, job, input_file, resume)
        is_timed = input_file and format == "csv"
        if is_timed and opened_source.is_rate_assumed and (message := sources.describe_rate(opened_source)):
            emit_warning(message)
    ids = range(1 + max(mark.id or 0 for mark in marks))
    return (
        estimates.get(ids[-1]) if is_single_box else [estimates.get(id) for id in ids]
        for _, estimates in run_job(job, writer)
    )


def run_job(
    job: TrackingJob,
    writer: TrackWriter | None = None,
    *,
    progress: JobProgress | None = None,
    replay: bool = True,
    wrap_backward: Callable[[Iterator[int]], Iterable[int]] = iter,
    open_sinks: Callable[[contextlib.ExitStack, Frame | None], list[Sink]] | None = None,
) -> Generator[tuple[Frame, Estimates], None, None]:
    """Runs the passes of `job`, and yields each frame with its estimates after they have been written.

    No output is opened until tracking has started, so a failure to start leaves earlier results intact.

    Args:
        job: What to track.
        writer: The output file and its checkpoints.
        progress: Updated in place. By default it is the writer's, or a new one.
        replay: Whether a resumed job yields the earlier run's frames too.
        wrap_backward: Wraps the backward pass's frame numbers, for example in a progress bar.
        open_sinks: Opens other outputs on the given stack. It also receives the first frame, or None if a
            resumed job has no frame left.
    """
    progress = progress or (writer.progress if writer else JobProgress(Targets(job.tracker, job.seed)))
    if job.backward and progress.forward_frame is None:
        for _ in wrap_backward(passes.run_backward_pass(job, progress)):
            if writer:
                writer.save_if_due()
    results = passes.run_forward_pass(job, progress, replay)
    # The second frame is the first to be stepped. A caller's iterator is never read ahead.
    reads_ahead = (writer or open_sinks) and not isinstance(job.source, sources.IterableSource)
    first_results = list(itertools.islice(results, 2 if reads_ahead else 1))
    with contextlib.ExitStack() as stack:
        sinks = open_sinks(stack, first_results[0][0] if first_results else None) if open_sinks else []
        if writer:  # Last, since a resumed job assumes that a written row is complete in every output.
            sinks.append(stack.enter_context(writer.open()))
        for frame, estimates in itertools.chain(first_results, results):
            for sink in sinks:
                sink(frame, estimates)
            yield frame, estimates


def _parse_marks(boxes: Any, source: Source | None, source_name: str) -> tuple[Annotations, bool]:
    """Returns the marks for the `boxes` argument of `track`, and whether it is one box and not a list."""
    if isinstance(boxes, os.PathLike) or (isinstance(boxes, str) and os.path.isfile(boxes)):
        marks, cvat_job = annotation_files.read_annotations(Path(boxes), source, source_name)
        return Annotations(assign_target_ids(marks), cvat_job), False
    is_single_box = (
        isinstance(boxes, Mark)
        or not hasattr(boxes, "__len__")
        or (len(boxes) > 0 and (isinstance(boxes, str) or not np.iterable(boxes[0])))
    )
    items = [boxes] if is_single_box else boxes
    marks = [item if isinstance(item, Mark) else Mark(item) for item in items]
    return Annotations(assign_target_ids(marks)), is_single_box
