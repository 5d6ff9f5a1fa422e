"""When `evaluate` reuses a stored run. Tracking is replaced by a fake, so no tracker is compiled."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from deeptrackjax.evaluation import runner, scoring
from deeptrackjax.evaluation.trials import TrialResult
from deeptrackjax.io import datasets
from tests.helpers import ROOT

LOSS_SOURCE = """
import functools
import jax.numpy as jnp
import loss_helper

def power_loss(score, overlap, power):
    return (score - loss_helper.make_label(overlap) * jnp.asarray(loss_helper.TABLE)[5000]) ** power

loss = functools.partial(power_loss, power=2)
"""
HELPER_SOURCE = """
import numpy as np

TABLE = np.ones(10000, np.float32)
TABLE[5000] = 0.5

def make_label(overlap):
    return overlap**3
"""
REAL_RUN_JOBS = runner.run_jobs


def return_ground_truth(jobs):
    return enumerate(TrialResult(job.sequence.ground_truth, *np.ones((2, 12)), np.zeros(12)) for job in jobs)


def edit_file(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.fixture
def run_evaluate(run_cli, dataset, tmp_path, monkeypatch):
    """Returns a function that runs `evaluate` and returns its error message, which is empty on success."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(runner, "run_jobs", return_ground_truth)
    Path("loss.py").write_text(LOSS_SOURCE)
    Path("loss_helper.py").write_text(HELPER_SOURCE)

    def run_command(*flags, dataset=dataset):
        sys.modules.pop("loss_helper", None)  # A new process would import it again.
        status, _, errors = run_cli("evaluate", dataset, "--out=results", *flags)
        return errors if status else ""

    return run_command


def test_resume_computes_only_missing_results(run_evaluate):
    assert not run_evaluate()
    kept_path, deleted_path = Path("results/fast/David.txt"), Path("results/fast/Deer.txt")
    modified_time, boxes_text = kept_path.stat().st_mtime_ns, deleted_path.read_text()
    deleted_path.unlink()
    assert not run_evaluate("--seeds=2")
    assert deleted_path.read_text() == Path("results/fast/seed1/Deer.txt").read_text() == boxes_text
    assert kept_path.stat().st_mtime_ns == modified_time


def test_settings_file_records_the_versions_and_identity(run_evaluate):
    assert not run_evaluate("--steps=3")
    record = json.loads(Path("results/fast/settings.json").read_text())
    assert record.keys() == {
        *("format_version", "version", "tracker", "loss", "weights", "settings", "per_sequence", "libraries"),
        *("code_sha256", "loss_sha256", "weights_sha256", "cues_sha256", "tracker_sha256"),
    }
    assert (record["format_version"], record["tracker"], record["settings"]["steps"]) == (1, "fast", 3)


def test_resume_rejects_changed_or_unknown_settings(run_evaluate):
    assert not run_evaluate()
    assert "holds results with steps=2, not 9" in run_evaluate("--steps=9")
    Path("results/fast/settings.json").write_text("[1]")
    assert "holds results with unknown settings" in run_evaluate()
    Path("results/fast/settings.json").unlink()
    assert "holds results with unknown settings" in run_evaluate()


def test_run_name_must_be_a_directory_name(run_evaluate):
    assert "plain directory name" in run_evaluate("--name=../up")


def test_resume_rejects_changed_frames_or_initial_box(run_evaluate, dataset):
    copy = shutil.copytree(dataset, Path("copy"))
    assert not run_evaluate() and not run_evaluate(dataset=copy)
    shutil.copy(copy / "Deer/img/0001.png", copy / "Deer/img/0007.png")
    assert "Deer.txt is not known to come from" in run_evaluate(dataset=copy)
    path = copy / "David/groundtruth_rect.txt"
    path.write_text("\n".join(["9,9,30,30", *path.read_text().splitlines()[1:]]))
    assert "David.txt is not known to come from" in run_evaluate("--sequences=David", dataset=copy)


def test_results_of_an_earlier_release_are_scored_but_not_extended(run_evaluate, dataset):
    assert not run_evaluate()
    record = json.loads((path := Path("results/fast/settings.json")).read_text())
    old_keys = "format_version", "version", "tracker", "loss", "weights", "settings", "per_sequence"
    path.write_text(json.dumps({key: record[key] for key in old_keys}))
    shutil.rmtree("results/fast/inputs")
    assert "holds results with different code" in run_evaluate()
    (scores,) = scoring.score_runs(Path("results"), datasets.find_sequences(dataset))
    assert scores.compute_metric("success50").tolist() == [[1], [1]]


@pytest.mark.parametrize(
    "edit",
    [("loss.py", "power=2", "power=4"), ("loss_helper.py", "**3", "**2"), ("loss_helper.py", "0.5", "0.6")],
)
def test_resume_rejects_a_changed_loss_but_not_a_comment(run_evaluate, edit):
    assert not run_evaluate("--loss=loss.py:loss", "--sequences=Deer")
    edit_file("loss.py", "def ", "# A comment.\ndef ")
    assert not run_evaluate("--loss=loss.py:loss")
    edit_file(*edit)
    assert "holds results with different loss" in run_evaluate("--loss=loss.py:loss")


@pytest.mark.parametrize(
    ("tracker", "cue"),
    [("fast", "lambda _, patch: patch.colour[:, ::2, ::2] / 2"), ("deeptrack", "lambda rgb: rgb[0] / 2")],
)
def test_resume_rejects_a_changed_cue_but_not_a_comment(run_evaluate, tracker, cue):
    flags = f"--tracker={tracker}", "--cues=cue.py:cue"
    Path("cue.py").write_text(f"cue = {cue}")
    assert not run_evaluate(*flags, "--sequences=Deer")
    edit_file("cue.py", "cue =", "# A comment.\ncue =")
    assert not run_evaluate(*flags)
    edit_file("cue.py", "/ 2", "/ 3")
    assert "holds results with different cues" in run_evaluate(*flags)


def test_resume_rejects_a_changed_user_tracker(run_evaluate):
    shutil.copy(ROOT / "examples" / "own_tracker.py", "mine.py")
    assert not run_evaluate("--tracker=mine.py:tracker")
    edit_file("mine.py", "1e-8", "1e-7")
    assert "holds results with different tracker" in run_evaluate("--tracker=mine.py:tracker")


def test_worker_rejects_a_loss_that_changed_after_the_command_started(run_evaluate, monkeypatch):
    def edit_and_run_jobs(jobs):
        edit_file("loss.py", "power=2", "power=6")
        monkeypatch.setattr(runner, "_recent_trackers", {})  # As in another process.
        return REAL_RUN_JOBS(jobs)

    monkeypatch.setattr(runner, "run_jobs", edit_and_run_jobs)
    assert "a worker's tracker differs from the command's (different loss)" in run_evaluate(
        "--loss=loss.py:loss"
    )


def test_only_commands_with_the_same_identity_share_a_directory(run_evaluate, monkeypatch):
    concurrent_errors = []

    def raise_interrupt(jobs):
        raise KeyboardInterrupt

    def run_concurrent_commands(jobs):
        monkeypatch.setattr(runner, "run_jobs", return_ground_truth)
        concurrent_errors.extend([run_evaluate("--steps=9"), run_evaluate("--sequences=David")])
        return return_ground_truth(jobs)

    monkeypatch.setattr(runner, "run_jobs", raise_interrupt)
    assert "interrupted" in run_evaluate("--steps=5")
    Path("results/fast/.killed.running").touch()  # As a killed command leaves it: present, but not locked.
    monkeypatch.setattr(runner, "run_jobs", run_concurrent_commands)
    assert not run_evaluate("--sequences=Deer")
    assert "is in use by another command with steps=2, not 9" in concurrent_errors[0]
    assert not concurrent_errors[1]


def test_unrelated_settings_file_is_kept(run_evaluate):
    Path("results/editor").mkdir(parents=True)
    (path := Path("results/editor/settings.json")).write_text("{}")
    assert "not an earlier run's output" in run_evaluate("--name=editor")
    assert path.read_text() == "{}"
