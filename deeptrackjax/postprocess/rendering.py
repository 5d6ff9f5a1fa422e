"""Renders a video with an effect from its saved track, without tracking again."""

import contextlib
import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import check_positive
from deeptrackjax.core.marks import parse_frame_or_time
from deeptrackjax.io import files, output_files
from deeptrackjax.io.annotations import track_table, video_metadata
from deeptrackjax.io.annotations.track_table import TrackLike, read_track
from deeptrackjax.io.video import encoding, images, sources, video_files
from deeptrackjax.io.video.drawing import Effect
from deeptrackjax.io.video.frames import (
    TIME_TOLERANCE,
    Frame,
    MessageCallback,
    Size,
    Source,
    emit_warning,
    has_reached,
)
from deeptrackjax.postprocess import blur, crop, intervals, overlay

# The options of each effect. Any other is rejected, since it would be ignored.
EFFECT_OPTIONS = {"boxes": (), "trail": ("trail",), "blur": ("margin", "lost"), "crop": ("margin", "aspect")}
DEFAULT_TRAIL_SECONDS = 2.0  # Of playback.
DEFAULT_MARGINS = {"blur": blur.DEFAULT_MARGIN, "crop": 1.0}

logger = logging.getLogger(__name__)


class Unsure(NamedTuple):
    """An interval of frames on which a blur had no reliable box for a target. Both ends are included."""

    id: int
    first: int
    last: int
    start: float  # The times of `first` and `last`, in seconds.
    end: float


def render(
    source: str | os.PathLike,
    track: TrackLike,
    out: str | os.PathLike,
    effect: str = "boxes",
    *,
    ids: Sequence[int] | None = None,
    start: int | str = 0,
    end: int | str | None = None,
    sound: bool | None = None,
    trail: float | None = None,
    margin: float | None = None,
    lost: str | None = None,
    aspect: float | None = None,
    fps: float | None = None,
    channel: int | None = None,
    slice: int | None = None,
    notify: MessageCallback = emit_warning,
    progress: Callable[[int | None], object] = lambda total: None,
) -> list[Unsure]:
    """Writes a video atomically. For a blur, returns the intervals on which a target had no reliable box.

    Args:
        source: The video, directory of frames or TIFF that was tracked.
        track: The path of `track`'s CSV, or a table such as the result of `read_track`.
        out: The path of the video to write.
        effect: "boxes", "trail", "blur" or "crop".
        ids: The ids of the targets to use; by default all.
        start: The first frame, as a number or a time such as "2.5s".
        end: The last frame, as a number or a time; by default the input's last.
        sound: Whether to keep the input's audio; by default yes, except for a blur.
        trail: The trail's duration in seconds; by default 2.
        margin: The padding on each side, as a fraction of the box; by default 0.5 for a blur, 1 for a crop.
        lost: What a blur covers without a reliable box: the whole "frame" or the nearest "boxes". By default
            ("auto") it enlarges the region over a short gap, and covers the whole frame over a long one.
        aspect: A crop's displayed width over its height; by default the frame's.
        fps: The frame rate of an input without timestamps; for a directory or a TIFF, by default the track's.
        channel: The index of the TIFF channel to read.
        slice: The index of the TIFF Z slice to read.
        notify: Receives warnings about damaged video data.
        progress: Called after each frame with the total number of frames, or None if that is unknown.
    """
    _check_options(effect, trail=trail, margin=margin, lost=lost, aspect=aspect)
    check_positive(trail=trail, margin=margin or None, aspect=aspect, fps=fps)
    margin = DEFAULT_MARGINS.get(effect, 0) if margin is None else margin
    start_position = parse_frame_or_time(str(start))
    end_position = (math.inf, math.inf) if end is None else parse_frame_or_time(str(end))
    rows, out = read_track(track), Path(out)
    metadata = video_metadata.read_metadata(track, rows)
    rows = _select_targets(rows, ids)
    reader = sources.open_source(os.fspath(source), fps, channel, slice, notify)
    sources.check_replayable(reader)
    encoding.check_suffix(out)
    input_paths = [Path(path) for path in (source, track) if isinstance(path, str | os.PathLike)]
    input_paths += reader.paths if isinstance(reader, images.ImageSequence) else []
    files.check_writable(out, *input_paths)
    if metadata:
        # The other effects are harmless on an edited copy, and another channel shows the same motion.
        compares_images = effect == "blur" and (channel, slice) == (metadata.channel, metadata.z_slice)
        samples = [sample for sample in metadata.samples if compares_images and sample.id in rows["id"]]
        metadata = metadata._replace(samples=samples)
    has_times = track_table.has_times(rows)
    if not has_times:
        rows["time"] = rows["frame"] / reader.frame_rate
    elif isinstance(reader, images.ImageSequence) and not fps:
        reader.match_time(rows["frame"][-1], rows["time"][-1])

    def read_range() -> Generator[Frame, None, None]:
        matching_frames = video_metadata.read_matching_frames(reader, rows, metadata, has_times)
        with contextlib.closing(sources.prefetch_frames(matching_frames)) as decoded:
            for frame in sources.take_until(decoded, *end_position):
                if has_reached(frame, *start_position):
                    yield frame

    with contextlib.ExitStack() as stack:
        frames = stack.enter_context(contextlib.closing(read_range()))
        if (first_frame := next(frames, None)) is None:
            raise InputError(f"{source} has no frames from {start} to {'its end' if end is None else end}")
        frame_size, playback_rate = first_frame.get_size(), encoding.get_playback_rate(reader)
        apply_effect: Effect
        if effect == "blur":
            frame_numbers = range(first_frame.number, _estimate_stop(rows, reader.frame_count, *end_position))
            coverage = blur.compute_coverage(
                rows, frame_size, frame_numbers, playback_rate, margin, lost or "auto"
            )
            apply_effect = functools.partial(blur.blur_frame, coverage)
        elif effect == "crop":
            storage_aspect = aspect / reader.pixel_aspect if aspect else frame_size[0] / frame_size[1]
            scanned_frames = stack.enter_context(contextlib.closing(read_range()))
            apply_effect = crop.make_crop(rows, frame_size, margin, storage_aspect, scanned_frames)
        else:
            trail = trail or DEFAULT_TRAIL_SECONDS * playback_rate / reader.frame_rate
            apply_effect = overlay.make_overlay(rows, frame_size, trail if effect == "trail" else 0)

        temporary_path = stack.enter_context(output_files.replace_file(out, is_named=True))
        shape = apply_effect(first_frame).shape
        include_audio = effect != "blur" if sound is None else sound
        writer = encoding.VideoWriter(out, shape, reader.frame_rate, reader, temporary_path, include_audio)
        stack.callback(writer.close)
        is_whole_video, timeline = str(start) == "0" and end is None, []
        for frame in itertools.chain([first_frame], frames):
            writer.write_frame(apply_effect(frame), frame.time)
            timeline.append((frame.number, frame.time))
            progress(reader.frame_count if is_whole_video else None)

    if reader.is_rate_assumed and (not has_times or (metadata and metadata.is_rate_assumed)):
        logger.info(sources.describe_rate(reader))
    if effect != "blur":
        return []
    if sound is None and _has_audio(reader):
        logger.warning("the sound is left out, since a voice can identify a person: --sound keeps it")
    if not metadata:
        logger.info(f"the track has no metadata about its video: check that it was tracked on {source}")
    return _report_blur(rows, frame_size, coverage, timeline)


def _check_options(effect: str, **options: object) -> None:
    if effect not in EFFECT_OPTIONS:
        raise InputError(f"effect must be one of {', '.join(EFFECT_OPTIONS)}, not {effect!r}")
    for name, value in options.items():
        if value is not None and name not in EFFECT_OPTIONS[effect]:
            valid_effects = " or ".join(other for other, names in EFFECT_OPTIONS.items() if name in names)
            raise InputError(f"{name} is for the effect {valid_effects}, not {effect}")
    if options["lost"] not in (None, *blur.LOST_MODES):
        raise InputError(f"lost must be auto, frame or boxes, not {options['lost']!r}")


def _select_targets(rows: np.ndarray, ids: Sequence[int] | None) -> np.ndarray:
    if ids is None:
        return rows
    available_ids = np.unique(rows["id"]).tolist()
    if not len(ids) or set(ids) - set(available_ids):
        raise InputError(f"the track has the ids {available_ids}, not {list(ids)}")
    return rows[np.isin(rows["id"], ids)]


def _estimate_stop(rows: np.ndarray, frame_count: int | None, end_number: float, end_time: float) -> int:
    """Returns the number of the first frame that is not rendered, as far as it is known before decoding."""
    later_numbers = rows["frame"][rows["time"] > end_time + TIME_TOLERANCE]
    return int(min(end_number + 1, max(frame_count or 0, rows["frame"][-1] + 1), *later_numbers[:1]))


def _has_audio(source: Source) -> bool:
    if not isinstance(source, video_files.VideoFile):
        return False
    with source.open_audio() as audio:
        return audio is not None


def _report_blur(
    rows: np.ndarray, frame_size: Size, coverage: blur.Coverage, timeline: list[tuple[int, float]]
) -> list[Unsure]:
    """Logs and returns where each target has no reliable box in `timeline`, the frames' numbers and times."""
    frames, unreliable_intervals = np.array(timeline, [("frame", int), ("time", float)]), []
    is_whole = np.array([coverage.is_frame_whole(number) for number, _ in timeline])
    for id, target_rows in track_table.group_by_target(rows):
        reliable_frames = target_rows["frame"][blur.is_reliable(target_rows, frame_size)]
        for interval in intervals.find_intervals(~np.isin(frames["frame"], reliable_frames)):
            bounds = intervals.get_bounds(frames, interval)
            region = "the whole frame" if is_whole[interval].all() else "a larger region"
            logger.info(
                f"target {id} is lost, doubtful or untracked on {intervals.format_interval(*bounds)}: "
                f"{region} is blurred"
            )
            unreliable_intervals.append(Unsure(id, *bounds))
    if is_whole.any():
        logger.info(f"{is_whole.mean():.0%} of the output is blurred whole")
    return unreliable_intervals
