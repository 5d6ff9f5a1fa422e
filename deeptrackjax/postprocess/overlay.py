"""The boxes and trail effects, which draw a saved track on its video."""

import bisect
import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from deeptrackjax.io.annotations import track_table
from deeptrackjax.io.video import drawing
from deeptrackjax.io.video.drawing import Canvas, Effect
from deeptrackjax.io.video.frames import Frame, Size


class _DrawableBox(NamedTuple):
    """The fields of an `Estimate` that are drawn. Importing `Estimate` would import JAX."""

    box: np.ndarray
    confidence: float
    lost: bool


def make_overlay(rows: np.ndarray, frame_size: Size, trail_seconds: float = 0) -> Effect:
    """Returns an effect that draws boxes as `track --render` does. A lost target keeps its last box.

    Args:
        rows: Track rows.
        frame_size: The size of the input.
        trail_seconds: The duration of the path that is drawn behind each target.
    """
    line_width = max(min(frame_size) // 300, 2)
    max_coordinate = 8 * max(frame_size)  # Bounds the cost of drawing a huge box.
    targets = []
    for id, target_rows in track_table.group_by_target(rows):
        last_visible = np.maximum.accumulate(np.where(target_rows["lost"], 0, np.arange(len(target_rows))))
        boxes = track_table.get_boxes(target_rows)[last_visible].clip(-max_coordinate, max_coordinate)
        # `searchsorted` would copy a strided column on every call.
        targets.append((id, target_rows, target_rows["frame"].copy(), boxes))

    def draw_overlay(frame: Frame) -> Canvas:
        canvas, drawables = Canvas(frame.image), {}
        for id, target_rows, frame_numbers, boxes in targets:
            index = np.searchsorted(frame_numbers, frame.number, "right") - 1
            if index >= 0 and frame_numbers[index] == frame.number and not math.isnan(boxes[index, 0]):
                row = target_rows[index]
                drawables[id] = _DrawableBox(boxes[index], row["confidence"], row["lost"])
            if trail_seconds:
                start = bisect.bisect_left(target_rows["time"], frame.time - trail_seconds)
                color = drawing.TARGET_COLORS[id % len(drawing.TARGET_COLORS)]
                _draw_trail(canvas, target_rows[start : index + 1], color, line_width)
        return drawing.draw_boxes(canvas, drawables, frame)

    return draw_overlay


def _draw_trail(canvas: Canvas, rows: np.ndarray, color: tuple[int, int, int], line_width: int) -> None:
    """Draws a line through the centers of one target's `rows`, with breaks at lost or missing frames."""
    rows = rows[~rows["lost"]]
    if len(rows) < 2:
        return
    points = track_table.get_centers(rows).clip(0, canvas.shape[1::-1])
    left, top = origin = points.min(axis=0).astype(int) - line_width
    mask = Image.new("1", (points.max(axis=0).astype(int) + line_width + 1 - origin).tolist())
    for polyline in np.split(points - origin, np.flatnonzero(np.diff(rows["frame"]) > 1) + 1):
        ImageDraw.Draw(mask).line(polyline.ravel().tolist(), fill=1, width=line_width)
    canvas.fill_mask(left, top, np.asarray(mask), color)
