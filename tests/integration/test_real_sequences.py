"""Accuracy on real footage. Tests skip if the footage, or a model that must be downloaded, is absent."""

import huggingface_hub.constants
import numpy as np
import pytest

from deeptrackjax import InputError, make_tracker, track
from deeptrackjax.evaluation import metrics, scoring
from deeptrackjax.io import datasets, hub
from deeptrackjax.trackers.dcf.builder import DEFAULT_RESNET
from deeptrackjax.trackers.sam2.builder import DEFAULT_CHECKPOINT
from experiments import deeptrack_paper

SAM_FILES = hub.WEIGHTS_FILE_NAME, "config.json"


def skip_unless_cached(model, monkeypatch, file_names=(hub.WEIGHTS_FILE_NAME,)):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    try:
        for file_name in file_names:
            hub.find_file(model, file_name)
    except InputError:
        pytest.skip(f"needs {model}, which its tracker downloads on first use")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("fast", "deeptrack", "robust")],
)
def test_tracker_follows_deer(shared, make_small_tracker, monkeypatch, name):
    if name == "robust":
        skip_unless_cached(DEFAULT_RESNET, monkeypatch)
    tracker = make_tracker(name) if name == "robust" else make_small_tracker(name)
    (deer,) = datasets.find_sequences(shared / "otb", ["Deer"])
    estimates = track(deer.read_frames(), deer.ground_truth[0] - deer.origin, tracker)
    predicted_boxes = np.array([estimate.box for estimate in estimates]) + deer.origin
    scores = metrics.compute_scores(metrics.compute_sequence_errors(predicted_boxes, deer))
    assert scores["success50"] > 0.9 and scores["precision20"] > 0.9


@pytest.mark.xdist_group("precise")
def test_precise_segments_bear(shared, monkeypatch):
    skip_unless_cached(DEFAULT_CHECKPOINT, monkeypatch, SAM_FILES)
    (bear,) = datasets.find_sequences(shared / "wild" / "tune", ["bear"])
    true_masks = np.load(bear.directory / "masks.npz")["masks"][:5]
    estimates = track(bear.read_frames(), bear.ground_truth[0], "precise")
    for true_mask, estimate in zip(true_masks, estimates, strict=False):
        assert (estimate.mask & true_mask).sum() > 0.9 * (estimate.mask | true_mask).sum()


def test_sam_agrees_with_transformers(shared, monkeypatch):
    pytest.importorskip("transformers")
    skip_unless_cached(DEFAULT_CHECKPOINT, monkeypatch, SAM_FILES)
    from experiments.benchmarks import sam_benchmarks

    (deer,) = datasets.find_sequences(shared / "otb", ["Deer"])
    min_iou, mean_error, max_error = sam_benchmarks.compare_with_transformers(DEFAULT_CHECKPOINT, deer, 256)
    # The logits differ by 0.0002 on average, and by 0.009 if the pointers' times are encoded wrongly.
    assert min_iou > 0.99 and mean_error < 0.001 and max_error < 0.02


def test_published_boxes_get_published_scores(shared):
    runs = scoring.score_runs(shared / "results", datasets.find_sequences(shared / "otb"))
    summaries = {run.name: scoring.summarize_run(run) for run in runs}
    assert {name: (round(s["auc"], 4), round(s["precision20"], 4)) for name, s in summaries.items()} == {
        "ECO": (0.6971, 0.9140),
        "ECO-HC": (0.6696, 0.8916),
        "MDNet": (0.7173, 0.9615),
        "Struck": (0.4632, 0.6175),
    }
    measured, published = summaries["Struck"]["sequences"], deeptrack_paper.TABLE_1["Struck"]
    assert len(names := measured.keys() & published.keys()) == 12
    for name in names:
        scores = measured[name]
        assert (round(scores["precision15"], 2), round(scores["success50"], 2)) == published[name]
