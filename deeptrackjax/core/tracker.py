"""The tracker interface. An author returns an `Algorithm` in `Parts`; a caller gets a compiled `Tracker`."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from deeptrackjax.core import masks
from deeptrackjax.core.boxes import Box, Pair
from deeptrackjax.core.diagnostics import Info
from deeptrackjax.core.inputs import FrameLike
from deeptrackjax.core.masks import Segment
from deeptrackjax.core.views import View, Window

Model = TypeVar("Model")  # An algorithm's state for one target: a pytree of arrays with fixed shapes.
Model_co = TypeVar("Model_co", covariant=True)
Binding = tuple[tuple[str, object], ...]  # (name, JSON value) pairs that a saved state must match.
CompilerOptions = tuple[tuple[str, object], ...]  # (name, value) pairs of XLA's flags.
Arrays = dict[str, np.ndarray]  # A pytree's leaves, keyed by dotted path.
Hyperparameters = dict[str, Any]  # The traced "settings", and the arguments of the "loss" and each component.
Shapes = dict[str, jax.ShapeDtypeStruct]
# (format version, stored arrays, expected shapes) -> the arrays in the current format.
MigrateFn = Callable[[int, Arrays, Shapes], Arrays]


class Estimate(NamedTuple):
    """The result for one target on one frame. After divergence it is lost, with a NaN box and confidence."""

    box: Box  # x, y, width and height.
    confidence: Float[Array, ""]  # From 0 to 1.
    lost: Bool[Array, ""]
    trained: Bool[Array, ""]  # Whether the model was updated on this frame.
    pose: Float[Array, "6"] | None = None  # DLT's x, y, width, rotation, aspect and skew.
    segment: Segment | None = None  # The mask's logits, if the tracker predicts masks.

    @property
    def mask(self) -> Bool[np.ndarray, "height width"] | None:
        """The target's pixels in the frame, decoded from `segment` on each access."""
        return None if self.segment is None else masks.pasted(self.segment)


Estimates = dict[int, Estimate]  # By target id.


class Start(Protocol[Model_co]):
    """The signature of `Algorithm.start`."""

    def __call__(self, weights: Any, key: Array, view: View, box: Box, /) -> Model_co:
        """Initializes a model of the target in `box`, from `Parts.weights` and a view of `surroundings`."""


class Advance(Protocol[Model]):
    """The signature of `Algorithm.advance`."""

    def __call__(self, model: Model, view: View, /) -> tuple[Model, Estimate] | tuple[Model, Estimate, Info]:
        """Locates the target in `view`, which covers `region(model)`, and updates the model.

        Diagnostics may be returned third. Only `Tracker.step_with_info` computes them.
        """


class Correct(Protocol[Model]):
    """The signature of `Algorithm.correct`."""

    def __call__(self, model: Model, view: View, box: Box, /) -> Model:
        """Moves `model` to `box` and keeps its learned appearance. `view` covers `surroundings(box)`."""


class Redetector(NamedTuple, Generic[Model]):
    """A wider search that runs before a step while the target is lost."""

    view_side: int
    is_needed: Callable[[Model], Bool[Array, ""]]  # Whether the next step begins with a search.
    get_region: Callable[[Model], Box]  # The region to search.
    search: Callable[[Model, View], Model]  # Moves the model's next `region` to the best match in the view.


class MutualExclusion(NamedTuple, Generic[Model]):
    """Keeps the targets of one video from merging. Both functions only read or replace a field."""

    max_neighbors: int
    # The box and confidence that the model predicts for the next frame; zeros if the target is lost.
    get_predicted_box: Callable[[Model], Float[Array, "5"]]
    # Passes the `[max_neighbors, 5]` predictions of other targets to the next step.
    set_neighbor_boxes: Callable[[Model, np.ndarray], Model]


class Algorithm(NamedTuple, Generic[Model]):
    """A tracking method, as pure JAX functions of a model and a `View`. Boxes are in frame coordinates."""

    view_side: int  # The width and height of every view, in pixels.
    surroundings: Callable[[Box], Box]  # The region around a box that `start` and `correct` read.
    region: Callable[[Model], Box]  # The region of the next frame that `advance` reads.
    start: Start[Model]
    advance: Advance[Model]
    correct: Correct[Model]
    redetector: Redetector[Model] | None = None
    pose: Callable[[Box], Array] | None = None  # Converts a user's box to `Estimate.pose`.
    # Whether a loss or its gradient has been NaN or infinite. It runs in every step.
    diverged: Callable[[Model], Bool[Array, ""]] = lambda _: jnp.bool_(False)
    loss_sizes: tuple[int, ...] = ()  # The candidate counts passed to the loss; empty if it takes no loss.
    exclusion: MutualExclusion[Model] | None = None
    segment: Callable[[Model], Segment] | None = None  # The mask on the latest frame.
    # (view, region, point) -> the box of the object at the point, and a score that ranks regions.
    enclose: Callable[[View, Box, Pair], tuple[Box, Float[Array, ""]]] | None = None
    within_frame: bool = False  # Whether `surroundings` is shifted into the frame, for a finer stride.


class ComponentUse(NamedTuple):
    """How a built-in tracker uses an optimizer or a likelihood that a caller gives it."""

    get_inputs: Callable[[], Any]  # The shapes of each pytree to optimize, or the number of scores.
    replaced_settings: tuple[str, ...]  # They configure only the tracker's own.


class Parts(NamedTuple):
    """The result of `TrackerSpec.build`: an algorithm with its weights."""

    algorithm: Algorithm
    weights: object = None  # A pytree of arrays. `start` receives it, and stored runs record its hash.
    binding: Binding = ()  # What a saved state must match, besides `Settings.BINDING`.
    upgrade: MigrateFn | None = None  # Migrates states of earlier format versions.
    cue_hashes: tuple[str, ...] = ()  # Hashes of user-defined cues, which stored runs record.
    # Builds the algorithm from `weights` that are too large to compile in as constants.
    # They become arguments of the compiled functions, shared by all targets.
    with_weights: Callable[[Any], Algorithm] | None = None
    # Of a built-in tracker: the parts for a config, a loss and any components, whose numbers are traced.
    with_settings: "Callable[..., Parts] | None" = None
    compiler_options: CompilerOptions = ()  # Added to those in `core.xla_options`.
    components: Mapping[str, ComponentUse] = {}  # The keywords that `with_settings` takes.


class State(NamedTuple, Generic[Model]):
    """Everything that a tracker carries from one frame to the next, for one target."""

    model: Model
    window: Window  # The sampling grid of the next step's view.
    redetection_window: Window | None  # The grid of the redetector's view; None without a redetector.
    needs_redetection: Bool[Array, ""] | None
    diverged: Bool[Array, ""] | None = None  # Whether the loss or its gradient has been NaN or infinite.


class Tracker(NamedTuple):
    """Pure, compiled functions of frames. They also work inside `jit`, `vmap` and `scan`."""

    init: Callable[[Array, FrameLike, ArrayLike], State]  # (key, first frame, box)
    step: Callable[[State, FrameLike], tuple[State, Estimate]]
    correct: Callable[[State, FrameLike, ArrayLike], State]  # Moves the box and keeps the learned appearance.
    # (box, state=None) -> the estimate of a user's box. The state from `init` or `correct` adds the mask.
    given: Callable[..., Estimate]
    name: str
    binding: Binding = ()  # The settings and weights that a saved state must match.
    exclusion: MutualExclusion | None = None
    upgrade: MigrateFn | None = None
    # `step`, with the algorithm's diagnostics or None third. It is compiled on its first call.
    step_with_info: Callable[[State, FrameLike], tuple[State, Estimate, Info | None]] | None = None
    has_masks: bool = False
    # (frame, point) -> the box of the object at the point. None if the tracker requires a box.
    box_at: Callable[[FrameLike, ArrayLike], np.ndarray] | None = None
    # `step` for states stacked along a leading axis, on one frame or on a list with one frame per state.
    # An optional third argument has the stacked `hyperparameters` of trackers with this `program_key`.
    step_batch: Callable[..., tuple[State, Estimate]] | None = None
    # Compiles `init`, `step` and the redetector in parallel, so that no later frame waits for the compiler.
    prepare: Callable[[], None] = lambda: None
    # The settings and hashes that determine the boxes, as JSON values. Resuming a run requires equal ones.
    get_identity: Callable[[], dict[str, Any]] | None = None
    hyperparameters: Hyperparameters | None = None  # The numbers that are arguments of the compiled programs.
    program_key: str | None = None  # Equal for trackers that differ only in `hyperparameters`.
    # The shapes and dtypes of a state, which depend on neither the frame nor the box.
    get_state_shapes: Callable[[], State] | None = None
