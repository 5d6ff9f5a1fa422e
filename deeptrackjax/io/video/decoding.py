"""Demuxing and decoding a video stream with PyAV, continuing past damage as FFmpeg does."""

import collections
import contextlib
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from deeptrackjax.io.video.timestamps import CONCATENABLE_FORMATS

# These demuxers skip damage silently. It shows as more unread bytes than this between two packets.
MAX_BYTES_BETWEEN_PACKETS = {"matroska,webm": 128, "flv": 128}
MP4_FORMAT = "mov,mp4,m4a,3gp,3g2,mj2"
# These demuxers open the files or addresses that their input names, whatever its suffix.
PLAYLIST_FORMATS = {"hls", "dash", "concat", "imf", "sdp", "vobsub", "avisynth", "vapoursynth"}
PLAYLIST_SUFFIXES = (".m3u8", ".m3u", ".mpd", ".ffconcat")
CHECKSUM_PREFIX_BYTES = 1024
AVI_INDEX_ENTRY_BYTES = 16
AVI_CHUNK_HEADER_BYTES = 8  # An index entry points to this header, which precedes the packet.

AviIndex = dict[int, tuple[int, int]]  # From a packet's byte position to its chunk number and dts.


class KeyframePacket(NamedTuple):
    """Identifies a packet at which decoding can begin."""

    position: int  # In bytes.
    checksum: int  # Several packets can have the same position.
    seek_timestamp: int | None  # In the stream's time base.

    def is_same_packet(self, other: "KeyframePacket | None") -> bool:
        """Compares the position and content only, since a pts that FFmpeg infers can change after a seek."""
        return other is not None and (self.position, self.checksum) == (other.position, other.checksum)


class DecodedFrame(NamedTuple):
    """A frame from the decoder, with what is needed to compute its time and to seek back to it."""

    frame: av.VideoFrame
    timestamp: float | None  # Seconds on the container's clock.
    is_damaged: bool  # Whether damage was detected since the last intact keyframe.
    keyframe: KeyframePacket | None  # Its packet, if it is a keyframe.


def open_container(path: Path | str) -> InputContainer:
    """Opens a local file. The path is never parsed as a URL."""
    return open_url(f"file:{path}", "file")


def open_url(url: str, protocols: str, timeout: float | None = None) -> InputContainer:
    """Opens FFmpeg's `url`, which may use only the comma-separated `protocols`.

    A local playlist must have a playlist's suffix, so that what looks like a video cannot open other files.
    """
    options = {"protocol_whitelist": protocols}
    if url.startswith("rtsp"):  # Over UDP, a tracker that is slower than the stream would get damaged frames.
        options["rtsp_flags"] = "prefer_tcp"
    if protocols in ("file", "fd") and not url.lower().endswith(PLAYLIST_SUFFIXES):
        options["format_whitelist"] = ",".join(av.formats_available - PLAYLIST_FORMATS)
    return av.open(url, "r", container_options=options, timeout=timeout)


def is_raw_stream(container: InputContainer) -> bool:
    """Returns whether the file is an elementary stream, such as .h264 or .mjpeg, without timestamps."""
    has_no_timestamps = bool(container.format.flags & av.format.Flags.no_timestamps.value)
    return has_no_timestamps or container.format.name.endswith("_pipe")


def read_avi_index(stream: av.VideoStream) -> AviIndex:
    """Returns an AVI's index. The demuxer only counts the chunks that it finds, so it lags after damage."""
    return {
        entry.pos + AVI_CHUNK_HEADER_BYTES: (chunk_number, entry.timestamp)
        for chunk_number, entry in enumerate(stream.index_entries)
    }


class StreamDecoder:
    """One pass over the frames of a video stream. Afterward, its attributes describe how the stream ended.

    Args:
        container: The open file.
        stream: Its video stream.
        avi_index: The result of `read_avi_index`, or empty for another format.
    """

    def __init__(self, container: InputContainer, stream: av.VideoStream, avi_index: AviIndex) -> None:
        self.is_damaged = False  # Whether damage was detected since the last intact keyframe.
        self.is_last_frame_missing = False  # Whether the last packet produced no frame.
        self.has_complete_avi_index = False  # Whether an AVI ends with its last chunk and a whole index.
        self.demux_error: str | None = None  # Why the file could not be read to its end.
        self.end_timestamp = 0.0  # Seconds. The latest end of a packet of any stream.
        self.last_video_timestamp = 0.0  # Seconds. The latest start of a video packet.
        # By stream index. The packets of these other streams are appended as they are demuxed.
        self.packet_queues: dict[int, collections.deque[av.Packet]] = {}
        self.container, self.stream, self._avi_index = container, stream, avi_index
        self._is_avi, self._is_raw = container.format.name == "avi", is_raw_stream(container)
        self._time_base = float(stream.time_base or 0)
        self._position = 0  # The last known byte position. Packets after the first in a block have none.
        self._read_end_position = 0
        self._chunk_number: int | None = None
        self._first_dts: int | None = None
        self._reorder_delay: int | None = None
        # The packets whose frames are still in the decoder, by pts, which can repeat after a discontinuity.
        # None stands for a packet that is not a keyframe.
        self._pending_packets: dict[int | None, list[KeyframePacket | None]] = {}
        self._intact_keyframes: set[KeyframePacket] = set()  # The pending ones with no damage after them.
        self._start_keyframe: KeyframePacket | None = None

    def seek(self, earlier_keyframe: KeyframePacket, start_keyframe: KeyframePacket) -> None:
        """Makes decoding begin at `start_keyframe`.

        Seeking is inexact, so this seeks to `earlier_keyframe`, and the packets in between are skipped.
        """
        self._start_keyframe = start_keyframe
        with contextlib.suppress(av.FFmpegError):  # A file that is not seekable is read from its start.
            if self._is_raw or self.container.format.name in CONCATENABLE_FORMATS:
                # Timestamps are absent or can repeat, so only the byte position is reliable.
                self.container.seek(earlier_keyframe.position, unsupported_byte_offset=True)
            elif earlier_keyframe.seek_timestamp is not None:
                self.container.seek(earlier_keyframe.seek_timestamp, stream=self.stream)

    def __iter__(self) -> Iterator[DecodedFrame]:
        packet = None
        for packet in self._demux_video_packets():
            self._register_packet(packet)
            yield from self._decode_packet(packet)
        yield from self._decode_packet(None)  # Drains the decoder.
        if packet is not None:
            self.is_last_frame_missing = packet.pts in self._pending_packets and not packet.is_discard
            if packet.pos in self._avi_index and self._chunk_number == len(self._avi_index) - 1:
                trailing_bytes = (self.container.size or 0) - self._position - packet.size
                self.has_complete_avi_index = trailing_bytes >= AVI_INDEX_ENTRY_BYTES * len(self._avi_index)

    def _demux_video_packets(self) -> Iterator[av.Packet]:
        """Yields the video packets from the start keyframe on, or none if the seek has overshot it."""
        stream_index = self.stream.index
        max_skipped_bytes = MAX_BYTES_BETWEEN_PACKETS.get(self.container.format.name)
        try:
            for packet in self.container.demux():
                if not packet.size:  # The decoder would treat an empty packet as the end of the stream.
                    continue
                is_video = packet.stream_index == stream_index
                if max_skipped_bytes:
                    self._detect_skipped_bytes(packet, max_skipped_bytes)
                if is_video and self._is_avi:
                    self._apply_avi_index(packet)
                self._update_end_timestamps(packet, is_video)
                if not is_video:
                    if packet.stream_index in self.packet_queues:
                        self.packet_queues[packet.stream_index].append(packet)
                    continue
                self._position = self._position if packet.pos is None else packet.pos
                if self._start_keyframe:
                    if self._position > self._start_keyframe.position:
                        return
                    if not self._start_keyframe.is_same_packet(self._identify_keyframe(packet)):
                        continue
                    self._start_keyframe = None
                yield packet
        except av.FFmpegError as error:
            self.demux_error = error.strerror

    def _detect_skipped_bytes(self, packet: av.Packet, max_skipped_bytes: int) -> None:
        if packet.pos is not None:
            if self._read_end_position and packet.pos - self._read_end_position > max_skipped_bytes:
                self._mark_damaged()
            side_data_bytes = sum(side_data.data_size for side_data in packet.iter_sidedata())
            self._read_end_position = max(packet.pos, self._read_end_position) + packet.size + side_data_bytes

    def _apply_avi_index(self, packet: av.Packet) -> None:
        """Takes the packet's dts from the index, and detects chunks that the demuxer has skipped."""
        packet.pts = None
        if packet.pos in self._avi_index:
            chunk_number, packet.dts = self._avi_index[packet.pos]
            if self._chunk_number is not None and chunk_number > self._chunk_number + 1:
                self._mark_damaged()
            self._chunk_number = chunk_number

    def _update_end_timestamps(self, packet: av.Packet, is_video: bool) -> None:
        pts = packet.dts if packet.pts is None else packet.pts
        if pts is not None and packet.time_base:
            packet_end = (pts + (packet.duration or 0)) * float(packet.time_base)
            self.end_timestamp = max(self.end_timestamp, packet_end)
            if is_video and not packet.is_discard:
                self.last_video_timestamp = max(self.last_video_timestamp, pts * self._time_base)

    def _register_packet(self, packet: av.Packet) -> None:
        """Records a packet before it is decoded, so that its frame can be matched to it by pts."""
        keyframe = self._identify_keyframe(packet)
        if self._first_dts is None:
            self._first_dts = packet.dts
        if self._is_avi or self._is_raw:
            packet.pts = packet.pos  # Their pts is absent or guessed, and the position is unique.
        if packet.is_corrupt:
            self._mark_damaged()
        if packet.pts is not None:
            self._pending_packets.setdefault(packet.pts, []).append(keyframe)
            if keyframe:
                self._intact_keyframes.add(keyframe)

    def _decode_packet(self, packet: av.Packet | None) -> Iterator[DecodedFrame]:
        try:
            frames = self.stream.decode(packet)
        except av.FFmpegError:
            self._mark_damaged()
            return
        for frame in frames:
            if frame.is_corrupt:
                self._mark_damaged()
            keyframe, *later_packets = self._pending_packets.pop(frame.pts, [None])
            if later_packets:
                self._pending_packets[frame.pts] = later_packets
            if self._is_avi and not frame.key_frame:  # An AVI without an index flags every packet as a key.
                keyframe = None
            yield DecodedFrame(frame, self._compute_timestamp(frame), self.is_damaged, keyframe)
            if keyframe in self._intact_keyframes:
                self._intact_keyframes.remove(keyframe)
                self.is_damaged = False

    def _identify_keyframe(self, packet: av.Packet) -> KeyframePacket | None:
        if not packet.is_keyframe:
            return None
        checksum = zlib.crc32(memoryview(packet)[:CHECKSUM_PREFIX_BYTES], packet.size)
        return KeyframePacket(self._position, checksum, packet.dts if packet.pts is None else packet.pts)

    def _mark_damaged(self) -> None:
        self.is_damaged = True
        self._intact_keyframes.clear()

    def _compute_timestamp(self, frame: av.VideoFrame) -> float | None:
        if self._is_raw:
            return None
        if not self._is_avi:
            return None if (pts := frame.best_effort_timestamp) is None else pts * self._time_base
        # An AVI stores only a dts. With B-frames, the decoder's output lags by a constant number of chunks.
        if frame.dts is None:
            return None
        if self._reorder_delay is None:
            self._reorder_delay = frame.dts - (self._first_dts or 0)
        return (frame.dts - self._reorder_delay) * self._time_base


def decode_selected_packets(
    stream: av.VideoStream, packets: list[av.Packet], selected_pts: Collection[int]
) -> Iterator[av.VideoFrame]:
    """Yields the frames whose pts is in `selected_pts`, given all `packets` of `stream` in decoding order.

    Each is decoded from the keyframe before it, and frames that no other frame refers to are skipped.
    """
    keyframes = [(index, packet.pts or 0) for index, packet in enumerate(packets) if packet.is_keyframe]
    last_index_by_keyframe = {
        max((start for start, pts in keyframes if pts <= packet.pts), default=0): index
        for index, packet in enumerate(packets)
        if packet.pts is not None and packet.pts in selected_pts
    }
    decoder = stream.codec_context
    decoder.thread_count = 1
    for start, last_index in last_index_by_keyframe.items():
        for packet in packets[start : last_index + 1]:
            decoder.skip_frame = "DEFAULT" if packet.pts in selected_pts else "NONREF"
            yield from (frame for frame in decoder.decode(packet) if frame.pts in selected_pts)
        yield from (frame for frame in decoder.decode(None) if frame.pts in selected_pts)
        decoder.flush_buffers()
