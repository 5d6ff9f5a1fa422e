"""Separates a user's function from its numeric arguments, so that one program serves all of their values."""

import contextlib
import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from deeptrackjax.core import hashing, plugins
from deeptrackjax.core.control_flow import hoist_tracers
from deeptrackjax.core.hashing import KeyedFunction

Arguments = dict[str, Any]


class SeparatedFunction(NamedTuple):
    """A function as code and data: `bind.function(arguments)` behaves as the original."""

    bind: KeyedFunction
    arguments: Arguments
    program_hashes: tuple[str, ...] = ()


class Usage(NamedTuple):
    """Every way in which a tracker calls a user's function."""

    # (the function, *arrays) -> arrays.
    call: Callable[..., Any]
    # The arrays of each call, by the start of the error message if it raises.
    examples: Mapping[str, tuple]
    # Converts a function of those arrays to the interface that the tracker expects.
    adapt: Callable[[Callable], Any] = lambda function: function
    # Whether `call` returns one array, whose gradient in the first argument is then hashed too.
    is_differentiable: bool = True


def separate_arguments(function: Callable, keywords: Arguments, usage: Usage) -> SeparatedFunction:
    """Traces `function`, with its numeric `keywords` and any tracers that it closes over as arguments.

    A keyword that it needs as a Python value, such as the length of a slice, stays in the function. The
    result runs the traces, so its key stays valid if a variable that `function` reads changes later.
    """
    with contextlib.suppress(Exception):
        return _trace_function(function, keywords, usage)
    _trace_function(function, {}, usage)  # Raises if the function fails whatever is traced.
    traceable = {}
    for name, value in keywords.items():
        with contextlib.suppress(Exception):
            _trace_function(function, {name: value}, usage)
            traceable[name] = value
    return _trace_function(function, traceable, usage)


def select_numbers(keywords: Arguments) -> Arguments:
    """Returns the numeric values of `keywords`, as float32 arrays."""
    return {
        name: jnp.float32(value) if isinstance(value, jax.core.Tracer) else jax.device_put(np.float32(value))
        for name, value in keywords.items()
        if _is_numeric(value)
    }


def get_name(function: Callable) -> str:
    """Returns the name of `function` for messages."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _is_numeric(value: object) -> bool:
    """An integer scalar counts, since "gamma=2" is one value of a real argument."""
    if isinstance(value, jax.Array | np.ndarray):
        return jnp.issubdtype(value.dtype, np.floating if value.ndim else np.number)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _trace_function(function: Callable, keywords: Arguments, usage: Usage) -> SeparatedFunction:
    def call_function(keywords: Arguments, *arrays: Any) -> Any:
        return usage.call(functools.partial(function, **keywords), *arrays)

    def call_trace(arguments: Arguments, *arrays: Any) -> Any:
        index, trace = traces[_get_signature(arrays)]
        return trace(arguments["closures"][index], arguments["keywords"], *arrays)

    def sum_result(arguments: Arguments, *arrays: Any) -> jax.Array:
        return jnp.sum(call_trace(arguments, *arrays))

    traces, closures, hashes = {}, list[list[jax.Array]](), []
    arguments = {"keywords": keywords, "closures": closures}
    hashed_function = jax.value_and_grad(sum_result, 1) if usage.is_differentiable else call_trace
    for error_prefix, arrays in usage.examples.items():
        with plugins.wrap_user_errors(error_prefix):
            trace, tracers = hoist_tracers(call_function, keywords, *arrays)
            traces[_get_signature(arrays)] = len(closures), trace
            closures.append(tracers)
            hashes.append(hashing.hash_program(hashed_function, arguments, *arrays))
    bind = hashing.attach_key(
        lambda values: usage.adapt(functools.partial(call_trace, values)), list(keywords), hashes
    )
    return SeparatedFunction(bind, arguments, tuple(hashes))


def _get_signature(arrays: tuple) -> tuple:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, *(leaf.shape for leaf in leaves)
