"""The training curves of a pretraining run, as a CSV file, a plot and TensorBoard's events."""

import contextlib
import csv
import importlib.util
import io
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from deeptrackjax.core.errors import InputError
from deeptrackjax.io import files, output_files

# The number of the "step" or "epoch" in the whole run, then the "stage", then the metrics.
Record = dict[str, Any]

PLOT_INTERVAL_SECONDS = 300  # A process that is killed leaves a plot that is at most this old.
METRIC_LABELS = {
    "loss": "training loss",
    "error": "held-out error",
    "activity": "held-out mean activation",
    "iou": "training IoU",
}


class Curves:
    """Collects the records of a run, and writes them as they arrive. Leaving its context draws the last plot.

    Attributes:
        records: All records so far, including those from a checkpoint.
    """

    def __init__(self, weights_path: Path | None = None, tensorboard_directory: Path | None = None) -> None:
        """Raises `InputError` if an output cannot be written. No file changes before the first record.

        Args:
            weights_path: NAME.safetensors, beside which NAME.curves.csv and NAME.curves.png are written.
            tensorboard_directory: The directory for TensorBoard's events.
        """
        self.records: list[Record] = []
        self._csv_path: Path | None = None
        self._tensorboard_directory = tensorboard_directory
        self._outputs, self._plot_time = contextlib.ExitStack(), -math.inf
        if weights_path and not files.is_stream(weights_path):
            self._csv_path = Path(f"{str(weights_path).removesuffix('.safetensors')}.curves.csv")
            output_files.check_file(self._csv_path)
            output_files.check_file(self._csv_path.with_suffix(".png"))
        if tensorboard_directory:
            if not importlib.util.find_spec("tensorboardX"):
                raise InputError("--tensorboard needs tensorboardX: pip install 'deeptrackjax[tensorboard]'")
            files.check_directory_writable(tensorboard_directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._outputs.close()
        self._save_plot()

    def add_records(self, records: Sequence[Record]) -> None:
        """Appends `records`, whose keys are those of the earlier records or more."""
        if not records:
            return
        has_new_columns = not self.records or records[-1].keys() != self.records[-1].keys()
        self.records += records
        if has_new_columns:
            self._open_outputs()
        unwritten_records = self.records if has_new_columns else records
        if self._csv_path:
            self._append_text(_format_csv(unwritten_records, self.records[-1], has_header=False))
        if self._tensorboard_directory:
            self._write_events(unwritten_records)
        if time.monotonic() - self._plot_time >= PLOT_INTERVAL_SECONDS:
            self._save_plot()

    def _open_outputs(self) -> None:
        """Starts the outputs again, which drops what an interrupted run wrote after its checkpoint."""
        self._outputs.close()
        if self._csv_path:
            header = _format_csv([], self.records[-1], has_header=True)
            self._append_text = self._outputs.enter_context(
                output_files.open_appender(self._csv_path, header)
            )
        if self._tensorboard_directory:
            import tensorboardX

            writer = tensorboardX.SummaryWriter(str(self._tensorboard_directory.absolute()), purge_step=0)
            self._event_writer = self._outputs.enter_context(writer)

    def _write_events(self, records: Sequence[Record]) -> None:
        for record in records:
            (_, number), (_, stage), *metrics = record.items()
            for name, value in metrics:
                self._event_writer.add_scalar(f"{stage}/{name}".replace(" ", "_"), value, number)

    def _save_plot(self) -> None:
        if self._csv_path and self.records:
            plot_records(self.records, self._csv_path.with_suffix(".png"))
        self._plot_time = time.monotonic()


def plot_records(records: Sequence[Record], path: Path) -> None:
    """Writes a PNG file of `records`, with a row of panels for each metric and a column for each stage."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    unit, _, *metrics = records[-1]
    stages = list(dict.fromkeys(record["stage"] for record in records))
    figure = Figure((max(7, 2.6 * len(stages)), 0.6 + 2.1 * len(metrics)), layout="constrained")
    panels = figure.subplots(len(metrics), len(stages), sharex="col", squeeze=False)
    for column, stage in zip(panels.T, stages, strict=True):
        rows = [record for record in records if record["stage"] == stage]
        for panel, metric in zip(column, metrics, strict=True):
            panel.plot([row[unit] for row in rows], [row.get(metric, math.nan) for row in rows], ".-")
            panel.ticklabel_format(useOffset=False)
            panel.grid(alpha=0.3)
        has_diverged = not all(math.isfinite(rows[-1].get(metric, 0)) for metric in metrics)
        column[0].set_title(f"{stage} (diverged)" if has_diverged else stage)
        column[-1].set(xlabel=unit, xlim=(rows[0][unit] - 0.5, rows[-1][unit] + 0.5))
        column[-1].xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    for panel, metric in zip(panels[:, 0], metrics, strict=True):
        panel.set_ylabel(METRIC_LABELS[metric])
    with output_files.replace_file(path) as temporary_path:
        figure.savefig(temporary_path, dpi=100)


def _format_csv(records: Sequence[Record], columns: Record, has_header: bool) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    if has_header:
        writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
