"""Gives any Optax optimizer a state that a tracker can store: a flat dictionary of arrays.

All zeros is the initial state, so a saved state that predates its optimizer migrates by adding zeros.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from deeptrackjax.core.errors import InputError

IS_INITIALIZED = "is_initialized"

FlatState = dict[str, Array]  # By dotted path in the optimizer's own state. Empty if it is stateless.


def flatten_state(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Returns `optimizer` with a `FlatState`."""

    def init(params: PyTree) -> FlatState:
        return jax.tree.map(jnp.zeros_like, _flatten_leaves(optimizer.init(params)))

    def update(gradient: PyTree, state: FlatState, params: PyTree, **extra: Any) -> tuple[PyTree, FlatState]:
        initial = jax.tree.map_with_path(
            lambda path, leaf: jnp.where(state[IS_INITIALIZED], state[_format_path(path)], leaf),
            optimizer.init(params),
        )
        updates, updated = optax.with_extra_args_support(optimizer).update(gradient, initial, params, **extra)
        for name, actual, expected in ("updates", updates, params), ("state", updated, initial):
            if jax.tree.map(jnp.shape, actual) != jax.tree.map(jnp.shape, expected):
                raise InputError(f"it changes the structure or shapes of its {name}")
        return updates, optax.tree.cast_like(_flatten_leaves(updated), state)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def call_method(make_optimizer: Callable[[], optax.GradientTransformation], *arrays: PyTree) -> PyTree:
    """Calls the flat optimizer's `init` on `(params,)`, or `update` on `(gradient, state, params, loss)`."""
    optimizer = flatten_state(make_optimizer())
    if len(arrays) == 1:
        return optimizer.init(*arrays)
    gradient, state, params, value = arrays
    return optimizer.update(gradient, state, params, value=value, grad=gradient)


def make_from_calls(call: Callable[..., PyTree]) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer for `call`, which takes the arrays of `call_method`."""

    def update(gradient: PyTree, state: FlatState, params: PyTree, *, value: Array, **_: Any) -> PyTree:
        return call(gradient, state, params, value)

    return optax.GradientTransformationExtraArgs(call, update)  # type: ignore[arg-type]


def _flatten_leaves(state: PyTree) -> FlatState:
    leaves = {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    return leaves and leaves | {IS_INITIALIZED: jnp.bool_(True)}


def _format_path(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
