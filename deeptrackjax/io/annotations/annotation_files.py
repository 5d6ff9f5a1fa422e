"""Reads the file of `track --boxes`, in any of its formats."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark
from deeptrackjax.io.annotations import (
    bounded_reads,
    cvat_files,
    mark_files,
    mot_files,
    track_table,
    video_metadata,
)
from deeptrackjax.io.annotations.cvat_jobs import Annotations, CvatJob
from deeptrackjax.io.video import images, sources
from deeptrackjax.io.video.frames import MessageCallback, Size, Source, emit_warning

EXPORT_SUFFIXES = (".xml", ".zip")


def read_annotations(
    path: Path,
    source: Source | None,
    source_name: str,
    start_frame: int = 0,
    notify: MessageCallback = emit_warning,
) -> Annotations:
    """Returns the marks in a table, MOTChallenge text, a CVAT XML file, or a zip archive of CVAT or MOT.

    Args:
        path: The box file.
        source: The input, or None for an iterable of frames.
        source_name: The input's path, or "".
        start_frame: The first frame to track, and that of every box in a table without frames.
        notify: Receives a message if the frames of a MOT archive are assumed.
    """

    def find_frame_numbers(times: list[float]) -> list[int]:
        if source is None:
            raise InputError(f"{path} gives times, which need a source on disk: give frame numbers")
        return sources.find_frame_numbers(source, times)

    if path.suffix.lower() in EXPORT_SUFFIXES:
        stems = [image.stem for image in source.paths] if isinstance(source, images.ImageSequence) else []
        annotations = read_export(path, source_name, stems)
        if annotations.job.are_frames_assumed:
            frame_count = source.frame_count if source else None
            _check_assumed_frames(path, annotations.marks, start_frame, frame_count, notify)
        return annotations
    if path.is_file() and _is_mot_text(path):
        with bounded_reads.open_file(path) as stream:
            return Annotations(mot_files.read_text(stream))
    marks = mark_files.read_marks(path, start_frame, find_frame_numbers)
    return Annotations(marks, CvatJob(frame_size=_read_tracked_size(path)))


def read_export(path: Path, source_name: str = "", image_stems: Sequence[str] = ()) -> Annotations:
    """Reads an XML file or a zip archive. See `read_xml` and `read_archive` for the other arguments."""
    if path.suffix.lower() != ".zip":
        with bounded_reads.open_file(path) as stream:
            return cvat_files.read_xml(stream, source_name)
    try:
        with zipfile.ZipFile(path) as archive:
            with bounded_reads.open_member(archive, "gt.txt") as member:
                if member:
                    return mot_files.read_archive(archive, member, image_stems)
            with bounded_reads.open_member(archive, "[!.]*.xml") as member:
                if member:
                    return cvat_files.read_xml(member, source_name)
    except FileNotFoundError as error:
        raise InputError(f"cannot read {path}: no such file") from error
    # zipfile raises RuntimeError for a password, and UnicodeDecodeError for a damaged name.
    except (zipfile.BadZipFile, zlib.error, UnicodeDecodeError, RuntimeError, EOFError, OSError) as error:
        raise InputError(f"cannot read {path} as an archive of annotations: {error}") from error
    raise InputError(f"{path} contains no gt.txt or XML: export it as 'CVAT for video 1.1' or 'MOT 1.1'")


def _is_mot_text(path: Path) -> bool:
    """Returns whether `path` begins with a MOTChallenge row. Reads it all, to apply the limits to a table."""
    with bounded_reads.open_file(path) as stream:
        lines = bounded_reads.iterate_lines(stream)
        is_mot_text = bool(mot_files.TEXT_ROW_PATTERN.fullmatch(next(lines, (0, ""))[1]))
        bounded_reads.check_keyframe_count(sum(1 for _ in lines), str(path))
    return is_mot_text


def _read_tracked_size(path: Path) -> Size | None:
    """Returns the size of the video that `path` was tracked on, or None if it is not a track that has one."""
    try:
        metadata = video_metadata.read_metadata(path, track_table.read_track(path))
    except InputError:
        return None
    return metadata.size if metadata else None


def _check_assumed_frames(
    path: Path, marks: list[Mark], start_frame: int, frame_count: int | None, notify: MessageCallback
) -> None:
    """Reports that the positions in a MOT archive are taken as frames, unless they cover the whole input."""
    cause = f"{path} does not record its job's frames, so it is read from frame 0"
    hint = "if the job starts later, has a frame step or has deleted frames, export 'CVAT for video 1.1'"
    if (first_frame := min(mark.frame for mark in marks)) < start_frame:
        raise InputError(
            f"{cause}, with a box on frame {first_frame}, before the start at frame {start_frame}: {hint}"
        )
    if max((mark.frame for mark in marks if mark.lost), default=frame_count) != frame_count:
        notify(f"{cause}: {hint}")
