"""`track` with corrections, backward passes, several inputs and annotation files."""

import shlex
import shutil
import sys
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import Mark
from deeptrackjax.cli import windows
from deeptrackjax.core import boxes
from deeptrackjax.io.annotations import annotation_files
from tests.clip import (
    CORRECTION,
    CUT_FRAME,
    FIRST_BOX,
    FRAME_COUNT,
    SECOND_BOX,
    get_true_box,
    make_frames,
    parse_table,
    read_files,
)
from tests.helpers import STUB_TRACKER

pytestmark = pytest.mark.xdist_group("clip")


def test_summary_lists_lost_frames_and_correction_command(track_clip, run_cli, monkeypatch):
    errors = track_clip(FIRST_BOX, SECOND_BOX, "--out=my rows.csv", "--resume")[2]
    assert "target 0 is lost on frames 10 to 19 (1.00 to 1.90 s)\n" in errors and "target 1" not in errors
    _, *suggested = shlex.split(errors.partition("to correct the first: ")[2])
    assert suggested[-1] == "--correct=0:@10" and "--resume" not in suggested

    monkeypatch.setattr(
        windows, "pick_boxes", lambda pixels, *_: [get_true_box(10)] if pixels[10, 80] != 128 else []
    )
    status, _, errors = run_cli(*suggested)
    assert status == 0 and "--correct=0:80,10,16,16@10" in errors and "no frames are lost" in errors
    assert not parse_table(Path("my rows.csv").read_text())[:, 8].any()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_correction_without_box_or_display_saves_frame(track_clip, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    status, _, errors = track_clip(FIRST_BOX, "--correct=@1.2s")
    assert (
        status == 1 and "--correct=X,Y,W,H@1.2s" in errors and list(read_files()) == ["clip-frame12-grid.png"]
    )


def test_backward_pass_fills_frames_after_cut(track_clip):
    frames = make_frames()
    expected = np.array([get_true_box(number) for number in range(FRAME_COUNT)])
    forward, both = (
        parse_table(track_clip(FIRST_BOX, CORRECTION, *flags)[1]) for flags in ([], ["--backward"])
    )
    assert forward[CUT_FRAME:17, 8].all()
    assert not both[:, 8].any() and boxes.overlap(both[:, 3:7], expected).min() > 0.8

    def reuse_buffer():
        buffer = frames[0].copy()
        for buffer[:] in frames:
            yield buffer

    for source in frames, reuse_buffer(), "clip":
        estimates = deeptrackjax.track(
            source, [get_true_box(0), Mark(get_true_box(17), 17, 0)], STUB_TRACKER, backward=True
        )
        np.testing.assert_allclose([item.box for (item,) in estimates], both[:, 3:7], atol=0.006)


def test_failed_input_does_not_stop_batch(track_clip):
    shutil.copytree("clip", "other")
    shutil.copytree("clip", "unmarked")
    Path("clip.txt").write_text("10,10,16,16")
    Path("other.csv").write_text("frame,x,y,w,h\n3,10,40,16,16")
    status, _, errors = track_clip(
        "--boxes=.", "--out=rows", inputs=["clip", "gone.mp4", "unmarked", "other"]
    )
    assert status == 1 and errors.endswith("2 of 4 inputs failed: gone.mp4, unmarked\n")
    assert [Path(f"rows/{name}.csv").read_text() for name in ("clip", "other")] == [
        track_clip(box)[1] for box in (FIRST_BOX, SECOND_BOX)
    ]
    assert track_clip(FIRST_BOX, "--out={folder}/{name}.xml", inputs=["clip", "other"])[0] == 0
    assert {"clip.xml", "other.xml"} < set(read_files())
    for flags, message in {
        (FIRST_BOX,): "several inputs need --out",
        (FIRST_BOX, "--out=a.csv"): "would both write",
        ("--boxes=.", "--out=."): "this command reads it",
    }.items():
        assert message in track_clip(*flags, inputs=["clip", "other"])[2]


def test_cvat_output_marks_lost_frames_and_escapes_labels(track_clip):
    label = '</name><b a="1">&amp; =é'
    Path("keys.csv").write_text("id,frame,x,y,w,h\nBall,0,10,10,16,16\n7,3,10,40,16,16")
    for name in "a.xml", "a.zip", "a.csv":
        assert (
            track_clip("--boxes=keys.csv", CORRECTION, "--end=18", f"--label={label}", f"--out={name}")[0]
            == 0
        )
    root = ElementTree.parse("a.xml").getroot()
    assert [name.text for name in root.iterfind(".//label/name")] == ["Ball", label]
    outside = [[int(box.get("frame")) for box in item if box.get("outside") == "1"] for item in root[2:]]
    assert outside == [[*range(CUT_FRAME, 17), 19], [19]]
    with zipfile.ZipFile("a.zip") as archive:
        assert archive.read("gt/gt.txt").startswith(b"1,1,10.00,10.00,16.00,16.00,1,1,1\n")

    rows = parse_table(Path("a.csv").read_text())
    rows = rows[rows[:, 8] == 0]
    for name in "a.xml", "a.zip":
        marks = [mark for mark in annotation_files.read_export(Path(name)).marks if not mark.lost]
        marks.sort(key=lambda mark: (mark.frame, mark.id))
        np.testing.assert_allclose(
            [[m.frame, m.id, *m.box] for m in marks], rows[:, [0, 2, 3, 4, 5, 6]], atol=0.02
        )
        assert {mark.id: mark.label for mark in marks} == {0: "Ball", 7: label}
    assert "cannot read" in track_clip(FIRST_BOX, "--label=a\x07", "--out=b.xml")[2]


def test_cvat_input_uses_only_keyframes(track_clip):
    box = '<box frame="{}" keyframe="{}" outside="{}" xtl="10" ytl="14" xbr="26" ybr="22" rotation="90"/>'
    shapes = "".join(box.format(*flags) for flags in [(0, 1, 0), (1, 0, 0), (2, 1, 1)])
    with zipfile.ZipFile("task.zip", "w") as archive:
        archive.writestr(
            "annotations.xml", f'<annotations><track id="4" label="a">{shapes}</track></annotations>'
        )
    mark, outside_mark = annotation_files.read_export(Path("task.zip")).marks
    assert (mark[1:], outside_mark[1:]) == ((0, 4, "a", 1, False), (2, 4, "a", 0, True))
    np.testing.assert_allclose(mark.box, [14, 10, 8, 16])
    assert len(list(deeptrackjax.track("clip", "task.zip", STUB_TRACKER))[-1]) == 5
    for name, text, message in [
        ("a.xml", "<annotations><track", "not valid XML"),
        ("a.xml", "<annotations><image/></annotations>", "CVAT for video"),
        ("a.xml", "<annotations><track><box/></track></annotations>", "no xtl"),
        ("a.zip", "1,1,1,1", "as an archive"),
    ]:
        Path(name).write_text(text)
        assert message in track_clip(f"--boxes={name}")[2]
