"""Loads, validates and hashes the objective and the optimizer that a user gives to the encoder's training."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from deeptrackjax.core import hashing, plugins
from deeptrackjax.core.autoencoder_losses import Batch, Penalty
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.user_functions import get_name
from deeptrackjax.pretraining import autoencoder, stages
from deeptrackjax.pretraining import stacked_autoencoder as stacked
from deeptrackjax.pretraining.autoencoder import Objective
from deeptrackjax.pretraining.recipes import PATCH_COUNT, PretrainConfig

# Builds an optimizer from a learning rate schedule, as `optax.adam` does.
OptimizerFactory = Callable[[optax.Schedule], optax.GradientTransformation]

logger = logging.getLogger(__name__)


def resolve_objective(references: Mapping[str, str]) -> Objective:
    """Returns the objective with a "module:function(name=literal)" of `references` for some of its fields."""
    functions = {}
    for term, reference in references.items():
        reserved_names = stacked.PENALTY_KEYWORDS if term == "penalty" else ()
        functions[term] = plugins.resolve_function(reference, term, {}, 2, reserved_names)
    return Objective(**functions)


def resolve_optimizer(config: PretrainConfig) -> OptimizerFactory:
    """Returns the function that `config.optimizer` names, with its literal arguments bound."""
    name, arguments = plugins.parse_call(config.optimizer)
    built_ins = vars(optax) | {"sgd": functools.partial(optax.sgd, momentum=config.momentum)}
    if not plugins.is_reference(name) and not callable(built_ins.get(name)):
        raise InputError(f"Optax has no optimizer {name!r}; try sgd, adam, rmsprop or lion")
    factory = plugins.resolve_function(config.optimizer, "optimizer", built_ins)
    if "learning_rate" not in arguments:
        return factory
    logger.warning("the optimizer's learning_rate replaces --patch_rate, --layer_rate and --finetune_rate")
    return lambda _schedule: factory()


def check_optimizer(config: PretrainConfig, make_optimizer: OptimizerFactory) -> str:
    """Returns the hash of an update by `make_optimizer`. Raises `InputError` if it cannot be traced."""

    def update(gradients: stages.Layers, params: stages.Layers) -> optax.Params:
        optimizer = make_optimizer(optax.constant_schedule(1.0))
        return optax.apply_updates(params, optimizer.update(gradients, optimizer.init(params), params)[0])

    layers = [jax.eval_shape(lambda: autoencoder.new_layer(jax.random.key(0), config, 0, 2, 2))]
    with plugins.wrap_user_errors("the optimizer, called with a learning rate schedule, failed"):
        return hashing.hash_program(update, layers, layers)


def check_objective(
    config: PretrainConfig, objective: Objective, images: Batch
) -> dict[str, list[str] | None]:
    """Validates each replaced term of `objective` at every shape of training, and returns its hashes there.

    A term is evaluated with its gradient on initial layers and `images`, a flattened batch. A built-in term
    has None for its hashes, so that checkpoints stay valid when JAX or this package is upgraded.
    """
    hashes: dict[str, list[str] | None] = {}
    for term, function in objective._asdict().items():
        is_built_in = function is Objective._field_defaults[term]
        examples = [] if is_built_in else _iterate_initial_layers(config, images)
        hashes[term + hashing.HASH_SUFFIX] = [_check_term(term, function, *pair) for pair in examples] or None
    return hashes


def _iterate_initial_layers(config: PretrainConfig, images: Batch) -> Iterator[tuple[stacked.Layer, Batch]]:
    """Yields a patch autoencoder and then each layer of the stack, untrained, each with its inputs."""
    init = functools.partial(
        stacked.init,
        jax.random.key(0),
        activation=config.activation,
        sparsity=config.sparsity,
        tied=config.tied,
    )
    patches = images[:, stages.get_patch_indices(config)[0]]
    yield init(patches.shape[1], [config.widths[0] // PATCH_COUNT])[0], patches
    for layer in init(images.shape[1], config.widths):
        yield layer, images
        images = stacked.encode([layer], images)


def _check_term(term: str, function: Callable, layer: stacked.Layer, x: Batch) -> str:
    """Validates and hashes `function`, the field `term` of `Objective`, for `layer` and its inputs `x`."""
    key, subject = jax.random.key(0), f"the {term} {get_name(function)}"
    if term == "penalty":
        names = ", ".join(stacked.PENALTY_KEYWORDS)
        with plugins.wrap_user_errors(f"{subject} must take (activity, target), then any of {names}"):
            inspect.signature(function).bind(0, 0, **stacked.get_penalty_keywords(function, layer, x, key))
    keywords: dict[str, Any] = {term: function}
    loss = functools.partial(stacked.denoising_loss, **keywords)
    location = "a layer with {} inputs and {} units".format(*layer.params["kernel"].shape)
    with plugins.wrap_user_errors(f"{subject} failed on {location}"):
        value, gradients = jax.device_get(jax.jit(jax.value_and_grad(loss))([layer], key, x))
    for verb, tree in ("returns", value), ("has a gradient of", gradients):
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
            raise InputError(f"{subject} {verb} NaN or inf on {location}")
    if term == "penalty":
        return _hash_penalty(function, layer, x, key)
    return hashing.hash_loss(function, x.shape, x.shape, argnum=1)


def _hash_penalty(penalty: Penalty, layer: stacked.Layer, x: Batch, key: Array) -> str:
    """Hashes `penalty` and its gradients with respect to the activity and the keywords that it names."""

    def sum_penalty(activity: Array, keywords: dict) -> Array:
        return jnp.sum(penalty(activity, layer.sparsity, **keywords))

    def differentiate_penalty(*arguments: object) -> tuple:
        return tuple(jax.tree.leaves(jax.value_and_grad(sum_penalty, (0, 1), allow_int=True)(*arguments)))

    activity = jax.eval_shape(stacked.encode, [layer], x)
    keywords = stacked.get_penalty_keywords(penalty, layer, x, key)
    return hashing.hash_program(differentiate_penalty, activity, keywords).removeprefix(hashing.OPAQUE)
