"""`tune`. Tracking is replaced by a fake whose error depends on the setting `rate`, and on noise."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import InputError
from deeptrackjax.core import hashing
from deeptrackjax.evaluation import plots, runner, search_space, tuning, tuning_report
from deeptrackjax.evaluation.scenes import write_scenes
from deeptrackjax.evaluation.trials import TrialResult
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io.datasets import Sequence

pytestmark = pytest.mark.xdist_group("commands")

LOSS_SOURCE = "def pull(score, overlap, scale=1.0): return scale**0.5 * (score - overlap) ** 2"
BEST_RATE, DIVERGING_RATE = 0.1, 2
RATE_SPACE = {"rate": (0.01, 1, "log")}


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    write_scenes(root := tmp_path_factory.mktemp("scenes"), 10, 4)
    return root


@pytest.fixture
def completed_jobs(replace_tracking):
    """Installs the fake, and lists its jobs. Any change to the tracker draws new noise."""

    def run_job(job):
        if (rate := job.run.resolve_spec().config.rate) >= DIVERGING_RATE:
            return InputError("the loss became NaN")
        seeds = job.trial.seed_offset, int(hashing.hash_json(job.run.resolve_spec().config.as_dict()), 16)
        error = abs(np.log(rate / BEST_RATE)) / 8 + np.random.default_rng(seeds).uniform(0, 0.1)
        ground_truth = job.sequence.ground_truth[job.trial.start :][: job.trial.length]
        boxes = ground_truth + error * ground_truth[:, 2:3] * [1, 0, 0, 0]
        return TrialResult(boxes, *np.ones((3, len(boxes))))

    return replace_tracking(run_job)


@pytest.fixture
def run_tune(scene_directory, completed_jobs, tmp_path, monkeypatch):
    """Returns a function that calls `tune`, without figures, and empties `completed_jobs` first."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in "plot_history", "plot_parameters":
        monkeypatch.setattr(tuning_report, name, lambda *_: None)
    Path("mine.py").write_text(LOSS_SOURCE)

    def call_tune(**options):
        completed_jobs.clear()
        defaults = {"tracker": "deeptrack", "space": RATE_SPACE, "frames": 3, "trials": 5, "out": "out"}
        return deeptrackjax.tune(scene_directory, **defaults | options)

    return call_tune


def list_values(result, name="rate"):
    return [trial["values"][name] for trial in result["trials"]]


def test_command_recovers_a_badly_set_value(run_cli, scene_directory, completed_jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(plots.save_figure, "__defaults__", ((),))  # The vector formats are slow.
    flags = "--space=rate=0.01:3:log", "--space=steps=4,8", "--rate=0.9", "--trials=17", "--frames=3"
    status, summary, errors = run_cli(
        "tune", scene_directory, "--tracker=deeptrack", *flags, f"--out={tmp_path}"
    )
    assert status == 0, errors
    record = json.loads((tmp_path / "tuning.json").read_text())
    assert BEST_RATE / 2 < record["best"]["rate"] < BEST_RATE * 2 and record["defaults"]["rate"] == 0.9
    assert 0 < record["low"] < record["change"] < record["high"] and "better" in summary
    assert f"--rate={record['best']['rate']}" in shlex.split(record["flags"])
    clip_counts = {(trial["status"], trial["clips"]) for trial in record["trials"]}
    assert clip_counts == {("complete", 20), ("pruned", 10), ("pruned", 5), ("failed", 5)}
    held_out_runs = {
        job.run.name for job in completed_jobs if job.sequence.name in record["split"]["held_out"]
    }
    assert held_out_runs == {"trial 0", f"trial {record['best_trial']}"}
    assert all((tmp_path / f"{name}.png").stat().st_size for name in tuning_report.FIGURE_NAMES)


def test_noise_that_wins_the_search_is_not_reported_as_a_gain(run_tune):
    result = run_tune(space={"focus": (0.5, 0.9)}, trials=13, clips=1, out=None)
    assert result["trials"][result["best_trial"]]["change"] > 0
    assert result["low"] < 0 < result["high"] and result["verdict"] == "unresolved"


def test_interrupted_search_resumes_to_the_same_result(run_tune, completed_jobs, monkeypatch):
    expected, job_count, run_jobs = run_tune(trials=13, out=None), len(completed_jobs), runner.run_jobs

    def run_until_interrupt(jobs):
        for item in run_jobs(jobs):
            yield item
            if len(completed_jobs) == job_count // 2:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "run_jobs", run_until_interrupt)
        run_tune(trials=13)
    assert run_tune(trials=13) == expected and len(completed_jobs) == job_count - job_count // 2
    assert run_tune(trials=13) == expected and not completed_jobs


def test_extended_search_corrects_for_its_earlier_winner(run_tune):
    first, extended = run_tune(rate=1.5, trials=2), run_tune(rate=1.5, trials=9)
    direct = run_tune(rate=1.5, trials=9, out=None)
    assert (
        list_values(extended)[:2] == list_values(first)
        and extended["best"] == direct["best"] != first["best"]
    )
    assert extended["low"] < direct["low"] and "corrected for 2 winners" in str(extended)


def test_timeout_starts_no_further_trials(run_tune):
    assert len(run_tune(trials=50, timeout=1e-6)["trials"]) == 1 + tuning.GROUP_SIZES[0]


def test_another_search_is_not_resumed(run_tune, completed_jobs):
    options = {"loss": "mine.py:pull", "trials": 2, "clips": 1, "space": {"scale": (1, 4)}}
    run_tune(**options)
    for changes, message in [
        ({"holdout": 0.2}, "different holdout"),
        ({"sequences": [f"scene0{index}" for index in range(9)]}, "different sequences"),
        ({"space": {"scale": (1, 5)}}, "scale="),
        ({"seed": 1}, "seed=0, not 1"),
        ({"rate": 0.3}, "rate=0.04, not 0.3"),
    ]:
        with pytest.raises(InputError, match=f"holds a search with {message}"):
            run_tune(**options | changes)
    Path("mine.py").write_text(LOSS_SOURCE.replace("scale**0.5", "(scale if scale > 2 else scale**0.5)"))
    with pytest.raises(InputError, match="different user code"):
        run_tune(**options)
    assert not completed_jobs


def test_few_choices_are_each_tried_once(run_tune):
    result = run_tune(space={"rate": [0.04, 0.1, 0.5]}, trials=25)
    assert list_values(result) == [0.04, 0.1, 0.5] and result["best"] == {"rate": 0.1}


def test_failed_trials_do_not_end_the_search(run_tune):
    result = run_tune(loss="mine.py:pull", space={"scale": [-1, 4]})
    assert [trial["status"] for trial in result["trials"]] == ["complete", "failed", "complete"]
    assert "scale=-1: the loss pull returns NaN" in str(result)
    result = run_tune(rate=DIVERGING_RATE, out=None)
    assert result["change"] == pytest.approx(result["auc"]) and "The defaults diverged on 20" in str(result)
    with pytest.raises(InputError, match=r"every trial failed, the first with rate=.*: the loss became NaN"):
        run_tune(space={"rate": (2, 3)}, out=None)


def test_space_reaches_arguments_and_infers_types():
    run = Run("", "deeptrack", "focal", settings={"optimizer": "optax:sgd"})
    domains = {
        "gamma": "0:3",
        "steps": "2:8",
        "learning_rate": "0.001:0.1:log",
        "cues": "gradient,contrast-3-3",
    }
    space = search_space.make_space(run, domains)
    assert [item.make_record().get("int") for item in space.dimensions] == [False, True, False, None]
    assert space.get_values(None)["learning_rate"] == pytest.approx(0.01)
    spec = space.make_run("", {"gamma": 0.5, "steps": 3, "learning_rate": 0.02, "cues": 0}).resolve_spec()
    assert (spec.loss, spec.components["optimizer"]) == ("focal(gamma=0.5)", "optax:sgd(learning_rate=0.02)")
    assert (spec.config.steps, spec.config.cues) == (3, ("gradient",))


@pytest.mark.parametrize(("video_count", "held_out_count"), [(3, 2), (4, 2), (9, 3), (10, 5), (39, 13)])
def test_split_keeps_the_targets_of_a_video_together(video_count, held_out_count):
    def make_sequences(target_count):
        pairs = np.ndindex(video_count, target_count)
        return [Sequence(f"v{video}.{target}", "otb", Path(f"v{video}"), Path()) for video, target in pairs]

    assert len(tuning.split_sequences(make_sequences(1), None).held_out) == held_out_count
    split = tuning.split_sequences(sequences := make_sequences(2), None)
    assert split == tuning.split_sequences(sequences[::-1], None) and {*split.search, *split.held_out} == {
        *sequences
    }
    assert {item.directory for item in split.search}.isdisjoint(item.directory for item in split.held_out)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--space is needed"),
        (["--space=rat=0:1"], "there is no setting or argument 'rat'"),
        (["--space=rate"], "like rate=0.1,0.2"),
        (["--space=rate=0.1"], "give rate a range"),
        (["--space=rate=0:1"], "rate must be above 0"),
        (["--space=rate=a:b"], "must begin with two numbers"),
        (["--space=rate=1:0.1"], "LOW below HIGH"),
        (["--space=rate=0.1:inf"], "must be finite"),
        (["--space=rate=0.1:1:0.1"], "may end only with log or int"),
        (["--space=steps=1:2.5"], "integer ends"),
        (["--space=cues=1:2"], "give choices"),
        (["--loss=focal", "--space=gamma=0:3:log"], "above 0 for log"),
        (["--loss=focal", "--space=gamma=0:3", "--space=loss.gamma=1,2"], "both as gamma and as loss.gamma"),
        (["--space=rate=1:2", "--space=rate=1:3"], "give it once"),
        (["--space=rate=1:2", "--loss=plain", "--loss=focal"], "a search has one loss"),
        (["--space=rate=1:2", "--trials=1"], "trials must be an integer from 2 to 10000"),
        (["--space=rate=1:2", "--holdout=1"], "holdout must be above 0 and below 1"),
        (["--space=rate=1:2"], "at least 3 videos"),
    ],
)
def test_invalid_flags_fail_before_any_job(
    assert_cli_error, dataset, tmp_path, completed_jobs, flags, message
):
    assert_cli_error(message, "tune", dataset, "--tracker=deeptrack", f"--out={tmp_path}", *flags)
    assert not completed_jobs
