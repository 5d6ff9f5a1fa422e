"""Resolves, validates and traces the functions that a user may replace: a loss, optimizer or likelihood."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from deeptrackjax.core import candidates, plugins, user_functions
from deeptrackjax.core.candidates import Candidates
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.hashing import KeyedFunction
from deeptrackjax.core.losses import BUILT_IN_LOSSES, Loss
from deeptrackjax.core.user_functions import Arguments, SeparatedFunction, Usage, get_name

EXAMPLE_SCORES = np.array([0.3, -1.1, 2.2, -3.9, 3.9], np.float32)
# The number of leading parameters that a tracker passes to each kind of function.
POSITIONAL_COUNTS = {"loss": 2, "optimizer": 0, "likelihood": 1}


def resolve_function(kind: str, value: Any) -> Any:
    """Returns the function that the text `value` names, with any "(name=literal)" bound.

    `kind` is a key of `POSITIONAL_COUNTS`. An optimizer may be an object instead of a function that returns
    one. A function, an optimizer or None is returned as is.
    """
    if value is None or (kind == "optimizer" and not isinstance(value, str)):
        return value
    if kind == "optimizer":
        reference, arguments = plugins.parse_call(value)
        if not plugins.is_reference(reference):
            raise InputError(f"unknown optimizer {value!r}; give one like optax:adam(learning_rate=0.001)")
        if not arguments:
            return plugins.load_object(reference, kind)
    built_ins, reserved_names = (BUILT_IN_LOSSES, candidates.LOSS_KWARGS) if kind == "loss" else ({}, {})
    return plugins.resolve_function(value, kind, built_ins, POSITIONAL_COUNTS[kind], reserved_names)


def list_arguments(kind: str, function: Callable) -> dict[str, Any]:
    """Returns the value of each argument of `function` that a user may set, or else `Parameter.empty`.

    Defaults are included, so that a function has one program whether or not an argument is given.
    """
    reserved_names = candidates.LOSS_KWARGS if kind == "loss" else {}
    parameters = inspect.signature(function).parameters
    names = plugins.list_keywords(function, POSITIONAL_COUNTS[kind])
    values = {name: parameters[name].default for name in names} | getattr(function, "keywords", {})
    return {name: value for name, value in values.items() if name not in reserved_names}


def separate_loss(loss: Loss, sizes: Sequence[int], validate: bool = True) -> SeparatedFunction:
    """Separates `loss` from its arguments, for calls with each of `sizes` candidates.

    With `validate`, its values and gradient are checked on varied scores, overlaps and ages.
    """
    name = f"the loss {get_name(loss)}"
    prefixes = {size: f"{name} fails as loss(score, overlap) on {size} candidates" for size in sizes}
    with plugins.wrap_user_errors(prefixes[sizes[0]]):
        keywords = user_functions.select_numbers(list_arguments("loss", loss))
    function = getattr(loss, "func", loss)
    has_only_numbers = (
        not getattr(loss, "args", ()) and getattr(loss, "keywords", {}).keys() <= keywords.keys()
    )
    if function in BUILT_IN_LOSSES.values() and has_only_numbers:  # Not traced, for a faster start.
        bind = KeyedFunction(function.__name__, lambda values: functools.partial(function, **values))
        separated = SeparatedFunction(bind, keywords)
    else:
        examples = {prefix: _make_loss_inputs(size) for size, prefix in prefixes.items()}
        separated = user_functions.separate_arguments(
            loss, keywords, Usage(candidates.apply, examples, _adapt_loss)
        )
    for size in sizes if validate else ():
        _validate_loss(name, prefixes[size], separated, *_make_loss_inputs(size))
    return separated


def separate_likelihood(value: Any, size: int) -> SeparatedFunction:
    """Resolves and validates a likelihood of `size` scores, and separates it from its arguments."""
    likelihood = resolve_function("likelihood", value)
    name, scores = f"the likelihood {get_name(likelihood)}", np.resize(EXAMPLE_SCORES, size)

    def compute_log_likelihoods(function: Callable, scores: Array) -> Array:
        result = jnp.asarray(function(scores), np.float32)
        if result.shape != scores.shape:
            raise InputError(f"it must return one value per score, shape {scores.shape}, not {result.shape}")
        return result

    with plugins.wrap_user_errors(prefix := f"{name} fails as likelihood(scores) on {size} particles"):
        keywords = user_functions.select_numbers(list_arguments("likelihood", likelihood))
    usage = Usage(compute_log_likelihoods, {prefix: (scores,)})
    separated = user_functions.separate_arguments(likelihood, keywords, usage)
    values = _call_separated(separated.bind, separated.arguments, scores)
    if not isinstance(values, jax.core.Tracer):
        invalid_scores = scores[~(np.array(values) < np.inf)]  # -inf is allowed, and rules a particle out.
        if len(invalid_scores):
            raise InputError(f"{name} returns NaN or inf at score {invalid_scores[0]:g}")
    return separated


def separate_optimizer(value: Any, params: Sequence[object]) -> SeparatedFunction:
    """Resolves and validates an optimizer for pytrees of the shapes `params`, and separates its arguments.

    `value` is an Optax optimizer, a function that returns one, or the "module:name" of either.
    """
    from deeptrackjax.core import flat_optimizer  # It imports Optax, which is slow.

    value = resolve_function("optimizer", value)
    make_optimizer = value if callable(value) else lambda: value
    name = f"the optimizer {get_name(value)}" if callable(value) else "the optimizer"
    examples: dict[str, tuple] = {}
    with plugins.wrap_user_errors(f"cannot make {name}"):
        optimizer = make_optimizer()
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise InputError(f"expected one like optax.adam(0.001), not a {type(optimizer).__name__}")
        keywords = user_functions.select_numbers(list_arguments("optimizer", make_optimizer))
    for index, shapes in enumerate(params):
        suffix = f" for parameter group {index}" if index else ""
        with plugins.wrap_user_errors(prefix := f"{name} fails in init{suffix}"):
            state = jax.eval_shape(flat_optimizer.flatten_state(optimizer).init, shapes)
        examples[prefix] = (shapes,)
        examples[f"{name} fails in update{suffix}"] = shapes, state, shapes, np.float32(0)
    usage = Usage(
        flat_optimizer.call_method, examples, flat_optimizer.make_from_calls, is_differentiable=False
    )
    return user_functions.separate_arguments(make_optimizer, keywords, usage)


# By component name. Each takes the user's value and the result of `ComponentUse.get_inputs`.
SEPARATORS: dict[str, Callable[[Any, Any], SeparatedFunction]] = {
    "optimizer": separate_optimizer,
    "likelihood": separate_likelihood,
}


def _adapt_loss(function: Callable[[Array, Candidates], Array]) -> Loss:
    def compute_loss(score: Array, overlap: Array, boxes: Any = 0, age: Any = 0) -> Array:
        boxes, age = jnp.full((len(score), 4), boxes, np.float32), jnp.full_like(score, age)
        return function(score, Candidates(overlap, boxes, age))

    return compute_loss


def _make_loss_inputs(size: int) -> tuple[np.ndarray, Candidates]:
    overlap = np.linspace(1, 0, size, dtype=np.float32)[::-1]
    return np.resize(EXAMPLE_SCORES, size), candidates.make_shifted_candidates(
        overlap, np.resize([0, 1, 50], size)
    )


def _validate_loss(
    name: str, error_prefix: str, loss: SeparatedFunction, score: np.ndarray, samples: Candidates
) -> None:
    """Of traced values only the shape is checked."""
    with plugins.wrap_user_errors(error_prefix):
        gradient, values = _differentiate_loss(loss.bind, loss.arguments, score, samples)
    if values.shape != score.shape:
        raise InputError(
            f"{name} must return one value per candidate, shape {score.shape}, not {values.shape}"
        )
    for verb, array in ("returns", values), ("has a gradient of", gradient):
        if not isinstance(array, jax.core.Tracer) and len(indices := np.flatnonzero(~np.isfinite(array))):
            candidate = f"score {score[indices[0]]:g}, overlap {samples.overlap[indices[0]]:g}"
            raise InputError(f"{name} {verb} NaN or inf at {candidate}")


@functools.partial(jax.jit, static_argnums=0)
def _differentiate_loss(
    bind_loss: KeyedFunction, arguments: Arguments, score: Array, samples: Candidates
) -> tuple[Array, Array]:
    def compute_mean(score: Array) -> tuple[Array, Array]:
        values = candidates.apply(bind_loss.function(arguments), score, samples)
        return jnp.mean(values), values

    return jax.grad(compute_mean, has_aux=True)(score)


@functools.partial(jax.jit, static_argnums=0)
def _call_separated(bind: KeyedFunction, arguments: Arguments, scores: Array) -> Array:
    return bind.function(arguments)(scores)
