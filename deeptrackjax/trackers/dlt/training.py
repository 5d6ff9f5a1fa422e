"""Online fine-tuning of the whole network, and its training samples (sections 3.2 and 4.1)."""

import functools
from collections.abc import Callable
from typing import TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from deeptrackjax.core import candidates, control_flow, memory, poses
from deeptrackjax.core.candidates import Candidates
from deeptrackjax.core.control_flow import Tree
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.memory import Memory
from deeptrackjax.core.poses import Pose, Poses
from deeptrackjax.trackers.dlt import low_rank
from deeptrackjax.trackers.dlt.architecture import PATCH_SIZE
from deeptrackjax.trackers.dlt.network import Params

# The range of |log(area ratio)| of a rescaled negative. It keeps the IoU with the target below 0.7.
RESCALED_LOG_AREA_RANGE = (0.37, 0.7)

Auxiliary = TypeVar("Auxiliary")
Model = tuple[Params, optax.OptState | None]


def fine_tune(
    key: Array,
    model: Model,
    patches: Float[Array, "n inputs"],
    labels: Candidates,
    *,
    classifier: nn.Module,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    batch_size: int,
    max_epochs: int,
    max_grad_norm: float,
    loss_tolerance: float,
) -> tuple[Model, Float[Array, " steps"]]:
    """Trains on minibatches. Returns the model and each step's loss, with NaN for steps not taken.

    Args:
        key: Shuffles the samples.
        model: The initial parameters of `classifier`, and the state of `optimizer`.
        patches: The training samples.
        labels: The box of each patch, relative to the target.
        classifier: Maps `[n, inputs]` patches to `[n]` scores.
        loss: The loss per sample.
        optimizer: Any optimizer. Without a state in `model`, it restarts in each epoch, and its update must
            be linear for `low_rank.run_epoch`, as that of `make_optimizer` is.
        batch_size: The number of samples per step.
        max_epochs: The maximum number of epochs.
        max_grad_norm: As for `compute_clipped_gradient`.
        loss_tolerance: Training stops after an epoch whose mean loss is below this.
    """
    compute_gradient = functools.partial(compute_clipped_gradient, loss=loss, max_grad_norm=max_grad_norm)

    def should_continue(carry: tuple) -> Array:
        _, epoch, mean_loss, _ = carry
        return (epoch < max_epochs) & (mean_loss >= loss_tolerance)

    def train_epoch(carry: tuple) -> tuple:
        (params, optimizer_state), epoch, _, history = carry
        indices = sample_stratified_batches(jax.random.fold_in(key, epoch), labels.overlap, batch_size)
        minibatches, arguments = (
            memory.take((patches, labels), indices),
            (classifier, optimizer, compute_gradient),
        )
        if optimizer_state is not None:
            (params, optimizer_state), losses = run_epoch(*arguments, (params, optimizer_state), *minibatches)
        elif low_rank.is_supported(classifier, params, minibatches[0]):
            params, losses = low_rank.run_epoch(*arguments, params, *minibatches)
        else:
            (params, _), losses = run_epoch(*arguments, (params, optimizer.init(params)), *minibatches)
        return (params, optimizer_state), epoch + 1, losses.mean(), history.at[epoch].set(losses)

    history = jnp.full((max_epochs, len(patches) // batch_size), jnp.nan, jnp.float32)
    carry = model, jnp.int32(0), jnp.float32(jnp.inf), history
    model, _, _, history = control_flow.bounded_while_loop(should_continue, train_epoch, carry, max_epochs)
    return model, history.ravel()


def run_epoch(
    classifier: nn.Module,
    optimizer: optax.GradientTransformation,
    compute_gradient: Callable[..., tuple],
    model: Model,
    patches: Float[Array, "steps batch inputs"],
    labels: Candidates,
) -> tuple[Model, Float[Array, " steps"]]:
    """Takes one step of `optimizer` per minibatch. Returns the model and the losses.

    `compute_gradient` is `compute_clipped_gradient` with its keywords bound. The other arguments are as for
    `fine_tune`, with `patches` and `labels` split into minibatches.
    """
    update = optax.with_extra_args_support(optimizer).update

    def step(model: tuple, minibatch: tuple[Array, Candidates]) -> tuple[tuple, Array]:
        (params, optimizer_state), (patches, labels) = model, minibatch

        def forward(params: Params) -> tuple:
            return classifier.apply({"params": params}, patches), None

        loss_value, gradient, _ = compute_gradient(forward, params, labels)
        updates, optimizer_state = update(gradient, optimizer_state, params, value=loss_value)
        return (optax.apply_updates(params, updates), optimizer_state), loss_value

    return jax.lax.scan(step, model, (patches, labels))


def make_optimizer(
    learning_rate: float, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    """Returns SGD: v ← momentum · v + g + weight_decay · w, then w ← w - learning_rate · v (section 4.1).

    Only kernels decay. g is the gradient of the mean loss, so `weight_decay` is the λ of pretraining.
    """

    def make_kernel_mask(params: optax.Params) -> optax.Params:
        return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)

    decay = optax.add_decayed_weights(weight_decay, make_kernel_mask)
    return optax.chain(decay, optax.sgd(learning_rate, momentum))


def compute_clipped_gradient(
    forward: Callable[[Tree], tuple[Array, Auxiliary]],
    variables: Tree,
    labels: Candidates,
    *,
    loss: Loss,
    max_grad_norm: float,
) -> tuple[Float[Array, ""], Tree, Auxiliary]:
    """Returns the mean `loss` L on `labels`, and ∂L/∂variables times min(1, max_grad_norm / ‖∂L/∂scores‖).

    `forward` maps `variables` to the scores and an auxiliary result, which is returned third.
    """
    scores, backward, auxiliary = jax.vjp(forward, variables, has_aux=True)
    value, score_gradient = jax.value_and_grad(lambda z: candidates.apply(loss, z, labels).mean())(scores)
    scale = jnp.minimum(1, max_grad_norm / (jnp.linalg.norm(score_gradient) + 1e-12))
    # Propagates a non-finite loss to the parameters, where `has_diverged` detects it.
    scale = jnp.where(jnp.isfinite(value), scale, jnp.nan)
    [gradient] = backward(score_gradient)
    return value, jax.tree.map(lambda leaf: leaf * scale, gradient), auxiliary


def has_diverged(params: Params) -> Bool[Array, ""]:
    """Returns whether any step's loss or gradient was non-finite. Every step updates the head's bias."""
    return ~jnp.isfinite(params["head"]["bias"]).all()


def sample_stratified_batches(
    key: Array, iou: Float[Array, " n"], batch_size: int
) -> Int[Array, "steps batch"]:
    """Returns random minibatches of indices, each with one sample from each of `batch_size` `iou` strata."""
    step_count = len(iou) // batch_size
    strata = jnp.argsort(-iou)[: step_count * batch_size].reshape(-1, step_count)
    return jax.random.permutation(key, strata, axis=1, independent=True).T


def sample_initial_positives(key: Array, pose: Pose, count: int) -> Poses:
    """Returns `count` poses: `pose`, then copies translated by up to one patch pixel."""
    return poses.translate_pose(pose, jax.random.randint(key, (count, 2), -1, 2).at[0].set(0) / PATCH_SIZE)


def add_positive(
    positives: Memory[Tree], sample: Tree, confidence: Array, *, min_confidence: float, pinned_count: int
) -> Memory[Tree]:
    """Replaces the oldest of `positives` with `sample`, if `confidence` is at least `min_confidence`.

    The first `pinned_count` slots are never replaced, but at least one slot is left for recent samples.
    """
    updated = memory.add(positives, sample, min(pinned_count, positives.capacity - 1))
    return control_flow.tree_where(confidence >= min_confidence, updated, positives)


def sample_negatives(
    key: Array, pose: Pose, count: int, *, sigma: float, min_distance: float, rescaled_fraction: float
) -> Poses:
    """Samples `count` background poses, at Gaussian offsets from the target's `pose`.

    Args:
        key: A random key.
        pose: The target.
        count: The number of poses.
        sigma: The standard deviation of half of the offsets, in target sizes. The others have sigma / 2.
        min_distance: The minimum offset in x or y, in target sizes.
        rescaled_fraction: The fraction that instead stay on the target at a wrong scale, which discourages
            the box from shrinking into the target.
    """
    tail_key, direction_key, lateral_key, scale_key = jax.random.split(key, 4)
    sigmas = sigma * jnp.where(jnp.arange(count) % 2, 1, 1 / 2)
    lower_bound = min_distance / sigmas
    distances = sigmas * jax.random.truncated_normal(tail_key, lower_bound, lower_bound + 4)
    direction = jax.random.randint(direction_key, (count, 1), 0, 4)
    offsets = jnp.stack([distances, sigmas * jax.random.normal(lateral_key, (count,))], axis=1)
    offsets = jnp.where(direction % 2, offsets, offsets[:, ::-1]) * jnp.where(direction // 2, 1, -1)

    is_rescaled = jnp.arange(count) < rescaled_fraction * count
    offsets = jnp.where(
        is_rescaled[:, None], jax.random.normal(lateral_key, (count, 2)) / PATCH_SIZE, offsets
    )
    signs = jnp.where(jnp.arange(count) % 2, 1, -1)
    log_areas = signs * jax.random.uniform(scale_key, (count,), float, *RESCALED_LOG_AREA_RANGE)
    # Cycles through rescaling both dimensions, only the width, and only the height.
    width_fraction = jnp.array([0.5, 1, 0])[jnp.arange(count) // 2 % 3]
    x_scale, y_scale = (
        jnp.exp(log_areas * is_rescaled * fraction) for fraction in (width_fraction, 1 - width_fraction)
    )
    return poses.translate_pose(pose, offsets).at[:, 2].multiply(x_scale).at[:, 4].multiply(y_scale / x_scale)
