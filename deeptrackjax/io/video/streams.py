"""Inputs that can be read only once: standard input, a named pipe and a URL."""

import contextlib
import math
import os
import queue
import threading
import weakref
from collections.abc import Generator

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE, Frame, MessageCallback, Source, has_reached

TIMEOUT_VARIABLE = "DEEPTRACKJAX_STREAM_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 30.0
POLL_SECONDS = 0.1
CLOSE_TIMEOUT_SECONDS = 0.5
QUEUED_FRAME_COUNT = 8


class Stream(Source):
    """A source that is read once. It is opened only when its first frame is requested.

    FFmpeg's reads cannot be interrupted, so they run on a daemon thread that a timeout or Ctrl-C abandons.

    Args:
        name: A name for which `stream_names.is_stream` holds.
        frame_rate: As for `VideoFile`.
        notify: As for `VideoFile`.
    """

    is_live = True

    def __init__(self, name: str, frame_rate: float | None, notify: MessageCallback) -> None:
        from deeptrackjax.io.video import live_video  # Image sequences must work without PyAV.

        self.name, self.frame_rate, self.frame_count = name, frame_rate or DEFAULT_FRAME_RATE, None
        self._timeout = _read_timeout()
        # FFmpeg's own timeout is longer, since it only has to end an abandoned thread.
        self.video = live_video.StreamVideo(name, 2 * self._timeout, frame_rate, notify)
        self._queue: queue.Queue[Frame | Exception | None] = queue.Queue(QUEUED_FRAME_COUNT)
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=_enqueue_frames, args=(self.video, self._queue, self._closed), daemon=True
        )
        self._current_frame: Frame | None = None
        weakref.finalize(self, self._closed.set)

    def skip_to(self, number: float, time: float) -> Frame | None:
        """Discards the frames before frame `number` or `time` seconds. Returns the next, and keeps it."""
        if self._closed.is_set():
            raise InputError(f"{self.name} is a stream, which can be read only once: save it to a file first")
        frame = self._current_frame or self._receive_frame()
        while frame and not has_reached(frame, number, time):
            frame = self._receive_frame()
        self._current_frame = frame
        return frame

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        """Yields the frames from frame number `start`, and then closes the stream."""
        try:
            frame = self.skip_to(start, math.inf)
            while frame:
                yield frame
                frame = self._receive_frame()
        finally:
            self._closed.set()
            if self._thread.is_alive():  # It must not be decoding when the interpreter exits.
                self._thread.join(CLOSE_TIMEOUT_SECONDS)

    def _receive_frame(self) -> Frame | None:
        """Waits for the next frame, and returns None at the end of the stream."""
        if self._thread.ident is None:
            self._thread.start()
        # Polls are counted, so that the time for which the process was suspended does not count.
        for _ in range(math.ceil(self._timeout / POLL_SECONDS)):
            try:
                item = self._queue.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self.stop_requested and self.stop_requested.is_set():
                    raise KeyboardInterrupt from None
                continue
            if isinstance(item, Exception):
                raise item
            self.frame_rate, self.is_rate_assumed = self.video.frame_rate, self.video.is_rate_assumed
            self.capture_rate, self.pixel_aspect = self.video.capture_rate, self.video.pixel_aspect
            return item
        raise InputError(
            f"{self.name} timed out: no frame arrived for {self._timeout:g} s (see {TIMEOUT_VARIABLE})"
        )


def _enqueue_frames(video: Source, items: queue.Queue, closed: threading.Event) -> None:
    """Puts the frames of `video` in `items`, and then None or the error, unless `closed` is set first."""

    def put_item(item: Frame | Exception | None) -> bool:
        while not closed.is_set():
            with contextlib.suppress(queue.Full):
                items.put(item, timeout=POLL_SECONDS)
                return True
        return False

    try:
        with contextlib.closing(video.read_frames()) as frames:
            if all(map(put_item, frames)):
                put_item(None)
    except Exception as error:
        put_item(error)


def _read_timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or DEFAULT_TIMEOUT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1e9:
            return float(text)
    raise InputError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}")
