"""What `measure` takes from a track's video: the camera's motion, repeats, the rate and the aspect."""

from fractions import Fraction

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

import deeptrackjax
from deeptrackjax import InputError
from tests.helpers import STUB_TRACKER

WIDTH, HEIGHT, BOX_SIZE = 288, 216, 24
CENTER, INDICES = complex(WIDTH, HEIGHT) / 2, np.arange(12)
PATH = 60 + 80j + (8 + 6j) * INDICES  # 300 px/s on the background.


def make_texture(seed, size=(900, 700), cell_size=12):
    cells = np.random.default_rng(seed).integers(60, 200, np.flip(size) // cell_size, np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


BACKGROUND, OTHER_BACKGROUND, BLANK = make_texture(0), make_texture(1), Image.new("L", (900, 700), 90)


def film_scene(pans, linears=1, path=PATH, background=BACKGROUND, box_size=BOX_SIZE):
    """Returns frames and their exact track. A point z shows `linear * (z - CENTER) + CENTER + pan`."""
    pans, linears, path = np.broadcast_arrays(pans + 0j, linears + 0j, path)
    centers, frames = (path - CENTER - pans) / linears + CENTER, []
    corners = centers - box_size * (0.5 + 0.5j)
    for a, b, corner in zip(linears, 250 + 250j + pans + (1 - linears) * CENTER, corners, strict=True):
        matrix = a.real, -a.imag, b.real, a.imag, a.real, b.imag
        image = background.transform((WIDTH, HEIGHT), Image.AFFINE, matrix, Image.Resampling.BILINEAR)
        image.paste(make_texture(2, (box_size, box_size), 6), (round(corner.real), round(corner.imag)))
        frames.append(np.array(image))
    return np.array(frames), make_track(corners, box_size)


def make_track(corners, box_size=BOX_SIZE):
    numbers = np.arange(len(corners))
    track = {
        "frame": numbers,
        "time": numbers / 30,
        "x": corners.real,
        "y": corners.imag,
        "lost": 0 * numbers,
    }
    return track | dict.fromkeys("wh", np.full(len(corners), box_size))


def get_positions(table):
    return table["x"] + 1j * table["y"]


@pytest.fixture
def measure_video(tmp_path):
    """Returns the table and the messages for a stack of frames at 30 fps."""

    def measure_frames(frames, track, **options):
        tifffile.imwrite(tmp_path / "in.tif", frames, imagej=True, metadata={"axes": "TYX"})
        messages = []
        table = deeptrackjax.measure(
            track, video=tmp_path / "in.tif", fps=30, notify=messages.append, **options
        )
        return table, "\n".join(messages)

    return measure_frames


@pytest.mark.parametrize(
    ("pans", "linears"),
    [
        pytest.param(PATH - PATH[0], 1, id="follows the target"),
        pytest.param(0.3 * INDICES, 1, id="slow"),
        pytest.param(np.resize([0, 25 + 9j, -8 - 14j], 12), 1, id="shakes"),
        pytest.param(4 * INDICES, (0.98 * np.exp(0.03j)) ** INDICES, id="zooms and rolls"),
    ],
)
def test_camera_motion_is_removed(measure_video, pans, linears):
    frames, track = film_scene(pans, linears)
    table, messages = measure_video(frames, track)
    np.testing.assert_allclose(get_positions(table), PATH, atol=0.6)
    np.testing.assert_allclose(table["speed"], 300, 0.03)
    assert "against the background" in messages and "cannot" not in messages


def test_image_coordinates_remain_available(measure_video):
    frames, track = film_scene(5 * INDICES)
    table, _ = measure_video(frames, track, scale=2)
    image_table, messages = measure_video(frames, track, scale=2, coordinates="image")
    np.testing.assert_allclose(get_positions(image_table), 2 * (PATH - 5 * INDICES))
    np.testing.assert_allclose(table["image_x"] + 1j * table["image_y"], get_positions(image_table))
    assert not messages


def test_camera_rolls_with_non_square_pixels(measure_video):
    frames, track = film_scene(4 * INDICES, np.exp(0.03j * INDICES))
    track |= {"x": track["x"] / 2, "w": track["w"] / 2}
    narrow_frames = np.array([Image.fromarray(frame).reduce((2, 1)) for frame in frames])
    table, _ = measure_video(narrow_frames, track, pixel_aspect=2)
    np.testing.assert_allclose(get_positions(table), PATH, atol=0.6)


def test_large_target_text_and_a_flash_do_not_disturb_the_camera(measure_video):
    path = CENTER + 5 * INDICES
    frames, track = film_scene(5 * INDICES, path=path, box_size=140)
    text = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(text).text((8, 4), "CAMERA 4  2020-05-17  09:41:07", 255, font_size=16)
    frames = np.maximum(frames, text)
    frames[6] = 255
    table, messages = measure_video(frames, track)
    np.testing.assert_allclose(get_positions(table), path, atol=0.6)
    assert not table["run"].any() and "on 1 of 12 frames (6)" in messages


def test_static_camera_changes_nothing_while_a_large_object_passes(measure_video):
    frames, track = film_scene(0, path=40 + 200j + 2 * np.arange(30))
    for index, frame in enumerate(frames):
        frame[:180, : 7 * index] = np.asarray(OTHER_BACKGROUND)[:180, 300 - 7 * index : 300]
    frames = frames + np.random.default_rng(0).integers(0, 6, frames.shape, np.uint8)
    table, messages = measure_video(frames, track)
    assert table.tolist() == measure_video(frames, track, coordinates="image")[0].tolist()
    assert "camera moves" not in messages


def test_independent_objects_on_a_blank_background_are_not_the_camera(measure_video):
    frames, track = film_scene(0, background=BLANK)
    rng = np.random.default_rng(0)
    starts, velocities = rng.uniform(20, [HEIGHT - 30, WIDTH - 30], (30, 2)), rng.uniform(-1.5, 1.5, (30, 2))
    for index, frame in enumerate(frames):
        for top, left in (starts + index * velocities).astype(int):
            frame[top : top + 6, left : left + 6] = 220
    np.testing.assert_allclose(get_positions(measure_video(frames, track)[0]), PATH)


def test_blank_background_is_reported(measure_video):
    table, messages = measure_video(*film_scene(5 * INDICES, background=BLANK))
    np.testing.assert_allclose(get_positions(table), PATH - 5 * INDICES)
    assert "the background cannot be measured, so motion is measured in the image" in messages


def test_short_clip_of_noise_has_no_cuts(measure_video):
    frames = np.random.default_rng(0).integers(0, 256, (3, 60, 80), np.uint8)
    table, messages = measure_video(frames, make_track(INDICES[:3] + 0j))
    assert not table["run"].any() and "cannot be measured" in messages


def test_background_is_measured_again_after_a_long_failure(measure_video):
    frames, track = film_scene(np.maximum(2 * np.arange(28) - 44, 0), path=CENTER)
    frames[:18] = 0
    table, messages = measure_video(frames, track, smoothing=0)
    np.testing.assert_allclose(get_positions(table), CENTER, atol=0.5)
    assert "against the background" in messages


def test_cut_starts_a_run_in_the_new_shot_s_coordinates(measure_video):
    path = CENTER + 5 * INDICES  # The box is stationary, so only the video shows the cut.
    shots = [
        film_scene(5 * INDICES, path=path, background=image)[0] for image in (BACKGROUND, OTHER_BACKGROUND)
    ]
    track = make_track(np.full(24, CENTER - BOX_SIZE * (0.5 + 0.5j)))
    table, messages = measure_video(np.concatenate(shots), track)
    np.testing.assert_allclose(get_positions(table), np.tile(path, 2), atol=0.3)
    assert table["run"].tolist() == [0] * 12 + [1] * 12 and "cut on frame 12" in messages


def test_video_reveals_repeats_on_which_the_box_moves(measure_video):
    frames, _ = film_scene(0)
    lagging_centers = np.column_stack([PATH - 0.4 * (8 + 6j), PATH]).ravel()
    table, _ = measure_video(frames.repeat(2, axis=0), make_track(lagging_centers - 12 - 12j), smoothing=0)
    assert table["repeat"].tolist() == [False, True] * 12
    np.testing.assert_allclose(table["speed"], 150)


def test_box_that_stalls_on_a_new_image_is_no_repeat(measure_video):
    frames, _ = film_scene(0)
    table, _ = measure_video(frames, make_track(PATH[np.where(INDICES == 5, 4, INDICES)] - 12 - 12j))
    assert not table["repeat"].any()


@pytest.fixture(scope="module")
def slow_motion_path(tmp_path_factory):
    """A video at 240 fps with pixels twice as wide as high, in which the camera follows the target."""
    av = pytest.importorskip("av")
    path = tmp_path_factory.mktemp("video") / "in.mp4"
    with av.open(path, "w", options={"movflags": "use_metadata_tags"}) as container:
        container.metadata["com.android.capture.fps"] = "240.000000"
        stream = container.add_stream("libx264", 30, width=WIDTH, height=HEIGHT)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        for frame in film_scene(5 * INDICES, path=CENTER + 5 * INDICES)[0]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray")))
        container.mux(stream.encode())
    return path


def test_metadata_gives_the_video_its_rate_and_its_aspect(tmp_path, slow_motion_path, run_cli):
    video_path, track_path, messages = tmp_path / "in.mp4", tmp_path / "in.csv", []
    video_path.write_bytes(slow_motion_path.read_bytes())
    list(deeptrackjax.track(video_path, [132, 96, 24, 24], STUB_TRACKER, out=track_path))

    def measure_speed(**options):
        return np.median(deeptrackjax.measure(track_path, notify=messages.append, **options)["speed"])

    assert measure_speed() == pytest.approx(5 * 2 * 240, 0.03) and "240 fps" in messages[0]
    assert measure_speed(fps=30, pixel_aspect=1) == pytest.approx(5 * 30, 0.03)
    moved_path = video_path.rename(tmp_path / "moved.mp4")
    assert measure_speed() < 50 and "no such file" in messages[-1] and "in the image" in messages[-1]
    status, _, errors = run_cli("measure", track_path, f"--video={moved_path}", f"--out={tmp_path}")
    assert status == 0 and "against the background" in errors
    tifffile.imwrite(tmp_path / "other.tif", np.zeros((12, 200, 200), np.uint8), photometric="minisblack")
    with pytest.raises(InputError, match="belongs to a video of 288x216"):
        measure_speed(video=tmp_path / "other.tif")


def test_large_rotated_video_is_measured_as_displayed(tmp_path, write_video):
    frames, track = film_scene(5 * INDICES[:3], path=PATH[:3])
    stored_frames = np.rot90(frames.repeat(3, 1).repeat(3, 2), -1, (1, 2))[..., None].repeat(3, 3)
    path = write_video(tmp_path / "in.mp4", stored_frames, pixels="yuv420p", rotation=90, preset="ultrafast")
    track |= {name: 3 * track[name] for name in "xywh"}
    table = deeptrackjax.measure(track, video=path, notify=lambda message: None)
    np.testing.assert_allclose(get_positions(table), 3 * PATH[:3], atol=1)


def test_table_needs_its_video_named(slow_motion_path):
    track = make_track(np.full(12, 132 + 96j))
    with pytest.warns(UserWarning, match="video is unknown"):
        assert not deeptrackjax.measure(track)["speed"].any()
    table = deeptrackjax.measure(track, video=slow_motion_path, notify=lambda message: None)
    np.testing.assert_allclose(table["speed"], 5 * 2 * 240, 0.03)


@pytest.mark.parametrize(
    ("tags", "track_rate", "expected_speed", "message"),
    [({}, 30, 300, "assume 30 fps"), ({"finterval": 10}, 30, 1, "0.1 fps"), ({"finterval": 10}, 5, 50, "")],
)
def test_stack_s_rate_replaces_only_the_default_rate(tmp_path, tags, track_rate, expected_speed, message):
    frames, track = film_scene(0)
    tifffile.imwrite(tmp_path / "in.tif", frames, imagej=True, metadata={"axes": "TYX"} | tags)
    messages = []
    track["time"] = INDICES / track_rate
    table = deeptrackjax.measure(
        track, video=tmp_path / "in.tif", coordinates="image", notify=messages.append
    )
    np.testing.assert_allclose(table["speed"], expected_speed)
    assert len(messages) == bool(message) and message in "".join(messages)


def test_assumed_rate_in_the_metadata_is_reported(tmp_path):
    list(deeptrackjax.track(film_scene(0)[0], [48, 68, 24, 24], STUB_TRACKER, out=tmp_path / "a.csv"))
    with pytest.warns(UserWarning, match="assume 30 fps"):
        deeptrackjax.measure(tmp_path / "a.csv", coordinates="image")
