"""Turns the parsed flags of `track` for one input into a tracking job, and runs it."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from deeptrackjax.cli import marking, process, track_summary
from deeptrackjax.cli.outputs import OutputConfig, check_outputs, run_with_outputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import parse_frame_or_time
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import Tracker
from deeptrackjax.io.annotations import mask_files
from deeptrackjax.io.video import images, sources, stream_names
from deeptrackjax.io.video.frames import Source
from deeptrackjax.tracking import checkpoint, factory, passes
from deeptrackjax.tracking.checkpoint import InputFile
from deeptrackjax.tracking.passes import TrackingJob
from deeptrackjax.tracking.targets import check_accepts_points


class TrackRequest(NamedTuple):
    """The flags of `track`, for one input."""

    source_name: str  # A path, or a camera.
    fps: float | None
    channel: int | None
    z_slice: int | None
    mark_flags: marking.MarkFlags
    start: str  # A frame number or a time, like `end`.
    end: str | None
    backward: bool
    spec: TrackerSpec
    seed: int
    outputs: OutputConfig
    has_trailing_slash: bool  # Whether --out ends in one, and so is a directory.
    resume: bool
    copied_flags: tuple[str, ...]  # Serialized, for the suggested correction command.


def run_request(request: TrackRequest) -> None:
    """Tracks one input, writes the outputs, and logs the intervals that are lost or have low confidence."""
    name, outputs = request.source_name, request.outputs
    if request.resume and outputs.track_path is None:
        raise InputError("--resume needs the --out of the run to continue")
    if stream_names.is_stream(name):
        _check_single_pass(request)
    whens = [request.start, request.end, *(when for _, when in _split_marks(request))]
    outputs = outputs._replace(has_time_flags=any(map(_is_time, whens)))
    source = sources.open_source(name, request.fps, request.channel, request.z_slice, process.log_warning)
    input_paths = [Path(path) for path in (name, request.mark_flags.file, request.spec.weights) if path]
    input_paths += source.paths if isinstance(source, images.ImageSequence) else []
    check_outputs(outputs, *input_paths, resume=request.resume)
    input_file = None if source.is_live else InputFile(Path(name), request.channel, request.z_slice)
    job, mark_flags = _make_job(request, source, input_file)
    rows = run_with_outputs(job, outputs, input_file, request.resume)
    command = None if source.is_live else _format_command(request._replace(mark_flags=mark_flags))
    for line in track_summary.format_summary(rows, command):
        process.log_message(line)


def _split_marks(request: TrackRequest) -> list[tuple[str, str]]:
    """Returns the text before and after the "@" of each --box, --point and --correct."""
    return [text.partition("@")[::2] for text in (*request.mark_flags.boxes, *request.mark_flags.corrections)]


def _is_time(when: str | None) -> bool:
    return bool(when and math.isfinite(parse_frame_or_time(when)[1]))


def _check_single_pass(request: TrackRequest) -> None:
    """Raises `InputError` if `request` would read a stream twice. Only its start frame can be read early."""
    prefix = f"{request.source_name} can be read only once"
    if request.backward or request.resume:
        raise InputError(f"{prefix}: save it to a file for --{'backward' if request.backward else 'resume'}")
    for box, when in _split_marks(request):
        if when != request.start and (_is_time(when) or not box.rpartition(":")[2]):
            raise InputError(f"{prefix}: give X,Y,W,H and a frame number in place of {box}@{when}")


def load_tracker(request: TrackRequest) -> Tracker:
    """Returns the tracker of `request`, after checking that it supports any --masks and --point."""
    with process.log_duration("building the tracker"):
        tracker = factory.get_cached_tracker(request.spec)
    if request.outputs.mask_directory and not tracker.has_masks:
        raise InputError(f"{tracker.name} makes no masks: for --masks, use the tracker precise")
    if any(isinstance(text, marking.PointText) for text in request.mark_flags.boxes):
        check_accepts_points(tracker)
    return tracker


def _make_job(
    request: TrackRequest, source: Source, input_file: InputFile | None
) -> tuple[TrackingJob, marking.MarkFlags]:
    """Returns the validated job, and the request's mark flags with any dragged boxes filled in."""
    start_frame = marking.resolve_frame_number(source, request.start)
    end_frame, end_time = marking.parse_end(request.end, start_frame)
    tracker, outputs = load_tracker(request), request.outputs
    if outputs.mask_directory:
        used_paths = [Path(p) for p in (request.source_name, outputs.track_path, outputs.video_path) if p]
        if isinstance(source, images.ImageSequence) and used_paths[0].is_dir():
            used_paths.append(source.paths[0].parent)  # Masks among the frames would be read as frames.
        input_hash = checkpoint.hash_input(source, input_file)
        mask_files.check_directory(outputs.mask_directory, start_frame, input_hash, used_paths)
    (marks, cvat_job), mark_flags = marking.resolve_annotations(
        request.source_name, source, start_frame, request.mark_flags, tracker.box_at is not None
    )
    if outputs.mask_directory:
        mask_files.check_ids(mark.id or 0 for mark in marks)
    log_once = functools.cache(process.log_message)  # Both passes report the box for each point.
    job = TrackingJob(
        source,
        marks,
        tracker,
        request.seed,
        request.backward,
        start_frame,
        end_frame,
        end_time,
        log_once,
        cvat_job,
    )
    passes.check_job(job)
    return job, mark_flags


def _format_command(request: TrackRequest) -> list[str]:
    """Returns the arguments that repeat `request` for its one input, without a window or --resume."""
    paths = {
        "boxes": request.mark_flags.file,
        "out": request.outputs.track_path,
        "render": request.outputs.video_path,
        "masks": request.outputs.mask_directory,
    }
    path_flags = [f"--{name}={path}" for name, path in paths.items() if path]
    name = f"./{request.source_name}" if request.source_name.startswith("-") else request.source_name
    return [
        "deeptrackjax",
        "track",
        name,
        *request.mark_flags.format_flags(),
        *path_flags,
        *request.copied_flags,
    ]
