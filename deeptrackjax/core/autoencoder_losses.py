"""The sparsity-penalized loss of DLT's autoencoder (Wang and Yeung, NIPS 2013, Eq. 4 and 6)."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from deeptrackjax.core.errors import InputError

Batch = Float[Array, "n inputs"]
Activity = Float[Array, "n units"]  # A layer's activations, scaled to [0, 1].
Reconstruction = Callable[[Batch, Batch], Float[Array, " n"]]
Penalty = Callable[..., Float[Array, ""]]  # penalty(activity, target)

SPARSITY = 0.05  # ρ, from section 4.1.
WEIGHT_DECAY = 0.0001  # λ, from section 4.1.
SPARSITY_WEIGHT = 0.4  # The paper gives no value.


def squared_error(clean: Batch, reconstruction: Batch) -> Float[Array, " n"]:
    """Returns ‖x - x̂‖² per sample, for x = `clean` and x̂ = `reconstruction`: the first term of Eq. 4."""
    return jnp.sum((clean - reconstruction) ** 2, axis=-1)


def weight_penalty(kernels: PyTree, weight_decay: float = WEIGHT_DECAY) -> Float[Array, ""]:
    """Returns λ Σ ‖W‖² over the arrays W of `kernels`, for λ = `weight_decay`: the second term of Eq. 4."""
    return weight_decay * jnp.asarray(sum(jnp.sum(kernel**2) for kernel in jax.tree.leaves(kernels)))


def sparsity_cross_entropy(activity: Activity, target: float = SPARSITY) -> Float[Array, ""]:
    """Returns Eq. 6, -Σⱼ [ρ log ρ̂ⱼ + (1 - ρ) log(1 - ρ̂ⱼ)], which is minimal when every ρ̂ⱼ equals ρ.

    ρ is `target`, and ρ̂ⱼ is the batch mean of unit j in `activity`, the hidden activations in [0, 1].
    """
    mean_activation = jnp.clip(activity.mean(axis=0), 1e-6, 1 - 1e-6)
    return -jnp.sum(target * jnp.log(mean_activation) + (1 - target) * jnp.log1p(-mean_activation))


def sparsity_penalized_loss(
    clean: Batch,
    reconstructed: Batch,
    activity: Activity | Sequence[Activity],
    kernels: PyTree,
    *,
    weight_decay: float = WEIGHT_DECAY,
    sparsity: float | Sequence[float] = SPARSITY,
    sparsity_weight: float = SPARSITY_WEIGHT,
    reconstruction: Reconstruction = squared_error,
    penalty: Penalty | Sequence[Penalty] = sparsity_cross_entropy,
) -> Float[Array, ""]:
    """Returns Eq. 4 plus Eq. 6, for any autoencoder: mean ‖x - x̂‖² + λ Σ ‖W‖² + β Σ H(ρ ‖ ρ̂).

    Args:
        clean: x, the inputs before corruption.
        reconstructed: x̂, the decoder's outputs.
        activity: The hidden activations in [0, 1], or a list with those of each layer.
        kernels: The weight matrices of the encoder and the decoder, in any pytree.
        weight_decay: λ.
        sparsity: ρ, or a list with that of each layer.
        sparsity_weight: β.
        reconstruction: Replaces ‖x - x̂‖². It maps x and x̂ to one error per sample.
        penalty: Replaces H. It maps a layer's activity and ρ to a scalar. It may be a list, as `sparsity`.
    """
    errors = reconstruction(clean, reconstructed)
    _check_shape("reconstruction", errors, clean.shape[:-1])

    def compute_penalty(activity: Activity, function: Penalty, target: float) -> Array:
        value = function(activity, target)
        _check_shape("penalty", value, ())
        return value

    per_layer = (jax.tree.broadcast(value, activity) for value in (penalty, sparsity))
    penalties = jax.tree.leaves(jax.tree.map(compute_penalty, activity, *per_layer))
    return errors.mean() + weight_penalty(kernels, weight_decay) + sparsity_weight * sum(penalties)


def _check_shape(name: str, result: object, expected_shape: tuple[int, ...]) -> None:
    shape = () if isinstance(result, int | float) else getattr(result, "shape", None)
    if shape != expected_shape:
        expected = f"one value per sample, shape {expected_shape}" if expected_shape else "a scalar"
        actual = type(result).__name__ if shape is None else f"shape {shape}"
        raise InputError(f"{name} must return {expected}, not {actual}")
