"""Tracks and times evaluation trials, one at a time or several in each compiled call."""

import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from deeptrackjax.core import inputs
from deeptrackjax.core.compiler import make_random_key
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import Pixels
from deeptrackjax.core.tracker import Estimate, State, Tracker
from deeptrackjax.tracking.batching import BatchedStepper, SequentialStepper
from deeptrackjax.tracking.targets import make_divergence_error

_compiled_batch_sizes: weakref.WeakKeyDictionary[Callable, set[int]] = weakref.WeakKeyDictionary()


class TrialInput(NamedTuple):
    """A tracker, and everything that it receives in one trial."""

    tracker: Tracker
    frames: Iterable[np.ndarray]
    box: np.ndarray  # On the first frame.
    seed: int = 0
    first_number: int = 0  # The first frame's number in error messages.
    error_note: str = ""  # Added to any error, to identify the trial.


class TrialResult(NamedTuple):
    """A tracker's output on each frame of one trial."""

    boxes: np.ndarray
    seconds: np.ndarray  # Without decoding and compiling. The first entry is the time of `init`.
    trained: np.ndarray
    lost: np.ndarray

    @classmethod
    def from_rows(cls, rows: list[tuple]) -> "TrialResult":
        """Builds a result from one tuple of the four fields per frame."""
        return cls(*map(np.array, zip(*rows, strict=True)))


def run_trial(tracker: Tracker, frames: Iterable[np.ndarray], box: np.ndarray, seed: int = 0) -> TrialResult:
    """Tracks `box` through `frames` with the random `seed`."""
    _, result = next(run_trials([TrialInput(tracker, frames, box, seed)]))
    if isinstance(result, InputError):
        raise result
    return result


def run_trials(
    trials: Iterable[TrialInput], batch_size: int = 1
) -> Iterator[tuple[int, TrialResult | InputError]]:
    """Yields the index and result of each trial as it ends. The next trial then takes its slot in the batch.

    The result of a trial that diverges is its error, so that the other trials can continue.

    Args:
        trials: They may differ in length and frame size. In a batch, their trackers have one `program_key`.
        batch_size: The number of states in each compiled call, after padding. It is fixed so that a trial's
            boxes do not depend on the number of others. A call's time is divided among the active trials.
    """
    pending, active = enumerate(trials), dict[int, _ActiveTrial]()  # By slot.
    stepper: SequentialStepper | BatchedStepper | None = None
    images: list[Pixels] = []  # An idle slot repeats its last image, and its estimate is dropped.
    while True:
        for slot in range(batch_size):
            while slot not in active or not active[slot].read_image():
                if ended := active.pop(slot, None):
                    yield ended.index, ended.error or TrialResult.from_rows(ended.rows)
                if not (item := next(pending, None)):
                    break
                active[slot] = trial = _ActiveTrial(*item)
                if isinstance(stepper, BatchedStepper):
                    stepper.replace_state(slot, trial.init_state(), trial.tracker.hyperparameters)
                else:
                    state, images = trial.init_state(warm_up_size=batch_size), [trial.image] * batch_size
                    stepper = _make_stepper(trial.tracker, state, batch_size)
            else:
                images[slot] = active[slot].image
        if not (active and stepper):
            return
        start_time = time.perf_counter()
        estimates = stepper.step(images)
        seconds = (time.perf_counter() - start_time) / len(active)
        for slot, trial in active.items():
            trial.add_estimate(estimates[slot], seconds)


def warm_up(tracker: Tracker, frame: Pixels, box: np.ndarray, batch_size: int = 1) -> None:
    """Runs a step and a redetection from `box` in `frame`, once per tracker and `batch_size`.

    This keeps compilation and other first-call costs out of the measured times.
    """
    if batch_size in _compiled_batch_sizes.setdefault(tracker.step, set()):
        return
    if batch_size == 1:  # A batch never calls the single step that this compiles.
        tracker.prepare()
    state = tracker.init(make_random_key(0), frame, box)
    if state.needs_redetection is not None:
        state = state._replace(needs_redetection=jax.device_put(np.True_))
    _make_stepper(tracker, state, batch_size).step([frame] * batch_size)
    _compiled_batch_sizes[tracker.step].add(batch_size)


def _make_stepper(tracker: Tracker, state: State, batch_size: int) -> SequentialStepper | BatchedStepper:
    states = dict.fromkeys(range(batch_size), state)
    return (
        BatchedStepper(tracker, states, batch_size) if batch_size > 1 else SequentialStepper(tracker, states)
    )


class _ActiveTrial:
    """A trial's latest image, and the rows of its `TrialResult` so far."""

    def __init__(self, index: int, trial: TrialInput) -> None:
        self.index, self.tracker, self.rows = index, trial.tracker, list[tuple]()
        self.error: InputError | None = None
        self._trial, self._frames = trial, iter(trial.frames)
        self.image = inputs.validate_frame(next(self._frames))

    def read_image(self) -> bool:
        """Advances `image`, and returns whether the trial had another."""
        if self.error:
            return False
        if (frame := next(self._frames, None)) is not None:
            self.image = inputs.validate_frame(frame)
        return frame is not None

    def init_state(self, warm_up_size: int | None = None) -> State:
        """Returns the state on the first image, after a `warm_up` for any batch size `warm_up_size`."""
        try:
            if warm_up_size:
                warm_up(self.tracker, self.image, self._trial.box, warm_up_size)
            start_time = time.perf_counter()
            state = self.tracker.init(make_random_key(self._trial.seed), self.image, self._trial.box)
        except InputError as error:
            self._annotate_error(error)
            raise
        if state.diverged:
            self._record_divergence()
        self.rows.append((self._trial.box, time.perf_counter() - start_time, True, False))
        return state

    def add_estimate(self, estimate: Estimate, seconds: float) -> None:
        """Adds the row of the latest image."""
        if math.isnan(estimate.confidence):
            self._record_divergence()
        self.rows.append((estimate.box, seconds, estimate.trained, estimate.lost))

    def _record_divergence(self) -> None:
        self.error = make_divergence_error(self._trial.first_number + len(self.rows), 0)
        self._annotate_error(self.error)

    def _annotate_error(self, error: InputError) -> None:
        if self._trial.error_note:
            error.add_note(self._trial.error_note)
