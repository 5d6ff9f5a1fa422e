"""A stub for `precise` that compiles quickly: a target is all the pixels of one color."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from deeptrackjax import Algorithm, Estimate, Parts, Settings, TrackerSpec
from deeptrackjax.core import cues
from deeptrackjax.core.masks import Segment

FRAME_SIZE = 64
FULL_FRAME_REGION = 0, 0, FRAME_SIZE - 1, FRAME_SIZE - 1  # The region whose view is the whole frame.


class ColorState(NamedTuple):
    color: Array
    segment: Segment


def segment_color(view, color):
    distance = jnp.abs(cues.planes(view.pixels) - color[:, None, None]).max(axis=0)
    frame_box = jnp.float32([0, 0, FRAME_SIZE, FRAME_SIZE])
    return ColorState(color, Segment(4.3 - 40 * distance, frame_box, view.frame_size))


def segment_at_point(view, point):
    return segment_color(view, cues.planes(view.pixels)[:, point[1].astype(int), point[0].astype(int)])


def compute_mask_box(state):
    occupied = jnp.stack([(state.segment.logits > 0).any(axis=axis) for axis in (0, 1)])
    return jnp.r_[occupied.argmax(axis=1), occupied.sum(axis=1)].astype(jnp.float32)


def init(view, box):
    return segment_at_point(view, box[:2] + box[2:] / 2)


def step(loss, state, view):
    """The confidence is 0.9, or `loss(0.9, 1)` so that a test can tell which loss was used."""
    state = segment_color(view, state.color)
    box = compute_mask_box(state)
    confidence = loss(jnp.float32([0.9]), jnp.ones(1))[0] if loss else 0.9
    return state, Estimate(box, jnp.where(box[2] < 4, 0, confidence), box[2] < 4, jnp.bool_(False))


def build_tracker(config, loss, weights):
    algorithm = Algorithm(
        view_side=FRAME_SIZE,
        surroundings=lambda _: jnp.float32(FULL_FRAME_REGION),
        region=lambda _: jnp.float32(FULL_FRAME_REGION),
        start=lambda weights, key, view, box: init(view, box),
        advance=functools.partial(step, loss),
        correct=lambda state, view, box: init(view, box),
        segment=lambda state: state.segment,
        # The score selects the widest region, whose view is the whole frame.
        enclose=lambda view, region, point: (compute_mask_box(segment_at_point(view, point)), region[2]),
        loss_sizes=(1,),
    )
    return Parts(algorithm)


tracker = TrackerSpec("color", Settings(), build_tracker)
