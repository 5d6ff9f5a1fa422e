"""An assumed frame rate is announced wherever times reach the user, and nowhere else."""

import warnings

import numpy as np
import pytest
import tifffile

import deeptrackjax
from tests.helpers import STUB_TRACKER

FRAMES = np.random.default_rng(0).integers(256, size=(2, 48, 64), dtype=np.uint8)
BOX = [8, 8, 16, 16]


@pytest.mark.parametrize(
    ("metadata", "flags", "message_count"),
    [
        ({}, [], 1),
        ({}, ["--format=mot", "--end=1s"], 1),
        ({}, ["--format=mot"], 0),
        ({}, ["--fps=30"], 0),
        ({"finterval": 60}, [], 0),
    ],
)
def test_command_names_an_assumed_rate(run_cli, tmp_path, metadata, flags, message_count):
    tifffile.imwrite(path := tmp_path / "a.tif", FRAMES, imagej=True, metadata={"axes": "TYX", **metadata})
    status, _, errors = run_cli("track", path, "--box=8,8,16,16", f"--tracker={STUB_TRACKER}", *flags)
    assert status == 0 and errors.count("assume 30 fps: --fps") == message_count


def test_python_warns_only_if_it_writes_the_times_of_files(write_frames, tmp_path):
    directory = write_frames(tmp_path / "frames", FRAMES)
    with warnings.catch_warnings(action="error", category=UserWarning):
        list(deeptrackjax.track(FRAMES, BOX, STUB_TRACKER, out=tmp_path / "a.csv"))
        list(deeptrackjax.track(directory, BOX, STUB_TRACKER))
    with pytest.warns(UserWarning, match="assume 30 fps"):
        list(deeptrackjax.track(directory, BOX, STUB_TRACKER, out=tmp_path / "b.csv"))
