"""States of `fast`, `robust` and `precise` from earlier releases load, and continue tracking.

Each fast_COMMIT.safetensors was saved by that release after frame 3 of `scene`, with the settings of the
`tracker` fixture. States of the other two are too large to store, so JSON files list their arrays.
"""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import deeptrackjax
from deeptrackjax.core import boxes
from deeptrackjax.evaluation.contract import stepped
from deeptrackjax.tracking import states
from tests.helpers import DATA_DIRECTORY

pytestmark = pytest.mark.xdist_group("dcf-migration")  # One worker compiles the `tracker` fixture.

COMMITS = {1: "0d2690e", 2: "53b5022", 6: "b570cb6"}  # By format version.


@pytest.fixture(scope="module")
def tracker():
    return deeptrackjax.make_tracker("fast", cells=16, memory_size=2)


@pytest.fixture
def load_released_state(tracker, tmp_path):
    def load_state(version, changes=None):
        """Loads the state in format `version`, with the arrays in `changes` replaced."""
        path = DATA_DIRECTORY / f"fast_{COMMITS[version]}.safetensors"
        if changes:
            arrays = safetensors.numpy.load_file(path)
            arrays |= {name: np.array(value, arrays[name].dtype) for name, value in changes.items()}
            path = write_state(tmp_path / "edited", "fast", version, arrays)
        return deeptrackjax.load_state(path, tracker)

    return load_state


def write_state(path, name, version, arrays):
    header = {"kind": "a tracker's state", "format_version": version, "tracker": name}
    safetensors.numpy.save_file(arrays, path, {"deeptrackjax": json.dumps(header)})
    return path


def assert_tracks_scene(tracker, state, scene):
    frames, ground_truth = scene
    state, estimates = stepped(tracker, state, frames[4:])
    assert not estimates.lost.any() and boxes.overlap(estimates.box, ground_truth[4:]).min() > 0.7
    assert estimates.confidence[-1] > 0.5 and np.any(np.asarray(state.model.templates)[0])
    assert not state.needs_redetection
    return state


@pytest.mark.parametrize("version", COMMITS)
def test_released_state_continues_tracking(tracker, load_released_state, scene, version):
    assert_tracks_scene(tracker, load_released_state(version), scene)


def test_version_6_continues_to_same_box_as_its_release(tracker, load_released_state, scene):
    _, estimates = stepped(tracker, load_released_state(6), scene[0][4:])
    np.testing.assert_allclose(estimates.box[-1], [11.365, 70.936, 40.941, 33.317], atol=0.05)


def test_version_6_without_templates_recovers_them(tracker, load_released_state, scene):
    state = load_released_state(6, {"model.primed": False})
    assert state.needs_redetection and not np.any(np.asarray(state.model.templates))
    assert_tracks_scene(tracker, state, scene)


def test_state_without_templates_survives_save_and_load(tracker, load_released_state, scene, tmp_path):
    deeptrackjax.save_state(tmp_path / "state", tracker, load_released_state(1))
    assert_tracks_scene(tracker, deeptrackjax.load_state(tmp_path / "state", tracker), scene)


def test_state_without_templates_gives_same_boxes_under_scan(tracker, load_released_state, scene):
    state, frames = load_released_state(2), scene[0][4:]
    _, scanned = jax.lax.scan(tracker.step, state, frames)
    np.testing.assert_allclose(scanned.box, stepped(tracker, state, frames)[1].box, atol=0.05)


def test_lost_state_is_redetected_on_device(tracker, load_released_state, scene):
    state = load_released_state(6, {"model.course.lost_frames": 3})
    frames, last_box = np.roll(scene[0][4:], 130, axis=2), scene[1][-1] + [130, 0, 0, 0]
    _, estimates = stepped(tracker, state, map(jax.device_put, frames))  # The path that `scan` takes.
    assert estimates.lost[0] and not estimates.lost[-1] and boxes.overlap(estimates.box[-1], last_box) > 0.7
    np.testing.assert_allclose(estimates.box, stepped(tracker, state, frames)[1].box, atol=0.05)


def test_rotated_filter_is_learned_again(tracker, load_released_state, scene):
    state = load_released_state(2, {"model.pose.angle": np.pi})
    assert not np.any(np.asarray(state.model.appearance.samples["fixed"].weights))
    state = assert_tracks_scene(tracker, state, scene)
    assert state.model.appearance.mean_peaks["fixed"] > 0.1


def test_lost_state_without_templates_waits_for_target(tracker, load_released_state, scene):
    state = load_released_state(2, {"model.lost_frames": 3})
    state, estimates = stepped(tracker, state, np.full_like(scene[0][:3], 90))
    assert estimates.lost.all() and not np.any(np.asarray(state.model.templates))
    assert_tracks_scene(tracker, state, scene)


@pytest.mark.parametrize(("window", "expected"), [([[0, 0], [0, 0]], False), ([[0, 0], [2, 1]], True)])
def test_version_2_window_of_zeros_means_no_redetection(load_released_state, window, expected):
    state = load_released_state(2, {"model.lost_frames": 1, "scout_window": window})
    assert state.needs_redetection == expected and state.redetection_window.tolist() == window


def test_robust_keeps_learned_arrays_of_version_1(resnet_directory, tmp_path):
    layout = json.loads((DATA_DIRECTORY / "states_version_1.json").read_text())["robust"]
    old = {path: np.full(shape, i, dtype) for i, (path, (dtype, shape)) in enumerate(layout.items())}
    old["model.usual"] = np.float32([1, 2, 3, 4])
    robust = deeptrackjax.make_tracker("robust", weights=resnet_directory)
    state = deeptrackjax.load_state(write_state(tmp_path / "state", "robust", 1, old), robust).model
    model = state.appearance
    assert state.motion.lost_frames == old["model.lost_frames"]
    np.testing.assert_array_equal(model.histograms, old["model.histograms"])
    np.testing.assert_array_equal(model.projection.axes, old["model.network.projection"])
    for index, name in enumerate(["fixed", "deep"]):
        np.testing.assert_array_equal(model.filters[name].weights, old[f"model.filters.{index}.weights"])
        np.testing.assert_array_equal(model.samples[name].features, old[f"model.samples.{index}.cues"])
        assert model.mean_peaks[name] == old["model.usual"][index]


@pytest.mark.parametrize(
    ("name", "expected_renames"),
    [
        ("robust", {"model.usual.deep": "model.appearance.mean_peaks.deep"}),
        (
            "precise",
            {
                "model.bank.added": "model.bank.entry_count",
                "model.course.missed": "model.motion.missed_frames",
                "model.framing.fit": "model.prompt_fit.iou",
                "model.guide.course.claim": "model.base.motion.prediction",
            },
        ),
    ],
)
def test_version_6_arrays_map_onto_current_state(make_small_tracker, name, expected_renames):
    old_paths = json.loads((DATA_DIRECTORY / "state_paths_version_6.json").read_text())[name]
    tracker = make_small_tracker(name)
    leaves = jax.tree.leaves_with_path(states.get_state_shapes(tracker)._replace(diverged=None))
    shapes = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    migrated = states.migrate_state(tracker, 6, {path: path for path in old_paths}, shapes)
    assert migrated.keys() == {path for path, shape in shapes.items() if 0 not in shape.shape}
    assert len(migrated) == len(old_paths) - 1  # Without "primed".
    assert {migrated[new]: new for new in expected_renames.values()} == expected_renames
