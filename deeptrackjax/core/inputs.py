"""Validates the frames, boxes and numbers that callers pass. Importing this module does not import JAX."""

import abc
import math
from typing import TYPE_CHECKING, Union

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike

from deeptrackjax.core.errors import InputError

if TYPE_CHECKING:
    import jax

MAX_FRAME_PIXELS = 2**27  # 16K video has 133 million.
MAX_BOX_TO_FRAME_RATIO = 4
MAX_TARGETS = 1000
MIN_FRACTION_INSIDE = 0.25  # Below it, a box that could be two corners is rejected.


class LazyFrame(abc.ABC):
    """An RGB frame that is converted on demand: in part by slicing, or whole by `np.asarray`."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def __getitem__(self, area: tuple[slice, slice]) -> np.ndarray: ...

    @abc.abstractmethod
    def __array__(self) -> np.ndarray: ...

    @abc.abstractmethod
    def get_luma(self) -> np.ndarray:
        """Returns the luma as uint8 `[H, W]` in the video's own range, which needs no conversion."""


Pixels = Union[np.ndarray, "jax.Array", LazyFrame]  # uint8 [H, W, 1 or 3]
FrameLike = ArrayLike | PIL.Image.Image | LazyFrame  # What `validate_frame` accepts.


def validate_frame(frame: object) -> Pixels:
    """Returns `frame` as uint8 `[H, W, 1 or 3]`. Other dtypes are rejected, since their range is unknown."""
    import jax

    if isinstance(frame, LazyFrame):
        return frame
    if isinstance(frame, PIL.Image.Image) and frame.mode not in ("RGB", "L"):  # A palette image, say.
        frame = frame.convert("RGB")
    pixels = frame if isinstance(frame, jax.Array) else np.asarray(frame)
    if pixels.dtype != np.uint8:
        raise InputError(f"a frame must be uint8, not {pixels.dtype}: scale it to 0..255 and convert it")
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or pixels.size == 0:
        raise InputError(f"a frame must have shape [H, W, 3] or [H, W], not {list(shape)}")
    check_frame_size(shape[1], shape[0])
    return pixels[..., :3]


def copy_to_device(frame: Pixels) -> "jax.Array":
    """Returns a validated frame as a JAX array."""
    import jax

    return frame if isinstance(frame, jax.Array) else jax.device_put(np.asarray(frame))


def check_positive(**values: float | None) -> None:
    """Raises `InputError` for any keyword argument that is neither None nor a finite number above 0."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be a number above 0, not {value:g}")


def check_frame_size(width: int, height: int) -> None:
    """Raises `InputError` if `width` by `height` exceeds `MAX_FRAME_PIXELS`."""
    if width * height > MAX_FRAME_PIXELS:
        raise InputError(f"a frame of {width}x{height} is past the limit of {MAX_FRAME_PIXELS:,} pixels")


def check_same_size(frame: Pixels, size: tuple[int, ...] | None, name: str) -> tuple[int, ...]:
    """Returns the height and width of `frame`, which must equal `size` unless that is None.

    `name` identifies the frame in the error message.
    """
    height, width = frame.shape[:2]
    if size is not None and size != (height, width):
        raise InputError(f"{name} is {width}x{height}, but the frames before it are {size[1]}x{size[0]}")
    return height, width


def check_target_count(count: int) -> None:
    """Raises `InputError` if `count` exceeds `MAX_TARGETS`."""
    if count > MAX_TARGETS:
        raise InputError(f"{count} targets are past the limit of {MAX_TARGETS}")


def validate_box(box: object, frame_shape: tuple[int, ...]) -> "np.ndarray | jax.Array":
    """Returns `box` as float32. Unless it is a tracer, its values are checked against `frame_shape`."""
    import jax

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(box)):
        return jax.numpy.asarray(box, np.float32).reshape(4)
    values = _convert_numbers(box, 4, "a box must be four numbers x,y,w,h")
    x, y, w, h = values.tolist()
    height, width = frame_shape[:2]
    description = f"the box {x:g},{y:g},{w:g},{h:g}"
    if not np.isfinite(values).all():
        raise InputError(f"{description} must be finite")
    if w <= 0 or h <= 0:
        raise InputError(f"{description} has no area: its width and height must be above 0")
    fraction_inside = (min(x + w, width) - max(x, 0)) * (min(y + h, height) - max(y, 0)) / (w * h)
    if x >= width or y >= height or x + w <= 0 or y + h <= 0:
        problem = "lies wholly outside"
    elif fraction_inside < MIN_FRACTION_INSIDE and 0 <= x < w <= width and 0 <= y < h <= height:
        problem = "lies almost wholly outside"
    elif max(w, h) > MAX_BOX_TO_FRAME_RATIO * max(width, height):
        problem = "is far larger than"
    elif max(w, h) <= 1:
        raise InputError(f"{description} is at most one pixel: give pixels, not fractions of the frame")
    else:
        return values
    hint = f"; if these are two corners, give {x:g},{y:g},{w - x:g},{h - y:g}" if w > x and h > y else ""
    raise InputError(f"{description} (x,y,w,h) {problem} the {width}x{height} frame{hint}")


def validate_point(point: object, frame_shape: tuple[int, ...]) -> np.ndarray:
    """Returns `point` as float32. It must lie inside a frame of `frame_shape`."""
    values = _convert_numbers(point, 2, "a point must be two numbers x,y")
    (x, y), (height, width) = values.tolist(), frame_shape[:2]
    if not (0 <= x <= width and 0 <= y <= height):
        raise InputError(f"the point {x:g},{y:g} lies outside the {width}x{height} frame")
    return values


def _convert_numbers(value: object, count: int, requirement: str) -> np.ndarray:
    try:
        values = np.asarray(value, np.float32)
    except (TypeError, ValueError):
        values = np.empty(0, np.float32)
    if values.shape != (count,):
        raise InputError(f"{requirement}, not {' '.join(repr(value).split())}")
    return values
