"""Converting decoded frames: orientation, lazy conversion and high bit depth."""

import numpy as np
import pytest

from deeptrackjax.core import inputs, views
from tests.unit.video.helpers import assert_frames_match, encode_video, make_color_frames, read_frames

MIN_LAZY_FRAME_PIXELS = "deeptrackjax.io.video.color_conversion.MIN_LAZY_FRAME_PIXELS"


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied(tmp_path, monkeypatch, degrees, is_mirrored, is_lazy):
    monkeypatch.setattr(MIN_LAZY_FRAME_PIXELS, 0 if is_lazy else 2**30)
    stored = make_color_frames(3)
    path = encode_video(
        tmp_path / "a.mp4", stored, configure=lambda stream: stream.set_display_rotation(degrees, is_mirrored)
    )
    frames = read_frames(path)
    assert isinstance(frames[0].image, inputs.LazyFrame) == is_lazy
    np.testing.assert_array_equal(frames[0].image[10:30, 20:45], frames[0].pixels[10:30, 20:45])
    assert_frames_match(frames, np.rot90(stored, degrees // 90, (1, 2))[:, :, :: -1 if is_mirrored else 1])


@pytest.mark.parametrize(
    ("pixel_format", "color_range", "degrees", "size"),
    [
        ("yuv420p", "tv", 0, (138, 200)),
        ("yuvj420p", "pc", 90, (200, 136)),
        ("yuv420p", "pc", 180, (130, 168)),
    ],
)
def test_lazy_region_equals_whole_frame_conversion(
    tmp_path, monkeypatch, pixel_format, color_range, degrees, size
):
    monkeypatch.setattr(MIN_LAZY_FRAME_PIXELS, 0)
    rng = np.random.default_rng(0)
    path = encode_video(
        tmp_path / "a.mp4",
        rng.integers(256, size=(30, *size, 3), dtype=np.uint8),
        pixel_format=pixel_format,
        configure=lambda stream: stream.set_display_rotation(degrees),
        preset="ultrafast",
        colorspace="bt709",
        color_range=color_range,
    )
    for frame in read_frames(path):
        window = np.array([rng.integers(-40, 220, 2), rng.integers(1, 5, 2)])
        assert isinstance(frame.image, inputs.LazyFrame)
        view = views.cut(frame.image, window, 23)
        np.testing.assert_array_equal(view.pixels, views.cut(frame.pixels, window, 23).pixels)


@pytest.mark.parametrize("pixel_format", ["gray16le", "gray16be"])
def test_12_bit_data_in_16_bit_video_equals_8_bit_image(tmp_path, pixel_format):
    expected = make_color_frames(3)[..., 0]
    values = expected * np.uint16(16)
    path = encode_video(tmp_path / "a.nut", values, "rawvideo", pixel_format, input_format=pixel_format)
    np.testing.assert_array_equal([frame.pixels for frame in read_frames(path)], expected)


@pytest.mark.parametrize(
    ("pixel_format", "offset"),
    [("gray16le", 29500), ("gray12le", 29500), ("gbrp16le", 29500), ("gray16le", 100)],
)
def test_faint_spot_in_high_bit_depth_video_is_stretched(tmp_path, pixel_format, offset):
    values, input_format = (
        np.random.default_rng(0).normal(offset, 5, (4, 48, 64)).astype(np.uint16),
        "gray16le",
    )
    values[:, 10:16, 10:16] += 100
    values[:, 40, 50] = 65535  # A hot pixel.
    if pixel_format.startswith("gbr"):
        values, input_format = values[..., None].repeat(3, axis=3), "rgb48le"
    path = encode_video(tmp_path / "a.mkv", values, "ffv1", pixel_format, input_format=input_format)
    contrasts = [frame.pixels[10:16, 10:16].mean() - np.median(frame.pixels) for frame in read_frames(path)]
    assert min(contrasts) > 95


def test_negative_float_pixels_are_scaled(tmp_path):
    values = np.float32(np.linspace(-3, 5, 64) * np.ones((1, 48, 1)))
    (frame,) = read_frames(
        encode_video(tmp_path / "a.exr", values, "exr", "grayf32le", input_format="grayf32le")
    )
    np.testing.assert_allclose(frame.pixels[0], np.linspace(0, 255, 64), atol=5)
