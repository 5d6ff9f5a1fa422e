"""`fast` on generated scenes: occlusion, identical targets, fast motion, and changes of shape."""

import jax
import numpy as np
import pytest
from PIL import Image

import deeptrackjax
from deeptrackjax.core import boxes
from deeptrackjax.evaluation.scenes import Scene

pytestmark = pytest.mark.xdist_group("fast")

FRAME_SIZE = 320, 240


@pytest.fixture
def tracker(make_small_tracker):
    return make_small_tracker("fast")


def render_ellipses(paths, radii, background=200, foreground=40, size=FRAME_SIZE):
    """Returns frames with an ellipse on each of `paths`, and their boxes as `[targets, frames, 4]`."""
    x, y = np.arange(size[0]) + 0.5, np.arange(size[1])[:, None] + 0.5
    rng, frames = np.random.default_rng(0), []
    for centers in np.swapaxes(paths, 0, 1):
        distance = np.min([np.hypot((x - a) / radii[0], (y - b) / radii[1]) for a, b in centers], axis=0)
        alpha = np.clip((1 - distance) * min(radii) + 0.5, 0, 1)
        frames.append(
            np.uint8(background + (foreground - background) * alpha + rng.normal(0, 2, alpha.shape))
        )
    corners, sizes = np.broadcast_arrays(np.subtract(paths, radii), np.multiply(radii, 2))
    return frames, np.concatenate([corners, sizes], axis=-1, dtype=np.float32)


def make_linear_path(start, end, frame_count=60):
    return np.linspace(start, end, frame_count)


def track_targets(tracker, frames, initial_boxes):
    """Returns the boxes as `[targets, frames, 4]`, and the lost flags as `[targets, frames]`."""
    by_target = list(zip(*deeptrackjax.track(frames, list(initial_boxes), tracker), strict=True))
    return (
        np.array([[estimate.box for estimate in estimates] for estimates in by_target]),
        np.array([[estimate.lost for estimate in estimates] for estimates in by_target]),
    )


def test_occluded_target_is_lost_without_update_and_recovered_far_away(tracker):
    scene = Scene(8, (640, 360), 30)
    frames = [frame.pixels for frame in scene.read_frames()]
    state = tracker.init(jax.random.key(0), frames[0], scene.ground_truth[0])
    for frame in frames[1:]:
        state, last_detection = tracker.step(state, frame)
    before = jax.device_get(state.model)
    empty_frame = next(Scene(1, (640, 360), 1).read_frames()).pixels
    for _ in range(8):
        state, estimate = tracker.step(state, empty_frame)
        assert estimate.lost and estimate.confidence < 0.4
        np.testing.assert_array_equal(estimate.box, last_detection.box)
    samples = before.appearance.samples["fixed"]
    expected = before.appearance._replace(samples={"fixed": samples._replace(ages=samples.ages + 8)})
    jax.tree.map(np.testing.assert_array_equal, state.model.appearance, expected)
    np.testing.assert_array_equal(state.model.templates, before.templates)

    shifted_frame = np.roll(frames[-1], (-120, 330), (0, 1))
    for _ in range(8):
        state, estimate = tracker.step(state, shifted_frame)
    assert not estimate.lost
    assert boxes.overlap(np.asarray(estimate.box), scene.ground_truth[-1] + [330, -120, 0, 0]) > 0.7


def test_width_changes_independently_of_height(tracker):
    scene = Scene(1, (300, 200), 50)
    image, box = Image.fromarray(next(scene.read_frames()).pixels), scene.ground_truth[0]
    frames = [
        image.transform(image.size, Image.Transform.AFFINE, (1 / scale, 0, 0, 0, 1, 0), Image.BILINEAR)
        for scale in np.linspace(1, 1.4, 80)
    ]
    *_, estimate = deeptrackjax.track(frames, box, tracker)
    assert tuple(estimate.box[2:] / box[2:]) == pytest.approx((1.4, 1), abs=0.1)


@pytest.mark.parametrize(
    "paths",
    [
        [make_linear_path((40, 60), (280, 180)), make_linear_path((40, 180), (280, 60))],
        [make_linear_path((60, 120), (260, 120)), make_linear_path((260, 122), (60, 122))],
    ],
    ids=["diagonal", "head-on"],
)
def test_identical_targets_keep_their_ids_after_crossing(tracker, paths):
    frames, ground_truth = render_ellipses(paths, (14, 7))
    predicted, _ = track_targets(tracker, frames, ground_truth[:, 0])
    assert boxes.overlap(predicted, ground_truth)[:, -15:].min() > 0.6


def test_jumping_target_is_recovered_nearby_and_not_on_another_target(tracker):
    jumping_path = make_linear_path((40, 60), (160, 60)) + np.outer(np.arange(60) >= 30, [0, 40])
    other_paths = make_linear_path((280, 200), (200, 200)), make_linear_path((280, 40), (250, 100))
    frames, ground_truth = render_ellipses([jumping_path, *other_paths], (8, 4))
    predicted, _ = track_targets(tracker, frames, ground_truth[:, 0])
    assert boxes.overlap(predicted, ground_truth)[:, 35:].min() > 0.5


def test_redetection_excludes_other_targets(tracker):
    exiting_path = make_linear_path((60, 60), (100, 60), 30) + np.outer(np.arange(30) >= 10, [0, 1000])
    frames, ground_truth = render_ellipses(
        [exiting_path, make_linear_path((130, 70), (110, 100), 30)], (8, 4)
    )
    predicted, lost = track_targets(tracker, frames, ground_truth[:, 0])
    assert lost[0, 11:].all() and not lost[1].any()
    assert boxes.overlap(predicted[1], ground_truth[1]).min() > 0.5


def test_one_of_two_merged_targets_is_lost(tracker):
    stationary_path = make_linear_path((160, 120), (160, 120))
    merging_path = np.r_[make_linear_path((100, 120), (160, 120), 25), stationary_path[25:]]
    frames, ground_truth = render_ellipses([stationary_path, merging_path], (10, 6))
    _, lost = track_targets(tracker, frames, ground_truth[:, 0])
    assert (lost[:, -8:].sum(axis=0) == 1).all()


def test_duplicate_initial_boxes_are_both_tracked(tracker):
    frames, ground_truth = render_ellipses([make_linear_path((40, 60), (120, 100), 30)], (14, 7))
    predicted, lost = track_targets(tracker, frames, [ground_truth[0, 0]] * 2)
    assert not lost.any() and boxes.overlap(predicted, ground_truth).min() > 0.6


@pytest.mark.parametrize("margin", [0, 5])
def test_thrown_ball_is_tracked_past_ruler(tracker, margin):
    times, background = np.arange(19), np.full((480, 640), 22.0)
    background[25:455, 284:295] = np.where(np.arange(430) % 40 // 4 == 5, 22, 235)[:, None]
    parabola = np.c_[175 + 23 * times, 96 + 2.25 * (times - 5) ** 2]
    frames, ground_truth = render_ellipses([parabola], (5, 5), background, 235, (640, 480))
    ground_truth = ground_truth + np.array([-1, -1, 2, 2]) * margin
    predicted, _ = track_targets(tracker, frames, ground_truth[:, 0])
    assert boxes.overlap(predicted, ground_truth)[0, 8:].min() > 0.4


def test_box_fits_elongated_target_through_full_rotation(tracker):
    x, y = np.meshgrid(np.arange(FRAME_SIZE[0]) - 159.5, np.arange(FRAME_SIZE[1]) - 119.5)
    frames, ground_truth = [], []
    for angle in np.linspace(0, 2 * np.pi, 100):
        u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
        frame = np.full(x.shape, 5, np.uint8)
        for center, u_radius, v_radius, intensity in (15, 30, 16, 90), (-14, 20, 12, 170), (-35, 9, 10, 210):
            frame[np.hypot((u - center) / u_radius, v / v_radius) < 1] = intensity
        rows, columns = np.nonzero(frame > 5)
        frames.append(frame)
        ground_truth.append([columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1])
    predicted, lost = track_targets(tracker, frames, ground_truth[:1])
    ious = boxes.overlap(predicted[0], np.float32(ground_truth))
    assert not lost.any() and ious.min() > 0.55 and ious.mean() > 0.75
