"""A particle filter by sequential importance sampling (DLT's section 2)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import FrameLike
from deeptrackjax.core.poses import Patches, Poses, extract_patches
from deeptrackjax.core.views import View


class Particles(NamedTuple):
    """Weighted samples (sᵢ, wᵢ) of the posterior over the target's state."""

    states: Float[Array, "n dimensions"]
    log_weights: Float[Array, " n"]  # The weights sum to 1.


def create(state: Float[Array, " dimensions"], count: int = 1000) -> Particles:
    """Returns `count` particles of equal weight, all at `state`."""
    return _make_uniform(jnp.tile(state, (count, 1)))


def propagate(key: Array, particles: Particles, sigmas: Float[Array, "*n dimensions"]) -> Particles:
    """Samples each of `particles` from the transition p(sᵗ | sᵗ⁻¹) = N(sᵗ⁻¹, diag(`sigmas`²))."""
    noise = jnp.asarray(sigmas) * jax.random.normal(key, particles.states.shape)
    return particles._replace(states=particles.states + noise)


def score_particles(
    score_patches: Callable[[Patches], Float[Array, " n"]],
    image: FrameLike | View,
    poses: Poses,
    *,
    patch_size: int = 32,
    context: float | Array = 1,
    color: bool = False,
    cpu_batch_size: int | None = None,
) -> Float[Array, " n"]:
    """Scores the patch of `image` at each of `poses`, in one batch (section 3.2).

    Args:
        score_patches: Any function from `[n, size, size]` patches to `[n]` scores, such as a network.
        image: As for `extract_patches`.
        poses: `[n, 6]`, such as `Particles.states`.
        patch_size: As for `extract_patches`.
        context: As for `extract_patches`.
        color: As for `extract_patches`.
        cpu_batch_size: The most patches in one call of `score_patches` on a CPU. By default, all of them.
    """

    def score_batch(poses: Poses) -> Array:
        scores = score_patches(
            extract_patches(image, poses, patch_size=patch_size, context=context, color=color)
        )
        if jnp.shape(scores) not in ((len(poses),), (len(poses), 1)):
            raise InputError(f"score_patches must return shape {(len(poses),)}, not {jnp.shape(scores)}")
        return jnp.ravel(scores)

    def score_sequentially(poses: Poses) -> Array:
        batch_count = -(-len(poses) // (cpu_batch_size or 1))
        padded = jnp.pad(poses, [(0, -len(poses) % batch_count), (0, 0)], mode="edge")
        return jax.lax.map(score_batch, padded.reshape(batch_count, -1, poses.shape[1])).ravel()[: len(poses)]

    if cpu_batch_size is None:
        return score_batch(poses)
    return jax.lax.platform_dependent(poses, cpu=score_sequentially, default=score_batch)


def compute_log_likelihoods(scores: Float[Array, " n"], *, temperature: float = 0.01) -> Float[Array, " n"]:
    """Returns log p(y | s) = (σ(score) - 1) / `temperature` for each of `scores` (section 2)."""
    return -jax.nn.sigmoid(-scores) / temperature


def reweigh(particles: Particles, log_likelihoods: Float[Array, " n"]) -> Particles:
    """Updates wᵢ ← wᵢ p(y | sᵢ) and normalizes, given `log_likelihoods` = log p(y | sᵢ).

    This is Eq. 3 with the transition as the proposal q.
    """
    return particles._replace(log_weights=jax.nn.log_softmax(particles.log_weights + log_likelihoods))


def weight_sum(particles: Particles, log_likelihoods: Float[Array, " n"]) -> Float[Array, ""]:
    """Returns Σ wᵢ p(y | sᵢ), the normalizer of `reweigh`. It is small when few particles fit the frame."""
    return jnp.exp(particles.log_weights + log_likelihoods).sum()


def resample(key: Array, particles: Particles, threshold: float = 1, total: Array | float = 0) -> Particles:
    """Resamples in proportion to the weights if `total` is below `threshold`.

    Args:
        key: The random key.
        particles: The particles after `reweigh`.
        threshold: 1 or more resamples on every call.
        total: The particles' `weight_sum` before `reweigh`.
    """
    indices = draw_systematically(key, jnp.exp(particles.log_weights), len(particles.states))
    # NaN weights are kept, so that the caller can detect them.
    is_needed = ((total < threshold) | (threshold >= 1)) & ~jnp.isnan(particles.log_weights[0])
    return jax.tree.map(
        lambda new, old: jnp.where(is_needed, new, old), _make_uniform(particles.states[indices]), particles
    )


def draw_systematically(key: Array, weights: Float[Array, " n"], count: int) -> Int[Array, " count"]:
    """Draws `count` indices in proportion to `weights` by systematic resampling.

    They lie at the quantiles (i + u) / count for one uniform u, for less variance than independent draws.
    """
    cumulative = jnp.cumsum(weights)
    quantiles = (jnp.arange(count) + jax.random.uniform(key)) / count
    search = functools.partial(jnp.searchsorted, cumulative, quantiles * cumulative[-1])
    # A GPU compares all pairs in one launch, where bisection takes dozens.
    indices = jax.lax.platform_dependent(cpu=search, default=lambda: search(method="compare_all"))
    return jnp.minimum(indices, len(weights) - 1)


def _make_uniform(states: Array) -> Particles:
    return Particles(states, jax.nn.log_softmax(jnp.zeros(len(states))))
