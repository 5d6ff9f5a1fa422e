"""Training of DLT's encoder, data-parallel over all devices of all processes."""

import functools
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree, UInt8

from deeptrackjax.core import plugins
from deeptrackjax.core.backend import disable_x64
from deeptrackjax.core.errors import InputError
from deeptrackjax.io import image_datasets, jax_config
from deeptrackjax.pretraining import autoencoder, components, stages, training_loop
from deeptrackjax.pretraining.autoencoder import Diagnostics, Objective
from deeptrackjax.pretraining.components import OptimizerFactory
from deeptrackjax.pretraining.curves import Curves, Record
from deeptrackjax.pretraining.recipes import CHECKPOINT_SECONDS, PretrainConfig, strip_directory
from deeptrackjax.pretraining.stages import Layers, Stage
from deeptrackjax.pretraining.training_loop import Checkpoint, Metrics, TrainState
from deeptrackjax.trackers import weight_files
from deeptrackjax.trackers.dlt.network import Params

CHECKPOINT_KIND = "a pretraining checkpoint"
WARMUP_FRACTION = 0.05
STEPS_PER_CALL = 16  # Running several steps in one compiled call avoids allocating buffers for each.


def pretrain_encoder(
    data_path: Path,
    output_path: Path,
    config: PretrainConfig,
    objective_references: Mapping[str, str],
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    command: str | None = None,
    curves: Curves | None = None,
) -> float | None:
    """Trains an encoder and writes its weights file. Resumes from a checkpoint beside that file.

    Args:
        data_path: Images in a format that `image_datasets.open_images` reads.
        output_path: The weights file to write.
        config: The settings.
        objective_references: A "module:function(name=literal)" for each field of `Objective` to replace.
        checkpoint_seconds: The minimum time between checkpoints.
        command: The command line to record in the file.
        curves: Gets a record for each epoch.

    Returns:
        The final held-out reconstruction error in process 0, which writes the file, and None in the others.
    """
    objective = components.resolve_objective(objective_references)
    images = image_datasets.open_images(data_path, config.colour)
    checkpoint_path = training_loop.get_checkpoint_path(output_path)
    params, history = train_encoder(
        images, config, objective, None, checkpoint_path, checkpoint_seconds, curves, show_progress=True
    )
    if jax.process_index() != 0:
        return None
    last_records = {record["stage"]: record for record in history}
    recorded_config = config.replace(optimizer=strip_directory(config.optimizer))
    provenance = training_loop.make_provenance(recorded_config, command) | {
        "images": len(images),
        "objective": {term: strip_directory(name) for term, name in objective_references.items()},
        "held_out": list(last_records.values()),
        "batch_size": round_batch_size(config).batch_size,
    }
    weight_files.save_encoder(output_path, params, config.architecture, provenance)
    checkpoint_path.unlink(missing_ok=True)
    return history[-1]["error"]


def init_distributed(coordinator_address: str, process_count: int, process_id: int) -> None:
    """Joins `process_count` processes as `process_id`. Process 0 listens on `coordinator_address`."""
    jax.distributed.initialize(
        coordinator_address,
        process_count,
        process_id,
        coordinator_bind_address=coordinator_address,
        # If JAX detects Slurm or MPI, it gives each process only one of its host's devices.
        cluster_detection_method="deactivate",
    )


@disable_x64
def train_encoder(
    images: UInt8[np.ndarray, "n 32 32 channels"],
    config: PretrainConfig = PretrainConfig(),  # noqa: B008 (immutable)
    objective: Objective = Objective(),  # noqa: B008 (immutable)
    optimizer_factory: OptimizerFactory | None = None,
    checkpoint_path: Path | None = None,
    checkpoint_seconds: float = CHECKPOINT_SECONDS,
    curves: Curves | None = None,
    show_progress: bool = False,
) -> tuple[Params, list[Record]]:
    """Runs every stage of training. Under `jax.distributed`, all processes pass the same arguments.

    Args:
        images: The dataset, which may be memory-mapped.
        config: The settings.
        objective: The reconstruction error and the sparsity penalty.
        optimizer_factory: Replaces the optimizer that `config` names.
        checkpoint_path: The checkpoint to write, and to resume from if it exists.
        checkpoint_seconds: The minimum time between checkpoints.
        curves: Gets a record for each epoch.
        show_progress: Whether to show a progress bar for each stage.

    Returns:
        The parameters of DLT's `Encoder`, and for each `epoch` its `stage`, the `loss` on a fixed training
        batch, and the `error` and `activity` on the held-out images.
    """
    jax_config.disable_untrusted_cache()
    config = round_batch_size(config)  # The checkpoint's identity needs the effective batch size.
    loader = BatchLoader(images, config)
    make_optimizer = optimizer_factory or components.resolve_optimizer(config)
    optimizer_hash = components.check_optimizer(config, make_optimizer)
    first_batch = _flatten_images(jnp.asarray(images[: config.batch_size]))
    objective_hashes = components.check_objective(config, objective, first_batch)
    checkpoint, curves = None, curves or Curves()
    if checkpoint_path:
        is_custom = optimizer_factory or plugins.is_reference(config.optimizer)
        identity = {
            "config": config.as_dict(),
            "images_sha256": hashlib.sha256(np.ascontiguousarray(images).data).hexdigest(),
            **objective_hashes,
            "optimizer_update_sha256": optimizer_hash if is_custom else None,
            # The oldest checkpoints identify the functions only by name.
            "objective": [getattr(function, "__qualname__", "") for function in objective],
        }
        checkpoint = Checkpoint(checkpoint_path, CHECKPOINT_KIND, identity, checkpoint_seconds)

    def train_stage(stage: Stage, key: Array, layers: Layers, epochs: range) -> Layers:
        step_count = len(epochs) * loader.steps_per_epoch
        warmup_steps = int(WARMUP_FRACTION * step_count)
        optimizer = make_optimizer(
            optax.warmup_cosine_decay_schedule(0, stage.peak_learning_rate, warmup_steps, step_count)
        )
        init_key, noise_key = jax.random.split(key)
        key_data = loader.replicate_tree(jax.random.key_data(noise_key))
        run_steps = jax.jit(functools.partial(train_steps, stage, optimizer), donate_argnums=0)
        compute_metrics = jax.jit(functools.partial(_compute_metrics, stage))

        def train_epoch(state: TrainState, epoch: int) -> tuple[TrainState, Metrics]:
            for chunk in loader.iterate_epoch(epoch):
                state = run_steps(state, key_data, chunk)
            loss, diagnostics = compute_metrics(state, key_data, loader.fixed_batch, loader.held_out_images)
            return state, {"loss": loss, **diagnostics._asdict()}

        # A stage that the checkpoint has completed is initialized too, to give the next stage its shapes.
        frozen, params = stage.init(init_key, layers)
        state = training_loop.run_training(
            train_epoch,
            TrainState(params, optimizer.init(params), frozen),
            epochs,
            name=stage.name,
            unit="epoch",
            checkpoint=checkpoint,
            curves=curves,
            device_put=loader.replicate_tree,
            show_progress=show_progress,
        )
        return jax.device_get(state.frozen + state.params)

    layers: Layers = []
    epochs = range(0)
    for index, stage in enumerate(stages.build_stages(config, objective)):
        epochs = range(epochs.stop, epochs.stop + stage.epoch_count)
        layers = train_stage(stage, jax.random.fold_in(jax.random.key(config.seed), index), layers, epochs)
    return autoencoder.encoder_weights(config, layers), curves.records


def round_batch_size(config: PretrainConfig) -> PretrainConfig:
    """Returns `config` with its batch size rounded up to a multiple of the device count."""
    return config.replace(batch_size=config.batch_size + -config.batch_size % jax.device_count())


class BatchChunk(NamedTuple):
    """The batches of up to STEPS_PER_CALL consecutive training steps."""

    batches: UInt8[Array, "STEPS_PER_CALL batch_size 32 32 channels"]
    first_step: np.int32  # The index of the first batch's step, counted over all stages.
    step_count: np.int32  # The remaining batches are padding.


class BatchLoader:
    """Splits a dataset into held-out images and shuffled batches, both sharded over all devices.

    The order of the batches depends only on the seed and the epoch, so a resumed run reproduces it.
    """

    def __init__(self, images: np.ndarray, config: PretrainConfig) -> None:
        """Splits `images`. The batch size of `config` must be a multiple of the device count."""
        device_count = jax.device_count()
        held_out_count = max(min(config.held_out, len(images) // 10) // device_count, 1) * device_count
        if len(images) < held_out_count + config.batch_size:
            raise InputError(f"{len(images)} images are too few for a batch_size of {config.batch_size}")
        if images.dtype != np.uint8 or images[0].size != config.architecture.input_size:
            raise InputError(f"images must be uint8 with {config.architecture.input_size} values each")
        self._images, self._config = images, config
        self._mesh = Mesh(np.array(jax.devices()), ("batch",))
        indices = np.random.default_rng(config.seed).permutation(len(images))
        self._training_indices = indices[held_out_count:]
        self.held_out_images = self._load_sharded(indices[:held_out_count])
        self.fixed_batch = self._load_sharded(self._training_indices[: config.batch_size])
        self.steps_per_epoch = len(self._training_indices) // config.batch_size

    def iterate_epoch(self, epoch: int) -> Iterator[BatchChunk]:
        """Yields the shuffled batches of the epoch with this index."""
        indices = np.random.default_rng([self._config.seed, epoch]).permutation(self._training_indices)
        batch_size = self._config.batch_size
        for step in range(0, self.steps_per_epoch, STEPS_PER_CALL):
            chunk_indices = indices[step * batch_size : (step + STEPS_PER_CALL) * batch_size]
            yield BatchChunk(
                self._load_sharded(np.resize(chunk_indices, (STEPS_PER_CALL, batch_size))),
                np.int32(epoch * self.steps_per_epoch + step),
                np.int32(min(STEPS_PER_CALL, self.steps_per_epoch - step)),
            )

    def replicate_tree(self, tree: PyTree) -> PyTree:
        """Copies the arrays of `tree` to every device."""
        sharding = NamedSharding(self._mesh, PartitionSpec())
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, np.array(x)), tree)

    def _load_sharded(self, indices: np.ndarray) -> Array:
        """Returns `images[indices]`, sharded along the last axis of `indices`."""
        sharding = NamedSharding(self._mesh, PartitionSpec(*[None] * (indices.ndim - 1), "batch"))

        def read_shard(slices: tuple[slice, ...] | None) -> np.ndarray:
            assert slices is not None
            return np.asarray(self._images[indices[slices[: indices.ndim]]])

        return jax.make_array_from_callback((*indices.shape, *self._images.shape[1:]), sharding, read_shard)


def train_steps(
    stage: Stage,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    key_data: Array,
    chunk: BatchChunk,
) -> TrainState:
    """Runs `train_step` on each batch of `chunk`, with the other arguments as given."""

    def step(offset: Array, state: TrainState) -> TrainState:
        return train_step(stage, optimizer, state, key_data, chunk.first_step + offset, chunk.batches[offset])

    return jax.lax.fori_loop(0, chunk.step_count, step, state)


def train_step(
    stage: Stage,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    key_data: Array,
    step_index: Array,
    batch: UInt8[Array, "batch_size 32 32 channels"],
) -> TrainState:
    """Returns `state` after one update of `optimizer` on the loss of `stage` for `batch`.

    The input noise depends only on `key_data`, the raw data of a random key, and on `step_index`.
    """
    key = jax.random.fold_in(jax.random.wrap_key_data(key_data), step_index)
    gradients, _ = jax.grad(stage.loss, has_aux=True)(state.params, state.frozen, key, _flatten_images(batch))
    return training_loop.apply_gradients(optimizer, state, gradients)


def _compute_metrics(
    stage: Stage, state: TrainState, key_data: Array, training_batch: Array, held_out_images: Array
) -> tuple[Array, Diagnostics]:
    """Returns the loss on `training_batch`, and the diagnostics of `held_out_images`.

    A training step computes only the gradient, since the loss's value needs another pass over the weights.
    """
    loss = functools.partial(stage.loss, state.params, state.frozen, jax.random.wrap_key_data(key_data))
    return loss(_flatten_images(training_batch))[0], loss(_flatten_images(held_out_images))[1]


def _flatten_images(batch: Array) -> Array:
    return batch.reshape(len(batch), -1).astype(jnp.float32) / 255
