"""Writes an inspection's directory: the page, with its video, figures, stills and table of frames."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

from deeptrackjax.core.diagnostics import Info
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.losses import Loss
from deeptrackjax.core.specs import TrackerSpec
from deeptrackjax.core.tracker import Estimate
from deeptrackjax.evaluation import html_pages, metrics, plots
from deeptrackjax.evaluation.html_pages import INDEX_NAME
from deeptrackjax.evaluation.inspection import charts, panels
from deeptrackjax.evaluation.inspection.history import MAX_FAILURES, History, find_failures, find_worst_frame
from deeptrackjax.evaluation.inspection.inspection_input import InspectionInput
from deeptrackjax.io import output_files
from deeptrackjax.io.video import encoding, video_files
from deeptrackjax.io.video.frames import Frame

Step = tuple[Frame, Estimate, Info | None]  # As `loop.track_with_info` yields it.

VIDEO_NAME, TABLE_NAME = "inspection.mp4", "frames.csv"
STILL_OFFSETS = -3, 0, 3  # The frames that are shown, relative to the start of a failure.
STILL_NAMES = [f"still{index}.jpg" for index in range((MAX_FAILURES + 1) * len(STILL_OFFSETS))]
HISTORY_CHARTS = {
    "timeline": charts.draw_timeline,
    "scores": charts.draw_scores,
    "training": charts.draw_training_losses,
    "particles": charts.draw_particles,
    "pool": charts.draw_pool,
    "prototypes": charts.draw_prototypes,
}
FIGURE_NAMES = [*HISTORY_CHARTS, "loss"]
FILE_NAMES = [INDEX_NAME, VIDEO_NAME, TABLE_NAME, *(f"{name}.png" for name in FIGURE_NAMES), *STILL_NAMES]
SIGNATURE = INDEX_NAME, '<meta name="generator" content="deeptrackjax inspect">'


def prepare_directory(directory: Path, *input_paths: Path) -> None:
    """Creates `directory`. Raises `InputError` if the output would affect `input_paths` or other files."""
    if directory.exists() and any(path.is_dir() and path.samefile(directory) for path in input_paths):
        raise InputError(f"cannot write to {directory}: the images would be read as frames of the input")
    output_files.check_directory(directory, FILE_NAMES, *input_paths, signature=SIGNATURE)
    directory.mkdir(parents=True, exist_ok=True)


def format_title(spec: TrackerSpec, input_name: str) -> str:
    """Returns the title for a run of `spec` on `input_name`, with its non-default options."""
    details = [f"the loss {getattr(spec.loss, '__name__', spec.loss)}"] if spec.loss else []
    details += [f"{name}={value}" for name, value in spec.config.as_dict().items() if name in spec.overrides]
    details += [f"the weights {spec.weights}"] if spec.weights else []
    return f"{spec.name} on {input_name}" + (f", with {', '.join(details)}" if details else "")


@plots.use_plot_style
def write_inspection(
    directory: Path,
    title: str,
    inspection_input: InspectionInput,
    steps: Iterator[Step],
    loss: Loss | None,
    loss_sizes: tuple[int, ...],
) -> str:
    """Consumes `steps`, writes all files, and returns a one-line summary.

    If tracking raises `InputError` after the first frame, for example on a NaN loss, the files cover the
    frames before it, and the error is then re-raised.

    Args:
        directory: The result of `prepare_directory`.
        title: The page's title.
        inspection_input: The source of the frames, with its ground truth.
        steps: The tracker's results.
        loss: The loss function to draw, if any.
        loss_sizes: `Algorithm.loss_sizes`.
    """
    history, error = _record_video(directory / VIDEO_NAME, inspection_input, steps)
    table = pd.DataFrame(history.records, dtype=float)
    csv_text = table.to_csv(
        index=False, lineterminator="\n", float_format=lambda value: f"{round(float(value), 4):.10g}"
    )
    output_files.write_text(directory / TABLE_NAME, csv_text)

    figures: dict[str, Figure | None] = {name: draw(history) for name, draw in HISTORY_CHARTS.items()}
    figures["loss"] = charts.draw_loss(loss, loss_sizes[0]) if loss and loss_sizes else None
    for name, figure in figures.items():
        if figure:
            plots.save_figure(figure, directory / f"{name}.png", extra_suffixes=())
        else:
            output_files.remove_file(directory / f"{name}.png")  # From an earlier inspection.

    summary = _format_summary(history, inspection_input)
    html_pages.write_page(
        directory,
        "inspect",
        title,
        summary=summary,
        error=error,
        frame_count=len(history.records),
        has_diagnostics=history.last_info is not None,
        has_ground_truth=history.has_ground_truth(),
        figure_names=[name for name, figure in figures.items() if figure],
        failures=_write_failure_stills(directory, history),
        video_name=VIDEO_NAME,
        table_name=TABLE_NAME,
    )
    if error:
        error.add_note(f"{directory / INDEX_NAME} shows the run up to that frame")
        raise error
    return summary


def _record_video(
    path: Path, inspection_input: InspectionInput, steps: Iterator[Step]
) -> tuple[History, InputError | None]:
    """Writes a panel for each of `steps` to `path`. Returns their history, and any error that ended them."""
    history, error, frame_rate = History(), None, encoding.get_playback_rate(inspection_input.source)
    has_ground_truth = inspection_input.ground_truth is not None
    steps = itertools.chain([next(steps)], steps)  # An error on the first frame leaves nothing to show.
    with output_files.replace_file(path) as temporary_path:
        writer = encoding.VideoWriter(path, panels.PANEL_SHAPE, frame_rate, destination=temporary_path)
        with contextlib.closing(writer):
            try:
                for frame, estimate, info in steps:
                    true_box = inspection_input.get_ground_truth_box(frame.number)
                    record = history.add_frame(
                        frame.number, estimate, info, true_box if has_ground_truth else None
                    )
                    panel = panels.draw_panel(frame.pixels, record, info, true_box)
                    writer.write_frame(panel, len(history.records) / frame_rate)
            except InputError as tracking_error:
                error = tracking_error
    return history, error


def _write_failure_stills(directory: Path, history: History) -> list[dict[str, object]]:
    """Extracts the video's frames around each failure, and returns the template's `failures`."""
    last_index = len(history.records) - 1
    indices_by_failure = {
        failure: sorted({min(max(failure.record_index + offset, 0), last_index) for offset in STILL_OFFSETS})
        for failure in find_failures(history)
    }
    if not indices_by_failure:
        worst_frame = find_worst_frame(history)
        indices_by_failure[worst_frame] = [worst_frame.record_index]
    all_indices = sorted(set().union(*indices_by_failure.values()))
    names = dict(zip(all_indices, STILL_NAMES, strict=False))
    images = video_files.read_selected_frames(directory / VIDEO_NAME, lambda _: all_indices)
    for name, pixels in zip(names.values(), images, strict=True):
        with output_files.replace_file(directory / name) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, quality=92)
    for name in STILL_NAMES[len(names) :]:
        output_files.remove_file(directory / name)  # From an earlier inspection.
    return [
        {
            "description": failure.description,
            "stills": [{"name": names[i], "frame_number": history.records[i].frame} for i in indices],
        }
        for failure, indices in indices_by_failure.items()
    ]


def _format_summary(history: History, inspection_input: InspectionInput) -> str:
    frame_numbers = history.get_column("frame")
    clauses = [f"Frames {frame_numbers[0]} to {frame_numbers[-1]}"]
    if history.has_ground_truth():
        predicted_boxes = np.column_stack([history.get_column(name) for name in "xywh"])
        ground_truth = np.array([inspection_input.get_ground_truth_box(number) for number in frame_numbers])
        is_visible = np.isfinite(history.get_column("overlap"))
        errors = metrics.compute_errors(predicted_boxes, ground_truth).select(is_visible)
        clauses.append(f"AUC {metrics.METRICS['auc'](errors):.3f}")
    if len(frame_numbers) > 1:
        confidence, trained = (history.get_column(name)[1:].mean() for name in ("confidence", "trained"))
        clauses.append(f"mean confidence {confidence:.2f}; it trains on {trained:.0%} of the frames")
    return "; ".join(clauses) + "."
