"""Separates a tracker's numbers from its code, so that one compiled program serves all of their values."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from deeptrackjax.core import components, hashing, plugins, validation
from deeptrackjax.core.backend import disable_x64, supports_bfloat16
from deeptrackjax.core.compiler import compile_tracker
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.hashing import KeyedFunction
from deeptrackjax.core.losses import BUILT_IN_LOSSES, Loss
from deeptrackjax.core.programs import compile_programs
from deeptrackjax.core.settings import Settings
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import Algorithm, Hyperparameters, Parts
from deeptrackjax.core.user_functions import SeparatedFunction
from deeptrackjax.tracking import registry

logger = logging.getLogger(__name__)


class SeparatedParts(NamedTuple):
    """A tracker as code and data."""

    bind: (
        KeyedFunction  # From hyperparameters to `Parts`. Its key covers all else that the programs depend on.
    )
    hyperparameters: Hyperparameters
    components: dict[str, SeparatedFunction]  # The user's optimizer and likelihood, if given.


@disable_x64
def separate_hyperparameters(
    spec: TrackerSpec, loss: Loss | None, parts: Parts, tracers: Mapping[str, jax.Array]
) -> SeparatedParts:
    """Separates the `parts` of `spec` and `loss`, and validates any user code. `tracers` replace settings."""
    functions = {"loss": SeparatedFunction(KeyedFunction("", lambda _: loss), {})}
    if loss is not None and (sizes := parts.algorithm.loss_sizes):
        should_validate = "loss" in spec.overrides or loss not in BUILT_IN_LOSSES.values()
        functions["loss"] = components.separate_loss(loss, sizes, should_validate)
    functions |= (replaced := _separate_components(spec, parts))
    settings = _convert_settings(spec.config, tracers)
    hyperparameters = {"settings": settings} | {name: item.arguments for name, item in functions.items()}
    function_keys = {name: function.bind.key for name, function in functions.items()}
    if not (is_built_in := registry.is_built_in(spec)):
        validation.validate_tracker(compile_tracker(spec.name, parts))
    if not (is_built_in or spec.traceable or tracers):
        return SeparatedParts(hashing.attach_key(lambda _: parts, hashing.OPAQUE), {}, {})
    rebuild: Callable[..., Parts] = (is_built_in and parts.with_settings) or functools.partial(
        call_builder, spec
    )

    def bind_parts(values: Hyperparameters) -> Parts:
        bound = {name: function.bind.function(values[name]) for name, function in functions.items()}
        return rebuild(spec.config.with_tracers(values["settings"]), bound.pop("loss"), **bound)

    key: list[object]
    if is_built_in:
        static_settings = {name: value for name, value in vars(spec.config).items() if name not in settings}
        weights = None if parts.with_weights else hashing.hash_pytree(parts.weights)
        key = [spec.name, static_settings, weights, parts.binding, parts.cue_hashes, supports_bfloat16()]
    else:
        programs = compile_programs(bind_parts)
        hint = "declare one that decides a shape or a branch with static=True"
        with plugins.wrap_user_errors(f"the tracker {spec.name} fails with traced settings ({hint})"):
            program_hash = hashing.hash_tracker(
                lambda values: compile_tracker(spec.name, parts, programs, values), hyperparameters
            )
        key = [id(spec.build), program_hash]
    return SeparatedParts(hashing.attach_key(bind_parts, function_keys, *key), hyperparameters, replaced)


def call_builder(spec: TrackerSpec, config: Settings, loss: Loss | None) -> Parts:
    """Calls `spec.build` with `config` and `loss`. A failure of a user's builder raises `InputError`."""
    if registry.is_built_in(spec):
        return spec.build(config, loss, spec.weights)
    with plugins.wrap_user_errors(f"cannot build the tracker {spec.name}"):
        parts = spec.build(config, loss, spec.weights)
        if not isinstance(parts, Parts) or not isinstance(parts.algorithm, Algorithm):
            raise InputError("build must return Parts(Algorithm(...))")
    return parts


def _separate_components(spec: TrackerSpec, parts: Parts) -> dict[str, SeparatedFunction]:
    separated = {}
    for name, value in spec.components.items():
        if value is not None:
            use = parts.components[name]
            separated[name] = components.SEPARATORS[name](value, use.get_inputs())
            if unused := [setting for setting in use.replaced_settings if setting in spec.overrides]:
                _warn_once(
                    f"the given {name} replaces the settings {', '.join(unused)}, which have no effect"
                )
    return separated


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def _convert_settings(config: Settings, tracers: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Returns the settings that are not static as arrays, with `tracers` in place of their values."""
    values = {
        name: np.asarray(value, np.int32 if isinstance(value, int) else np.float32)
        for name, value in config.get_traced_values().items()
    }
    arrays = jax.device_put(values)
    for name, tracer in tracers.items():
        if name not in values or tracer.shape:
            names = ", ".join(values) or "none"
            raise InputError(
                f"{name} cannot be traced as {jax.typeof(tracer)}; the traced scalars are {names}"
            )
        arrays[name] = tracer.astype(values[name].dtype)
    return arrays
