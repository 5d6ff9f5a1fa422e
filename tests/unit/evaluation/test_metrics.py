"""Metrics and robustness protocols."""

import numpy as np
import pytest

from deeptrackjax.evaluation import metrics, protocols
from deeptrackjax.io import datasets


def test_scores_match_known_values():
    ground_truth = np.tile([0.0, 0, 40, 40], (4, 1))
    # The IoUs are 1 (the initial frame), 1/3, 1/2 and 0.
    predicted_boxes = np.array([[99, 99, 1, 1], [20, 0, 40, 40], [0, 0, 40, 20], [np.nan] * 4])
    expected = {
        "auc": (20 + 7 + 10) / 84,
        "precision20": 0.75,
        "precision15": 0.5,
        "success50": 0.25,
        "centre_error": 10,
    }
    errors = metrics.compute_errors(predicted_boxes, ground_truth)
    assert metrics.compute_scores(errors) == pytest.approx(expected)


def test_curves_match_the_got10k_toolkit():
    toolkit = pytest.importorskip("got10k.experiments.otb", reason="needs the got10k toolkit").ExperimentOTB
    experiment = toolkit.__new__(toolkit)
    experiment.nbins_iou, experiment.nbins_ce = 21, 51
    rng = np.random.default_rng(0)
    ground_truth = rng.uniform(20, 80, (300, 4))
    predicted_boxes = np.vstack([ground_truth[:1], ground_truth[1:] + rng.normal(0, 8, (299, 4))])
    predicted_boxes[5], ground_truth[7] = np.nan, 0
    success, precision = experiment._calc_curves(*experiment._calc_metrics(predicted_boxes, ground_truth))
    errors = metrics.compute_errors(predicted_boxes, ground_truth)
    np.testing.assert_allclose(metrics.compute_success_curve(errors)[:-1], success[:-1])
    np.testing.assert_allclose(metrics.compute_precision_curve(errors), precision)


def test_tre_and_sre_trials_have_otb_start_frames_and_boxes(tmp_path):
    (tmp_path / "groundtruth_rect.txt").write_text("10,20,100,50\n" * 210)
    (sequence,) = datasets.find_sequences(tmp_path)
    assert [trial.start for trial in protocols.make_trials(sequence, "tre")] == list(range(0, 191, 10))
    boxes = np.array([trial.box for trial in protocols.make_trials(sequence, "sre")])
    np.testing.assert_allclose(boxes[[0, 4, 8]], [[0, 20, 100, 50], [0, 15, 110, 55], [20, 25, 80, 40]])
    assert len(np.unique(boxes, axis=0)) == 12
