"""The outputs of `track` and `demo`: rows, masks, a rendered video, a preview window and progress bars."""

import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from deeptrackjax.cli import process, windows
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Estimates
from deeptrackjax.io import files, output_files
from deeptrackjax.io.annotations import mask_files, track_files
from deeptrackjax.io.video import drawing, sources
from deeptrackjax.io.video.drawing import Canvas
from deeptrackjax.io.video.frames import Frame, Source, copy_as_rgb
from deeptrackjax.tracking.api import run_job
from deeptrackjax.tracking.checkpoint import InputFile, hash_input
from deeptrackjax.tracking.passes import JobProgress, TrackingJob
from deeptrackjax.tracking.targets import Targets
from deeptrackjax.tracking.writer import Sink, TrackWriter, is_earlier_track

logger = logging.getLogger(__name__)


class OutputConfig(NamedTuple):
    """Where the results of a job are written."""

    track_path: Path | None = None
    format: str | None = None  # Of the rows. None infers it from `track_path`.
    video_path: Path | None = None
    mask_directory: Path | None = None
    preview: bool = False
    print_rows: bool = False  # Whether rows go to standard output.
    derived_paths: frozenset[Path] = frozenset()  # Those that the user gave as a directory or a template.
    has_time_flags: bool = False  # Whether a flag selects a frame by its time.

    def infer_format(self) -> str:
        """Returns the format of the rows. Raises `InputError` if `track_path` implies another."""
        return track_files.infer_format(self.track_path, self.format)


def check_outputs(config: OutputConfig, *input_paths: Path, resume: bool = False) -> None:
    """Raises `InputError` if an output is unwritable, has the wrong suffix, or would replace a user's file.

    Args:
        config: The outputs.
        *input_paths: The files that the command reads.
        resume: Whether the track is to be continued.
    """
    if config.track_path:
        files.check_writable(config.track_path, *input_paths, *filter(None, [config.video_path]))
    if config.video_path:
        files.check_writable(config.video_path, *input_paths)
    config.infer_format()
    if config.video_path:
        from deeptrackjax.io.video import encoding

        encoding.check_suffix(config.video_path)
    if config.derived_paths:
        is_earlier_output = bool(config.track_path and is_earlier_track(config.track_path))
        # `TrackWriter` compares a resumed track with its checkpoint.
        for path in sorted(config.derived_paths - {config.track_path if resume else None}):
            output_files.check_file(path, is_earlier_output=is_earlier_output)


def run_with_outputs(
    job: TrackingJob, config: OutputConfig, input_file: InputFile | None = None, resume: bool = False
) -> np.ndarray:
    """Runs `job` through `run_job`, and returns its rows as `track_files.unpack_rows` gives them.

    Once the outputs are open, a stop signal takes effect between frames, so that they stay valid.

    Args:
        job: What to track.
        config: Where to write the results.
        input_file: As for `TrackWriter`.
        resume: Whether to continue from the checkpoint of `config.track_path`.
    """
    writer = None
    if config.track_path:
        is_named = config.track_path not in config.derived_paths
        writer = TrackWriter(config.track_path, config.infer_format(), job, input_file, resume, is_named)
        _log_resume_point(writer)
    progress = writer.progress if writer else JobProgress(Targets(job.tracker, job.seed))
    # A video cannot be appended to, and the earlier run's masks may have been replaced or deleted.
    replay = bool(config.video_path or config.mask_directory)
    first_number = job.start_frame if replay or progress.forward_frame is None else progress.forward_frame + 1
    frame_count = min(job.source.frame_count or math.inf, job.end_frame + 1) - first_number
    startup_status, start_time = contextlib.ExitStack(), time.perf_counter()
    stop_requested: threading.Event | None = None  # Exists once the outputs are being opened.

    def show_backward_progress(frame_numbers: Iterator[int]) -> Iterator[int]:
        startup_status.close()
        yield from tqdm(frame_numbers, "backward", unit="frame", disable=None)

    def open_sinks(stack: contextlib.ExitStack, first_frame: Frame | None) -> list[Sink]:
        nonlocal stop_requested
        startup_status.close()
        logger.debug(
            "the first frame took %.2f s, with loading or compiling", time.perf_counter() - start_time
        )
        stop_requested = stack.enter_context(process.defer_interrupt())
        job.source.stop_requested = stop_requested
        if first_frame is None:  # A resumed job may have no frame left.
            return []
        process.log_message(f"tracking with {job.tracker.name} on {process.get_device_name()}")
        uses_times = config.infer_format() == "csv" or config.video_path or config.has_time_flags
        if uses_times and (message := sources.describe_rate(job.source)):
            process.log_message(message)
        sinks = _open_image_sinks(stack, config, job.source, first_frame, stop_requested.set)
        if config.mask_directory:
            input_hash = hash_input(job.source, input_file)
            sinks.append(mask_files.open_directory(config.mask_directory, first_frame.number, input_hash))
        return sinks + _open_terminal_sinks(stack, config, frame_count)

    results = run_job(
        job,
        writer,
        progress=progress,
        replay=replay,
        wrap_backward=show_backward_progress,
        open_sinks=open_sinks,
    )
    last_frame = None
    try:
        with process.log_duration("tracking"), startup_status, contextlib.closing(results):
            message = f"starting {job.tracker.name}, which is compiled on its first run"
            startup_status.enter_context(process.show_elapsed_time(message))
            for frame, _ in results:
                last_frame = frame
                if stop_requested and stop_requested.is_set():
                    raise KeyboardInterrupt
    except (InputError, OSError, KeyboardInterrupt) as error:
        if last_frame:
            error.add_note(f"stopped after frame {last_frame.number} ({last_frame.time:.2f} s)")
        if stop_requested and writer and writer.can_resume and isinstance(error, KeyboardInterrupt):
            error.add_note("add --resume to continue")
        raise
    return track_files.unpack_rows(progress.log)


def _log_resume_point(writer: TrackWriter) -> None:
    progress = writer.progress
    if writer.is_restarted:
        process.log_message(
            "tracking from the start again, since the finished run's states were too large to keep"
        )
    elif progress.forward_frame is not None and progress.is_complete:
        process.log_message(f"{writer.path} is complete")
    elif progress.forward_frame is not None:
        process.log_message(f"resuming after frame {progress.forward_frame}")
    elif progress.backward_frame is not None:
        process.log_message(f"resuming the backward pass at frame {progress.backward_frame}")


def _open_image_sinks(
    stack: contextlib.ExitStack,
    config: OutputConfig,
    source: Source,
    first_frame: Frame,
    request_stop: Callable[[], None],
) -> list[Sink]:
    """Opens the preview and the video on `stack`. Closing the preview calls `request_stop`."""
    canvas_sinks: list[Callable[[Canvas, float], object]] = []
    if config.preview:
        window = windows.Window("Escape stops tracking", np.shape(first_frame.image))
        stack.callback(window.close)
        canvas_sinks.append(
            lambda canvas, _: request_stop() if window.is_dismissed else window.show_image(np.asarray(canvas))
        )
    if path := config.video_path:
        from deeptrackjax.io.video import encoding

        encoding.probe_encoder(
            path, copy_as_rgb(first_frame.pixels), first_frame.time, source.frame_rate, source
        )
        with contextlib.ExitStack() as video_stack:
            is_named, shape = path not in config.derived_paths, np.shape(first_frame.image)
            temporary_path = video_stack.enter_context(output_files.replace_file(path, is_named))
            video_writer = encoding.VideoWriter(path, shape, source.frame_rate, source, temporary_path)
            video_stack.callback(video_writer.close)
            # `close` passes no error on to `replace_file`, so a stopped run keeps its video.
            stack.callback(video_stack.pop_all().close)
        canvas_sinks.append(video_writer.write_frame)

    def draw_frame(frame: Frame, estimates: Estimates) -> None:
        canvas = drawing.draw_boxes(drawing.draw_masks(Canvas(frame.image), estimates), estimates, frame)
        for sink in canvas_sinks:
            sink(canvas, frame.time)

    return [draw_frame] if canvas_sinks else []


def _open_terminal_sinks(stack: contextlib.ExitStack, config: OutputConfig, frame_count: float) -> list[Sink]:
    """Opens standard output if it receives the rows, and a progress bar unless they share its terminal."""
    format, sinks = config.infer_format(), list[Sink]()

    def print_rows(frame: Frame, estimates: Estimates) -> None:
        print(track_files.format_frame(format, frame, estimates), end="", flush=True)

    if config.print_rows:
        print(track_files.HEADERS[format], end="", flush=True)
        sinks.append(print_rows)
    total = int(frame_count) if 0 < frame_count < math.inf else None
    disable = True if config.print_rows and sys.stdout.isatty() else None
    progress_bar = stack.enter_context(tqdm(total=total, unit="frame", disable=disable))
    return [*sinks, lambda *_: progress_bar.update()]
