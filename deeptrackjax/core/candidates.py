"""The training candidates of a tracker, and how they are passed to a loss."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from deeptrackjax.core.losses import Loss, Values

LOSS_KWARGS = {"boxes": (4,), "age": ()}  # Optional parameters of a loss, with their shapes per candidate.


class Candidates(NamedTuple):
    """Training boxes. Each one's target is the tracker's estimate on the frame that it was sampled from."""

    overlap: Float[Array, "*n"]  # The IoU with the target.
    boxes: Float[Array, "*n 4"]  # In units of the target's box, which is (0, 0, 1, 1).
    age: Float[Array, "*n"]  # Frames since that frame.


def make_shifted_candidates(overlap: ArrayLike, age: ArrayLike = 0) -> Candidates:
    """Returns the target's box shifted right to each IoU in `overlap`, with `age`. For tests and plots."""
    iou = np.asarray(overlap, np.float32)
    boxes = np.stack(np.broadcast_arrays((1 - iou) / (1 + iou), 0, 1, 1), axis=-1)
    return Candidates(*(jnp.asarray(x, np.float32) for x in (iou, boxes, np.full(iou.shape, age))))


def get_loss_kwargs(loss: Callable[..., Array]) -> list[str]:
    """Returns the `LOSS_KWARGS` that `loss` declares, except those that `functools.partial` has bound."""
    parameters = list(inspect.signature(loss).parameters)[2:]
    return [name for name in LOSS_KWARGS if name in parameters and name not in getattr(loss, "keywords", ())]


def apply(loss: Loss, score: Values, candidates: Candidates) -> Values:
    """Evaluates `loss` on each candidate's `score`. Fields that it does not declare cost nothing."""
    return loss(
        score, candidates.overlap, **{name: getattr(candidates, name) for name in get_loss_kwargs(loss)}
    )
