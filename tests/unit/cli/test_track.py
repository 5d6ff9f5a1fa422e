"""The inputs, outputs and errors of `track` and `demo`, on the stub tracker."""

import os
import shutil
import sys

import numpy as np
import pytest
import tifffile

import deeptrackjax
from deeptrackjax.core import boxes
from deeptrackjax.io.video import sources
from deeptrackjax.tracking import registry
from deeptrackjax.tracking.targets import Targets
from tests.helpers import STUB_TRACKER

requires_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def format_box_flag(box):
    return "--box=" + ",".join(f"{value:g}" for value in box)


def parse_rows(text):
    return np.loadtxt(text.splitlines(), delimiter=",", skiprows=1, ndmin=2)


def count_frames(path):
    return sum(1 for _ in sources.open_source(str(path)).read_frames())


@pytest.fixture
def frame_directory(dataset):
    return dataset / "Deer" / "img"


@pytest.fixture
def box_flag(scene):
    return format_box_flag(scene[1][0])


@pytest.fixture
def run_track(run_cli):
    return lambda *arguments: run_cli("track", f"--tracker={STUB_TRACKER}", *arguments)


@pytest.fixture
def assert_track_error(assert_cli_error):
    return lambda message, *arguments: assert_cli_error(
        message, "track", f"--tracker={STUB_TRACKER}", *arguments
    )


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Changes the working directory, without reloading and recompiling the stub tracker there."""
    spec = registry.find_spec(STUB_TRACKER)
    monkeypatch.setattr(registry, "find_spec", lambda _: spec)
    monkeypatch.chdir(tmp_path)


def test_rows_match_python_api(run_track, frame_directory, box_flag, scene):
    status, output, errors = run_track(frame_directory, box_flag, "--fps=10")
    assert status == 0 and "tracking with template on" in errors
    assert output.startswith("frame,time,id,x,y,w,h,confidence,lost\n0,0.000000,0,")
    rows, estimates = parse_rows(output), deeptrackjax.track(scene[0], scene[1][0], STUB_TRACKER)
    np.testing.assert_allclose(rows[:, :2], np.outer(range(12), [1, 0.1]))
    np.testing.assert_allclose(rows[:, 3:7], [estimate.box for estimate in estimates], atol=0.006)


def test_frame_range_with_late_boxes_correction_and_backward_pass(run_track, frame_directory, scene):
    ground_truth = scene[1]
    box_flags = f"{format_box_flag(ground_truth[5])}@5", f"{format_box_flag(ground_truth[7])}@0.7s"
    flags = *box_flags, "--correct=1:100,20,30,30@9", "--fps=10", "--start=2"
    rows = parse_rows(run_track(frame_directory, *flags, "--end=1s")[1])
    assert [rows[rows[:, 2] == id, 0].tolist() for id in (0, 1)] == [[5, 6, 7, 8, 9, 10], [7, 8, 9, 10]]
    assert rows[-3, 3:7].tolist() == [100, 20, 30, 30] and rows[-1, 5:7].tolist() == [30, 30]

    rows = parse_rows(run_track(frame_directory, *flags, "--end=10", "--backward")[1])
    assert rows[:, [0, 2]].tolist() == [[frame, id] for frame in range(2, 11) for id in (0, 1)]
    assert boxes.overlap(rows[:12, 3:7], ground_truth[2:8].repeat(2, axis=0)).min() > 0.7


def test_box_file_input_and_mot_output(run_track, frame_directory, tmp_path):
    (tmp_path / "boxes.csv").write_text("x;y;w;h\r\n10,5;20;30;40\r\n")
    output = run_track(frame_directory, f"--boxes={tmp_path}/boxes.csv", "--format=mot", "--end=0")[1]
    assert output == "1,1,11.50,21.00,30.00,40.00,1.0000,1,1,-1\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--box=1,2,0,4"], "no area"),
        (["--box=1,2,nan,4"], "must be finite"),
        (["--box=1,2,3"], "four numbers"),
        (["--boxes=a.csv", "--boxes=b.csv"], "merge the files into one"),
        (["--box=0.1,0.1,0.3,0.3"], "not fractions"),
        (["--box=300,20,340,60"], "outside the 200x140 frame; if these are two corners, give 300,20,40,40"),
        (["--box=1,2,30,40@99"], "no frame 99"),
        (["--box=1,2,30,40", "--box=900,2,30,40@5"], "wholly outside"),
        (["--box=1,2,30,40", "--particles=5"], "unknown flag or setting --particles"),
        (["--box=1,2,30,40", "--rate=7"], "rate must be at most 1"),
        (["--box=1,2,30,40", "--loss=hinge"], "give plain"),
        (["--box=1,2,30,40", "--start=soon"], "frame number"),
        (["--box=1,2,30,40", "--start=5", "--end=4"], "--end=4 comes before the start"),
        (["--box=1,2,30,40@2", "--start=5"], "before the start at frame 5"),
        (["--box=1,2,30,40@5", "--end=4"], "after --end=4"),
        (["--box=1,2,30,40", "--correct=1,2,30,40"], "--correct must be X,Y,W,H@WHEN"),
        (["--box=1,2,30,40", "--correct=3:1,2,30,40@5"], "one of the ids [0]"),
        (["--box=1,2,30,40", "--render=no/such/a.mp4"], "cannot write no/such/a.mp4"),
    ],
)
def test_invalid_flags_keep_earlier_output(assert_track_error, frame_directory, tmp_path, flags, message):
    (tmp_path / "out.csv").write_text("earlier")
    assert_track_error(message, frame_directory, f"--out={tmp_path}/out.csv", *flags)
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_unknown_tracker_and_resume_without_output_are_rejected(
    assert_cli_error, assert_track_error, frame_directory, box_flag
):
    assert_cli_error("the trackers are fast", "track", frame_directory, box_flag, "--tracker=kcf")
    assert_track_error("--resume needs the --out", frame_directory, box_flag, "--out=-", "--resume")


def test_unreadable_inputs_are_rejected(assert_track_error, tmp_path, box_flag):
    pytest.importorskip("av")
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "junk.mp4").write_bytes(bytes(range(256)) * 9)
    (tmp_path / "notes.txt").write_text("words\n" * 999)
    for name, message in {
        "missing.mp4": "no such file",
        "empty.mp4": "is empty",
        "junk.mp4": "cannot read",
        "notes.txt": "video",
        "": "no images",
    }.items():
        assert_track_error(message, tmp_path / name, box_flag)


def test_outputs_may_not_overwrite_inputs(
    assert_track_error, tmp_path, box_flag, write_video, scene, frame_directory
):
    video = write_video(tmp_path / "a.mp4", scene[0])
    (tmp_path / "link.mp4").symlink_to(video)
    assert_track_error("would overwrite", video, box_flag, f"--render={tmp_path}/link.mp4")
    assert_track_error("would overwrite", frame_directory, box_flag, f"--out={frame_directory}/0001.png")


def test_unknown_video_suffix_is_rejected(assert_track_error, frame_directory, box_flag, tmp_path):
    pytest.importorskip("av")
    assert_track_error("must end in .mp4", frame_directory, box_flag, f"--render={tmp_path}/a.xyz")


@pytest.mark.parametrize("name", ["a.json", "a.XLSX", "a.csv.gz", "a.parquet", "a.tsv", "a.mp4"])
def test_suffix_of_another_format_is_rejected(assert_track_error, frame_directory, box_flag, tmp_path, name):
    assert_track_error("end the name in .csv or .txt", frame_directory, box_flag, f"--out={tmp_path / name}")
    assert not (tmp_path / name).exists()


def test_encoder_failure_keeps_earlier_outputs(run_track, frame_directory, box_flag, tmp_path, monkeypatch):
    pytest.importorskip("av")
    from deeptrackjax.io.video import encoding

    monkeypatch.setitem(encoding.CODECS, ".mp4", ("libx264", {"preset": "invalid"}))
    track_path, video_path = tmp_path / "a.csv", tmp_path / "a.mp4"
    for path in track_path, video_path:
        path.write_text("earlier")
    status, _, errors = run_track(frame_directory, box_flag, f"--out={track_path}", f"--render={video_path}")
    assert status == 1 and f"error: cannot write {video_path}" in errors
    assert track_path.read_text() == video_path.read_text() == "earlier"


@pytest.mark.parametrize(
    ("frame_number", "message", "first_column"),
    [
        (1, "interrupted", ["earlier"]),
        (4, "interrupted; stopped after frame 3 (0.10 s); add --resume to continue", ["frame", *"0123"]),
    ],
)
def test_interrupt_replaces_output_only_after_first_step(
    run_track, frame_directory, box_flag, tmp_path, monkeypatch, frame_number, message, first_column
):
    def step(targets, frame, number):
        if number == frame_number:
            raise KeyboardInterrupt
        return original_step(targets, frame, number)

    original_step, path = Targets.step, tmp_path / "a.csv"
    monkeypatch.setattr(Targets, "step", step)
    path.write_text("earlier")
    status, _, errors = run_track(frame_directory, box_flag, f"--out={path}")
    assert status == 130 and errors.endswith(f"deeptrackjax: {message}\n")
    assert [line.split(",")[0] for line in path.read_text().splitlines()] == first_column


def test_low_contrast_tiff_channel(run_track, assert_track_error, box_flag, scene, tmp_path, frame_directory):
    channel, path = 29500 + scene[0][..., 1].astype(np.uint16) // 2, tmp_path / "a.tif"
    tifffile.imwrite(path, np.stack([channel[::-1], channel], 1), imagej=True, metadata={"axes": "TCYX"})
    assert_track_error("has 2 channels", path, box_flag)
    assert_track_error("TIFF", frame_directory, box_flag, "--channel=1")
    rows = parse_rows(run_track(path, box_flag, "--channel=1")[1])
    assert boxes.overlap(rows[:, 3:7], scene[1]).min() > 0.7


def test_damaged_video_is_tracked_to_its_end(run_track, box_flag, scene, tmp_path, write_video):
    av = pytest.importorskip("av")
    path = write_video(tmp_path / "a.mp4", scene[0], g="1")
    with av.open(path) as container:
        packet = list(container.demux())[4]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    status, output, errors = run_track(path, box_flag)
    assert status == 0 and "frame 4 is missing, from 0.160 s until 0.200 s" in errors
    np.testing.assert_allclose(parse_rows(output)[:, :2], np.outer(np.delete(range(12), 4), [1, 0.04]))
    status, _, errors = run_track(path, box_flag, f"{box_flag}@4", f"{box_flag}@8")
    assert status == 1 and "error: frame 4 " in errors


def test_fps_sets_times_of_raw_stream(run_track, box_flag, scene, tmp_path, write_video):
    output = run_track(write_video(tmp_path / "a.h264", scene[0]), box_flag, "--fps=90", "--end=3")[1]
    np.testing.assert_allclose(parse_rows(output)[:, 1], np.arange(4) / 90, atol=1e-6)


@requires_dev_full
def test_full_disk_is_reported_for_rows(run_track, frame_directory, box_flag):
    status, _, errors = run_track(frame_directory, box_flag, "--out=/dev/full")
    assert status == 1 and errors.endswith("error: /dev/full: No space left on device\n")


@requires_dev_full
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_full_disk_is_reported_for_video(run_track, frame_directory, box_flag, tmp_path, name):
    pytest.importorskip("av")
    (tmp_path / name).symlink_to("/dev/full")
    status, _, errors = run_track(frame_directory, box_flag, f"--render={tmp_path / name}")
    assert status == 1 and "No space left on device" in errors


def test_corrupt_frame_leaves_valid_outputs(run_track, frame_directory, box_flag, tmp_path):
    pytest.importorskip("av")
    source, track_path, video_path = tmp_path / "in", tmp_path / "a.csv", tmp_path / "a.mp4"
    (shutil.copytree(frame_directory, source) / "0008.png").write_bytes(b"corrupt")
    status, _, errors = run_track(source, box_flag, f"--out={track_path}", f"--render={video_path}")
    assert status == 1 and "0008.png" in errors and "stopped after frame 6" in errors
    assert len(parse_rows(track_path.read_text())) == count_frames(video_path) == 7


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_missing_box_without_display_saves_grid(
    assert_track_error, frame_directory, tmp_path, in_tmp_path, monkeypatch
):
    monkeypatch.delenv("DISPLAY", raising=False)
    assert_track_error("read the box from img-grid.png", frame_directory)
    assert (tmp_path / "img-grid.png").exists()


def test_demo_writes_rows_and_keeps_existing_video(run_cli, tmp_path, in_tmp_path):
    pytest.importorskip("av")
    (tmp_path / "demo.mp4").write_text("earlier")
    status, output, _ = run_cli("demo", f"--tracker={STUB_TRACKER}", "--frames=5", "--out=a.csv")
    assert status == 0 and output.endswith("the video is demo1.mp4\n")
    assert count_frames(tmp_path / "demo1.mp4") == len(parse_rows((tmp_path / "a.csv").read_text())) == 5
    assert (tmp_path / "demo.mp4").read_text() == "earlier"
