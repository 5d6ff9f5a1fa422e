"""DeepTrack's equations, on tiny regions. tests/integration/test_paper_trackers.py runs the whole tracker."""

import functools
import math
from unittest import mock

import jax
import numpy as np
import pytest
import scipy.signal

import deeptrackjax
from deeptrackjax.core import boxes, candidates, compiler, losses, memory, optim, patches, views
from deeptrackjax.core.cues import grey, normalise_locally, planes
from deeptrackjax.trackers.deeptrack import builder, cues, network, samples, training
from deeptrackjax.trackers.deeptrack import pool as pools
from deeptrackjax.trackers.deeptrack.config import DeepTrackConfig

KEY = jax.random.key(0)
FIRST_STEP = 4  # Algorithm 1 starts at cue 4 mod K.


@functools.cache
def make_weights(cue_count):
    """Returns random weights, with nonzero biases."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(lambda: network.init_weights(KEY, cue_count))
    weights = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), shapes)
    return weights._replace(filters=jax.tree.map(lambda x: x / 20, weights.filters))


def compute_reference_features(filters, patch):
    window = np.exp(-network.WINDOW_DECAY * ((np.mgrid[-4:5, -4:5] / 4) ** 2).sum(axis=0))
    window /= np.sqrt(np.mean(window**2))
    maps = patch[None]
    for name, size, gain in ("first", 10, 1), ("second", 1, window):
        layer = filters["params"][name]
        kernels = layer["kernel"].transpose(1, 3, 0, 2) * gain
        logits = np.stack([scipy.signal.correlate(maps, kernel, "valid")[0] for kernel in kernels])
        activations = 1 / (1 + np.exp(-logits - layer["bias"][:, None, None])) - 0.5
        maps = activations.reshape(len(kernels), size, 2, size, 2).mean(axis=(2, 4))
    return maps.ravel()


@jax.jit
def compute_scores(weights, images):
    return network.compute_scores(weights, network.transform_images(images))


def test_network_is_two_stages_of_convolution_sigmoid_and_pooling():
    weights, images = make_weights(3), np.random.default_rng(0).normal(size=(3, 2, 36, 36)).astype(np.float32)
    scores, joint = np.asarray(compute_scores(weights, images)), weights.joint["params"]
    for region, row, column in (0, 0, 0), (1, 2, 1):
        cue_patches = images[:, region, 2 * row : 2 * row + 32, 2 * column : 2 * column + 32]
        features = [
            compute_reference_features(memory.take(weights.filters, i), cue_patches[i]) for i in range(3)
        ]
        outputs = np.tensordot(joint["kernel"], features) + joint["bias"]
        assert scores[region, row, column] == pytest.approx(outputs[0] - outputs[1], abs=1e-4)


def test_backpropagation_equals_automatic_differentiation():
    @jax.jit
    def compute_gradients(weights, images, score_gradient):
        spectra = network.transform_images(images)
        activations = network.compute_activations(weights.filters, spectra)
        _, vjp = jax.vjp(
            lambda w: network.compute_joint_scores(
                w.joint, network.compute_activations(w.filters, spectra).features
            ),
            weights,
        )
        cues = np.arange(3)
        return network.compute_filter_gradient(weights, spectra, activations, score_gradient, cues), vjp(
            score_gradient
        )[0].filters

    rng = np.random.default_rng(0)
    arguments = (np.float32(rng.normal(size=shape)) for shape in ((3, 2, 36, 36), (2, 3, 3)))
    gradients = compute_gradients(make_weights(3), *arguments)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), *gradients)


def test_regions_equal_dense_resampling():
    pixels = np.random.default_rng(0).integers(256, size=(100, 100, 3), dtype=np.uint8)
    view = views.cut(pixels, np.int32([[0, 0], [1, 1]]), 100)
    # Upsampled, downsampled by the maximum factor, and partly outside the view.
    patch_boxes = np.float32([[40.3, 20.6, 12, 15], [10, 10, 80, 80], [-9.5, 70.2, 50, 41]])

    @jax.jit
    def crop_regions(view):
        color_cue, region_boxes = cues.make_user_cue(lambda rgb: rgb[0]), boxes.scaled(patch_boxes, 40 / 32)
        crop = jax.vmap(functools.partial(patches.crop, side=40), (None, 0))
        expected = cues.Regions(
            crop(grey(view.pixels), region_boxes), crop(planes(view.pixels), region_boxes)
        )
        return cues.crop_regions(view, patch_boxes, 40, [color_cue]), expected

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), *crop_regions(view))


def test_paper_score_matches_its_formula():
    assert jax.jit(network.compute_paper_score)(math.log(3)) == pytest.approx(0.75 * math.exp(0.75 - 0.25))


@functools.partial(jax.jit, static_argnames=("max_steps", "coordinate_descent"))
def train_network(weights, class_filters, loss_tolerance, max_steps, coordinate_descent=True):
    """Runs Algorithm 1 on the nine patches of one region, with three cues and a class cue."""
    images = np.random.default_rng(0).normal(size=(4, 1, 36, 36)).astype(np.float32)
    labels = candidates.make_shifted_candidates(np.linspace(0, 1, 9))
    config = DeepTrackConfig(rate=0.03, coordinate_descent=coordinate_descent)
    return training.train_network(
        KEY,
        weights,
        samples.Batch(network.transform_images(images), np.arange(9), labels),
        (np.int32(FIRST_STEP), ({}, {}) if coordinate_descent else {}),
        max_steps,
        config=config.with_tracers({"minimal_loss": loss_tolerance}),
        loss=losses.structural,
        class_filters=class_filters,
    )


@pytest.mark.parametrize(
    ("options", "loss_tolerance", "step_count", "is_trained"),
    [
        ({"max_steps": 2}, 0.0, 2, [False, True, True]),
        ({"max_steps": 2}, 5.0, 0, [False, False, False]),
        ({"max_steps": 5, "coordinate_descent": False}, 0.0, 2, [True, True, True]),
    ],
    ids=["one cue per step", "loss below tolerance", "ordinary SGD"],
)
def test_algorithm_1_trains_expected_cues(options, loss_tolerance, step_count, is_trained):
    weights = make_weights(4)._replace(filters=memory.take(make_weights(4).filters, slice(3)))
    class_filters = memory.take(make_weights(4).filters, np.array([3]))
    result = jax.device_get(train_network(weights, class_filters, loss_tolerance, **options))

    before, after = (w.filters["params"]["first"]["kernel"] for w in (weights, result.weights))
    assert (before != after).any(axis=(1, 2, 3, 4)).tolist() == is_trained
    is_joint_changed = weights.joint["params"]["kernel"] != result.weights.joint["params"]["kernel"]
    assert is_joint_changed.any(axis=(0, 2)).tolist() == [step_count > 0] * 4
    history = result.losses[np.isfinite(result.losses)]
    assert result.step_count == FIRST_STEP + step_count and len(history) == step_count + 1
    assert (history[-1] < history[0]) == (step_count > 0) and not result.has_diverged
    # The final loss is reproduced with the original class filters, so training left them unchanged.
    retested = train_network(result.weights, class_filters, 5.0, max_steps=2)
    assert retested.losses[0] == pytest.approx(history[-1], rel=1e-4)


@pytest.mark.parametrize(
    ("normalize_gradients", "direction"), [(False, [3, 1, 1]), (True, np.array([1, -1, 1]) / 3**0.5)]
)
def test_optimizer_decays_weights_and_optionally_normalizes_gradient(normalize_gradients, direction):
    gradient = {"second": {"kernel": np.float32([3, 1]).reshape(2, 1, 1, 1), "offset": np.float32([1])}}
    params = jax.tree.map(np.ones_like, gradient)
    sgd = training.make_optimizer(0.1, 0.5, normalize_gradients)
    updates, _ = jax.jit(sgd.update)(gradient, sgd.init(params), params)
    flat_updates = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(updates)])
    np.testing.assert_allclose(flat_updates, -0.1 * (np.array(direction) + 0.5), atol=1e-6)


def test_pool_updates_adds_and_replaces_lowest_rank():
    @jax.jit
    def store_model(pool, parent_slot, model, should_add):
        return pools.store_model(pool, parent_slot, model, model * np.ones(2, np.float32), should_add)[0]

    pool = jax.jit(pools.init_pool, static_argnums=2)(np.float32(1), np.ones(2, np.float32), 3)
    pool = store_model(pool, 0, 2.0, should_add=False)
    assert int(pool.size) == 1 and pool.models.tolist()[0] == 2
    pool = store_model(store_model(pool, 0, 3.0, should_add=True), 1, 4.0, should_add=True)
    assert int(pool.size) == 3 and pool.models.tolist() == [2, 3, 4]
    for slot, test_loss in (0, 0.1), (1, 0.8), (2, 0.4):
        pool = jax.jit(pools.update_ranks)(pool, slot, test_loss, decay=1.0)
    np.testing.assert_allclose(pool.ranks, [1.9, 1.2, 1.6], rtol=1e-6)
    pool = store_model(pool, 2, 5.0, should_add=True)
    assert int(pool.size) == 3 and pool.models.tolist() == [2, 5, 4]
    assert np.asarray(pool.prototypes)[:, 0].tolist() == [1, 5, 4]  # The update kept slot 0's prototype.


def test_pool_of_one_replaces_its_model_when_adding():
    @jax.jit
    def add_model(model, prototype):
        return pools.store_model(pools.init_pool(model, prototype, 1), 0, 2 * model, 2 * prototype, True)

    pool, slot = jax.device_get(add_model(np.float32(1), np.ones(2, np.float32)))
    assert (slot, pool.size, pool.models.tolist()) == (0, 1, [2])


def test_nearest_models_are_found_in_principal_subspace():
    @jax.jit
    def find_nearest(pool, descriptors):
        distances = pools.compute_distances(pool, descriptors, 16)
        return distances, pools.find_nearest_models(distances, 2)

    prototypes = np.float32([[0, 0, 0], [4, 0, 0], [10, 0, 0], [3, 0, 9]])
    pool = pools.Pool(None, prototypes, np.zeros(4), np.int32(3))
    distances, is_nearest = find_nearest(pool, np.float32([[3, 0, 9], [9, 5, 0]]))
    np.testing.assert_allclose(distances, [[9, 1, 49, np.inf], [81, 25, 1, np.inf]], atol=1e-3)
    assert is_nearest.tolist() == [[True, True, False, False], [False, True, True, False]]


def test_cues_are_computed_by_name():
    @jax.jit
    def compute_images(regions):
        built_in = [cues.make_built_in_cue(name) for name in ("contrast-2-.5", "gradient")]
        images = cues.compute_cue_images([*built_in, cues.make_user_cue(lambda rgb: rgb[2])], regions)
        contrast = normalise_locally(regions.gray, 2, 0.5, cues.CONTRAST_FLOOR)
        return images, [contrast, cues.compute_gradient_image(regions.gray), 1 - regions.gray]

    gray = np.random.default_rng(0).random((2, 40, 40), np.float32)
    images, expected = compute_images(cues.Regions(gray, np.stack([gray, gray, 1 - gray], axis=1)))
    np.testing.assert_allclose(images, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("cue", "message"),
    [
        ("hog", "unknown cue 'hog'"),
        ("0", "unknown cue '0'; give names such as contrast-3-1, contrast-3-3, contrast-5-5, gradient"),
        (0, "cues must be of type str"),
        ("contrast-0-1", "above 0 and at most 100"),
        ("custom.py:missing", "has no function 'missing'"),
        ("custom.py:planes", r"one image of shape \(72, 72\), not \(3, 72, 72\)"),
        ("custom.py:ratio", "NaN or inf on a black region"),
        ("custom.py:broken", "fails on RGB planes of shape .*AttributeError"),
    ],
)
def test_make_tracker_rejects_invalid_cue(cue, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.py").write_text(
        "planes = lambda rgb: rgb\nratio = lambda rgb: rgb[0] / rgb[1]\nbroken = lambda rgb: rgb.red"
    )
    with pytest.raises(deeptrackjax.InputError, match=message):
        deeptrackjax.make_tracker("deeptrack", cues=["gradient", cue])


def test_ablation_settings_reach_state_and_training(monkeypatch):
    """The tracker is only traced, so these settings cost no compilation."""
    for module, name in (training, "make_optimizer"), (optim, "run_sgd"):
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
    config = DeepTrackConfig(
        cues=("gradient",),
        pool_size=1,
        coordinate_descent=False,
        fixed_steps=False,
        rate=0.3,
        steps=5,
        minimal_loss=0.2,
    )
    tracker = compiler.compile_tracker("deeptrack", builder.build_deeptrack(config, losses.structural, None))
    frame = np.zeros((8, 8), np.uint8)
    state = jax.eval_shape(tracker.init, KEY, frame, np.float32([1, 1, 4, 4]))
    state, _ = jax.eval_shape(tracker.step, state, frame)

    assert {leaf.shape[:2] for leaf in jax.tree.leaves(state.model.pool.models.filters)} == {(1, 1)}
    assert training.make_optimizer.call_args_list == [mock.call(0.3, 0, False)] * 2
    expected = {"max_steps": 5, "loss_tolerance": 0.2}
    assert {name: optim.run_sgd.call_args.kwargs[name] for name in expected} == expected
