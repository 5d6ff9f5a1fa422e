"""DeepTrack's state and its transitions: detect the target, then train the CNN that found it (Fig. 2).

The builder binds the keywords of `init`, `step` and `correct`: `config`, the `cues` that it names, `train`,
which is Algorithm 1 with its loss and hyperparameters, and the frozen `class_filters` of any class cue.
All targets share those filters, so a state does not hold them.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from deeptrackjax.core import boxes, memory
from deeptrackjax.core.boxes import Box
from deeptrackjax.core.diagnostics import Info, PoolInfo, TrainingInfo
from deeptrackjax.core.memory import Memory
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.core.views import View
from deeptrackjax.trackers.deeptrack import network, samples, search
from deeptrackjax.trackers.deeptrack import pool as pools
from deeptrackjax.trackers.deeptrack.config import ClassSpecificConfig, DeepTrackConfig, is_user_cue
from deeptrackjax.trackers.deeptrack.cues import Cue, compute_gradient_image
from deeptrackjax.trackers.deeptrack.network import Params, Weights
from deeptrackjax.trackers.deeptrack.pool import Pool
from deeptrackjax.trackers.deeptrack.samples import TrainingFrame

if TYPE_CHECKING:
    from deeptrackjax.trackers.deeptrack.training import TrainingResult

TrainFn = Callable[..., "TrainingResult"]  # `training.train_network`, with its keywords bound.


class DeepTrackState(NamedTuple):
    """The state of one target."""

    key: Array
    box: Box  # The latest estimate.
    initial_size: Float[Array, "2"]  # The width and height of the user's box.
    context: Float[Array, ""]  # The value of the setting that the pool's CNNs were trained with.
    pool: Pool
    step_count: Int[Array, ""]  # The steps of Algorithm 1 on all frames so far.
    replay_buffer: Memory[TrainingFrame]
    optimizer_state: PyTree  # For each slot of the pool. The default optimizer's has no arrays.


def init(
    detector: Weights | None,
    key: Array,
    view: View,
    box: Box,
    *,
    config: DeepTrackConfig,
    cues: Sequence[Cue],
    train: TrainFn,
) -> DeepTrackState:
    """Trains a new CNN on `box` in `view`, as the pool's first. `detector` is the class cue's CNN, if any."""
    key, weights_key, batch_key, training_key = jax.random.split(key, 4)
    context = jnp.float32(config.context)
    # A user's cue may carry its signal in the mean intensity, to which edge filters do not respond.
    is_built_in = jnp.array([not is_user_cue(name) for name in config.cues])
    weights = network.init_weights(weights_key, len(config.cues))
    weights = network.init_edge_filters(weights, config.edge_gain * is_built_in)
    if detector and isinstance(config, ClassSpecificConfig):
        weights = network.add_class_cue(weights, detector, config.class_gain)
    frame = samples.extract_training_frame(view, box, context, config=config, cues=cues)
    replay_buffer = memory.create(frame, config.memory_size)
    batch = samples.sample_batch(batch_key, frame, replay_buffer, 0, context, config=config, cues=cues)
    result = train(training_key, weights, batch, None, config.first_steps)
    pool = pools.init_pool(result.weights, _compute_prototype(frame), config.pool_size)
    pool = _record_divergence(pool, result)
    optimizer_state = memory.create(result.optimizer_state, config.pool_size).samples
    return DeepTrackState(
        key, box, boxes.size(box), context, pool, result.step_count, replay_buffer, optimizer_state
    )


def step(
    state: DeepTrackState,
    view: View,
    *,
    config: DeepTrackConfig,
    cues: Sequence[Cue],
    train: TrainFn,
    class_filters: Params | None,
) -> tuple[DeepTrackState, Estimate, Info]:
    """Locates the target in `view` by Eq. 5, and trains the CNN that found it. The confidence is S / e."""
    key, search_key, *update_keys = jax.random.split(state.key, 4)
    detection = search.detect_target(
        search_key, state.pool, view, state.box, state.context, class_filters, config=config, cues=cues
    )
    box = boxes.bounded(detection.box, state.initial_size, view.frame_size)
    confidence = jnp.minimum(network.compute_paper_score(detection.score) / math.e, 1)
    new_state, training_info, pool_info = _update_pool(
        update_keys, state._replace(key=key, box=box), view, detection.slot, config.steps, config, cues, train
    )
    scores = jnp.where(jnp.isfinite(detection.hypothesis_scores), detection.hypothesis_scores, jnp.nan)
    info = Info(detection.hypothesis_boxes, scores, training=training_info, pool=pool_info)
    was_trained = new_state.step_count > state.step_count
    return new_state, Estimate(box, confidence, jnp.bool_(False), was_trained), info


def correct(
    state: DeepTrackState,
    view: View,
    box: Box,
    *,
    config: DeepTrackConfig,
    cues: Sequence[Cue],
    train: TrainFn,
) -> DeepTrackState:
    """Moves `state` to the user's `box`, and trains the CNN of highest rank on it in `view`."""
    key, *update_keys = jax.random.split(state.key, 3)
    state = state._replace(key=key, box=box, initial_size=boxes.size(box))
    slot = state.pool.ranks.argmax()
    return _update_pool(update_keys, state, view, slot, config.first_steps, config, cues, train)[0]


def has_diverged(state: DeepTrackState) -> Bool[Array, ""]:
    """Returns whether a loss or gradient has been non-finite on any frame."""
    return jnp.isnan(state.pool.ranks).any()


def _update_pool(
    keys: Sequence[Array],
    state: DeepTrackState,
    view: View,
    slot: Array,
    max_steps: int,
    config: DeepTrackConfig,
    cues: Sequence[Cue],
    train: TrainFn,
) -> tuple[DeepTrackState, TrainingInfo, PoolInfo]:
    """Trains the CNN in `slot` on `state.box` for up to `max_steps`, and stores the result (section 3.2)."""
    batch_key, training_key = keys
    frame = samples.extract_training_frame(view, state.box, state.context, config=config, cues=cues)
    batch = samples.sample_batch(
        batch_key, frame, state.replay_buffer, config.replayed, state.context, config=config, cues=cues
    )
    weights, optimizer_state = memory.take((state.pool.models, state.optimizer_state), slot)
    result = train(training_key, weights, batch, (state.step_count, optimizer_state), max_steps)
    test_loss = result.losses[0]
    pool = pools.update_ranks(state.pool, slot, test_loss, config.rank_decay)
    # A high test loss means a new appearance, so the original CNN is kept for the old one.
    should_add = test_loss > config.add_error
    pool, stored_slot = pools.store_model(pool, slot, result.weights, _compute_prototype(frame), should_add)
    pool = _record_divergence(pool, result)
    prototypes = pool.prototypes.reshape(-1, pools.PROTOTYPE_SIZE, pools.PROTOTYPE_SIZE)
    state = state._replace(
        pool=pool,
        step_count=result.step_count,
        replay_buffer=memory.add(state.replay_buffer, frame),
        optimizer_state=memory.put(state.optimizer_state, stored_slot, result.optimizer_state),
    )
    return (
        state,
        TrainingInfo(result.losses, stop_threshold=config.minimal_loss),
        PoolInfo(jnp.where(pool.is_occupied, pool.ranks, jnp.nan), prototypes, slot, stored_slot, should_add),
    )


def _record_divergence(pool: Pool, result: "TrainingResult") -> Pool:
    """Sets the ranks of `pool` to NaN if `result` diverged. Every later update preserves the NaN."""
    return pool._replace(ranks=jnp.where(result.has_diverged, jnp.nan, pool.ranks))


def _compute_prototype(frame: TrainingFrame) -> Float[Array, " pixels"]:
    """Returns the descriptor of the target's patch, at the center of the first region."""
    margin = (frame.regions.gray.shape[-1] - network.PATCH_SIZE) // 2
    patch = compute_gradient_image(frame.regions.gray)[0, margin:-margin, margin:-margin]
    return pools.compute_descriptors(patch)[0]
