"""Carrying a video's audio into a render, cut to the sample.

It is always decoded and encoded again. A copied packet would hold sound from beyond a cut, even if the
container told players to skip it.
"""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple, cast

import av
import numpy as np
from av.container import InputContainer, OutputContainer

SAMPLE_RATE = 48000
BIT_RATE_PER_CHANNEL = 96000
LAYOUTS = {1: "mono", 6: "5.1", 8: "7.1"}  # By channel count. Any other is mixed to stereo.
MAX_JITTER = 0.02  # Seconds. A frame this close to the end of the previous one follows it without a gap.
HELD_PACKET_COUNT = 2
MAX_OVERLAP = 0.25  # Seconds. A larger jump back in the timestamps is a discontinuity.
DISCONTINUITY_TIMEOUT = 2.0  # Seconds for which the audio waits at a discontinuity for the video to reach it.


class AudioInput(NamedTuple):
    """The audio stream of an input."""

    decoder: av.AudioCodecContext
    read_packet: Callable[[], av.Packet | None]  # Returns None at the end, or until more has arrived.
    end_timestamp: float = math.inf  # Seconds. An MP4's edit list can end within a packet.


class _Chunk(NamedTuple):
    timestamp: float
    samples: np.ndarray  # float32 `[channels, count]`, at `SAMPLE_RATE`.


def select_stream(container: InputContainer) -> av.AudioStream | None:
    """Returns the audio stream that a player would choose, or None if none can be decoded."""
    stream = container.streams.best("audio")
    return stream if isinstance(stream, av.AudioStream) and stream.codec_context is not None else None


class AudioWriter:
    """Encodes the part of an input's audio that plays during the frames of `output`.

    Args:
        audio: The input's audio.
        timestamp_offsets: The video's offset for each concatenated segment. The list grows as it is decoded.
        output: The container to add an audio stream to.
    """

    def __init__(self, audio: AudioInput, timestamp_offsets: list[float], output: OutputContainer) -> None:
        self._audio, self._timestamp_offsets, self._output = audio, timestamp_offsets, output
        codec, options = ("libopus", {}) if output.format.name == "webm" else ("aac", {"aac_coder": "fast"})
        self._layout = layout = LAYOUTS.get(audio.decoder.channels, "stereo")
        self._stream = cast(av.AudioStream, output.add_stream(codec, SAMPLE_RATE, options, layout=layout))
        self._stream.codec_context.bit_rate = BIT_RATE_PER_CHANNEL * self._stream.codec_context.channels
        self._resampler_input: tuple[str, str, int] | None = None  # Sample format, layout and sample rate.
        self._chunks = self._read_chunks()
        self._chunk: _Chunk | None = None  # The next one. It may be partly written.
        self._segment_index = 0
        self._latest_time = -math.inf  # The end of the chunks before it.
        self._written_count = 0  # Samples.

    def write_range(self, start_time: float, end_time: float) -> None:
        """Writes what remains of the input's audio between the two times. `start_time` is 0 in the output."""
        end = round((end_time - start_time) * SAMPLE_RATE)
        while chunk := self._chunk or next(self._chunks):
            self._chunk, time = chunk, self._map_timestamp(chunk.timestamp)
            if (
                time < self._latest_time - MAX_OVERLAP
                and end_time < self._latest_time + DISCONTINUITY_TIMEOUT
            ):
                return
            if abs(time - self._latest_time) < MAX_JITTER:
                time = self._latest_time
            first, count = round((time - start_time) * SAMPLE_RATE), chunk.samples.shape[1]
            while (
                gap := min(first, end) - self._written_count
            ) > 0:  # Not every player would wait for a pts.
                self._encode_samples(np.zeros((len(chunk.samples), min(gap, SAMPLE_RATE)), np.float32))
            if first < end:
                self._encode_samples(chunk.samples[:, self._written_count - first : end - first])
            if first + count > end:
                return
            self._chunk, self._latest_time = None, max(self._latest_time, time + count / SAMPLE_RATE)

    def flush_encoder(self) -> None:
        """Drains the encoder."""
        self._mux_packets(self._stream.encode())

    def _map_timestamp(self, timestamp: float) -> float:
        """Returns a time. It uses the video's offset for each concatenated segment, to stay in sync."""
        offsets = self._timestamp_offsets[self._segment_index : self._segment_index + 2]
        times = [timestamp + offset for offset in offsets]  # In the current segment and in the next.
        if abs(times[-1] - self._latest_time) < abs(times[0] - self._latest_time):
            self._segment_index += 1
            return times[-1]
        return times[0]

    def _encode_samples(self, samples: np.ndarray) -> None:
        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._layout)
            frame.sample_rate, frame.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
            frame.pts = self._written_count
            self._written_count += frame.samples
            self._mux_packets(self._stream.encode(frame))

    def _mux_packets(self, packets: list[av.Packet]) -> None:
        # AVI has no negative times, so the encoder's priming packet would put the streams out of sync.
        is_avi = self._output.format.name == "avi"
        self._output.mux([packet for packet in packets if not is_avi or (packet.pts or 0) >= 0])

    def _read_chunks(self) -> Iterator[_Chunk | None]:
        """Yields the decoded audio, and None whenever no packet is available.

        FFmpeg joins the parts of an edit list at whole packets, with discarded ones between them. The last
        packets of a part can reach past its end, so they are held back, and dropped if the part ends.
        """
        held_packets = collections.deque[list[_Chunk]]()
        has_cut = False
        while True:
            if (packet := self._audio.read_packet()) is None:
                while held_packets and not has_cut:
                    yield from held_packets.popleft()
                yield None
                continue
            chunks: list[_Chunk] = []
            with contextlib.suppress(av.FFmpegError):  # A damaged packet becomes silence.
                for frame in self._audio.decoder.decode(packet):
                    chunks += self._resample_frame(frame)
            if packet.is_discard:
                has_cut = has_cut or bool(held_packets)
                held_packets.clear()
                continue
            held_packets.append(chunks)
            if len(held_packets) > HELD_PACKET_COUNT:
                yield from held_packets.popleft()

    def _resample_frame(self, frame: av.AudioFrame) -> Iterator[_Chunk]:
        """Converts to the encoder's layout. A broadcast can change its own in mid-stream."""
        resampler_input = frame.format.name, frame.layout.name, frame.sample_rate
        if resampler_input != self._resampler_input:
            self._resampler_input = resampler_input
            self._resampler = av.AudioResampler("fltp", self._layout, SAMPLE_RATE)
        for resampled in self._resampler.resample(frame):
            if resampled.time is not None:
                max_count = max(self._audio.end_timestamp - resampled.time, 0) * SAMPLE_RATE
                count = round(min(max_count, resampled.samples))
                yield _Chunk(resampled.time, resampled.to_ndarray()[:, :count])
