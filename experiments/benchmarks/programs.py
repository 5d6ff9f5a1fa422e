"""The functions that the package compiles, each with arguments of the shapes that it is called with."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

from deeptrackjax.core import compiler, components
from deeptrackjax.core.programs import compile_programs
from deeptrackjax.pretraining import detector, encoder, stages
from deeptrackjax.pretraining.autoencoder import Objective
from deeptrackjax.pretraining.box_head import training as box_head_training
from deeptrackjax.pretraining.box_head.crop_dataset import CROP_SIZE, CropDataset
from deeptrackjax.pretraining.recipes import BoxHeadConfig, DetectorConfig, PretrainConfig
from deeptrackjax.pretraining.training_loop import TrainState
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.deeptrack import network
from deeptrackjax.tracking import factory, registry
from experiments.benchmarks import random_networks
from experiments.benchmarks.launches import Program

PARTS = (*registry.BUILT_IN_TRACKERS, "encoder", "detector", "box-head")


def make_programs(part: str) -> Iterator[Program]:
    """Returns the programs of `part`, one of `PARTS`. Each is built when it is requested."""
    factories = {
        "encoder": _make_encoder_programs,
        "detector": _make_detector_programs,
        "box-head": _make_box_head_programs,
    }
    return factories[part]() if part in factories else _make_tracker_programs(part)


def _make_tracker_programs(name: str) -> Iterator[Program]:
    with tempfile.TemporaryDirectory() as directory:
        spec = random_networks.resolve_offline_spec(name, Path(directory))
        parts = factory.build_parts(spec, loss := components.resolve_function("loss", spec.loss))
    bind_parts, hyperparameters, _ = factory.separate_hyperparameters(spec, loss, parts, {})
    programs = compile_programs(bind_parts.function)
    arguments = compiler.make_arguments(parts, hyperparameters)
    view = compiler.make_example_view(parts.algorithm.view_side)
    init_arguments = arguments, parts.weights, jax.random.key(0), view, np.ones(4, np.float32)
    model = jax.eval_shape(programs.init, *init_arguments).model
    yield Program(f"{name} init", programs.init, init_arguments)
    yield Program(f"{name} step", programs.step, (arguments, model, view), (1,))
    if redetector := parts.algorithm.redetector:
        view = compiler.make_example_view(redetector.view_side)
        yield Program(f"{name} redetection", programs.redetect, (arguments, model, view), (1,))


def _make_encoder_programs() -> Iterator[Program]:
    config, layers, key = PretrainConfig(), stages.Layers(), jax.random.key(0)
    optimizer, images = optax.sgd(1e-3, config.momentum), np.zeros((config.batch_size, 32, 32, 1), np.uint8)
    for stage in stages.build_stages(config, Objective()):
        frozen, params = stage.init(key, layers)
        state, layers = TrainState(params, optimizer.init(params), frozen), frozen + params
        step = functools.partial(encoder.train_step, stage, optimizer)
        yield Program(
            f"encoder, {stage.name}", step, (state, jax.random.key_data(key), np.int32(0), images), (0,)
        )


def _make_detector_programs() -> Iterator[Program]:
    config, weights = DetectorConfig(), network.init_weights(jax.random.key(0), 1)
    optimizer = optax.adamw(config.rate)
    regions = np.zeros((config.batch_size, detector.REGION_SIZE, detector.REGION_SIZE), np.uint8)
    ious = np.zeros((config.batch_size, detector.GRID_SIZE, detector.GRID_SIZE), np.float32)
    state = TrainState(weights, optimizer.init(weights))
    yield Program("detector", functools.partial(detector.train_step, optimizer), (state, regions, ious))


def _make_box_head_programs() -> Iterator[Program]:
    config, params = BoxHeadConfig(), weight_files.load_box_head(weight_files.BOX_HEAD_PATH)
    optimizer = box_head_training.build_optimizer(config, params)
    pixels = jnp.zeros((4, CROP_SIZE, CROP_SIZE), jnp.uint32)
    dataset = CropDataset(pixels, jnp.ones((4, 4)), jnp.zeros((2, 2), jnp.int32))

    def step(state: TrainState, key: jax.Array, dataset: CropDataset) -> object:
        batch = box_head_training.sample_batch(config.batch_size, config.real_share, key, dataset)
        return box_head_training.train_step(config, optimizer, state, batch, jnp.float32(config.rate))

    state = TrainState(params, jax.eval_shape(optimizer.init, params))
    yield Program(
        "box head",
        step,
        (state, jax.random.key(0), dataset),
        compiler_options=box_head_training.COMPILER_OPTIONS,
    )
