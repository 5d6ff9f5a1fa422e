"""The frame type, and the interface that every source of frames implements."""

import threading
import warnings
from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from deeptrackjax.core.inputs import LazyFrame

DEFAULT_FRAME_RATE = 30.0  # Frames per second, for an input that declares none.
MAX_TIME_ROUNDING_ERROR = 0.0051  # Seconds. A spreadsheet may round a track's times to two decimals.
TIME_TOLERANCE = 1e-3  # Seconds. Many containers store timestamps to the millisecond.

Size = tuple[int, int]  # Width and height.
MessageCallback = Callable[[str], None]  # Receives a one-line message about a problem that is not fatal.


class Frame(NamedTuple):
    """One image of a source, with its frame number and time."""

    number: int  # Increases by 1, except across frames that are lost to damage.
    time: float  # Seconds.
    image: ArrayLike  # uint8 [H, W, 3] or [H, W] in display orientation, or a `LazyFrame` of that.

    @property
    def pixels(self) -> np.ndarray:
        """The whole image as an array."""
        return np.asarray(self.image)

    def get_size(self) -> Size:
        """Returns the image's width and height."""
        height, width = np.shape(self.image)[:2]
        return width, height

    @property
    def luma_or_pixels(self) -> np.ndarray:
        """`pixels`, or only the luma where that saves a conversion, for analyses that ignore color."""
        return self.image.get_luma() if isinstance(self.image, LazyFrame) else self.pixels


class Source(Protocol):
    """A video file, camera, image sequence or anything else that yields numbered frames in order."""

    frame_rate: float  # Nominal frames per second.
    frame_count: int | None  # The number of frames, if the source declares it.
    is_live: bool = False  # True for a camera or a stream, whose frames cannot be read twice.
    is_rate_assumed: bool = False  # Whether neither the input nor the user gave the frames' times.
    capture_rate: float | None = None  # Recorded frames per second, if playback differs, as in slow motion.
    pixel_aspect: float = 1.0  # A displayed pixel's width over its height. It is set by reading a frame.
    stop_requested: threading.Event | None = (
        None  # Once it is set, a stalled stream raises KeyboardInterrupt.
    )

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        """Yields the frames, beginning with frame number `start`."""


class Orientation(NamedTuple):
    """One of the eight transforms from stored to displayed pixels: an optional transpose, then flips."""

    transpose: bool = False
    row_step: int = 1  # -1 flips vertically.
    column_step: int = 1  # -1 flips horizontally.

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """Returns a view of the stored `pixels` in display orientation."""
        return (pixels.swapaxes(0, 1) if self.transpose else pixels)[:: self.row_step, :: self.column_step]


def has_reached(frame: Frame, number: float, time: float) -> bool:
    """Returns whether `frame` is at or after frame `number` or `time` seconds. Either may be infinite."""
    return frame.number >= number or frame.time >= time - TIME_TOLERANCE


def copy_as_rgb(pixels: np.ndarray) -> np.ndarray:
    """Returns a writable, contiguous `[H, W, 3]` copy of grayscale or RGB `pixels`."""
    return np.array(np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)), order="C")


def emit_warning(message: str) -> None:
    """Emits `message` as a Python warning. This is the library's default `MessageCallback`."""
    warnings.warn(message, stacklevel=2)
