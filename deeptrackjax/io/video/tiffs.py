"""Reading a TIFF stack by its axes: frames run along the time axis, at one channel and one Z slice.

Axis codes are tifffile's: T is time, Z depth, C channel, Y row, X column and S sample (the components of a
pixel). I and Q are sequences with no declared meaning.
"""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import tifffile
from tifffile import PHOTOMETRIC, TiffPage, TiffPageSeries

from deeptrackjax.core import inputs
from deeptrackjax.core.errors import InputError
from deeptrackjax.io.video import tiff_times
from deeptrackjax.io.video.frames import Orientation

IMAGE_AXES = "YXS"
# A longer C axis, if it is the only one, is time: tifffile gives that label to any 3-D array for ImageJ.
MAX_CHANNELS = 8
# tifffile only logs these faults, and returns the pages that it found.
BROKEN_IFD_CHAIN_MESSAGES = ("corrupted tag list", "invalid page offset", "invalid offset to")
# This one is harmless in a directory, where frames that were split from a stack keep its description.
SHAPE_MISMATCH_MESSAGE = "corrupted file"
ORIENTATIONS = {  # By the value of the Orientation tag.
    2: Orientation(False, 1, -1),
    3: Orientation(False, -1, -1),
    4: Orientation(False, -1, 1),
    5: Orientation(True, 1, 1),
    6: Orientation(True, 1, -1),
    7: Orientation(True, -1, -1),
    8: Orientation(True, -1, 1),
}
PILLOW_MODES = {PHOTOMETRIC.SEPARATED: "CMYK", PHOTOMETRIC.YCBCR: "YCbCr", PHOTOMETRIC.CIELAB: "LAB"}


class _FrameLocation(NamedTuple):
    series: TiffPageSeries
    page_index: int  # Within the series.
    indices: dict[int, int]  # By axis, for every axis of the series that is not an axis of the frame.


class TiffStack:
    """The frames of one TIFF file, with constant-time access. The file is open only during a read.

    Args:
        path: The file.
        channel: The channel to read, if it has several.
        z_slice: The Z slice to read, if it has several.
        is_only_file: Whether the file is the whole input. Only then can its Z or C axis stand for time.
    """

    def __init__(
        self, path: Path, channel: int | None = None, z_slice: int | None = None, is_only_file: bool = True
    ) -> None:
        self._path, self._channel, self._z_slice, self._is_only_file = path, channel, z_slice, is_only_file
        # With `_multifile`, each file of a multi-file OME set would return the frames of all of them.
        with _capture_errors(path) as log, tifffile.TiffFile(path, _multifile=False) as self._file:
            self._locations = [
                location for series in self._list_series() for location in self._locate_frames(series)
            ]
        faults = BROKEN_IFD_CHAIN_MESSAGES + ((SHAPE_MISMATCH_MESSAGE,) if is_only_file else ())
        if not self._locations or any(fault in line for line in log for fault in faults):
            raise InputError(f"{path} is damaged or truncated: some of its pages are missing")

    def __len__(self) -> int:
        return len(self._locations)

    def read_frame(self, index: int) -> np.ndarray:
        """Returns a frame as `[H, W]` or RGB `[H, W, 3]`, in display orientation, at the stored bit depth."""
        series, page_index, indices = self._locations[index]
        page_axes = range(_count_outer_axes(series), series.ndim)
        with self._open_file():
            pixels = _read_page(series, page_index).reshape(series.shape[page_axes.start :])
            pixels = pixels[tuple(indices.get(axis, slice(None)) for axis in page_axes)]
            codes = [series.axes[axis] for axis in page_axes if axis not in indices]
            pixels = pixels.transpose([codes.index(code) for code in IMAGE_AXES if code in codes])
            pixels = _convert_to_gray_or_rgb(pixels, series.keyframe)
            return ORIENTATIONS.get(series.keyframe.tags.valueof("Orientation"), Orientation()).apply(pixels)

    def read_timing(self) -> tiff_times.FileTiming | None:
        """Returns what the metadata states about the frames' times, or None if it is absent or invalid."""
        with contextlib.suppress(InputError), self._open_file():
            return tiff_times.read_timing(self._file, list(map(_get_file_page_index, self._locations)))
        return None

    @contextlib.contextmanager
    def _open_file(self) -> Iterator[None]:
        with _capture_errors(self._path), contextlib.closing(self._file.filehandle) as handle:
            handle.open()
            yield

    def _list_series(self) -> list[TiffPageSeries]:
        """Returns the series that contain frames, in order, without thumbnails."""
        all_series = self._file.series
        if len(all_series) > 1 and all_series[0].kind == "generic":
            # Generic series group the pages by encoding, which loses their order.
            pages = sorted((page for series in all_series for page in series if page), key=lambda p: p.index)
            all_series = [TiffPageSeries([page], page.shape, page.dtype, page.axes) for page in pages]
        all_series = [series for series in all_series if not series.keyframe.is_reduced] or all_series
        if self._file.is_ome:
            all_series = [series for series in all_series if any(page is not None for page in series)]
            if sum("T" in series.axes for series in all_series) > 1:
                raise InputError(
                    f"{self._path} contains {len(all_series)} recordings: save each to a separate file"
                )
        return all_series

    def _locate_frames(self, series: TiffPageSeries) -> Iterator[_FrameLocation]:
        inputs.check_frame_size(series.keyframe.imagewidth, series.keyframe.imagelength)
        time_axis = self._find_time_axis(series)
        fixed_indices = self._select_fixed_indices(series, time_axis)
        outer_axis_count = _count_outer_axes(series)
        for time_index in range(1 if time_axis is None else series.shape[time_axis]):
            indices = fixed_indices if time_axis is None else fixed_indices | {time_axis: time_index}
            page_index = 0
            for axis in range(outer_axis_count):
                page_index = page_index * series.shape[axis] + indices[axis]
            # An OME series has None for the pages that are in other files.
            if not self._file.is_ome or series.is_truncated or series[page_index] is not None:
                yield _FrameLocation(series, page_index, indices)

    def _find_time_axis(self, series: TiffPageSeries) -> int | None:
        codes = {
            axis: code
            for axis, code in enumerate(series.axes)
            if series.shape[axis] > 1 and code not in IMAGE_AXES
        }
        # ImageJ labels the frames of a plain stack as Z slices.
        time_codes = "TIQZ" if self._is_only_file and self._z_slice is None else "TIQ"
        if candidates := [axis for code in time_codes for axis in codes if codes[axis] == code]:
            return candidates[0]
        if self._is_only_file and self._channel is None and list(codes.values()) == ["C"]:
            return next((axis for axis in codes if series.shape[axis] > MAX_CHANNELS), None)
        return None

    def _select_fixed_indices(self, series: TiffPageSeries, time_axis: int | None) -> dict[int, int]:
        """Returns the requested index on every axis of `series` other than `time_axis` and the image axes."""
        indices, unused_flags = {}, {"channel": self._channel, "slice": self._z_slice}
        for axis, (code, size) in enumerate(zip(series.axes, series.shape, strict=True)):
            if axis == time_axis or code in "YX":
                continue
            if code == "S" and unused_flags.get("channel") is None and _has_color_samples(series.keyframe):
                continue
            flag = "slice" if code == "Z" else "channel"
            if size > 1 and flag not in unused_flags:
                raise InputError(f"{self._path} has too many axes ({series.axes}): save it with fewer")
            index = unused_flags.pop(flag) if size > 1 else 0
            if index is None or not 0 <= index < size:
                raise InputError(
                    f"{self._path} has {size} {flag}s (axes {series.axes}): "
                    f"select one with --{flag}=N, from 0 to {size - 1}"
                )
            indices[axis] = index
        for flag, index in unused_flags.items():
            if index:
                raise InputError(
                    f"{self._path} has no {flag} {index} (axes {series.axes}): indices start at 0"
                )
        return indices


@contextlib.contextmanager
def _capture_errors(path: Path) -> Iterator[list[str]]:
    """Yields a list that captures tifffile's log, and converts any exception to an `InputError`."""
    log: list[str] = []

    def capture_record(record: logging.LogRecord) -> bool:
        log.append(record.getMessage())
        return False

    tifffile.logger().addFilter(capture_record)
    try:
        yield log
    except InputError:
        raise
    except Exception as error:  # Each codec raises its own exception type.
        raise InputError(f"cannot read {path} as a TIFF: {error}") from error
    finally:
        tifffile.logger().removeFilter(capture_record)


def _count_outer_axes(series: TiffPageSeries) -> int:
    """Returns the number of leading axes that index pages. The other axes lie within a page."""
    first_image_axis = min(series.axes.index(code) for code in IMAGE_AXES if code in series.axes)
    axes = range(first_image_axis, -1, -1)
    return next(axis for axis in axes if math.prod(series.shape[axis:]) == series.keyframe.size)


def _get_file_page_index(location: _FrameLocation) -> int:
    series, index, _ = location
    if not series.parent or not (series.parent.is_ome or series.parent.is_micromanager):
        return index  # Other metadata does not refer to pages, whose headers would have to be read.
    page = None if series.is_truncated else series[index]
    return index if page is None else page.index


def _read_page(series: TiffPageSeries, index: int) -> np.ndarray:
    if series.is_truncated:  # Only the first page has a header, as in ImageJ stacks over 4 GB.
        first_page = series.keyframe
        file, offset = first_page.parent, first_page.dataoffsets[0] + index * first_page.nbytes
        return file.filehandle.read_array(file.byteorder + series.dtype.char, first_page.size, offset)
    page = series[index]
    if page is None:
        raise ValueError(f"page {index} is missing")
    return page.asarray()


def _has_color_samples(page: TiffPage) -> bool:
    """Returns whether the samples of a pixel are color components or alpha, and not separate channels."""
    is_gray = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    return not is_gray or all(page.extrasamples or [0])


def _convert_to_gray_or_rgb(pixels: np.ndarray, page: TiffPage) -> np.ndarray:
    """Converts `pixels` from the photometric interpretation of `page`."""
    if pixels.dtype.kind == "c":
        raise ValueError("its values are complex numbers")
    is_rgb = page.photometric == PHOTOMETRIC.RGB or (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    )
    if pixels.ndim == 3 and is_rgb:
        return pixels[..., :3]
    if pixels.ndim == 3 and (mode := PILLOW_MODES.get(PHOTOMETRIC(page.photometric))):
        high_bytes = pixels[..., : PIL.Image.getmodebands(mode)] >> (8 * pixels.itemsize - 8)
        image = PIL.Image.frombytes(mode, pixels.shape[1::-1], high_bytes.astype(np.uint8).tobytes())
        return np.asarray(image.convert("RGB"))
    pixels = pixels[..., 0] if pixels.ndim == 3 else pixels
    if page.photometric == PHOTOMETRIC.PALETTE and (palette := page.colormap) is not None:
        colors = palette >> 8 if palette.max() > 255 else palette  # Some writers store only 8 bits.
        return colors.T.astype(np.uint8)[pixels.astype(np.intp)]
    if page.bitspersample < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return -pixels if pixels.dtype.kind == "f" else ~pixels
    return pixels
