"""Builds `deeptrack` and `deeptrack-face`, and migrates their saved states."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from deeptrackjax.core import boxes, hashing, memory, plugins, validation, xla_options
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.tracker import Algorithm, Arrays, ComponentUse, Parts, Shapes
from deeptrackjax.io import tensors
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.deeptrack import algorithm
from deeptrackjax.trackers.deeptrack.config import ClassSpecificConfig, DeepTrackConfig, is_user_cue
from deeptrackjax.trackers.deeptrack.cues import CLASS_CUE, Cue, FunctionCue, make_built_in_cue, make_user_cue
from deeptrackjax.trackers.deeptrack.network import PATCH_SIZE, Params, Weights, init_weights

VIEW_SIZE = 320
# Without region analysis, XLA copies the cached activations in every training step.
COMPILER_OPTIONS = (
    *xla_options.SMALL_KERNELS,
    ("xla_cpu_copy_insertion_use_region_analysis", True),
)
LEGACY_CONTEXT = 1.22  # The default `context` of format versions 1 and 2, which do not store it.
RENAMED_IN_7 = {
    "model.first_size": "model.initial_size",
    "model.step": "model.step_count",
    "model.past.added": "model.replay_buffer.added",
    "model.past.samples.grey": "model.replay_buffer.samples.regions.gray",
    "model.past.samples.colour": "model.replay_buffer.samples.regions.color",
    "model.past.samples.overlap": "model.replay_buffer.samples.iou",
}


def build_deeptrack(config: DeepTrackConfig, loss: Loss, weights: str | None) -> Parts:
    """Binds generic DeepTrack to `config` and `loss`. It learns from scratch, so `weights` is unused."""
    return _build_parts(config, loss, class_filters=None)


def build_class_specific(config: ClassSpecificConfig, loss: Loss, weights: str | None) -> Parts:
    """Binds DeepTrack with a class cue. `weights` is a detector's file, or None for the face detector."""
    detector = weight_files.load_detector(Path(weights or weight_files.FACE_CUE_PATH))
    # A state's joint layers are trained on the features of these filters, so it loads only with them.
    binding = (("weights", hashing.hash_pytree(detector.filters)[: hashing.SHORT_HASH_LENGTH]),)
    return _build_parts(config, loss, detector.filters)._replace(weights=detector, binding=binding)


def migrate_state(
    config: DeepTrackConfig, class_filters: Params | None, version: int, arrays: Arrays, _: Shapes
) -> Arrays:
    """Converts a state's `arrays` from format `version`, for a tracker with `config` and `class_filters`."""
    arrays = {RENAMED_IN_7.get(name, name): array for name, array in arrays.items()}
    if version > 2:
        return arrays
    context = LEGACY_CONTEXT if config.context == type(config).context else config.context
    arrays["model.context"] = np.array(context, np.float32)
    # Each CNN held a copy of any class filters, as its last cue. The pool's first slot is always occupied.
    for path, expected in tensors.flatten_tree(class_filters).items():
        name = f"model.pool.models.filters.{path}"
        if not np.array_equal(arrays[name][0, -1:], expected):
            raise InputError("it is a state for another class cue; give the weights that it was saved with")
        arrays[name] = arrays[name][:, :-1]
    return arrays


def _build_parts(config: DeepTrackConfig, loss: Loss, class_filters: Params | None) -> Parts:
    cues: list[Cue] = []
    cue_hashes = []
    for name in config.cues:
        if is_user_cue(name):
            cues.append(cue := make_user_cue(plugins.load_function(name)))
            cue_hashes.append(_validate_and_hash_cue(name, cue, config.region))
        else:
            cues.append(make_built_in_cue(name))
    if class_filters is not None:
        cues.append(CLASS_CUE)
    bind_settings = functools.partial(_bind_settings, cues, class_filters)
    optimizer_use = ComponentUse(
        functools.partial(_get_param_shapes, config, len(cues)), ("rate", "fixed_steps", "weight_decay")
    )
    return bind_settings(config, loss)._replace(
        cue_hashes=tuple(cue_hashes),
        with_settings=bind_settings,
        compiler_options=COMPILER_OPTIONS,
        components={"optimizer": optimizer_use},
    )


def _get_param_shapes(config: DeepTrackConfig, joint_cue_count: int) -> list[object]:
    """Returns the shapes of each pytree that an optimizer updates. The joint layer includes any class cue."""

    def list_params(key: jax.Array) -> list[object]:
        filters, joint = init_weights(key, len(config.cues)).filters, init_weights(key, joint_cue_count).joint
        return [memory.take(filters, 0), joint] if config.coordinate_descent else [Weights(filters, joint)]

    return jax.eval_shape(list_params, jax.random.key(0))


def _bind_settings(
    cues: list[Cue], class_filters: Params | None, config: DeepTrackConfig, loss: Loss, optimizer: Any = None
) -> Parts:
    def run_training(*arguments: Any) -> Any:
        # Imported here, so that a start with cached programs does not import Optax.
        from deeptrackjax.trackers.deeptrack import training

        return training.train_network(
            *arguments, config=config, loss=loss, optimizer=optimizer, class_filters=class_filters
        )

    keywords: dict[str, Any] = {"config": config, "cues": cues, "train": run_training}
    deeptrack = Algorithm[algorithm.DeepTrackState](
        view_side=VIEW_SIZE,
        surroundings=lambda box: _compute_view_box(config, box, config.context),
        region=lambda state: _compute_view_box(config, state.box, state.context),
        start=functools.partial(algorithm.init, **keywords),
        advance=functools.partial(algorithm.step, **keywords, class_filters=class_filters),
        correct=functools.partial(algorithm.correct, **keywords),
        diverged=algorithm.has_diverged,
        loss_sizes=(config.training_samples,),
    )
    migrate = functools.partial(migrate_state, config, class_filters)
    return Parts(deeptrack, upgrade=migrate)


def _compute_view_box(config: DeepTrackConfig, box: boxes.Box, context: jax.Array | float) -> boxes.Box:
    """Returns the box that covers the largest training region, at the maximum displacement from `box`."""
    region_extent = config.region / PATCH_SIZE  # In patch sizes.
    view_extent = region_extent * jnp.exp(config.training_scale + config.scale_step) + region_extent - 1
    return boxes.scaled(box, context * view_extent)


def _validate_and_hash_cue(name: str, cue: FunctionCue, size: int) -> str:
    """Returns the hash of a user's `cue`. Raises InputError if it fails on a region of `size` pixels."""

    def compute_image(rgb: jax.Array) -> jax.Array:
        return cue.compute(rgb[None])[0]

    input_shape = 3, size, size
    shape = validation.validate_cue(name, compute_image, f"RGB planes of shape {input_shape}", input_shape)
    if shape != (size, size):
        raise InputError(f"the cue {name} must return one image of shape {size, size}, not {shape}")
    return hashing.hash_program(compute_image, np.empty(input_shape, np.float32))
