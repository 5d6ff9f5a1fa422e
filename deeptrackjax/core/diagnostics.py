"""A step's optional diagnostics. The compiler removes them unless `Tracker.step_with_info` is called."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int


class TrainingInfo(NamedTuple):
    """The online training on one frame."""

    losses: Float[Array, " points"]  # The loss after each step; NaN for steps that were not taken.
    stop_threshold: Float[Array, ""] | float | None = None  # Training stops below this loss.
    update_threshold: Float[Array, ""] | float | None = None  # Training starts below this confidence.


class PoolInfo(NamedTuple):
    """A pool of models after one frame."""

    ranks: Float[Array, " slots"]  # NaN for an unused slot.
    prototypes: Float[Array, "slots side side"]
    selected: Int[Array, ""]  # The slot of the model that located the target.
    stored: Int[Array, ""]  # The slot that holds that model after training.
    added: Bool[Array, ""]  # Whether it was stored as a new model.


class Info(NamedTuple):
    """One step's diagnostics: the candidates that were scored, and optional details by algorithm."""

    boxes: Float[Array, "n 4"]  # In frame coordinates.
    scores: Float[Array, " n"]  # Higher is better. NaN for a candidate that was not scored.
    weights: Float[Array, " n"] | None = None  # Particle weights, which sum to 1.
    training: TrainingInfo | None = None
    pool: PoolInfo | None = None
