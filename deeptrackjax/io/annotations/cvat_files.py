"""Reads and writes the XML format "CVAT for video 1.1"."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark
from deeptrackjax.io.annotations import bounded_reads, cvat_jobs, track_table
from deeptrackjax.io.annotations.cvat_jobs import ALL_FRAMES, Annotations, CvatJob, TaskMetadata

CONFIDENCE_ATTRIBUTE = "tracker_confidence"  # CVAT skips an attribute that the task's label does not have.
MAX_TASKS = 100_000
EXPORT_HINT = "export box tracks as 'CVAT for video 1.1'"


def serialize_xml(
    rows: np.ndarray, labels: Mapping[int, str], frame_size: tuple[int, int], frame_count: int, job: CvatJob
) -> bytes:
    """Returns an XML document with a track for each target that is visible in `job`.

    Args:
        rows: Track rows, in frame order.
        labels: Each target's label, by id.
        frame_size: The width and height of the frames.
        frame_count: The number of frames that the video is known to have.
        job: The job to import into. CVAT rejects a keyframe that is not on one of its frames.
    """
    width, height = frame_size
    frames, range_elements = job.frames, ""
    if frames == ALL_FRAMES:
        job = job._replace(frames=range(frame_count))
    else:
        range_elements = (
            f"<start_frame>{frames.start}</start_frame><stop_frame>{frames[-1]}</stop_frame>"
            f"<frame_filter>step={frames.step}</frame_filter>"
        )
    names = "".join(f"<label><name>{escape(name)}</name></label>" for name in dict.fromkeys(labels.values()))
    lines = [
        '<?xml version="1.0" encoding="utf-8"?>',
        "<annotations>",
        "  <version>1.1</version>",
        "  <meta><task>",
        f"    <size>{len(job.frames)}</size><mode>interpolation</mode>{range_elements}",
        f"    <labels>{names}</labels>",
        f"    <original_size><width>{width}</width><height>{height}</height></original_size>",
        "  </task></meta>",
    ]
    for id, target_rows in track_table.group_by_target(job.select_rows(rows)):
        if not target_rows["lost"].all():
            start_tag = f'  <track id="{id}" label={quoteattr(labels[id])} source="semi-auto">'
            lines += [start_tag, *_format_box_elements(target_rows, job), "  </track>"]
    return "\n".join([*lines, "</annotations>\n"]).encode()


def read_xml(stream: bounded_reads.AnnotationStream, source_name: str) -> Annotations:
    """Returns a mark for each keyframe box, which is lost if the box is outside.

    Args:
        stream: The document.
        source_name: The input's path, which selects the task in the export of a project.
    """
    reader = _DocumentReader(stream.location, source_name)
    bounded_reads.parse_xml(stream, reader.handle_element)
    job = reader.get_selection().job
    # The export of an empty job is valid, since it gives the frames to write.
    if not reader.marks and (reader.has_other_shapes or job == CvatJob()):
        raise InputError(f"{stream.location} contains no box tracks: {EXPORT_HINT}")
    return Annotations(reader.marks, job._replace(deleted_ranges=cvat_jobs.merge_ranges(reader.gaps)))


class _DocumentReader:
    """Collects the keyframes of one task from the elements of a document."""

    def __init__(self, location: str, source_name: str) -> None:
        self.marks: list[Mark] = []
        self.gaps: list[range] = []
        self.has_other_shapes = False
        self._location, self._source_name = location, source_name
        self._tasks: list[TaskMetadata] = []
        self._selection: cvat_jobs.TaskSelection | None = None
        self._track: dict[str, str] | None = None  # Its attributes, unless it belongs to another task.
        self._previous_box: tuple[int, bool, bool] | None = None  # Its frame, `is_outside` and `is_keyframe`.
        self._is_mark = False  # Whether the latest box is in `marks`.

    def get_selection(self) -> cvat_jobs.TaskSelection:
        self._selection = self._selection or cvat_jobs.select_task(
            self._tasks, self._source_name, self._location
        )
        return self._selection

    def handle_element(self, path: list[str], attributes: dict[str, str]) -> Callable[[str], None] | None:
        match path:
            case [_, "track", "box", "attribute"]:
                if self._is_mark and attributes.get("name") == CONFIDENCE_ATTRIBUTE:
                    return self._set_confidence
            case [_, "track", "box"]:
                if self._track is not None:
                    self._add_box(self._track, attributes)
            case [_, "track"]:
                task_id = self.get_selection().task_id
                is_selected = task_id is None or attributes.get("task_id", task_id) == task_id
                self._track, self._previous_box = attributes if is_selected else None, None
                self._is_mark = False
            case [_, "image"] | [_, "track", _]:
                self.has_other_shapes = True
            case [_, "meta", "task" | "job"] | [_, "meta", "project", "tasks", "task"]:
                if self._selection:
                    raise InputError(f"{self._location} must have its meta element before its tracks")
                self._tasks.append({})
                if len(self._tasks) > MAX_TASKS:
                    raise InputError(f"{self._location} is past the limit of {MAX_TASKS:,} tasks")
            # A job's original_size follows its element, and a task's is inside.
            case [*_, "meta" | "task" | "job" | "original_size", name]:
                if self._tasks and name in cvat_jobs.METADATA_FIELDS:
                    return functools.partial(self._tasks[-1].__setitem__, name)
            case [root] if root != "annotations":
                raise InputError(f"{self._location} is not a CVAT file: {EXPORT_HINT}")
        return None

    def _set_confidence(self, text: str) -> None:
        try:
            self.marks[-1] = self.marks[-1]._replace(confidence=float(text))
        except ValueError as error:
            raise InputError(f"{self._location}: {CONFIDENCE_ATTRIBUTE} must be a number") from error

    def _add_box(self, track: dict[str, str], box: dict[str, str]) -> None:
        _, job, frame_offset = self.get_selection()
        is_outside, is_keyframe = box.get("outside") == "1", box.get("keyframe") != "0"
        self._is_mark = is_keyframe or is_outside
        try:
            bounds = _parse_bounds(box) if self._is_mark else ()
            frame = int(box["frame"]) - frame_offset
            if self._is_mark:
                id, confidence = int(track["id"]), 0.0 if is_outside else 1.0
                self.marks.append(Mark(bounds, frame, id, track.get("label"), confidence, is_outside))
        except KeyError as error:
            message = f"{self._location} has a track or box with no {error.args[0]} attribute"
            raise InputError(message) from error
        except ValueError as error:
            message = f"{self._location} has a track or box with an invalid number: {error}"
            raise InputError(message) from error
        if is_keyframe and not is_outside and frame not in job.frames:
            raise InputError(f"{self._location} has a keyframe on frame {frame}, which is not in its job")
        # CVAT exports a visible track's box on every frame of the job, except the deleted ones.
        if self._previous_box:
            previous_frame, was_outside, was_keyframe = self._previous_box
            is_interpolated = not (was_outside or (was_keyframe and is_keyframe))
            if is_interpolated and frame > previous_frame + job.frames.step:
                self.gaps.append(range(previous_frame + 1, frame))
        self._previous_box = frame, is_outside, is_keyframe
        bounded_reads.check_keyframe_count(len(self.marks) + len(self.gaps), self._location)


def _format_box_elements(target_rows: np.ndarray, job: CvatJob) -> Iterator[str]:
    records = target_rows[["frame", "lost", *track_table.ESTIMATE_COLUMNS]].tolist()
    last_frame, _, *last_box, _ = records[-1]
    # Without a closing box, CVAT extends the last one to the end of the job.
    if (closing_frame := job.find_next_frame(last_frame)) is not None:
        records.append((closing_frame, True, *last_box, 0))
    was_outside = False
    for frame, is_outside, x, y, w, h, confidence in records:
        flags = f'keyframe="{int(not (is_outside and was_outside))}" outside="{int(is_outside)}" occluded="0"'
        corners = f'xtl="{x:.2f}" ytl="{y:.2f}" xbr="{x + w:.2f}" ybr="{y + h:.2f}"'
        attribute = f'<attribute name="{CONFIDENCE_ATTRIBUTE}">{confidence:.4f}</attribute>'
        yield f'    <box frame="{frame}" {flags} {corners} z_order="0">{attribute}</box>'
        was_outside = is_outside


def _parse_bounds(box: dict[str, str]) -> tuple[float, ...]:
    """Returns the axis-aligned bounding box of a box that may be rotated about its center."""
    left, top, right, bottom = (float(box[name]) for name in ("xtl", "ytl", "xbr", "ybr"))
    angle = math.radians(float(box.get("rotation", 0)))
    cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    width = cosine * (right - left) + sine * (bottom - top)
    height = sine * (right - left) + cosine * (bottom - top)
    return (left + right - width) / 2, (top + bottom - height) / 2, width, height
