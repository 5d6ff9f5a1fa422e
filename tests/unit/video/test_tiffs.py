"""Reading TIFF stacks: layouts, axes, photometric interpretations and bit depths."""

from unittest import mock

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from deeptrackjax import InputError
from deeptrackjax.io.video import images, sources
from deeptrackjax.io.video.frames import copy_as_rgb

RGB = np.random.default_rng(0).integers(256, size=(3, 9, 14, 3), dtype=np.uint8)
GRAY = RGB[..., 0]


def read_pixels(path, **options):
    return np.stack([frame.pixels for frame in sources.open_source(str(path), **options).read_frames()])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("mode", ["RGBA", "P", "LA", "CMYK", "1", "YCbCr"])
def test_photometric_interpretation_matches_pillow(path, mode):
    image = Image.fromarray(RGB[0]).convert(mode)
    image.save(path)
    np.testing.assert_array_equal(copy_as_rgb(images.read_image(path)), image.convert("RGB"))


@pytest.mark.parametrize("pixels", [GRAY, RGB], ids=["gray", "color"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(16), np.uint16(257)], ids=["8", "12", "16"])
def test_stack_of_any_bit_depth_equals_8_bit_stack(path, pixels, scale):
    expected = np.concatenate([pixels[:1] // 32, pixels])  # A dark first frame must not decide the range.
    tifffile.imwrite(path, expected * scale, photometric="rgb" if expected.ndim == 4 else "minisblack")
    np.testing.assert_array_equal(read_pixels(path), expected)


@pytest.mark.parametrize(
    ("expected", "scale", "options"),
    [
        (GRAY, np.uint8(1), {"imagej": True, "truncate": True, "metadata": {"axes": "TYX"}}),
        (
            GRAY,
            np.uint16(257),
            {"imagej": True, "truncate": True, "byteorder": ">", "metadata": {"axes": "ZYX"}},
        ),
        (np.tile(GRAY, (4, 1, 1)), np.uint8(1), {"imagej": True}),
        (GRAY, np.uint16(257), {"bigtiff": True, "byteorder": ">"}),
        (GRAY, 1 / np.float64(255), {}),
        (GRAY, np.uint8(1), {"metadata": None}),
        (GRAY, np.uint8(1), {"volumetric": True, "tile": (16, 16, 16)}),
        (GRAY, np.uint8(1), {"ome": True, "metadata": {"axes": "TYX"}}),
        (RGB, np.uint16(257), {"compression": "lzw"}),
        (RGB, np.uint16(16), {"compression": "zstd", "predictor": True}),
    ],
)
def test_storage_layout_is_read(path, expected, scale, options):
    photometric = "rgb" if expected.ndim == 4 else "minisblack"
    tifffile.imwrite(path, expected * scale, photometric=photometric, **options)
    np.testing.assert_array_equal(read_pixels(path), expected)


@pytest.mark.parametrize("metadata", [{}, None])
def test_appended_pages_keep_their_order_without_thumbnails(path, metadata):
    with tifffile.TiffWriter(path) as writer:
        for planes, compression in zip(RGB.transpose(0, 3, 1, 2), [None, "zlib", None], strict=True):
            writer.write(
                planes, photometric="rgb", planarconfig="separate", compression=compression, metadata=metadata
            )
        writer.write(RGB[0, :4, :5], subfiletype=1, metadata=metadata)  # The thumbnail.
    np.testing.assert_array_equal(read_pixels(path), RGB)


@pytest.mark.parametrize(("kind", "axes"), [("imagej", "TZCYX"), ("ome", "TZCYX"), ("ome", "CZTYX")])
def test_hyperstack_requires_channel_and_slice(path, kind, axes):
    values = np.random.default_rng(0).integers(256, size=(5, 3, 2, 9, 14), dtype=np.uint8)
    stored = values.transpose(["TZCYX".index(axis) for axis in axes])
    tifffile.imwrite(path, stored, photometric="minisblack", metadata={"axes": axes}, **{kind: True})
    with pytest.raises(InputError, match="has 2 channels.*--channel=N, from 0 to 1"):
        read_pixels(path, z_slice=0)
    with pytest.raises(InputError, match="has 3 slices.*--slice=N, from 0 to 2"):
        read_pixels(path, channel=0, z_slice=3)
    np.testing.assert_array_equal(read_pixels(path, channel=1, z_slice=2), values[:, 2, 1])


@pytest.mark.parametrize(("axis", "option"), [("C", "channel"), ("Z", "z_slice")])
def test_each_multichannel_or_z_tiff_in_a_directory_is_one_frame(tmp_path, axis, option):
    for number, planes in enumerate(RGB.transpose(0, 3, 1, 2)):
        tifffile.imwrite(tmp_path / f"{number}.tif", planes, imagej=True, metadata={"axes": f"{axis}YX"})
    with pytest.raises(InputError, match="select one"):
        read_pixels(tmp_path)
    np.testing.assert_array_equal(read_pixels(tmp_path, **{option: 1}), RGB[..., 1])


@pytest.mark.parametrize("options", [{"imagej": True}, {"metadata": None}, {}])
def test_truncated_stack_is_rejected(path, options):
    tifffile.imwrite(path, np.tile(GRAY, (10, 4, 4)), **options)
    path.write_bytes(path.read_bytes()[:30000])
    with pytest.raises(InputError, match="is damaged or truncated"):
        read_pixels(path)


def test_stack_is_indexed_only_once(path, monkeypatch):
    expected = np.tile(GRAY, (20, 1, 1))
    tifffile.imwrite(path, expected, compression="zlib", metadata=None)
    monkeypatch.setattr(tifffile, "TiffFile", open_tiff := mock.Mock(wraps=tifffile.TiffFile))
    monkeypatch.setattr(sources, "MAX_BACKWARD_BUFFER_BYTES", 5 * GRAY[0].nbytes)
    frames = sources.read_backward(sources.open_source(str(path)), 0, 59)
    np.testing.assert_array_equal([frame.pixels for frame in frames], expected[::-1])
    assert open_tiff.call_count == 1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_tag_matches_exif(path, orientation):
    exif, png_path = Image.Exif(), path.with_suffix(".png")
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(RGB[0]).save(png_path, exif=exif)
    tifffile.imwrite(path, RGB[0], extratags=[(ExifTags.Base.Orientation.value, "H", 1, orientation)])
    np.testing.assert_array_equal(images.read_image(path), images.read_image(png_path))
