"""Writes a job's rows to its output file, with periodic checkpoints from which a stopped job resumes."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Estimates
from deeptrackjax.io import files, output_files
from deeptrackjax.io.annotations import track_files, video_metadata
from deeptrackjax.io.video.frames import Frame
from deeptrackjax.io.video.sources import TIME_TOLERANCE
from deeptrackjax.tracking import checkpoint
from deeptrackjax.tracking.checkpoint import InputFile, ResumeKey
from deeptrackjax.tracking.passes import JobProgress, TrackingJob
from deeptrackjax.tracking.targets import Targets

Sink = Callable[[Frame, Estimates], object]
CHECKPOINT_INTERVAL_SECONDS = 5.0
MAX_CHECKPOINT_OVERHEAD = 0.05  # The interval grows if checkpoints would take a larger fraction of the time.


def is_earlier_track(path: Path) -> bool:
    """Returns whether `path` appears to be the output of a release that kept no manifest."""
    has_header = files.read_start(path).startswith(track_files.HEADERS["csv"].encode())
    is_track = has_header or checkpoint.get_checkpoint_path(path).exists()
    return is_track and output_files.get_status(path) == "unknown"


class TrackWriter:
    """The output file of one job.

    The checkpoint holds every row so far, so the output may be behind or ahead of it after a crash.
    """

    def __init__(
        self,
        path: Path,
        format: str,
        job: TrackingJob,
        input_file: InputFile | None,
        resume: bool = False,
        is_named: bool = True,
    ) -> None:
        """Raises `InputError` if writing would lose rows. The output is not modified before `open`.

        Args:
            path: The output file.
            format: The result of `track_files.infer_format`.
            job: The job whose rows are written.
            input_file: What `job.source` was opened from. None, unless that is on disk, disables checkpoints.
            resume: Whether to load `progress` from the checkpoint.
            is_named: Whether the user named `path` itself, and not a directory or a template.
        """
        self.path, self._format, self._job, self._input_file = path, format, job, input_file
        self._checkpoint_path = checkpoint.get_checkpoint_path(path)
        self._allows_hidden_files = not files.is_stream(path) and os.access(path.resolve().parent, os.W_OK)
        self._key: ResumeKey | None = None
        if input_file and self._allows_hidden_files:
            self._key = checkpoint.make_resume_key(job, input_file, format)
        self._is_appendable = format in track_files.HEADERS  # Other formats are rewritten whole at the end.
        if not (self._is_appendable or self._allows_hidden_files or files.is_stream(path)):
            raise InputError(f"cannot write {path}: permission denied for its directory")
        self._labels = {} if self._is_appendable else track_files.get_labels(job.marks)
        self._has_checkpoint, self._key_changed, self._is_finished = False, False, False
        self._next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        self.progress = JobProgress(Targets(job.tracker, job.seed))
        self.is_restarted = False  # Whether a resumed job starts again, since its states were not kept.
        if resume:
            self._load_checkpoint()
        elif job.start_frame:
            self._check_no_earlier_rows()
        self.progress.keeps_segments = self.can_resume
        self._written_frame, self._resumed_log_size = self.progress.forward_frame, len(self.progress.log)
        # Both read the earlier run's checkpoint, which a backward pass may replace before `open`.
        self._earlier_text = self._read_earlier_text()
        self._has_other_input = not (is_named or resume) and self._is_from_other_input()
        if self._key_changed:  # Saved before any row that depends on the added marks is written.
            self._save_if_consistent()

    @property
    def can_resume(self) -> bool:
        """Whether checkpoints are written."""
        return self._key is not None

    def save_if_due(self) -> None:
        """Writes a checkpoint if the interval has elapsed."""
        if time.monotonic() >= self._next_save_time:
            self._save_if_consistent()

    @contextlib.contextmanager
    def open(self) -> Iterator[Sink]:
        """Yields the function that writes a frame's rows. The output is valid however the block exits."""
        resumed_frame, has_end = self._written_frame, checkpoint.get_end(self._job) != checkpoint.NO_END
        if self._has_other_input and output_files.get_status(self.path) == "unedited":
            output_files.back_up_file(self.path, "is the track of another input")
        if not self._has_checkpoint:
            self._save_checkpoint(JobProgress(Targets(self._job.tracker, self._job.seed)))
        with contextlib.ExitStack() as stack:
            sinks = self._open_sinks(stack) if self._is_appendable else []
            stack.callback(self._finalize_output)

            def write_frame(frame: Frame, estimates: Estimates) -> None:
                if resumed_frame is None or frame.number > resumed_frame:
                    for sink in sinks:
                        sink(frame, estimates)
                    self._written_frame, self._is_finished = frame.number, False
                    self.save_if_due()
                    # A caller may close the block on the last frame, as `zip` does.
                    self._is_finished = not has_end and frame.number + 1 == self._job.source.frame_count

            yield write_frame
            self._is_finished = True

    def _open_sinks(self, stack: contextlib.ExitStack) -> list[Sink]:
        """Opens an appendable output, and a CSV's video metadata, on `stack`."""
        rows = track_files.unpack_rows(self.progress.log[: self._resumed_log_size])
        text = track_files.format_track(self._format, rows)
        append = stack.enter_context(output_files.open_appender(self.path, text, self._earlier_text))
        sinks: list[Sink] = [lambda *result: append(track_files.format_frame(self._format, *result))]
        if self._format == "csv" and self._allows_hidden_files:
            source_path, channel, z_slice = self._input_file or (None, None, None)
            metadata_writer = video_metadata.open_writer(
                self.path, self._job.source, source_path, channel, z_slice, resume=len(rows) > 0
            )
            sinks.append(stack.enter_context(metadata_writer))
        return sinks

    def _save_if_consistent(self) -> None:
        if not self.progress.is_mid_frame and self.progress.forward_frame == self._written_frame:
            self._save_checkpoint(self.progress)

    def _save_checkpoint(self, progress: JobProgress) -> None:
        if self._key is None:
            return
        start_time = time.monotonic()
        checkpoint.save_checkpoint(self.path, self._job, progress, self._key, self._is_finished)
        self._has_checkpoint, now = True, time.monotonic()
        interval = max(CHECKPOINT_INTERVAL_SECONDS, (now - start_time) / MAX_CHECKPOINT_OVERHEAD)
        self._next_save_time = now + interval

    def _finalize_output(self) -> None:
        progress = self.progress
        self._save_if_consistent()
        if self._is_appendable or progress.forward_frame is None:
            return
        frame_count = progress.forward_frame + 1
        frame_count += not (progress.is_complete or frame_count == self._job.source.frame_count)
        rows = track_files.unpack_rows(progress.log)
        data = track_files.serialize_track(
            self._format, rows, self._labels, progress.frame_size, frame_count, self._job.cvat_job
        )
        with output_files.replace_file(self.path) as temporary_path:
            temporary_path.write_bytes(data)

    def _load_checkpoint(self) -> None:
        if self._key is None:
            raise self._make_resume_error("resuming needs a regular output file and an input on disk")
        if not self._checkpoint_path.exists():
            if self._has_output():
                raise self._make_resume_error(f"its checkpoint {self._checkpoint_path.name} is missing")
            return
        job, header = self._job, checkpoint.read_header(self._checkpoint_path, self._key)
        written_frames = track_files.read_frame_range(self.path, self._format)
        last_frame = max(written_frames.stop - 1, header.forward_frame or 0)
        if mismatch := checkpoint.find_key_mismatch(header.key, self._key, last_frame):
            if self._has_output():
                raise self._make_resume_error(f"it was tracked with {mismatch}")
            return
        progress = checkpoint.load_checkpoint(self._checkpoint_path, job)
        rows, has_same_end = track_files.unpack_rows(progress.log), header.end == checkpoint.get_end(job)
        if progress.forward_frame is not None and self._has_output():
            is_at_end = progress.is_complete or progress.forward_frame >= job.end_frame
            self._check_output_unchanged(rows, is_at_end)
        last_time = rows["time"].max(initial=0)
        if not has_same_end and (job.end_frame < last_frame or last_time > job.end_time + TIME_TOLERANCE):
            raise self._make_resume_error(f"it has reached frame {last_frame}, which is past the end")
        self.is_restarted = not (header.has_states or (has_same_end and header.end != checkpoint.NO_END))
        if not self.is_restarted:
            self.progress, self._has_checkpoint, self._key_changed = progress, True, header.key != self._key
            if not header.has_states:  # No frame is left to track, so the checkpoint stays as it is.
                self._key = None

    def _read_earlier_text(self) -> str:
        """Returns the checkpoint's rows as text, if the manifest cannot tell whether the output is edited."""
        if self._is_appendable and output_files.get_status(self.path) == "unknown":
            with contextlib.suppress(InputError):
                return track_files.format_track(self._format, checkpoint.read_rows(self._checkpoint_path))
        return ""

    def _is_from_other_input(self) -> bool:
        if self._key:
            with contextlib.suppress(InputError):
                saved_key = checkpoint.read_header(self._checkpoint_path, self._key).key
                return bool(saved_key["input_sha256"] != self._key["input_sha256"])
        return False

    def _check_no_earlier_rows(self) -> None:
        written_frames, start = track_files.read_frame_range(self.path, self._format), self._job.start_frame
        if written_frames and written_frames.start < start:
            raise InputError(
                f"{self.path} has rows from frame {written_frames.start}, which a start at frame {start} "
                "would lose: repeat the first command with --resume, or give another --out"
            )

    def _check_output_unchanged(self, rows: np.ndarray, is_at_end: bool) -> None:
        """Raises `InputError` if the output contradicts the checkpoint's `rows`.

        Further rows may be a killed run's, unless the checkpoint `is_at_end`. `open` backs up any others.
        """
        status = output_files.get_status(self.path)
        is_unchanged = status != "edited"
        if self._is_appendable:
            expected, actual = track_files.format_track(self._format, rows).encode(), self.path.read_bytes()
            may_be_ahead = status == "unedited" or not is_at_end
            is_unchanged = expected.startswith(actual) or (may_be_ahead and actual.startswith(expected))
        if not is_unchanged:
            raise self._make_resume_error("it has been changed since it was written")

    def _has_output(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def _make_resume_error(self, cause: str) -> InputError:
        return InputError(f"cannot resume {self.path}, which is left as it was: {cause}")
