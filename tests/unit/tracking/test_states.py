"""What `load_state` rejects. The migrations of earlier formats are tested with each tracker."""

import jax
import numpy as np
import pytest

import deeptrackjax
from deeptrackjax import InputError
from deeptrackjax.io import tensors
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.deeptrack.config import PAPER_CUES
from deeptrackjax.trackers.dlt import network
from deeptrackjax.trackers.dlt.architecture import Architecture
from deeptrackjax.tracking import states
from tests.helpers import STUB_TRACKER


def write_header(path, tracker, version=states.FORMAT_VERSION):
    """Writes a state without arrays, which is enough for the checks that precede loading them."""
    tensors.save_tree(
        path, states.KIND, [], {"tracker": tracker.name, "settings": dict(tracker.binding)}, version
    )
    return path


def test_load_rejects_other_tracker(tmp_path, make_small_tracker):
    path = write_header(tmp_path / "state", make_small_tracker(STUB_TRACKER))
    with pytest.raises(InputError, match="a state of template, not of deeptrack"):
        deeptrackjax.load_state(path, deeptrackjax.make_tracker("deeptrack"))


def test_load_rejects_later_format_version(tmp_path, make_small_tracker):
    tracker = make_small_tracker(STUB_TRACKER)
    with pytest.raises(InputError, match="version 99: upgrade"):
        deeptrackjax.load_state(write_header(tmp_path / "state", tracker, 99), tracker)


@pytest.mark.parametrize(
    ("name", "bound_setting", "free_setting"),
    [
        ("fast", {"hue_gain": 1.0}, {"lost_below": 0.1}),
        ("dlt", {"first_positives": 5}, {"threshold": 0.5}),
        ("deeptrack", {"cues": PAPER_CUES[::-1]}, {"hypotheses": 100}),
    ],
)
def test_load_requires_equal_binding(name, bound_setting, free_setting, tmp_path):
    tracker = deeptrackjax.make_tracker(name)
    path = write_header(tmp_path / "state", tracker)
    with pytest.raises(InputError, match=f"does not fit: it is a state for {[*bound_setting][0]}="):
        deeptrackjax.load_state(path, deeptrackjax.make_tracker(name, **bound_setting))
    assert deeptrackjax.make_tracker(name, **free_setting).binding == tracker.binding


def test_saved_state_loads_with_change_of_unbound_setting_only(tmp_path, make_small_tracker, scene):
    tracker = make_small_tracker(STUB_TRACKER)
    state = tracker.init(jax.random.key(0), scene[0][0], scene[1][0])
    deeptrackjax.save_state(tmp_path / "state", tracker, state)
    loaded = deeptrackjax.load_state(tmp_path / "state", make_small_tracker(STUB_TRACKER, rate=0.5))
    jax.tree.map(np.testing.assert_array_equal, loaded, state)
    with pytest.raises(InputError, match="it is a state for side=32, not 24"):
        deeptrackjax.load_state(tmp_path / "state", make_small_tracker(STUB_TRACKER, side=24))


def test_load_rejects_other_encoder_architecture(tmp_path):
    def make_tracker(activation):
        architecture = Architecture((10, 6), activation)
        shapes = jax.eval_shape(lambda: network.init_encoder(jax.random.key(0), architecture))
        encoder = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
        weight_files.save_encoder(tmp_path / activation, encoder, architecture, {})
        return deeptrackjax.make_tracker("dlt", weights=tmp_path / activation)

    path = write_header(tmp_path / "state", make_tracker("tanh"))
    with pytest.raises(InputError, match="activation=tanh, not sigmoid"):
        deeptrackjax.load_state(path, make_tracker("sigmoid"))


def test_load_rejects_other_class_cue(tmp_path):
    detector = jax.device_get(weight_files.load_detector(weight_files.FACE_CUE_PATH))
    weight_files.save_detector(tmp_path / "cue", jax.tree.map(lambda x: 1.01 * x, detector), {})
    path = write_header(tmp_path / "state", deeptrackjax.make_tracker("deeptrack-face"))
    with pytest.raises(InputError, match="it is a state for weights="):
        deeptrackjax.load_state(path, deeptrackjax.make_tracker("deeptrack-face", weights=tmp_path / "cue"))


def test_load_rejects_unexpected_array(tmp_path):
    tensors.save_tree(tmp_path / "file", "arrays", [np.zeros(1), np.zeros(1)], {})
    with pytest.raises(InputError, match="unexpected array 1"):
        tensors.load_tree(tmp_path / "file", [np.zeros(1)])
