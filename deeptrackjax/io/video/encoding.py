"""Encoding a video with the size, timestamps, colors and audio of the input."""

import contextlib
import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.video import audio, color_conversion
from deeptrackjax.io.video.drawing import Canvas
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE, Source
from deeptrackjax.io.video.images import ImageSequence
from deeptrackjax.io.video.streams import Stream
from deeptrackjax.io.video.video_files import StreamProperties, VideoFile

# At least the quality of veryfast at CRF 20, in little over half the time, for a file 40% larger.
H264 = ("libx264", {"preset": "superfast", "crf": "18", "x264-params": "mbtree=1:rc-lookahead=10"})
CODECS = {  # The encoder and its options, by file suffix.
    ".mp4": H264,
    ".mov": H264,
    ".mkv": H264,
    ".avi": ("libx264", {**H264[1], "bf": "0"}),  # AVI cannot store the pts of B-frames.
    ".webm": ("libvpx-vp9", {"deadline": "realtime", "cpu-used": "8", "crf": "30", "b": "0"}),
    ".gif": ("gif", {}),
}
TIME_BASE = Fraction(1, 90000)
MIN_FRAME_RATE = Fraction(1, 1001)
BT601_TAG = 6  # AVCOL_SPC_SMPTE170M.

# Images at a rate outside this range, such as a time-lapse, are played at the default rate.
MIN_IMAGE_RATE, MAX_IMAGE_RATE = 1.0, 240.0


def get_playback_rate(source: Source) -> float:
    """Returns the frames per second at which a render of `source` plays."""
    is_playable = MIN_IMAGE_RATE <= source.frame_rate <= MAX_IMAGE_RATE
    return source.frame_rate if is_playable or not isinstance(source, ImageSequence) else DEFAULT_FRAME_RATE


def check_suffix(path: Path) -> None:
    """Raises `InputError` unless the suffix of `path` is that of a supported output format."""
    if path.suffix.lower() not in CODECS:
        raise InputError(f"cannot write {path}: a video's name must end in {', '.join(CODECS)}")


def probe_encoder(
    path: Path, pixels: np.ndarray, time: float, frame_rate: float, original: Source | None
) -> None:
    """Encodes one frame into memory, so that an encoder error is raised before any file is overwritten.

    `pixels` and `time` are those of the first frame. The other arguments are those of `VideoWriter`.
    """
    buffer = io.BytesIO()
    buffer.name = path.name  # FFmpeg infers the format from it.
    writer = VideoWriter(path, pixels.shape, frame_rate, original, buffer, include_audio=False)
    with contextlib.closing(writer):
        writer.write_frame(pixels, time)


class VideoWriter:
    """Encodes RGB frames at given times. After `close` the file is playable, however few frames it has.

    Args:
        path: The output file, whose suffix selects the format.
        shape: The frames' height and width, optionally followed by their channel count.
        frame_rate: Nominal frames per second.
        original: The input. A video's audio, pixel aspect ratio and color metadata are carried over, and
            images are played evenly at `get_playback_rate`.
        destination: A buffer or temporary file to write in place of `path`.
        include_audio: Whether to carry over the audio of `original`.
    """

    def __init__(
        self,
        path: Path,
        shape: tuple[int, ...],
        frame_rate: float,
        original: Source | None = None,
        destination: io.BytesIO | Path | None = None,
        include_audio: bool = True,
    ) -> None:
        check_suffix(path)
        self._path, self._has_failed = path, False
        self._reformatter, self._colorspace = VideoReformatter(), Colorspace.ITU601
        self._is_evenly_timed = isinstance(original, ImageSequence)  # A time-lapse can have long pauses.
        frame_rate = get_playback_rate(original) if original and self._is_evenly_timed else frame_rate
        self._frame_duration, self._last_pts = 1 / frame_rate, -1
        self._start_time = self._last_time = self._end_time = 0.0  # Seconds of the input.
        self._audio: audio.AudioWriter | None = None
        self._resources = contextlib.ExitStack()
        video = original.video if isinstance(original, Stream) else original
        with self._wrap_errors():
            self._container = av.open(
                destination if isinstance(destination, io.BytesIO) else f"file:{destination or path}", "w"
            )
            self._add_video_stream(shape, max(Fraction(frame_rate).limit_denominator(1001), MIN_FRAME_RATE))
            if isinstance(video, VideoFile) and path.suffix.lower() != ".gif":
                if video.stream_properties:
                    self._copy_stream_properties(video.stream_properties)
                if include_audio and (audio_input := self._resources.enter_context(video.open_audio())):
                    self._audio = audio.AudioWriter(audio_input, video.timestamp_offsets, self._container)

    def write_frame(self, image: np.ndarray | Canvas, time: float) -> None:
        """Encodes `image` at `time` seconds of the input, with the audio that plays until then."""
        duration = self._frame_duration
        if self._last_pts < 0:
            self._start_time = time
        elif self._is_evenly_timed:
            time = self._last_time + duration
        else:  # At a variable rate, the nominal duration of the last frame could reach far past the range.
            duration = min(duration, time - self._last_time)
        self._last_time, self._end_time = time, time + duration
        with self._wrap_errors():
            frame = self._convert_image(image)
            self._last_pts = max(round((time - self._start_time) / self._time_base), self._last_pts + 1)
            frame.pts, frame.time_base = self._last_pts, self._time_base
            self._mux_packets(self._stream.encode(frame))
            if self._audio:
                self._audio.write_range(self._start_time, time)

    def close(self) -> None:
        """Writes the last frame's audio, flushes the encoders and closes the file."""
        try:
            if not self._has_failed:  # FFmpeg crashes if it receives more packets after a failed write.
                with self._wrap_errors():
                    self._mux_packets(self._stream.encode())
                    if self._audio:
                        self._audio.write_range(self._start_time, self._end_time)
                        self._audio.flush_encoder()
                    self._container.close()
        finally:
            self._resources.close()
            with contextlib.suppress(av.FFmpegError):
                self._container.close()

    def _add_video_stream(self, shape: tuple[int, ...], frame_rate: Fraction) -> None:
        suffix = self._path.suffix.lower()
        codec, options = CODECS[suffix]
        self._stream = cast(av.VideoStream, self._container.add_stream(codec, frame_rate, options))
        encoder = self._stream.codec_context
        encoder.height, encoder.width = shape[:2]
        encoder.thread_type = "FRAME"  # PyAV's default, slice threading, idles cores and compresses worse.
        self._time_base = 1 / frame_rate if suffix == ".avi" else TIME_BASE
        self._stream.time_base = encoder.time_base = self._time_base
        if codec == "gif":
            encoder.pix_fmt = "rgb8"
        else:
            # 4:2:0, which most players require, needs an even width and height.
            encoder.pix_fmt = "yuv444p" if shape[0] % 2 or shape[1] % 2 else "yuv420p"
            encoder.colorspace = BT601_TAG  # Without a tag, players would assume BT.709 for HD.

    def _copy_stream_properties(self, properties: StreamProperties) -> None:
        encoder = self._stream.codec_context
        # The RGB frames keep the original's primaries and transfer function, which HDR playback needs.
        encoder.color_primaries, encoder.color_trc = properties.color_primaries, properties.color_trc
        if properties.colorspace in color_conversion.COLORSPACES_BY_TAG:
            encoder.colorspace = properties.colorspace
            self._colorspace = color_conversion.COLORSPACES_BY_TAG[properties.colorspace]
        if properties.pixel_aspect:
            encoder.sample_aspect_ratio = properties.pixel_aspect

    def _convert_image(self, image: np.ndarray | Canvas) -> av.VideoFrame:
        pixel_format = self._stream.codec_context.pix_fmt
        if (
            isinstance(image, Canvas)
            and pixel_format == "yuv420p"
            and (frame := color_conversion.composite_yuv420(image, self._colorspace))
        ):
            return frame
        rgb = av.VideoFrame.from_numpy_buffer(np.asarray(image), format="rgb24")
        return self._reformatter.reformat(
            rgb, format=pixel_format, dst_colorspace=self._colorspace, threads=1
        )

    def _mux_packets(self, packets: list[av.Packet]) -> None:
        for packet in packets:
            # Without this, the last frame would have no duration.
            packet.duration = max(round(self._frame_duration / self._time_base), 1)
            self._container.mux(packet)

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, ValueError) as error:  # PyAV's own checks raise ValueError.
            self._has_failed = True
            raise InputError(f"cannot write {self._path}: {getattr(error, 'strerror', error)}") from error
