"""What a blur covers, for tracks that fail in known ways."""

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.postprocess import blur, intervals

FRAME_SIZE, FRAME_COUNT, FRAME_RATE, BOX_SIZE = (640, 480), 150, 30, 40
TRUE_X = 100.0 + np.arange(FRAME_COUNT)


def make_track(x=TRUE_X, confidence=0.9, lost=()):
    frames = np.arange(FRAME_COUNT)
    columns = {"frame": frames, "x": x, "lost": np.isin(frames, lost)}
    columns |= {"y": 200, "w": BOX_SIZE, "h": BOX_SIZE, "confidence": confidence}
    return deeptrackjax.read_track({name: np.resize(value, FRAME_COUNT) for name, value in columns.items()})


def compute_coverage(rows, **options):
    """Returns the corners of the covered region, and whether the frame is whole, for each frame."""
    coverage = blur.compute_coverage(rows, FRAME_SIZE, range(FRAME_COUNT), FRAME_RATE, **options)
    return coverage.regions[0][1], np.array(list(map(coverage.is_frame_whole, range(FRAME_COUNT))))


def assert_target_is_covered_by_boxes(rows, true_x=TRUE_X):
    corners, is_whole = compute_coverage(rows)
    assert (corners[:, 0] <= true_x).all() and (true_x + BOX_SIZE <= corners[:, 2]).all()
    assert not is_whole.any()


def make_slide(start, stop):
    """Returns the x of a box that slides off the target from frame `start`, and is back on frame `stop`."""
    x = TRUE_X.copy()
    x[start:stop] += np.linspace(0, 150, stop - start)
    return x


def test_confident_box_is_padded_by_the_margin():
    corners, is_whole = compute_coverage(make_track(), margin=1)
    assert corners[50].tolist() == [109, 160, 231, 280] and not is_whole.any()


@pytest.mark.parametrize("event", ["loss", "jump", "correction"])
def test_slide_at_high_confidence_is_covered(event):
    confidence = np.full(FRAME_COUNT, 0.9)
    confidence[85] = 1 if event == "correction" else 0.9
    assert_target_is_covered_by_boxes(
        make_track(make_slide(60, 85), confidence, [83, 84] * (event == "loss"))
    )


def test_slide_is_reported_from_its_onset():
    confidence = np.full(FRAME_COUNT, 0.9)
    confidence[60:83] = 0.7
    spans = deeptrackjax.doubtful_spans(make_track(make_slide(60, 85), confidence, [83, 84]))
    assert [(span.first, span.last, span.lost) for span in spans] == [(60, 82, False), (83, 84, True)]


def test_short_gap_is_bridged_although_the_target_swerves():
    true_x = TRUE_X - 60 * np.isin(np.arange(FRAME_COUNT), range(72, 76))
    assert_target_is_covered_by_boxes(make_track(lost=range(70, 78)), true_x)


def test_switch_to_a_nearby_object_stays_covered():
    confidence, x = np.full(FRAME_COUNT, 0.9), TRUE_X.copy()
    confidence[110:125], x[115:] = 0.45, x[115:] + 50
    assert_target_is_covered_by_boxes(make_track(x, confidence))


def test_correction_restores_the_plain_margin():
    confidence = np.full(FRAME_COUNT, 0.9)
    confidence[40:60], confidence[60] = 0.45, 1
    corners, _ = compute_coverage(make_track(confidence=confidence))
    heights = corners[:, 3] - corners[:, 1]
    assert heights[50] > 200 and heights[62:].max() == 2 * BOX_SIZE


@pytest.mark.parametrize(
    ("lost", "expected"),
    [
        (range(50, 80), [range(50, 80)]),
        ([0], [range(16)]),
        ([149], [range(134, 150)]),
        ([*range(20, 40), *range(45, 65)], [range(20, 65)]),
    ],
)
def test_whole_frames_cover_long_or_open_gaps_without_flashing(lost, expected):
    _, is_whole = compute_coverage(make_track(lost=lost), margin=0.1)
    assert intervals.find_intervals(is_whole) == expected


@pytest.mark.parametrize("seed", range(5))
def test_track_and_render_agree_on_doubtful_frames(seed):
    random = np.random.default_rng(seed)
    x = TRUE_X + 80 * (random.random(FRAME_COUNT) < 0.02)
    rows = make_track(x, random.beta(8, 2, FRAME_COUNT), random.choice(FRAME_COUNT, 4))
    listed_frames = [
        n for span in deeptrackjax.doubtful_spans(rows) for n in range(span.first, span.last + 1)
    ]
    assert listed_frames == np.flatnonzero(~blur.is_reliable(rows, FRAME_SIZE)).tolist()
