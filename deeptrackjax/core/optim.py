"""Coordinate-descent SGD over cues (DeepTrack's Algorithm 1), and ordinary SGD to compare it with."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from deeptrackjax.core import control_flow, memory
from deeptrackjax.core.control_flow import Tree
from deeptrackjax.core.errors import InputError

Params = tuple[PyTree, PyTree]
Scalar = Float[Array, ""]
Minibatch = Int[Array, " batch"] | None  # Indices of samples. None selects all of them.
LossFn = Callable[[Any, PyTree], Scalar]  # (params, samples) -> the loss L.

DEFAULT_OPTIMIZER = optax.sgd(0.3)  # The paper gives no rate r. This is the `paper` preset's.


class State(NamedTuple):
    """What training carries from one call to the next."""

    step_count: Int[Array, ""]  # m. It selects the next cue, so that short runs reach every cue.
    optimizer_state: PyTree  # In coordinate descent, one for each cue and one for the joint parameters.


class CachedLoss(NamedTuple):
    """A loss that keeps each cue's forward pass, so that a step costs one cue's passes instead of K."""

    cache: PyTree  # The forward passes with the initial parameters.
    update_cache: Callable[[PyTree, Any, PyTree], PyTree]  # (cache, cue index, that cue's parameters)
    compute_loss: Callable[[PyTree, PyTree, Minibatch], Scalar]  # (cache, joint parameters, minibatch)
    # (cache, params, minibatch, cue index) -> the gradient of that cue's parameters.
    compute_cue_gradient: Callable[[PyTree, Any, Minibatch, Any], PyTree]


def init_state(params: Params, optimizer: optax.GradientTransformation = DEFAULT_OPTIMIZER) -> State:
    """Returns the state of `run_coordinate_descent` before its first step, such as for a `lax.scan`."""
    cue_params, joint_params = params
    joint_state = optimizer.init(joint_params) if jax.tree.leaves(joint_params) else None
    return State(jnp.int32(0), (_map_cues(optimizer.init, cue_params), joint_state))


def run_coordinate_descent(
    key: Array,
    loss_fn: LossFn | CachedLoss,
    params: Tree,
    samples: PyTree = None,
    state: State | None = None,
    *,
    optimizer: optax.GradientTransformation = DEFAULT_OPTIMIZER,
    max_steps: int = 12,
    loss_tolerance: float = -jnp.inf,
    batch_size: int | None = None,
) -> tuple[Tree, State, Float[Array, " max_steps+1"]]:
    """Runs Algorithm 1. Step m trains cue m mod K on a minibatch, then the joint parameters on all samples.

    Args:
        key: Samples the minibatches.
        loss_fn: `loss_fn(params, samples)` returns the scalar L.
        params: Ω, as `(cue_params, joint_params)`. The first is a list with any pytree per cue, or one pytree
            whose leaves have a leading cue axis. The second is any pytree, or None.
        samples: Any pytree. With a `batch_size`, each leaf has a leading axis of the N samples.
        state: From an earlier call with the same `optimizer`. By default, `init_state`.
        optimizer: Any Optax optimizer. Its updates of the joint parameters are divided by K, for the paper's
            rate of r / K.
        max_steps: M.
        loss_tolerance: ε. Training stops once L is at most this, or is not finite.
        batch_size: The number of samples in a minibatch, drawn with replacement. By default, all samples.

    Returns:
        The parameters, the state, and L before training and after each step, with NaN for steps not taken.
    """
    cue_count, loss = _count_cues(params), _make_cached_loss(loss_fn, params, samples)

    def take_step(params: Any, cache: PyTree, state: State, minibatch: Minibatch) -> tuple:
        (cue_params, joint_params), (cue_states, joint_state) = params, state.optimizer_state

        def update_cue(index: Array | int) -> tuple:  # Line 8.
            def compute_loss(entry: PyTree) -> Scalar:
                return loss.compute_loss(loss.update_cache(cache, index, entry), joint_params, minibatch)

            entry, cue_state = _take_cue(cue_params, index), _take_cue(cue_states, index)
            value = loss.compute_loss(cache, joint_params, minibatch)
            gradient = loss.compute_cue_gradient(cache, params, minibatch, index)
            updates, cue_state = _compute_updates(optimizer, cue_state, entry, value, gradient, compute_loss)
            entry = optax.apply_updates(entry, updates)
            new_cache = loss.update_cache(cache, index, entry)
            return _put_cue(cue_params, index, entry), _put_cue(cue_states, index, cue_state), new_cache

        def compute_joint_loss(joint_params: PyTree) -> Scalar:
            return loss.compute_loss(new_cache, joint_params, None)

        index = state.step_count % cue_count
        if isinstance(cue_params, list):  # Its cues may differ in shape, so each needs its own branch.
            branches = [functools.partial(update_cue, i) for i in range(cue_count)]
            new_cues, new_states, new_cache = jax.lax.switch(index, branches)
        else:
            new_cues, new_states, new_cache = update_cue(index)
        new_joint = joint_params
        if joint_state is not None:  # Line 9.
            value, gradient = jax.value_and_grad(compute_joint_loss)(joint_params)
            updates, joint_state = _compute_updates(
                optimizer, joint_state, joint_params, value, gradient, compute_joint_loss
            )
            new_joint = optax.apply_updates(joint_params, optax.tree.scale(1 / cue_count, updates))
        return _replace_leaves(params, (new_cues, new_joint)), new_cache, (new_states, joint_state)

    state = state or init_state(params, optimizer)  # type: ignore[arg-type]
    return _run_steps(key, take_step, loss, params, samples, state, max_steps, loss_tolerance, batch_size)


def run_sgd(
    key: Array,
    loss_fn: LossFn | CachedLoss,
    params: Tree,
    samples: PyTree = None,
    state: State | None = None,
    *,
    optimizer: optax.GradientTransformation = DEFAULT_OPTIMIZER,
    max_steps: int = 3,
    loss_tolerance: float = -jnp.inf,
    batch_size: int | None = None,
) -> tuple[Tree, State, Float[Array, " max_steps+1"]]:
    """As `run_coordinate_descent`, but each step trains all parameters on the minibatch (section 4.3).

    A step costs as much as K steps of Algorithm 1. `state` is None, or from an earlier call of this function.
    """
    cue_count, loss = _count_cues(params), _make_cached_loss(loss_fn, params, samples)

    def update_all_cues(cache: PyTree, cue_params: PyTree) -> PyTree:
        def update_cue(index: Array | int, cache: PyTree) -> PyTree:
            return loss.update_cache(cache, index, _take_cue(cue_params, index))

        if isinstance(cue_params, list):
            return functools.reduce(lambda cache, index: update_cue(index, cache), range(cue_count), cache)
        return jax.lax.fori_loop(0, cue_count, update_cue, cache)

    def take_step(params: Any, cache: PyTree, state: State, minibatch: Minibatch) -> tuple:
        def compute_loss(params: Any) -> Scalar:
            return loss.compute_loss(update_all_cues(cache, params[0]), params[1], minibatch)

        indices = list(range(cue_count)) if isinstance(params[0], list) else jnp.arange(cue_count)
        cue_gradients = _map_cues(lambda i: loss.compute_cue_gradient(cache, params, minibatch, i), indices)
        value, joint_gradient = jax.value_and_grad(loss.compute_loss, 1)(cache, params[1], minibatch)
        gradient = _replace_leaves(params, (cue_gradients, joint_gradient))
        updates, optimizer_state = _compute_updates(
            optimizer, state.optimizer_state, params, value, gradient, compute_loss
        )
        params = optax.apply_updates(params, updates)
        return params, update_all_cues(cache, params[0]), optimizer_state

    state = state or State(jnp.int32(0), optimizer.init(params))
    return _run_steps(key, take_step, loss, params, samples, state, max_steps, loss_tolerance, batch_size)


def _run_steps(
    key: Array,
    take_step: Callable[[Any, PyTree, State, Minibatch], tuple],
    loss: CachedLoss,
    params: Any,
    samples: PyTree,
    state: State,
    max_steps: int,
    loss_tolerance: float,
    batch_size: int | None,
) -> tuple[Any, State, Array]:
    def should_continue(carry: tuple) -> Array:  # Line 6.
        _, current, losses = carry[0]
        value = losses[index := current.step_count - state.step_count]
        return (index < max_steps) & (value > loss_tolerance) & jnp.isfinite(value)

    def run_iteration(carry: tuple) -> tuple:
        (params, current, losses), cache = carry
        minibatch = _sample_minibatch(jax.random.fold_in(key, current.step_count), samples, batch_size)
        params, cache, optimizer_state = take_step(params, cache, current, minibatch)
        current = State(current.step_count + 1, optimizer_state)
        value = loss.compute_loss(cache, params[1], None)  # Line 5.
        return (params, current, losses.at[current.step_count - state.step_count].set(value)), cache

    def run_loop(initial: tuple) -> tuple:
        carry = initial, loss.cache
        return control_flow.bounded_while_loop(should_continue, run_iteration, carry, max_steps)[0]

    value = loss.compute_loss(loss.cache, params[1], None)
    if jnp.shape(value):
        raise InputError(f"loss_fn must return a scalar, not shape {jnp.shape(value)}; take the mean")
    initial = params, state, jnp.full(max_steps + 1, jnp.nan, jnp.float32).at[0].set(value)
    with jax.named_scope("training"):
        return control_flow.sparse_cond(should_continue((initial, None)), run_loop, initial)


def _make_cached_loss(loss_fn: LossFn | CachedLoss, params: Any, samples: PyTree) -> CachedLoss:
    """A plain function has no separable forward pass, so its cache is just the cues' parameters."""
    if isinstance(loss_fn, CachedLoss):
        return loss_fn

    def compute_loss(cue_params: PyTree, joint_params: PyTree, minibatch: Minibatch) -> Scalar:
        selected = (
            samples if minibatch is None else memory.take(jax.tree.map(jnp.asarray, samples), minibatch)
        )
        return loss_fn(_replace_leaves(params, (cue_params, joint_params)), selected)

    def compute_cue_gradient(cue_params: PyTree, params: Any, minibatch: Minibatch, index: Any) -> PyTree:
        return _take_cue(jax.grad(compute_loss)(cue_params, params[1], minibatch), index)

    return CachedLoss(params[0], _put_cue, compute_loss, compute_cue_gradient)


def _compute_updates(
    optimizer: optax.GradientTransformation,
    state: PyTree,
    params: PyTree,
    value: Scalar,
    gradient: PyTree,
    compute_loss: Callable[[PyTree], Scalar],
) -> tuple[PyTree, PyTree]:
    """Passes the extra arguments that line searches and Polyak's step size need."""
    update = optax.with_extra_args_support(optimizer).update
    return update(gradient, state, params, value=value, grad=gradient, value_fn=compute_loss)


def _sample_minibatch(key: Array, samples: PyTree, batch_size: int | None) -> Minibatch:
    if batch_size is None:
        return None
    # `randint` would call the generator three times. The bias of the modulus is at most N / 2³².
    return (jax.random.bits(key, (batch_size,)) % _get_leading_size(samples, "samples")).astype(jnp.int32)


def _count_cues(params: Any) -> int:
    if not (isinstance(params, tuple | list) and len(params) == 2):
        raise InputError("params must be a pair (cue_params, joint_params); joint_params may be None")
    if isinstance(params[0], list) and params[0]:
        return len(params[0])
    return _get_leading_size(params[0], "cue_params, unless it is a list of cues,")


def _get_leading_size(tree: PyTree, name: str) -> int:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
    if len({shape[:1] for shape in shapes}) != 1 or not (shapes[0] and shapes[0][0]):
        raise InputError(f"{name} must have arrays with one leading axis in common, not shapes {shapes}")
    return shapes[0][0]


def _map_cues(function: Callable[[PyTree], PyTree], cues: PyTree) -> PyTree:
    return list(map(function, cues)) if isinstance(cues, list) else jax.lax.map(function, cues)


def _take_cue(cues: PyTree, index: Any) -> PyTree:
    return cues[index] if isinstance(cues, list) else memory.take(cues, index)


def _put_cue(cues: PyTree, index: Any, entry: PyTree) -> PyTree:
    if isinstance(cues, list):
        return [*cues[:index], entry, *cues[index + 1 :]]
    return memory.put(cues, index, entry)


def _replace_leaves(tree: Tree, source: PyTree) -> Tree:
    """Returns the leaves of `source` in the structure of `tree`, which may be a user's own named tuple."""
    return jax.tree.unflatten(jax.tree.structure(tree), jax.tree.leaves(source))
