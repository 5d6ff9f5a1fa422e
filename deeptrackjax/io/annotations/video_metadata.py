"""The file `.TRACK.video.json`, which describes the video of a track, and the check of a video against it."""

import base64
import contextlib
import json
import math
import os
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import files
from deeptrackjax.io.annotations import track_table
from deeptrackjax.io.video import sources
from deeptrackjax.io.video.drawing import BoxEstimate, Canvas
from deeptrackjax.io.video.frames import MAX_TIME_ROUNDING_ERROR, Frame, Size, Source, copy_as_rgb

FORMAT_VERSION = 1
SUFFIX = ".video.json"
SAMPLE_SPACING_GROWTH = 0.2  # Of the frames so far, so that an hour of video has about 55 samples.
MIN_SAMPLE_SPACING = 3  # Frames.
THUMBNAIL_SIZE = 10  # Too coarse to recognize a face, since the box spans only half of it.
MIN_THUMBNAIL_REGION = 40  # Pixels. Compression alters a smaller region too much.
MAX_THUMBNAIL_SAMPLES = 120  # The pixels per axis from which a thumbnail is averaged.
# A copy of the video may differ by this many levels, plus this fraction of the thumbnail's contrast.
MAX_THUMBNAIL_ERROR = 3.0
MAX_RELATIVE_THUMBNAIL_ERROR = 0.25


class Sample(NamedTuple):
    """One row of the track, with a thumbnail of the video around its box."""

    frame: int
    id: int
    box: list[float]
    thumbnail: str  # RGB bytes, in Base64.


class VideoMetadata(NamedTuple):
    """What `track` knew about its input. The rates and the pixel aspect are as in `Source`."""

    path: Path | None  # None unless the input is on disk.
    size: Size
    pixel_aspect: float
    capture_rate: float | None
    is_rate_assumed: bool
    channel: int | None
    z_slice: int | None
    samples: list[Sample]


def get_metadata_path(track_path: Path) -> Path:
    """Returns the path of the metadata of the track at `track_path`."""
    track_path = track_path.resolve()
    return track_path.with_name(f".{track_path.name}{SUFFIX}")


@contextlib.contextmanager
def open_writer(
    track_path: Path,
    source: Source,
    source_path: Path | None = None,
    channel: int | None = None,
    z_slice: int | None = None,
    resume: bool = False,
) -> Iterator[Callable[[Frame, Mapping[int, BoxEstimate]], None]]:
    """Yields a function to call with each frame and its estimates, which writes the track's metadata.

    Args:
        track_path: The track, a regular file in a writable directory.
        source: The input that is being tracked.
        source_path: The path that `source` was opened from, if it is on disk.
        channel: The TIFF channel that `source` reads.
        z_slice: The TIFF Z slice that `source` reads.
        resume: Whether to keep the samples of an earlier run.
    """
    path, metadata = get_metadata_path(track_path), None
    samples = _load_metadata(path).samples if resume and path.exists() else []

    def add_frame(frame: Frame, estimates: Mapping[int, BoxEstimate]) -> None:
        nonlocal metadata
        if samples:
            first, last = samples[0].frame, samples[-1].frame
            if frame.number < last + MIN_SAMPLE_SPACING + SAMPLE_SPACING_GROWTH * (last - first):
                return
        if not (visible_ids := [id for id, estimate in estimates.items() if not estimate.lost]):
            return
        id = visible_ids[len(samples) % len(visible_ids)]
        box = np.asarray(estimates[id].box, float).round(2).tolist()
        samples.append(Sample(frame.number, id, box, base64.b64encode(_make_thumbnail(frame, box)).decode()))
        if metadata is None:  # Saved at once, since the run may be killed.
            properties = source.pixel_aspect, source.capture_rate, source.is_rate_assumed
            metadata = VideoMetadata(source_path, frame.get_size(), *properties, channel, z_slice, samples)
            _save_metadata(track_path, metadata)

    try:
        yield add_frame
    finally:
        if metadata:
            _save_metadata(track_path, metadata)


def read_metadata(track: track_table.TrackLike, rows: np.ndarray) -> VideoMetadata | None:
    """Returns the metadata of `track`, whose rows are `rows`, or None if it has none.

    Metadata belongs to a track if most of its samples are rows of that track. So it survives edits and a
    new name in the same directory, and is not applied to another track that has replaced its own.
    """
    if not isinstance(track, str | os.PathLike):
        return None
    own_path = get_metadata_path(Path(track))
    for path in sorted(own_path.parent.glob(f".*{SUFFIX}"), key=lambda path: (path != own_path, path)):
        try:
            metadata = _load_metadata(path)
        except (InputError, OSError):
            if path == own_path:
                raise
            continue
        # A spreadsheet may round the boxes, but another track's metadata must match them exactly.
        if _has_most_samples(rows, metadata.samples, tolerance=0.51 if path == own_path else 0.011):
            return metadata
    return None


def read_matching_frames(
    source: Source, rows: np.ndarray, metadata: VideoMetadata | None, check_times: bool = True
) -> Generator[Frame, None, None]:
    """Yields the frames of `source`, and raises `InputError` where they contradict a track.

    Args:
        source: The video that the track is supposed to belong to.
        rows: The track's rows.
        metadata: The result of `read_metadata`.
        check_times: Whether the frames' times must agree with any that `rows` has.
    """
    last_number = int(rows["frame"][-1])
    if (source.frame_count or 0) <= last_number:  # Checked first, since a caller may stop early.
        _check_length(source, last_number)
    times = dict(rows[["frame", "time"]].tolist()) if check_times else {}
    tolerance = max(MAX_TIME_ROUNDING_ERROR, 0.25 / source.frame_rate)
    samples = {sample.frame: sample for sample in metadata.samples} if metadata else {}
    frame = None
    for index, frame in enumerate(source.read_frames()):
        if not index:
            _check_size(frame.get_size(), rows, metadata)
        if abs((time := times.get(frame.number, frame.time)) - frame.time) > tolerance:
            raise InputError(
                f"frame {frame.number} is at {frame.time:.3f} s in the input, but at {time:.3f} s in "
                "the track, which belongs to another video, was made with another --fps, or has rounded times"
            )
        if (sample := samples.get(frame.number)) and not _matches_sample(frame, sample):
            raise InputError(
                f"frame {frame.number} of the input differs from the one that was tracked: "
                "the track belongs to another video, channel or slice"
            )
        yield frame
    if frame is None or frame.number < last_number:
        _check_length(source, last_number)


def _save_metadata(track_path: Path, metadata: VideoMetadata) -> None:
    path = get_metadata_path(track_path)
    # Relative, so that a directory can be moved with its videos and tracks.
    video_path = metadata.path and os.path.relpath(metadata.path.resolve(), path.parent)
    record = {"format_version": FORMAT_VERSION, **metadata._asdict(), "path": video_path}
    with files.atomic_write(path, like=track_path) as temporary_path:
        temporary_path.write_text(json.dumps(record) + "\n")


def _load_metadata(path: Path) -> VideoMetadata:
    try:
        record = json.loads(path.read_bytes())
        if (version := record.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"its format version is {version}, which needs a later deeptrackjax")
        metadata = VideoMetadata(**record)
        return metadata._replace(
            path=metadata.path and Path(os.path.normpath(path.parent / metadata.path)),
            size=(metadata.size[0], metadata.size[1]),
            samples=[Sample(*sample) for sample in metadata.samples],
        )
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _has_most_samples(rows: np.ndarray, samples: list[Sample], tolerance: float) -> bool:
    """Returns whether most of those `samples` that `rows` has a box for are within `tolerance`."""
    rows = rows[np.isin(rows["frame"], [sample.frame for sample in samples]) & ~rows["lost"]]
    boxes = dict(zip(rows[["frame", "id"]].tolist(), track_table.get_boxes(rows), strict=True))
    errors = [abs(boxes[sample[:2]] - sample.box).max() for sample in samples if sample[:2] in boxes]
    return bool(errors) and sum(error <= tolerance for error in errors) > len(errors) / 2


def _make_thumbnail(frame: Frame, box: list[float]) -> bytes:
    """Returns the RGB bytes of a region of `frame` that is twice as large as `box`."""
    center, radius = np.add(box[:2], np.divide(box[2:], 2)), np.maximum(box[2:], MIN_THUMBNAIL_REGION / 2)
    top_left = (center - radius).clip(0, np.subtract(frame.get_size(), 1)).astype(int)
    size = np.maximum((center + radius).clip(0, frame.get_size()).astype(int) - top_left, 1)
    x_stride, y_stride = (math.ceil(length / MAX_THUMBNAIL_SAMPLES) for length in size)
    region = Canvas(frame.image).get_region(*top_left.tolist(), *size.tolist())
    image = Image.fromarray(copy_as_rgb(np.asarray(region)[::y_stride, ::x_stride]))
    return image.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR).tobytes()


def _matches_sample(frame: Frame, sample: Sample) -> bool:
    """Compares the thumbnails up to each channel's gain and offset, which a graded copy changes."""
    expected, actual = (
        np.frombuffer(data, np.uint8).reshape(-1, 3).astype(float)
        for data in (base64.b64decode(sample.thumbnail), _make_thumbnail(frame, sample.box))
    )
    expected, actual = expected - expected.mean(axis=0), actual - actual.mean(axis=0)
    gain = np.clip((expected.std(axis=0) + 1) / (actual.std(axis=0) + 1), 0.5, 2)
    error = (gain * actual - expected).std()
    return error <= MAX_THUMBNAIL_ERROR + MAX_RELATIVE_THUMBNAIL_ERROR * expected.std()


def _check_length(source: Source, last_number: int) -> None:
    if not sources.has_frame_after(source, last_number - 1):
        raise InputError(
            f"the input ends before frame {last_number}, to which the track runs: it belongs to another video"
        )


def _check_size(size: Size, rows: np.ndarray, metadata: VideoMetadata | None) -> None:
    width, height = size
    if metadata and metadata.size != size:
        raise InputError(
            f"the input is {width}x{height}, but the track belongs to a video of "
            f"{metadata.size[0]}x{metadata.size[1]}: track this one"
        )
    # Trackers keep boxes in the frame, so a box outside it is from a larger or rotated copy of the video.
    if len(outside_rows := rows[(rows["x"] > width) | (rows["y"] > height)]):
        raise InputError(
            f"the box of frame {outside_rows['frame'][0]} lies outside the {width}x{height} input: "
            "the track belongs to a video of another size, or that row should be marked lost"
        )
