"""DLT's equations, on a tiny network. tests/integration/test_paper_trackers.py runs the whole tracker."""

import functools
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.core import boxes, candidates, losses, memory, particles, poses, views
from deeptrackjax.core.compiler import compile_tracker
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dlt import builder, low_rank, network, particle_filter, training
from deeptrackjax.trackers.dlt.architecture import Architecture
from deeptrackjax.trackers.dlt.config import DLTConfig
from deeptrackjax.trackers.dlt.normalization import PatchNormalization, extract_inputs

KEY = jax.random.key(0)
TINY = Architecture((10, 6))
CLASSIFIER = network.Classifier(TINY)
PATCHES = np.random.default_rng(0).random((4, 5, 1024), np.float32)  # Four minibatches of five.
LABELS = jax.device_get(candidates.make_shifted_candidates(np.tile([1, 0, 0.2, 0, 0.4], (4, 1))))
OPTIMIZER = training.make_optimizer(learning_rate=0.25, momentum=0.9, weight_decay=0.02)


class CustomClassifier(nn.Module):
    """Networks that a researcher might use in place of `network.Classifier`."""

    variant: str

    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(6)(x - 0.5))
        layer = nn.Dense(6, use_bias=self.variant != "no bias")
        hidden += layer(hidden)
        if self.variant == "layer norm":
            hidden = nn.LayerNorm()(hidden)
        if self.variant == "reused layer":
            hidden = layer(hidden)
        if self.variant == "tied kernel":
            hidden = hidden @ layer.variables["params"]["kernel"].T
        return 3 * nn.Dense(1, name="head")(hidden)[:, 0]


def make_params(classifier):
    """Returns random parameters, without compiling Flax's initializers."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(classifier.init, KEY, PATCHES[0])["params"]
    return jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / x.shape[0] ** 0.5), shapes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_epoch(implementation, classifier, params, max_grad_norm):
    compute_gradient = functools.partial(
        training.compute_clipped_gradient, loss=losses.balanced_squared, max_grad_norm=max_grad_norm
    )
    arguments = classifier, OPTIMIZER, compute_gradient
    if implementation is low_rank:
        return low_rank.run_epoch(*arguments, params, PATCHES, LABELS)
    (params, _), history = training.run_epoch(*arguments, (params, OPTIMIZER.init(params)), PATCHES, LABELS)
    return params, history


def assert_trees_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), actual, expected)


def test_epoch_is_momentum_sgd_with_weight_decay_and_clipping():
    @jax.jit
    def step(params, velocity, patches, iou):
        def loss(scores):
            return losses.balanced_squared(scores, iou).mean()

        scale = 0.01 / jnp.linalg.norm(jax.grad(loss)(network.compute_scores(TINY, params, patches)))
        gradient = jax.grad(lambda w: loss(network.compute_scores(TINY, w, patches)))(params)
        velocity = jax.tree.map(
            lambda v, g, w: 0.9 * v + scale * g + 0.02 * w * (w.ndim == 2), velocity, gradient, params
        )
        return jax.tree.map(lambda w, v: w - 0.25 * v, params, velocity), velocity

    params = make_params(CLASSIFIER)
    expected, velocity = params, jax.tree.map(np.zeros_like, params)
    for patches, iou in zip(PATCHES, LABELS.overlap, strict=True):
        expected, velocity = step(expected, velocity, patches, iou)
    assert_trees_close(run_epoch(training, CLASSIFIER, params, 0.01)[0], expected)


@pytest.mark.parametrize(
    ("classifier", "max_grad_norm"),
    [(CLASSIFIER, 0.01), (CLASSIFIER, 1e6), (CustomClassifier("residual"), 0.01)],
    ids=["clipped", "unclipped", "residual network"],
)
def test_low_rank_epoch_equals_reference_epoch(classifier, max_grad_norm):
    params = make_params(classifier)
    assert low_rank.is_supported(classifier, params, PATCHES)
    assert_trees_close(
        run_epoch(low_rank, classifier, params, max_grad_norm),
        run_epoch(training, classifier, params, max_grad_norm),
    )


@pytest.mark.parametrize("variant", ["layer norm", "no bias", "reused layer", "tied kernel"])
def test_low_rank_epoch_rejects_other_networks(variant):
    classifier = CustomClassifier(variant)
    assert not low_rank.is_supported(classifier, make_params(classifier), PATCHES)


def test_fine_tune_trains_unsupported_network_until_loss_tolerance():
    classifier = CustomClassifier("layer norm")
    params = make_params(classifier)
    fine_tune = jax.jit(
        functools.partial(
            training.fine_tune,
            classifier=classifier,
            loss=losses.balanced_squared,
            optimizer=training.make_optimizer(learning_rate=0.25, momentum=0.9, weight_decay=0),
            batch_size=5,
            max_epochs=3,
            max_grad_norm=0.06,
        )
    )
    for tolerance, epoch_count in (0.0, 3), (10.0, 1):
        (trained, _), history = jax.device_get(
            fine_tune(KEY, (params, None), PATCHES[0], memory.take(LABELS, 0), loss_tolerance=tolerance)
        )
        assert np.isfinite(history).sum() == epoch_count
        assert jax.tree.all(jax.tree.map(lambda new, old: np.any(new != old), trained, params))


@pytest.mark.parametrize(
    ("options", "scored_indices", "tolerance"),
    [
        ({}, list(range(100)), 1e-5),
        ({"use_bfloat16": True}, list(range(100)), 0.02),
        ({"prefilter_top_k": 2}, [17, 80], 0.02),
    ],
    ids=["float32", "bfloat16", "prefilter"],
)
def test_score_particles_matches_classifier(options, scored_indices, tolerance, monkeypatch):
    monkeypatch.setattr(particle_filter, "MAX_CPU_BATCH_SIZE", 40)
    monkeypatch.setattr(particle_filter, "supports_bfloat16", lambda: True)
    frame = np.random.default_rng(0).integers(256, size=(320, 320, 1), dtype=np.uint8)
    view, normalization = views.cut(frame, np.array([[0, 0], [1, 1]]), 320), PatchNormalization(1, 1, 0)
    tiles = jnp.float32(
        np.array([[16 + 32 * (i % 10), 16 + 32 * (i // 10), 32, 0, 1, 0] for i in range(100)])
    )

    @jax.jit
    def compute_scores(params, view):
        patches = extract_inputs(view, tiles, normalization, False)
        templates = jnp.stack([3 * patches[17] + 1, patches[80] / 2])
        scores = particle_filter.score_poses(
            tiles, view, params, templates, normalization, architecture=TINY, **options
        )
        return scores, CLASSIFIER.apply({"params": params}, patches)

    scores, expected = jax.device_get(compute_scores(make_params(CLASSIFIER), view))
    assert np.flatnonzero(scores > particle_filter.MASKED_SCORE).tolist() == scored_indices
    np.testing.assert_allclose(scores[scored_indices], expected[scored_indices], atol=tolerance)


def test_log_likelihood_is_confidence_minus_one_over_temperature():
    scores = np.log(np.float32([1, 3]))  # Confidences of 1/2 and 3/4.
    log_likelihoods = jax.jit(particles.compute_log_likelihoods)(scores, temperature=0.01)
    np.testing.assert_allclose(log_likelihoods, [-50, -25], rtol=1e-5)


def test_negatives_are_below_positive_iou_threshold():
    @jax.jit
    def compute_ious(box):
        negatives = training.sample_negatives(
            KEY, poses.convert_to_pose(box), 600, sigma=0.5, min_distance=0.3, rescaled_fraction=0.5
        )
        return boxes.overlap(poses.convert_to_box(negatives), box)

    assert 0.5 < np.asarray(compute_ious(np.float32([5, 5, 30, 50]))).max() < losses.DLT_POSITIVE_OVERLAP


def test_patches_are_invariant_to_brightness_unless_contrast_is_zero():
    @jax.jit
    def extract_patch(frame, contrast):
        view = views.cut(frame, np.array([[0, 0], [1, 1]]), 64)
        normalization = PatchNormalization(1, contrast, 0.5)
        return extract_inputs(view, jnp.array([[16.0, 16, 32, 0, 1, 0]]), normalization, False)[0]

    gray = np.random.default_rng(0).integers(128, size=(64, 64, 1), dtype=np.uint8)
    np.testing.assert_allclose(extract_patch(gray, 0.5), extract_patch(2 * gray + 1, 0.5), atol=0.01)
    np.testing.assert_allclose(extract_patch(gray, 0.0), gray[:32, :32].ravel() / 255, atol=1e-5)


def test_add_positive_keeps_pinned_slots_and_skips_low_confidence():
    add_positive = jax.jit(functools.partial(training.add_positive, min_confidence=0.2, pinned_count=2))
    positives = memory.Memory(np.zeros(4, np.float32), np.int32(1))
    for sample, confidence in (1, 0.9), (2, 0.9), (3, 0.9), (4, 0.1):
        positives = add_positive(positives, sample, confidence)
    assert positives.samples.tolist() == [0, 0, 3, 2]


def test_pose_uses_all_six_affine_parameters():
    pose = np.float32([50, 40, 20, np.pi / 2, 2, 0.5])
    np.testing.assert_allclose(jax.jit(poses.compute_axes)(pose), [[0, -40], [20, 20]], atol=1e-4)
    np.testing.assert_allclose(jax.jit(poses.convert_to_box)(pose), [40, 20, 20, 40])


def test_make_tracker_rejects_invalid_weights_files(tmp_path):
    mismatched, truncated = tmp_path / "mismatched", tmp_path / "cut"
    weight_files.save_encoder(mismatched, make_params(CLASSIFIER)["encoder"], Architecture((10, 7)), {})
    truncated.write_bytes(mismatched.read_bytes()[:-100])
    for path, message in (
        (mismatched, "does not fit"),
        (truncated, "truncated"),
        (weight_files.FACE_CUE_PATH, "class cue, not"),
    ):
        with pytest.raises(deeptrackjax.InputError, match=message):
            deeptrackjax.make_tracker("dlt", weights=path)


@pytest.mark.parametrize(
    ("motion_units", "expected"), [("relative", [20, 20, 2.5]), ("pixels", [0.5, 0.5, 4])]
)
def test_motion_sigmas_depend_on_target_size_only_in_relative_units(motion_units, expected):
    config = DLTConfig(motion_units=motion_units, translation_sigma=0.5, scale_sigma=0.125)
    compute_sigmas = jax.jit(functools.partial(particle_filter.compute_motion_sigmas, config))
    sigmas = compute_sigmas(np.float32([50, 40, 20, 0, 4, 0]))  # The target is 20x80 pixels.
    np.testing.assert_allclose(np.asarray(sigmas)[:3], expected)


def test_settings_reach_initialization_scoring_and_fine_tuning(monkeypatch):
    """The tracker is only traced, so these settings cost no compilation."""
    for name in "make_optimizer", "fine_tune", "sample_negatives", "add_positive":
        monkeypatch.setattr(training, name, mock.Mock(wraps=getattr(training, name)))
    monkeypatch.setattr(particle_filter, "score_poses", mock.Mock(wraps=particle_filter.score_poses))
    monkeypatch.setattr(network, "init_encoder", mock.Mock(wraps=network.init_encoder))
    config = DLTConfig(
        pretrained=False,
        shortlist=7,
        bfloat16=False,
        rate=0.3,
        momentum=0.6,
        weight_decay=0.02,
        gradient_limit=0.01,
        rescaled_share=0.4,
        first_positives=2,
        least_confidence=0.7,
    )
    # Without hyperparameters, so that the mocks receive values instead of tracers.
    tracker = compile_tracker("dlt", builder.build_dlt(config, losses.balanced_squared, None))
    frame = np.zeros((8, 8), np.uint8)
    jax.eval_shape(tracker.step, jax.eval_shape(tracker.init, KEY, frame, np.float32([1, 1, 4, 4])), frame)

    network.init_encoder.assert_called()
    training.make_optimizer.assert_called_with(0.3, 0.6, 0.02)
    for function, expected in [
        (particle_filter.score_poses, {"prefilter_top_k": 7, "use_bfloat16": False}),
        (training.fine_tune, {"max_grad_norm": 0.01}),
        (training.sample_negatives, {"rescaled_fraction": 0.4}),
        (training.add_positive, {"pinned_count": 2, "min_confidence": 0.7}),
    ]:
        assert {name: function.call_args.kwargs[name] for name in expected} == expected
