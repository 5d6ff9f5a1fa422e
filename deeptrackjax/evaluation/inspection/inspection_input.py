"""The frames to inspect, with their ground truth if there is any."""

from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation.scenes import Scene
from deeptrackjax.io import datasets
from deeptrackjax.io.annotations import box_files
from deeptrackjax.io.video import sources
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE, Frame, MessageCallback, Source


class InspectionInput(NamedTuple):
    """A source of frames. Its ground truth is drawn and scored against, and never passed to the tracker."""

    name: str
    source: Source
    ground_truth: np.ndarray | None  # `[frames, 4]` from frame 0 on, with NaN where the target is absent.

    def get_ground_truth_box(self, frame_number: int) -> np.ndarray:
        """Returns the box on `frame_number`, or NaN if there is none."""
        if self.ground_truth is None or frame_number >= len(self.ground_truth):
            return np.full(4, np.nan)
        return self.ground_truth[frame_number]


class _SequenceSource(Source):
    """The frames that a sequence's ground truth covers, numbered like its rows."""

    frame_rate = DEFAULT_FRAME_RATE

    def __init__(self, sequence: datasets.Sequence) -> None:
        self._sequence = sequence
        self.frame_count: int | None = len(sequence.ground_truth) if len(sequence.ground_truth) > 1 else None

    def read_frames(self, start: int = 0) -> Generator[Frame, None, None]:
        for number, pixels in enumerate(self._sequence.read_frames(start), start):
            yield Frame(number, number / self.frame_rate, pixels)


def open_input(name: str | None, ground_truth_path: Path | None, notify: MessageCallback) -> InspectionInput:
    """Opens the input of `inspect`.

    Args:
        name: A data set's sequence, any other source of frames, or None for the generated scene.
        ground_truth_path: A file with one box per frame. A sequence defaults to its own.
        notify: Receives warnings about the source.
    """
    if name is None:
        if ground_truth_path:
            raise InputError("--truth needs an INPUT")
        scene = Scene()
        return InspectionInput("the generated scene", scene, scene.ground_truth)
    if sequence := _find_sequence(Path(name), ground_truth_path):
        boxes = np.where(sequence.is_visible[:, None], sequence.ground_truth - sequence.origin, np.nan)
        return InspectionInput(sequence.name, _SequenceSource(sequence), boxes)
    source, ground_truth = sources.open_source(name, notify=notify), None
    if ground_truth_path:
        ground_truth = box_files.read_ground_truth(ground_truth_path)
        is_valid = np.isfinite(ground_truth).all(axis=1) & (ground_truth[:, 2:] > 0).all(axis=1)
        ground_truth[~is_valid] = np.nan
    return InspectionInput(Path(name).absolute().name, source, ground_truth)


def _find_sequence(directory: Path, ground_truth_path: Path | None) -> datasets.Sequence | None:
    """Returns the sequence in `directory`, or None if there is none or `ground_truth_path` is not its own."""
    if not any(any(directory.glob(pattern)) for pattern in datasets.GROUND_TRUTH_FILES):
        return None
    sequences = datasets.find_sequences(directory)
    if ground_truth_path:
        matches = (item for item in sequences if item.ground_truth_path.samefile(ground_truth_path))
        return next(matches, None)
    if len(sequences) > 1:
        raise InputError(
            f"{directory} has several targets: choose one, as in --truth={sequences[0].ground_truth_path}"
        )
    return sequences[0]
