"""Reading still images and directories of frames."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from deeptrackjax import InputError
from deeptrackjax.io.video import images, sources

RGB = np.random.default_rng(0).integers(256, size=(3, 9, 14, 3), dtype=np.uint8)
GRAY = RGB[..., 0]


def read_pixels(path, **options):
    return np.stack([frame.pixels for frame in sources.open_source(str(path), **options).read_frames()])


def test_directory_is_read_in_natural_order_without_other_files(tmp_path, write_frames):
    expected = np.arange(11, dtype=np.uint8)[:, None, None] * np.ones((4, 4), np.uint8)
    directory = write_frames(tmp_path / "мои кадры 写真", expected, "{}.PNG")
    for name in "._1.png", ".DS_Store", "notes.txt", "cover.jpg":
        (directory / name).write_text("not a frame")
    np.testing.assert_array_equal(read_pixels(directory), expected)


@pytest.mark.parametrize("subdirectory", ["img", "color"])
def test_dataset_sequence_is_read_from_its_frame_subdirectory(tmp_path, write_frames, subdirectory):
    write_frames(tmp_path / subdirectory, RGB)
    Image.fromarray(GRAY[0]).save(tmp_path / "cover.png")
    np.testing.assert_array_equal(read_pixels(tmp_path), RGB)


@pytest.mark.parametrize(
    ("values", "pattern"), [(GRAY * np.uint16(16), "{}.png"), (GRAY / np.float32(255), "{}.tif")]
)
def test_12_bit_and_float_frames_equal_8_bit_frames(tmp_path, write_frames, values, pattern):
    np.testing.assert_array_equal(read_pixels(write_frames(tmp_path / "frames", values, pattern)), GRAY)


def test_12_bit_color_ppm_equals_8_bit_image(tmp_path):
    pytest.importorskip("av")
    (tmp_path / "a.ppm").write_bytes(b"P6 14 9 65535\n" + (RGB[0] * np.uint16(16)).astype(">u2").tobytes())
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.ppm"), RGB[0])


def test_12_bit_color_png_equals_8_bit_image(tmp_path):
    av = pytest.importorskip("av")
    encoder = av.CodecContext.create("png", "w")
    encoder.height, encoder.width, encoder.pix_fmt = 9, 14, "rgb48be"
    frame = av.VideoFrame.from_ndarray(RGB[0] * np.uint16(16), "rgb48le")
    (packet,) = encoder.encode(frame) + encoder.encode()
    (tmp_path / "a.png").write_bytes(bytes(packet))
    np.testing.assert_array_equal(images.read_image(tmp_path / "a.png"), RGB[0])


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_orientation_is_applied(tmp_path, orientation, quarter_turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB[0]).save(tmp_path / "tagged.jpg", exif=exif)
    Image.fromarray(RGB[0]).save(tmp_path / "untagged.jpg")
    expected = np.rot90(images.read_image(tmp_path / "untagged.jpg"), quarter_turns)
    np.testing.assert_array_equal(images.read_image(tmp_path / "tagged.jpg"), expected)


def test_size_mismatch_error_names_the_frame(tmp_path, write_frames):
    with pytest.raises(InputError, match=r"frame 1 \(.*2.png\) is 14x5"):
        read_pixels(write_frames(tmp_path / "frames", [RGB[0], RGB[1, :5]]))


def test_oversized_image_is_rejected_from_its_header(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 12000 12000 255 ")
    with pytest.raises(InputError, match="the limit of"):
        read_pixels(tmp_path / "a.pgm")
