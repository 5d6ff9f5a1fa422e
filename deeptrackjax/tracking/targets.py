"""Tracks a changing set of targets through the same frames."""

import math
from typing import Any

import jax
from numpy.typing import ArrayLike

from deeptrackjax.core import inputs
from deeptrackjax.core.compiler import make_random_key
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import FrameLike, Pixels
from deeptrackjax.core.marks import is_point
from deeptrackjax.core.tracker import Estimate, State, Tracker
from deeptrackjax.tracking.batching import BatchedStepper, SequentialStepper, choose_batch_size
from deeptrackjax.tracking.neighbors import NeighborIndex


def check_accepts_points(tracker: Tracker) -> None:
    """Raises `InputError` if `tracker` cannot start from a point."""
    if tracker.box_at is None:
        raise InputError(
            f"{tracker.name} needs a box of four numbers x,y,w,h: for a point, use the tracker precise"
        )


def resolve_box(tracker: Tracker, frame: FrameLike, box_or_point: ArrayLike) -> ArrayLike:
    """Returns a box as is. For a point, returns the box that `tracker` predicts there in `frame`."""
    if not is_point(box_or_point):
        return box_or_point
    check_accepts_points(tracker)
    assert tracker.box_at
    return tracker.box_at(frame, box_or_point)


def make_divergence_error(frame_number: int | None, id: int) -> InputError:
    """Returns the error for the target `id`, whose state diverged on `frame_number`."""
    return InputError(
        f"the loss, its gradient or a likelihood became NaN or infinite on frame {frame_number}, "
        f"for target {id}"
    )


class Targets:
    """The states of any number of targets, by id. Estimates are returned as NumPy values.

    On a GPU, many targets are stepped in one call, and only those that need it are trained.
    """

    def __init__(self, tracker: Tracker, seed: int = 0) -> None:
        """Starts with no targets. Each target's random key is derived from `seed` and its id."""
        self.tracker, self.seed = tracker, seed
        self._stepper: SequentialStepper | BatchedStepper = SequentialStepper(tracker, {})
        self._neighbors = NeighborIndex()
        self._next_id = 0
        self._frame_number: int | None = None  # Of the latest frame.
        self._frame_size: tuple[int, ...] | None = None

    @property
    def states(self) -> dict[int, State]:
        """Each target's state, by id."""
        if isinstance(self._stepper, BatchedStepper):
            self._stepper = SequentialStepper(self.tracker, self._stepper.unstack_states())
        return self._stepper.states

    def get_ids(self) -> list[int]:
        """Returns the targets' ids, in ascending order."""
        return self._stepper.ids

    def add(self, frame: FrameLike, box: ArrayLike, id: int | None = None) -> int:
        """Starts a target, and returns its id.

        Args:
            frame: The frame that was last stepped, or the first frame.
            box: The target's box. `precise` also takes a point `[x, y]` on the target.
            id: By default, one more than the highest so far.
        """
        id = self._next_id if id is None else id
        if id in self.states:
            raise InputError(f"there is already a target {id}")
        inputs.check_target_count(len(self.states) + 1)
        frame = self._validate_frame(frame)
        box = resolve_box(self.tracker, frame, box)
        inputs.validate_box(box, frame.shape)  # Fails before the wait for the compiler.
        self.tracker.prepare()
        state = self.tracker.init(self._make_key(id), frame, box)
        self._frame_number = self._frame_number or 0
        self._check_divergence(id, bool(state.diverged))
        self.states[id] = state
        self._neighbors.add_target(id, box)
        self._next_id = max(self._next_id, id + 1)
        return id

    def correct(self, id: int, frame: FrameLike, box: ArrayLike) -> None:
        """Moves the target `id` and keeps its learned appearance. `frame` and `box` are as for `add`."""
        state, frame = self._get_state(id), self._validate_frame(frame)
        self.states[id] = self.tracker.correct(state, frame, resolve_box(self.tracker, frame, box))
        self._check_divergence(id, bool(self.states[id].diverged))

    def remove(self, id: int) -> None:
        """Stops tracking the target `id`."""
        self._get_state(id)
        del self.states[id]
        self._neighbors.remove_target(id)

    def step(self, frame: FrameLike, number: int | None = None) -> dict[int, Estimate]:
        """Locates every target in the next `frame`. Errors cite its `number`, by default counted from 0."""
        frame = self._validate_frame(frame)
        if number is None:
            number = 0 if self._frame_number is None else self._frame_number + 1
        self._frame_number = number
        self._stack_states(choose_batch_size(self.tracker, len(ids := self._stepper.ids)))
        exclusion, neighbors = self.tracker.exclusion, None
        if exclusion and len(ids) > 1:
            predictions = self._stepper.get_predicted_boxes()
            neighbors = self._neighbors.find_neighbors(ids, predictions, exclusion.max_neighbors)
        estimates = self._stepper.step(frame, neighbors)
        for id, estimate in estimates.items():
            self._check_divergence(id, math.isnan(estimate.confidence))  # Needs no device transfer.
        return estimates

    def describe(self) -> dict[str, Any]:
        """Returns everything besides `states` that the next step depends on, as JSON values."""
        return {
            "rivals": self._neighbors.dump_json(),  # The key is part of the resume file format.
            "next_id": self._next_id,
            "frame_number": self._frame_number,
            "frame_size": self._frame_size,
        }

    def restore(self, states: dict[int, State], described: dict[str, Any]) -> None:
        """Continues from another instance, given its `states` and the result of its `describe`."""
        self._stepper = SequentialStepper(self.tracker, dict(states))
        self._neighbors.load_json(described["rivals"])
        self._next_id, self._frame_number = described["next_id"], described["frame_number"]
        self._frame_size = described["frame_size"] and tuple(described["frame_size"])

    def _make_key(self, id: int) -> jax.Array:
        key = make_random_key(self.seed)
        return jax.random.fold_in(key, id) if id else key

    def _stack_states(self, batch_size: int) -> None:
        if batch_size > 1 and isinstance(self._stepper, SequentialStepper):
            self._stepper = BatchedStepper(self.tracker, self.states, batch_size)

    def _check_divergence(self, id: int, diverged: bool) -> None:
        if diverged:
            raise make_divergence_error(self._frame_number, id)

    def _get_state(self, id: int) -> State:
        if id not in self.states:
            raise InputError(f"there is no target {id}; the targets are {sorted(self.states)}")
        return self.states[id]

    def _validate_frame(self, frame: FrameLike) -> Pixels:
        frame = inputs.validate_frame(frame)
        self._frame_size = inputs.check_same_size(frame, self._frame_size, "a frame")
        return frame
