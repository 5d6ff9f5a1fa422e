"""Applies `core.optim`, which is Algorithm 1, to DeepTrack's CNN (section 3.1).

Losses here are normalized: divided by the loss of all-zero scores, so that one ε suits any loss function.
Only tracing imports this module, since importing Optax takes long.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from deeptrackjax.core import backend, candidates, memory, optim
from deeptrackjax.core.flat_optimizer import flatten_state
from deeptrackjax.core.losses import Loss
from deeptrackjax.trackers.deeptrack import network
from deeptrackjax.trackers.deeptrack.config import DeepTrackConfig
from deeptrackjax.trackers.deeptrack.network import Activations, Params, Scores, Weights
from deeptrackjax.trackers.deeptrack.samples import Batch

NORM_EPSILON = 1e-6  # Added to a gradient's norm before dividing by it.


class TrainingResult(NamedTuple):
    """The result of Algorithm 1."""

    weights: Weights
    optimizer_state: PyTree
    step_count: Int[Array, ""]  # m, which carries over between frames.
    losses: Float[Array, " steps+1"]  # Before training and after each step; NaN for steps not taken.
    has_diverged: Array  # Whether any loss or gradient was non-finite.


def train_network(
    key: Array,
    weights: Weights,
    batch: Batch,
    state: tuple[Array, PyTree] | None,
    max_steps: int,
    *,
    config: DeepTrackConfig,
    loss: Loss,
    optimizer: optax.GradientTransformation | None = None,
    class_filters: Params | None = None,
) -> TrainingResult:
    """Runs Algorithm 1, or ordinary SGD for M / K steps, which cost as much (section 4.3).

    Args:
        key: Samples the minibatches.
        weights: Ω, the initial weights.
        batch: The N training samples.
        state: The step count and optimizer state of an earlier result, or None on the first frame.
        max_steps: M.
        config: Provides ε, the minibatch size and the choice of algorithm.
        loss: The loss per sample.
        optimizer: By default, `make_optimizer` with the settings of `config`.
        class_filters: The frozen filters of a class cue, whose image follows those of the K cues.
    """
    optimizer = optimizer or flatten_state(
        make_optimizer(config.rate, config.weight_decay, config.fixed_steps)
    )
    initial = state and optim.State(*state)
    run = optim.run_coordinate_descent if config.coordinate_descent else optim.run_sgd
    weights, final, losses = run(
        key,
        _make_cached_loss(loss, weights, batch, class_filters),
        weights,
        batch.indices,
        initial,
        optimizer=optimizer,
        max_steps=max_steps if config.coordinate_descent else math.ceil(max_steps / weights.cue_count),
        loss_tolerance=config.minimal_loss,
        batch_size=config.batch_size,
    )
    final_loss = losses[final.step_count - (initial.step_count if initial else 0)]
    return TrainingResult(weights, final.optimizer_state, final.step_count, losses, ~jnp.isfinite(final_loss))


def make_optimizer(
    learning_rate: float, weight_decay: float, normalize_gradients: bool
) -> optax.GradientTransformation:
    """Returns SGD: w ← w - learning_rate · (g + weight_decay · w).

    With `normalize_gradients`, g is centered and scaled to unit norm.
    """
    transforms = [optax.stateless(_center_gradient), optax.stateless(_normalize_gradient)]
    decay = optax.add_decayed_weights(weight_decay)
    return optax.chain(*(transforms if normalize_gradients else []), decay, optax.sgd(learning_rate))


def _make_cached_loss(
    loss: Loss, weights: Weights, batch: Batch, class_filters: Params | None
) -> optim.CachedLoss:
    """The cache is the `Activations` of all cues, including any class cue."""
    sample_count = len(batch.indices)
    normalizer = jnp.abs(candidates.apply(loss, jnp.zeros(sample_count), batch.labels)).mean()
    normalizer = jnp.where(normalizer == 0, 1, normalizer)

    def reduce_scores(grid_scores: Scores, minibatch: optim.Minibatch) -> Array:
        # `loss` always gets all N samples, so that it can balance or rank them. A minibatch weights them.
        scores = backend.deterministic_gather(grid_scores.ravel(), batch.indices)
        values = candidates.apply(loss, scores, batch.labels) / normalizer
        if minibatch is None:
            return values.mean()
        return (jnp.bincount(minibatch, length=sample_count) * values).sum() / len(minibatch)

    def update_cache(activations: Activations, index: Array, filters: Params) -> Activations:
        return memory.put(activations, index, network.compute_activations(filters, batch.spectra[index]))

    def compute_loss(activations: Activations, joint: Params, minibatch: optim.Minibatch) -> Array:
        scores = network.compute_joint_scores(joint, activations.features)
        # A non-finite gradient in any cue reaches the scores, though a loss may not propagate it.
        is_finite = jnp.isfinite(scores).all() & jnp.isfinite(normalizer)
        return reduce_scores(scores, minibatch) + jnp.where(is_finite, 0, jnp.nan)

    def compute_cue_gradient(
        activations: Activations, weights: Weights, minibatch: optim.Minibatch, index: Array
    ) -> Params:
        gradient = jax.grad(reduce_scores)(
            network.compute_joint_scores(weights.joint, activations.features), minibatch
        )
        return network.compute_filter_gradient(weights, batch.spectra, activations, gradient, index)

    filters = network.append_class_filters(weights, class_filters).filters
    activations = network.map_cues(network.compute_activations, filters, batch.spectra)
    return optim.CachedLoss(activations, update_cache, compute_loss, compute_cue_gradient)


def _center_gradient(gradient: optax.Updates, _: optax.Params | None) -> optax.Updates:
    """Subtracts the spatial mean of each second-layer kernel, which acts as a bias and dominates the norm."""

    def center_leaf(path: tuple, leaf: Array) -> Array:
        is_second_kernel = jax.tree_util.keystr(path, simple=True, separator=".").endswith("second.kernel")
        return leaf - leaf.mean(axis=(-4, -2), keepdims=True) if is_second_kernel else leaf

    return jax.tree.map_with_path(center_leaf, gradient)


def _normalize_gradient(gradient: optax.Updates, _: optax.Params | None) -> optax.Updates:
    """`optax.normalize_by_update_norm`, with a derivative that is finite where `gradient` is zero."""
    norm = jnp.sqrt(optax.tree.norm(gradient, squared=True) + NORM_EPSILON**4)
    return optax.tree.scale(1 / (norm + NORM_EPSILON), gradient)
