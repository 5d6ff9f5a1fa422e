"""Video files as sources, with each frame's timestamp and orientation."""

import bisect
import contextlib
import errno
import itertools
import math
import re
from collections.abc import Callable, Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorTrc
from numpy.typing import ArrayLike

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.io.video import audio, color_conversion, decoding, deinterlacing, intensity
from deeptrackjax.io.video.color_conversion import FrameGeometry
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE, Frame, MessageCallback, Source, emit_warning
from deeptrackjax.io.video.timestamps import FrameTime, GapReporter, TimestampMapper

TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would render these text files as video.
HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
MIN_SEEK_POINT_SPACING = 8  # Frames. It matters where every frame is a keyframe.
MAX_SEEK_ATTEMPTS = 3
CAPTURE_RATE_TAG = re.compile(r"capture[._ -]?(fps|frame[._ -]?rate)$", re.I)  # As com.android.capture.fps.
MIN_SPEED_FACTOR = 1.5  # A capture rate that is closer to the playback rate is real time.

TimedFrames = Iterator[tuple[FrameTime, av.VideoFrame]]


class StreamProperties(NamedTuple):
    """The metadata that a player needs to display the pixels in the right shape and colors."""

    pixel_aspect: Fraction | None  # The sample aspect ratio, in display orientation.
    colorspace: int  # This and the next two are FFmpeg's enum values.
    color_primaries: int
    color_trc: int


class _SeekPoint(NamedTuple):
    frame_time: FrameTime
    keyframe: decoding.KeyframePacket


class VideoFile(Source):
    """A source that yields every decodable frame once, as a player would display it.

    Args:
        path: The file.
        frame_rate: Overrides the frame rate of a raw stream. A file with timestamps ignores it.
        notify: Receives one message for each interval that is missing.
    """

    def __init__(
        self, path: Path | str, frame_rate: float | None = None, notify: MessageCallback = emit_warning
    ) -> None:
        self.path, self._explicit_rate, self._notify = path, frame_rate, notify
        self._avi_index: decoding.AviIndex = {}
        # These grow as frames are decoded for the first time.
        self.timestamp_offsets: list[float] = []  # `FrameTime.offset` of each concatenated segment.
        self._seek_points: list[_SeekPoint] = []
        self._max_decoded_number = -1
        self._has_interlaced_frames = False
        self._declared_parity: str | None = None
        # These are set from the first frame.
        self.stream_properties: StreamProperties | None = None
        self._geometry: FrameGeometry | None = None
        self._intensity_range: intensity.IntensityRange | None = None
        self._probe_stream()

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        """Yields the frames, beginning with frame number `start`."""
        frames = deinterlacing.deinterlace_frames(self._decode_with_context(start), self._get_parity)
        for frame_time, frame in frames:
            assert self._geometry
            if frame_time.number < start:
                continue
            if self._intensity_range:
                pixels = color_conversion.convert_to_high_bit_depth(frame, self._geometry)
                image: ArrayLike = self._intensity_range.scale_to_uint8(pixels)
            else:
                image = color_conversion.make_image(frame, self._geometry)
            yield Frame(frame_time.number, frame_time.time, image)

    @contextlib.contextmanager
    def open_audio(self) -> Iterator[audio.AudioInput | None]:
        """Yields the audio, or None if there is none."""
        with self._open_stream() as (container, _):
            if not (stream := audio.select_stream(container)):
                yield None
                return
            packets = container.demux(stream)

            def read_packet() -> av.Packet | None:
                with contextlib.suppress(av.FFmpegError):  # `read_frames` reports damage and truncation.
                    return next(packets, None)
                return None

            end_timestamp = math.inf
            if container.format.name == decoding.MP4_FORMAT and stream.duration and stream.time_base:
                end_timestamp = ((stream.start_time or 0) + stream.duration) * float(stream.time_base)
            yield audio.AudioInput(stream.codec_context, read_packet, end_timestamp)

    def _probe_stream(self) -> None:
        with self._open_stream() as (container, stream):
            self._read_header(container, stream)

    def _read_header(self, container: InputContainer, stream: av.VideoStream) -> None:
        inputs.check_frame_size(stream.codec_context.width, stream.codec_context.height)
        format_name = container.format.name
        self._is_raw, is_avi = decoding.is_raw_stream(container), format_name == "avi"
        # A raw stream's average rate is only FFmpeg's default, and an AVI's includes its empty chunks.
        stream_rate = (not self._is_raw and not is_avi and stream.average_rate) or stream.guessed_rate
        self.frame_rate = (self._is_raw and self._explicit_rate) or float(stream_rate or DEFAULT_FRAME_RATE)
        self.is_rate_assumed = self._is_raw and not (self._explicit_rate or stream.codec_context.framerate)
        if self._explicit_rate and not self._is_raw:
            self._notify(f"{self.path} has its own timestamps, so --fps is ignored")
        self.capture_rate = _read_capture_rate(container, stream)
        if self._is_raw or (self.is_live and is_avi):  # An AVI that is written to a pipe has a dummy length.
            self._duration, self.frame_count = 0.0, None
        elif is_avi:
            self._duration = stream.frames * float(stream.time_base or 0)
            self.frame_count = round(self._duration * self.frame_rate) or None
            self._avi_index = decoding.read_avi_index(stream)
        else:
            self._duration = (container.duration or 0) / av.time_base
            self.frame_count = stream.frames or None
        self._declared_parity = deinterlacing.get_declared_parity(stream.codec_context)
        self._sample_aspect_ratio = stream.sample_aspect_ratio
        start_timestamp = (container.start_time or 0) / av.time_base
        self._mapper = TimestampMapper(self.frame_rate, start_timestamp, format_name)
        self._gap_reporter = GapReporter(self.frame_rate, format_name, self._is_raw)
        self.timestamp_offsets.append(-start_timestamp)

    def _get_parity(self, frame: av.VideoFrame) -> str | None:
        return "auto" if frame.interlaced_frame else self._declared_parity

    def _decode_with_context(self, start: int) -> TimedFrames:
        """Yields the frames from number `start`, and the one before it if deinterlacing may need that."""
        first = max(start - self._has_interlaced_frames, 0)
        for frame_time, frame in self._decode_from(first, use_frame_threads=not self.is_live):
            if not self._geometry:
                self._configure_conversion(frame)
            self._has_interlaced_frames |= bool(self._get_parity(frame))
            if frame_time.number >= start - 1:
                yield frame_time, frame

    def _open_container(self) -> InputContainer:
        return decoding.open_container(self.path)

    @contextlib.contextmanager
    def _open_stream(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        with _wrap_ffmpeg_errors(self.path):
            container = self._open_container()
        with container:
            yield container, _select_video_stream(container, self.path)

    @contextlib.contextmanager
    def _open_decoder(self, use_frame_threads: bool) -> Iterator[decoding.StreamDecoder]:
        """Yields a new decoder. Frame threading is faster than slice threading, but adds latency."""
        with self._open_stream() as (container, stream):
            stream.codec_context.thread_type = "AUTO" if use_frame_threads else "SLICE"
            yield decoding.StreamDecoder(container, stream, self._avi_index)

    def _decode_from(self, start: int, use_frame_threads: bool) -> TimedFrames:
        """Yields the frames from the last seek point at or before frame `start`, or else from frame 0."""
        points = self._seek_points
        target_index = bisect.bisect_right(points, start, key=lambda point: point.frame_time.number) - 1
        # With intra refresh, a keyframe is output only if decoding began at an earlier one.
        for index in range(target_index, max(target_index - MAX_SEEK_ATTEMPTS, 0), -1):
            frame_time, keyframe = points[target_index]
            with self._open_decoder(use_frame_threads) as decoder:
                decoder.seek(points[index - 1].keyframe, points[index].keyframe)
                decoded_frames = iter(decoder)
                max_preroll = frame_time.number - points[index].frame_time.number + MIN_SEEK_POINT_SPACING
                for decoded in itertools.islice(decoded_frames, max_preroll):
                    if keyframe.is_same_packet(decoded.keyframe):
                        if decoded.timestamp is not None:
                            frame_time = frame_time._replace(offset=frame_time.time - decoded.timestamp)
                        yield frame_time, decoded.frame
                        yield from self._assign_times(decoder, decoded_frames, frame_time, use_frame_threads)
                        return
        with self._open_decoder(use_frame_threads) as decoder:
            yield from self._assign_times(decoder, iter(decoder), None, use_frame_threads)

    def _assign_times(
        self,
        decoder: decoding.StreamDecoder,
        decoded_frames: Iterator[decoding.DecodedFrame],
        previous: FrameTime | None,
        use_frame_threads: bool,
    ) -> TimedFrames:
        """Yields the remaining `decoded_frames` of `decoder`, which follow the frame at `previous`."""
        for frame, timestamp, is_damaged, keyframe in decoded_frames:
            if self._mapper.is_out_of_order(previous, timestamp, is_damaged):
                continue
            current = self._mapper.map_timestamp(previous, timestamp, is_damaged, frame.key_frame)
            if current.number > self._max_decoded_number:
                self._record_new_frame(previous, current, keyframe)
                if message := self._gap_reporter.describe_gap(previous, current, is_damaged):
                    self._notify(f"{self.path} {message}")
            previous = current
            yield current, frame
        if decoder.is_last_frame_missing and use_frame_threads:
            # An error while draining discards the frames of the other threads too, so they are decoded again.
            start = previous.number + 1 if previous else 0
            for current, frame in self._decode_from(start, use_frame_threads=False):
                if current.number >= start:
                    yield current, frame
        else:
            self._check_end_of_stream(decoder, previous)

    def _record_new_frame(
        self, previous: FrameTime | None, current: FrameTime, keyframe: decoding.KeyframePacket | None
    ) -> None:
        self._max_decoded_number, points = current.number, self._seek_points
        if previous and current.offset != previous.offset:
            self.timestamp_offsets.append(current.offset)
        is_spaced = not points or current.number >= points[-1].frame_time.number + MIN_SEEK_POINT_SPACING
        if keyframe and is_spaced and not self.is_live:
            points.append(_SeekPoint(current, keyframe))

    def _check_end_of_stream(self, decoder: decoding.StreamDecoder, last: FrameTime | None) -> None:
        """Raises `InputError` if the exhausted `decoder`, whose last frame was at `last`, ended too early."""
        if decoder.demux_error:
            raise InputError(f"{self.path} is damaged or truncated: {decoder.demux_error}")
        if last is None:
            raise InputError(f"{self.path} contains no frame that can be decoded")
        if self._is_raw or len(self.timestamp_offsets) > 1:
            return
        # Many demuxers report no error for a truncated file. Only the declared duration shows it.
        end_time = last.time + 1 / self.frame_rate
        is_short = decoder.end_timestamp and self._duration - decoder.end_timestamp > max(
            0.2, 3 / self.frame_rate
        )
        if is_short and not decoder.has_complete_avi_index:  # A complete AVI can end in dropped frames.
            raise InputError(
                f"{self.path} is truncated: it ends after {end_time:.2f} of {self._duration:.2f} s"
            )
        expected_end_time = decoder.last_video_timestamp + last.offset + 1 / self.frame_rate
        if decoder.is_damaged and (expected_end_time - end_time) * self.frame_rate > 0.5:
            raise InputError(
                f"{self.path} is damaged or truncated: "
                f"it has no frames from {end_time:.3f} s until {expected_end_time:.3f} s"
            )

    def _configure_conversion(self, first_frame: av.VideoFrame) -> None:
        """Sets the stream properties, intensity range and geometry of all frames."""
        geometry = color_conversion.read_geometry(first_frame)
        ratio = self._sample_aspect_ratio
        aspect = Fraction(ratio.num, ratio.den) if ratio else None
        aspect = 1 / aspect if aspect and geometry.orientation.transpose else aspect
        self.pixel_aspect = float(aspect or 1)
        self.stream_properties = StreamProperties(
            aspect, first_frame.colorspace, first_frame.color_primaries, first_frame.color_trc
        )
        if color_conversion.has_high_bit_depth(first_frame) and first_frame.color_trc not in HDR_TRANSFERS:
            pixels = color_conversion.convert_to_high_bit_depth(first_frame, geometry)
            # Ordinary 10-bit color needs no scaling, which the first frame usually shows without sampling.
            is_gray = pixels.ndim == 2
            if is_gray or intensity.estimate_range([pixels]) != intensity.FULL_16_BIT_RANGE:
                estimate = intensity.estimate_range(itertools.chain([pixels], self._sample_frames(geometry)))
                if is_gray or estimate != intensity.FULL_16_BIT_RANGE:
                    self._intensity_range = estimate
        self._geometry = geometry

    def _sample_frames(self, geometry: FrameGeometry) -> Iterator[np.ndarray]:
        """Yields evenly spaced frames at full bit depth, or the first few if the duration is unknown."""
        if self.is_live:
            return
        with self._open_stream() as (container, stream):
            for index in range(1, intensity.SAMPLE_FRAME_COUNT):
                time = self._duration * index / intensity.SAMPLE_FRAME_COUNT
                with contextlib.suppress(av.FFmpegError, StopIteration):
                    if self._duration:
                        container.seek(round((self._mapper.start_timestamp + time) * av.time_base))
                    yield color_conversion.convert_to_high_bit_depth(next(container.decode(stream)), geometry)


def read_selected_frames(path: Path, select_numbers: Callable[[int], list[int]]) -> list[np.ndarray]:
    """Returns a few frames of an MP4 file as uint8 RGB, decoding only the frames that they depend on.

    Args:
        path: The file.
        select_numbers: Receives the video's frame count, and returns the frame numbers to read.
    """
    with _wrap_ffmpeg_errors(path), decoding.open_container(path) as container:
        stream = _select_video_stream(container, path)
        packets = [packet for packet in container.demux(stream) if packet.size]
        all_pts = sorted(packet.pts for packet in packets if packet.pts is not None and not packet.is_discard)
        selected_pts = [all_pts[number] for number in select_numbers(len(all_pts))]
        pixels_by_pts = {
            frame.pts: color_conversion.convert_to_rgb(frame, color_conversion.read_geometry(frame))
            for frame in decoding.decode_selected_packets(stream, packets, set(selected_pts))
        }
    if missing_pts := set(selected_pts) - pixels_by_pts.keys():
        raise InputError(f"{path} is damaged: frame {all_pts.index(min(missing_pts))} cannot be decoded")
    return [pixels_by_pts[pts] for pts in selected_pts]


def _read_capture_rate(container: InputContainer, stream: av.VideoStream) -> float | None:
    """Returns the rate at which a slow-motion or time-lapse video was recorded, if a tag states it."""
    tags = container.metadata | stream.metadata
    try:
        rate = float(next(value for name, value in tags.items() if CAPTURE_RATE_TAG.search(name)))
    except (StopIteration, ValueError):
        return None
    # Ordinary recordings have the tag too, and their rate falls below it in low light or as frames drop.
    playback_rates = [float(value) for value in (stream.average_rate, stream.guessed_rate) if value]
    is_slow_motion = MIN_SPEED_FACTOR * max([*playback_rates, DEFAULT_FRAME_RATE]) <= rate < math.inf
    is_time_lapse = 0 < MIN_SPEED_FACTOR * rate <= min(playback_rates, default=0)
    return rate if is_slow_motion or is_time_lapse else None


def _select_video_stream(container: InputContainer, path: Path | str) -> av.VideoStream:
    stream = container.streams.best("video")
    is_text = container.format.name in TEXT_FORMATS
    if is_text or not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise InputError(f"{path} contains no video stream that can be decoded")
    return stream


@contextlib.contextmanager
def _wrap_ffmpeg_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        # FFmpeg reports a format or a protocol that is not allowed as an invalid argument.
        hint = " (a playlist needs its usual suffix, and may not change protocols)" * (
            error.errno == errno.EINVAL
        )
        # Not chained, since PyAV's message has the whole URL.
        raise InputError(f"cannot read {path} as a video: {error.strerror}{hint}") from None
