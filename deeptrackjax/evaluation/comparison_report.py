"""Writes a comparison as a table, a figure and JSON."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from deeptrackjax.core.specs import COMPONENT_NAMES
from deeptrackjax.evaluation import plots, tables, variants
from deeptrackjax.evaluation.comparison import CONFIDENCE_LEVEL, MIN_SEQUENCES, Comparison, PairedDifference
from deeptrackjax.evaluation.tables import ResultTable
from deeptrackjax.io import output_files

FORMAT_VERSION = 1
MAX_TRAINING_RATIO = 1.5  # A note warns if the variants' fractions of trained frames differ by more.
HEADINGS = {
    "name": "Arm",
    "auc": "AUC",
    "change": "Change",
    "low": "Low",
    "high": "High",
    "verdict": "Verdict",
    "trained": "Frames trained",
    "fps": "FPS",
}
FORMATS = {"Change": "+.3f", "Low": "+.3f", "High": "+.3f", "Frames trained": ".2f", "FPS": ".0f"}


def check_outputs(stem: Path) -> None:
    """Raises `InputError` if the files of a comparison at `stem` would replace any of the user's."""
    names = [stem.name + suffix for suffix in (".json", *plots.FIGURE_SUFFIXES, *tables.SUFFIXES)]
    output_files.check_directory(stem.parent, names, signature=(names[0], '"arms": ['))


def write_comparison(comparison: Comparison, record: dict[str, Any], stem: Path) -> None:
    """Writes the `record` of `comparison` as JSON, and its figure, to the path `stem` plus a suffix."""
    output_files.write_text(stem.with_name(f"{stem.name}.json"), json.dumps(record, indent=2) + "\n")
    plot_differences(comparison, record["title"], stem.with_name(f"{stem.name}.png"))


def make_table(record: dict[str, Any]) -> ResultTable:
    """Returns the table of a `record` from `make_record`."""
    data = pd.DataFrame(record["arms"], columns=list(HEADINGS)).rename(columns=HEADINGS)
    return ResultTable(record["title"], data, FORMATS, best={"AUC": "max"}, notes=record["notes"])


def make_record(comparison: Comparison, title: str, notes: list[str]) -> dict[str, Any]:
    """Returns the contents of comparison.json. `notes` follow the comparison's own."""
    sequence_names = [sequence.name for sequence in comparison.sequences]
    entries = []
    for scores, difference in zip(comparison.scores, [None, *comparison.differences], strict=True):
        spec = scores.run.resolve_spec()
        entry = {"name": scores.run.name, "auc": float(scores.aucs.mean())}
        if difference is not None:
            low, high = difference.interval or (None, None)
            entry |= {"change": float(difference.by_sequence.mean()), "low": low, "high": high}
        entry |= {
            "verdict": get_verdict(difference),
            "trained": float(scores.trained_fraction),
            "fps": float(scores.fps),
            "tracker": variants.format_value(scores.run.tracker),
            "loss": variants.format_value(scores.run.loss),
            **{name: variants.format_value(spec.components.get(name)) for name in COMPONENT_NAMES},
            "weights": scores.run.weights,
            "settings": spec.config.as_dict(),
            "seed": scores.run.seed,
            "run": scores.directory.name,
            "sequences": dict(zip(sequence_names, scores.aucs.tolist(), strict=True)),
        }
        entries.append(entry)
    return {
        "format_version": FORMAT_VERSION,
        "title": title,
        "clips": comparison.protocol.clip_count,
        "frames": comparison.protocol.clip_length,
        "level": CONFIDENCE_LEVEL,
        "arms": entries,
        "notes": [*_make_notes(comparison), *notes],
    }


def get_verdict(difference: PairedDifference | None) -> str:
    """Returns the conclusion that `difference` supports. The baseline's difference is None."""
    if difference is None:
        return "baseline"
    if not difference.by_sequence.any():
        return "same scores"
    if difference.interval is None:
        return "too little data"
    low, high = difference.interval
    return "better" if low > 0 else "worse" if high < 0 else "unresolved"


@plots.use_plot_style
def plot_differences(comparison: Comparison, title: str, path: Path) -> Path:
    """Plots each variant's mean difference with its interval, and its difference on each sequence."""
    baseline_name, *names = (scores.run.name for scores in comparison.scores)
    max_name_length = max(map(len, names), default=0)
    figure = Figure(figsize=(7.5 + 0.07 * max_name_length, 1.3 + 0.4 * len(names)), layout="constrained")
    mean_axes, sequence_axes = figure.subplots(1, 2, sharey=True)
    for row, (values, interval) in enumerate(comparison.differences):
        mean_axes.plot(interval or [], [row, row] if interval else [], color="black")
        mean_axes.plot(values.mean(), row, "o", color="black")
        jitter = np.linspace(-0.25, 0.25, len(values) + 2)[1:-1]
        sequence_axes.plot(values, row + jitter, ".", color="C0", alpha=0.6)
    for axes in mean_axes, sequence_axes:
        axes.axvline(0, color="gray", linewidth=0.8, zorder=0)
        axes.locator_params(axis="x", nbins=6)
        axes.grid(alpha=0.3, axis="x")
    has_intervals = len(comparison.sequences) >= MIN_SEQUENCES
    mean_axes.set_title(
        f"Mean, with its {CONFIDENCE_LEVEL:.0%} interval" if has_intervals else "Mean (too little data)"
    )
    sequence_axes.set_title("Each sequence")
    mean_axes.set_yticks(range(len(names)), names)
    mean_axes.set_ylim(max(len(names), 1) - 0.5, -0.5)
    figure.suptitle(title)
    figure.supxlabel(f"Change in AUC from {baseline_name}", fontsize="medium")
    return plots.save_figure(figure, path)


def _make_notes(comparison: Comparison) -> list[str]:
    clip_count, clip_length, seed_count = comparison.protocol
    sequence_count, comparison_count = len(comparison.sequences), len(comparison.differences)
    notes = [f"Sequences: {sequence_count}. Clips of each: {clip_count}, of up to {clip_length} frames."]
    if seed_count > 1:
        notes[0] += f" Seeds for each clip: {seed_count}."
    if sequence_count < MIN_SEQUENCES:
        notes.append(f"A confidence interval needs at least {MIN_SEQUENCES} sequences, so none is given.")
    else:
        correction = f", Bonferroni-corrected for {comparison_count} comparisons" * (comparison_count > 1)
        notes[0] += f" Low to high is a paired {CONFIDENCE_LEVEL:.0%} interval over sequences{correction}."
    fractions = [scores.trained_fraction for scores in comparison.scores]
    if max(fractions) > MAX_TRAINING_RATIO * min(fractions):
        notes.append("Some variants train on far more frames than others, which may itself explain a change.")
    return notes
