"""Tracking with a user's optimizer and likelihood."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import deeptrackjax
from deeptrackjax import autoencoder
from deeptrackjax.core import boxes
from deeptrackjax.io import tensors

KEY = jax.random.key(0)


def scale_scores(scores, sharpness=5.0, maximum=jnp.inf):
    return jnp.where(scores < maximum, sharpness * scores, -jnp.inf)


@pytest.fixture(scope="module")
def make_tracker(tmp_path_factory):
    encoder_path = tmp_path_factory.mktemp("encoder") / "encoder.safetensors"
    autoencoder.save_encoder(encoder_path, autoencoder.init(KEY, widths=(32,), sparsity=0.5))

    def make_small_tracker(name, optimizer="optax:adam(learning_rate=0.003)", **likelihood_arguments):
        settings = {"pool_size": 2, "first_steps": 40, "cues": ("gradient",), "minimal_loss": 0}
        if name == "dlt":
            likelihood = functools.partial(scale_scores, **likelihood_arguments)
            settings = {"weights": encoder_path, "particles": 200, "threshold": 2, "likelihood": likelihood}
        return deeptrackjax.make_tracker(name, optimizer=optimizer, **settings)

    return make_small_tracker


def get_update_count(state):
    arrays = tensors.flatten_tree(state.model.optimizer_state)
    return max(array.max() for name, array in arrays.items() if name.endswith("count"))


@pytest.mark.parametrize(
    "name", ["deeptrack-face", pytest.param("dlt", marks=pytest.mark.xdist_group("adam"))]
)
def test_adam_tracks_and_its_state_is_carried_and_saved(name, make_tracker, scene, tmp_path, count_compiles):
    (frames, ground_truth), tracker = scene, make_tracker(name)
    initial = tracker.init(KEY, frames[0], ground_truth[0])
    state, _ = tracker.step(initial, frames[1])
    assert get_update_count(state) > get_update_count(initial) > 0

    deeptrackjax.save_state(tmp_path / "state", tracker, state)
    loaded = deeptrackjax.load_state(tmp_path / "state", tracker)
    for frame in frames[2:4]:
        (state, expected), (loaded, estimate) = tracker.step(state, frame), tracker.step(loaded, frame)
    np.testing.assert_array_equal(estimate.confidence, expected.confidence)
    assert boxes.overlap(estimate.box, ground_truth[3]) > 0.6

    faster, expected = make_tracker(name, "optax:adam(learning_rate=0.01)"), tracker.step(state, frames[4])[0]
    with count_compiles() as names:
        changed = faster.step(state, frames[4])[0]
    assert not names
    assert tracker.step(changed, frames[5])[1].confidence != tracker.step(expected, frames[5])[1].confidence

    with pytest.raises(deeptrackjax.InputError, match="a state for another optimizer"):
        deeptrackjax.load_state(tmp_path / "state", make_tracker(name, optax.adagrad(0.1)))


@pytest.mark.xdist_group("adam")
def test_likelihood_selects_the_particle_and_ruling_out_all_is_an_error(make_tracker, scene):
    frames, ground_truth = scene
    state = make_tracker("dlt").init(KEY, frames[0], ground_truth[0])
    best, worst = (make_tracker("dlt", sharpness=sign).step(state, frames[1])[1] for sign in (1, -1))
    assert boxes.overlap(best.box, ground_truth[1]) > 0.6 > boxes.overlap(worst.box, ground_truth[1])
    with pytest.raises(deeptrackjax.InputError, match="likelihood became NaN or infinite on frame 1"):
        list(deeptrackjax.track(frames, ground_truth[0], make_tracker("dlt", maximum=-1000)))
