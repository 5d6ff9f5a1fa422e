"""Loads a user's tracker or function by name. This module does not import JAX."""

import ast
import contextlib
import functools
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from deeptrackjax.core.errors import InputError


def is_reference(name: str) -> bool:
    """Returns whether `name` has the form "module:name"."""
    return ":" in name


def parse_call(text: str) -> tuple[str, dict[str, object]]:
    """Splits "module:name(a=1)" into "module:name" and {"a": 1}. Arguments are literals, so no code runs."""
    # A path may contain parentheses and an argument colons, so each possible start of the name is tried.
    for start in 0, *(index + 1 for index, character in enumerate(text) if character == ":"):
        try:
            call = ast.parse(text[start:].strip(), mode="eval").body
        except (SyntaxError, ValueError):
            continue
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            return text[:start] + call.func.id, _parse_keywords(text, call)
    if "(" in text.rpartition(":")[2]:
        raise InputError(f"cannot read the arguments of {text}; write them like focal(gamma=2, alpha=0.5)")
    return text, {}


def _parse_keywords(text: str, call: ast.Call) -> dict[str, object]:
    nodes = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if call.args or len(nodes) < len(call.keywords):
        raise InputError(f"give each argument of {text} once and by name, like focal(gamma=2)")
    try:
        return {name: ast.literal_eval(node) for name, node in nodes.items()}
    except (ValueError, TypeError) as error:
        raise InputError(f'the arguments of {text} must be literals, like 2, 1e-3, True or "text"') from error


def load_object(reference: str, kind: str) -> object:
    """Loads "path/file.py:name", or "module:name" with the module installed or in the working directory.

    `kind` describes the object in the error message.
    """
    module, _, name = reference.rpartition(":")
    added = [] if str(Path.cwd()) in sys.path else [str(Path.cwd())]
    sys.path.extend(added)
    try:
        importlib.invalidate_caches()
        with wrap_user_errors(f"cannot load {reference}"):
            is_file = module.endswith(".py")
            namespace = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
    if name not in namespace:
        raise InputError(f"cannot load {reference}: {module} has no {kind} {name!r}")
    return namespace[name]


def load_function(reference: str) -> Callable:
    """Loads `reference` as `load_object` does, and checks that it is callable."""
    function = load_object(reference, "function")
    if not callable(function):
        raise InputError(f"{reference} must be a function, not a {type(function).__name__}")
    return function


def resolve_function(
    value: str | Callable,
    kind: str,
    built_ins: Mapping[str, Callable] | None = None,
    positional_count: int = 0,
    reserved_names: Collection[str] = (),
) -> Callable:
    """Returns the function that `value` names, with any "(name=literal)" bound. A function passes through.

    Args:
        value: "module:function", "path/file.py:function", a key of `built_ins`, or a function.
        kind: Describes the function in error messages.
        built_ins: The functions that need no module, by name.
        positional_count: The number of leading parameters that the function's caller passes.
        reserved_names: The keywords that the function's caller passes.
    """
    if callable(value):
        return value
    (name, arguments), built_ins = parse_call(str(value)), built_ins or {}
    if name not in built_ins and not is_reference(name):
        choices = f"{', '.join(built_ins)} or " if built_ins else ""
        raise InputError(f"unknown {kind} {name!r}; give {choices}module:function")
    function = built_ins.get(name) or load_function(name)
    if not arguments:
        return function
    keywords = list_keywords(function, positional_count, reserved_names)
    parameters = inspect.signature(function).parameters.values()
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    if not has_var_keyword and (unknown := [argument for argument in arguments if argument not in keywords]):
        raise InputError(
            f"the {kind} {name} has no {unknown[0]} to set; it has {', '.join(keywords) or 'none'}"
        )
    return functools.partial(function, **arguments)


def list_keywords(
    function: Callable, positional_count: int = 0, reserved_names: Collection[str] = ()
) -> list[str]:
    """Returns the parameters of `function` that a user may set. See `resolve_function` for the others."""
    parameters = list(inspect.signature(function).parameters.values())[positional_count:]
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [item.name for item in parameters if item.kind in kinds and item.name not in reserved_names]


@contextlib.contextmanager
def wrap_user_errors(prefix: str) -> Iterator[None]:
    """Converts any exception from user code to a one-line `InputError` that begins with `prefix`."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{prefix}: {kind}{error}".partition("\n")[0]) from error
