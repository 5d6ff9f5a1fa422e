"""Builds, validates and compiles a tracker from its spec."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import jax

from deeptrackjax.core import hashing
from deeptrackjax.core.backend import disable_x64
from deeptrackjax.core.compiler import compile_tracker
from deeptrackjax.core.components import resolve_function
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.hashing import KeyedFunction
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.programs import Programs, compile_programs
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import CompilerOptions, Parts, Tracker
from deeptrackjax.io import jax_config, program_cache
from deeptrackjax.tracking import identity, registry
from deeptrackjax.tracking.hyperparameters import call_builder, separate_hyperparameters

if TYPE_CHECKING:
    from optax import GradientTransformation


def make_tracker(
    name: str | TrackerSpec = registry.DEFAULT_TRACKER,
    loss: str | Loss | None = None,
    *,
    weights: str | os.PathLike | None = None,
    preset: str | None = None,
    donate: bool = False,
    optimizer: "str | GradientTransformation | None" = None,
    likelihood: str | Callable[[jax.Array], jax.Array] | None = None,
    **settings: object,
) -> Tracker:
    """Builds a tracker's pure functions.

    Float settings and the numeric arguments of a loss, optimizer or likelihood are not compiled in. Another
    value compiles nothing, and a value may be a tracer of `jax.vmap` or `jax.grad`.

    Args:
        name: `fast`, `robust`, `precise`, `dlt`, `deeptrack`, `deeptrack-face`, a `TrackerSpec`, or the
            "module:name" of one.
        loss: A function `loss(score, overlap)`, a built-in name or "module:function". A name may have
            literal arguments, as in "focal(gamma=2)".
        weights: A file written by `pretrain`. `robust` also takes a ResNet-18, and `precise` a SAM 2.1, as a
            Hugging Face name, a directory or a file.
        preset: One of the tracker's named sets of settings, which `settings` override.
        donate: Whether `step` reuses the buffers of the state passed in. That is faster, and invalidates it.
        optimizer: Any Optax optimizer, or text such as "optax:adam(learning_rate=0.001)", to train `dlt`,
            `deeptrack` or `deeptrack-face` in place of their SGD. A target's state carries its state.
        likelihood: For `dlt`, a function from `[n]` scores to `[n]` log likelihoods, or "module:function".
        **settings: Fields of the tracker's config. `deeptrackjax track --tracker=NAME --helpfull` lists them.
    """
    components = {"optimizer": optimizer, "likelihood": likelihood}
    settings |= {name: value for name, value in components.items() if value is not None}
    tracers = {name: value for name, value in settings.items() if isinstance(value, jax.core.Tracer)}
    concrete = {name: value for name, value in settings.items() if name not in tracers}
    spec = registry.resolve_spec(name, loss, weights, preset, **concrete)
    return build_tracker(spec, donate, tracers=tracers)


@functools.lru_cache(maxsize=8)
def get_cached_tracker(spec: TrackerSpec) -> Tracker:
    """Returns a donating tracker that is built once per process, from stored executables where possible."""
    return build_tracker(spec, donate=True, use_disk_cache=True)


def build_tracker(
    spec: TrackerSpec,
    donate: bool = False,
    use_disk_cache: bool = False,
    tracers: Mapping[str, jax.Array] | None = None,
) -> Tracker:
    """Builds a tracker. It shares the compiled programs of recent ones with the same `program_key`.

    Args:
        spec: The result of `registry.resolve_spec`.
        donate: As for `make_tracker`.
        use_disk_cache: Whether a built-in tracker may load its executables from disk, without tracing.
        tracers: Traced values that replace settings of `spec`.
    """
    # Resolved once, so that the function that is hashed is the one that runs.
    loss = resolve_function("loss", spec.loss)
    return compile_parts(spec, loss, build_parts(spec, loss), donate, use_disk_cache, tracers)


@disable_x64
def compile_parts(
    spec: TrackerSpec,
    loss: Loss | None,
    parts: Parts,
    donate: bool = False,
    use_disk_cache: bool = False,
    tracers: Mapping[str, jax.Array] | None = None,
) -> Tracker:
    """Finishes `build_tracker`, given the result of `build_parts`."""
    bind_parts, hyperparameters, components = separate_hyperparameters(spec, loss, parts, tracers or {})
    is_storable = registry.is_built_in(spec) and hashing.OPAQUE not in bind_parts.key
    cache_group = spec.name if use_disk_cache and is_storable and program_cache.get_directory() else None
    programs = _get_shared_programs(bind_parts, donate, parts.compiler_options, cache_group)
    return compile_tracker(spec.name, parts, programs, hyperparameters)._replace(
        binding=(*spec.config.binding().items(), *parts.binding),
        program_key=bind_parts.key,
        get_identity=functools.cache(
            functools.partial(identity.compute_identity, spec, loss, parts, components)
        ),
    )


@disable_x64
def build_parts(spec: TrackerSpec, loss: Loss | None) -> Parts:
    """Calls `spec.build`. `loss` is the function that `spec.loss` names."""
    jax_config.disable_untrusted_cache()
    with jax.core.eval_context():  # Under a caller's `jit`, weights would be loaded as tracers.
        parts = call_builder(spec, spec.config, loss)
    if spec.weights is not None and parts.weights is None:
        raise InputError(f"{spec.name} takes no weights with these settings")
    if "loss" in spec.overrides and not parts.algorithm.loss_sizes:
        raise InputError(f"{spec.name} takes no loss: its algorithm has no loss_sizes")
    return parts


@functools.lru_cache(maxsize=8)
def _get_shared_programs(
    bind_parts: KeyedFunction, donate: bool, options: CompilerOptions, cache_group: str | None
) -> Programs:
    jit = (
        functools.partial(program_cache.CachedFunction, cache_group, bind_parts.key)
        if cache_group
        else jax.jit
    )
    return compile_programs(bind_parts.function, donate, options, jit)
