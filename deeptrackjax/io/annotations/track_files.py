"""Serializes track rows: as CSV, MOTChallenge text, CVAT's formats, and the packed bytes of a checkpoint."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark
from deeptrackjax.core.tracker import Estimate, Estimates
from deeptrackjax.io.annotations import annotation_files, cvat_files, mot_files, track_table
from deeptrackjax.io.annotations.cvat_jobs import CvatJob
from deeptrackjax.io.video.frames import Frame

# The columns of `track_table` at the trackers' precision, and `trained`. Checkpoints store this layout.
PACKED_DTYPE = np.dtype(
    [
        ("frame", "<i8"),
        ("time", "<f8"),
        ("id", "<i4"),
        *((name, "<f4") for name in track_table.ESTIMATE_COLUMNS),
        ("lost", "?"),
        ("trained", "?"),
    ]
)
# The formats that are appended to frame by frame. The others, "cvat" and "archive", are written at once.
HEADERS = {"csv": ",".join(track_table.COLUMN_TYPES) + "\n", "mot": ""}
TEXT_SUFFIXES = (".csv", ".txt", ".text", ".dat", ".mot", ".out", ".log", ".tmp")
DEFAULT_LABEL = "object"


def pack_rows(frame_number: int, time: float, estimates: Estimates) -> bytes:
    """Returns the rows of one frame's `estimates`, sorted by id, as bytes of `PACKED_DTYPE`."""
    records = [
        (frame_number, time, id, *estimate.box.tolist(), estimate.confidence, estimate.lost, estimate.trained)
        for id, estimate in sorted(estimates.items())
    ]
    return np.array(records, PACKED_DTYPE).tobytes()


def unpack_rows(data: bytes | bytearray) -> np.ndarray:
    """Returns the track rows in any number of concatenated results of `pack_rows`."""
    return np.frombuffer(bytes(data), PACKED_DTYPE)


def iterate_frames(rows: np.ndarray) -> Iterator[tuple[int, float, Estimates]]:
    """Yields the arguments of `pack_rows` for each frame in `rows`, a result of `unpack_rows`."""
    pairs = zip(rows, track_table.get_boxes(rows), strict=True)
    for (frame_number, time), group in itertools.groupby(pairs, lambda pair: pair[0].item()[:2]):
        estimates = {
            int(row["id"]): Estimate(box, row["confidence"], row["lost"], row["trained"])
            for row, box in group
        }
        yield frame_number, time, estimates


def infer_format(path: Path | None, format: str | None = None) -> str:
    """Returns "csv", "mot", "cvat" or "archive", and rejects a suffix that implies another format.

    Args:
        path: The output file, or None for standard output.
        format: The value of `--format`, if it was given.
    """
    suffix = path.suffix.lower() if path else ""
    format = format or {".xml": "cvat", ".zip": "mot"}.get(suffix, "csv")
    if (format, suffix) == ("mot", ".zip"):
        return "archive"
    if format == "cvat":
        if suffix != ".xml":
            raise InputError("CVAT's format needs an --out that ends in .xml")
    # The pattern excludes version numbers and the random suffixes of temporary files.
    elif re.fullmatch(r"\.[a-z][a-z0-9]{0,6}", suffix) and suffix not in TEXT_SUFFIXES:
        raise InputError(
            f"cannot write {path}: the boxes are comma-separated text, not {suffix}; "
            "end the name in .csv or .txt, or with no --format in .xml (CVAT) or .zip (MOT archive)"
        )
    return format


def format_frame(format: str, frame: Frame, estimates: Estimates) -> str:
    """Returns the lines for the `estimates` of `frame`, in a `format` of `HEADERS`."""
    return _format_rows(format, unpack_rows(pack_rows(frame.number, frame.time, estimates)))


def format_track(format: str, rows: np.ndarray) -> str:
    """Returns the header and the lines for `rows`, in a `format` of `HEADERS`."""
    return HEADERS[format] + _format_rows(format, rows)


def serialize_track(
    format: str,
    rows: np.ndarray,
    labels: Mapping[int, str],
    frame_size: tuple[int, int],
    frame_count: int,
    job: CvatJob,
) -> bytes:
    """Returns a file in the `format` "cvat" or "archive". See `cvat_files.serialize_xml` for the rest."""
    if format == "archive":
        return mot_files.serialize_archive(rows, labels, frame_size, job)
    return cvat_files.serialize_xml(rows, labels, frame_size, frame_count, job)


def get_labels(marks: Sequence[Mark]) -> dict[int, str]:
    """Returns each target's first label by id, with whitespace collapsed."""
    labels: dict[int, str] = {}
    for mark in marks:
        id = mark.id or 0
        labels[id] = labels.get(id) or " ".join(str(mark.label or "").split())
    for label in labels.values():
        if re.search("[\0-\x1f\ud800-\udfff\ufffe\uffff]", label):  # XML 1.0 forbids these.
            raise InputError(f"the label {label!r} has a character that annotation tools cannot read")
    return {id: labels[id] or DEFAULT_LABEL for id in sorted(labels)}


def read_frame_range(path: Path, format: str) -> range:
    """Returns the range of frames in an earlier output in `format`, or an empty range for any other file."""
    if not path.is_file():
        return range(0)
    if format in HEADERS:
        # A spreadsheet may have changed the delimiter and the quoting.
        fields = re.findall(rb'^"?(\d{1,12})"?[,;\t]', path.read_bytes(), re.MULTILINE)
        frame_numbers = [int(field) - (format == "mot") for field in fields]
    else:
        try:
            frame_numbers = [mark.frame for mark in annotation_files.read_export(path).marks if not mark.lost]
        except InputError:
            return range(0)
    return range(min(frame_numbers, default=0), max(frame_numbers, default=-1) + 1)


def _format_rows(format: str, rows: np.ndarray) -> str:
    if format == "csv":
        return "".join(
            f"{frame},{time:.6f},{id},{x:.2f},{y:.2f},{w:.2f},{h:.2f},{confidence:.4f},{lost:d}\n"
            for frame, time, id, x, y, w, h, confidence, lost, *_ in rows.tolist()
        )
    # MOTChallenge has ten values per row, and counts frames, ids and pixels from 1. CVAT reads the eighth
    # and ninth values as a class and a visibility, and cannot import a class of -1.
    return "".join(
        f"{frame + 1},{id + 1},{x + 1:.2f},{y + 1:.2f},{w:.2f},{h:.2f},{confidence:.4f},1,1,-1\n"
        for frame, _, id, x, y, w, h, confidence, lost, *_ in rows.tolist()
        if not lost
    )
