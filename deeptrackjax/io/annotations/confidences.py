"""Identifies the confidence column of a track, and converts it to the range from 0 to 1."""

import math
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.annotations import box_files, delimited

# Matches a normalized name, such as conf, trackingscore or confidencepct.
NAME_PATTERN = re.compile(
    r"(box|bbox|det|detection|obj|object|pred|prediction|track|tracker|tracking)?"
    r"(conf|confidence|score|prob|probability|likelihood|certainty)s?(score|level|value)?(in)?(pct|percent(age)?)?"
)
PERCENT_PATTERN = re.compile(r"%|pct|percent", re.IGNORECASE)
MISSING_VALUES = ("", "-", "na", "n/a", "#n/a", "none", "<na>")


def extract_confidences(table: box_files.Table, is_lost: np.ndarray) -> np.ndarray | None:
    """Returns `find_confidences` for the columns of `table`."""
    columns = [
        (title, table.get_column(index))
        for index, (title, name) in enumerate(zip(table.header, table.names, strict=True))
        if not box_files.is_known_name(name)
    ]
    return find_confidences(columns, is_lost, str(table.path))


def find_confidences(
    columns: Iterable[tuple[str, ArrayLike]], is_lost: np.ndarray, location: str
) -> np.ndarray | None:
    """Returns each row's confidence, which is NaN where it is blank, or None if no column holds them.

    Args:
        columns: Each column's title, and its numbers or text.
        is_lost: Whether each row is lost. Such a row's confidence is NaN if it is out of range.
        location: Names the table in errors.
    """
    named = [(box_files.normalize_names([title])[0], title, fields) for title, fields in columns]
    candidates = [column for column in named if column[0] == "confidence"] or [
        column for column in named if NAME_PATTERN.fullmatch(column[0])
    ]
    if len(candidates) > 1:
        raise InputError(
            f"{location} has the columns {candidates[0][1]!r} and {candidates[1][1]!r}: "
            "name only the one to use 'confidence'"
        )
    if candidates:
        return _convert_column(*candidates[0][1:], is_lost, location)
    for name, title, fields in named:
        if not box_files.is_known_name(name):
            _check_not_fractions(title, fields, location)
    return None


def _convert_column(title: str, fields: ArrayLike, is_lost: np.ndarray, location: str) -> np.ndarray:
    try:
        values = _parse_values(fields)
    except ValueError as error:
        raise InputError(f"{location}, column {title!r}: {error}") from error
    maximum = np.nanmax(values, initial=0)
    # A given box has the highest confidence, so a maximum of 100 shows the scale.
    if maximum == 100 or (PERCENT_PATTERN.search(title) and "%" not in "".join(map(str, np.ravel(fields)))):
        values = values / 100
    is_invalid = (values < 0) | (values > 1)
    if len(invalid := values[is_invalid & ~is_lost]):
        raise InputError(
            f"{location}, column {title!r}: confidence must be from 0 to 1, not {invalid[0]:g}; "
            "name a column of percentages 'confidence (%)', and any other 'note'"
        )
    return np.where(is_invalid, np.nan, values)


def _check_not_fractions(title: str, fields: ArrayLike, location: str) -> None:
    """Rejects a column that may hold confidences, since ignoring it would make every box certain."""
    try:
        values = _parse_values(fields)
    except ValueError:
        return
    if ((values > 0) & (values < 1)).any() and not ((values < 0) | (values > 1)).any():
        raise InputError(
            f"{location}: column {title!r} could hold confidences; name it 'confidence' or 'note'"
        )


def _parse_values(fields: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(fields, float)
    except (TypeError, ValueError):
        return np.array([_parse_field(str(field)) for field in np.asarray(fields, object)])


def _parse_field(field: str) -> float:
    if field.casefold() in MISSING_VALUES:
        return math.nan
    if (value := delimited.parse_number(field.removesuffix("%"))) is None:
        raise ValueError(f"{field!r} is not a number")
    return value / 100 if field.endswith("%") else value
