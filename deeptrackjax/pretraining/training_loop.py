"""The training loop, its state and its checkpoints, which all three models share."""

import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, PyTree
from tqdm import tqdm

from deeptrackjax import __version__
from deeptrackjax.core import hashing
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.settings import Settings
from deeptrackjax.io import tensors
from deeptrackjax.pretraining.curves import Curves, Record

CHECKPOINT_VERSION = 3
LOG_INTERVAL = 20  # For steps that are too short to wait for the device after each.
# The keys of the identity in format version 1, and their present names.
VERSION_1_KEYS = {
    "images": "images_sha256",
    "reconstruction": "reconstruction_sha256",
    "penalty": "penalty_sha256",
    "data": "data_sha256",
    "start": "initial_weights_sha256",
}

Metrics = Mapping[str, Array | float]


class TrainState(NamedTuple):
    """The arrays that one training step passes to the next, and that a checkpoint stores."""

    params: PyTree
    optimizer_state: optax.OptState
    frozen: PyTree = ()  # Parameters that the loss reads and the optimizer does not update.


def apply_gradients(
    optimizer: optax.GradientTransformation, state: TrainState, gradients: PyTree
) -> TrainState:
    """Returns `state` after one update of `optimizer` with the `gradients` of `state.params`."""
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.params)
    return TrainState(optax.apply_updates(state.params, updates), optimizer_state, state.frozen)


class Checkpoint:
    """The file that an unfinished training run resumes from.

    Attributes:
        step_count: The number of steps that the file had completed when it was opened, or 0.
        history: The records of the training curves up to that step.
    """

    def __init__(
        self, path: Path, kind: str, identity: Mapping[str, object], interval_seconds: float
    ) -> None:
        """Reads the metadata of `path` if it exists. Raises `InputError` if it belongs to another run.

        Args:
            path: The safetensors file.
            kind: The kind of file, as `tensors.save_tree` records it.
            identity: Everything that determines the trained weights. Entries that the file lacks, because
                an earlier release wrote it, are not compared.
            interval_seconds: The minimum time between two writes.
        """
        self._path, self._kind, self._identity = path, kind, identity
        self._interval_seconds, self._last_save_time = interval_seconds, time.monotonic()
        metadata = _read_metadata(path, kind) if path.exists() else {}
        recorded_identity = {name: value for name, value in identity.items() if name in metadata}
        if mismatch := hashing.find_mismatch(metadata, recorded_identity):
            raise InputError(
                f"cannot resume from {path}: it was made with {mismatch}; delete it or choose another output"
            )
        self.step_count: int = metadata.get("step_count", 0)
        self.history: list[Record] = metadata.get("history", [])

    def load_state(self, template: TrainState) -> TrainState:
        """Returns the saved state, which must have the structure and shapes of `template`."""
        return tensors.load_tree(self._path, template, _migrate_arrays)

    def save_if_due(self, state: TrainState, step_count: int, history: list[Record]) -> None:
        """Writes `state` and `history` after `step_count` steps, in process 0 once the interval elapses."""
        if jax.process_index() == 0 and time.monotonic() - self._last_save_time >= self._interval_seconds:
            metadata = {**self._identity, "step_count": step_count, "history": history}
            tensors.save_tree(self._path, self._kind, state, metadata, CHECKPOINT_VERSION)
            self._last_save_time = time.monotonic()


def run_training(
    step: Callable[[TrainState, int], tuple[TrainState, Metrics]],
    state: TrainState,
    step_indices: range,
    *,
    name: str,
    unit: str = "step",
    checkpoint: Checkpoint | None = None,
    curves: Curves | None = None,
    log_interval: int = 1,
    device_put: Callable[[TrainState], TrainState] = jax.device_put,
    show_progress: bool = False,
) -> TrainState:
    """Runs the steps that `checkpoint` has not completed, and returns the final state.

    A run with several stages calls this once per stage, with consecutive ranges and the same checkpoint
    and curves. If the checkpoint is from a later stage, `state` is returned untrained.

    Args:
        step: Maps a state and a step index to the next state and scalar metrics.
        state: The state before the first of `step_indices`.
        step_indices: The indices of this stage's steps in the whole run.
        name: The model or stage, for the progress bar, the curves and error messages.
        unit: What a step is called there.
        checkpoint: The checkpoint to resume from and to write.
        curves: Gets the checkpoint's records, and then the mean metrics of each `log_interval`.
        log_interval: The number of steps between reads of the metrics, each of which waits for the device.
            Divergence is detected and checkpoints are written only then.
        device_put: Transfers the initial or restored state to the devices.
        show_progress: Whether process 0 shows a progress bar.
    """
    completed_count = checkpoint.step_count if checkpoint else 0
    if checkpoint and completed_count - 1 in step_indices:
        state = checkpoint.load_state(state)
    curves = curves or Curves()
    if checkpoint and not curves.records:
        curves.add_records(checkpoint.history)
    state, pending_metrics = device_put(state), []
    remaining_indices = range(max(step_indices.start, completed_count), step_indices.stop)
    with tqdm(
        desc=name,
        total=len(step_indices),
        initial=len(step_indices) - len(remaining_indices),
        unit=unit,
        disable=not (show_progress and jax.process_index() == 0),
    ) as progress_bar:
        for index in remaining_indices:
            state, metrics = step(state, index)
            pending_metrics.append(metrics)
            progress_bar.update()
            if index % log_interval and index != step_indices[-1]:
                continue
            means = jax.tree.map(lambda *values: float(np.mean(values)), *jax.device_get(pending_metrics))
            pending_metrics.clear()
            curves.add_records([{unit: index + 1, "stage": name} | {key: means[key] for key in metrics}])
            if not all(math.isfinite(value) for value in means.values()):
                raise InputError(
                    f"training of {name} diverged by {unit} {index - step_indices.start + 1}: "
                    "lower its learning rate"
                )
            progress_bar.set_postfix({key: f"{value:.3f}" for key, value in means.items()}, refresh=False)
            if checkpoint:
                checkpoint.save_if_due(state, index + 1, curves.records)
    return state


def get_checkpoint_path(output_path: Path) -> Path:
    """Returns the path of the checkpoint that belongs to the weights file `output_path`."""
    return output_path.with_name(f"{output_path.name}.checkpoint")


def make_provenance(config: Settings, command: str | None) -> dict[str, object]:
    """Returns the metadata that every weights file has: its `command` line, package version and `config`."""
    return {"command": command, "version": __version__, "config": config.as_dict()}


def _read_metadata(path: Path, kind: str) -> dict[str, Any]:
    """Reads the metadata of the checkpoint `path` of this `kind`, and migrates it to the present format."""
    metadata = tensors.read_metadata(path, kind, CHECKPOINT_VERSION)
    if metadata["format_version"] == 1:
        metadata = {VERSION_1_KEYS.get(key, key): value for key, value in metadata.items()}
        # The encoder's checkpoints had one record per epoch, and the box head's had a step count.
        metadata["step_count"] = metadata["done"] if "done" in metadata else len(metadata["history"])
    if metadata["format_version"] <= 2:  # Only the encoder had records, and they had no number.
        records = enumerate(metadata.get("history", []), 1)
        metadata["history"] = [{"epoch": number, **record} for number, record in records]
    return metadata


def _migrate_arrays(arrays: dict[str, Any], _shapes: object) -> dict[str, Any]:
    """Renames the encoder's trainable layers, which format version 1 stored under `learning`."""
    return {re.sub(r"^learning\.", "params.", name): array for name, array in arrays.items()}
