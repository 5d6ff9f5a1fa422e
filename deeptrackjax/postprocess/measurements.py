"""Computes positions, distances, speeds and accelerations from a track, and saves them as a CSV and plots."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deeptrackjax.core.errors import InputError
from deeptrackjax.core.inputs import check_positive
from deeptrackjax.io import output_files
from deeptrackjax.io.annotations import track_table
from deeptrackjax.io.annotations.track_table import TrackLike
from deeptrackjax.io.video.frames import MessageCallback, emit_warning
from deeptrackjax.postprocess import background, repeats
from deeptrackjax.postprocess.intervals import find_intervals
from deeptrackjax.postprocess.recording import Recording, open_recording
from deeptrackjax.postprocess.smoothing import fit_motion

COORDINATES = ("background", "image")
DEFAULT_SMOOTHING_SECONDS = 0.5
QUANTITIES = ("x", "y", "distance", "vx", "vy", "speed", "ax", "ay", "acceleration")
MEASUREMENT_DTYPE = np.dtype(
    [("frame", int), ("time", float), ("id", int), *((name, float) for name in QUANTITIES), ("run", int)]
    + [("image_x", float), ("image_y", float), ("repeat", bool)]
)
MAX_REPEATED_TIME_FRACTION = 0.1  # Videos repeat an occasional timestamp. More means that times were rounded.

TABLE_NAME, TRAJECTORY_NAME, SPEED_NAME = OUTPUT_NAMES = "measurements.csv", "trajectory.png", "speed.png"
HEADER = ",".join(
    ["frame", "time", "id", *QUANTITIES, "run", "unit"]
)  # Every release's table starts with it.
MAX_MARKERS = 300  # Per target. More would hide its line.
MAX_LEGEND_ENTRIES = 10  # The length of Matplotlib's color cycle.


def measure(
    track: TrackLike,
    *,
    scale: float = 1.0,
    smoothing: float = DEFAULT_SMOOTHING_SECONDS,
    fps: float | None = None,
    pixel_aspect: float | None = None,
    video: str | os.PathLike | None = None,
    coordinates: str = "background",
    notify: MessageCallback = emit_warning,
) -> np.ndarray:
    """Returns a structured array of the smoothed center and its motion, with a row for each row of `track`.

    The columns are frame, time, id, x, y, distance, vx, vy, speed, ax, ay, acceleration, run, image_x,
    image_y and repeat, with y downward. `run` numbers a target's intervals between gaps, jumps and cuts. In a
    gap, it is -1 and the measured values are NaN. `image_x` and `image_y` are the center in the frame itself.
    `repeat` marks a frame that repeats the previous image, and so has its values.

    Args:
        track: The path of `track`'s CSV, or a table such as the result of `read_track`.
        scale: The height of a pixel on the track's first frame, in the output's unit of length.
        smoothing: The length in seconds of the window over which each value is fitted. 0 fits three frames.
        fps: The true frame rate, which replaces the track's times; by default any that the video states
            for its slow motion.
        pixel_aspect: A pixel's width over its height; by default the video's, or else 1.
        video: The input that was tracked; by default the one that `track` recorded beside its CSV.
        coordinates: "background" removes the camera's pan, zoom and roll, and "image" does not.
        notify: Receives a message for each thing that is assumed, and if the camera moves.
    """
    check_positive(scale=scale)
    check_options(smoothing, coordinates)
    recording = open_recording(track, video, fps, pixel_aspect, notify)
    return measure_recording(recording, scale, smoothing, coordinates, notify)


def check_options(smoothing: float, coordinates: str) -> None:
    """Raises `InputError` if either of these arguments of `measure` is invalid."""
    check_positive(smoothing=smoothing or None)
    if coordinates not in COORDINATES:
        raise InputError(f"coordinates must be {' or '.join(COORDINATES)}, not {coordinates!r}")


def measure_recording(
    recording: Recording, scale: float, smoothing: float, coordinates: str, notify: MessageCallback
) -> np.ndarray:
    """Returns the result of `measure` for an opened `recording`."""
    rows = background.locate_targets(recording, coordinates == "background", notify)
    table = np.concatenate(
        [
            _measure_target(target_rows, scale, smoothing)
            for _, target_rows in track_table.group_by_target(rows)
        ]
    )
    return table[np.lexsort((table["id"], table["frame"]))]


def save_measurements(table: np.ndarray, folder: str | os.PathLike, unit: str = "px") -> None:
    """Writes measurements.csv, trajectory.png and speed.png.

    Args:
        table: The result of `measure`.
        folder: The output directory, which is created if it is missing.
        unit: The name of the unit of length, in letters only.
    """
    if not unit.isalpha():  # So that neither a spreadsheet nor Matplotlib can evaluate it as a formula.
        raise InputError(f"a unit must be letters, such as m or px, not {unit!r}")
    directory = Path(folder)
    check_output_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with output_files.replace_file(directory / TABLE_NAME) as path, path.open("w", encoding="utf-8") as file:
        print(HEADER, "image_x", "image_y", "repeat", sep=",", file=file)
        row_format = ",".join(["%d,%.6f,%d", *["%.7g"] * len(QUANTITIES), "%d,{},%.7g,%.7g,%d\n"])
        file.writelines((row_format % row).replace("nan", "").format(unit) for row in table.tolist())
    _save_plot(table, ("x", "y"), (f"x ({unit})", f"y ({unit})"), directory / TRAJECTORY_NAME)
    _save_plot(table, ("time", "speed"), ("Time (s)", f"Speed ({unit}/s)"), directory / SPEED_NAME)


def check_output_directory(directory: Path, *input_paths: Path) -> None:
    """Raises `InputError` if an output in `directory` may not be replaced, or is one of `input_paths`."""
    output_files.check_directory(directory, OUTPUT_NAMES, *input_paths, signature=(TABLE_NAME, HEADER))


def format_summary(table: np.ndarray, unit: str) -> Iterator[str]:
    """Yields a line for each target in `table`, a result of `measure` whose lengths are in `unit`."""
    for id, rows in track_table.group_by_target(table):
        speeds, accelerations = (rows[name][np.isfinite(rows[name])] for name in ("speed", "acceleration"))
        if not len(speeds):
            yield f"target {id}: never visible on two consecutive frames, so it has no speed"
            continue
        rows = rows[(rows["run"] >= 0) & ~rows["repeat"]]
        is_continuous = np.diff(rows["run"]) == 0
        distance, duration = rows["distance"][-1], np.diff(rows["time"])[is_continuous].sum()
        line = (
            f"target {id}: {_format_number(distance)} {unit} in {_format_number(duration)} s; "
            f"speed {_format_number(distance / duration)} {unit}/s on average, "
            f"{_format_number(speeds.max())} at most"
        )
        if len(accelerations):
            line += f"; median acceleration {_format_number(np.median(accelerations))} {unit}/s^2"
        if breaks := rows["frame"][:-1][~is_continuous].tolist():
            line += f"; not counting a gap or jump after frame {background.format_list(breaks)}"
        yield line


def _measure_target(rows: np.ndarray, scale: float, smoothing_seconds: float) -> np.ndarray:
    """Measures one target's `rows`, from the result of `background.locate_targets`."""
    table = np.zeros(len(rows), MEASUREMENT_DTYPE)
    table[["frame", "time", "id"]] = rows[["frame", "time", "id"]]
    names = [*QUANTITIES, "image_x", "image_y"]
    table[names], table["run"] = np.nan, -1
    is_same_time = np.diff(rows["time"], prepend=-np.inf) == 0
    if is_same_time.sum() > max(MAX_REPEATED_TIME_FRACTION * len(rows), 1):
        raise InputError(
            f"frame {rows['frame'][is_same_time][0]} and others have the same time as the previous frame: "
            "save the times with all their decimals, or give the frame rate as fps"
        )
    is_used = ~rows["lost"] & ~is_same_time
    if not is_used.any():
        return table
    # A track may be subsampled, so only a step that is longer than the median is a gap.
    frame_steps = np.diff(rows["frame"], prepend=rows["frame"][0])
    median_step = np.sort(frame_steps)[len(frame_steps) // 2]
    interval_ids = (np.cumsum(rows["lost"] | (frame_steps > median_step)) + rows["shot"])[is_used]
    rows = rows[is_used]
    is_repeat = repeats.detect_repeats(
        rows["center"], float(np.median(rows["size"])), rows["image_change"], np.diff(interval_ids) > 0
    )
    columns, run_ids = _fit_rows(rows, is_repeat, interval_ids, smoothing_seconds)
    image_indices = np.cumsum(~is_repeat) - 1
    for name, values in zip(names, columns, strict=True):
        table[name][is_used] = scale * values[image_indices]
    table["run"][is_used], table["repeat"][is_used] = run_ids[image_indices], is_repeat
    return table


def _fit_rows(
    rows: np.ndarray, is_repeat: np.ndarray, interval_ids: np.ndarray, smoothing_seconds: float
) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the measured columns in pixels, and the run ids, for the `rows` that are not repeats."""
    frame_seconds = np.diff(rows["time"])[is_repeat[1:]]
    rows, is_gap = rows[~is_repeat], np.diff(interval_ids[~is_repeat]) > 0
    times, centers = rows["time"], rows["center"]
    is_jump = _detect_jumps(times, centers, rows["size"], is_gap)
    if is_repeat.any():
        # Images may have been evenly spaced when they were captured, and one may have been dropped.
        step_lengths = abs(np.diff(centers, prepend=centers[0]))
        tolerances = rows["size"] + np.minimum(np.roll(step_lengths, 1), np.roll(step_lengths, -1))
        is_jump &= _detect_jumps(np.arange(len(rows), dtype=float), centers, tolerances, is_gap)
    is_break = is_gap | is_jump
    run_ids = np.cumsum([0, *is_break])
    if is_repeat.any():
        times = repeats.restore_times(times, centers, run_ids, float(np.median(frame_seconds)))

    points = np.column_stack([centers, rows["image_center"]]).view(float)
    position, velocity, acceleration = fit_motion(times, points, run_ids, smoothing_seconds)
    distance = np.cumsum([0, *np.hypot(*np.diff(position[:, :2], axis=0).T) * ~is_break])
    (x, y, *image_position), (vx, vy), (ax, ay) = position.T, velocity.T[:2], acceleration.T[:2]
    return [x, y, distance, vx, vy, np.hypot(vx, vy), ax, ay, np.hypot(ax, ay), *image_position], run_ids


def _detect_jumps(
    times: np.ndarray, centers: np.ndarray, tolerances: np.ndarray, is_gap: np.ndarray
) -> np.ndarray:
    """Returns whether each step between `centers` moves the box but not the target, as a correction does.

    A jump deviates by more than its tolerance, in one direction, from each of the two nearest steps and from
    their linear trend. A bounce lies between its neighbors, and a constant acceleration lies on the trend.
    """
    is_jump, durations = np.zeros(len(is_gap), bool), np.diff(times)
    velocities, midpoints = np.diff(centers) / durations, times[1:] - durations / 2
    for interval in find_intervals(~is_gap):
        if len(steps := np.array(interval)) < 3:
            continue
        # At either end of the interval, both neighbors are on the same side.
        before, after = np.r_[steps[2], steps[:-1]], np.r_[steps[1:], steps[-3]]
        fraction = (midpoints[steps] - midpoints[before]) / (midpoints[after] - midpoints[before])
        trend = velocities[before] + fraction * (velocities[after] - velocities[before])
        residuals = (velocities[steps] - [velocities[before], velocities[after], trend]) * durations[steps]
        is_one_sided = (residuals[0] * residuals[1].conj()).real > 0
        is_jump[steps] = is_one_sided & (abs(residuals).min(axis=0) > tolerances[steps + 1])
    return is_jump


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _save_plot(table: np.ndarray, columns: tuple[str, str], labels: tuple[str, str], path: Path) -> None:
    """Plots a line per target, broken between runs. `columns` and `labels` are for the x and y axes."""
    from matplotlib.figure import Figure  # Slow to import, and `measure` does not need it.

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for id, rows in track_table.group_by_target(table):
        break_indices = np.flatnonzero(np.diff(rows["run"])) + 1
        x, y = (np.insert(rows[name], break_indices, np.nan) for name in columns)
        axes.plot(x, y, marker="." if len(rows) <= MAX_MARKERS else "", label=f"target {id}")
    if columns == ("x", "y"):
        axes.set_aspect("equal", adjustable="datalim")
        axes.invert_yaxis()
    else:
        axes.update_datalim([(table["time"].min(), 0), (table["time"].max(), 0)])
        axes.autoscale_view()
        axes.set_ylim(bottom=0)
    if 1 < len(axes.lines) <= MAX_LEGEND_ENTRIES:
        figure.legend(loc="outside right upper")
    axes.set(xlabel=labels[0], ylabel=labels[1])
    axes.grid(alpha=0.3)
    with output_files.replace_file(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120)
