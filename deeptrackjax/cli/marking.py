"""Resolves the box, point and time flags of `track` and `inspect` into marks, prompting for missing boxes."""

import functools
import math
import re
from pathlib import Path
from typing import NamedTuple

from deeptrackjax.cli import process, windows
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import (
    Mark,
    assign_target_ids,
    clip_marks,
    parse_frame_or_time,
    remove_overridden_marks,
)
from deeptrackjax.io import files
from deeptrackjax.io.annotations import annotation_files, box_files
from deeptrackjax.io.annotations.cvat_jobs import Annotations, CvatJob
from deeptrackjax.io.video import drawing, sources
from deeptrackjax.io.video.frames import Source

CORRECTION_PATTERN = re.compile(r"(?P<prefix>(?P<id>\d+):)?(?P<box>[^:@]*)@(?P<when>.+)")


class PointText(str):
    """The value of a --point. It is listed among the values of --box, since their order assigns the ids."""


class MarkFlags(NamedTuple):
    """The unparsed mark flags of a command. A time maps to a frame only once the source is open."""

    boxes: tuple[str, ...] = ()  # X,Y,W,H[@WHEN], or a `PointText` X,Y[@WHEN]
    file: Path | None = None
    corrections: tuple[str, ...] = ()  # [ID:][X,Y[,W,H]]@WHEN
    label: str | None = None  # For the targets that have none in `file`.

    def format_flags(self) -> list[str]:
        """Returns the equivalent --box, --point and --correct arguments."""
        return [
            *(f"--{'point' if isinstance(text, PointText) else 'box'}={text}" for text in self.boxes),
            *(f"--correct={text}" for text in self.corrections),
        ]


def resolve_frame_number(source: Source, when: str) -> int:
    """Returns the number of the frame of `source` that `when`, a frame number or a time, refers to."""
    number, seconds = parse_frame_or_time(when)
    return int(number) if math.isfinite(number) else sources.find_frame_number(source, seconds)


def parse_end(end: str | None, start_frame: int) -> tuple[float, float]:
    """Returns the last frame and the last time that the --end value `end` allows. Either may be infinite."""
    end_frame, end_time = parse_frame_or_time(end) if end else (math.inf, math.inf)
    if end_frame < start_frame:
        raise InputError(f"--end={end} comes before the start, frame {start_frame}")
    return end_frame, end_time


def resolve_annotations(
    source_name: str, source: Source, start_frame: int, mark_flags: MarkFlags, allow_points: bool = False
) -> tuple[Annotations, MarkFlags]:
    """Returns the marks with their ids, and `mark_flags` with any boxes that the user dragged filled in.

    Args:
        source_name: Selects a CVAT project's task, and names the grid image for a missing box.
        source: The opened input.
        start_frame: The frame of the boxes that have no @WHEN.
        mark_flags: The flags to resolve.
        allow_points: Whether a click may replace a drag, and a correction may be a point.
    """
    prompt_for_boxes = functools.partial(_prompt_for_boxes, source_name, source, allow_points)

    def parse_mark(text: str, is_point: bool, id: int | None = None) -> Mark:
        box_text, _, when = text.partition("@")
        box = box_files.parse_point(box_text) if is_point else box_files.parse_box(box_text)
        return Mark(box, resolve_frame_number(source, when) if when else start_frame, id)

    boxes = mark_flags.boxes
    if not boxes and not mark_flags.file:
        boxes = prompt_for_boxes(start_frame, "--box=X,Y,W,H" + " or --point=X,Y" * allow_points)
    marks = [parse_mark(text, isinstance(text, PointText)) for text in boxes]
    cvat_job = CvatJob()
    if mark_flags.file:
        file_marks, cvat_job = annotation_files.read_annotations(
            mark_flags.file, source, source_name, start_frame, process.log_warning
        )
        marks += file_marks
    # The file's explicit ids are assigned first, so that its rows never correct a --box target.
    marks = assign_target_ids(sorted(marks, key=lambda mark: mark.id is None))

    ids, corrections, correction_marks = sorted({mark.id or 0 for mark in marks}), [], []
    for text in mark_flags.corrections:
        prefix, id, box_text, when = _split_correction(text, ids)
        if not box_text:
            frame_number = resolve_frame_number(source, when)
            if not (dragged_boxes := prompt_for_boxes(frame_number, f"--correct={prefix}X,Y,W,H@{when}", id)):
                raise InputError(f"no box was dragged for --correct={text}")
            box_text = dragged_boxes[-1]
        corrections.append(f"{prefix}{box_text}@{when}")
        is_point = allow_points and len(box_files.parse_numbers(box_text)) == 2
        correction_marks.append(parse_mark(f"{box_text}@{when}", is_point, id))

    completed_flags = mark_flags._replace(boxes=boxes, corrections=tuple(corrections))
    if completed_flags != mark_flags:
        process.log_message(f"to give these boxes again: {' '.join(completed_flags.format_flags())}")
    # Taken first, since the mark that has a target's label may be dropped.
    labels = {mark.id: mark.label for mark in reversed(marks) if mark.label}
    marks = functools.reduce(remove_overridden_marks, correction_marks, marks) + correction_marks
    marks = [
        mark._replace(label=labels.get(mark.id, mark_flags.label)) for mark in clip_marks(marks, start_frame)
    ]
    return Annotations(assign_target_ids(marks), cvat_job), completed_flags


def _split_correction(text: str, ids: list[int]) -> tuple[str, int, str, str]:
    """Returns the "ID:" prefix, target id, box and WHEN of a --correct value. `ids` are the valid ids."""
    if not (match := CORRECTION_PATTERN.fullmatch(text)):
        raise InputError(f"--correct must be X,Y,W,H@WHEN or @WHEN, after any ID and a colon, not {text!r}")
    prefix, id_text, box_text, when = match.groups("")
    if (int(id_text) not in ids) if id_text else len(ids) > 1:
        raise InputError(f"--correct={text} must begin with one of the ids {ids} and a colon")
    return prefix, int(id_text or ids[0]), box_text, when


def _prompt_for_boxes(
    source_name: str, source: Source, allow_points: bool, frame_number: int, flag: str, id: int | None = None
) -> tuple[str, ...]:
    """Opens a window to drag the boxes of new targets, or of the target `id`. Returns them as flag values.

    Without a display, it saves the frame with a coordinate grid and raises an error that suggests `flag`.
    """
    pixels = sources.read_frame(source, frame_number).pixels
    subject = "each target" if id is None else f"target {id} on frame {frame_number}"
    try:
        boxes = windows.pick_boxes(pixels, subject, allow_points)
    except windows.NoDisplayError as error:
        stem = re.sub(r"[^\w-]", "_", Path(source_name).stem) + (
            "" if id is None else f"-frame{frame_number}"
        )
        grid_path = files.find_unused_path(f"{stem}-grid", ".png")
        drawing.save_with_grid(pixels, grid_path)
        missing = "--box" if id is None else "box for --correct"
        raise InputError(
            f"no {missing}, and {error}: read the box from {grid_path} and run again with {flag}"
        ) from error
    return tuple((PointText if len(box) == 2 else str)(",".join(f"{x:g}" for x in box)) for box in boxes)
