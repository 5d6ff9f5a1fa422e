import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clip import CORRECTION, FIRST_BOX, SECOND_BOX, read_files
from tests.helpers import STUB_TRACKER


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_killed_process_resumes(track_clip):
    flags = FIRST_BOX, SECOND_BOX, CORRECTION, "--backward"
    script = (
        "import os; from deeptrackjax.tracking import writer as w; from deeptrackjax.cli import main\n"
        "w.CHECKPOINT_INTERVAL_SECONDS = 0; w.MAX_CHECKPOINT_OVERHEAD = 1e9; sync, calls = os.fsync, []\n"
        "os.fsync = lambda file: os.kill(os.getpid(), 9) if len(calls) > 25 else calls.append(sync(file))\n"
        "main.run()"
    )
    arguments = "track", "clip", f"--tracker={STUB_TRACKER}", "--fps=10", "--out=a.csv", *flags
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -signal.SIGKILL
    assert "resuming after frame" in track_clip(*flags, "--out=a.csv", "--resume")[2]
    assert Path("a.csv").read_text() == track_clip(*flags)[1] and set(read_files()) == {
        "a.csv",
        ".a.csv.resume",
        ".a.csv.video.json",
        ".deeptrackjax-outputs",
    }
