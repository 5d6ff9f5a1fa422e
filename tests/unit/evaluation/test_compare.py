"""`compare`. Tracking is replaced by a fake whose error depends on the setting `rate`."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import optax
import pytest

import deeptrackjax
from deeptrackjax.cli import flags
from deeptrackjax.core import losses
from deeptrackjax.evaluation import comparison, comparison_report, protocols, variants
from deeptrackjax.evaluation.scenes import write_scenes
from deeptrackjax.evaluation.trials import TrialResult
from deeptrackjax.io import datasets
from deeptrackjax.io.annotations import box_files

pytestmark = pytest.mark.xdist_group("commands")

LOSS_SOURCE = "def pull(score, overlap, power=2, shift=0.0): return (score - overlap - shift) ** power"
BASE_FLAGS = "--tracker=deeptrack", "--frames=4", "--clips=2"


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    write_scenes(root := tmp_path_factory.mktemp("scenes"), 8, 6)
    return root


@pytest.fixture
def completed_jobs(replace_tracking):
    """Installs the fake, and lists its jobs. It is best at `rate` 0.2, and always trains above 0.25."""

    def run_job(job):
        rate, ground_truth = get_rate(job), job.sequence.ground_truth[job.trial.start :][: job.trial.length]
        error = abs(rate - 0.2) + np.random.default_rng(job.trial.seed_offset + job.seed).uniform(0, 0.1)
        boxes = ground_truth + error * ground_truth[:, 2:3] * [1, 0, 0, 0]
        ones = np.ones(len(boxes))
        return TrialResult(boxes, seconds=ones / 50, trained=ones * (rate > 0.25), lost=ones * 0)

    return replace_tracking(run_job)


@pytest.fixture
def run_compare(run_cli, completed_jobs, tmp_path, monkeypatch):
    """Returns a function that runs `compare`, and returns comparison.json and the printed table."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine.py").write_text(LOSS_SOURCE)

    def run_command(*arguments, plot=False):
        with monkeypatch.context() as patch:
            if not plot:  # The figure takes most of the time.
                patch.setattr(comparison_report, "plot_differences", lambda *_: None)
            status, table, errors = run_cli("compare", "--out=out", *BASE_FLAGS, *arguments)
        assert status == 0, errors
        return json.loads(Path("out/comparison.json").read_text()), table

    return run_command


def get_rate(job):
    return json.loads(job.tracker.identity)["settings"]["rate"]


def test_variants_are_scored_against_the_first(run_compare, scenes, completed_jobs):
    record, table = run_compare(scenes, "--vary=rate=0.1,0.2,0.5,0.1", plot=True)
    baseline, better, worse, duplicate = entries = record["arms"]
    assert [entry["name"] for entry in entries] == ["rate=0.1", "rate=0.2", "rate=0.5", "rate=0.1 #2"]
    assert [entry["verdict"] for entry in entries] == ["baseline", "better", "worse", "same scores"]
    assert "change" not in baseline and better["change"] == pytest.approx(better["auc"] - baseline["auc"])
    assert 0 < better["low"] < better["change"] < better["high"] and worse["high"] < 0
    assert (baseline["trained"], worse["trained"], baseline["fps"]) == (0, 1, pytest.approx(50))
    assert "corrected for 3 comparisons" in table and "train on far more frames" in table
    assert len(completed_jobs) == 3 * 8 * 2 and duplicate["run"] == baseline["run"]
    assert Path("out/comparison.csv").read_text().splitlines()[:2] == [
        "Arm,AUC,Change,Low,High,Verdict,Frames trained,FPS",
        f"rate=0.1,{baseline['auc']:.3f},,,,baseline,0.00,50",
    ]
    assert all(Path(f"out/comparison.{suffix}").stat().st_size for suffix in ("png", "md", "tex"))


def test_variants_share_seeds_and_clips_do_not(run_compare, scenes, completed_jobs):
    run_compare(scenes, "--vary=rate=0.1,0.2")
    first, second = ([job.trial for job in completed_jobs if get_rate(job) == rate] for rate in (0.1, 0.2))
    assert first == second and len({trial.seed_offset for trial in first}) == 16
    record, _ = run_compare(scenes, "--vary=seed=0,1")
    assert record["arms"][1]["verdict"] == "unresolved"


def test_only_missing_results_are_computed(run_compare, dataset, completed_jobs):
    def count_jobs(*flags):
        completed_jobs.clear()
        run_compare(dataset, *flags)
        return len(completed_jobs)

    assert count_jobs("--loss=mine.py:pull") == 8
    assert count_jobs("--loss=structural", "--loss=mine.py:pull") == 0
    assert count_jobs("--loss=mine.py:pull", "--clips=3") == 4
    Path("mine.py").write_text(LOSS_SOURCE.replace("power=2", "power=4"))
    assert count_jobs("--loss=mine.py:pull") == 4


def test_too_few_sequences_get_no_interval(run_compare, dataset):
    record, table = run_compare(dataset, "--vary=rate=0.1,0.2")
    entry = record["arms"][1]
    assert entry["change"] > 0 and entry["low"] is entry["high"] is None
    assert "too little data" in table and "at least 5 sequences" in table


def test_a_sequence_in_two_data_sets_counts_once(run_compare, dataset, scenes):
    shutil.copytree(dataset / "Deer", "more/deer")
    record, table = run_compare(dataset, scenes, "more", "--vary=rate=0.1,0.2")
    assert len(record["arms"][0]["sequences"]) == 10 and "first data set that has them: deer" in table
    record, _ = run_compare(dataset, scenes, "--vary=rate=0.1,0.2", "--sequences=David,scene03")
    assert list(record["arms"][0]["sequences"]) == ["David", "scene03"]


def test_components_are_arms_and_sweeps_reach_their_arguments(run_compare, dataset):
    record, _ = run_compare(dataset, "--optimizer=optax:sgd(learning_rate=0.1)")
    assert [(entry["name"], entry["optimizer"]) for entry in record["arms"]] == [
        ("optimizer=default", None),
        ("optimizer=sgd(learning_rate=0.1)", "optax:sgd(learning_rate=0.1)"),
    ]
    assert record["arms"][0]["run"] != record["arms"][1]["run"]
    Path("weigh.py").write_text("def weigh(scores, sharpness=1.0): return scores * sharpness")
    likelihoods = {"likelihood": ["default", "weigh.py:weigh"]}
    runs = variants.build_variants(
        ["dlt"], sweeps=[variants.make_sweep("sharpness", "2,3")], component_values=likelihoods
    )
    assert [run.resolve_spec().components["likelihood"] for run in runs] == [
        None,
        "weigh.py:weigh(sharpness=2)",
        "weigh.py:weigh(sharpness=3)",
    ]


def test_an_explicit_loss_overrides_that_of_a_preset():
    spec = dataclasses.replace(deeptrackjax.find_spec("deeptrack"), presets={"other": {"loss": "focal"}})
    runs = variants.build_variants([spec], ["other"], losses=["structural"])
    assert [(run.name, run.resolve_spec().loss) for run in runs] == [
        ("focal", "focal"),
        ("structural", "structural"),
    ]


def test_function_takes_objects_and_returns_numbers(scenes, completed_jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"tracker": deeptrackjax.find_spec("deeptrack"), "frames": 4, "clips": 1}
    vary = {"gamma": np.array([1.0]), "rate": [0.1, 0.2]}
    result = deeptrackjax.compare(scenes, loss=losses.focal, optimizer=None, vary=vary, **options)
    assert [entry["loss"] for entry in result["arms"]] == ["focal(gamma=1.0)"] * 2
    assert 0 < result["arms"][1]["low"] < result["arms"][1]["change"] and "| better |" in str(result)
    assert json.loads(json.dumps(result)) == result and not list(tmp_path.iterdir())
    result = deeptrackjax.compare(scenes, optimizer=optax.sgd(0.1), **options)
    assert [entry["optimizer"] for entry in result["arms"]] == [None, "custom"]


def test_evaluate_returns_scores_and_records_its_functions(scenes, completed_jobs, tmp_path):
    spec = dataclasses.replace(deeptrackjax.find_spec("deeptrack"), presets={"other": {"loss": "focal"}})
    optimizer = "optax:sgd(learning_rate=0.1)"
    result = deeptrackjax.evaluate(
        scenes, tracker=spec, preset="other", optimizer=optimizer, rate=0.2, out=tmp_path
    )
    assert 0.7 < result["auc"] == pytest.approx(np.mean([row["auc"] for row in result["sequences"].values()]))
    settings = json.loads((Path(result["directory"]) / "settings.json").read_text())
    assert (settings["loss"], settings["optimizer"]) == ("focal", optimizer)
    with pytest.raises(deeptrackjax.InputError, match="seeds must be an integer from 1 to 1000, not 0"):
        deeptrackjax.evaluate(scenes, seeds=0)


def test_variant_names_are_short_and_sweeps_reach_loss_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(LOSS_SOURCE)

    def build_specs(trackers=("deeptrack",), sweeps=(), **axes):
        sweeps = [variants.make_sweep(*text.split("=")) for text in sweeps]
        runs = variants.build_variants(trackers, sweeps=sweeps, **axes)
        return {run.name: run.resolve_spec() for run in runs}

    specs = build_specs(losses=["plain", "mine.py:pull(shift=1)"], sweeps=["power=2,4"])
    assert list(specs) == ["plain", "pull(shift=1) power=2", "pull(shift=1) power=4"]
    assert specs["pull(shift=1) power=4"].loss == "mine.py:pull(shift=1, power=4)"
    assert list(build_specs(losses=["a.py:f", "b/a.py:f", "a.py:g"])) == ["a.py:f", "b/a.py:f", "g"]
    specs = build_specs(["dlt"], ["threshold=0.5", "loss.threshold=0.6,0.8"])
    assert [(spec.config.threshold, spec.loss) for spec in specs.values()] == [
        (0.5, f"squared(threshold={value})") for value in (0.6, 0.8)
    ]
    assert list(build_specs(presets=["paper"])) == ["default", "paper"]
    specs = build_specs(["fast", "dlt"], ["pretrained=true,0"])
    assert list(specs) == ["fast", "dlt pretrained=true", "dlt pretrained=0"]
    specs = build_specs(sweeps=["cues=gradient,contrast-3-3+gradient"])
    assert specs["cues=contrast-3-3+gradient"].config.cues == ("contrast-3-3", "gradient")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "nothing to compare"),
        (["--vary=rate"], "like rate=0.1,0.2"),
        (["--vary=rat=1,2"], "no variant has a setting or argument 'rat'"),
        (["--vary=steps=1,2.5"], "steps must be of type int"),
        (["--vary=rate=0.1,-1"], "rate must be above 0"),
        (["--vary=seed=0,-1"], "a seed must be"),
        ([f"--vary={name}=1,2,3,4,5" for name in ("steps", "rate", "focus")], "more than 100 variants"),
        (["--search=rate=1,2"], "use deeptrackjax tune"),
        (["--loss=focal", "--vary=gamma=0:3"], "each value of gamma must be one literal"),
        (["--loss=focal", "--vary=gamma=1,2) # 3"], "each value of gamma must be one literal"),
        (["--loss=focal", "--vary=rate=0:3"], "rate must be of type float"),
        (["--vary=rate=1,2", "--vary=rate=3,4"], "as rate=1,2 and as rate=3,4"),
        (["--loss=focal", "--vary=gamma=1,2", "--vary=loss.gamma=3,4"], "as gamma=1,2 and as loss.gamma"),
        (
            ["--loss=plain", "--loss=focal(gamma=1)", "--vary=gamma=3,4"],
            "in the loss focal(gamma=1) and as gamma=3,4",
        ),
        (["--loss=plain", "--sequences=Elk"], "there is no sequence Elk"),
        (["--loss=nothing"], "unknown loss"),
    ],
)
def test_invalid_flags_fail_before_any_job(
    assert_cli_error, dataset, tmp_path, completed_jobs, flags, message
):
    assert_cli_error(message, "compare", dataset, *BASE_FLAGS, f"--out={tmp_path}", *flags)
    assert not completed_jobs


def test_edited_table_fails_before_any_job(run_compare, assert_cli_error, dataset, completed_jobs):
    run_compare(dataset, "--vary=rate=0.1,0.2")
    Path("out/comparison.md").write_text("edited")
    completed_jobs.clear()
    assert_cli_error("comparison.md", "compare", dataset, *BASE_FLAGS, "--out=out", "--vary=rate=0.1,0.3")
    assert not completed_jobs and Path("out/comparison.md").read_text() == "edited"


def test_help_lists_every_built_in_loss():
    assert set(flags.LOSSES.split(", ")) == set(losses.BUILT_IN_LOSSES)


def test_clips_are_spread_over_frames_with_a_visible_target(tmp_path, write_frames):
    ground_truth = np.tile([2.0, 2, 4, 4], (200, 1))
    ground_truth[60:100], ground_truth[100:110, 0] = np.nan, 50
    directory = write_frames(tmp_path / "gap", np.zeros((200, 8, 8), np.uint8))
    (directory / "groundtruth.txt").write_text(box_files.format_boxes(ground_truth))
    (sequence,) = datasets.find_sequences(directory)
    clips = protocols.make_clip_trials(sequence, 300, 30)
    assert {clip.start for clip in clips} == {*range(59), *range(110, 171)}
    assert protocols.make_clip_trials(sequence, 4, 30) == clips[:4]
    assert np.diff(sorted(clip.start for clip in clips[:4])).min() > 15
    assert [clip.start for clip in protocols.make_clip_trials(sequence, 2, 500)] == [0, 0]
    boxes = np.tile(ground_truth[0], (30, 1))
    errors = comparison.compute_clip_errors(boxes, sequence, clips[0]._replace(start=50))
    assert errors.overlap.tolist() == [1] * 9


@pytest.mark.parametrize(("sequence_count", "variant_count"), [(5, 2), (8, 7), (60, 2)])
@pytest.mark.parametrize("outlier_probability", [0, 0.15])
def test_false_positive_rate_matches_the_confidence_level(sequence_count, variant_count, outlier_probability):
    rng, shape = np.random.default_rng(0), (1000, variant_count, sequence_count, 1)
    samples = rng.normal(0, 0.02, shape) - 0.5 * (rng.random(shape) < outlier_probability)
    excludes_zero = [
        any(np.prod(difference.interval) > 0 for difference in comparison.compute_paired_differences(aucs))
        for aucs in samples
    ]
    assert (0 if outlier_probability else 0.025) < np.mean(excludes_zero) < 0.065
