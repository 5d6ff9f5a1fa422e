import shlex

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.cli import track_summary
from deeptrackjax.postprocess import intervals


def make_track(pattern, id=1):
    """Returns a row per character of `pattern`: "." is confident, "d" has low confidence, "L" is lost."""
    symbols, frames = np.array(list(pattern)), np.arange(len(pattern))
    columns = {"frame": frames, "time": frames / 10, "id": np.full_like(frames, id), "lost": symbols == "L"}
    columns |= dict.fromkeys("xywh", np.ones(len(pattern)))
    return deeptrackjax.read_track(columns | {"confidence": np.where(symbols == ".", 0.9, 0.2)})


@pytest.mark.parametrize(
    ("pattern", "max_gap", "expected"),
    [
        ("", 0, []),
        ("...", 0, []),
        ("xx.x..x", 0, [range(0, 2), range(3, 4), range(6, 7)]),
        ("xx.x..x", 1, [range(0, 4), range(6, 7)]),
        ("xx|x..x", 2, [range(0, 2), range(3, 7)]),
    ],
)
def test_find_intervals_merges_gaps_except_across_barriers(pattern, max_gap, expected):
    symbols = np.array(list(pattern), str)
    assert intervals.find_intervals(symbols == "x", max_gap, symbols == "|") == expected


def test_doubtful_spans_merges_close_intervals_and_omits_short_ones():
    track, lost_span = make_track("..d......dd..d.LL.ddd"), (1, 15, 16, 1.5, 1.6, True)
    expected = [(1, 9, 13, 0.9, 1.3, False), lost_span, (1, 18, 20, 1.8, 2, False)]
    assert deeptrackjax.doubtful_spans(track) == expected
    assert deeptrackjax.doubtful_spans(track, below=0.1) == [lost_span]


def test_summary_lists_the_first_and_longest_spans_and_quotes_the_command():
    rows = np.concatenate([make_track("...", id=0), make_track(".L.L" + ".LL" * 9)])
    command = ["deeptrackjax", "track", "my $(clip); 'a'.mp4"]
    *span_lines, omitted_line, command_line = track_summary.format_summary(rows, command)
    assert len(span_lines) == 10 and omitted_line == "target 1 has 1 shorter span too"
    assert span_lines[:2] == [
        "target 1 is lost on frame 1 (0.10 s)",
        "target 1 is lost on frames 5 to 6 (0.50 to 0.60 s)",
    ]
    assert command_line == f"to correct the first: {shlex.join([*command, '--correct=1:@1'])}"
