"""Opens a track together with its video, which gives its real times and the shape of its pixels."""

import math
import os
from typing import NamedTuple

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import check_positive
from deeptrackjax.io.annotations import track_table, video_metadata
from deeptrackjax.io.annotations.track_table import TrackLike, read_track
from deeptrackjax.io.annotations.video_metadata import VideoMetadata
from deeptrackjax.io.video import images, sources
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE, MessageCallback, Source


class Recording(NamedTuple):
    """A track and what is known of its video."""

    rows: np.ndarray  # With real times.
    pixel_aspect: float
    metadata: VideoMetadata | None
    source: Source | None  # The video that the caller named, if any.


def open_recording(
    track: TrackLike,
    video: str | os.PathLike | None,
    fps: float | None,
    pixel_aspect: float | None,
    notify: MessageCallback,
) -> Recording:
    """Reads `track`. `fps` and `pixel_aspect` override its metadata, or else `video`. See `measure`."""
    check_positive(fps=fps, pixel_aspect=pixel_aspect)
    rows = read_track(track)
    metadata = video_metadata.read_metadata(track, rows)
    source = None if video is None else open_video(video, metadata, notify)
    properties = metadata or source
    if not fps and properties:
        fps = _choose_frame_rate(rows, properties, notify)
    if fps:
        rows["time"] = rows["frame"] / fps
    elif not track_table.has_times(rows):
        raise InputError("the track has no column 'time', in seconds: give its frame rate as fps")
    return Recording(rows, pixel_aspect or (properties.pixel_aspect if properties else 1.0), metadata, source)


def open_video(path: str | os.PathLike, metadata: VideoMetadata | None, notify: MessageCallback) -> Source:
    """Opens the plane that was tracked, and reads its first frame, which determines its pixel aspect."""
    channel, z_slice = (metadata.channel, metadata.z_slice) if metadata else (None, None)
    source = sources.open_source(os.fspath(path), None, channel, z_slice, notify)
    sources.check_replayable(source)
    next(source.read_frames(), None)
    return source


def _choose_frame_rate(
    rows: np.ndarray, properties: VideoMetadata | Source, notify: MessageCallback
) -> float | None:
    """Returns the rate that replaces the times of `rows`, if any."""
    if rate := properties.capture_rate:
        notify(f"the video is slow motion, so times use its capture rate of {rate:g} fps")
        return rate
    if not track_table.has_times(rows) or not rows["frame"][-1]:
        return None
    # Without metadata, a track that has other than the default times was made with an explicit rate.
    track_rate = rows["frame"][-1] / max(rows["time"][-1], 1e-9)
    is_default_rate = math.isclose(track_rate, DEFAULT_FRAME_RATE, rel_tol=1e-3)
    if properties.is_rate_assumed and (is_default_rate or isinstance(properties, VideoMetadata)):
        notify(sources.describe_assumed_rate(track_rate))
    elif is_default_rate and isinstance(properties, images.ImageSequence):
        notify(f"times use the input's rate of {properties.frame_rate:g} fps, which the track ignores")
        return properties.frame_rate
    return None
