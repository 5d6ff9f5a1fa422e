"""`track` with CVAT's files, and with its own outputs as box files."""

import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import InputError, Mark
from deeptrackjax.io.annotations import annotation_files
from tests.clip import CORRECTION, FIRST_BOX, SECOND_BOX, get_true_box, make_frames, parse_table
from tests.helpers import STUB_TRACKER
from tests.unit.annotations.exports import format_task, format_track, write_xml

OUTSIDE_FRAMES = [*range(4, 8), *range(15, 20)]


def write_outside_export():
    write_xml("keys.xml", format_task(), format_track([0, 8, 10], outside=[4, 15]))


def get_lost_frames(text):
    rows = parse_table(text)
    return rows[rows[:, 8] == 1, 0].tolist()


def read_keyframes(path):
    boxes = ElementTree.parse(path).iterfind("track/box[@keyframe='1']")
    return [(int(box.get("frame")), box.get("outside") == "1") for box in boxes]


@pytest.mark.parametrize("direction", ["--nobackward", "--backward"])
def test_outside_intervals_are_lost_after_resuming(track_clip, direction):
    write_outside_export()
    for flags in ["--end=2"], ["--end=5", "--resume"], ["--resume"]:
        assert track_clip("--boxes=keys.xml", direction, "--out=a.csv", *flags)[0] == 0
    text = Path("a.csv").read_text()
    assert text == track_clip("--boxes=keys.xml", direction)[1]
    assert get_lost_frames(text) == OUTSIDE_FRAMES
    np.testing.assert_allclose(parse_table(text)[12, 3:7], get_true_box(12), atol=1)
    write_xml("keys.xml", format_task(), format_track([0, 4, 8, 10], outside=[15]))
    assert "cannot resume" in track_clip("--boxes=keys.xml", direction, "--out=a.csv", "--resume")[2]


def test_python_reports_outside_intervals_as_lost(track_clip):
    write_outside_export()
    results = list(deeptrackjax.track(make_frames(), "keys.xml", STUB_TRACKER, backward=True, out="a.xml"))
    assert [number for number, (estimate,) in enumerate(results) if estimate.lost] == OUTSIDE_FRAMES
    assert [frame for frame, is_outside in read_keyframes("a.xml") if is_outside] == [4, 15]
    for mark, message in [(Mark([5, 5], 1, 0, lost=True), "four"), (Mark([5] * 4, confidence=2), "0 to 1")]:
        with pytest.raises(InputError, match=message):
            deeptrackjax.track("clip", [Mark([5] * 4), mark], STUB_TRACKER)


def test_keyframes_outside_the_range_are_dropped_only_if_no_target_needs_them(track_clip):
    write_outside_export()
    assert get_lost_frames(track_clip("--boxes=keys.xml", "--start=6", "--end=0.9s")[1]) == [6, 7]
    assert "frame 8, before the start at frame 9" in track_clip("--boxes=keys.xml", "--start=9")[2]
    assert "frames end at 1" in track_clip(SECOND_BOX, "--end=0.1s")[2]


def test_output_has_only_the_frames_of_the_job(track_clip):
    job = format_task("job", start=2, stop=8, step=2)
    write_xml("job.xml", job, format_track([2], interpolated=[4, 8]))  # Frame 6 is deleted.
    for flags, expected in [
        ([], [(2, False), (4, False), (8, False)]),
        (["--end=8"], [(2, False), (4, False), (8, False)]),
        (["--end=5"], [(2, False), (4, False), (8, True)]),
    ]:
        assert track_clip("--boxes=job.xml", "--backward", "--out=a.xml", *flags)[0] == 0
        assert read_keyframes("a.xml") == expected
    write_xml("empty.xml", job, "")
    assert track_clip("--boxes=empty.xml", FIRST_BOX, "--out=a.zip")[0] == 0
    with zipfile.ZipFile("a.zip") as archive:
        assert [line[:2] for line in archive.read("gt/gt.txt").split()] == [b"1,", b"2,", b"3,", b"4,"]
    assert [mark.frame for mark in annotation_files.read_export(Path("a.zip")).marks] == [2, 4, 6, 8]


def test_annotations_of_another_frame_size_are_rejected(track_clip):
    for keyframes in [0], [0, 5]:
        write_xml("proxy.xml", format_task("job", size=(64, 32)), format_track(keyframes))
        assert "64x32, but the input's are 128x64" in track_clip("--boxes=proxy.xml", "--out=a.csv")[2]
    with pytest.raises(InputError, match="64x32"):
        next(deeptrackjax.track(iter(make_frames()), "proxy.xml", STUB_TRACKER))
    assert not Path("a.csv").exists()


@pytest.mark.parametrize("output", ["a.csv", "a.xml", "a.zip", "a.txt"])
def test_track_read_back_keeps_confidences_and_lost_rows(track_clip, output):
    lines = [
        f"{frame},0,{','.join(map(str, get_true_box(frame)))},{1 - frame / 25},{int(frame in OUTSIDE_FRAMES)}"
        for frame in range(20)
    ]
    Path("track.csv").write_text("\n".join(["frame,id,x,y,w,h,score,lost", *lines]))
    assert track_clip("--boxes=track.csv", f"--out={output}", *["--format=mot"] * (output == "a.txt"))[0] == 0
    text = track_clip(f"--boxes={output}")[1]
    assert get_lost_frames(text) == OUTSIDE_FRAMES
    visible = [[*get_true_box(frame), 1 - frame / 25] for frame in range(20) if frame not in OUTSIDE_FRAMES]
    np.testing.assert_allclose(np.delete(parse_table(text), OUTSIDE_FRAMES, 0)[:, 3:8], visible)
    corrected_text = track_clip(f"--boxes={output}", "--correct=13,10,16,16@3", CORRECTION)[1]
    assert get_lost_frames(corrected_text) == OUTSIDE_FRAMES[:6]
    assert parse_table(corrected_text)[3, 7] == 1
