"""A target's mask, stored as logits whose shape does not depend on the frame's size."""

import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Bool, Float, Int
from PIL import Image

from deeptrackjax.core.boxes import Box, Pair

Area = tuple[slice, slice]  # Rows and columns of a frame.


class Segment(NamedTuple):
    """A square grid of logits that covers `region` of the frame. The target is where they are positive."""

    logits: Float[Array, "side side"]
    region: Box
    frame_size: Pair  # Width and height.


class _HasSegment(Protocol):
    """The fields of an `Estimate` that `shown` reads."""

    @property
    def segment(self) -> Segment | None: ...

    @property
    def lost(self) -> Array: ...


def pasted(segment: Segment) -> Bool[np.ndarray, "*batch height width"]:
    """Decodes `segment` to a mask of the frame's size, by bilinear interpolation on the host."""
    logits, region, frame_size = map(np.asarray, segment)
    if logits.ndim > 2:
        return np.stack([pasted(Segment(*item)) for item in zip(logits, region, frame_size, strict=True)])
    mask = np.zeros(frame_size.astype(int)[::-1], bool)
    area, upsampled = _upsample_logits(logits, region, frame_size)
    mask[area] = upsampled > 0
    return mask


def shown(found: Mapping[int, _HasSegment]) -> dict[int, Segment]:
    """Returns the segments of the estimates in `found` that have one and are not lost, by id."""
    return {id: item.segment for id, item in found.items() if item.segment is not None and not item.lost}


def labelled(
    segments: Mapping[int, Segment], shape: tuple[int, ...]
) -> tuple[Int[np.ndarray, "height width"], dict[int, Area]]:
    """Merges `segments` into a label map of the frame's `shape`: id + 1 for a target, and 0 elsewhere.

    Also returns an area that contains each target's pixels. Where masks overlap, the higher logit wins, and
    then the lower id. A box's confidence cannot tell which of two targets is in front.
    """
    labels, max_logits, areas = np.zeros(shape[:2], np.int32), np.zeros(shape[:2], np.float32), {}
    for id in sorted(segments):
        logits, region, frame_size = map(np.asarray, segments[id])
        # Simplified, so that the result is the same after `pack` and `unpack`.
        area, upsampled = _upsample_logits(_simplify_logits(logits), region, frame_size)
        is_highest, areas[id] = upsampled > max_logits[area], area
        np.copyto(labels[area], id + 1, where=is_highest)
        np.copyto(max_logits[area], upsampled, where=is_highest)
    return labels, areas


def pack(segment: Segment) -> bytes:
    """Compresses `segment` without changing its decoded mask."""
    logits, region, frame_size = map(np.asarray, segment)
    return zlib.compress(np.r_[region, frame_size, _simplify_logits(logits).ravel()].astype("<f4").tobytes())


def unpack(packed: bytes) -> Segment:
    """Decompresses the result of `pack`. Logits away from the mask's boundary are coarser."""
    region, frame_size, logits = np.split(np.frombuffer(zlib.decompress(packed), "<f4").copy(), [4, 6])
    return Segment._make([logits.reshape(math.isqrt(len(logits)), -1), region, frame_size])


def _simplify_logits(logits: np.ndarray) -> np.ndarray:
    """Keeps the logits next to the boundary. Others are rounded up inside it, and set to -1 outside."""
    is_positive, size = logits > 0, len(logits)
    padded, is_boundary = np.pad(is_positive, 1, "edge"), np.zeros_like(is_positive)
    for row, column in np.ndindex(3, 3):
        is_boundary |= padded[row : row + size, column : column + size] != is_positive
    return np.where(is_boundary, logits, np.where(is_positive, np.ceil(logits), -1))


def _upsample_logits(
    logits: np.ndarray, region: np.ndarray, frame_size: np.ndarray
) -> tuple[Area, np.ndarray]:
    """Returns an area of the frame that contains the whole mask, and the interpolated logits there."""
    empty_result = np.s_[:0, :0], np.zeros((0, 0), np.float32)
    cells = np.argwhere(logits.T > 0)
    if not len(cells) or not np.isfinite(region).all():
        return empty_result
    # The pixels whose centers are in the region and within one cell of a positive logit.
    fractions = np.clip([cells.min(axis=0) - 1, cells.max(axis=0) + 2], 0, len(logits)) / len(logits)
    low, high = np.ceil(region[:2] + fractions * region[2:] - 0.5).clip(0, frame_size).astype(int)
    if not (high > low).all():
        return empty_result
    scale = len(logits) / region[2:]
    left, top = (low - region[:2]) * scale
    # Padded, since half of a pixel may lie outside the grid.
    border = int(scale.max()) + 1
    grid = Image.fromarray(np.pad(logits.astype(np.float32), border, "edge"))
    affine = scale[0], 0, left + border, 0, scale[1], top + border
    upsampled = grid.transform(tuple(high - low), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    return np.s_[low[1] : high[1], low[0] : high[0]], np.asarray(upsampled)
