import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.io.annotations import annotation_files, bounded_reads
from tests.unit.annotations.exports import format_task, format_track, write_archive, write_xml


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_keys(path, source_name="", image_stems=()):
    marks = annotation_files.read_export(Path(path), source_name, image_stems).marks
    return [(mark.frame, mark.id, mark.lost) for mark in marks]


def format_mot_rows(positions, xs, id=1):
    return "".join(f"{n},{id},{x:.2f},10,16,16,1,1,1.0\r\n" for n, x in zip(positions, xs, strict=True))


def test_project_export_gives_the_task_that_is_named_like_the_input():
    tasks = [
        format_task(id=1, source="a.mp4", subset="test"),
        format_task(id=2, source="b.mp4", subset="train", start=4, stop=10, step=3),
        format_task(id=3, source="c.mp4", subset="train", start=2),
    ]
    tracks = [
        format_track([frame], attributes=f'id="{id}" label="a" task_id="{id}"', frame_offset=offset)
        for id, frame, offset in [(1, 1, 0), (2, 7, 0), (3, 5, 13)]
    ]
    path = write_xml("a.xml", f"<project><tasks>{''.join(tasks)}</tasks></project>", "".join(tracks))
    keys = [read_keys(path, name) for name in ("a.mp4", "videos/b.mp4", "c.mkv")]
    assert keys == [[(1, 1, False)], [(7, 2, False)], [(5, 3, False)]]
    for name in "d.mp4", "":
        with pytest.raises(InputError, match="project of 3 tasks .'a.mp4', 'b.mp4', 'c.mp4'., of which 0"):
            read_keys(path, name)


@pytest.mark.parametrize(
    ("metadata", "tracks", "message"),
    [
        (format_task(step=2), format_track([3]), "keyframe on frame 3, which is not in its job"),
        (format_task(start=5, stop=4), format_track([5]), "select no frames"),
        (format_task(size=("a", 1)), format_track([5]), "invalid number"),
        ("", format_track([0]) + f"<meta>{format_task()}</meta>", "meta element before"),
        (format_task(), "<image/>", "no box tracks"),
        (format_task(), "<track><polygon/></track>", "no box tracks"),
    ],
)
def test_inconsistent_xml_is_rejected(metadata, tracks, message):
    with pytest.raises(InputError, match=message):
        read_keys(write_xml("a.xml", metadata, tracks))


def test_mot_export_gives_only_keyframes_and_ends():
    # The change of velocity at position 101 is smaller than the rounding of the boxes.
    xs = np.interp(range(1, 301), [1, 31, 101, 201], [10, 47.77, 60.13, 78.3])
    rows = format_mot_rows(range(1, 301), xs) + format_mot_rows(range(311, 321), np.linspace(5, 9, 10))
    keys = read_keys(write_archive("a.zip", {"gt/gt.txt": rows}))
    assert [frame for frame, _, lost in keys if lost] == [300, 320]
    np.testing.assert_allclose(
        [frame for frame, _, lost in keys if not lost], [0, 30, 100, 200, 310, 319], atol=1
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (format_mot_rows([1, 9], [5, 6], 0) + format_mot_rows([3], [5], 1), [(0, 0), (8, 0), (2, 1)]),
        (format_mot_rows([1, 2, 9], [5, 6, 7], 2), [(0, 1), (1, 1), (8, 1)]),
        (format_mot_rows([1, 1], [5, 6], -1) + "2,1,5,5,9,9,0,1,1", [(0, None), (0, None)]),
    ],
)
def test_isolated_mot_rows_are_keyframes(rows, expected):
    assert read_keys(write_archive("a.zip", {"gt/gt.txt": rows})) == [(*key, False) for key in expected]


def test_images_of_a_mot_export_give_its_frames():
    numbers = [100, 105, 115, 120, 125]  # Frame 110 is deleted.
    members = {f"img1/frame_{number:06}.PNG": "" for number in numbers}
    path = write_archive("a.zip", members | {"gt/gt.txt": format_mot_rows([1, 2, 3, 4], numbers[:4])})
    assert read_keys(path) == [(100, 0, False), (120, 0, False), (125, 0, True)]
    members = {"img1/7.png": "", "img1/9.png": "", "gt/gt.txt": format_mot_rows([9], [5])}
    assert read_keys(write_archive("b.zip", members), image_stems=["5", "7", "9"]) == [(2, 0, False)]


def test_assumed_frames_of_a_mot_export_are_reported():
    path = write_archive("a.zip", {"gt/gt.txt": format_mot_rows([1, 2, 3], [5, 6, 7])})
    with pytest.raises(InputError, match="does not record its job's frames.*before the start"):
        annotation_files.read_annotations(path, None, "", start_frame=2)
    with pytest.warns(UserWarning, match="read from frame 0"):
        annotation_files.read_annotations(path, None, "")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "bb">]><annotations>&b;</annotations>', "DOCTYPE"),
        ("a.xml", "<annotations>" + "<a>" * 40, "32 levels"),
        ("a.xml", "<annotations>" + "<a/>" * 3000, "2,000 elements"),
        ("a.xml", "<annotations>" + "".join(f"<a{n}/>" for n in range(1001)), "1,000 names"),
        ("a.xml", '<annotations a="' + "a" * 10_000, "in one tag"),
        ("a.xml", "<annotations>" + format_track(range(30)), "20 keyframes"),
        ("a.xml", "<annotations>" + " " * 2**21, "1 MiB"),
        ("a.xml", '<?xml version="1.0" encoding="unknown"?><annotations/>', "not valid XML"),
        ("gt.txt", "1,1,5,5,9,9,1,1,1,-1" + "\n" * 101, "100 lines"),
        ("gt.txt", "1,1,5,5,9,9,1,1,1,-1\n" + "1," * 2**15, "65,536 characters"),
        ("gt.txt", "1,1,5,5,9,9,1,1,1,-1\n" * 2, "two boxes with one id on frame 1"),
        ("gt.txt", "".join(f"{n},1,5,5,9,9,0.5,1,1,-1\n" for n in range(1, 30)), "20 keyframes"),
        ("gt.txt", "0,1,5,5,9,9,1,1,1,-1", "counted from 1"),
    ],
    ids=lambda value: value[:16],
)
def test_limits_apply_to_files_and_archives(monkeypatch, name, text, message):
    limits = {"MAX_FILE_BYTES": 2**20, "MAX_XML_ELEMENTS": 2000, "MAX_XML_TAG_BYTES": 9000, "MAX_LINES": 100}
    for limit_name, value in limits.items():
        monkeypatch.setattr(bounded_reads, limit_name, value)
    monkeypatch.setattr(bounded_reads, "MAX_KEYFRAMES", 20)
    Path(name).write_text(text)
    for path in Path(name), write_archive("a.zip", {name: text}, zipfile.ZIP_STORED):
        with pytest.raises(InputError, match=message):
            annotation_files.read_annotations(path, None, "")


def test_highly_compressed_members_are_rejected_before_parsing():
    members = {"a.xml": "<annotations>" + "<a/>" * 10**5}
    for method, message in (zipfile.ZIP_DEFLATED, "compression ratio"), (zipfile.ZIP_BZIP2, "than Deflate"):
        with pytest.raises(InputError, match=message):
            read_keys(write_archive("a.zip", members, method))


def test_interpolated_boxes_are_not_kept_in_memory(monkeypatch):
    monkeypatch.setattr(bounded_reads, "XML_CHUNK_BYTES", 2**14)
    path = write_xml("a.xml", "", format_track([0], interpolated=range(1, 5000)))
    tracemalloc.start()
    keys = read_keys(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert keys == [(0, 0, False)] and peak_bytes < path.stat().st_size / 2
