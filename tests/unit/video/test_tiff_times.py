"""The times of TIFF frames, from ImageJ's, OME's and Micro-Manager's metadata."""

import json

import numpy as np
import pytest
import tifffile

from deeptrackjax.io.video import sources

STACK = np.zeros((3, 8, 8), np.uint8)
ASSUMED_TIMES = [0, 1 / 30, 2 / 30]


def assert_source_times(path, expected_times, **options):
    source = sources.open_source(str(path), **options)
    np.testing.assert_allclose([frame.time for frame in source.read_frames()], expected_times)
    assert source.is_rate_assumed == (expected_times is ASSUMED_TIMES)


def write_imagej(path, frames=STACK, **metadata):
    axes = "TYX"[-frames.ndim :]
    tifffile.imwrite(path, frames, imagej=True, metadata={"axes": axes, **metadata})
    return path


def write_ome(path, frames=STACK, axes="TYX", **metadata):
    tifffile.imwrite(path, frames, ome=True, photometric="minisblack", metadata={"axes": axes, **metadata})
    return path


@pytest.mark.parametrize(
    ("metadata", "expected_times"),
    [
        ({"finterval": 60}, [0, 60, 120]),
        ({"finterval": 2, "tunit": "min", "fps": 7}, [0, 120, 240]),
        ({"finterval": 5, "tunit": "ms"}, [0, 0.005, 0.01]),
        ({"finterval": 5, "tunit": r"\u00B5s"}, [0, 5e-6, 1e-5]),
        ({"fps": 4}, [0, 0.25, 0.5]),
        ({"finterval": 1, "tunit": "frame", "fps": 4}, ASSUMED_TIMES),
        ({"finterval": -1}, ASSUMED_TIMES),
        ({"finterval": 0, "fps": 0}, ASSUMED_TIMES),
        ({}, ASSUMED_TIMES),
    ],
)
def test_imagej_times(tmp_path, metadata, expected_times):
    assert_source_times(write_imagej(tmp_path / "a.tif", **metadata), expected_times)


@pytest.mark.parametrize(
    ("metadata", "expected_times"),
    [
        ({"TimeIncrement": 250.0, "TimeIncrementUnit": "ms"}, [0, 0.25, 0.5]),
        ({"TimeIncrement": 1.0, "Plane": {"DeltaT": [5.0, 7.0, 15.0]}}, [0, 2, 10]),
        ({"Plane": {"DeltaT": [0.0, 1.0, 3.0], "DeltaTUnit": ["min"] * 3}}, [0, 60, 180]),
        ({"TimeIncrement": 3.0, "Plane": {"DeltaT": [0.0] * 3}}, [0, 3, 6]),
        ({"Plane": {"DeltaT": [0.0, 9.0, 1.0]}}, ASSUMED_TIMES),
        ({}, ASSUMED_TIMES),
    ],
)
def test_ome_times(tmp_path, metadata, expected_times):
    assert_source_times(write_ome(tmp_path / "a.tif", **metadata), expected_times)


@pytest.mark.parametrize(("axes", "order"), [("TCYX", [0, 1, 2, 3, 4, 5]), ("CTYX", [0, 2, 4, 1, 3, 5])])
def test_ome_times_are_those_of_the_selected_channel(tmp_path, axes, order):
    frames = np.stack([STACK, STACK], axis=axes.index("C"))
    timestamps = np.array([0.0, 1.0, 10.0, 12.0, 20.0, 27.0])[order].tolist()
    path = write_ome(tmp_path / "a.tif", frames, axes, Plane={"DeltaT": timestamps})
    assert_source_times(path, [0, 11, 26], channel=1)


def test_micro_manager_times(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for pixels, milliseconds in zip(STACK, [100, 350, 1100], strict=True):
            tag = (51123, "s", 0, json.dumps({"ElapsedTime-ms": milliseconds}), True)
            file.write(pixels, metadata=None, extratags=[tag])
    assert_source_times(path, [0, 0.25, 1])


def test_explicit_rate_overrides_the_metadata(tmp_path):
    assert_source_times(write_imagej(tmp_path / "a.tif", finterval=60), [0, 0.5, 1], frame_rate=2)


@pytest.mark.parametrize("frames", [STACK, STACK[0]], ids=["stacks", "single images"])
def test_times_continue_across_imagej_files(tmp_path, frames):
    for name in "1.tif", "2.tif":
        write_imagej(tmp_path / name, frames, finterval=10)
    assert_source_times(tmp_path, 10 * np.arange(6 if frames is STACK else 2))


@pytest.mark.parametrize(
    ("timestamps", "expected_times"), [([4, 6, 14], [0, 2, 10]), ([0] * 3, ASSUMED_TIMES)]
)
def test_ome_files_can_share_a_clock(tmp_path, timestamps, expected_times):
    for index, timestamp in enumerate(timestamps):
        write_ome(tmp_path / f"{index}.tif", STACK[0], "YX", Plane={"DeltaT": [timestamp]})
    assert_source_times(tmp_path, expected_times)


def test_each_file_of_an_ome_set_has_the_time_of_its_own_plane(tmp_path):
    planes = "".join(
        f'<TiffData FirstT="{index}" IFD="0"><UUID FileName="{index}.tif">urn:uuid:{index}</UUID></TiffData>'
        f'<Plane TheZ="0" TheC="0" TheT="{index}" DeltaT="{index**2}"/>'
        for index in range(3)
    )
    for index, pixels in enumerate(STACK):
        description = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{index}"><Image>'
            '<Pixels DimensionOrder="XYCZT" SizeX="8" SizeY="8" SizeC="1" SizeZ="1" SizeT="3">'
            f"{planes}</Pixels></Image></OME>"
        )
        tifffile.imwrite(tmp_path / f"{index}.tif", pixels, description=description, metadata=None)
    assert_source_times(tmp_path, [0, 1, 4])


def test_rate_is_assumed_if_one_file_states_none(tmp_path):
    write_imagej(tmp_path / "1.tif", STACK[:2], finterval=10)
    write_imagej(tmp_path / "2.tif", STACK[0])
    assert_source_times(tmp_path, ASSUMED_TIMES)


@pytest.mark.parametrize("track_times", [[0, 2, 10], ASSUMED_TIMES], ids=["own times", "constant rate"])
def test_source_adopts_the_times_of_a_track(tmp_path, track_times):
    source = sources.open_source(str(write_ome(tmp_path / "a.tif", Plane={"DeltaT": [0.0, 2.0, 10.0]})))
    source.match_time(2, track_times[2])
    np.testing.assert_allclose([frame.time for frame in source.read_frames()], track_times)
