import csv
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import deeptrackjax
from deeptrackjax import InputError
from deeptrackjax.postprocess import measurements

pytestmark = pytest.mark.filterwarnings("ignore:the track's video is unknown")

GRAVITY, PIXELS_PER_METER = 9.81, 100
GRAVITY_IN_PIXELS = GRAVITY * PIXELS_PER_METER
TIMES = np.arange(36) / 30
UNEVEN_TIMES = np.cumsum([0, *[1 / 60] * 20, *np.random.default_rng(0).choice([1 / 60, 1 / 30, 1 / 20], 24)])


def simulate_throw(times):
    """Returns a projectile's centers in pixels. Its initial velocity is (2, -5.8) m/s."""
    return PIXELS_PER_METER * np.column_stack([0.3 + 2 * times, 2.2 - 5.8 * times + GRAVITY * times**2 / 2])


def make_track(times=TIMES, centers=None, **overrides):
    x, y = (simulate_throw(times) if centers is None else centers).T - 10
    constants = {"id": 0, "w": 20, "h": 20, "confidence": 0.9, "lost": 0}
    columns = {name: np.full(len(times), value) for name, value in constants.items()}
    return {"frame": np.arange(len(times)), "time": times, "x": x, "y": y} | columns | overrides


def write_track(path, track):
    np.savetxt(path, np.column_stack([*track.values()]), "%.8g", ",", header=",".join(track), comments="")
    return path


def read_measurements(directory):
    with (directory / "measurements.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("times", [TIMES, UNEVEN_TIMES])
def test_projectile_is_exact_without_noise_and_close_with_noise(times):
    table = deeptrackjax.measure(make_track(times), scale=1 / PIXELS_PER_METER)
    np.testing.assert_allclose(table["acceleration"], GRAVITY, 1e-6)
    np.testing.assert_allclose(table["speed"], np.hypot(2, GRAVITY * times - 5.8), 1e-6)
    assert table["distance"][-1] == pytest.approx(np.trapezoid(table["speed"], times), 0.005)
    noisy_centers = simulate_throw(times) + np.random.default_rng(1).normal(0, 0.3, (len(times), 2))
    np.testing.assert_allclose(
        deeptrackjax.measure(make_track(times, noisy_centers))["ay"], GRAVITY_IN_PIXELS, 0.03
    )


def test_lost_and_missing_frames_are_gaps(tmp_path, run_cli):
    centers = np.column_stack([90 * TIMES, 0 * TIMES])
    centers[10:15], centers[15:, 1] = centers[9], 15
    track = make_track(TIMES, centers, lost=np.isin(np.arange(36), range(10, 15)))
    track = {name: np.delete(column, range(25, 30)) for name, column in track.items()}
    directory = tmp_path / "out"
    status, output, _ = run_cli("measure", write_track(tmp_path / "a.csv", track), f"--out={directory}")
    assert status == 0 and "69 px in 0.767 s" in output and "after frame 9, 24" in output
    rows = read_measurements(directory)
    assert [row["frame"] for row in rows if not row["speed"]] == ["10", "11", "12", "13", "14"]
    np.testing.assert_allclose([float(row["speed"]) for row in rows if row["speed"]], 90, 1e-4)
    for name in "speed.png", "trajectory.png":
        with Image.open(directory / name) as image:
            assert image.width > 500


@pytest.mark.parametrize("correction_frame", [1, 2, 17, 35])
def test_correction_does_not_count_as_motion(correction_frame):
    centers = np.column_stack([90 * TIMES, 60.0 * (np.arange(36) >= correction_frame)])
    table = deeptrackjax.measure(make_track(TIMES, centers))
    assert np.nanmax(table["speed"]) == pytest.approx(90) and table["distance"][-1] == pytest.approx(102)


def test_fast_bounce_is_not_a_jump():
    centers = np.column_stack([0 * TIMES, abs(2000 * (TIMES - 0.61))])
    assert not deeptrackjax.measure(make_track(TIMES, centers))["run"].any()


@pytest.mark.parametrize("row_count", [1, 2, 3, 4])
def test_short_track_has_nan_for_undetermined_derivatives(row_count):
    table = deeptrackjax.measure(make_track(TIMES[:row_count]))
    np.testing.assert_allclose(table["x"], simulate_throw(TIMES[:row_count])[:, 0])
    np.testing.assert_allclose(table["vx"], 200 if row_count > 1 else np.nan)
    np.testing.assert_allclose(table["ay"], GRAVITY_IN_PIXELS if row_count > 2 else np.nan)
    (summary,) = measurements.format_summary(table, "px")
    assert ("no speed" in summary, "acceleration" in summary) == (row_count == 1, row_count > 2)


def test_single_row_is_saved_with_empty_derivatives(tmp_path):
    deeptrackjax.save_measurements(deeptrackjax.measure(make_track(TIMES[:1])), tmp_path)
    (row,) = read_measurements(tmp_path)
    assert (row["x"], row["speed"], row["image_x"]) == ("30", "", "30")
    assert list(row)[-5:] == ["run", "unit", "image_x", "image_y", "repeat"]


def test_save_measurements_rejects_a_formula_as_unit(tmp_path):
    with pytest.raises(InputError, match="a unit must be letters"):
        deeptrackjax.save_measurements(deeptrackjax.measure(make_track()), tmp_path, "=A1")


def test_targets_are_measured_independently_of_row_order():
    static_track, moving_track = make_track(TIMES, np.zeros((36, 2))), make_track(id=np.full(36, 7))
    table = deeptrackjax.measure(
        {name: np.r_[moving_track[name], static_track[name]][::-1] for name in static_track}
    )
    assert table["id"].tolist() == [0, 7] * 36 and not table["speed"][::2].any()
    np.testing.assert_allclose(table["ay"][1::2], GRAVITY_IN_PIXELS)


def test_subsampled_track_has_no_gaps():
    rows = deeptrackjax.read_track(make_track())[::5]
    np.testing.assert_allclose(deeptrackjax.measure(rows)["ay"], GRAVITY_IN_PIXELS)


def test_fps_replaces_the_times():
    table = deeptrackjax.measure(make_track(time=8 * TIMES), fps=30)
    np.testing.assert_allclose(table["ay"], GRAVITY_IN_PIXELS)


def test_one_repeated_time_is_skipped_but_rounded_times_are_rejected():
    table = deeptrackjax.measure(make_track(time=np.where(np.arange(36) == 9, TIMES[8], TIMES)))
    np.testing.assert_allclose(np.delete(table["ay"], 9), GRAVITY_IN_PIXELS)
    with pytest.raises(InputError, match="all their decimals"):
        deeptrackjax.measure(make_track(time=TIMES.round(1)))


def test_pixel_aspect_is_read_from_the_video(tmp_path, run_cli, assert_cli_error):
    av = pytest.importorskip("av")
    with av.open(tmp_path / "wide.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=32, height=32)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        container.mux(stream.encode(av.VideoFrame(32, 32, "yuv420p")) + stream.encode())
    path = write_track(tmp_path / "a.csv", make_track(TIMES, simulate_throw(TIMES) / [2, 1]))
    flags = f"--out={tmp_path}", f"--video={tmp_path / 'wide.mp4'}"
    assert run_cli("measure", path, *flags, "--scale=0,0,150,400:500cm")[0] == 0
    row = read_measurements(tmp_path)[5]
    assert (float(row["vx"]), float(row["ay"])) == pytest.approx((200, 981), 1e-4) and row["unit"] == "cm"
    assert_cli_error("a line's endpoints", "measure", path, *flags, "--scale=100:1m")
    assert run_cli("measure", path, *flags, "--scale=100:1m", "--pixel_aspect=191:189")[0] == 0


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--scale=100", "such as 400:1.5m"),
        ("--scale=100:1=cmd()", "such as 400:1.5m"),
        ("--scale=0:1m", "a length of 0"),
        ("--smoothing=-1", "above 0"),
        ("--coordinates=world", "background or image"),
        ("--fps=nan", "above 0"),
        ("--pixel_aspect=4:0", "9:16"),
        ("--fps=30", "would overwrite"),
    ],
)
def test_measure_rejects_invalid_flags_and_overwriting_its_input(tmp_path, assert_cli_error, flag, message):
    path = write_track(tmp_path / "measurements.csv", make_track())
    assert_cli_error(message, "measure", path, f"--out={tmp_path}", flag)


@pytest.mark.parametrize("name", ["measurements.csv", "speed.png"])
def test_outputs_replace_only_unedited_earlier_outputs(tmp_path, assert_cli_error, name):
    arguments = "measure", write_track(tmp_path / "a.csv", make_track()), f"--out={tmp_path}"
    (tmp_path / name).write_text("notes")
    assert_cli_error("not an earlier run's output", *arguments)
    (tmp_path / name).unlink()
    deeptrackjax.save_measurements(table := deeptrackjax.measure(make_track()), tmp_path)
    with (tmp_path / name).open("a") as file:
        file.write("notes")
    with pytest.raises(InputError, match="was edited"):
        deeptrackjax.save_measurements(table, tmp_path)
    assert (tmp_path / name).read_bytes().endswith(b"notes")
