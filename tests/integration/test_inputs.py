"""What reading an input depends on, and which inputs the experiments depend on."""

import subprocess
import sys

from deeptrackjax.io import otb
from experiments import deeptrack_paper, dlt_paper
from tests.helpers import STUB_TRACKER


def test_tracking_jpegs_needs_neither_pyav_nor_imagecodecs(tmp_path, scene, write_frames):
    frames, ground_truth = scene
    directory = write_frames(tmp_path / "frames", frames[:3], "{}.jpg")
    script = (
        "import sys; sys.modules.update(av=None, imagecodecs=None);"
        "from deeptrackjax.cli import main; main.run()"
    )
    box, output_path = ",".join(map(str, ground_truth[0])), tmp_path / "boxes.csv"
    arguments = ["track", directory, f"--box={box}", f"--tracker={STUB_TRACKER}", f"--out={output_path}"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert len(output_path.read_text().splitlines()) == 1 + 3


def test_default_download_is_what_the_experiments_use():
    assert set(otb.PAPER_SEQUENCES) == {*deeptrack_paper.SEQUENCES, *dlt_paper.SEQUENCES}
