"""Geometric operations on masks. A mask is a square grid of logits over a region of the frame."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from deeptrackjax.core import boxes, patches
from deeptrackjax.core.boxes import Box
from deeptrackjax.core.masks import Segment

Logits = Float[Array, "size size"]
Cells = Bool[Array, "size size"]

BACKGROUND_LOGIT = -10.0
CONNECTION_RADIUS = 3  # In cells. Parts of a mask within this distance form one component.
SUBCELL_STEPS = 8  # A mask's edge is located to this many steps per cell.


def compute_bounding_box(logits: Logits, region: Box) -> Box:
    """Returns the box around the mask `logits` over `region`. An empty mask's box has no size."""
    step_count = SUBCELL_STEPS * len(logits)
    profiles = jnp.stack([logits.max(axis=0), logits.max(axis=1)])
    is_inside = jax.image.resize(profiles, (2, step_count), "linear") > 0
    start, stop = is_inside.argmax(axis=1), step_count - is_inside[:, ::-1].argmax(axis=1)
    box = jnp.r_[start, (stop - start) * is_inside.any()] / step_count * jnp.tile(boxes.size(region), 2)
    return box.at[:2].add(region[:2])


def rasterize_box(box: Box, region: Box, size: int) -> Cells:
    """Returns the cells that `box` intersects, in a grid of side `size` over `region`."""
    low, high = (boxes.corners(box).reshape(2, 2) - region[:2]) / boxes.size(region) * size
    columns, rows = (jnp.arange(size) + 1 > low[:, None]) & (jnp.arange(size) < high[:, None])
    return rows[:, None] & columns


def restrict_mask(logits: Logits, allowed: Cells) -> Logits:
    """Turns the foreground of `logits` into background outside the `allowed` cells."""
    return jnp.where(allowed | (logits <= 0), logits, BACKGROUND_LOGIT)


def select_components(logits: Logits, seeds: Cells, radius: int = CONNECTION_RADIUS) -> Logits:
    """Keeps the connected components of `logits` that touch `seeds`, or else the one with the top logit.

    SAM also marks specks and distractors, which would enlarge the box. Cells within `radius` are connected.
    """
    mask = logits > 0
    seeds = jnp.where((mask & seeds).any(), seeds, logits == logits.max()) & mask

    def dilate_selection(selections: tuple[Cells, Cells]) -> tuple[Cells, Cells]:
        dilated = current = selections[0]
        for window in (1, 2 * radius + 1), (2 * radius + 1, 1):
            dilated = jax.lax.reduce_window(dilated, False, jnp.logical_or, window, (1, 1), "SAME")
        return dilated & mask, current

    selected, _ = jax.lax.while_loop(
        lambda pair: (pair[0] != pair[1]).any(), dilate_selection, (seeds, jnp.zeros_like(mask))
    )
    return restrict_mask(logits, selected)


def compute_mask_iou(segment: Segment, other: Segment) -> Float[Array, ""]:
    """Returns the IoU of `segment` and `other`, on the grid of `segment`."""
    size = len(segment.logits)
    box_in_cells = boxes.relative(segment.region, other.region) * size
    a, b = segment.logits > 0, patches.crop(other.logits, box_in_cells, size) > 0
    return (a & b).sum() / jnp.maximum((a | b).sum(), 1)


def translate_mask(segment: Segment, old_box: Box, new_box: Box) -> Segment:
    """Moves `segment` by the displacement from `old_box` to `new_box`."""
    origin = new_box[:2] + (segment.region[:2] - old_box[:2])
    return segment._replace(region=segment.region.at[:2].set(origin))


def clear_mask(segment: Segment) -> Segment:
    """Returns an empty mask over the same region."""
    return segment._replace(logits=jnp.full_like(segment.logits, BACKGROUND_LOGIT))
