"""Decoding cameras and streams, which cannot seek."""

import collections
import contextlib
import os
import sys
from collections.abc import Generator, Iterator

import av
from av.container import InputContainer

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.video import audio, decoding
from deeptrackjax.io.video.frames import Frame, MessageCallback, emit_warning
from deeptrackjax.io.video.stream_names import STANDARD_INPUT, StreamName
from deeptrackjax.io.video.timestamps import FrameTime
from deeptrackjax.io.video.video_files import VideoFile

HTTP_PROTOCOLS = "http,https,httpproxy,tcp,tls,crypto"  # With crypto, HLS segments can be encrypted.
RTSP_PROTOCOLS = "tcp,tls,udp,rtp,srtp"
PROTOCOLS_BY_SCHEME = {  # All that FFmpeg may open for a URL. None of them reads a local file.
    "http": HTTP_PROTOCOLS,
    "https": HTTP_PROTOCOLS,
    "rtsp": RTSP_PROTOCOLS,
    "rtsps": RTSP_PROTOCOLS,
    "rtmp": "rtmp,tcp",
    "rtmps": "rtmps,tcp,tls",
    "rtp": "rtp,udp",
    "tcp": "tcp",
    "udp": "udp",
}
MAX_BUFFERED_AUDIO_PACKETS = 4096  # Over a minute of AAC. Without a render, the oldest are discarded.


class Camera(VideoFile):
    """A live source. `device` is the camera's number or, on Windows, its name."""

    is_live = True

    def __init__(self, device: str, notify: MessageCallback = emit_warning) -> None:
        self._device = device
        super().__init__(f"camera:{device}", notify=notify)

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        """Yields frames as they are captured, with times relative to the first."""
        start_time = None
        for frame in super().read_frames(start):
            start_time = frame.time if start_time is None else start_time
            yield frame._replace(time=frame.time - start_time)

    @contextlib.contextmanager
    def open_audio(self) -> Iterator[None]:
        """Yields None, since no microphone is opened."""
        yield None

    def _open_container(self) -> InputContainer:
        if sys.platform == "darwin":
            return av.open(self._device, "r", format="avfoundation", options={"framerate": "30"})
        if sys.platform == "win32":
            return av.open(f"video={self._device}", "r", format="dshow")
        return av.open(f"/dev/video{self._device}", "r", format="v4l2")


class StreamVideo(VideoFile):
    """The decoder of a `streams.Stream`. Its single call of `read_frames` opens the input.

    Args:
        name: As for `Stream`.
        timeout: The seconds after which FFmpeg abandons a network read.
        frame_rate: As for `VideoFile`.
        notify: As for `VideoFile`.
    """

    is_live = True

    def __init__(self, name: str, timeout: float, frame_rate: float | None, notify: MessageCallback) -> None:
        self._url, self._protocols = _resolve_url(name)
        self._timeout = timeout
        self._audio: audio.AudioInput | None = None
        self._audio_packets = collections.deque[av.Packet](maxlen=MAX_BUFFERED_AUDIO_PACKETS)
        super().__init__(name, frame_rate, notify)

    @contextlib.contextmanager
    def open_audio(self) -> Iterator[audio.AudioInput | None]:
        """Yields the audio that arrives with the frames, or None if there is none."""
        yield self._audio

    def _probe_stream(self) -> None:
        """Does nothing, since that would consume the input."""

    def _open_container(self) -> InputContainer:
        return decoding.open_url(self._url, self._protocols, self._timeout)

    @contextlib.contextmanager
    def _open_decoder(self, use_frame_threads: bool) -> Iterator[decoding.StreamDecoder]:
        with super()._open_decoder(use_frame_threads) as decoder:
            self._read_header(decoder.container, decoder.stream)
            if stream := audio.select_stream(decoder.container):
                self._audio = audio.AudioInput(stream.codec_context, self._pop_audio_packet)
                decoder.packet_queues[stream.index] = self._audio_packets
            yield decoder

    def _pop_audio_packet(self) -> av.Packet | None:
        return self._audio_packets.popleft() if self._audio_packets else None

    def _check_end_of_stream(self, decoder: decoding.StreamDecoder, last: FrameTime | None) -> None:
        if last is None and decoder.container.format.name == decoding.MP4_FORMAT:
            raise InputError(
                f"{self.path} is not seekable, and its MP4 index (moov) does not precede its frames: "
                "save it to a file first, or write it with ffmpeg's -movflags +faststart"
            )
        # These two have no end marker, so FFmpeg reports an error when the server ends the stream.
        has_end_marker = not self._url.startswith("rtmp") and decoder.container.format.name != "mpjpeg"
        if last and decoder.demux_error and not has_end_marker:
            self._notify(f"{self.path} was closed after frame {last.number}: {decoder.demux_error}")
        else:
            super()._check_end_of_stream(decoder, last)


def _resolve_url(name: str) -> tuple[str, str]:
    """Returns FFmpeg's URL for the stream `name`, and the protocols that it may use."""
    if name == STANDARD_INPUT:
        if os.isatty(0):
            raise InputError("standard input is a terminal: pipe a video into it, or give a file's name")
        return "fd:", "fd"
    if not isinstance(name, StreamName):
        return f"file:{name}", "file"
    scheme, _, rest = name.url.partition(":")
    if scheme.lower() not in PROTOCOLS_BY_SCHEME:
        raise InputError(
            f"cannot read {name}: a URL's scheme must be one of {', '.join(PROTOCOLS_BY_SCHEME)}"
        )
    return f"{scheme.lower()}:{rest}", PROTOCOLS_BY_SCHEME[scheme.lower()]
