"""The scripts in examples/ and the code in the docs run as written."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

from deeptrackjax.evaluation.scenes import Scene
from tests.helpers import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(capsys):
    """Runs an example, and returns the numbers that it prints, by label."""

    def run_script(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
        return {label: float(number) for label, number in lines}

    return run_script


@pytest.mark.xdist_group("fast")
def test_python_blocks_in_docs_run(tmp_path, monkeypatch, write_video):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "video.mp4", [frame.pixels for frame in Scene(32, (320, 240)).read_frames()])
    namespace = {}
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(block, namespace)
    assert namespace["estimates"].box.shape == (30, 4) and list(namespace["targets"].states) == [0]


def test_help_does_not_import_jax():
    script = (
        "import atexit, sys; from deeptrackjax.cli import main;"
        "atexit.register(lambda: print('jax' in sys.modules)); main.main(['track', '--help'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")


def test_autoencoder_example_learns_sparse_code(run_example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_example("autoencoder.py")
    assert printed["last error"] < printed["first error"] / 5
    assert printed["mean activity"] == pytest.approx(0.1, abs=0.05)
    assert (tmp_path / "bars_encoder.safetensors").exists()


def test_tracker_example_follows_pan(run_example):
    assert run_example("own_tracker.py")["pixels off in the last frame"] < 2


def test_loss_example_trains_deeptrack(run_example):
    assert run_example("own_loss.py")["pixels off in the last frame"] < 4


def test_color_cue_example_tracks_target_invisible_in_gray(run_example):
    assert run_example("colour_cue.py")["centre error in the last frame, in pixels"] < 8
    frames, boxes = runpy.run_path(str(EXAMPLES / "colour_cue.py"))["make_camouflaged_square"]()
    x, y, width, height = boxes[0]
    luma = frames[0] @ np.array([0.299, 0.587, 0.114])
    assert abs(luma[y : y + height, x : x + width].mean() - luma[:y].mean()) < 1
