"""usage: deeptrackjax inspect [INPUT] --box=X,Y,W,H --tracker=NAME --out=DIR [flags]

Tracks one target, and writes DIR/index.html: a video of the search, with the scores, training and loss.
INPUT is what `track` takes, or a data set's sequence, which has ground truth and so needs no --box.
With no INPUT, it runs on a generated scene. The tracker gets no ground truth after the first box.
WHEN is a frame number, counted from 0, or a time such as 2.5s or 1:30.
"""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from deeptrackjax.cli import marking, process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.core.errors import InputError
from deeptrackjax.core.marks import Mark
from deeptrackjax.io.video import sources

if TYPE_CHECKING:
    from deeptrackjax.evaluation.inspection.inspection_input import InspectionInput
    from deeptrackjax.evaluation.inspection.page import Step


def main(arguments: list[str]) -> None:
    """Tracks the target, writes the page and prints its summary. After Ctrl-C, the page is still written."""
    parser = Parser(__doc__, "[INPUT...]")
    parser.add_flag("string", "box", None, "X,Y,W,H on the first frame; by default from the ground truth.")
    parser.add_flag(
        "string", "truth", None, "A file with each frame's ground-truth X,Y,W,H, from frame 0 on."
    )
    parser.add_flag("string", "start", "0", "The first frame, as WHEN.")
    parser.add_flag("string", "end", None, "The last frame, as WHEN.")
    parser.add_flag("string", "out", None, "The output directory.")
    parser.add_seed_flag()
    input_names, spec = parser.parse_with_tracker(arguments)
    parser.require_flags("out")
    if len(input_names) > 1:
        raise InputError(f"inspect takes one INPUT, not {len(input_names)}")
    process.configure_jax()
    from deeptrackjax.core import boxes, components
    from deeptrackjax.evaluation import metrics
    from deeptrackjax.evaluation.inspection import page
    from deeptrackjax.evaluation.inspection.inspection_input import open_input
    from deeptrackjax.tracking import factory, loop

    values, input_name = parser.values, input_names[0] if input_names else None
    output_directory, ground_truth_path = Path(values.out), Path(values.truth) if values.truth else None
    inspection_input = open_input(input_name, ground_truth_path, process.log_warning)
    source = inspection_input.source
    mark = _resolve_initial_mark(inspection_input, values.box, values.start)
    last_frame, end_time = marking.parse_end(values.end, mark.frame)
    initial_iou = boxes.overlap(
        np.asarray(mark.box, float), inspection_input.get_ground_truth_box(mark.frame)
    )
    if ground_truth_path:
        _check_row_count(inspection_input, ground_truth_path, has_end=bool(values.end))
    elif initial_iou < metrics.ON_TARGET_IOU_THRESHOLD:  # --box selects another target than the sequence's.
        process.log_warning(
            f"the box misses the ground truth of frame {mark.frame}, which is therefore ignored"
        )
        inspection_input = inspection_input._replace(ground_truth=None)
    loss = components.resolve_function("loss", spec.loss)
    parts = factory.build_parts(spec, loss)
    tracker = factory.compile_parts(spec, loss, parts, donate=True, use_disk_cache=True)
    input_paths = [Path(path) for path in (input_name, ground_truth_path, spec.weights) if path]
    page.prepare_directory(output_directory, *input_paths)

    frames = sources.take_until(sources.read_ahead(source, mark.frame), last_frame, end_time)
    frames = sources.require_frames(frames, [mark.frame])
    steps = loop.track_with_info(tracker, frames, mark, values.seed)
    steps = itertools.chain([next(steps)], steps)  # Ctrl-C is not deferred during the first frame.
    frame_count = min(source.frame_count or math.inf, last_frame + 1) - mark.frame
    title, loss_sizes = page.format_title(spec, inspection_input.name), parts.algorithm.loss_sizes
    with (
        process.defer_interrupt() as stop_requested,
        tqdm(
            steps, total=frame_count if math.isfinite(frame_count) else None, unit="frame", disable=None
        ) as bar,
    ):
        source.stop_requested = stop_requested
        steps = _take_until_set(stop_requested, bar)
        print(page.write_inspection(output_directory, title, inspection_input, steps, loss, loss_sizes))
    process.log_message(f"wrote {output_directory / page.INDEX_NAME}")
    if stop_requested.is_set():
        raise KeyboardInterrupt


def _take_until_set(event: threading.Event, steps: Iterable["Step"]) -> Iterator["Step"]:
    for step in steps:
        yield step
        if event.is_set():
            return


def _resolve_initial_mark(inspection_input: "InspectionInput", box_flag: str | None, start_flag: str) -> Mark:
    """Takes the box from --box, else from the ground truth, else from a window in which the user drags it."""
    name, source, ground_truth = inspection_input
    start_frame = marking.resolve_frame_number(source, start_flag)
    if box_flag is None and ground_truth is not None:
        if np.isnan(box := inspection_input.get_ground_truth_box(start_frame)).any():
            raise InputError(
                f"the ground truth has no box on frame {start_frame}: give --box, or another --start"
            )
        return Mark(box, start_frame)
    (marks, _), _ = marking.resolve_annotations(
        name, source, start_frame, marking.MarkFlags((box_flag,) if box_flag else ())
    )
    if len(marks) > 1:
        raise InputError(f"inspect tracks one target, not {len(marks)}")
    return marks[0]


def _check_row_count(inspection_input: "InspectionInput", path: Path, has_end: bool) -> None:
    """Rejects ground truth of another length, which is probably misaligned. With --end, it may be shorter."""
    _, source, ground_truth = inspection_input
    if ground_truth is not None and (frame_count := source.frame_count):
        row_count = len(ground_truth)
        if row_count > frame_count or (row_count < frame_count and not has_end):
            hint = f"; if they cover the first frames, add --end={row_count - 1}" * (row_count < frame_count)
            raise InputError(f"{path} has {row_count} rows for {frame_count} frames{hint}")
