"""`evaluate` with the stub tracker."""

import contextlib
import itertools
import shutil

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import frame_cache, runner, store, trials
from deeptrackjax.evaluation.parallel import ParallelConfig
from deeptrackjax.evaluation.protocols import Trial
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io import datasets
from tests.helpers import STUB_TRACKER

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture
def run_evaluate(run_cli, tmp_path):
    """Returns a function that runs `evaluate`, and returns the stored boxes by path."""

    def run_command(dataset, name, *flags):
        flags = f"--tracker={STUB_TRACKER}", f"--out={tmp_path}", f"--name={name}", *flags
        status, _, errors = run_cli("evaluate", dataset, *flags)
        assert status == 0, errors
        paths = [path for path in (tmp_path / name).rglob("*.txt") if "_" not in path.name]
        return {
            path.relative_to(tmp_path / name).as_posix(): np.loadtxt(path, delimiter=",") for path in paths
        }

    return run_command


def test_results_are_in_the_coordinates_of_the_data_set(run_evaluate, dataset, tmp_path):
    boxes = run_evaluate(dataset, "run", "--seeds=2")
    assert boxes.keys() == {"David.txt", "Deer.txt", "seed1/David.txt", "seed1/Deer.txt"}
    for sequence in datasets.find_sequences(dataset):
        result = store.read_result(tmp_path / "run", sequence)
        np.testing.assert_allclose(result.boxes[0], sequence.ground_truth[0], atol=1e-3)
        np.testing.assert_allclose(result.boxes, sequence.ground_truth, atol=8)
        assert (result.seconds > 0).all() and result.trained.all() and not result.lost.any()


def test_spatial_robustness_starts_from_twelve_boxes(run_evaluate, dataset):
    boxes = run_evaluate(dataset, "run", "--protocol=sre", "--sequences=Deer")
    assert boxes.keys() == {f"sre{index:02}/Deer.txt" for index in range(12)}
    assert len({tuple(trial_boxes[0]) for trial_boxes in boxes.values()}) == 12


def test_batched_trials_of_different_lengths_match_serial_ones(run_evaluate, dataset, tmp_path):
    copy = shutil.copytree(dataset, tmp_path / "copy")
    path = copy / "Deer/groundtruth_rect.txt"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:7]))
    for path in sorted((copy / "Deer/img").iterdir())[7:]:
        path.unlink()
    serial_boxes = run_evaluate(copy, "serial", "--seeds=3")
    batched_boxes = run_evaluate(copy, "batched", "--seeds=3", "--batch=4")
    assert batched_boxes.keys() == serial_boxes.keys() and len(batched_boxes["seed2/Deer.txt"]) == 7
    for name, boxes in batched_boxes.items():
        np.testing.assert_allclose(boxes, serial_boxes[name], atol=1)
    # A trial's boxes do not depend on the other trials in its batch.
    for name, boxes in run_evaluate(copy, "one-seed", "--batch=4").items():
        np.testing.assert_array_equal(boxes, batched_boxes[name])


@pytest.mark.parametrize("batch_size", [1, 3])
def test_further_value_of_a_setting_compiles_nothing(dataset, tmp_path, count_compiles, batch_size):
    """In a batch, each trial also has the values of its own run."""
    sequences, config = datasets.find_sequences(dataset), ParallelConfig(batch_size=batch_size)
    runs = [Run(f"run{value}", STUB_TRACKER, settings={"lost_below": value}) for value in (0.3, 1.0, 0.2)]
    runner.evaluate_runs(runs[:1], sequences, tmp_path, parallel_config=config)
    with count_compiles() as names:
        directories = runner.evaluate_runs(runs, sequences, tmp_path, parallel_config=config)
    assert not names
    for sequence in sequences:
        assert [store.read_result(path, sequence).lost.any() for path in directories] == [False, True, False]


def test_batch_stays_full_and_never_prepares_the_single_step(scene):
    tracker, step_counts = deeptrackjax.make_tracker(STUB_TRACKER), itertools.count()

    def step_batch(*arguments, step_batch=tracker.step_batch):
        next(step_counts)
        return step_batch(*arguments)

    tracker, lengths = tracker._replace(step_batch=step_batch, prepare=pytest.fail), [9, 5, 3, 3, 1, 5, 5]
    inputs = [trials.TrialInput(tracker, scene[0][:length], scene[1][0]) for length in lengths]
    results = dict(trials.run_trials(inputs, batch_size=3))
    assert [len(results[index].boxes) for index in range(len(lengths))] == lengths
    assert next(step_counts) == 1 + 8  # The warm-up, and 24 steps in three slots.
    for result in results.values():
        np.testing.assert_array_equal(result.boxes, results[0].boxes[: len(result.boxes)])


def test_a_diverged_trial_does_not_end_its_batch(scene):
    tracker = deeptrackjax.make_tracker(STUB_TRACKER)
    diverging = tracker._replace(init=lambda *arguments: tracker.init(*arguments)._replace(diverged=np.True_))
    inputs = [trials.TrialInput(item, scene[0][:3], scene[1][0]) for item in (tracker, diverging, tracker)]
    results = dict(trials.run_trials(inputs, batch_size=3))
    assert isinstance(results[1], InputError) and len(results[0].boxes) == len(results[2].boxes) == 3


@pytest.mark.parametrize(("max_bytes", "expected_starts"), [(2**20, [0]), (0, [0, 2])])
def test_overlapping_reads_share_decoded_frames(dataset, monkeypatch, max_bytes, expected_starts):
    (sequence,), starts = datasets.find_sequences(dataset, ["Deer"]), []
    expected = list(sequence.read_frames())

    def read_frames(self, start):
        starts.append(start)
        yield from expected[start:]

    monkeypatch.setattr(datasets.Sequence, "read_frames", read_frames)
    monkeypatch.setattr(frame_cache, "MAX_CACHED_BYTES", max_bytes)
    reads = [frame_cache.FrameRange(sequence, *span) for span in [(0, 5), (2, None), (2, None)]]
    with contextlib.closing(frame_cache.FrameCache(reads, 2)) as cache:
        np.testing.assert_array_equal(list(cache.read_frames(reads[0])), expected[:5])
        pairs = list(zip(*map(cache.read_frames, reads[1:]), strict=True))
    np.testing.assert_array_equal(pairs, [(frame, frame) for frame in expected[2:]])
    assert starts == expected_starts


def test_divergence_names_its_run_sequence_frame_and_seed(dataset, tmp_path, monkeypatch):
    def load_diverging_tracker(*arguments, load_tracker=runner.load_tracker):
        tracker = load_tracker(*arguments)

        def init(*arguments):
            return tracker.init(*arguments)._replace(diverged=np.True_)

        return tracker._replace(init=init)

    monkeypatch.setattr(runner, "load_tracker", load_diverging_tracker)
    (sequence,) = datasets.find_sequences(dataset, ["Deer"])
    trials = {sequence: [Trial("", 4, tuple(sequence.ground_truth[4]))]}
    with pytest.raises(InputError, match="NaN or infinite on frame 4") as error:
        runner.run_missing_trials([Run("stub", STUB_TRACKER, seed=3)], trials, tmp_path)
    assert error.value.__notes__ == ["stub was on Deer, with seed 3"]
    assert not list(tmp_path.rglob("*.txt"))
