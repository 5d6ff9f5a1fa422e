"""Migrates saved states of `fast` and `robust` from format versions 1, 2 and 6.

Versions 1 and 2 predate the box head, and its templates can only be computed from a frame. A migrated state
has templates of zeros, and asks for one call of the redetector, which `add_template_recovery` extends to
fill them. It is marked by the shape of `migration_marker`, so the programs of all other states are traced
without that code.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from deeptrackjax.core import boxes, control_flow, views
from deeptrackjax.core.tracker import Arrays, Redetector, Shapes
from deeptrackjax.core.views import View
from deeptrackjax.trackers.dcf import algorithm, appearance, box_head, fourier, redetection, refinement
from deeptrackjax.trackers.dcf.algorithm import DCFState
from deeptrackjax.trackers.dcf.config import FastConfig
from deeptrackjax.trackers.dcf.features import Cue
from deeptrackjax.trackers.dcf.motion import get_target_center

# Each table maps parts of an array's dotted path to their replacements, and is applied in order.
RENAMED_IN_6 = {
    **{name: f"course.{name}" for name in ("focus", "first_size", "frame_size", "confidence")},
    **{name: f"course.{name}" for name in ("trusted_frames", "lost_frames")},
    "0": "fixed",
    "1": "deep",
    "network.mean": "projection.mean",
    "network.projection": "projection.axes",
    "pose.size": "course.scale",
}
RENAMED_IN_7 = {
    "course": "motion",
    "focus": "search_center",
    "scale": "smoothed_size",
    "span": "motion.region_factor",
    "offset": "peak_offset",
    "first_size": "initial_size",
    "usual_confidence": "mean_confidence",
    "trusted_frames": "detection_count",
    "touching_frames": "contact_frames",
    "shared_frames": "duplicate_frames",
    "claim": "prediction",
    "rivals": "neighbors",
    **{name: f"appearance.{name}" for name in ("filters", "samples", "histograms", "projection")},
    "usual": "appearance.mean_peaks",
    "slope": "squared_gradient_norm",
    "cues": "features",
    "shares": "weights",
    "calm": "can_skip_refinement",
}
# The shape probes, which the box head replaced, and the ResNet's weights, which the tracker now holds.
REMOVED_IN_6 = "model.pose.", "model.template.", "model.network.params.", "model.clutter"
MARKER_PATH = "model.migration_marker"
MAX_ROTATION = 0.5  # In radians. A filter that was learned at a larger angle does not match an upright crop.


def migrate_state(version: int, arrays: Arrays, shapes: Shapes) -> Arrays:
    """Converts the `arrays` of a state in format `version` to the current `shapes`."""
    if version >= 7:  # A state whose templates have been filled is an ordinary one again.
        is_filled = arrays["model.templates"].any()
        return {path: array for path, array in arrays.items() if not (is_filled and path == MARKER_PATH)}
    if version <= 2:
        return _request_templates(_migrate_version_2(arrays, shapes))
    has_templates = arrays["model.primed"]  # False if version 6 had itself migrated the state.
    arrays = rename_arrays(arrays, RENAMED_IN_7)
    del arrays["model.primed"]
    return arrays if has_templates else _request_templates(arrays)


def rename_arrays(arrays: Arrays, renames: Mapping[str, str]) -> Arrays:
    """Replaces each key of `renames` with its value, wherever it is a whole part of a path in `arrays`."""
    for old, new in renames.items():
        arrays = {re.sub(rf"\b{re.escape(old)}\b", new, path): array for path, array in arrays.items()}
    return arrays


def add_template_recovery(
    redetector: Redetector[DCFState], config: FastConfig, cues: Sequence[Cue], params: box_head.Params
) -> Redetector[DCFState]:
    """Extends `redetector` to fill missing templates, on the first frame before which the target is not lost.

    Args:
        redetector: The search for a lost target.
        config: The tracker's settings.
        cues: The functions that `config.cues` names.
        params: The box head's weights.
    """

    def needs_templates(state: DCFState) -> Bool[Array, ""]:
        return ~state.templates[0].any() & (state.motion.lost_frames == 0)

    def compute_templates(_: Array, state: DCFState, view: View) -> box_head.Templates:
        motion = state.motion
        observation = appearance.extract_observation(config, cues, view, motion.search_region)
        scores = appearance.compute_response(config, state.appearance, motion, observation).scores
        center = get_target_center(motion, fourier.find_peak(scores)[0])
        box = boxes.from_centre(center, motion.smoothed_size)
        return refinement.init_templates(params, config.mirrors, view, box)

    def search_or_recover_templates(state: DCFState, view: View) -> DCFState:
        is_missing = needs_templates(state)
        motion = control_flow.tree_where(is_missing, state.motion, redetector.search(state, view).motion)
        templates = control_flow.sparse_cond(is_missing, compute_templates, state.templates, state, view)
        return state._replace(motion=motion, templates=templates)

    def dispatch_on_marker(migrated: Callable, ordinary: Callable) -> Callable:
        return lambda state, *rest: (migrated if state.migration_marker.size else ordinary)(state, *rest)

    def is_needed(state: DCFState) -> Bool[Array, ""]:
        return redetector.is_needed(state) | needs_templates(state)

    def get_region(state: DCFState) -> Array:
        return jnp.where(needs_templates(state), state.motion.search_region, redetector.get_region(state))

    return Redetector(
        view_side=redetector.view_side,
        is_needed=dispatch_on_marker(is_needed, redetector.is_needed),
        get_region=dispatch_on_marker(get_region, redetector.get_region),
        search=dispatch_on_marker(search_or_recover_templates, redetector.search),
    )


def _migrate_version_2(old: Arrays, shapes: Shapes) -> Arrays:
    """Keeps the position, filters, samples and histograms of version 1 or 2. New fields are zeros."""
    kept = rename_arrays(old, RENAMED_IN_6)
    kept = {path: array for path, array in kept.items() if not path.startswith(REMOVED_IN_6)}
    filter_names = [name for name in ("fixed", "deep") if f"model.appearance.mean_peaks.{name}" in shapes]
    kept |= {f"model.usual.{name}": old["model.usual"][i] for i, name in enumerate(filter_names)}
    del kept["model.usual"]
    arrays = {path: np.zeros(shape.shape, shape.dtype) for path, shape in shapes.items()}
    arrays |= rename_arrays(kept, RENAMED_IN_7)

    center, size, angle = (old[f"model.pose.{name}"] for name in ("centre", "size", "angle"))
    upright_size = np.hypot(size * np.cos(angle), size[::-1] * np.sin(angle))
    arrays["model.motion.box"] = np.r_[center - upright_size / 2, upright_size]
    arrays["model.motion.mean_confidence"] = np.array(1)
    if np.cos(angle) < np.cos(MAX_ROTATION) and not old["model.lost_frames"]:
        arrays["model.motion.smoothed_size"] = upright_size
        arrays["model.motion.detection_count"] = np.array(0)
        for name in filter_names:
            arrays |= _reset_filter(arrays, name)
    arrays["window"] = _get_search_window(arrays, algorithm.VIEW_SIZE)
    # These versions zeroed the window when no redetection was due.
    arrays["needs_redetection"] = np.array(old["redetection_window"].any())
    return arrays


def _reset_filter(arrays: Arrays, name: str) -> Arrays:
    """Returns the arrays of the filter `name` without samples, and with a flat normalized response of 1.

    The histograms then locate the target, the box head confirms it, and the filter is learned again.
    """
    filter_path, samples_path = (f"model.appearance.{part}.{name}." for part in ("filters", "samples"))
    reset = {
        path: np.zeros_like(array)
        for path, array in arrays.items()
        if path.startswith((filter_path, samples_path))
    }
    channel_means = arrays[f"{samples_path}weights"] @ arrays[f"{samples_path}features"][:, :, 0, 0].real
    constants = appearance.MIN_MEAN_PEAK * channel_means / (channel_means @ channel_means + 1e-12)
    reset[f"{filter_path}weights"][:, 0, 0] = constants
    reset[f"{filter_path}kernel"][:] = constants[:, None, None]
    return reset | {f"model.appearance.mean_peaks.{name}": np.array(appearance.MIN_MEAN_PEAK)}


def _request_templates(arrays: Arrays) -> Arrays:
    """Marks the templates as missing, and unless the target is lost, schedules their recovery."""
    arrays = arrays | {
        "model.templates": np.zeros_like(arrays["model.templates"]),
        MARKER_PATH: np.ones(1, bool),
    }
    if arrays["model.motion.lost_frames"]:
        # Without templates the confidence comes from the filters alone, so it needs the relaxed thresholds.
        return arrays | {"model.motion.mean_confidence": np.array(0)}
    window = _get_search_window(arrays, redetection.VIEW_SIZE)
    return arrays | {"needs_redetection": np.array(True), "redetection_window": window}


def _get_search_window(arrays: Arrays, view_size: int) -> np.ndarray:
    size = arrays["model.motion.smoothed_size"] * arrays["model.motion.region_factor"]
    region = jnp.r_[arrays["model.motion.search_center"] - size / 2, size]
    return np.asarray(views.window_over(region, view_size))
