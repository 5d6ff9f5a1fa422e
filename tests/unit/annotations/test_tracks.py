import struct

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import Estimate, InputError
from deeptrackjax.io.annotations import mark_files, track_files

CSV_TEXT = """frame,time,id,x,y,w,h,confidence,lost
0,0.000000,0,10.50,20.00,30.00,40.00,1.0000,0
1,0.040000,0,10.50,20.00,30.00,40.00,0.1000,1
1,0.040000,1,-2.25,5.00,8.00,9.00,0.7500,0
"""
CSV_LINES = CSV_TEXT.splitlines()
EXPECTED_ROWS = [
    (0, 0, 0, 10.5, 20, 30, 40, 1, False),
    (1, 0.04, 0, *[np.nan] * 5, True),
    (1, 0.04, 1, -2.25, 5, 8, 9, 0.75, False),
]
# The same rows as checkpoints store them: frame, time, id, box, confidence, lost and trained.
PACKED_ROWS = b"".join(
    struct.pack("<qdi5f2?", *row)
    for row in [
        (0, 0, 0, 10.5, 20, 30, 40, 1, False, True),
        (1, 0.04, 0, 10.5, 20, 30, 40, 0.1, True, False),
        (1, 0.04, 1, -2.25, 5, 8, 9, 0.75, False, True),
    ]
)


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text):
        (tmp_path / "track.csv").write_bytes(text.encode())
        return tmp_path / "track.csv"

    return write_text


def test_packed_rows_round_trip_through_estimates():
    frames = list(track_files.iterate_frames(track_files.unpack_rows(PACKED_ROWS)))
    assert [(number, time, list(estimates)) for number, time, estimates in frames] == [
        (0, 0, [0]),
        (1, 0.04, [0, 1]),
    ]
    estimate = frames[1][2][1]
    assert isinstance(estimate, Estimate) and estimate.box.tolist() == [-2.25, 5, 8, 9]
    assert b"".join(track_files.pack_rows(*frame) for frame in frames) == PACKED_ROWS


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("csv", CSV_TEXT),
        ("mot", "1,1,11.50,21.00,30.00,40.00,1.0000,1,1,-1\n2,2,-1.25,6.00,8.00,9.00,0.7500,1,1,-1\n"),
    ],
)
def test_format_track_writes_the_documented_columns(format, expected):
    assert track_files.format_track(format, track_files.unpack_rows(PACKED_ROWS)) == expected


def test_track_csv_is_a_box_file_with_its_confidences_and_lost_rows(write_csv):
    marks = mark_files.read_marks(write_csv(CSV_TEXT), 0, list)
    expected = [(10.5, 0, 0, None, 1, False), (10.5, 1, 0, None, 0.1, True), (-2.25, 1, 1, None, 0.75, False)]
    assert [(mark.box[0], *mark[1:]) for mark in marks] == expected


@pytest.mark.parametrize(
    ("title", "values"),
    [
        *((title, [1, 0.25]) for title in ("score", "Conf.", "tracking_score", "probability", "likelihood")),
        ("Confidence (%)", [90, 25]),
        ("score", [100, 25]),
        ("confidence (%)", ["100%", "25 %"]),
    ],
)
def test_confidence_has_other_names_and_scales(write_csv, title, values):
    path = write_csv(f"frame,id,x,y,w,h,lost,{title}\n0,0,1,1,9,9,0,{values[0]}\n1,0,1,1,9,9,0,{values[1]}")
    columns = {name: [0, 1] if name == "frame" else [1, 1] for name in ("frame", "x", "y", "w", "h")}
    assert deeptrackjax.read_track(path)["confidence"][1] == 0.25
    assert deeptrackjax.read_track(columns | {"lost": [0, 0], title: values})["confidence"][1] == 0.25
    assert mark_files.read_marks(path, 0, list)[1].confidence == 0.25


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        "\ufeff" + CSV_TEXT.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        CSV_TEXT.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n").replace(",", "\t").title(),
        CSV_TEXT.replace("10.50,20.00,30.00,40.00,0.1000", ",,,,"),
        CSV_TEXT.replace("10.50,20.00,30.00,40.00,0.1000", "nan,nan,nan,nan,nan"),
        "\n".join(["My throw", "", CSV_LINES[0], *CSV_LINES[:0:-1]]),
        "\n".join(",".join(line.split(",")[::-1]) + ",note" for line in CSV_LINES),
        "\n".join(f"{index},{line}" for index, line in zip(["", 0, 1, 2], CSV_LINES, strict=True)),
    ],
    ids=["clean", "semicolons", "tabs", "blank", "nan", "title", "reordered", "index"],
)
def test_read_track_accepts_spreadsheet_exports(write_csv, text):
    np.testing.assert_array_equal(deeptrackjax.read_track(write_csv(text)).tolist(), EXPECTED_ROWS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV_LINES[0], "contains no boxes"),
        ("1,1,11.50,21.00,30.00,40.00,1.0000,1,1,-1", "--format=mot"),
        ("\n".join(line.rsplit(",", 1)[0] for line in CSV_LINES), "and lost"),
        (CSV_TEXT.replace(",0\n", ",\n").replace(",1\n", ",\n"), "non-empty columns"),
        (CSV_TEXT + CSV_LINES[3], "frame 1: a target has two rows"),
        (CSV_TEXT + "2,0.08,1,5,5,8,9", "line 5: a value is missing"),
        (CSV_TEXT + "2.5,0.08,1,5,5,8,9,1,0", "non-negative integer"),
        (CSV_TEXT + "2,0.02,1,5,5,8,9,1,0", "frame 2: its time is earlier"),
        (CSV_TEXT + "2,nan,1,5,5,8,9,1,0", "number of seconds"),
        (CSV_TEXT + "2,0.08,1,5,5,0,9,1,0", "above 0"),
        (CSV_TEXT + "2,0.08,1,nan,5,8,9,1,0", "finite"),
        (CSV_TEXT + "2,0.08,1,5,5,8,9,7500,0", "from 0 to 1"),
        ("frame,x,y,w,h,lost,score\n0,1,1,9,9,0,87", "from 0 to 1, not 87"),
        ("frame,x,y,w,h,lost,score\n0,1,1,9,9,0,high", "'high' is not a number"),
        ("frame,x,y,w,h,lost,score,conf\n0,1,1,9,9,0,1,1", "columns 'score' and 'conf'"),
        (CSV_TEXT.replace("confidence", "Konfidenz"), "'Konfidenz' could hold confidences"),
    ],
)
def test_read_track_rejects_invalid_rows(write_csv, text, message):
    with pytest.raises(InputError, match=message):
        deeptrackjax.read_track(write_csv(text))


def test_read_track_accepts_columns_but_not_an_iterator(write_csv):
    rows = deeptrackjax.read_track(write_csv(CSV_TEXT))
    columns = {name: rows[name].tolist()[::-1] for name in rows.dtype.names}
    np.testing.assert_array_equal(deeptrackjax.read_track(columns).tolist(), EXPECTED_ROWS)
    with pytest.raises(InputError, match="pass out="):
        deeptrackjax.read_track(iter(EXPECTED_ROWS))
