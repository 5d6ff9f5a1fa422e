import csv
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

GRAVITY = 9.81
EVEN_TIMES = np.arange(36) / 30
UNEVEN_TIMES = np.cumsum([0, *[1 / 60] * 20, *np.random.default_rng(0).choice([1 / 60, 1 / 30, 1 / 20], 24)])


@pytest.mark.xdist_group("fast")
@pytest.mark.parametrize("times", [EVEN_TIMES, UNEVEN_TIMES])
def test_track_and_measure_recover_gravity_from_a_video(tmp_path, write_video, run_cli, times):
    milliseconds, frames = np.rint(1000 * times).astype(int), []
    for time in milliseconds / 1000:
        center = 100 * np.array([0.3 + 2 * time, 2.2 - 5.8 * time + GRAVITY * time**2 / 2])
        supersampled = Image.new("RGB", (1280, 1120), (40, 60, 50))
        ImageDraw.Draw(supersampled).circle((4 * center).tolist(), 48, (240, 140, 40))
        frames.append(np.asarray(supersampled.reduce(4)))
    video_path = write_video(tmp_path / "throw.mp4", frames, stamps=milliseconds.tolist(), preset="ultrafast")
    assert run_cli("track", video_path, "--box=18,208,24,24", f"--out={tmp_path / 'track.csv'}")[0] == 0
    assert run_cli("measure", tmp_path / "track.csv", f"--out={tmp_path}", "--scale=200:2m")[0] == 0
    with (tmp_path / "measurements.csv").open(encoding="utf-8") as file:
        accelerations = [float(row["acceleration"]) for row in csv.DictReader(file) if row["acceleration"]]
    assert len(accelerations) > 0.9 * len(times)
    np.testing.assert_allclose(accelerations, GRAVITY, 0.03)


def test_render_and_measure_do_not_import_jax(tmp_path, write_video):
    write_video(tmp_path / "in.mp4", np.zeros((2, 32, 32, 3), np.uint8))
    track_path = tmp_path / "track.csv"
    track_path.write_text("frame,time,x,y,w,h,lost\n0,0,1,2,8,8,0\n1,0.04,2,2,8,8,0")
    commands = [
        ["render", str(tmp_path / "in.mp4"), str(track_path), f"--out={tmp_path / 'out.mp4'}"],
        ["measure", str(track_path), f"--out={tmp_path}"],
    ]
    script = f"""
import sys
from deeptrackjax.cli import main
for arguments in {commands}:
    main.main(arguments)
print("jax" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("False\n")
    assert (tmp_path / "out.mp4").exists() and (tmp_path / "speed.png").exists()
