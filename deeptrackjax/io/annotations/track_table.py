"""Track rows: a NumPy structured array with one row per frame and target, and how to read and validate it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.lib import recfunctions
from numpy.typing import ArrayLike

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.annotations import box_files, confidences, delimited

BOX_COLUMNS = ["x", "y", "w", "h"]
ESTIMATE_COLUMNS = [*BOX_COLUMNS, "confidence"]
COLUMN_TYPES = {
    "frame": int,
    "time": float,
    "id": int,
    **dict.fromkeys(ESTIMATE_COLUMNS, float),
    "lost": bool,
}
TRACK_DTYPE = np.dtype(list(COLUMN_TYPES.items()))
MAX_MAGNITUDE = 2**31  # Of a frame number, an id or a coordinate, exclusive.


class Columns(Protocol):
    """A table that is indexed by column name: a structured array, a pandas DataFrame or a dict."""

    def __getitem__(self, name: str, /) -> ArrayLike: ...


TrackLike = str | os.PathLike | Columns


def read_track(track: TrackLike) -> np.ndarray:
    """Returns a validated structured array with the columns of `track`'s CSV, sorted by frame and id.

    While a target is lost, its box and confidence are NaN.

    Args:
        track: The path of the CSV, or a table with its columns, such as a pandas DataFrame.
    """
    if isinstance(track, str | os.PathLike):
        return _build_rows(_read_csv_columns(Path(track)), str(Path(track)))
    names = (track.dtype.names or ()) if isinstance(track, np.ndarray) else getattr(track, "keys", tuple)()
    if not len(names):
        raise InputError("a track must be the path of a CSV or a table; pass out= to track() to write a CSV")
    try:
        columns = {
            name: np.asarray(track[name], float)
            for name in COLUMN_TYPES.keys() - {"confidence"}
            if name in names
        }
    except (TypeError, ValueError) as error:
        raise InputError(f"the track's columns must contain numbers: {error}") from error
    named_columns, is_lost = [(str(name), track[name]) for name in names], np.equal(columns.get("lost", 0), 1)
    if (values := confidences.find_confidences(named_columns, is_lost, "the track")) is not None:
        columns["confidence"] = values
    return _build_rows(columns, "the track")


def has_times(rows: np.ndarray) -> bool:
    """Returns whether the track was read with a time column."""
    return not np.isnan(rows["time"]).all()


def get_boxes(rows: np.ndarray) -> np.ndarray:
    """Returns a copy of the boxes, `[rows, 4]`."""
    return recfunctions.structured_to_unstructured(rows[BOX_COLUMNS], copy=True)


def get_centers(rows: np.ndarray) -> np.ndarray:
    """Returns the centers of the boxes, `[rows, 2]`."""
    return np.column_stack([rows["x"] + rows["w"] / 2, rows["y"] + rows["h"] / 2])


def group_by_target(rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each id with its rows, for any structured array with an `id` column."""
    rows = rows[np.argsort(rows["id"], kind="stable")]
    ids, start_indices = np.unique(rows["id"], return_index=True)
    return zip(ids.tolist(), np.split(rows, start_indices[1:]), strict=True)


def _read_csv_columns(path: Path) -> dict[str, np.ndarray]:
    table = box_files.read_table(path)
    if not table.rows:
        raise InputError(f"{path} contains no boxes")
    frame_column, lost_column = (
        table.find_column(box_files.FRAME_NAMES),
        table.find_column(box_files.LOST_NAMES),
    )
    # Without `lost`, the stale box of a lost target would be used as a valid one.
    if frame_column is None or lost_column is None or not any(table.get_column(lost_column)):
        raise InputError(
            f"{path} must have non-empty columns named frame, x, y, w, h and lost, "
            "as the CSV of track has; --format=mot has no header"
        )
    columns = {"frame": delimited.parse_columns(table.rows, [frame_column])[:, 0]}
    columns["lost"] = box_files.extract_lost_flags(table)
    for name in "time", "id":
        if (column := table.find_column([name])) is not None:
            columns[name] = delimited.parse_columns(table.rows, [column])[:, 0]
    is_visible = ~columns["lost"]
    visible_table = table.select_rows(is_visible)  # The remaining fields of a lost row may be blank.
    estimates = dict(zip(BOX_COLUMNS, box_files.extract_boxes(visible_table).T, strict=True))
    if (values := confidences.extract_confidences(visible_table, columns["lost"][is_visible])) is not None:
        if np.isnan(values).any():
            raise InputError(f"{visible_table.rows[np.isnan(values).argmax()].location}: a value is missing")
        estimates["confidence"] = values
    for name, values in estimates.items():
        columns[name] = np.full(len(table.rows), np.nan)
        columns[name][is_visible] = values
    return columns


def _build_rows(columns: dict[str, np.ndarray], location: str) -> np.ndarray:
    """Validates `columns`, which `location` names in errors, and returns the result of `read_track`.

    If its column is missing, `time` is NaN, `id` is 0 and `confidence` is 1.
    """
    if missing := [name for name in ("frame", *BOX_COLUMNS, "lost") if name not in columns]:
        raise InputError(f"{location} has no column {missing[0]}")
    if not len(frames := columns["frame"]):
        raise InputError(f"{location} contains no boxes")

    def check_rows(is_valid: np.ndarray, message: str) -> None:
        if not is_valid.all():
            raise InputError(f"{location}, frame {frames[np.argmin(is_valid)]:.10g}: {message}")

    for name in "frame", "id":
        if (values := columns.get(name)) is not None:
            is_index = (values >= 0) & (values < MAX_MAGNITUDE) & (values == np.floor(values))
            check_rows(is_index, f"{name} must be a non-negative integer")
    check_rows(np.isin(columns["lost"], (0, 1)), "lost must be 0 or 1")
    rows = np.empty(len(frames), TRACK_DTYPE)
    rows["time"], rows["id"], rows["confidence"] = np.nan, 0, 1
    for name, values in columns.items():
        rows[name] = values
    has_box = (abs(get_boxes(rows)) < MAX_MAGNITUDE).all(axis=1) & (rows["w"] > 0) & (rows["h"] > 0)
    check_rows(has_box | rows["lost"], "a box must be finite, with a width and a height above 0")
    check_rows((abs(rows["confidence"] - 0.5) <= 0.5) | rows["lost"], "confidence must be from 0 to 1")
    for name in ESTIMATE_COLUMNS:
        rows[name][rows["lost"]] = np.nan

    rows = rows[np.lexsort((rows["id"], rows["frame"]))]
    frames = rows["frame"]
    is_unique = (np.diff(frames, prepend=-1) != 0) | (np.diff(rows["id"], prepend=0) != 0)
    check_rows(is_unique, "a target has two rows")
    if has_times(rows):
        check_rows(np.isfinite(rows["time"]), "time must be a number of seconds")
        check_rows(np.diff(rows["time"], prepend=-np.inf) >= 0, "its time is earlier than the previous row's")
    return rows
