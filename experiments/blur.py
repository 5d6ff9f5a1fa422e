"""Measures how often the default blur shows its target, and how much of the video it covers.

usage: python -m experiments.blur DATASET [flags]
"""

import math
from pathlib import Path

import numpy as np
import pandas as pd

import deeptrackjax
from deeptrackjax.cli import process
from deeptrackjax.core.tracker import Tracker
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.io import datasets
from deeptrackjax.io.annotations import track_files
from deeptrackjax.io.video.frames import DEFAULT_FRAME_RATE
from deeptrackjax.postprocess import blur
from deeptrackjax.tracking import factory
from experiments.common import experiment

MAX_VISIBLE_FRACTION = 0.1  # Of the true box. A frame that shows more is a leak.


def main(arguments: list[str]) -> None:
    """Tracks each sequence from its first box, and writes the table of its blur."""
    parser = experiment.make_parser(__doc__, "DATASET")
    parser.add_flag("list", "sequences", [], "The sequences to use; by default all.")
    (dataset,), spec = parser.parse_with_tracker(arguments)
    sequences = datasets.find_sequences(Path(dataset).absolute(), parser.values.sequences)
    tracker = factory.get_cached_tracker(spec)
    frames = pd.concat(measure_blur(tracker, sequence) for sequence in sequences)
    data = (100 * frames.mean()).to_frame().T
    data.insert(0, "Tracker", tracker.name)
    title = f"The default blur on {len(frames)} frames of {len(sequences)} sequences"
    experiment.write_table(ResultTable(title, data), experiment.make_output_directory(parser) / "blur")


def measure_blur(tracker: Tracker, sequence: datasets.Sequence) -> pd.DataFrame:
    """Returns, for each frame, whether it leaks, whether it is covered whole, and the covered fraction."""
    ground_truth, size = sequence.ground_truth - sequence.origin, sequence.frame_size
    estimates = deeptrackjax.track(sequence.read_frames(), ground_truth[0], tracker)
    packed_rows = b"".join(track_files.pack_rows(n, n, {0: estimate}) for n, estimate in enumerate(estimates))
    rows = deeptrackjax.read_track(track_files.unpack_rows(packed_rows))
    coverage = blur.compute_coverage(rows, size, range(len(rows)), DEFAULT_FRAME_RATE)
    is_whole = np.array([coverage.is_frame_whole(number) for number in range(len(rows))])
    regions = np.where(is_whole[:, None], (0, 0, *size), coverage.regions[0][1])
    targets = np.hstack([ground_truth[:, :2], ground_truth[:, :2] + ground_truth[:, 2:]]).clip(0, size * 2)
    hidden_areas = _compute_areas(targets.clip(np.tile(regions[:, :2], 2), np.tile(regions[:, 2:], 2)))
    is_leak = sequence.is_visible & (hidden_areas < (1 - MAX_VISIBLE_FRACTION) * _compute_areas(targets))
    covered_fractions = _compute_areas(regions) / math.prod(size)
    return pd.DataFrame(
        {"Leaks (%)": is_leak, "Blurred whole (%)": is_whole, "Area blurred (%)": covered_fractions}
    )


def _compute_areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).prod(axis=1)


if __name__ == "__main__":
    process.run_process(main)
