"""Validates a user's cue or tracker before tracking, so that a mistake is reported in one line."""

from collections.abc import Callable

import jax
import numpy as np

from deeptrackjax.core.diagnostics import Info
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.plugins import wrap_user_errors
from deeptrackjax.core.tracker import Tracker

Shape = tuple[int, ...]


def validate_cue(name: str, cue: Callable[..., jax.Array], description: str, *shapes: Shape) -> Shape:
    """Evaluates a cue on noisy, black and white images, and returns the shape of its output.

    Args:
        name: The cue's name, for error messages.
        cue: The function.
        description: Describes its arguments, for error messages.
        *shapes: The shapes of its arguments.
    """
    rng, compiled = np.random.default_rng(0), jax.jit(cue)
    for kind, gain, offset in ("noisy", 1, 0), ("black", 0, 0), ("white", 0, 1):
        images = [gain * rng.random(shape, np.float32) + offset for shape in shapes]
        with wrap_user_errors(f"the cue {name} fails on {description}"):
            output = np.asarray(compiled(*images), np.float32)
        if not np.isfinite(output).all():
            raise InputError(f"the cue {name} returns NaN or inf on a {kind} region")
    return output.shape


def validate_tracker(tracker: Tracker) -> None:
    """Traces each of the tracker's functions without compiling it, and checks the shapes of the results."""
    frame, box = np.zeros((8, 8, 3), np.uint8), np.ones(4, np.float32)
    with wrap_user_errors(f"the tracker {tracker.name} fails to start"):
        initial = jax.eval_shape(tracker.init, jax.random.key(0), frame, box)
    with wrap_user_errors(f"the tracker {tracker.name} fails to advance"):
        assert tracker.step_with_info
        stepped, estimate, info = jax.eval_shape(tracker.step_with_info, initial, frame)
    with wrap_user_errors(f"the tracker {tracker.name} fails to correct"):
        corrected = jax.eval_shape(tracker.correct, initial, frame, box)
    scalars = estimate.confidence, estimate.lost, estimate.trained
    if estimate.box.shape != (4,) or any(np.ndim(scalar) for scalar in scalars):
        raise InputError(f"an estimate of {tracker.name} must have a box of shape (4,) and three scalars")
    if info is not None and not (isinstance(info, Info) and info.boxes.shape == (*info.scores.shape[:1], 4)):
        raise InputError(f"the diagnostics of {tracker.name} must be an Info, with a box for each score")
    for function_name, state in ("advance", stepped), ("correct", corrected):
        before, after = _format_leaf_types(initial), _format_leaf_types(state)
        for path in sorted(before.keys() | after.keys()):
            if before.get(path) != after.get(path):
                raise InputError(
                    f"the tracker {tracker.name} must keep its model's shapes and types, but {function_name} "
                    f"turns {path} from {before.get(path, 'nothing')} into {after.get(path, 'nothing')}"
                )


def _format_leaf_types(tree: object) -> dict[str, str]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): f"{leaf.dtype}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
