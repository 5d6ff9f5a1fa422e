import jax
import jax.numpy as jnp
import numpy as np
import pytest

from deeptrackjax import InputError, particles
from deeptrackjax.core import views

FRAME = np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype=np.uint8)
POSES = np.float32([[8 + x, 20, 8, 0, 1, 0] for x in range(5)])


@pytest.mark.parametrize("threshold", [0.3, 1.0])
def test_filter_matches_kalman_filter_on_random_walk(threshold):
    motion, noise, rng = 0.5, 0.8, np.random.default_rng(0)
    observations = np.cumsum(rng.normal(0, motion, 15)) + rng.normal(0, noise, 15)
    state, mean, variance = particles.create(jnp.zeros(1), 20_000), 0.0, 0.0
    for observed, keys in zip(observations, jax.random.split(jax.random.key(0), (15, 2)), strict=True):
        gain = (variance + motion**2) / (variance + motion**2 + noise**2)
        mean, variance = mean + gain * (observed - mean), (1 - gain) * (variance + motion**2)
        state = particles.propagate(keys[0], state, jnp.array([motion]))
        log_likelihoods = -((state.states[:, 0] - observed) ** 2) / (2 * noise**2)
        total, state = particles.weight_sum(state, log_likelihoods), particles.reweigh(state, log_likelihoods)
        weights, states = np.exp(state.log_weights), np.asarray(state.states[:, 0])
        assert weights @ states == pytest.approx(mean, abs=0.04)
        assert weights @ (states - mean) ** 2 == pytest.approx(variance, rel=0.12)
        state = particles.resample(keys[1], state, threshold, total)


def test_weights_persist_until_sum_is_below_threshold():
    def update_particles(state, likelihoods):
        total = particles.weight_sum(state, np.log(likelihoods))
        return total, particles.resample(
            jax.random.key(0), particles.reweigh(state, np.log(likelihoods)), 0.3, total
        )

    total, state = update_particles(
        particles.Particles(jnp.array([[0.0], [1]]), np.log([0.6, 0.4])), [0.3, 0.9]
    )
    np.testing.assert_allclose([total, *np.exp(state.log_weights)], [0.54, 1 / 3, 2 / 3], rtol=1e-5)
    total, state = update_particles(state, [1e-9, 0.3])
    assert total == pytest.approx(0.2) and state.states.ravel().tolist() == [1, 1]


@pytest.mark.parametrize(
    "image",
    [FRAME, FRAME / 255, views.cut(FRAME, np.array([[2, 3], [1, 1]]), 30)],
    ids=["uint8", "float", "view"],
)
def test_scoring_function_gets_the_patch_at_each_pose(image):
    def score_corner(patches):
        return patches[:, 0, 0]

    scores = jax.jit(lambda image: particles.score_particles(score_corner, image, POSES, patch_size=8))(image)
    np.testing.assert_allclose(scores, FRAME[16, 4:9] @ [0.299, 0.587, 0.114] / 255, atol=1e-4)
    patch = jax.jit(lambda image: particles.extract_patches(image, POSES, patch_size=8, color=True)[0])(image)
    np.testing.assert_allclose(patch, FRAME[16:24, 4:12] / 255, atol=1e-4)


@pytest.mark.parametrize(
    ("score_patches", "image", "poses", "message"),
    [
        (jnp.mean, FRAME, POSES, r"must return shape \(5,\)"),
        (jnp.mean, FRAME, POSES[:, :4], "poses must have shape"),
        (jnp.mean, np.ones((3, 40, 50)), POSES, "image must have shape"),
    ],
)
def test_invalid_scoring_arguments_are_rejected(score_patches, image, poses, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: particles.score_particles(score_patches, image, poses))
