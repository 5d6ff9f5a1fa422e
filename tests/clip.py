"""A generated clip with a cut, and a fixture that runs `track` on it with the stub tracker."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import STUB_TRACKER

FRAME_COUNT, CUT_FRAME = 20, 10
FIRST_BOX, SECOND_BOX, CORRECTION = "--box=10,10,16,16", "--box=10,40,16,16@3", "--correct=0:87,10,16,16@17"


def get_true_box(number):
    return [10 + number + 60 * (number >= CUT_FRAME), 10, 16, 16]


def make_frames():
    """Returns two patterns on a plain background. The upper one jumps at the cut."""
    patterns = (
        np.random.default_rng(0).integers(256, size=(2, 4, 4), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    )
    frames = np.full((FRAME_COUNT, 64, 128), 128, np.uint8)
    for number, frame in enumerate(frames):
        x = get_true_box(number)[0]
        frame[10:26, x : x + 16], frame[40:56, 7 + number : 23 + number] = patterns
    return frames


@pytest.fixture
def track_clip(run_cli, write_frames, tmp_path_factory, monkeypatch):
    """Runs `track` in a directory that holds the frames as `clip`."""
    directory = tmp_path_factory.getbasetemp() / "jobs"  # A user's tracker is compiled once per directory.
    shutil.rmtree(directory, ignore_errors=True)
    write_frames(directory / "clip", make_frames())
    monkeypatch.chdir(directory)
    return lambda *flags, inputs=("clip",): run_cli(
        "track", *inputs, f"--tracker={STUB_TRACKER}", "--fps=10", *flags
    )


def parse_table(text):
    return np.loadtxt(text.splitlines(), delimiter=",", skiprows=1)


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def write_pgm_frames(directory):
    """Writes the clip uncompressed, so that its hash does not depend on an encoder's version."""
    directory.mkdir()
    for number, frame in enumerate(make_frames()):
        (directory / f"{number}.pgm").write_bytes(b"P5 128 64 255\n" + frame.tobytes())
