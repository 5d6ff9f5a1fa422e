"""The experiment binaries on the generated data set. Most tests replace tracking by the ground truth."""

import csv
import importlib
import json
import pkgutil
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import experiments
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.evaluation import plots, runner
from deeptrackjax.evaluation.scenes import Scene
from deeptrackjax.evaluation.trials import TrialResult
from deeptrackjax.io.annotations import box_files
from deeptrackjax.tracking import factory
from experiments.common import pool_statistics
from tests.helpers import STUB_TRACKER

ABLATIONS = "deeptrack_ablations", "deeptrack_cap", "deeptrack_departures", "dlt_ablations", "dlt_pretraining"
TABLES = "deeptrack_table1", "deeptrack_table2", "dlt_table1", "dlt_table2"
FIGURES = "deeptrack_figure4", "deeptrack_figure5", "dlt_figure3", "dlt_figure4"


@pytest.fixture
def run_experiment(monkeypatch, tmp_path):
    """Returns a function that runs a binary in `tmp_path`, and returns its default output directory."""
    monkeypatch.chdir(tmp_path)
    save_figure = plots.save_figure
    # The vector formats take most of a figure's time, and test_plots.py covers them.
    monkeypatch.setattr(plots, "save_figure", lambda figure, path, *_, **__: save_figure(figure, path, ()))

    def run_binary(name, *arguments, expected_status=0):
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            runpy.run_path(f"{experiments.__path__[0]}/{name}.py", run_name="__main__")
        assert exit_info.value.code == expected_status
        return tmp_path / "tables"

    return run_binary


@pytest.fixture
def completed_jobs(replace_tracking):
    """Replaces tracking by a fake that returns the ground truth, and lists its jobs."""

    def run_job(job):
        boxes = job.sequence.ground_truth[job.trial.start :][: job.trial.length]
        return TrialResult(boxes, *np.ones((3, len(boxes))))

    return replace_tracking(run_job)


@pytest.fixture
def small_trackers(monkeypatch, make_small_tracker):
    """Makes the binaries track with the suite's shared programs, whatever their settings."""
    monkeypatch.setattr(runner, "load_tracker", lambda spec, _: make_small_tracker(spec.name))
    monkeypatch.setattr(factory, "get_cached_tracker", lambda spec: make_small_tracker(spec.name))


def get_runs(name):
    return getattr(importlib.import_module(f"experiments.{name}"), "RUNS", [])


def read_rows(path):
    """Returns a CSV table's rows by their first field."""
    with path.open(encoding="utf-8") as file:
        return {next(iter(row.values())): row for row in csv.DictReader(file)}


def test_every_experiment_with_runs_is_tested_and_has_valid_settings():
    names = [module.name for module in pkgutil.iter_modules(experiments.__path__)]
    names = [name for name in names if name.startswith(("deeptrack_", "dlt_")) and get_runs(name)]
    assert set(names) == {*ABLATIONS, *TABLES, *FIGURES, "deeptrack_pool", "dlt_grid_search"}
    for run in (run for name in names for run in get_runs(name)):
        for sequence_name in "", *run.per_sequence:
            run.resolve_spec(sequence_name)  # Raises for an invalid setting.


@pytest.mark.parametrize("name", ABLATIONS)
def test_ablation_compares_distinct_runs(name, run_experiment, dataset, completed_jobs):
    directory = run_experiment(name, dataset, "--clips=1")
    entries = json.loads((directory / f"{name}.json").read_text())["arms"]
    assert [entry["name"] for entry in entries] == [run.name for run in get_runs(name)]
    assert len(completed_jobs) == 2 * len(entries) == 2 * len(list(Path("results/clips").iterdir()))
    assert {path.suffix for path in directory.glob("[!.]*")} == {".json", ".png", ".md", ".csv", ".tex"}
    assert "Missing, and left out of every mean" in (directory / f"{name}.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", TABLES)
def test_table_has_measured_and_reported_rows(name, run_experiment, dataset, completed_jobs):
    directory, runs = run_experiment(name, dataset, "--seeds=2"), get_runs(name)
    labels = list(read_rows(directory / f"{name}.csv"))
    assert labels[: len(runs)] == [f"{run.name} (measured)" for run in runs]
    assert labels[len(runs)].endswith(" (paper)") and (directory / f"{name}.tex").exists()
    assert "Measured over 2 seeds" in (directory / f"{name}.md").read_text(encoding="utf-8")
    for run in runs:
        assert json.loads(Path("results", run.name, "settings.json").read_text())["tracker"] == run.tracker


@pytest.mark.parametrize("name", FIGURES)
def test_figure_is_drawn_from_every_run(name, run_experiment, dataset, completed_jobs):
    (path,) = run_experiment(name, dataset, "--seeds=1", "--sequences=David").glob("[!.]*")
    assert path.stem == name and np.asarray(Image.open(path)).std() > 10
    assert [job.run.name for job in completed_jobs] == [run.name for run in get_runs(name)]


def test_deeptrack_figure3_shows_each_first_frame(run_experiment, write_frames, completed_jobs):
    red, green, blue = 200 * np.eye(3, dtype=np.uint8)
    for name, color in ("David", red), ("Deer", green):
        frames = [np.tile(frame_color, (60, 80, 1)) for frame_color in (color, blue, blue)]
        (write_frames(Path("otb", name), frames) / "groundtruth_rect.txt").write_text("9,9,20,20\n" * 3)
    pixels = np.asarray(Image.open(run_experiment("deeptrack_figure3", "otb") / "deeptrack_figure3.jpg"), int)
    fractions = [(np.abs(pixels - color).max(axis=-1) < 20).mean() for color in (red, green, blue)]
    assert min(fractions[:2]) > 0.1 and fractions[2] == 0 and not completed_jobs


def test_dlt_figure2_draws_the_shipped_filters(run_experiment):
    assert (run_experiment("dlt_figure2") / "dlt_figure2.png").stat().st_size > 10_000


def test_grid_search_reports_the_best_run(run_experiment, dataset, completed_jobs):
    flags = "--runs=dlt-2px-0.01,dlt-4px-0.02", "--sequences=David,Deer"
    run_experiment("dlt_grid_search", dataset, *flags)
    Path("results/dlt-2px-0.01/Deer.txt").write_text("1,1,5,5\n" * 12)
    assert (run_experiment("dlt_grid_search", dataset, *flags) / "dlt_grid_search.csv").read_text().split(
        "\n"
    ) == [
        "Sequence,Best run,auc,success50,centre_error",
        "David,dlt-2px-0.01,0.952,100.0,0.0",
        "Deer,dlt-4px-0.02,0.952,100.0,0.0",
        "",
    ]


@pytest.mark.parametrize(
    ("tracker", "min_success"),
    [
        pytest.param("deeptrack", 0.8, marks=pytest.mark.xdist_group("deeptrack")),
        pytest.param("dlt", 80, marks=pytest.mark.xdist_group("dlt")),
    ],
)
def test_table1_with_a_real_tracker(tracker, min_success, run_experiment, dataset, small_trackers):
    directory = run_experiment(f"{tracker}_table1", dataset, f"--runs={tracker}", "--seeds=1")
    row = read_rows(directory / f"{tracker}_table1.csv")[f"{tracker} (measured)"]
    assert float(row["Mean success50"]) > min_success


def test_table_with_a_user_tracker(run_experiment, dataset):
    flags = f"--tracker={STUB_TRACKER}", "--preset=rigid", "--runs=", "--seeds=1"
    directory = run_experiment("deeptrack_table1", dataset, *flags)
    assert "template-rigid (measured),1.00,1.00" in (directory / "deeptrack_table1.csv").read_text()


def test_means_cover_only_sequences_in_both_the_paper_and_the_data_set(
    run_experiment, dataset, completed_jobs
):
    shutil.copytree(shutil.copytree(dataset, Path("more")) / "Deer", "more/Elk")
    flags = "--runs=deeptrack", "--seeds=1", "--sequences=David,Elk,Deer,Fish"
    table = (run_experiment("deeptrack_table1", "more", *flags) / "deeptrack_table1.md").read_text()
    assert "| Tracker | David | Deer | Mean | Elk |" in table
    assert "| Struck (paper) | 0.32 / 0.24 | 1.00 / 1.00 | 0.66 / 0.62 | - |" in table
    assert f"| deeptrack (measured) |{' 1.00 / 1.00 |' * 4}" in table
    assert "Missing, and left out of every mean: Fish" in table and "Not in the paper" in table


def test_others_adds_the_runs_that_cover_every_sequence(run_experiment, dataset, completed_jobs):
    for path in map(Path, ["others/full/David.txt", "others/full/Deer.txt", "others/partial/Deer.txt"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(dataset / path.stem / "groundtruth_rect.txt", path)
    directory = run_experiment("dlt_table1", dataset, "--runs=dlt", "--seeds=1", "--others=others")
    table = (directory / "dlt_table1.md").read_text()
    assert "| full (measured) | 100.0 / 0.0 |" in table and "partial lacks some sequences" in table


def test_seeds_repeat_each_sequence_from_first_seed(run_experiment, dataset, completed_jobs):
    flags = "--runs=dlt-paper", "--first_seed=5", "--seeds=2", "--sequences=Deer"
    assert (
        "dlt-paper (measured),1.0"
        in (run_experiment("dlt_table2", dataset, *flags) / "dlt_table2.csv").read_text()
    )
    assert [job.seed for job in completed_jobs] == [5, 6]


def test_settings_add_a_variant_of_the_first_run(run_experiment, dataset, completed_jobs):
    run_experiment("dlt_table1", dataset, "--seeds=1", "--sequences=Deer", "--runs=", "--scale_sigma=0.03")
    (job,) = completed_jobs
    assert job.run.name == "dlt-per-sequence-scale_sigma_0.03"
    assert job.run.resolve_spec("Deer").config.translation_sigma == 12
    assert job.run.resolve_spec("David").config.scale_sigma == 0.03


def test_every_run_keeps_ablated_settings_and_seeds_repeat_each_clip(run_experiment, dataset, completed_jobs):
    flags = "--runs=deeptrack,deeptrack-one-network", "--every_run", "--preset=paper", "--pool_size=9"
    directory = run_experiment(
        "deeptrack_ablations", dataset, *flags, "--loss=overlap", "--clips=1", "--seeds=2"
    )
    entries = json.loads((directory / "deeptrack_ablations.json").read_text())["arms"]
    assert [(entry["name"], entry["settings"]["pool_size"], entry["loss"]) for entry in entries] == [
        ("deeptrack-paper-pool_size_9", 9, None),
        ("deeptrack-one-network-paper", 1, None),
        ("deeptrack-paper-pool_size_9-overlap", 9, "overlap"),
    ]
    assert {entry["settings"]["focus"] for entry in entries} == {0}
    seeds_and_clips = sorted((job.seed, job.trial.name) for job in completed_jobs)
    assert seeds_and_clips == [(0, "clip0of50")] * 6 + [(1, "clip0of50")] * 6


def test_each_optimizer_adds_a_run(run_experiment, dataset, completed_jobs):
    optimizers = [f"optax:sgd(learning_rate={rate})" for rate in (0.1, 0.2)]
    flags = (
        "--runs=deeptrack",
        "--sequences=Deer",
        "--clips=1",
        *(f"--optimizer={text}" for text in optimizers),
    )
    directory = run_experiment("deeptrack_ablations", dataset, *flags)
    entries = json.loads((directory / "deeptrack_ablations.json").read_text())["arms"]
    assert [entry["optimizer"] for entry in entries] == [None, *optimizers]


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("dlt_table1", "--runs=elk", "--runs must list some of dlt-per-sequence, "),
        ("dlt_table1", "--runs=", "--runs must list some of"),
        ("dlt_table1", "--sequences=Elk", "has none of Elk"),
        ("dlt_ablations", "--others=results", "this experiment runs clips"),
        ("deeptrack_figure3", "--loss=plain", "need --tracker"),
        ("dlt_table1", "--loss=focal(alpha=.1) --loss=focal(alpha=-1)", "differ only in punctuation"),
    ],
)
def test_invalid_flags_fail_before_any_job(
    name, flag, message, run_experiment, dataset, completed_jobs, capsys
):
    run_experiment(name, dataset, *flag.split(), expected_status=1)
    assert message in capsys.readouterr().err and not completed_jobs


@pytest.mark.xdist_group("fast")
def test_recovery_and_blur_are_scored_on_generated_scenes(run_experiment, write_frames, small_trackers):
    for seed in range(2):
        scene = Scene(70, (240, 140), 24, seed)
        directory = write_frames(
            Path(f"set/s{seed}"), [frame.pixels for frame in scene.read_frames()], "{}.bmp"
        )
        (directory / "groundtruth.txt").write_text(box_files.format_boxes(scene.ground_truth))
    rows = (run_experiment("recovery", "set") / "recovery.csv").read_text().splitlines()
    assert rows[2] == "out of frame,1.000,1.000"
    scores = read_rows(run_experiment("blur", "set") / "blur.csv")["fast"]
    assert float(scores["Leaks (%)"]) == 0 and 2 < float(scores["Area blurred (%)"]) < 50


@pytest.mark.xdist_group("deeptrack")
def test_pool_statistics_are_paired_between_variants(run_experiment, dataset, small_trackers):
    directory = run_experiment("deeptrack_pool", dataset, "--seeds=1", "--sequences=Deer")
    baseline, variant, *_ = read_rows(directory / "deeptrack_pool.csv").values()
    assert float(baseline["AUC"]) > 0.7 and 1 <= float(baseline["Last pool size"]) <= 6
    assert baseline["Change"] == "" and baseline["An older CNN returns"] == "0.000"
    # Every variant has the same small tracker here, so equal seeds give equal rows.
    assert variant == baseline | {"Arm": "one network", "Change": "0.000"}


def test_idle_frames_count_from_the_last_selection_or_store():
    selected_slots, stored_slots = [0, 0, 1, 1, 0, 1], [0, 1, 1, 1, 0, 1]
    assert pool_statistics.count_idle_frames(selected_slots, stored_slots).tolist() == [0, 0, 0, 0, 2, 1]


def test_compare_level_recovers_the_confidence_level(run_experiment, capsys):
    aucs = np.random.default_rng(0).normal([[[0.5]], [[0.51]]], 0.05, (2, 30, 2))
    entries = [{"sequences": dict(enumerate(variant_aucs.tolist()))} for variant_aucs in aucs]
    Path("comparison.json").write_text(json.dumps({"arms": entries}))
    run_experiment("compare_level", "comparison.json", "--draws=500")
    count, *error_rates = capsys.readouterr().out.strip().splitlines()[-1].strip("|").split("|")
    assert int(count) == 30 and [0.02 < float(rate) < 0.08 for rate in error_rates] == [True, True]


def test_speed_benchmark_with_a_user_tracker(run_experiment, dataset):
    flags = "--parts=dataset,scenes", f"--dataset={dataset}", "--frames=5", "--seconds=0"
    directory = run_experiment("speed", f"--tracker={STUB_TRACKER}", *flags)
    assert float((directory / "speed_dataset.csv").read_text().splitlines()[1].split(",")[1]) > 0.7
    assert len((directory / "speed_scenes.csv").read_text().splitlines()) == 5
    assert (directory / "results/template/lost/Deer_lost.txt").read_text() == "0\n" * 12


@pytest.mark.xdist_group("precise")
def test_precise_scores_boxes_and_masks(run_experiment, dataset, small_trackers, monkeypatch):
    # A random SAM predicts empty masks, so a known mask replaces them. Its IoU is 1/3 on half of the frames.
    predicted_mask, true_masks = np.zeros((140, 200), bool), np.zeros((12, 140, 200), bool)
    predicted_mask[:20, :20] = true_masks[:6, :20, :20] = true_masks[6:, :20, 10:30] = True
    monkeypatch.setattr(Estimate, "mask", predicted_mask)
    np.savez(shutil.copytree(dataset / "Deer", Path("set/Deer")) / "masks.npz", masks=true_masks)
    means = read_rows(run_experiment("precise", "set", "--parts=accuracy") / "precise_accuracy.csv")["Mean"]
    assert float(means["AUC"]) > 0.7 and means["J"] == "0.667"
