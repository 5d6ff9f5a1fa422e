"""The contract that every tracker must meet, as checks that raise `AssertionError`. `CHECKS` lists them all.

Each takes a `Tracker` that does not donate its states, and runs it on a short generated scene.
"""

import functools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from deeptrackjax.core import boxes, inputs
from deeptrackjax.core.tracker import Estimate, State, Tracker
from deeptrackjax.evaluation.scenes import Scene
from deeptrackjax.tracking.batching import SequentialStepper
from deeptrackjax.tracking.states import load_state, save_state

MIN_IOU = 0.6
# In pixels. Rounding differs between compiled programs, so a sampling tracker may select an adjacent sample.
BOX_TOLERANCE = 1.5
LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"


@functools.cache
def short_scene() -> tuple[np.ndarray, np.ndarray]:
    """Returns twelve frames of 200x140 pixels, and their ground-truth boxes."""
    scene = Scene(12, (200, 140), 36)
    return np.stack([frame.pixels for frame in scene.read_frames()]), scene.ground_truth


def stepped(tracker: Tracker, state: State, frames: Iterable[ArrayLike]) -> tuple[State, Estimate]:
    """Steps `tracker` from `state` through `frames`. Returns the last state, and the estimates stacked."""
    stepper = SequentialStepper(tracker, {0: state})  # Unlike `Targets`, it does not raise on NaN.
    estimates = [stepper.step(inputs.validate_frame(frame))[0] for frame in frames]
    return stepper.states[0], jax.tree.map(lambda *values: np.stack(values), *estimates)


def followed(tracker: Tracker, frames: np.ndarray | jax.Array, box: ArrayLike) -> Estimate:
    """Initializes `tracker` at `box` on the first of `frames`. Returns the others' estimates stacked."""
    return stepped(tracker, _init_state(tracker, frames[0], box), frames[1:])[1]


def follows_the_target_and_repeats_exactly(tracker: Tracker) -> None:
    """Checks that it tracks an easy target, that old states stay valid, and that it is deterministic."""
    frames, ground_truth = short_scene()
    state = _init_state(tracker, frames[0], ground_truth[0])
    _, estimates = stepped(tracker, state, frames[1:])
    _assert_on_target(estimates.box, ground_truth[1:])
    assert estimates.box.dtype == np.float32, "boxes must be float32"
    assert not estimates.lost.any(), "a fully visible target is reported as lost"
    has_initial_pose = tracker.given(ground_truth[0]).pose is not None
    assert (estimates.pose is not None) == has_initial_pose, "only some estimates have a pose"
    np.testing.assert_array_equal(stepped(tracker, state, frames[1:4])[1].box, estimates.box[:3])
    np.testing.assert_array_equal(followed(tracker, frames[:4], ground_truth[0]).box, estimates.box[:3])


def compiles_once_for_all_frames_and_resolutions(tracker: Tracker) -> None:
    """Checks that a step keeps the state's types, and that later frames and other sizes do not recompile."""
    frames, ground_truth = short_scene()
    state = _init_state(tracker, frames[0], ground_truth[0])
    next_state, _ = tracker.step(state, frames[1])
    types, next_types = jax.tree.map(jax.typeof, (state, next_state))
    assert types == next_types, "a step changes the type of the state"
    events = []

    def record_event(event: str, *_: object, **__: object) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        followed(tracker, frames[:5], ground_truth[0])
        followed(tracker, frames[:3, :120, :150, 0], ground_truth[0])
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert LOWERING_EVENT not in events, "the tracker is compiled again"


def loop_scan_and_vmap_agree(tracker: Tracker, tolerance: float = BOX_TOLERANCE) -> None:
    """Checks that a Python loop and `jit(vmap(scan))` give the same boxes, within `tolerance` pixels."""
    frames, ground_truth = short_scene()
    initial_boxes = np.stack([ground_truth[0], ground_truth[0] + [3, 2, -4, -2]]).astype(np.float32)

    def scan_frames(box: jax.Array, frames: jax.Array) -> jax.Array:
        return jax.lax.scan(tracker.step, _init_state(tracker, frames[0], box), frames[1:])[1].box

    batched_boxes = jax.jit(jax.vmap(scan_frames, (0, None)))(initial_boxes, frames[:3])
    looped_boxes = np.stack([followed(tracker, frames[:3], box).box for box in initial_boxes])
    np.testing.assert_allclose(batched_boxes, looped_boxes, atol=tolerance)


def device_frames_give_the_same_boxes(tracker: Tracker) -> None:
    """Checks that frames as JAX arrays give exactly the same boxes as NumPy arrays."""
    frames, ground_truth = short_scene()
    first_frame, *later_frames = map(jax.device_put, frames[:3])
    _, estimates = stepped(tracker, _init_state(tracker, first_frame, ground_truth[0]), later_frames)
    np.testing.assert_array_equal(estimates.box, followed(tracker, frames[:3], ground_truth[0]).box)


def awkward_boxes_and_frames_stay_finite_and_bounded(tracker: Tracker) -> None:
    """Checks thin, tiny, huge and partly outside boxes on blank and noisy frames, for bounds and NaN."""
    frames, rng = short_scene()[0], np.random.default_rng(0)
    black, noise = np.zeros_like(frames[0]), rng.integers(256, size=frames[0].shape, dtype=np.uint8)
    cases: list[tuple[ArrayLike, list[np.ndarray]]] = [
        ([50.3, 40.7, 30.2, 20.9], [frames[0], frames[0], noise, black, black + 255]),
        ([-20, -10, 40, 30], [black, black, frames[0]]),
        ([0, 60, 200, 4], [*frames[:2]]),
        ([100, 70, 4, 4], [*frames[:2]]),
        ([0, 0, 200, 140], [*frames[:2]]),
        (np.r_[rng.uniform(-5, 130, 2), rng.uniform(6, 300, 2)], [noise, frames[1]]),
    ]
    for box, clip in cases:
        state, estimates = stepped(tracker, _init_state(tracker, clip[0], box), clip[1:])
        sizes, centers, confidence = (
            boxes.size(estimates.box),
            boxes.centre(estimates.box),
            estimates.confidence,
        )
        case = f"from the box {box!r}"
        assert ((sizes > 0) & (sizes < 600)).all(), f"{case}, the sizes are {sizes}"
        assert ((centers > -1e-3) & (centers < 400)).all(), f"{case}, the centers are {centers}"
        assert ((confidence >= 0) & (confidence <= 1)).all(), f"{case}, a confidence is outside [0, 1]"
        float_leaves = [leaf for leaf in jax.tree.leaves(state) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
        assert not any(np.isnan(leaf).any() for leaf in float_leaves), f"{case}, the state contains NaN"


def a_saved_state_goes_on_to_the_same_boxes(tracker: Tracker) -> None:
    """Checks that tracking continues identically after `save_state` and `load_state`."""
    frames, ground_truth = short_scene()
    state, _ = stepped(tracker, _init_state(tracker, frames[0], ground_truth[0]), frames[1:3])
    _, estimates = stepped(tracker, _save_and_load(tracker, state), frames[3:6])
    np.testing.assert_array_equal(estimates.box, stepped(tracker, state, frames[3:6])[1].box)


def jax_in_64_bits_gives_the_same_boxes(tracker: Tracker) -> None:
    """Checks that `jax_enable_x64` changes no box, also within `scan`, and stays enabled for the caller."""
    frames, ground_truth = short_scene()
    expected_boxes = followed(tracker, frames[:3], ground_truth[0]).box
    with jax.enable_x64(True):
        initial_state = _init_state(tracker, frames[0], ground_truth[0].astype(np.float64))
        state, estimates = stepped(tracker, _save_and_load(tracker, initial_state), frames[1:3])
        # A scan that lowers, over the same jaxpr as in 32 bits, needs no second compilation of the step.
        jax.jit(functools.partial(jax.lax.scan, tracker.step)).lower(initial_state, frames[1:3])
        jaxpr = _format_step_jaxpr(tracker, initial_state, frames[1])
        corrected_state = tracker.correct(state, frames[2], ground_truth[2])
        assert corrected_state.window.dtype == np.int32, "correct computes in 64 bits"
        assert jax.dtypes.canonicalize_dtype(float) == np.float64, "jax_enable_x64 is left disabled"
    np.testing.assert_array_equal(estimates.box, expected_boxes)
    with jax.enable_x64(False):
        is_same_jaxpr = jaxpr == _format_step_jaxpr(tracker, initial_state, frames[1])
    assert is_same_jaxpr, "jax_enable_x64 changes the traced step"


def a_correction_moves_the_box(tracker: Tracker) -> None:
    """Checks that after `correct` to a distant box, it tracks the target from there."""
    frames, ground_truth = short_scene()
    shifted_frames, shifted_boxes = np.roll(frames, 90, axis=2), ground_truth + [90, 0, 0, 0]
    state = _init_state(tracker, frames[0], ground_truth[0])
    state = tracker.correct(state, shifted_frames[1], shifted_boxes[1])
    _assert_on_target(stepped(tracker, state, shifted_frames[2:4])[1].box, shifted_boxes[2:4])


def diagnostics_change_no_box(tracker: Tracker) -> None:
    """Checks that `step_with_info` agrees with `step`, and that its top-scoring candidate is on target."""
    frames, ground_truth = short_scene()
    assert tracker.step_with_info, "the tracker has no step_with_info"
    state = _init_state(tracker, frames[0], ground_truth[0])
    expected_boxes = stepped(tracker, state, frames[1:4])[1].box
    for frame, expected_box in zip(frames[1:4], expected_boxes, strict=True):
        state, estimate, info = tracker.step_with_info(state, frame)
        estimate, info = jax.device_get((estimate, info))
        np.testing.assert_allclose(estimate.box, expected_box, atol=BOX_TOLERANCE)
        if info is not None:
            _assert_on_target(info.boxes[np.nanargmax(info.scores)], expected_box)
        if info is not None and info.training is not None and estimate.trained:
            assert np.isfinite(info.training.losses[0]), "the tracker trains, but reports no training loss"


CHECKS: tuple[Callable[[Tracker], None], ...] = (
    follows_the_target_and_repeats_exactly,
    compiles_once_for_all_frames_and_resolutions,
    loop_scan_and_vmap_agree,
    device_frames_give_the_same_boxes,
    awkward_boxes_and_frames_stay_finite_and_bounded,
    a_saved_state_goes_on_to_the_same_boxes,
    jax_in_64_bits_gives_the_same_boxes,
    a_correction_moves_the_box,
    diagnostics_change_no_box,
)


def _init_state(tracker: Tracker, frame: ArrayLike, box: ArrayLike) -> State:
    return tracker.init(jax.random.key(0), frame, box)


def _save_and_load(tracker: Tracker, state: State) -> State:
    with tempfile.TemporaryDirectory() as directory:
        save_state(path := Path(directory) / "state", tracker, state)
        return load_state(path, tracker)


def _format_step_jaxpr(tracker: Tracker, state: State, frame: np.ndarray) -> str:
    return str(jax.make_jaxpr(tracker.step)(state, frame))


def _assert_on_target(predicted_boxes: ArrayLike, ground_truth: np.ndarray) -> None:
    min_iou = boxes.overlap(predicted_boxes, ground_truth).min()
    assert min_iou > MIN_IOU, f"the overlap with the target falls to {min_iou:.2f}"
