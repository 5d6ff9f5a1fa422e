"""A faster `training.run_epoch` for networks whose parameters are all in dense layers.

Rewriting six million weights after every ten patches costs far more than the arithmetic. But a dense
layer's gradient at step s is the low-rank product Xₛᵀ Δₛ of its inputs and its backpropagated errors, and
momentum and weight decay only combine gradients linearly. So after t steps a kernel is

    Wₜ = aₜ W₀ + Σₛ cₜₛ Xₛᵀ Δₛ

for coefficients a and c that depend only on the optimizer. An epoch stores X and Δ, and writes W once.
It runs the network's own forward pass, and replaces only the calls of `nn.Dense`.
"""

from collections.abc import Callable
from typing import NamedTuple

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array, Float

from deeptrackjax.core.candidates import Candidates
from deeptrackjax.trackers.dlt.network import Params, apply_with_custom_dense

LayerPath = tuple[str, ...]  # A layer's path in the parameter tree.
Minibatches = Float[Array, "steps batch inputs"]


class Factors(NamedTuple):
    """X and Δ of one layer, with a row per sample of the epoch. The rows of future steps are zero."""

    inputs: Float[Array, "rows inputs"]
    errors: Float[Array, "rows outputs"]


LayerFactors = dict[LayerPath, Factors]


class Coefficients(NamedTuple):
    """A layer's parameters as a linear combination: a for W₀, and c for each row's gradient."""

    initial_kernel: Float[Array, "*steps"]
    kernel: Float[Array, "*steps rows"]
    bias: Float[Array, "*steps rows"]


class DenseCall(NamedTuple):
    """One call of a dense layer in the forward pass."""

    path: LayerPath
    is_standard: bool  # Whether it computes x W + b in float32, with one row of x per patch.
    is_input_layer: bool  # Whether x is the patches themselves.


def is_supported(classifier: nn.Module, params: Params, patches: Minibatches) -> bool:
    """Returns whether all `params` belong to standard `nn.Dense` layers that `classifier` calls once each."""
    try:
        calls = _trace_dense_calls(classifier, patches)
    except (flax.errors.FlaxError, KeyError):  # The network read a parameter outside a dense layer.
        return False
    paths = sorted((*call.path, name) for call in calls for name in ("bias", "kernel"))
    return all(call.is_standard for call in calls) and paths == sorted(traverse_util.flatten_dict(params))


def run_epoch(
    classifier: nn.Module,
    optimizer: optax.GradientTransformation,
    compute_gradient: Callable[..., tuple],
    params: Params,
    patches: Minibatches,
    labels: Candidates,
) -> tuple[Params, Float[Array, " steps"]]:
    """Computes `training.run_epoch` from a new optimizer state, up to rounding, if `is_supported`."""
    step_count, batch_size = patches.shape[:2]
    calls, leaves = _trace_dense_calls(classifier, patches), traverse_util.flatten_dict(params)
    kernels, biases = ({call.path: leaves[*call.path, name] for call in calls} for name in ("kernel", "bias"))
    schedule = _compute_coefficients(optimizer, step_count, batch_size)
    # The input layer's X is known in advance, so its large product X W₀ is computed in one call.
    input_products = {call.path: patches @ kernels[call.path] for call in calls if call.is_input_layer}

    def write_rows(factors: LayerFactors, rows: LayerFactors, step_index: Array | int) -> LayerFactors:
        start = jnp.maximum(step_index, 0) * batch_size
        return jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_slice(old, new, (start, 0)), factors, rows
        )

    def make_factors(row_count: int) -> LayerFactors:
        return {
            path: Factors(*(jnp.zeros((row_count, size)) for size in kernel.shape))
            for path, kernel in kernels.items()
        }

    def step(carry: tuple[LayerFactors, LayerFactors], minibatch: tuple) -> tuple[tuple, Array]:
        index, patches, labels, products = minibatch
        # A step's rows are written by the next step. XLA would copy factors that are read and then written.
        factors = write_rows(*carry, index - 1)
        coefficients = jax.tree.map(lambda x: x[index], schedule)

        def forward(perturbations: dict[LayerPath, Array]) -> tuple[Array, dict[LayerPath, Array]]:
            inputs = {}

            def apply_dense(layer: nn.Dense, x: Array) -> Array:
                path, history = layer.path, factors[layer.path]
                inputs[path] = x
                product = products[path] if path in products else x @ kernels[path]
                update = (x @ history.inputs.T * coefficients.kernel + coefficients.bias) @ history.errors
                return coefficients.initial_kernel * product + biases[path] + update + perturbations[path]

            return apply_with_custom_dense(classifier, {}, patches, apply_dense), inputs

        # The gradient with respect to a zero perturbation of a layer's output is that layer's Δ.
        perturbations = {path: jnp.zeros((batch_size, len(bias))) for path, bias in biases.items()}
        loss_value, errors, inputs = compute_gradient(forward, perturbations, labels)
        return (factors, {path: Factors(inputs[path], errors[path]) for path in factors}), loss_value

    carry = make_factors(step_count * batch_size), make_factors(batch_size)
    carry, losses = jax.lax.scan(step, carry, (jnp.arange(step_count), patches, labels, input_products))
    factors = write_rows(*carry, step_count - 1)
    final, updated = jax.tree.map(lambda x: x[-1], schedule), {}
    for path, history in factors.items():
        update = history.inputs.T @ (final.kernel[:, None] * history.errors)
        updated[*path, "kernel"] = final.initial_kernel * kernels[path] + update
        updated[*path, "bias"] = biases[path] + final.bias @ history.errors
    return traverse_util.unflatten_dict(updated), losses


def _compute_coefficients(
    optimizer: optax.GradientTransformation, step_count: int, batch_size: int
) -> Coefficients:
    """Returns the coefficients after 0 to `step_count` steps, by running `optimizer` on basis vectors."""
    basis = jax.tree.map(jnp.eye, {"kernel": step_count + 1, "bias": step_count + 1})
    initial, gradients = jax.tree.map(lambda x: x[0], basis), jax.tree.map(lambda x: x[1:], basis)

    def step(carry: tuple, gradient: Params) -> tuple[tuple, optax.Params]:
        params, optimizer_state = carry
        updates, optimizer_state = optimizer.update(gradient, optimizer_state, params)
        params = optax.apply_updates(params, updates)
        return (params, optimizer_state), params

    _, trajectory = jax.lax.scan(step, (initial, optimizer.init(initial)), gradients)
    matrices = jax.tree.map(lambda *rows: jnp.vstack(rows), initial, trajectory)
    kernel, bias = (jnp.repeat(matrices[name][:, 1:], batch_size, axis=1) for name in ("kernel", "bias"))
    return Coefficients(matrices["kernel"][:, 0], kernel, bias)


def _trace_dense_calls(classifier: nn.Module, minibatches: Minibatches) -> list[DenseCall]:
    """Lists the dense layers that `classifier` calls on one of `minibatches`, by abstract evaluation."""
    calls = []

    def forward(patches: Array) -> Array:
        def record_call(layer: nn.Dense, x: Array) -> Array:
            is_standard = layer.use_bias and layer.dtype is None and x.shape[:-1] == patches.shape[:-1]
            calls.append(DenseCall(layer.path, is_standard, x is patches))
            return jnp.zeros((*x.shape[:-1], layer.features))

        return apply_with_custom_dense(classifier, {}, patches, record_call)

    jax.eval_shape(forward, jax.ShapeDtypeStruct(minibatches.shape[1:], jnp.float32))
    return calls
