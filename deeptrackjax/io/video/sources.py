"""Opening an input by name, and reading any source with prefetching, within a range or backward."""

import bisect
import collections
import contextlib
import itertools
import math
import re
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.io.video import images, stream_names, streams
from deeptrackjax.io.video.frames import (
    DEFAULT_FRAME_RATE,
    TIME_TOLERANCE,
    Frame,
    MessageCallback,
    Source,
    emit_warning,
    has_reached,
)

CAMERA_PATTERN = r"(?:/dev/video)?(\d+)|camera:(.+)"
PREFETCH_FRAME_COUNT = 3
MAX_BACKWARD_BUFFER_BYTES = 2**28

Item = TypeVar("Item")


class IterableSource(Source):
    """A source over a caller's own images. Only the first `buffered_count` can be read more than once."""

    def __init__(
        self, iterable: Iterable[inputs.FrameLike], frame_rate: float | None, buffered_count: int = 0
    ) -> None:
        self.frame_rate, self.is_rate_assumed = frame_rate or DEFAULT_FRAME_RATE, not frame_rate
        self.frame_count: int | None = None
        self._iterator = iter(iterable)
        self._buffer: list[inputs.FrameLike] = [
            # An iterator's images are copied, because it may reuse one array for every frame.
            np.array(inputs.validate_frame(image)) if self._iterator is iterable else image
            for image in itertools.islice(self._iterator, buffered_count)
        ]

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        """Yields the frames, beginning with frame number `start`."""
        for number, image in enumerate(itertools.chain(self._buffer[start:], self._iterator), start):
            yield Frame(number, number / self.frame_rate, cast(ArrayLike, image))


def open_source(
    name: str,
    frame_rate: float | None = None,
    channel: int | None = None,
    z_slice: int | None = None,
    notify: MessageCallback = emit_warning,
) -> Source:
    """Opens an input as a source of frames.

    Args:
        name: A directory of images, an image, a video file, a camera (0, camera:0 or /dev/video0), or a
            stream: "-" for standard input, a named pipe or a URL.
        frame_rate: Frames per second, for images, or for a video that has no timestamps.
        channel: The channel to read from a TIFF that has several.
        z_slice: The Z slice to read from a TIFF that has several.
        notify: Receives a message for each interval that is missing from a damaged video.
    """
    name = stream_names.normalize_name(name)
    path, is_stream = Path(name), stream_names.is_stream(name)
    camera_match = re.fullmatch(CAMERA_PATTERN, name)
    if camera_match and path.exists() and not path.is_char_device():
        camera_match = None
    image_paths = [] if camera_match or is_stream else _find_image_paths(name)
    is_tiff = bool(image_paths) and image_paths[0].suffix.lower() in images.TIFF_SUFFIXES
    if (channel is not None or z_slice is not None) and not is_tiff:
        raise InputError(f"--channel and --slice select a plane within a TIFF, but {name} is not a TIFF")
    if image_paths:
        return images.ImageSequence(image_paths, frame_rate, channel, z_slice)
    if is_stream:
        return streams.Stream(name, frame_rate, notify)
    from deeptrackjax.io.video import live_video, video_files  # Image sequences must work without PyAV.

    if camera_match:
        return live_video.Camera(camera_match[1] or camera_match[2], notify)
    return video_files.VideoFile(path, frame_rate, notify)


def _find_image_paths(name: str) -> list[Path]:
    """Returns the images that the file or directory `name` refers to, or an empty list for a video."""
    path = Path(name)
    if name and path.is_dir():
        # A dataset's sequence keeps its frames in a subdirectory, and may have a cover image beside it.
        directories = filter(Path.is_dir, [path, *map(path.joinpath, images.FRAME_SUBDIRECTORIES)])
        if not (paths := max(map(images.list_frame_files, directories), key=len)):
            raise InputError(f"{path} contains no images ({', '.join(images.IMAGE_SUFFIXES)})")
        return paths
    if not path.is_file():
        raise InputError(f"{name}: no such file or directory")
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty")
    return [path] if path.suffix.lower() in images.IMAGE_SUFFIXES else []


def check_replayable(source: Source) -> None:
    """Raises `InputError` if `source` cannot yield the frames of a saved track again."""
    if source.is_live:
        raise InputError("a camera or a stream cannot replay the frames of a saved track: give a recording")


def describe_assumed_rate(frame_rate: float) -> str:
    """Returns the message that times assume `frame_rate`."""
    return f"the input states no frame rate, so times assume {frame_rate:.4g} fps: --fps sets another"


def describe_rate(source: Source) -> str | None:
    """Returns a message if the times of `source` are assumed or not real time. Read a frame first."""
    if source.is_rate_assumed:
        return describe_assumed_rate(source.frame_rate)
    if source.capture_rate:
        return (
            f"the input was recorded at {source.capture_rate:g} fps: the track has the times of its playback "
            f"at {source.frame_rate:.4g} fps, which measure converts to real time"
        )
    return None


def read_ahead(source: Source, start: int) -> Generator[Frame, None, None]:
    """Yields the frames of `source` from number `start`, with `prefetch_frames` where that applies."""
    # A caller's iterator stays on its own thread, and a stream already has one.
    frames = source.read_frames(start)
    return frames if isinstance(source, IterableSource | streams.Stream) else prefetch_frames(frames)


def prefetch_frames(frames: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Yields `frames` unchanged, while a background thread decodes the next few."""
    with contextlib.closing(frames), ThreadPoolExecutor(1) as executor:
        futures = collections.deque(executor.submit(next, frames, None) for _ in range(PREFETCH_FRAME_COUNT))
        while (frame := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, frames, None))
            yield frame


def take_until(frames: Generator[Frame, None, None], end_number: float, end_time: float) -> Iterator[Frame]:
    """Yields `frames` up to frame `end_number` or `end_time` seconds, inclusive. Either may be infinite."""
    with contextlib.closing(frames):
        for frame in frames:
            if frame.number > end_number or frame.time > end_time + TIME_TOLERANCE:
                return
            yield frame
            if frame.number == end_number:
                return


def read_frame(source: Source, number: int) -> Frame:
    """Returns frame `number` of `source`, or raises `InputError` if it does not exist.

    A stream discards the frames before it.
    """
    frame = _find_frame(source, number, math.inf)
    if frame is None:
        raise InputError(f"there is no frame {number}: the input ends before it")
    _check_frame_number(frame, number)
    return frame


def read_backward(source: Source, first_number: int, last_number: int) -> Iterator[Frame]:
    """Yields the frames of `source` from `last_number` down to `first_number`, inclusive.

    They are decoded forward in chunks of at most `MAX_BACKWARD_BUFFER_BYTES`, and each chunk is reversed.
    """
    if source.is_live:
        raise InputError("a camera or a stream can be read only once, so it cannot be tracked backward")
    frame = read_frame(source, last_number)
    yield frame
    chunk_length = max(MAX_BACKWARD_BUFFER_BYTES // math.prod(np.shape(frame.image)), 1)
    for stop in range(last_number, first_number, -chunk_length):
        start = max(stop - chunk_length, first_number)
        yield from reversed(list(take_until(source.read_frames(start), stop - 1, math.inf)))


def require_frames(frames: Iterable[Frame], numbers: Iterable[int], direction: int = 1) -> Iterator[Frame]:
    """Yields `frames`, and raises `InputError` where they skip one of the frame `numbers`.

    `direction` is 1 if the frames are in forward order, and -1 if they are in backward order.
    """
    pending_numbers = sorted(set(numbers), reverse=direction > 0)
    for frame in frames:
        if pending_numbers and direction * pending_numbers[-1] <= direction * frame.number:
            _check_frame_number(frame, pending_numbers.pop())
        yield frame


def find_frame_number(source: Source, time: float) -> int:
    """Returns the number of the first frame of `source` at or after `time` seconds.

    A stream discards the frames before it.
    """
    if (frame := _find_frame(source, math.inf, time)) is None:
        raise InputError(f"there is no frame at {time:g} s: the input ends before it")
    return frame.number


def find_frame_numbers(source: Source, times: list[float]) -> list[int]:
    """Returns `find_frame_number` for each of `times`, in two passes over `source`."""
    if isinstance(source, streams.Stream):
        raise InputError(f"{source.name} can be read only once: give each box a frame number, not a time")
    last_number = find_frame_number(source, max(times))
    timeline = [
        (frame.time, frame.number) for frame in take_until(source.read_frames(), last_number, math.inf)
    ]
    return [timeline[bisect.bisect_left(timeline, (time - TIME_TOLERANCE,))][1] for time in times]


def has_frame_after(source: Source, number: int) -> bool:
    """Returns whether `source` has a frame after frame `number`, even one that cannot be decoded."""
    try:
        return source.is_live or next(source.read_frames(number + 1), None) is not None
    except InputError:
        return True


def _find_frame(source: Source, number: float, time: float) -> Frame | None:
    """Returns the first frame at or after frame `number` or `time` seconds. One of them is infinite."""
    if isinstance(source, streams.Stream):
        return source.skip_to(number, time)
    frames = source.read_frames(int(number) if math.isfinite(number) else 0)
    return next((frame for frame in frames if has_reached(frame, number, time)), None)


def _check_frame_number(frame: Frame, expected_number: int) -> None:
    if frame.number != expected_number:
        raise InputError(f"frame {expected_number} is lost to damage: the next one is frame {frame.number}")
