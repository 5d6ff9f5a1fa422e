"""Locates a track's boxes on the background of its video, and reports where that was not possible."""

import contextlib
import itertools
from collections.abc import Generator, Sequence
from typing import NamedTuple

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.io.annotations import track_table, video_metadata
from deeptrackjax.io.video import sources
from deeptrackjax.io.video.frames import MessageCallback, Source
from deeptrackjax.postprocess import camera_motion, cuts
from deeptrackjax.postprocess.intervals import find_intervals
from deeptrackjax.postprocess.recording import Recording, open_video
from deeptrackjax.postprocess.registration import MaskedImage, Similarity

# Centers are x + iy. They and the size are in units of a pixel's height.
LOCATION_DTYPE = np.dtype(
    [
        *((name, track_table.COLUMN_TYPES[name]) for name in ("frame", "time", "id", "lost")),
        ("center", complex),  # In the coordinates of its shot's first frame.
        ("image_center", complex),
        ("size", float),
        ("shot", int),
        ("image_change", float),  # In the box, since the track's previous frame, in gray levels.
    ]
)
MAX_LISTED_ITEMS = 5
MIN_REPORTED_ZOOM = 1.1
IMAGE_FALLBACK = "so motion is measured in the image, and includes any of the camera's"


class _Footage(NamedTuple):
    """What a video shows, for each frame that a track spans."""

    numbers: np.ndarray
    poses: np.ndarray  # [frames, 2]: the `Similarity` to the first frame of the shot.
    shot_ids: np.ndarray
    is_measured: np.ndarray
    image_changes: np.ndarray  # For each row of the track instead.


def locate_targets(recording: Recording, uses_video: bool, notify: MessageCallback) -> np.ndarray:
    """Returns a row of `LOCATION_DTYPE` for each row of the track. Without a video, the camera is static."""
    rows = recording.rows
    locations = np.zeros(len(rows), LOCATION_DTYPE)
    locations[["frame", "time", "id", "lost"]] = rows[["frame", "time", "id", "lost"]]
    x, y = track_table.get_centers(rows).T
    locations["center"] = locations["image_center"] = x * recording.pixel_aspect + 1j * y
    locations["size"] = np.sqrt(rows["w"] * rows["h"])
    if uses_video and (footage := _load_footage(recording, notify)):
        indices = np.searchsorted(footage.numbers, rows["frame"]).clip(max=len(footage.numbers) - 1)
        linears, offsets = footage.poses[indices].T
        locations["center"] = linears * locations["center"] + offsets
        locations["size"] *= abs(linears)
        locations["shot"], locations["image_change"] = footage.shot_ids[indices], footage.image_changes
        _report_footage(footage, notify)
    return locations


def format_list(items: Sequence[object]) -> str:
    """Joins the first few of `items` with commas."""
    return ", ".join([*map(str, items[:MAX_LISTED_ITEMS]), *["..."] * (len(items) > MAX_LISTED_ITEMS)])


def _load_footage(recording: Recording, notify: MessageCallback) -> _Footage | None:
    metadata, source = recording.metadata, recording.source
    try:
        if source is None and metadata and metadata.path:
            source = open_video(metadata.path, metadata, notify)
        if source:
            return _scan_video(source, recording)
        cause = "the track's video is unknown" + ("" if metadata else ", with its rate and pixel aspect")
    except InputError as error:
        if metadata and recording.source:  # The caller named a video that is certainly not the track's.
            raise
        cause = f"the track's video cannot be used ({error})"
    notify(f"{cause}, {IMAGE_FALLBACK}: name it with --video")
    return None


def _scan_video(source: Source, recording: Recording) -> _Footage:
    rows = recording.rows
    tracker, previous_pixels, image_changes, results = None, None, np.zeros(len(rows)), []
    with contextlib.closing(sources.prefetch_frames(_read_working_frames(source, recording))) as frames:
        for number, row_indices, image, sample in frames:
            pose, is_measured = tracker.step(image) if tracker else (Similarity(), True)
            tracker = tracker or camera_motion.CameraTracker(image)
            results.append((number, pose, is_measured, sample))
            if len(row_indices) and rows["frame"][row_indices[0]] == number:
                if previous_pixels is not None:
                    image_changes[row_indices] = _measure_changes(image.pixels - previous_pixels, image.boxes)
                previous_pixels = image.pixels
    if not results:
        raise InputError(f"the input has no frames from {rows['frame'][0]} to {rows['frame'][-1]}")
    numbers, poses, measured_flags, samples = zip(*results, strict=True)
    is_cut = cuts.detect_cuts(samples) & ~np.array(measured_flags)
    shots = itertools.pairwise([0, *np.flatnonzero(is_cut), len(poses)])
    shot_poses = [camera_motion.normalize_poses(poses[start:stop], image) for start, stop in shots]
    return _Footage(
        np.array(numbers), np.vstack(shot_poses), np.cumsum(is_cut), is_cut | measured_flags, image_changes
    )


def _read_working_frames(
    source: Source, recording: Recording
) -> Generator[tuple[int, np.ndarray, MaskedImage, np.ndarray], None, None]:
    """Yields each frame's number, the indices of the rows that mask it, its working image and its sample."""
    rows = recording.rows
    numbers, boxes = rows["frame"].copy(), track_table.get_boxes(rows)
    frames = video_metadata.read_matching_frames(source, rows, recording.metadata, check_times=False)
    for frame in sources.take_until(frames, numbers[-1], np.inf):
        # A frame without rows is masked with the boxes of the last one that has some.
        if stop := np.searchsorted(numbers, frame.number, "right"):
            start = np.searchsorted(numbers, numbers[stop - 1])
            indices, pixels = start + np.flatnonzero(~rows["lost"][start:stop]), frame.luma_or_pixels
            image = camera_motion.make_working_image(pixels, boxes[indices], recording.pixel_aspect)
            yield frame.number, indices, image, cuts.sample_pixels(pixels)


def _measure_changes(difference: np.ndarray, boxes: np.ndarray) -> list[float]:
    """Returns the root mean square of `difference` in each of `boxes`."""
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:] + 1]).clip(0).astype(int).tolist()
    regions = (difference[top:bottom, left:right] for left, top, right, bottom in corners)
    return [float(np.square(region).sum() / max(region.size, 1)) ** 0.5 for region in regions]


def _report_footage(footage: _Footage, notify: MessageCallback) -> None:
    numbers, zooms = footage.numbers, abs(footage.poses[:, 0])
    if (footage.poses != Similarity()).any():
        zoom = zooms.max() / zooms.min()
        zoom_text = f" and zooms or advances by a factor of {zoom:.2g}" if zoom > MIN_REPORTED_ZOOM else ""
        notify(
            f"the camera moves{zoom_text}, so motion is measured against the background, in the pixels of "
            f"frame {numbers[0]}: --coordinates=image measures it in the image"
        )
        if cut_numbers := numbers[1:][np.diff(footage.shot_ids) > 0].tolist():
            notify(f"the coordinates and their scale restart at the cut on frame {format_list(cut_numbers)}")
    if len(numbers) > 1 and not footage.is_measured[1:].any():
        notify(f"the background cannot be measured, {IMAGE_FALLBACK}")
    elif intervals := find_intervals(~footage.is_measured):
        bounds = [dict.fromkeys(numbers[[interval[0], interval[-1]]].astype(str)) for interval in intervals]
        notify(
            f"the background cannot be measured on {(~footage.is_measured).sum()} of {len(numbers)} frames "
            f"({format_list([' to '.join(pair) for pair in bounds])}), where motion may include the camera's"
        )
