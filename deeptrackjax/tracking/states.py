"""Saves and loads a tracker's state."""

import functools
import json
import os
from pathlib import Path
from typing import cast

import jax
import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.tracker import Arrays, Shapes, State, Tracker
from deeptrackjax.io import tensors

KIND = "a tracker's state"
FORMAT_VERSION = 7
OPTIMIZER_PREFIX = "model.optimizer_state."
RENAMED_IN_7 = {"scout_window": "redetection_window", "scouting": "needs_redetection"}


def save_state(path: str | os.PathLike, tracker: Tracker, state: State) -> None:
    """Writes `state` to `path` atomically, with the name and `binding` of `tracker`."""
    if state.diverged:
        raise InputError(f"{path} is left as it was: the state's loss has become NaN or infinite")
    metadata = {"tracker": tracker.name, "settings": dict(tracker.binding)}
    tensors.save_tree(Path(path), KIND, state._replace(diverged=None), metadata, FORMAT_VERSION)


def load_state(path: str | os.PathLike, tracker: Tracker) -> State:
    """Reads the state at `path`, written by `save_state` in this or an earlier release.

    `tracker` must have the same name and `binding`. With the same loss, optimizer and settings, it continues
    to the same boxes. A state of the tracker's own optimizer may continue with another.
    """
    metadata = tensors.read_metadata(Path(path), KIND, FORMAT_VERSION)
    if metadata["tracker"] != tracker.name:
        raise InputError(f"{path} is a state of {metadata['tracker']}, not of {tracker.name}")
    saved_settings = metadata.get("settings", {})  # Versions 1 and 2 record none.
    for name, value in json.loads(json.dumps(dict(tracker.binding))).items():
        if saved_settings.get(name, value) != value:
            raise InputError(
                f"{path} does not fit: it is a state for {name}={saved_settings[name]}, not {value}"
            )
    migrate = functools.partial(migrate_state, tracker, metadata["format_version"])
    state = tensors.load_tree(Path(path), get_state_shapes(tracker)._replace(diverged=None), migrate)
    return jax.device_put(state._replace(diverged=cast(jax.Array, np.False_)))


def migrate_state(tracker: Tracker, version: int, arrays: Arrays, shapes: Shapes) -> Arrays:
    """Converts the `arrays` of a state in format `version` to the current `shapes` of `tracker`."""
    arrays = {RENAMED_IN_7.get(name, name): array for name, array in arrays.items()}
    arrays |= _make_optimizer_state(arrays, shapes)
    return tracker.upgrade(version, arrays, shapes) if tracker.upgrade else arrays


def get_state_shapes(tracker: Tracker) -> State:
    """Returns the shapes and dtypes of the tracker's state."""
    assert tracker.get_state_shapes
    return tracker.get_state_shapes()


def _make_optimizer_state(arrays: Arrays, shapes: Shapes) -> Arrays:
    """Returns the initial state of a user's optimizer, which is all zeros, unless `arrays` has its state."""
    expected = {name: shape for name, shape in shapes.items() if name.startswith(OPTIMIZER_PREFIX)}
    stored_names = {name for name in arrays if name.startswith(OPTIMIZER_PREFIX)}
    if stored_names and stored_names != expected.keys():
        raise InputError("it is a state for another optimizer; give the one that it was saved with")
    return {} if stored_names else tensors.flatten_tree(jax.tree.map(jax.numpy.zeros_like, expected))
