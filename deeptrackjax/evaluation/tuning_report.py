"""Writes the result of a search as JSON, text and figures."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from deeptrackjax.evaluation import comparison_report, plots, tuning
from deeptrackjax.evaluation.comparison import CONFIDENCE_LEVEL, MIN_SEQUENCES
from deeptrackjax.evaluation.tuning import Tuning
from deeptrackjax.evaluation.variants import Run
from deeptrackjax.io import output_files
from deeptrackjax.tracking import registry

Record = dict[str, Any]  # The contents of tuning.json.

FORMAT_VERSION = 1
RESULT_FILE = "tuning.json"
FIGURE_NAMES = ("search", "parameters")
MAX_PANEL_COLUMNS = 3
TREND_BANDWIDTH = 0.12  # As a fraction of a parameter's range.
CHANGE_LABEL = "Change in AUC from the defaults"
BLUE, ORANGE, _, RED = plots.COLORS[:4]


def check_outputs(directory: Path) -> None:
    """Raises `InputError` if the files of a search in `directory` would replace any of the user's."""
    figure_names = [name + suffix for name in FIGURE_NAMES for suffix in plots.FIGURE_SUFFIXES]
    names = [RESULT_FILE, tuning.CHECKPOINT_FILE, *figure_names]
    output_files.check_directory(directory, names, signature=(tuning.CHECKPOINT_FILE, '{"identity": {'))


def make_record(search: Tuning, title: str, notes: list[str]) -> Record:
    """Returns the contents of tuning.json. `notes` follow the search's own."""
    space, defaults, winner, difference = search.space, search.trials[0], search.winner, search.difference
    assert difference.interval
    trials = [
        {
            "values": space.get_values(trial.point),
            "status": tuning.get_status(trial, defaults),
            "change": None if trial.error or not trial.aucs else tuning.compute_change(trial, defaults),
            "clips": len(trial.aucs),
            "error": trial.error,
        }
        for trial in search.trials
    ]
    held_out_names = [sequence.name for sequence in search.split.held_out]
    return {
        "format_version": FORMAT_VERSION,
        "title": title,
        "best": space.get_values(winner.point),
        "change": float(difference.by_sequence.mean()),
        "low": difference.interval[0],
        "high": difference.interval[1],
        "verdict": comparison_report.get_verdict(difference),
        "auc": float(np.mean([auc or 0 for auc in winner.held_out_aucs.values()])),
        "changes": dict(zip(held_out_names, difference.by_sequence.tolist(), strict=True)),
        "defaults": space.get_values(None),
        "flags": _format_flags(space.make_run("", winner.point)),
        "space": {item.name: item.make_record() for item in space.dimensions},
        "split": {
            "search": sorted(sequence.name for sequence in search.split.search),
            "held_out": held_out_names,
        },
        "clips": search.protocol.clip_count,
        "frames": search.protocol.clip_length,
        "seed": space.run.seed,
        "level": CONFIDENCE_LEVEL,
        "notes": [*_make_notes(search, trials), *notes],
        "best_trial": winner.number,
        "trials": trials,
    }


def format_summary(record: Record) -> str:
    """Returns what the command prints."""
    lines = [
        record["title"],
        f"Best: {tuning.format_values(record['best'])}",
        f"Defaults: {tuning.format_values(record['defaults'])}",
        "Change in AUC on held-out sequences: {change:+.3f}, with a {level:.0%} interval of {low:+.3f} to "
        "{high:+.3f}: {verdict}".format_map(record),
    ]
    if record["flags"]:
        lines.append(f"To use it: {record['flags']}")
    return "\n".join([*lines, "", *record["notes"]])


def write_tuning(record: Record, directory: Path) -> None:
    """Writes tuning.json and the figures to `directory`."""
    output_files.write_text(directory / RESULT_FILE, json.dumps(record, indent=2, default=str) + "\n")
    for name, plot in zip(FIGURE_NAMES, (plot_history, plot_parameters), strict=True):
        plot(record, directory / f"{name}.png")


@plots.use_plot_style
def plot_history(record: Record, path: Path) -> Path:
    """Plots each trial's change in order, and beside them the winner's on the held-out sequences."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, held_out_axes = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    trials = record["trials"]
    _plot_trials(axes, record, np.arange(len(trials)))
    complete_changes = [trial["change"] if trial["status"] == "complete" else np.nan for trial in trials]
    axes.plot(np.fmax.accumulate(complete_changes), drawstyle="steps-post", color=BLUE, label="Best so far")
    axes.set(title="Search sequences", xlabel="Trial", ylabel=CHANGE_LABEL)
    axes.locator_params(axis="x", integer=True)
    changes = list(record["changes"].values())
    held_out_axes.plot([0, 0], [record["low"], record["high"]], color="black")
    held_out_axes.plot(0, record["change"], "*", color=ORANGE, markersize=13)
    held_out_axes.plot(np.linspace(0.8, 1.2, len(changes)), changes, ".", color=ORANGE)
    held_out_axes.axhline(0, color="gray", linewidth=0.8, zorder=0)
    held_out_axes.set_xticks([0, 1], [f"Mean, {record['level']:.0%}\ninterval", "Each\nsequence"])
    held_out_axes.set(title="Winner, held out", xlim=(-0.6, 1.6))
    figure.suptitle(record["title"])
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return plots.save_figure(figure, path)


@plots.use_plot_style
def plot_parameters(record: Record, path: Path) -> Path:
    """Plots each trial's change against each parameter, with a trend that averages over the others."""
    column_count = min(len(record["space"]), MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(record["space"]) / column_count)
    figure = Figure(figsize=(max(3.2 * column_count, 6.5), 1 + 2.6 * row_count), layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False)
    for axes, (name, domain) in zip(panels.flat, record["space"].items(), strict=False):
        values = [trial["values"][name] for trial in record["trials"]]
        if choices := domain.get("choices"):
            positions = np.array([choices.index(value) if value in choices else np.nan for value in values])
            axes.set_xticks(range(len(choices)), map(str, choices), rotation=30 * (len(str(choices)) > 30))
            axes.set_xlim(-0.5, len(choices) - 0.5)
            means = _compute_trend(record, positions, np.arange(len(choices)), TREND_BANDWIDTH)
            axes.plot(means, "_", color="black", markersize=24, label="Trend")
        else:
            positions = np.array([value if isinstance(value, int | float) else np.nan for value in values])
            grid = (np.geomspace if domain["log"] else np.linspace)(domain["low"], domain["high"], 50)
            scale = np.ma.log if domain["log"] else np.asarray
            bandwidth = TREND_BANDWIDTH * np.ptp(scale(grid))
            trend = _compute_trend(
                record, np.ma.filled(scale(positions), np.nan), np.array(scale(grid)), bandwidth
            )
            axes.plot(grid, trend, color="black", label="Trend")
            if domain["log"]:
                axes.set_xscale("log", nonpositive="mask")
                axes.xaxis.set_major_formatter("{x:g}")  # The default labels are mathematical text.
                axes.minorticks_off()
                axes.set_xticks([float(f"{tick:.2g}") for tick in np.geomspace(grid[0], grid[-1], 5)])
        _plot_trials(axes, record, positions)
        axes.set_xlabel(name)
    for axes in panels.flat[len(record["space"]) :]:
        axes.remove()
    figure.suptitle(record["title"])
    figure.supylabel(CHANGE_LABEL, fontsize="medium")
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    return plots.save_figure(figure, path)


def _plot_trials(axes: Axes, record: Record, positions: np.ndarray) -> None:
    """Draws each trial at its x coordinate in `positions`. Failed trials are at the bottom edge."""
    statuses = np.array([trial["status"] for trial in record["trials"]])
    changes = np.array([trial["change"] for trial in record["trials"]], float)
    styles: dict[str, dict[str, Any]] = {
        "complete": {"marker": "o", "color": BLUE},
        "pruned": {"marker": "o", "color": "gray", "markerfacecolor": "none"},
        "failed": {"marker": "x", "color": RED, "transform": axes.get_xaxis_transform()},
    }
    for status, style in styles.items():
        if (mask := statuses == status).any():
            heights = np.full(mask.sum(), 0.03) if status == "failed" else changes[mask]
            axes.plot(
                positions[mask], heights, linestyle="", markersize=4.5, label=status.capitalize(), **style
            )
    best = record["best_trial"]
    axes.plot(positions[best], changes[best], "*", color=ORANGE, markersize=13, label="Winner")
    axes.axhline(0, color="gray", linewidth=0.8, zorder=0)


def _compute_trend(record: Record, positions: np.ndarray, grid: np.ndarray, bandwidth: float) -> np.ndarray:
    """Returns a Gaussian kernel regression of the changes at `grid`, or NaN where no trial is near."""
    changes = np.array([trial["change"] for trial in record["trials"]], float)
    mask = np.isfinite(changes + positions)
    # Trials have equal weights. Weighting by clips would favor those that were lucky enough to be kept.
    weights = np.exp(-0.5 * ((grid[:, None] - positions[mask]) / bandwidth) ** 2)
    totals = weights.sum(axis=1)
    return weights @ changes[mask] / np.where(totals > 0.1, totals, np.nan)


def _format_flags(run: Run) -> str | None:
    """Returns the flags that select `run` in any command, or None if it has an object in place of a name."""
    spec, default_config = run.resolve_spec(), registry.find_spec(run.tracker).config
    names = {"tracker": run.tracker, "loss": run.loss, "weights": run.weights, **spec.components}
    if not all(value is None or isinstance(value, str) for value in names.values()):
        return None
    settings = {
        name: ",".join(map(str, value)) if isinstance(value, tuple) else value
        for name, value in vars(spec.config).items()
        if value != getattr(default_config, name)
    }
    flags = [(name, value) for name, value in (*names.items(), *settings.items()) if value is not None]
    return " ".join(f"--{name}={shlex.quote(str(value))}" for name, value in flags)


def _make_notes(search: Tuning, trials: list[dict[str, Any]]) -> list[str]:
    defaults, winner, held_out_count = search.trials[0], search.winner, len(search.split.held_out)
    statuses = [trial["status"] for trial in trials]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    notes = [f"Trials: {counts}. Sequences: {len(search.split.search)} searched, {held_out_count} held out."]
    if failed := next((trial for trial in trials if trial["error"]), None):
        notes.append(
            f"The first failure was with {tuning.format_values(failed['values'])}: {failed['error']}."
        )
    for name, trial in {"winner": winner, "defaults": defaults}.items():
        if count := list(trial.held_out_aucs.values()).count(None):
            notes.append(f"The {name} diverged on {count} of the held-out clips, which scored 0.")
    if not any(trial["change"] for trial in trials):
        notes.append("The trials scored exactly as the defaults, so these parameters had no effect.")
    elif winner is defaults:
        notes.append("No trial beat the defaults.")
    if held_out_count < MIN_SEQUENCES:
        notes.append(f"With fewer than {MIN_SEQUENCES} held-out sequences, the interval is only approximate.")
    if count := sum(bool(trial.held_out_aucs) and trial is not winner for trial in search.trials[1:]):
        notes.append(
            "This search was extended after it had used the held-out sequences, so the interval is "
            f"Bonferroni-corrected for {count + 1} winners."
        )
    return notes
