"""DLT's state and its transitions: a particle filter whose network is fine-tuned online (section 3.2)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from deeptrackjax.core import boxes, control_flow, particles, poses
from deeptrackjax.core.boxes import Box
from deeptrackjax.core.candidates import Candidates
from deeptrackjax.core.diagnostics import Info, TrainingInfo
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.memory import Memory
from deeptrackjax.core.particles import Particles
from deeptrackjax.core.poses import Pose
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.core.views import View
from deeptrackjax.trackers.dlt import network, particle_filter, training
from deeptrackjax.trackers.dlt.architecture import Architecture
from deeptrackjax.trackers.dlt.config import DLTConfig
from deeptrackjax.trackers.dlt.network import Params
from deeptrackjax.trackers.dlt.normalization import PatchNormalization, extract_inputs
from deeptrackjax.trackers.dlt.training import Model


class Method(NamedTuple):
    """What all targets share. `builder.build_dlt` binds it to `init`, `step` and `correct`."""

    config: DLTConfig
    architecture: Architecture
    loss: Loss
    likelihood: Callable[[Array], Array]  # From scores to log likelihoods.
    optimizer: optax.GradientTransformation | None  # None selects `training.make_optimizer`.


class DLTState(NamedTuple):
    """The state of one target."""

    key: Array
    pose: Pose  # The latest estimate.
    initial_size: Float[Array, "2"]  # The width and height of the user's box.
    particles: Particles
    params: Params  # Of the classifier.
    normalization: PatchNormalization
    positives: Memory[Array]  # Patches of the target.
    positive_ages: Float[Array, " positives"]  # Frames since each patch was extracted.
    frames_since_update: Int[Array, ""]
    optimizer_state: optax.OptState | None = None  # Of `Method.optimizer`.


def init(encoder: Params | None, key: Array, view: View, box: Box, *, method: Method) -> DLTState:
    """Adds a head to `encoder` (Fig. 1c), or to a random one if None, and fine-tunes on `box` in `view`."""
    config, architecture = method.config, method.architecture
    key, head_key = jax.random.split(key)
    encoder = encoder or network.init_encoder(jax.random.fold_in(head_key, 1), architecture)
    params = network.init_classifier(head_key, architecture, encoder, config.head_spread)
    values = config.context, config.contrast, config.local_contrast
    normalization = PatchNormalization(*map(jnp.float32, values))
    model = params, method.optimizer and method.optimizer.init(params)
    return _init_at_box(key, model, normalization, view, box, method)


def step(state: DLTState, view: View, *, method: Method) -> tuple[DLTState, Estimate, Info]:
    """Advances the particle filter by one frame, of which `view` holds the search region (section 2).

    The estimate is the particle with the highest weight. The network is fine-tuned if that particle's
    confidence is below τ (section 3.2), or `update_every` frames after the last update.
    """
    key, motion_key, resample_key, training_key = jax.random.split(state.key, 4)
    config, architecture = method.config, method.architecture

    # Propagate the particles, and weight them by the network's scores (Eq. 1 to 3).
    sigmas = particle_filter.compute_particle_sigmas(config, state.pose)
    prior = particles.propagate(motion_key, state.particles, sigmas)
    prior = prior._replace(states=poses.clip_poses(prior.states, state.initial_size, view.frame_size))
    scores = particle_filter.score_poses(
        prior.states,
        view,
        state.params,
        state.positives.samples,
        state.normalization,
        architecture=architecture,
        scorer=config.scorer,
        prefilter_top_k=config.shortlist,
        use_bfloat16=config.bfloat16,
    )
    penalized = scores - particle_filter.compute_motion_penalty(config, state.pose, prior.states)
    log_likelihoods = method.likelihood(penalized)
    weight_sum = particles.weight_sum(prior, log_likelihoods)
    posterior = particles.reweigh(prior, log_likelihoods)
    # Where the sigmoid saturates, weights are equal, and the score breaks the tie.
    best = jnp.where(posterior.log_weights == posterior.log_weights.max(), penalized, -jnp.inf).argmax()
    pose, confidence = posterior.states[best], jax.nn.sigmoid(scores[best])

    # Store the estimate as a positive sample, resample, and fine-tune if needed.
    frames_since_update = state.frames_since_update + 1
    should_update = (confidence < config.threshold) | (frames_since_update == config.update_every)
    should_update &= config.scorer == "network"
    (patches, ages), added_count = training.add_positive(
        Memory((state.positives.samples, state.positive_ages + 1), state.positives.added),
        (extract_inputs(view, pose[None], state.normalization, architecture.colour)[0], jnp.float32(0)),
        confidence,
        min_confidence=config.least_confidence,
        pinned_count=config.first_positives,
    )
    state = state._replace(
        key=key,
        pose=pose,
        particles=particles.resample(resample_key, posterior, config.resample_below, weight_sum),
        positives=Memory(patches, added_count),
        positive_ages=ages,
        frames_since_update=jnp.where(should_update, 0, frames_since_update),
    )
    model, losses = _fine_tune_if(should_update, training_key, state, view, method)

    info = Info(
        boxes=poses.convert_to_box(posterior.states),
        scores=jnp.where(scores == particle_filter.MASKED_SCORE, jnp.nan, scores),
        weights=jnp.exp(posterior.log_weights),
        training=TrainingInfo(losses, update_threshold=config.threshold),
    )
    estimate = Estimate(poses.convert_to_box(pose), confidence, jnp.bool_(False), should_update, pose)
    return _replace_model(state, model), estimate, info


def correct(state: DLTState, view: View, box: Box, *, method: Method) -> DLTState:
    """Resets the particles and positives of `state` to the user's `box`, and fine-tunes on it in `view`."""
    return _init_at_box(state.key, _get_model(state), state.normalization, view, box, method)


def has_diverged(state: DLTState) -> Bool[Array, ""]:
    """Returns whether a loss, gradient or likelihood has been non-finite on any frame."""
    return training.has_diverged(state.params) | jnp.isnan(state.particles.log_weights[0])


def get_search_region(config: DLTConfig, box: Box) -> Box:
    """Returns a region around `box` that covers the particles, and the negatives around the farthest one."""
    sigma = particle_filter.compute_motion_sigmas(config, poses.convert_to_pose(box))[0]
    sigma *= jnp.maximum(config.leap, 1.5)
    return boxes.from_centre(boxes.centre(box), 2.5 * boxes.size(box) + 8 * sigma)


def _init_at_box(
    key: Array, model: Model, normalization: PatchNormalization, view: View, box: Box, method: Method
) -> DLTState:
    """Returns a state whose particles and positives are at `box`, with `model` fine-tuned on it."""
    config, architecture = method.config, method.architecture
    pose = poses.convert_to_pose(box)
    key, positives_key, training_key = jax.random.split(key, 3)
    positive_poses = training.sample_initial_positives(positives_key, pose, config.positives)
    patches = extract_inputs(view, positive_poses, normalization, architecture.colour)
    state = DLTState(
        key=key,
        pose=pose,
        particles=particles.create(pose, config.particles),
        params=model[0],
        normalization=normalization,
        positives=Memory(patches, jnp.int32(1)),
        positive_ages=jnp.zeros(config.positives),
        initial_size=boxes.size(box),
        frames_since_update=jnp.int32(0),
        optimizer_state=model[1],
    )
    return _replace_model(state, _fine_tune(training_key, state, view, config.first_epochs, method)[0])


def _fine_tune_if(
    predicate: Array, key: Array, state: DLTState, view: View, method: Method
) -> tuple[Model, Float[Array, " steps"]]:
    """Runs `_fine_tune` if `predicate` is true. Otherwise returns the same model, and NaN losses."""
    config = method.config

    def update(value: tuple[Model, Array], key: Array, state: DLTState, view: View) -> tuple[Model, Array]:
        return _fine_tune(key, _replace_model(state, value[0]), view, config.epochs, method)

    step_count = config.epochs * ((config.positives + config.negatives) // config.batch_size)
    unchanged = _get_model(state), jnp.full(step_count, jnp.nan, jnp.float32)
    with jax.named_scope("training"):
        # The model is passed only as the value to update, so that XLA does not copy it.
        return control_flow.sparse_cond(
            predicate, update, unchanged, key, _replace_model(state, ({}, None)), view
        )


def _fine_tune(
    key: Array, state: DLTState, view: View, max_epochs: int, method: Method
) -> tuple[Model, Float[Array, " steps"]]:
    """Runs `training.fine_tune` on the positives of `state`, and on new negatives from `view`."""
    config, architecture = method.config, method.architecture
    negatives_key, shuffle_key = jax.random.split(key)
    negative_poses = training.sample_negatives(
        negatives_key,
        state.pose,
        config.negatives,
        sigma=config.negative_sigma,
        min_distance=config.negative_distance,
        rescaled_fraction=config.rescaled_share,
    )
    negative_patches = extract_inputs(view, negative_poses, state.normalization, architecture.colour)
    negative_boxes, target = poses.convert_to_box(negative_poses), poses.convert_to_box(state.pose)
    patches = jnp.concatenate([state.positives.samples, negative_patches])
    labels = Candidates(
        overlap=jnp.concatenate([jnp.ones(config.positives), boxes.overlap(negative_boxes, target)]),
        boxes=boxes.relative(jnp.vstack([jnp.tile(target, (config.positives, 1)), negative_boxes]), target),
        age=jnp.pad(state.positive_ages, (0, config.negatives)),
    )
    return training.fine_tune(
        shuffle_key,
        _get_model(state),
        patches,
        labels,
        classifier=network.Classifier(architecture),
        loss=method.loss,
        optimizer=method.optimizer
        or training.make_optimizer(config.rate, config.momentum, config.weight_decay),
        batch_size=config.batch_size,
        max_epochs=max_epochs,
        max_grad_norm=config.gradient_limit,
        loss_tolerance=config.minimal_loss,
    )


def _get_model(state: DLTState) -> Model:
    return state.params, state.optimizer_state


def _replace_model(state: DLTState, model: Model) -> DLTState:
    return state._replace(params=model[0], optimizer_state=model[1])
