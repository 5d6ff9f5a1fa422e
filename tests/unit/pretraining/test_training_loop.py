"""The shared training loop and its checkpoints, with a step that only counts."""

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.io import tensors
from deeptrackjax.pretraining.training_loop import Checkpoint, TrainState, run_training

KIND = "a test checkpoint"
IDENTITY = {"config": {"seed": 0}, "images_sha256": "a", "initial_weights_sha256": "b"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.checkpoint"


def train(path, step_indices, identity=IDENTITY, interval_seconds=0, **options):
    """Runs steps that each add 1 to `params`. Returns the final `params` and the indices that were run."""
    indices = []

    def step(state, index):
        indices.append(index)
        return state._replace(params=np.asarray(state.params) + 1), {"loss": 0.0}

    checkpoint = Checkpoint(path, KIND, identity, interval_seconds)
    state = TrainState(np.float32(0), ())
    state = run_training(step, state, step_indices, name="counter", checkpoint=checkpoint, **options)
    return float(state.params), indices


def test_resume_runs_only_the_remaining_steps(path):
    assert train(path, range(2)) == (2, [0, 1])
    assert train(path, range(5)) == (5, [2, 3, 4])


def test_checkpoint_is_loaded_only_by_its_own_stage(path):
    train(path, range(2, 5))
    assert train(path, range(2)) == (0, [])
    assert train(path, range(2, 5)) == (3, [])
    assert train(path, range(5, 6)) == (1, [5])


def test_no_checkpoint_is_written_before_the_interval_elapses(path):
    train(path, range(3), interval_seconds=3600)
    assert not path.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"config": {"seed": 1}}, "seed=0, not 1"), ({"images_sha256": "c"}, "different images")],
)
def test_resume_rejects_changed_identity(path, change, message):
    train(path, range(1))
    with pytest.raises(InputError, match=message):
        train(path, range(2), IDENTITY | change)


@pytest.mark.parametrize(("log_interval", "step_number"), [(1, 2), (3, 4), (20, 6)])
def test_divergence_is_reported_at_the_next_logged_step(log_interval, step_number):
    def step(state, index):
        return state, {"loss": np.nan if index else 0.0}

    with pytest.raises(InputError, match=f"training of counter diverged by step {step_number}:"):
        run_training(step, TrainState((), ()), range(6), name="counter", log_interval=log_interval)


@pytest.mark.parametrize(
    ("field", "metadata", "identity_key"),
    [
        ("learning", {"images": "a", "history": [{}, {}]}, "images_sha256"),
        ("params", {"start": "b", "done": 2}, "initial_weights_sha256"),
    ],
    ids=["encoder", "box head"],
)
def test_version_1_checkpoint_resumes(path, field, metadata, identity_key):
    tensors.save_tree(path, KIND, {field: [np.float32(7)]}, {"config": {"seed": 0}, **metadata}, version=1)
    with pytest.raises(InputError, match="different"):
        Checkpoint(path, KIND, IDENTITY | {identity_key: "c"}, 0)
    checkpoint = Checkpoint(path, KIND, IDENTITY, 0)  # The file lacks one of these entries.
    assert checkpoint.step_count == 2
    assert checkpoint.load_state(TrainState([np.float32(0)], ())).params == [7]
