"""States of `dlt`, `deeptrack` and `deeptrack-face` in the released formats 1, 2 and 6.

states_version_1.json lists the arrays of format 1, at each tracker's default settings.
"""

import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import deeptrackjax
from deeptrackjax.io import tensors
from deeptrackjax.trackers import weight_files
from tests.helpers import DATA_DIRECTORY, ROOT

LAYOUTS = json.loads((DATA_DIRECTORY / "states_version_1.json").read_text())
FILTERS_PREFIX = "model.pool.models.filters."

make_tracker = functools.cache(deeptrackjax.make_tracker)


def make_arrays(name, version, extra_shapes=None):
    """Returns the arrays of tracker `name` in format `version`, each filled with a distinct number."""
    shapes = dict(extra_shapes or {})
    if name == "dlt" and version >= 2:
        shapes |= {"model.framing.context": [], "model.framing.contrast": []}
    if name == "dlt" and version == 6:
        shapes |= {"model.framing.local_contrast": [], "model.ages": [11]}
    if name != "dlt" and version == 6:
        shapes |= {"model.context": []}
    layout = LAYOUTS[name] | {key: ("float32", shape) for key, shape in shapes.items()}
    arrays = {key: np.full(layout[key][1], index, layout[key][0]) for index, key in enumerate(layout)}
    if name == "deeptrack-face":
        for path, class_filter in tensors.flatten_tree(load_face_detector().filters).items():
            key = FILTERS_PREFIX + path
            arrays[key][:, -1:] = class_filter
            arrays[key] = arrays[key] if version <= 2 else arrays[key][:, :-1].copy()
    return arrays


@functools.cache
def load_face_detector():
    return jax.device_get(weight_files.load_detector(weight_files.FACE_CUE_PATH))


@pytest.fixture
def load_arrays(tmp_path):
    """Writes `arrays` as a state in format `version`, and loads it with `tracker`."""

    def load_arrays(arrays, version, tracker):
        header = {"kind": "a tracker's state", "format_version": version, "tracker": tracker.name}
        safetensors.numpy.save_file(arrays, tmp_path / "state", {"deeptrackjax": json.dumps(header)})
        return deeptrackjax.load_state(tmp_path / "state", tracker)

    return load_arrays


def assert_arrays_equal(state, expected):
    actual = tensors.flatten_tree(state._replace(diverged=None))
    assert actual.keys() == expected.keys()
    assert [key for key in actual if not np.all(actual[key] == expected[key])] == []


@pytest.mark.parametrize("version", [1, 2, 6])
def test_dlt_state_keeps_every_array(version, load_arrays):
    arrays = make_arrays("dlt", version)
    state = load_arrays(arrays, version, make_tracker("dlt"))
    changed = {
        "model.initial_size": arrays.pop("model.first_size"),
        "model.frames_since_update": arrays.pop("model.frames_since_tuning"),
        "model.positive_ages": arrays.pop("model.ages", 0),
        "model.normalization.context": arrays.pop("model.framing.context", 1),
        "model.normalization.contrast": arrays.pop("model.framing.contrast", 0),
        "model.normalization.local_contrast": arrays.pop("model.framing.local_contrast", 0),
    }
    assert_arrays_equal(state, arrays | changed)


@pytest.mark.parametrize("version", [1, 2, 6])
@pytest.mark.parametrize("name", ["deeptrack", "deeptrack-face"])
def test_deeptrack_state_keeps_every_trained_array(name, version, load_arrays):
    arrays = make_arrays(name, version)
    state = load_arrays(arrays, version, make_tracker(name))
    changed = {
        "model.initial_size": arrays.pop("model.first_size"),
        "model.step_count": arrays.pop("model.step"),
        "model.context": arrays.pop("model.context", np.float32(1.22)),
        "model.replay_buffer.added": arrays.pop("model.past.added"),
        "model.replay_buffer.samples.regions.gray": arrays.pop("model.past.samples.grey"),
        "model.replay_buffer.samples.iou": arrays.pop("model.past.samples.overlap"),
        **{key: array[:, :4] for key, array in arrays.items() if key.startswith(FILTERS_PREFIX)},
    }
    assert_arrays_equal(state, arrays | changed)


def test_deeptrack_state_keeps_color_regions(load_arrays):
    cues = "contrast-3-1", "contrast-3-3", "gradient", f"{ROOT}/examples/colour_cue.py:red_green"
    arrays = make_arrays("deeptrack", 6, {"model.past.samples.colour": [50, 3, 3, 72, 72]})
    state = load_arrays(arrays, 6, make_tracker("deeptrack", cues=cues))
    assert np.array_equal(
        state.model.replay_buffer.samples.regions.color, arrays["model.past.samples.colour"]
    )


def test_deeptrack_state_without_context_takes_explicit_setting(load_arrays):
    tracker = make_tracker("deeptrack", context=2)
    assert float(load_arrays(make_arrays("deeptrack", 2), 2, tracker).model.context) == 2
    arrays = make_arrays("deeptrack", 6)
    assert float(load_arrays(arrays, 6, tracker).model.context) == arrays["model.context"] != 2


def test_deeptrack_state_with_other_class_filters_is_rejected(load_arrays):
    arrays = make_arrays("deeptrack-face", 2)
    arrays[f"{FILTERS_PREFIX}params.first.kernel"][:, -1] *= 1.01
    with pytest.raises(deeptrackjax.InputError, match="it is a state for another class cue"):
        load_arrays(arrays, 2, make_tracker("deeptrack-face"))


@pytest.mark.parametrize(("name", "version"), [("dlt", 1), ("deeptrack-face", 2), ("deeptrack", 6)])
def test_state_gains_initial_state_of_user_optimizer(name, version, load_arrays):
    arrays = make_arrays(name, version)
    expected = tensors.flatten_tree(load_arrays(arrays, version, make_tracker(name))._replace(diverged=None))
    state = load_arrays(arrays, version, make_tracker(name, optimizer="optax:adam(learning_rate=0.001)"))
    added = jax.tree.leaves(state.model.optimizer_state)
    assert added and not any(np.any(array) for array in added)
    assert_arrays_equal(state._replace(model=state.model._replace(optimizer_state=None)), expected)
