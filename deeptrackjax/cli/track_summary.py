"""The summary that `track` prints at the end: the frames to review, and a command to correct them."""

import itertools
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from deeptrackjax.postprocess import intervals

MAX_LISTED_SPANS = 10  # Per target.


def format_summary(rows: np.ndarray, command: Sequence[str] | None) -> Iterator[str]:
    """Yields a line for each target's first and longest intervals of lost or doubtful frames.

    Args:
        rows: Track rows.
        command: The command line to suggest, with a flag that corrects the earliest interval. None omits it.
    """
    spans = intervals.find_spans(rows)
    if not spans:
        yield "no frames are lost or doubtful"
        return
    for id, (first_span, *later_spans) in itertools.groupby(spans, lambda span: span.id):
        later_spans.sort(key=lambda span: span.first - span.last)
        for span in sorted([first_span, *later_spans[: MAX_LISTED_SPANS - 1]]):
            frames = intervals.format_interval(span.first, span.last, span.start, span.end)
            yield f"target {id} is {'lost' if span.lost else 'doubtful'} on {frames}"
        if omitted_count := len(later_spans[MAX_LISTED_SPANS - 1 :]):
            yield f"target {id} has {omitted_count} shorter span{'s' * (omitted_count > 1)} too"
    if command:
        earliest_span = min(spans, key=lambda span: span.first)
        id_prefix = f"{earliest_span.id}:" if np.ptp(rows["id"]) else ""
        correction_flag = f"--correct={id_prefix}@{earliest_span.first}"
        yield f"to correct the first: {shlex.join([*command, correction_flag])}"
