"""OpenCV's trackers with their default parameters, as baselines. This module does not import JAX.

As a script, it is the equivalent of `deeptrackjax track` for an OpenCV user:
python -m experiments.benchmarks.baselines VIDEO NANOTRACK_DIRECTORY X,Y,W,H
"""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from deeptrackjax.core.errors import InputError

BASELINES = ("NanoTrack", "CSRT")


def track_frames(
    name: str, nanotrack_directory: Path | None, frames: Iterable[np.ndarray], box: Iterable[float]
) -> Iterator[tuple[tuple, bool]]:
    """Yields the box on each frame, and whether the target is lost. A lost target keeps its last box.

    Args:
        name: One of `BASELINES`.
        nanotrack_directory: Has NanoTrack's two ONNX files.
        frames: BGR frames.
        box: The target on the first frame.
    """
    cv2, frames, box = import_opencv(), iter(frames), tuple(box)
    if name == "CSRT":
        tracker = cv2.TrackerCSRT_create()
    else:
        assert nanotrack_directory
        params = cv2.TrackerNano_Params()
        params.backbone, params.neckhead = (
            _find_model(nanotrack_directory, part) for part in ("backbone", "head")
        )
        tracker = cv2.TrackerNano_create(params)
    last_box = tuple(round(float(value)) for value in box)
    tracker.init(next(frames), last_box)
    yield box, False
    for frame in frames:
        is_found, predicted_box = tracker.update(frame)
        last_box = predicted_box if is_found else last_box
        yield last_box, not is_found


def import_opencv() -> ModuleType:
    """Returns the `cv2` module, or raises `InputError` with the command that installs it."""
    try:
        import cv2
    except ImportError as error:
        raise InputError("--peers needs OpenCV: pip install 'deeptrackjax[peers]'") from error
    return cv2


def convert_to_bgr(frames: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Returns RGB or grayscale `frames` in OpenCV's channel order."""
    cv2 = import_opencv()
    return [
        cv2.cvtColor(frame, cv2.COLOR_RGB2BGR if frame.ndim == 3 else cv2.COLOR_GRAY2BGR) for frame in frames
    ]


def _find_model(directory: Path, part: str) -> str:
    if path := next(directory.rglob(f"nanotrack_{part}*.onnx"), None):
        return str(path)
    raise InputError(f"{directory} has no nanotrack_{part}_sim.onnx")


def main(video_path: str, nanotrack_directory: str, box: str) -> None:
    """Prints NanoTrack's box on each frame of a video as CSV."""

    def read_frames() -> Iterator[np.ndarray]:
        capture = import_opencv().VideoCapture(video_path)
        while (frame := capture.read()[1]) is not None:
            yield frame

    print("x,y,w,h", flush=True)
    for row, _ in track_frames(
        "NanoTrack", Path(nanotrack_directory), read_frames(), map(float, box.split(","))
    ):
        print(*row, sep=",", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
