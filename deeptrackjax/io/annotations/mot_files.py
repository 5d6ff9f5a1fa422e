"""Reads MOTChallenge text, and reads and writes the zip archive that CVAT calls "MOT 1.1"."""

import array
import io
import itertools
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath

import numpy as np

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark
from deeptrackjax.io.annotations import bounded_reads, cvat_jobs, track_table
from deeptrackjax.io.annotations.cvat_jobs import ALL_FRAMES, Annotations, CvatJob

# A row as --format=mot and other trackers write it: ten values, of which the last is unused.
TEXT_ROW_PATTERN = re.compile(r"(?:[-+.\deE ]+,){9} *-1(?:\.0*)?(?:[eE]\+?0+)?")
# The member for what gt.txt cannot hold: a line that describes the job, then each row's confidence.
EXTRAS_MEMBER = "deeptrackjax.txt"
JOB_LINE = "start={} stop={} step={} width={} height={}"
COLUMN_NAMES = ("frame", "id", *track_table.ESTIMATE_COLUMNS, "class")
ROW_DTYPE = np.dtype([(name, float) for name in COLUMN_NAMES])
INTERPOLATION_TOLERANCE = 0.0101  # Pixels. CVAT rounds keyframes and interpolated boxes to two decimals.


def serialize_archive(
    rows: np.ndarray, labels: Mapping[int, str], frame_size: tuple[int, int], job: CvatJob
) -> bytes:
    """Returns a zip archive of the `rows` that are in `job` and not lost, with a class for each label.

    As CVAT reads them, a frame is its position in `job`, frames, ids and classes count from 1, and pixels
    count from 0.
    """
    class_ids = {name: class_id for class_id, name in enumerate(dict.fromkeys(labels.values()), 1)}
    # Deleted frames keep their rows, since CVAT would mark a gap outside.
    rows, frames = job._replace(deleted_ranges=()).select_rows(rows[~rows["lost"]]), job.frames
    records = [
        (f"{frames.index(frame) + 1},{id + 1}", class_ids[labels[id]], *estimate)
        for frame, id, *estimate in rows[["frame", "id", *track_table.ESTIMATE_COLUMNS]].tolist()
    ]
    members = {
        "gt/gt.txt": "".join(
            f"{key},{x:.2f},{y:.2f},{w:.2f},{h:.2f},1,{class_id},1\n"
            for key, class_id, x, y, w, h, _ in records
        ),
        "gt/labels.txt": "\n".join(class_ids),
        EXTRAS_MEMBER: JOB_LINE.format(frames.start, frames.stop, frames.step, *frame_size)
        + "".join(f"\n{key},{confidence:.4f}" for key, *_, confidence in records),
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            member = zipfile.ZipInfo(name)  # Its date is fixed, so the same rows give the same bytes.
            member.external_attr = 0o644 << 16
            archive.writestr(member, text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def read_text(stream: bounded_reads.AnnotationStream) -> list[Mark]:
    """Returns the marks of MOTChallenge text, in which frames, ids and pixels count from 1."""
    rows = _read_rows(stream)
    rows["x"] -= 1
    rows["y"] -= 1
    if np.isin(rows["confidence"], (0, 1)).all():  # Ground truth, in which 0 marks an ignored row.
        rows = rows[rows["confidence"] == 1]
    return _make_marks(rows, ALL_FRAMES, {}, False, stream.location)


def read_archive(
    archive: zipfile.ZipFile, stream: bounded_reads.AnnotationStream, image_stems: Sequence[str]
) -> Annotations:
    """Returns the marks of an archive, and its job if its images or `EXTRAS_MEMBER` describe it.

    Args:
        archive: The archive.
        stream: Its gt.txt.
        image_stems: The names of the input's frames, without suffixes, if it is a directory of images.
    """
    rows, labels = _read_rows(stream), {}
    rows = rows[rows["confidence"] != 0]  # CVAT's `ignored` attribute.
    with bounded_reads.open_member(archive, "labels.txt") as labels_stream:
        if labels_stream:
            class_ids = set(np.unique(rows["class"]).tolist())
            labels = {
                id: label for id, label in bounded_reads.iterate_lines(labels_stream) if id in class_ids
            }
    frames: Sequence[int]
    with bounded_reads.open_member(archive, EXTRAS_MEMBER) as extras:
        if extras:
            job = _apply_extras(extras, rows)
            frames = job.frames
        else:
            job, frames = _apply_image_names(archive.namelist(), image_stems, rows)
    is_interpolated = not extras and bool((rows["confidence"] == 1).all())
    return Annotations(_make_marks(rows, frames, labels, is_interpolated, stream.location), job)


def _read_rows(stream: bounded_reads.AnnotationStream) -> np.ndarray:
    """Returns lines of frame,id,x,y,w,h[,confidence,class] as an array of `ROW_DTYPE`."""
    values = array.array("d")
    for line_number, line in bounded_reads.iterate_lines(stream):
        fields = line.split(",")[: len(COLUMN_NAMES)]
        try:
            frame, id, x, y, w, h, *extras = map(float, fields)
            is_valid = frame.is_integer() and id.is_integer() and 1 <= frame < ALL_FRAMES.stop
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"{stream.location}, line {line_number} must be the numbers frame,id,x,y,w,h, "
                "with frames counted from 1"
            )
        values.extend((frame, id, x, y, w, h, *extras, *(1, -1)[len(extras) :]))
    rows = np.frombuffer(values, ROW_DTYPE)
    rows["confidence"][rows["confidence"] == -1] = 1  # MOTChallenge's value for an unused column.
    return rows


def _apply_extras(stream: bounded_reads.AnnotationStream, rows: np.ndarray) -> CvatJob:
    """Copies the confidences of `EXTRAS_MEMBER` into `rows`, and returns its job."""
    lines, values = bounded_reads.iterate_lines(stream), array.array("d")
    try:
        start, stop, step, width, height = map(int, re.findall(r"=(\d{1,10})\b", next(lines, (0, ""))[1]))
        job = CvatJob(range(start, stop, step), (), (width, height))
        for _, line in lines:
            frame, id, confidence = map(float, line.split(","))
            values.extend((frame, id, confidence))
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"{stream.location} is damaged: {error}") from error
    # Matched by frame and id, since gt.txt may have been edited.
    frames, ids, confidences = np.reshape(values, (-1, 3)).T
    keys = frames + 1j * ids, rows["frame"] + 1j * rows["id"]
    _, indices, row_indices = np.intersect1d(*keys, return_indices=True)
    rows["confidence"][row_indices] = confidences[indices]
    return job


def _apply_image_names(
    member_names: list[str], image_stems: Sequence[str], rows: np.ndarray
) -> tuple[CvatJob, Sequence[int]]:
    """Returns the job and its frames that are not deleted, from the images of an export that has them.

    CVAT numbers a row by its image's name if that is an integer. Such `rows` are renumbered by position.
    """
    paths = map(PurePosixPath, member_names)
    stems = {path.stem for path in paths if path.suffix and "img1" in path.parts[:-1]}
    numbers = {stem: number for number, stem in enumerate(image_stems) if stem in stems}
    if numbers.keys() != stems:  # CVAT names the frames of a video by their numbers.
        numbers = {stem: int(stem[6:]) for stem in stems if re.fullmatch(r"frame_\d{6,9}", stem)}
    positions = {
        int(stem) if stem.isdecimal() else position: position
        for position, stem in enumerate(sorted(numbers, key=numbers.__getitem__), 1)
    }
    if not numbers or not np.isin(rows["frame"], list(positions)).all():
        return CvatJob(are_frames_assumed=True), ALL_FRAMES
    rows["frame"] = [positions[number] for number in rows["frame"].tolist()]
    frames = sorted(numbers.values())
    step = int(np.gcd.reduce(np.diff(frames))) or 1
    gaps = (range(first + step, second) for first, second in itertools.pairwise(frames))
    return CvatJob(range(frames[0], frames[-1] + 1, step), cvat_jobs.merge_ranges(gaps)), frames


def _make_marks(
    rows: np.ndarray, frames: Sequence[int], labels: Mapping[int, str], is_interpolated: bool, location: str
) -> list[Mark]:
    """Returns marks for `rows`, and a lost mark where a target's rows stop, as CVAT's importer adds one.

    Args:
        rows: Rows of `ROW_DTYPE`.
        frames: The frame number for each position that a row may have.
        labels: The label of each class.
        is_interpolated: Whether to omit the rows that CVAT interpolated between keyframes.
        location: Names the file in errors.
    """
    if not len(rows):
        raise InputError(f"{location} contains no boxes")
    if (last_position := int(rows["frame"].max())) > len(frames):
        raise InputError(f"{location} has a box on frame {last_position}, but its job has {len(frames)}")
    is_tracked = rows["id"] >= 0  # A box that is in no track has the id -1.
    tracked = rows[is_tracked]
    inputs.check_target_count(len(np.unique(tracked["id"])) + int((~is_tracked).sum()))
    tracked["id"] -= 0 not in tracked["id"]  # Some trackers count ids from 0.
    tracked = tracked[np.lexsort((tracked["frame"], tracked["id"]))]
    steps = np.where(np.diff(tracked["id"]) == 0, np.diff(tracked["frame"]), np.inf)
    if len(repeated := tracked[1:][steps == 0]):
        raise InputError(f"{location} has two boxes with one id on frame {repeated['frame'][0]:.0f}")
    is_consecutive = steps == 1
    bounded_reads.check_keyframe_count(
        int((~is_consecutive).sum()) if is_interpolated else len(rows), location
    )

    def convert_rows(selected: np.ndarray) -> Iterator[Mark]:
        for position, id, x, y, w, h, confidence, class_id in selected.tolist():
            target_id = int(id) if id >= 0 else None
            yield Mark((x, y, w, h), frames[int(position) - 1], target_id, labels.get(class_id), confidence)

    marks = list(convert_rows(rows[~is_tracked]))
    # A file of isolated boxes lists only keyframes, and the frames between them are to be tracked.
    if is_consecutive.sum() <= len(tracked) / 2 and (tracked["confidence"] == 1).all():
        return marks + list(convert_rows(tracked))
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(~is_consecutive) + 1), len(tracked)]):
        run = tracked[start:stop]
        first_position, last_position = int(run["frame"][0]), int(run["frame"][-1])
        if is_interpolated:
            run = run[_find_keyframes(frames[first_position - 1 : last_position], track_table.get_boxes(run))]
        bounded_reads.check_keyframe_count(len(marks) + len(run), location)
        marks += convert_rows(run)
        if last_position < len(frames):
            marks.append(marks[-1]._replace(frame=frames[last_position], confidence=0.0, lost=True))
    return marks


def _find_keyframes(frame_numbers: Sequence[int], boxes: np.ndarray) -> np.ndarray:
    """Returns a mask of the `boxes` from which CVAT's linear interpolation reproduces the others."""
    numbers, corners = np.array(frame_numbers), np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])

    def compute_errors(first: int | np.ndarray, indices: np.ndarray, last: int | np.ndarray) -> np.ndarray:
        fractions = (numbers[indices] - numbers[first]) / (numbers[last] - numbers[first])
        interpolated = corners[first] + fractions[:, None] * (corners[last] - corners[first])
        return abs(corners[indices] - interpolated).max(axis=1)

    is_keyframe, inner = np.ones(len(boxes), bool), np.arange(1, len(boxes) - 1)
    is_keyframe[inner] = ~(compute_errors(inner - 1, inner, inner + 1) <= INTERPOLATION_TOLERANCE)
    # A slight change of velocity is within the rounding of its neighbors, but not of a whole segment.
    segments = list(itertools.pairwise(np.flatnonzero(is_keyframe).tolist()))
    while segments:
        first, last = segments.pop()
        if last - first > 2:
            errors = compute_errors(first, np.arange(first, last), last)
            if errors.max() > INTERPOLATION_TOLERANCE:
                is_keyframe[index := first + int(errors.argmax())] = True
                segments += [(first, index), (index, last)]
    # CVAT repeats the last keyframe's box until the track ends.
    if len(earlier := np.flatnonzero(is_keyframe[:-1])) and (corners[earlier[-1]] == corners[-1]).all():
        is_keyframe[-1] = False
    return is_keyframe
