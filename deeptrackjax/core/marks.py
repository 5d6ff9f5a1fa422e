"""Boxes and points that a user gives for a target on a frame."""

import bisect
import collections
import itertools
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError

MAX_ID = 2**20 - 1


class Mark(NamedTuple):
    """A keyframe box from the user. A target's first mark starts it, and later ones correct it."""

    box: ArrayLike  # [x, y, w, h], or a point [x, y] on the target if the tracker accepts points.
    frame: int = 0
    id: int | None = None  # By default, the lowest unused id.
    label: str | None = None  # The object class, for annotation tools. A target keeps its first label.
    confidence: float = 1.0  # Reported for this frame, from 0 to 1.
    lost: bool = False  # If true, the target is reported lost, with `box`, until its next mark.


class LostIndex:
    """Looks up the targets that their marks declare lost on a frame."""

    def __init__(self, marks: Sequence[Mark]) -> None:
        """Indexes `marks`, which must have ids."""
        self._marks = {id: group for id, group in group_marks(marks).items() if any(m.lost for m in group)}

    def find_marks(self, frame_number: int) -> dict[int, Mark]:
        """Returns each target's latest mark at or before `frame_number`, by id, if that mark is lost."""
        return {
            id: marks[index - 1]
            for id, marks in self._marks.items()
            if (index := bisect.bisect(marks, frame_number, key=lambda mark: mark.frame))
            and marks[index - 1].lost
        }


def group_marks(marks: Iterable[Mark]) -> dict[int, list[Mark]]:
    """Returns each target's marks in frame order, by id. `marks` must have ids."""
    groups = collections.defaultdict(list)
    for mark in sorted(marks, key=lambda mark: mark.frame):
        groups[mark.id or 0].append(mark)
    return groups


def clip_marks(marks: Sequence[Mark], start_frame: int) -> list[Mark]:
    """Drops the `marks` before `start_frame`. A target that has started must be marked or lost on it."""
    clipped = [mark for mark in marks if mark.frame >= start_frame]
    marked_ids = {mark.id for mark in clipped if mark.frame == start_frame}
    for id, (*_, mark) in group_marks(mark for mark in marks if mark.frame < start_frame).items():
        if id in marked_ids:
            continue
        if not mark.lost:
            raise InputError(
                f"a box is given on frame {mark.frame}, before the start at frame {start_frame}: "
                f"start there, or give target {id} a box on frame {start_frame}"
            )
        clipped.append(mark._replace(frame=start_frame))
    return clipped


def remove_overridden_marks(marks: Sequence[Mark], correction: Mark) -> list[Mark]:
    """Returns `marks` without that of the `correction`'s frame and target, and the lost interval it ends."""
    target_marks = group_marks(mark for mark in marks if mark.id == correction.id)[correction.id or 0]
    frames = {correction.frame}
    if LostIndex(target_marks).find_marks(correction.frame):
        later_marks = (mark for mark in target_marks if mark.frame > correction.frame)
        frames |= {mark.frame for mark in itertools.takewhile(lambda mark: mark.lost, later_marks)}
    return [mark for mark in marks if mark.id != correction.id or mark.frame not in frames]


def serialize_mark(mark: Mark) -> list:
    """Returns the values of `mark` that affect a track, as a resume file stores them."""
    extras = [float(mark.confidence), bool(mark.lost)] if mark.lost or mark.confidence != 1 else []
    return [mark.frame, mark.id, *np.asarray(mark.box, np.float32).tolist(), *extras]


def is_point(box_or_point: ArrayLike) -> bool:
    """Returns whether `box_or_point` has two values, and so is a point."""
    return np.asarray(box_or_point, object).shape == (2,)


def parse_frame_or_time(text: str) -> tuple[float, float]:
    """Parses `75`, `2.5s` or `1:30` into (frame number, seconds). The one that is not given is infinite."""
    if re.fullmatch(r"\d+", text := text.strip()):
        return int(text), math.inf
    if not re.fullmatch(r"\d*\.?\d+s|(\d+:){1,2}\d+(\.\d+)?", text):
        raise InputError(f"{text!r} must be a frame number such as 75, or a time such as 2.5s or 1:30")
    return math.inf, sum(float(part) * 60**i for i, part in enumerate(reversed(text.rstrip("s").split(":"))))


def assign_target_ids(marks: Sequence[Mark]) -> list[Mark]:
    """Gives each mark without an id the lowest unused one, and validates all ids, frames and confidences.

    A mark that is listed later, on a later frame, may use an assigned id to correct that target.
    """
    if all(mark.lost for mark in marks):
        raise InputError("there is no box to track")
    marks = list(marks)
    inputs.check_target_count(sum(mark.id is None for mark in marks))
    used_ids, first_frames = set[int](), dict[int, int]()
    for _, frame, id, *_ in marks:
        if id is not None:
            first_frames[id] = min(frame, first_frames.get(id, frame))
    for index, (_, frame, id, *_) in enumerate(marks):
        if id is None:
            id = next(
                n for n in itertools.count() if n not in used_ids and first_frames.get(n, math.inf) > frame
            )
            marks[index] = marks[index]._replace(id=id)
        used_ids.add(id)
    inputs.check_target_count(len(used_ids))
    frame_id_pairs = set()
    for box, frame, id, _, confidence, lost in marks:
        if frame < 0 or not 0 <= (id or 0) <= MAX_ID:
            raise InputError(
                f"frames and ids count from 0, and ids end at {MAX_ID}: not frame {frame}, id {id}"
            )
        if not 0 <= confidence <= 1:
            raise InputError(f"target {id}, frame {frame}: confidence must be from 0 to 1, not {confidence}")
        if lost and not (np.asarray(box, object).shape == (4,) and np.isfinite(box).all()):
            raise InputError(f"target {id}, frame {frame}: a lost mark needs a box of four numbers x,y,w,h")
        if (frame, id) in frame_id_pairs:
            raise InputError(f"target {id} has two boxes on frame {frame}")
        frame_id_pairs.add((frame, id))
    return marks
