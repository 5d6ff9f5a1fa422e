"""Scaling stacks of high bit depth to uint8."""

import numpy as np
import pytest
import tifffile

from deeptrackjax.io.video import sources


def make_spot_frames(offset, amplitude=100, noise_std=5):
    """Returns eight noisy frames, with a spot that covers under 1% of their pixels."""
    values = np.random.default_rng(0).normal(offset, noise_std, (8, 64, 80))
    values[:, 10:15, 10:15] += amplitude
    return values


def compute_min_contrast(frames):
    return np.min(frames[:, 10:15, 10:15].mean(axis=(1, 2)) - np.median(frames, axis=(1, 2)))


@pytest.fixture
def write_and_read_stack(tmp_path):
    def write_and_read(values):
        tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="minisblack")
        return np.stack([frame.pixels for frame in sources.open_source(str(path)).read_frames()])

    return write_and_read


@pytest.mark.parametrize(
    "values",
    [
        np.uint16(make_spot_frames(29500)),
        np.int16(make_spot_frames(-2000)),
        np.uint32(make_spot_frames(4e9)),
        np.float32(make_spot_frames(0)),
        np.float32(make_spot_frames(-0.5, 1e-3, 5e-5)),
        make_spot_frames(1e12),
    ],
    ids=lambda values: values.dtype.name,
)
def test_faint_spot_is_stretched_at_any_offset(write_and_read_stack, values):
    frames = write_and_read_stack(values)
    assert compute_min_contrast(frames) > 150
    assert 5 < frames[:, 30:].std() < 20


@pytest.mark.parametrize(
    ("region", "outlier"),
    [
        pytest.param(np.s_[:, 40, 50], 65535, id="hot pixel"),
        pytest.param(np.s_[:, 40:44, 50:54], 65535, id="saturation"),
        pytest.param(np.s_[:, :, 70:], 0, id="border"),
        pytest.param(np.s_[:, 50:], np.nan, id="nan"),
        pytest.param(np.s_[:, 40:44, 50:54], np.inf, id="infinity"),
        pytest.param(np.s_[0], 0, id="blank frame"),
        pytest.param(np.s_[0], make_spot_frames(100)[0], id="dark frame"),
    ],
)
def test_outliers_do_not_reduce_contrast(write_and_read_stack, region, outlier):
    values = np.float32(make_spot_frames(3000))
    values[region] = outlier
    assert compute_min_contrast(write_and_read_stack(values)[1:]) > 100


@pytest.mark.parametrize("rows", [slice(0, 2), slice(-2, None)])
def test_telemetry_rows_do_not_reduce_contrast(write_and_read_stack, rows):
    values = np.uint16(make_spot_frames(29400))
    values[:, rows] = np.random.default_rng(0).integers(2**16, size=values[:, rows].shape)
    assert compute_min_contrast(write_and_read_stack(values)) > 100


def test_drifting_offset_does_not_reduce_contrast(write_and_read_stack):
    values = np.uint16(make_spot_frames(20000) + 2000 * np.arange(8)[:, None, None])
    assert compute_min_contrast(write_and_read_stack(values)) > 100
