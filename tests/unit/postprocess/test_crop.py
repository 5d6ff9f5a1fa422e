from fractions import Fraction

import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.io.video import sources
from deeptrackjax.io.video.frames import Frame
from deeptrackjax.postprocess import crop

WIDTH, HEIGHT, BOX_SIZE = 256, 96, 16
# Each pixel's value is its x coordinate, so a crop's first pixel gives the position of the window.
RAMP = np.broadcast_to(np.arange(WIDTH, dtype=np.uint8), (HEIGHT, WIDTH))


def make_rows(*x_by_target, frame_seconds=1 / 30):
    """Returns a track with a target for each list of x coordinates, which is lost where that is NaN."""
    x = np.array(x_by_target, float)
    ids, frames = np.indices(x.shape).reshape(2, -1)
    track = {"frame": frames, "time": frames * frame_seconds, "id": ids, "x": x.ravel()}
    return deeptrackjax.read_track(
        track | {"lost": np.isnan(track["x"])} | dict.fromkeys("ywh", np.full(x.size, BOX_SIZE))
    )


def compute_window_path(rows, shot_lengths=()):
    """Returns the window's left edge on each frame of a video with these shots, and the window's width."""
    textures = np.random.default_rng(0).integers(0, 256, (len(shot_lengths), HEIGHT, WIDTH), np.uint8)
    shot_ids = np.repeat(range(len(shot_lengths)), shot_lengths)
    frames = (Frame(number, 0, textures[shot_id]) for number, shot_id in enumerate(shot_ids))
    crop_frame = crop.make_crop(rows, (WIDTH, HEIGHT), 1, 1, frames)
    images = [crop_frame(Frame(number, 0, RAMP)) for number in range(rows["frame"][-1] + 1)]
    return np.array([image[0, 0, 0] for image in images], int), images[0].shape[1]


@pytest.mark.parametrize("frame_seconds", [1 / 30, 60])
def test_window_is_smooth_and_contains_the_target(frame_seconds):
    x = np.interp(range(90), [0, 40, 60, 89], [0, 80, 190, 232])  # Fast in the middle.
    noisy_x = np.where(np.arange(90) // 5 == 4, np.nan, x + np.random.default_rng(0).normal(0, 1.5, 90))
    left, width = compute_window_path(make_rows(noisy_x, frame_seconds=frame_seconds))
    assert (left <= x + 2).all() and (x + BOX_SIZE - 2 <= left + width).all()
    assert np.diff(left, 2).std() < np.nanstd(np.diff(noisy_x, 2)) / 3


@pytest.mark.parametrize("shot_lengths", [[40, 40], [40, 3, 40], [1, 40], [8, 8, 8, 8]])
def test_window_jumps_with_the_track_without_seeing_the_cuts(shot_lengths):
    x = np.repeat([40, 200, 100, 160][: len(shot_lengths)], shot_lengths)
    left, width = compute_window_path(make_rows(x))
    np.testing.assert_array_equal(left, x + (BOX_SIZE - width) / 2)


@pytest.mark.parametrize(
    ("first_frame", "values"),
    [
        pytest.param(40, [np.nan] * 20, id="lost after"),
        pytest.param(35, [np.nan] * 5, id="lost before"),
        pytest.param(37, [np.nan] * 7, id="lost across"),
        pytest.param(40, [40] * 4, id="corrected late"),
        pytest.param(40, [40, 60, 110, 170, 195], id="slides"),
    ],
)
@pytest.mark.parametrize("target_count", [1, 2])
def test_window_jumps_exactly_at_a_cut(first_frame, values, target_count):
    x = np.repeat([40.0, 200.0], 40)
    other_x = x + 10
    x[first_frame : first_frame + len(values)] = values
    left, _ = compute_window_path(make_rows(*[x, other_x][:target_count]), [40, 40])
    assert np.diff(left).tolist() == [0] * 39 + [160] + [0] * 39


def test_window_jumps_at_a_cut_by_less_than_the_box():
    left, _ = compute_window_path(make_rows(np.repeat([100, 106, 100], [30, 4, 30])), [30, 4, 30])
    np.testing.assert_array_equal(left - left[0], np.repeat([0, 6, 0], [30, 4, 30]))


def test_window_follows_a_target_that_moves_fast_after_a_cut():
    x = np.r_[[200] * 20, np.minimum(20 + 10 * np.arange(40), 120)]
    left, width = compute_window_path(make_rows(x), [20, 40])
    assert (left <= x).all() and (x + BOX_SIZE <= left + width).all()


def test_render_finds_the_cut(tmp_path, write_frames):
    pytest.importorskip("av")
    x = np.r_[[40] * 5, [np.nan] * 6, [200] * 5]
    input_path = write_frames(tmp_path / "in", np.repeat([RAMP, RAMP[:, ::-1] // 2], 8, axis=0))
    deeptrackjax.render(input_path, make_rows(x), tmp_path / "out.mp4", "crop", aspect=1)
    means = [frame.pixels.mean() for frame in sources.open_source(str(tmp_path / "out.mp4")).read_frames()]
    np.testing.assert_allclose(means, np.repeat([48, (255 - 208) / 2], 8), atol=3)


def test_window_ignores_a_target_that_is_absent_from_a_shot():
    shot_lengths = [20, 20, 20]
    rows = make_rows(np.repeat([40, 200, 40], 20), np.repeat([50, np.nan, 50], 20))
    left, width = compute_window_path(rows, shot_lengths)
    np.testing.assert_array_equal(left, np.repeat([45, 200, 45], 20) + (BOX_SIZE - width) / 2)


def test_aspect_accounts_for_pixel_aspect(tmp_path):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "wide.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=WIDTH, height=HEIGHT)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        container.mux(stream.encode(av.VideoFrame(WIDTH, HEIGHT, "yuv420p")) + stream.encode())
    deeptrackjax.render(tmp_path / "wide.mp4", make_rows([40]), tmp_path / "out.mp4", "crop", aspect=1)
    height, width, _ = sources.read_frame(sources.open_source(str(tmp_path / "out.mp4")), 0).pixels.shape
    assert height == 2 * width
