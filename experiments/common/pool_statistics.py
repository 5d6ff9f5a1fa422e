"""Statistics of DeepTrack's pool of CNNs over whole sequences, from each step's diagnostics."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from deeptrackjax.core.marks import Mark
from deeptrackjax.core.tracker import Tracker
from deeptrackjax.evaluation import comparison, metrics
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.io.datasets import Sequence
from deeptrackjax.io.video.frames import Frame
from deeptrackjax.tracking.loop import track_with_info

MIN_IDLE_FRAMES = 30  # A CNN counts as older after this many frames without being selected or stored.


class PoolStatistics(NamedTuple):
    """The statistics of one pass over one sequence."""

    auc: float
    final_size: float
    switch_fraction: float  # Of frames whose CNN was neither selected nor stored on the previous frame.
    reuse_fraction: float  # Of frames whose CNN had been idle for at least `MIN_IDLE_FRAMES`.


def tabulate_pool_statistics(
    trackers: Mapping[str, Tracker], sequences: list[Sequence], seed_count: int, notes: list[str]
) -> ResultTable:
    """Returns a table with a row per variant, which includes its change in AUC from the first.

    Args:
        trackers: The variants, by name.
        sequences: The sequences to track.
        seed_count: The number of passes over each sequence. No two passes of a variant share a seed.
        notes: Further paragraphs below the table.
    """
    seeds = np.arange(seed_count * len(sequences)).reshape(seed_count, -1).T.tolist()
    statistics = np.array(  # [variants, sequences, seeds, fields]
        [
            [[measure_pool(tracker, s, seed) for seed in seeds[index]] for index, s in enumerate(sequences)]
            for tracker in trackers.values()
        ]
    )
    differences = [None, *comparison.compute_paired_differences(statistics[..., 0])]
    rows = []
    for name, means, difference in zip(trackers, statistics.mean(axis=(1, 2)), differences, strict=True):
        mean, interval = PoolStatistics(*means), difference and difference.interval
        rows.append(
            {
                "Arm": name,
                "AUC": mean.auc,
                "Change": difference and difference.by_sequence.mean(),
                "95% interval": "{:+.3f} to {:+.3f}".format(*interval) if interval else None,
                "Last pool size": mean.final_size,
                "Winner changes": mean.switch_fraction,
                "An older CNN returns": mean.reuse_fraction,
            }
        )
    title = f"The pool on {len(sequences)} sequences, with {seed_count} seeds each"
    note = (
        f"The last two columns are fractions of frames. An older CNN was idle for {MIN_IDLE_FRAMES} frames."
    )
    formats = {"Change": "+.3f", "Last pool size": ".1f"}
    return ResultTable(title, pd.DataFrame(rows), formats, notes=[note, *notes], na_rep="-")


def measure_pool(tracker: Tracker, sequence: Sequence, seed: int) -> PoolStatistics:
    """Tracks all of `sequence` with the random `seed`, and reads the pool after every frame."""
    ground_truth = sequence.ground_truth - sequence.origin
    frames = (Frame(number, 0, image) for number, image in enumerate(sequence.read_frames()))
    boxes, selected_slots, stored_slots, pool_size = [], [], [], 0
    for _, estimate, info in track_with_info(tracker, frames, Mark(ground_truth[0]), seed):
        boxes.append(estimate.box)
        if info and info.pool:
            selected_slots.append(int(info.pool.selected))
            stored_slots.append(int(info.pool.stored))
            pool_size = np.isfinite(info.pool.ranks).sum()
    idle_frames = count_idle_frames(selected_slots, stored_slots)
    auc = metrics.METRICS["auc"](
        metrics.compute_errors(np.array(boxes), ground_truth).select(sequence.is_visible)
    )
    return PoolStatistics(auc, pool_size, (idle_frames > 0).mean(), (idle_frames >= MIN_IDLE_FRAMES).mean())


def count_idle_frames(selected_slots: list[int], stored_slots: list[int]) -> np.ndarray:
    """Returns, for each frame, the number of frames since its selected slot was last selected or stored."""
    last_used, idle_frames = {0: -1}, []
    for frame_index, (selected, stored) in enumerate(zip(selected_slots, stored_slots, strict=True)):
        idle_frames.append(frame_index - 1 - last_used[selected])
        last_used[selected] = last_used[stored] = frame_index
    return np.array(idle_frames)
