"""The boxes that a benchmark stores replace nothing that would be lost."""

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.evaluation import store
from deeptrackjax.evaluation.trials import TrialResult
from deeptrackjax.io import datasets
from experiments.benchmarks import timing


def test_edited_result_is_backed_up_and_stored_run_is_rejected(dataset, tmp_path):
    (sequence,) = datasets.find_sequences(dataset, ["Deer"])
    run_directory = tmp_path / "results" / "fast"

    def write_result(offset):
        boxes = sequence.ground_truth + offset
        timing.write_result(tmp_path, "fast", sequence, TrialResult(boxes, *np.ones((3, len(boxes)))))

    write_result(0)
    write_result(1)
    assert not list(tmp_path.rglob("*.bak"))
    (run_directory / "Deer.txt").write_text("edited")
    write_result(2)
    assert (run_directory / "Deer.txt.bak").read_text() == "edited"
    (run_directory / store.SETTINGS_FILE).touch()
    with pytest.raises(InputError, match="choose another --out"):
        write_result(3)
    np.testing.assert_allclose(
        store.read_result(run_directory, sequence).boxes, sequence.ground_truth + 2, atol=0.01
    )
