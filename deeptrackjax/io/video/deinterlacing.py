"""Deinterlacing with FFmpeg's yadif, so that trackers and renders receive only progressive frames."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import av
import av.filter

from deeptrackjax.core.errors import InputError

MIN_FRAME_SIZE = 16  # Pixels. yadif rejects a tiny chroma plane.
PARITIES = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # By AVFieldOrder, as FFmpeg writes it.
SELF_DESCRIBING_CODECS = ("h264", "mpeg2video")  # Their streams can mix progressive and interlaced frames.

Key = TypeVar("Key")
KeyedFrames = Iterator[tuple[Key, av.VideoFrame]]


def get_declared_parity(decoder: av.VideoCodecContext) -> str | None:
    """Returns the field order that a container states for a codec which may not flag its frames."""
    return None if decoder.name in SELF_DESCRIBING_CODECS else PARITIES.get(decoder.field_order)


def deinterlace_frames(
    frames: KeyedFrames[Key], get_parity: Callable[[av.VideoFrame], str | None]
) -> KeyedFrames[Key]:
    """Yields `frames` with their keys. An interlaced one becomes the image at the time of its first field.

    `get_parity` returns "tff", "bff", "auto" for the frame's own flag, or None for a progressive frame.
    """

    def get_layout(item: tuple[Key, av.VideoFrame]) -> tuple[str, int, int, str] | None:
        frame, parity = item[1], get_parity(item[1])
        if parity and min(frame.width, frame.height) >= MIN_FRAME_SIZE:
            return parity, frame.width, frame.height, frame.format.name
        return None

    for layout, group in itertools.groupby(frames, get_layout):
        yield from _filter_frames(group, layout[0]) if layout else group  # noqa: B031


def _filter_frames(frames: KeyedFrames[Key], parity: str) -> KeyedFrames[Key]:
    """Deinterlaces frames of one size and format. The filter's output lags by one frame."""
    first = next(frames)
    graph, pending_keys = _make_graph(first[1], parity), collections.deque[Key]()

    def push_frame(frame: av.VideoFrame | None) -> KeyedFrames[Key]:
        graph.vpush(frame)
        with contextlib.suppress(av.BlockingIOError, av.EOFError):
            while output := graph.vpull():
                yield pending_keys.popleft(), output

    try:
        for key, frame in itertools.chain([first], frames):
            pending_keys.append(key)
            yield from push_frame(frame)
    except InputError:  # The last frame of a truncated video is still in the filter.
        yield from push_frame(None)
        raise
    yield from push_frame(None)


def _make_graph(frame: av.VideoFrame, parity: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    buffer_options = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/90000"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )
    # Not bwdif, which adds detail from the adjacent frames, where a target may be blurred or cut away.
    yadif = graph.add("yadif", f"parity={parity}")
    graph.link_nodes(graph.add("buffer", buffer_options), yadif, graph.add("buffersink"))
    graph.configure()
    return graph
