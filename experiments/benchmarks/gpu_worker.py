"""One process of `experiments.gpu_checks`, which tracks a generated scene with one tracker in one mode.

python -m experiments.benchmarks.gpu_worker TRACKER MODE FRAME_COUNT BATCH_SIZE

It prints the boxes as JSON and waits for a line of input. It then repeats the run, and prints its rates.
"""

import functools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from deeptrackjax.core.tracker import Tracker
from deeptrackjax.evaluation import trials
from deeptrackjax.evaluation.scenes import Scene
from deeptrackjax.tracking import factory
from deeptrackjax.tracking.batching import BatchedStepper
from experiments.benchmarks import random_networks

Measurement = tuple[np.ndarray, float]  # The boxes of seed 0 after the first frame, and frames per second.


def measure_steps(tracker: Tracker, frames: list[np.ndarray], box: np.ndarray) -> Measurement:
    """Makes one call per frame, as `track` does."""
    result = trials.run_trial(tracker, frames, box)
    return result.boxes[1:], 1 / result.seconds[1:].mean()


def measure_scan(tracker: Tracker, frames: list[np.ndarray], box: np.ndarray) -> Measurement:
    """Makes one call for a video that is already on the device."""
    inputs = tracker.init(jax.random.key(0), frames[0], box), jax.device_put(np.stack(frames[1:]))
    jax.block_until_ready(inputs)
    start_time = time.perf_counter()
    boxes = np.asarray(_scan_frames(tracker.step, *inputs))
    return boxes, len(boxes) / (time.perf_counter() - start_time)


def measure_seeds(
    tracker: Tracker, frames: list[np.ndarray], box: np.ndarray, batch_size: int
) -> Measurement:
    """Steps `batch_size` seeds on one video, so that each frame is copied to the device once."""
    states = {seed: tracker.init(jax.random.key(seed), frames[0], box) for seed in range(batch_size)}
    stepper = BatchedStepper(tracker, jax.block_until_ready(states), batch_size)
    start_time = time.perf_counter()
    boxes = np.stack([stepper.step(frame)[0].box for frame in frames[1:]])
    return boxes, batch_size * len(boxes) / (time.perf_counter() - start_time)


def measure_trials(
    tracker: Tracker, frames: list[np.ndarray], box: np.ndarray, batch_size: int
) -> Measurement:
    """Steps `batch_size` trials as `evaluate` does, which crops each trial's own frame on the host."""
    inputs = [trials.TrialInput(tracker, frames, box, seed) for seed in range(batch_size)]
    result = dict(trials.run_trials(inputs, batch_size))[0]
    if isinstance(result, Exception):
        raise result
    return result.boxes[1:], 1 / result.seconds[1:].mean()


@functools.partial(jax.jit, static_argnums=0)
def _scan_frames(step: Callable, state: object, video: jax.Array) -> jax.Array:
    return jax.lax.scan(step, state, video)[1].box


def main(name: str, mode: str, frame_count: int, batch_size: int) -> None:
    """Runs each function of `mode` twice, and raises unless the two runs give the same boxes."""
    modes: dict[str, list[Callable]] = {
        "step": [measure_steps],
        "scan": [measure_scan],
        "batch": [functools.partial(f, batch_size=batch_size) for f in (measure_seeds, measure_trials)],
    }
    scene = Scene(frame_count, (640, 480), 60, seed=1)
    with tempfile.TemporaryDirectory() as directory:
        tracker = factory.build_tracker(random_networks.resolve_offline_spec(name, Path(directory)), True)
    arguments = tracker, [frame.pixels for frame in scene.read_frames()], scene.ground_truth[0]
    first_boxes = np.stack([measure(*arguments)[0] for measure in modes[mode]])
    print(json.dumps(first_boxes[-1].tolist()), flush=True)
    if sys.stdin.readline():
        boxes, rates = zip(*(measure(*arguments) for measure in modes[mode]), strict=True)
        peak_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan)
        print(json.dumps([list(map(float, rates)), peak_bytes]), flush=True)
        np.testing.assert_array_equal(boxes, first_boxes, "a seed does not repeat within one process")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
