"""Builds `dlt`, and migrates its saved states."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import optax

from deeptrackjax.core import particles, poses
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.tracker import Algorithm, Arrays, ComponentUse, Parts, Shapes
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dlt import algorithm, network
from deeptrackjax.trackers.dlt.architecture import Architecture
from deeptrackjax.trackers.dlt.config import DLTConfig

VIEW_SIZE = 320
RENAMED_IN_7 = {
    "model.first_size": "model.initial_size",
    "model.framing.context": "model.normalization.context",
    "model.framing.contrast": "model.normalization.contrast",
    "model.framing.local_contrast": "model.normalization.local_contrast",
    "model.ages": "model.positive_ages",
    "model.frames_since_tuning": "model.frames_since_update",
}


def build_dlt(config: DLTConfig, loss: Loss, weights: str | None) -> Parts:
    """Binds DLT to `config` and `loss`. `weights` is an encoder's file, or None for the packaged encoder."""
    architecture, encoder = Architecture(), None
    if config.pretrained:
        architecture, encoder = weight_files.load_encoder(Path(weights or weight_files.ENCODER_PATH))
    bind_settings = functools.partial(_bind_settings, architecture)
    binding = tuple(architecture._asdict().items())

    def get_param_shapes() -> list[object]:
        def init_params(key: jax.Array) -> object:
            return network.init_classifier(key, architecture, network.init_encoder(key, architecture))

        return [jax.eval_shape(init_params, jax.random.key(0))]

    components = {
        "optimizer": ComponentUse(get_param_shapes, ("rate", "momentum", "weight_decay")),
        "likelihood": ComponentUse(lambda: config.particles, ("temperature",)),
    }
    return bind_settings(config, loss)._replace(
        weights=encoder, binding=binding, with_settings=bind_settings, components=components
    )


def _bind_settings(
    architecture: Architecture,
    config: DLTConfig,
    loss: Loss,
    optimizer: optax.GradientTransformation | None = None,
    likelihood: Callable[[jax.Array], jax.Array] | None = None,
) -> Parts:
    likelihood = likelihood or functools.partial(
        particles.compute_log_likelihoods, temperature=config.temperature
    )
    method = algorithm.Method(config, architecture, loss, likelihood, optimizer)
    dlt = Algorithm[algorithm.DLTState](
        view_side=VIEW_SIZE,
        surroundings=functools.partial(algorithm.get_search_region, config),
        region=lambda state: algorithm.get_search_region(config, poses.convert_to_box(state.pose)),
        start=functools.partial(algorithm.init, method=method),
        advance=functools.partial(algorithm.step, method=method),
        correct=functools.partial(algorithm.correct, method=method),
        pose=poses.convert_to_pose,
        diverged=algorithm.has_diverged,
        loss_sizes=(config.batch_size,),
    )
    return Parts(dlt, upgrade=migrate_state)


def migrate_state(version: int, arrays: Arrays, shapes: Shapes) -> Arrays:
    """Converts the `arrays` of a state in format `version` to the current `shapes`."""
    arrays = {RENAMED_IN_7.get(name, name): array for name, array in arrays.items()}
    defaults: dict[str, float] = {}
    if version == 1:  # Its network was trained on the raw pixels of the whole box.
        defaults |= {"model.normalization.context": 1, "model.normalization.contrast": 0}
    if version <= 2:  # The ages of its positives are unknown, so they count from the time of loading.
        defaults |= {"model.normalization.local_contrast": 0, "model.positive_ages": 0}
    return arrays | {name: np.full(shapes[name].shape, value, np.float32) for name, value in defaults.items()}
