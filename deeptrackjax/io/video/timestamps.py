"""Frame numbers and times, from timestamps that may be absent, restart, or skip over damage.

A timestamp is a pts in seconds, on the container's clock. A time is in seconds from the start of the video.
A discontinuity is a jump in the timestamps, as where two files are concatenated. Times continue across it.
"""

from typing import NamedTuple

CONCATENABLE_FORMATS = ("mpegts", "mpeg")  # Files can be appended bytewise, each with its own timestamps.
MAX_FORWARD_JUMP = 10.0  # Seconds. In those formats a larger jump is a discontinuity, as it is to FFmpeg.
MAX_BACKWARD_JUMP = 0.5  # Seconds. In other formats a smaller jump back is only one bad timestamp.
ROUNDING_TOLERANCE = 0.1  # Frame durations. Timestamps that are closer than this are equal.
SILENT_LOSS_FORMATS = ("mpegts", "mpeg", "asf", "nut")  # Lost frames can look like a pause in these.
MAX_REPORTED_PAUSES = 5


class FrameTime(NamedTuple):
    """A frame's position in the video."""

    number: int
    time: float  # It never decreases.
    offset: float  # time = timestamp + offset, until the next discontinuity.
    follows_gap: bool = False  # Whether frames were skipped just before it, or earlier in the same damage.


class TimestampMapper(NamedTuple):
    """Maps one video's timestamps to frame numbers and times."""

    frame_rate: float
    start_timestamp: float
    format_name: str  # FFmpeg's name for the container format.

    def map_timestamp(
        self, previous: FrameTime | None, timestamp: float | None, is_damaged: bool, is_keyframe: bool = True
    ) -> FrameTime:
        """Returns a frame's number and time. The numbers of frames that are lost to damage are skipped.

        Args:
            previous: The result for the preceding frame, or None for the first frame.
            timestamp: The frame's timestamp, if it has one.
            is_damaged: Whether damage was detected since the last intact keyframe.
            is_keyframe: Whether the frame is a keyframe.
        """
        if previous is None:
            time = 0.0 if timestamp is None else max(timestamp - self.start_timestamp, 0)
            return FrameTime(0, time, -self.start_timestamp)
        predicted = FrameTime(previous.number + 1, previous.time + 1 / self.frame_rate, previous.offset)
        if timestamp is None:
            return predicted
        jump = timestamp + previous.offset - previous.time
        # An MPEG program stream has a pts for only some frames, and FFmpeg's guess for the rest can be early.
        has_restarted = timestamp <= self.start_timestamp + 0.5 / self.frame_rate
        if self.format_name == "mpeg" and -MAX_BACKWARD_JUMP < jump <= 0 and not has_restarted:
            return predicted
        if self.format_name in CONCATENABLE_FORMATS:
            # A concatenated segment begins with a keyframe. Another frame is out of order, as after damage.
            min_jump = 0 if is_keyframe else -MAX_BACKWARD_JUMP
            is_discontinuity = jump <= min_jump or jump > MAX_FORWARD_JUMP + 1 / self.frame_rate
        else:
            is_discontinuity = jump < -MAX_BACKWARD_JUMP
        if is_discontinuity:
            return predicted._replace(offset=predicted.time - timestamp)
        # Without damage, a gap only means that the preceding frame is displayed for longer.
        number = previous.number + (max(round(jump * self.frame_rate), 1) if is_damaged else 1)
        follows_gap = jump * self.frame_rate > 1.5 or (is_damaged and previous.follows_gap)
        time = max(timestamp + previous.offset, previous.time)
        return FrameTime(number, time, previous.offset, follows_gap)

    def is_out_of_order(self, previous: FrameTime | None, timestamp: float | None, is_damaged: bool) -> bool:
        """Returns whether a frame belongs in a gap that has passed, as B-frames next to damage can.

        The arguments are those of `map_timestamp`.
        """
        if previous is None or timestamp is None or not (is_damaged and previous.follows_gap):
            return False
        jump = timestamp + previous.offset - previous.time
        return -MAX_BACKWARD_JUMP < jump < ROUNDING_TOLERANCE / self.frame_rate


class GapReporter:
    """Describes the intervals that are missing from a video. It must be given each frame once, in order.

    Args:
        frame_rate: Nominal frames per second.
        format_name: FFmpeg's name for the container format.
        is_raw: Whether the video is a raw stream, which has no timestamps.
    """

    def __init__(self, frame_rate: float, format_name: str, is_raw: bool) -> None:
        self._frame_rate, self._is_raw, self._was_damaged = frame_rate, is_raw, False
        self._remaining_pause_reports = MAX_REPORTED_PAUSES if format_name in SILENT_LOSS_FORMATS else 0

    def describe_gap(self, previous: FrameTime | None, current: FrameTime, is_damaged: bool) -> str | None:
        """Returns a message to follow the file name if frames are missing between `previous` and `current`.

        `is_damaged` is whether damage was detected since the last intact keyframe.
        """
        is_newly_damaged, self._was_damaged = is_damaged and not self._was_damaged, is_damaged
        if previous is None:
            if is_damaged and current.time * self._frame_rate > 0.5:
                return f"is damaged: it has no frames before {current.time:.3f} s, which is frame 0"
            return None
        if current.number > previous.number + 1:
            first, last = previous.number + 1, current.number - 1
            subject = f"frame {first} is" if first == last else f"frames {first} to {last} are"
            return f"is damaged: {subject} missing, {self._format_interval(previous, current)}"
        if is_newly_damaged and self._is_raw:
            return f"is damaged near {current.time:.3f} s and has no timestamps: later times may be too early"
        if current.offset < previous.offset:
            duration = previous.offset - current.offset
            return f"is concatenated or damaged at {current.time:.3f} s: a gap of {duration:.3f} s is omitted"
        is_pause = (current.time - previous.time) * self._frame_rate > 1.75  # 3:2 pulldown steps by 1.5.
        if is_pause and self._remaining_pause_reports:
            self._remaining_pause_reports -= 1
            suffix = "" if self._remaining_pause_reports else "; further gaps are not listed"
            return f"has no frames {self._format_interval(previous, current)}{suffix}"
        return None

    def _format_interval(self, previous: FrameTime, current: FrameTime) -> str:
        return f"from {previous.time + 1 / self._frame_rate:.3f} s until {current.time:.3f} s"
