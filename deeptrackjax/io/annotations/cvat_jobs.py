"""The part of a video that a CVAT task or job covers, which limits what CVAT exports and imports."""

import os
import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark

ALL_FRAMES = range(2**31)
METADATA_FIELDS = frozenset(
    ("id", "name", "source", "subset", "size", "start_frame", "stop_frame", "frame_filter", "width", "height")
)
MAX_LISTED_TASKS = 5
TaskMetadata = dict[str, str]  # The text of a task's or a job's `METADATA_FIELDS`.


class CvatJob(NamedTuple):
    """The frames of a CVAT task or job. The default covers any video."""

    frames: range = ALL_FRAMES  # Numbers of the video's frames.
    deleted_ranges: tuple[range, ...] = ()  # Disjoint and ascending. CVAT ignores keyframes on them.
    frame_size: tuple[int, int] | None = None  # Width and height.
    are_frames_assumed: bool = False  # Whether the file has only positions in a job, and not its `frames`.

    def check_frame_size(self, frame_size: tuple[int, int]) -> None:
        """Raises `InputError` unless the job was annotated on frames of `frame_size`."""
        if self.frame_size not in (None, frame_size):
            sizes = ["{}x{}".format(*size) for size in (self.frame_size or (), frame_size)]
            raise InputError(
                f"the box file annotates frames of {sizes[0]}, but the input's are {sizes[1]}: "
                "track the video that was annotated"
            )

    def select_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns the track `rows` that are on the job's frames and are not deleted."""
        numbers, frames = rows["frame"], self.frames
        is_in_job = (numbers >= frames.start) & (numbers < frames.stop)
        is_on_step = (numbers - frames.start) % frames.step == 0
        bounds = [bound for deleted in self.deleted_ranges for bound in (deleted.start, deleted.stop)]
        return rows[is_in_job & is_on_step & (np.searchsorted(bounds, numbers, "right") % 2 == 0)]

    def find_next_frame(self, number: int) -> int | None:
        """Returns the first frame after the job's frame `number` that is in the job and is not deleted."""
        number += self.frames.step
        for deleted in self.deleted_ranges:
            if number in deleted:
                number = deleted.stop + (self.frames.start - deleted.stop) % self.frames.step
        return number if number in self.frames else None


class Annotations(NamedTuple):
    """The marks of one video, and the CVAT job that they were exported from."""

    marks: list[Mark]
    job: CvatJob = CvatJob()


class TaskSelection(NamedTuple):
    """The task of an export that annotates the input."""

    task_id: str | None = None
    job: CvatJob = CvatJob()
    frame_offset: int = 0  # A project's frame numbers continue across the tasks of a subset.


def select_task(tasks: list[TaskMetadata], source_name: str, location: str) -> TaskSelection:
    """Returns the only one of `tasks`, or else the one that is named like the input.

    Args:
        tasks: The tasks or the job of an export, in its order.
        source_name: The input's path, or "" if it has none.
        location: Names the export in errors.
    """
    if not tasks:
        return TaskSelection()
    index = _find_task_index(tasks, source_name, location) if len(tasks) > 1 else 0
    task = tasks[index]
    try:
        frame_offset = sum(
            int(earlier.get("start_frame", 0)) + _parse_step(earlier) * int(earlier["size"])
            for earlier in tasks[:index]
            if earlier.get("subset") == task.get("subset")
        )
        frames, frame_size = ALL_FRAMES, None
        if "stop_frame" in task:
            frames = range(int(task.get("start_frame", 0)), int(task["stop_frame"]) + 1, _parse_step(task))
            if not 0 <= frames.start < frames.stop <= ALL_FRAMES.stop or frames.step > ALL_FRAMES.stop:
                raise ValueError("start_frame, stop_frame and frame_filter select no frames")
        if "width" in task:
            frame_size = int(task["width"]), int(task["height"])
    except KeyError as error:
        raise InputError(f"{location} has a task with no {error.args[0]} element") from error
    except ValueError as error:
        raise InputError(f"{location} has a task with an invalid number: {error}") from error
    return TaskSelection(task.get("id"), CvatJob(frames, (), frame_size), frame_offset)


def merge_ranges(ranges: Iterable[range]) -> tuple[range, ...]:
    """Returns the union of `ranges` as `CvatJob.deleted_ranges`."""
    merged: list[range] = []
    for item in sorted(filter(None, ranges), key=lambda item: item.start):
        if merged and item.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, item.stop))
        else:
            merged.append(item)
    return tuple(merged)


def _find_task_index(tasks: list[TaskMetadata], source_name: str, location: str) -> int:
    path = PurePath(os.path.abspath(source_name) if source_name else "")
    names = [task.get("source") or task.get("name", "") for task in tasks]  # Only a video has a source.
    matches = [index for index, name in enumerate(names) if name and name == path.name] or [
        index for index, name in enumerate(names) if name and PurePath(name).stem == path.stem
    ]
    if len(matches) != 1:
        listed = ", ".join(map(repr, names[:MAX_LISTED_TASKS])) + ", ..." * (len(names) > MAX_LISTED_TASKS)
        raise InputError(
            f"{location} is a project of {len(tasks)} tasks ({listed}), of which {len(matches)} are named "
            "like the input: export only the input's task"
        )
    return matches[0]


def _parse_step(task: TaskMetadata) -> int:
    match = re.search(r"step\s*=\s*([1-9]\d*)", task.get("frame_filter", ""))
    return int(match[1]) if match else 1
