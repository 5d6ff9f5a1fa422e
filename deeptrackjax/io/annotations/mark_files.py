"""Reads a table for `track --boxes`: boxes with their frames, target ids, labels and confidences."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark, group_marks, parse_frame_or_time
from deeptrackjax.io.annotations import box_files, confidences, delimited
from deeptrackjax.io.annotations.box_files import Table
from deeptrackjax.io.annotations.delimited import Row

FindFrameNumbers = Callable[[list[float]], list[int]]

LABEL_NAMES = ("label", "classname", "class", "categoryname", "category", "name")
IMAGE_FILE_PATTERN = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?|p[gp]m)$", re.IGNORECASE)
# Matches values such as 75, frame 75, @75, t=2.5s, 1m30s and 0:01:30.
FRAME_OR_TIME_PATTERN = re.compile(
    r"(frame[ _#]*|[a-z]+ ?= ?|@)?(\.?\d[\d.,:;]* ?[a-z]*\.? ?)++", re.IGNORECASE
)
MAX_CORNER_COSINE = 1 / 3  # The corners of a rotated box are within 20 degrees of right angles.


def read_marks(path: Path, default_frame: int, find_frame_numbers: FindFrameNumbers) -> list[Mark]:
    """Returns a mark for each row. A lost row is skipped unless it has the id of a target with a box.

    Args:
        path: A delimited box file.
        default_frame: The frame of every box if the file has no frame or time column.
        find_frame_numbers: Maps times in seconds to the numbers of the frames that are shown then.
    """
    table = box_files.read_table(path)
    is_lost = box_files.extract_lost_flags(table)
    id_column = table.find_column(box_files.ID_NAMES)
    if id_column is None:
        table, is_lost = table.select_rows(~is_lost), is_lost[~is_lost]
        inputs.check_target_count(len(table.rows))
    if is_lost.all():
        raise InputError(f"{path} contains no boxes")
    boxes = np.full((len(is_lost), 4), np.nan)
    has_box = ~is_lost | _find_complete_rows(table)
    boxes[has_box] = box_files.extract_boxes(table.select_rows(has_box))
    _check_no_totals_row(table.select_rows(~is_lost), boxes[~is_lost])
    if not table.header:
        _check_rotated_boxes(table)
    frames = _extract_frames(table, default_frame, find_frame_numbers)
    ids, labels = _extract_ids(table, frames), _extract_labels(table)
    _check_no_totals_of_one_box(table, boxes, frames)
    is_track = id_column is not None and len(set(ids)) < len(ids)  # Otherwise any scores are a detector's.
    given = confidences.extract_confidences(table, is_lost) if is_track else None
    values = np.where(is_lost, 0.0, 1.0)
    values = values if given is None else np.where(np.isnan(given), values, given)
    marks = [
        Mark(*fields)
        for fields in zip(boxes, frames, ids, labels, values.tolist(), is_lost.tolist(), strict=True)
    ]
    return _fill_lost_boxes(marks) if is_lost.any() else marks


def _find_complete_rows(table: Table) -> np.ndarray:
    """Returns whether each row has a number in every column of its box, which a lost row need not have."""
    columns = [column for column, name in enumerate(table.names) if name in box_files.GEOMETRY_NAMES]
    return np.array(
        [delimited.count_numbers(map(row.get_field, columns)) == len(columns) for row in table.rows]
    )


def _fill_lost_boxes(marks: list[Mark]) -> list[Mark]:
    """Gives a lost mark without a box its target's previous one. Drops targets that are always lost."""
    filled = []
    for target_marks in group_marks(marks).values():
        if first_visible := next((mark for mark in target_marks if not mark.lost), None):
            box = first_visible.box
            for mark in target_marks:
                box = box if mark.lost and not np.isfinite(mark.box).all() else mark.box
                filled.append(mark._replace(box=box))
    return sorted(filled, key=lambda mark: mark.frame)


def _extract_labels(table: Table) -> list[str | None]:
    """Returns each row's label. Without a label column, it is the target's name, if it has one."""
    if label_columns := [table.names.index(name) for name in LABEL_NAMES if name in table.names]:
        return [field or None for field in table.get_column(label_columns[0])]
    if (column := table.find_column(box_files.ID_NAMES)) is None:
        return [None] * len(table.rows)
    return [name if delimited.parse_number(name) is None else None for name in table.get_column(column)]


def _extract_frames(table: Table, default_frame: int, find_frame_numbers: FindFrameNumbers) -> list[int]:
    frame_column = table.find_column(box_files.FRAME_NAMES)
    column = table.find_column(box_files.TIME_NAMES) if frame_column is None else frame_column
    if column is None:
        _check_no_unknown_frame_column(table, default_frame)
        return [default_frame] * len(table.rows)
    positions = [_parse_frame_field(row, column, is_seconds=frame_column is None) for row in table.rows]
    times = [time for _, time in positions if math.isfinite(time)]
    frames_of_times = iter(find_frame_numbers(times) if times else [])
    return [int(frame) if math.isfinite(frame) else next(frames_of_times) for frame, _ in positions]


def _parse_frame_field(row: Row, column: int, is_seconds: bool) -> tuple[float, float]:
    """Returns `parse_frame_or_time` of a field, in which a plain number is a time if `is_seconds`."""
    field = row.get_field(column)
    value = delimited.parse_number(field)
    if value is not None and 0 <= value < math.inf and (is_seconds or value.is_integer()):
        return (math.inf, value) if is_seconds else (value, math.inf)
    try:
        return parse_frame_or_time(re.sub(r"\s+s$", "s", field.replace(",", ".")))
    except InputError as error:
        raise InputError(f"{row.location}: {error}") from error


def _extract_ids(table: Table, frames: list[int]) -> list[int | None]:
    """Returns each row's target id. Names get the lowest unused ids, in order of appearance."""
    if (column := table.find_column(box_files.ID_NAMES)) is None:
        _check_no_unknown_id_column(table, frames)
        return [None] * len(frames)
    keys = [_parse_id_field(row, column) for row in table.rows]
    unique_keys = dict.fromkeys(keys)
    unused_ids = (id for id in itertools.count() if id not in unique_keys)
    ids = {key: key if isinstance(key, int) else next(unused_ids) for key in unique_keys}
    return [ids[key] for key in keys]


def _parse_id_field(row: Row, column: int) -> int | str:
    field = row.get_field(column)
    value = delimited.parse_number(field)
    if not field or field.startswith("#") or (value is not None and not value.is_integer()):
        raise InputError(f"{row.location}: an id must be an integer or a name, not {field!r}")
    return " ".join(unicodedata.normalize("NFKC", field).casefold().split()) if value is None else int(value)


def _iterate_unknown_columns(table: Table) -> Iterator[tuple[str, str, list[str]]]:
    """Yields the location for errors, the normalized name and the fields of each unrecognized column."""
    row_numbers = [str(number) for number in range(len(table.rows) + 1)]
    for column in range(table.column_count):
        title, name = (table.header[column], table.names[column]) if table.header[column:] else ("", "")
        fields = table.get_column(column)
        is_geometry = not table.header and delimited.count_numbers(fields)
        # pandas, R and ImageJ write an unnamed index that counts from 0 or 1.
        is_index = name in ("", "unnamed0") and fields in (row_numbers[:-1], row_numbers[1:])
        if not (
            box_files.is_known_name(name)
            or confidences.NAME_PATTERN.fullmatch(name)
            or is_geometry
            or is_index
        ):
            yield f"{table.path}: column {repr(title) if title else column + 1}", name, fields


def _check_no_unknown_frame_column(table: Table, default_frame: int) -> None:
    """Rejects a column that may hold frames, since ignoring it would start targets on `default_frame`."""
    for location, name, fields in _iterate_unknown_columns(table):
        image_names = list(dict.fromkeys(filter(IMAGE_FILE_PATTERN.search, fields)))
        numbers = re.findall(r"\d+", Path(image_names[0]).stem) if image_names else []
        # Image files may be numbered from 0 or from 1.
        if len(image_names) > 1 or (numbers and float(numbers[-1]) - default_frame not in (0, 1)):
            raise InputError(
                f"{location} names image files, such as {image_names[-1]!r}; "
                "add a column 'frame' with their numbers, counted from 0"
            )
        matches = [
            field for field in filter(FRAME_OR_TIME_PATTERN.fullmatch, fields) if field not in image_names
        ]
        if matches and name not in LABEL_NAMES:
            raise InputError(
                f"{location} could contain frames, such as {matches[-1]!r}; "
                "name it 'frame' (counted from 0), 'time' (in seconds), 'id' or 'note'"
            )


def _check_no_unknown_id_column(table: Table, frames: list[int]) -> None:
    """Rejects a column that may name targets, since ignoring it would turn corrections into new targets."""
    for location, _, fields in _iterate_unknown_columns(table):
        pairs = [(field, frame) for field, frame in zip(fields, frames, strict=True) if field]
        # A value that occurs twice on one frame is a class, and cannot be a target's name.
        if len(dict(pairs)) < len(pairs) == len(set(pairs)):
            raise InputError(
                f"{location} repeats a value on a later frame, as target names would; "
                "name it 'id' if those rows are corrections, or 'note' if they are new targets"
            )


def _check_no_totals_row(table: Table, boxes: np.ndarray) -> None:
    """Rejects a spreadsheet's totals that `read_table` did not skip, which would become a target."""
    is_sum = (abs(boxes[2:] - np.cumsum(boxes, axis=0)[1:-1]) <= 1).all(axis=1)
    if is_sum.any():
        raise _make_totals_error(table.rows[2 + is_sum.argmax()])


def _check_no_totals_of_one_box(table: Table, boxes: np.ndarray, frames: list[int]) -> None:
    """Rejects a box that is only repeated, on the same frame, by rows with labels in place of other ids."""
    if len(boxes) < 2 or table.has_summary or len(set(frames)) > 1 or (abs(boxes - boxes[0]) > 0.5).any():
        return
    first, second = table.rows[:2]
    id_column = table.find_column(box_files.ID_NAMES)
    has_numeric_id = id_column is not None and delimited.count_numbers([second.get_field(id_column)])
    if first.fields != second.fields and not has_numeric_id:
        raise _make_totals_error(second)


def _make_totals_error(row: Row) -> InputError:
    return InputError(f"{row.location} is the sum of the rows above it: delete it, or begin it with 'Total'")


def _check_rotated_boxes(table: Table) -> None:
    """Rejects eight numbers that are not a rotated box: they may be a frame, an id, a box and two scores."""
    values = box_files.extract_unnamed_geometry(table)
    if values.shape[1] != 8:
        return
    corners = values.reshape(-1, 4, 2)
    edges = np.roll(corners, -1, axis=1) - corners
    next_edges = np.roll(edges, -1, axis=1)
    length_products = np.linalg.norm(edges, axis=2) * np.linalg.norm(next_edges, axis=2)
    is_rectangle = (abs((edges * next_edges).sum(axis=2)) < MAX_CORNER_COSINE * length_products).all(axis=1)
    if not is_rectangle.all():
        raise InputError(
            f"{table.rows[np.argmin(is_rectangle)].location}: its eight numbers are not the corners of a "
            "rotated box; add a header that names the columns, which for a polygon is x1,y1,x2,y2,x3,y3,x4,y4"
        )
