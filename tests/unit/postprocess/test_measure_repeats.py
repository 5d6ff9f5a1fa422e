import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.postprocess import measurements

STEP, FRAME_NUMBERS = 20, np.arange(61)
HOLD_COUNTS = np.random.default_rng(0).integers(1, 6, 20)


def measure_centers(centers, jitter=0.0, **options):
    """Measures a 30 fps track of a box that is smaller than a step. `centers` are complex."""
    count = len(centers)
    x, y = np.random.default_rng(0).normal([np.real(centers), np.imag(centers)], jitter)
    track = {"frame": np.arange(count), "x": x, "y": y, "lost": np.zeros(count)}
    track |= dict.fromkeys("wh", np.full(count, 12))
    return deeptrackjax.measure(track, fps=30, coordinates="image", **options)


@pytest.mark.parametrize("jitter", [0, 0.4])
@pytest.mark.parametrize("original_rate", [5, 10, 12, 15, 20, 24, 25])
def test_rate_conversion_keeps_distance_and_speed(original_rate, jitter):
    image_numbers = FRAME_NUMBERS * original_rate // 30
    table = measure_centers(STEP * image_numbers, jitter)
    np.testing.assert_array_equal(table["repeat"], np.diff(image_numbers, prepend=-1) == 0)
    assert not table["run"].any()
    assert table["distance"][-1] == pytest.approx(STEP * image_numbers[-1], 0.01)
    np.testing.assert_allclose(table["speed"], STEP * original_rate, 0.08 if jitter else 0.015)


def test_summary_excludes_trailing_repeats():
    (summary,) = measurements.format_summary(measure_centers(np.repeat(STEP * np.arange(14), 2)), "px")
    assert "260 px in 0.867 s; speed 300 px/s on average, 300 at most" in summary


def test_rate_conversion_keeps_acceleration():
    times = FRAME_NUMBERS * 25 // 30 / 25
    table = measure_centers(200 * times + 1j * (490 * times**2 - 900 * times))
    np.testing.assert_allclose(table["ay"], 980, 0.02)


@pytest.mark.parametrize("hold_counts", [HOLD_COUNTS, [1] * 15 + [4] + [1] * 15])
def test_images_that_a_recorder_dropped_keep_the_speed(hold_counts):
    first_frames = np.cumsum(hold_counts) - hold_counts
    table = measure_centers(np.repeat(STEP * first_frames, hold_counts))
    np.testing.assert_allclose(table["speed"], STEP * 30)


def test_irregular_repeats_keep_the_distance():
    table = measure_centers(np.repeat(STEP * np.arange(20), HOLD_COUNTS), jitter=0.4)
    assert not table["run"].any() and table["distance"][-1] == pytest.approx(19 * STEP, 0.02)


@pytest.mark.parametrize(("frames_per_image", "stop_length"), [(1, 6), (2, 6), (3, 12)])
def test_real_stop_has_no_speed(frames_per_image, stop_length):
    image_numbers = np.r_[:10, [9] * stop_length, 10:20]
    table = measure_centers(np.repeat(10 * image_numbers, frames_per_image), smoothing=0)
    speeds = table["speed"][::frames_per_image]
    assert not table["run"].any() and table["distance"][-1] == pytest.approx(190)
    np.testing.assert_allclose(speeds[11 : 8 + stop_length], 0, atol=1e-6)
    np.testing.assert_allclose(np.r_[speeds[:9], speeds[-9:]], 300 / frames_per_image, 0.03)


def test_correction_between_repeats_is_a_jump():
    image_numbers = FRAME_NUMBERS // 2
    table = measure_centers(STEP * image_numbers + 100j * (image_numbers >= 15))
    np.testing.assert_array_equal(table["run"], image_numbers >= 15)
    np.testing.assert_allclose(table["speed"], 15 * STEP)


@pytest.mark.parametrize(
    ("centers", "distance"),
    [
        pytest.param(np.repeat([0, 100, 200, 300], 10), 0, id="short shots"),
        pytest.param(np.repeat([0, 100] * 4, 5), 0, id="alternating shots"),
        pytest.param(3 * FRAME_NUMBERS + 200j * (FRAME_NUMBERS // 10), 162, id="periodic corrections"),
    ],
)
def test_frames_between_jumps_are_not_repeats(centers, distance):
    table = measure_centers(centers)
    assert not table["repeat"].any() and table["distance"][-1] == pytest.approx(distance, abs=1e-6)
