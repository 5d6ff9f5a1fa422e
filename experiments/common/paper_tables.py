"""Tables in the papers' layout: measured scores above reported ones, with a column for each sequence."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from deeptrackjax.evaluation import tables
from deeptrackjax.evaluation.scoring import RunScores
from deeptrackjax.evaluation.tables import ResultTable

# A paper's table, by tracker and then by sequence name. Each tuple has one value per metric.
ReportedScores = Mapping[str, Mapping[str, tuple[float, ...]]]


class Metric(NamedTuple):
    """A metric, and how a paper displays it."""

    name: str  # "fps", or a key of `metrics.METRICS`.
    number_format: str
    scale: float = 1  # 100 for a percentage.
    best: str = "max"


def make_reported_scores(
    sequence_names: tuple[str, ...], rows: Mapping[str, list[tuple[float, ...]]]
) -> ReportedScores:
    """Returns a paper's table from each tracker's entry of `rows`, in the order of `sequence_names`."""
    return {tracker: dict(zip(sequence_names, row, strict=True)) for tracker, row in rows.items()}


def compute_metric(scores: RunScores, metric: Metric) -> np.ndarray:
    """Returns `metric` for a run's `scores`, as `[sequences, seeds]`. The speed has only the first seed."""
    if metric.name != "fps":
        return scores.compute_metric(metric.name) * metric.scale
    frame_rates = [len(seconds) / seconds.sum() for seconds in scores.read_frame_times()]
    return np.array(frame_rates or [np.nan] * len(scores.errors))[:, None]


def tabulate_by_sequence(
    title: str,
    run_scores: list[RunScores],
    metrics: list[Metric],
    reported_scores: ReportedScores,
    notes: list[str],
) -> ResultTable:
    """Returns a table with a row per tracker, a column per sequence, and the mean.

    Sequences that the paper lacks follow the mean and are excluded from it, so that all rows are comparable.

    Args:
        title: The table's title.
        run_scores: The measured runs, which cover the same sequences in the same order.
        metrics: The metrics in each cell.
        reported_scores: The paper's values of `metrics`.
        notes: Paragraphs below the table.
    """
    names = [sequence.name for sequence in run_scores[0].errors]
    paper_names = [name for name in names if any(name in row for row in reported_scores.values())] or names
    extra_names = [name for name in names if name not in paper_names]

    def make_row(label: str, values: Mapping[str, list[np.ndarray]]) -> dict:
        """`values` has each sequence's `[seeds]` array for each metric."""
        means = [
            np.mean([values[name][index] for name in paper_names], axis=0) for index in range(len(metrics))
        ]
        cells = [*((name, values[name]) for name in paper_names), ("Mean", means)]
        cells += [(name, values[name]) for name in extra_names if name in values]
        row: dict = {"Tracker": label}
        for heading, cell in cells:
            for metric, seed_values in zip(metrics, cell, strict=True):
                row |= tables.summarize_seeds((heading, metric.name), seed_values)
        return row

    rows = []
    for scores in run_scores:
        by_sequence = map(list, zip(*(compute_metric(scores, metric) for metric in metrics), strict=True))
        rows.append(make_row(f"{scores.name} (measured)", dict(zip(names, by_sequence, strict=True))))
    for tracker, reported in reported_scores.items():
        if reported.keys() >= set(paper_names):
            values = {name: [np.array([value]) for value in reported[name]] for name in paper_names}
            rows.append(make_row(f"{tracker} (paper)", values))
    if extra_names:
        notes = [*notes, f"Not in the paper, and left out of every mean: {', '.join(extra_names)}."]
    formats = {metric.name: metric.number_format for metric in metrics}
    best = {metric.name: metric.best for metric in metrics}
    return ResultTable(title, pd.DataFrame(rows), formats, best=best, notes=notes, na_rep="-")
