"""A blur accepts the video that was tracked and copies of it, and rejects any other."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from deeptrackjax import read_track
from deeptrackjax.io.annotations import video_metadata
from tests.clip import FIRST_BOX, make_frames

BLUR_FLAGS = "--effect=blur", "--out=blurred.mp4"
pytest.importorskip("av")


@pytest.fixture(autouse=True)
def _write_track(track_clip):
    assert track_clip(FIRST_BOX, "--end=8", "--out=track.csv")[0] == 0


def test_compressed_and_graded_copy_is_accepted(run_cli, write_video):
    frames = np.uint8(make_frames()[..., None] * [0.9, 0.8, 0.7] + 20)
    write_video(Path("copy.mp4"), frames, stamps=range(0, 2000, 100), crf="32")
    status, _, errors = run_cli("render", "copy.mp4", "track.csv", *BLUR_FLAGS)
    assert status == 0 and "no metadata" not in errors, errors


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (make_frames().repeat(2, 1).repeat(2, 2), "is 256x128, but the track belongs to a video of 128x64"),
        (make_frames()[:, :, ::-1], "frame 0 of the input differs"),
        (make_frames()[[0] * 20], "of the input differs"),
    ],
)
@pytest.mark.parametrize("track_name", ["track.csv", "saved_as.csv"])
def test_another_video_is_rejected(assert_cli_error, write_frames, frames, message, track_name):
    shutil.copy("track.csv", "saved_as.csv")
    assert_cli_error(message, "render", write_frames(Path("other"), frames), track_name, *BLUR_FLAGS)
    assert not Path("blurred.mp4").exists()


def test_track_is_rejected_as_the_boxes_of_a_larger_copy(track_clip, write_frames):
    write_frames(Path("large"), make_frames().repeat(2, 1).repeat(2, 2))
    status, _, errors = track_clip("--boxes=track.csv", inputs=["large"])
    assert status == 1 and "128x64, but the input's are 256x128" in errors


def test_blurred_copy_can_be_cropped_with_the_same_track(run_cli):
    assert run_cli("render", "clip", "track.csv", *BLUR_FLAGS, "--lost=frame")[0] == 0
    assert run_cli("render", "blurred.mp4", "track.csv", "--effect=crop", "--out=crop.mp4")[0] == 0


def test_metadata_does_not_apply_to_a_track_that_replaced_its_own():
    rows = read_track("track.csv")
    assert video_metadata.read_metadata("track.csv", rows).path == Path("clip").resolve()
    rows["x"] *= 2
    assert video_metadata.read_metadata("track.csv", rows) is None
