"""Conversion between decoded frames and RGB, which for a large frame covers only the regions in use."""

import functools
import math
import re
import threading
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from deeptrackjax.core.inputs import LazyFrame
from deeptrackjax.io.video.drawing import Canvas, draw_patch
from deeptrackjax.io.video.frames import Orientation

MIN_LAZY_FRAME_PIXELS = 2**19  # A tracker reads most of a smaller frame anyway.
REGION_SIZE_MULTIPLE = 64  # Rounding up a region's size avoids reinitializing the reformatter for each one.
CHROMA_MARGIN = 4  # Pixels around a region whose chroma samples can affect it.
# From a stream's colorspace tag (AVColorSpace) to the matrix to encode with. Other tags become BT.601.
COLORSPACES_BY_TAG = {1: Colorspace.ITU709, 9: Colorspace.BT2020}
BT601_TAGS = (2, 5, 6)  # Unspecified, BT.470BG and SMPTE 170M.
LUMA_COEFFICIENTS = {  # Kr and Kb.
    Colorspace.ITU601: (0.299, 0.114),
    Colorspace.ITU709: (0.2126, 0.0722),
    Colorspace.BT2020: (0.2627, 0.0593),
}


class _Reformatters(threading.local):
    """One reformatter per use and thread, since they are slow to initialize and not thread-safe."""

    def __init__(self) -> None:
        self.whole_frame = VideoReformatter()
        self.region = VideoReformatter()
        self.high_bit_depth = VideoReformatter()


_reformatters = _Reformatters()


class FrameGeometry(NamedTuple):
    """How a video's frames are displayed: scaled to one stored size, and then oriented."""

    width: int
    height: int
    orientation: Orientation


def read_geometry(frame: av.VideoFrame) -> FrameGeometry:
    """Returns the frame's size, and the nearest of the eight orientations to its display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    # The matrix displays the stored pixel (x, y) at (a x + c y, b x + d y).
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else memoryview(matrix).cast("i")[:5].tolist()
    transpose = abs(b) > abs(a)
    y_scale, x_scale = (b, c) if transpose else (d, a)
    orientation = Orientation(transpose, -1 if y_scale < 0 else 1, -1 if x_scale < 0 else 1)
    return FrameGeometry(frame.width, frame.height, orientation)


def make_image(frame: av.VideoFrame, geometry: FrameGeometry) -> np.ndarray | LazyFrame:
    """Returns the result of `convert_to_rgb`, as a `LazyFrame` if `frame` is large 8-bit 4:2:0."""
    width, height = frame.width, frame.height
    is_progressive_yuv420 = frame.format.name in ("yuv420p", "yuvj420p") and not frame.interlaced_frame
    is_aligned = width % 8 == 0 and height % 2 == 0
    is_unscaled = (width, height) == (geometry.width, geometry.height)
    if is_progressive_yuv420 and is_aligned and is_unscaled and width * height >= MIN_LAZY_FRAME_PIXELS:
        return _LazyYuv420Frame(frame, geometry)
    return convert_to_rgb(frame, geometry)


def convert_to_rgb(frame: av.VideoFrame, geometry: FrameGeometry) -> np.ndarray:
    """Returns `frame` as uint8 RGB, scaled and oriented by `geometry`."""
    rgb = _reformatters.whole_frame.reformat(frame, geometry.width, geometry.height, "rgb24", threads=1)
    return geometry.orientation.apply(rgb.to_ndarray())


def has_high_bit_depth(frame: av.VideoFrame) -> bool:
    """Returns whether `frame` has more than 8 bits per component."""
    return frame.format.components[0].bits > 8 or (frame.format.is_bayer and "16" in frame.format.name)


def convert_to_high_bit_depth(frame: av.VideoFrame, geometry: FrameGeometry) -> np.ndarray:
    """Returns `frame` as grayscale or RGB in uint16 or float32, scaled and oriented by `geometry`."""
    is_gray = len(frame.format.components) < 3
    if re.search(r"f(16|32)", frame.format.name):
        pixel_format = "grayf32le" if is_gray else "gbrpf32le"
    else:
        pixel_format = "gray16le" if is_gray else "rgb48le"
    width, height, orientation = geometry
    converted = _reformatters.high_bit_depth.reformat(frame, width, height, pixel_format, threads=1)
    return orientation.apply(converted.to_ndarray())


class _LazyYuv420Frame(LazyFrame):
    """Converts regions to RGB on demand. Their pixels are identical to those of a whole-frame conversion."""

    def __init__(self, frame: av.VideoFrame, geometry: FrameGeometry) -> None:
        self._frame, self._geometry = frame, geometry
        # Copied because a whole-frame conversion, possibly on another thread, changes them temporarily.
        self._colorspace_tag, self._color_range = frame.colorspace, frame.color_range
        # The stored row and column of each displayed pixel. Both are broadcast views, which take no memory.
        coordinates = np.broadcast_arrays(*np.ogrid[: frame.height, : frame.width])
        self._stored_rows, self._stored_columns = map(geometry.orientation.apply, coordinates)
        self.shape = (*self._stored_rows.shape, 3)
        self._lock = threading.Lock()
        self._pixels: np.ndarray | None = None
        self._pixel_budget = frame.width * frame.height  # Beyond it, one whole-frame conversion is cheaper.

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        with self._lock:
            if self._pixels is None:
                self._pixels, self._pixel_budget = convert_to_rgb(self._frame, self._geometry), 0
        return np.array(self._pixels, dtype, copy=copy)

    def __getitem__(self, area: tuple[slice, slice]) -> np.ndarray:
        frame, rows, columns = self._frame, self._stored_rows[area], self._stored_columns[area]
        self._pixel_budget -= 2 * rows.size  # A region is copied as well as converted.
        if self._pixel_budget < 0:
            return np.asarray(self)[area]
        top, height, row_slice = _compute_padded_range(rows, frame.height)
        left, width, column_slice = _compute_padded_range(columns, frame.width)
        region = av.VideoFrame(width, height, frame.format.name)
        region.colorspace, region.color_range = self._colorspace_tag, self._color_range
        for source, target, subsampling in zip(frame.planes, region.planes, (1, 2, 2), strict=True):
            samples = _view_plane(source)[top // subsampling :, left // subsampling :]
            _view_plane(target)[:] = samples[: target.height, : target.width]
        rgb = _reformatters.region.reformat(region, format="rgb24", threads=1).to_ndarray()
        return self._geometry.orientation.apply(rgb[row_slice, column_slice])

    def get_luma(self) -> np.ndarray:
        return self._geometry.orientation.apply(_view_plane(self._frame.planes[0]))

    def get_planes(self, colorspace: Colorspace) -> list[np.ndarray] | None:
        """Returns oriented views of Y, U and V, or None unless they are limited-range and in `colorspace`."""
        tag = self._colorspace_tag
        frame_colorspace = Colorspace.ITU601 if tag in BT601_TAGS else COLORSPACES_BY_TAG.get(tag)
        is_full_range = self._color_range == ColorRange.JPEG or self._frame.format.name != "yuv420p"
        if frame_colorspace != colorspace or is_full_range:
            return None
        return [self._geometry.orientation.apply(_view_plane(plane)) for plane in self._frame.planes]


def composite_yuv420(canvas: Canvas, colorspace: Colorspace) -> av.VideoFrame | None:
    """Draws the patches of `canvas` on a copy of its decoded planes, which avoids a round trip through RGB.

    Returns None unless the image is a lazy frame in limited-range yuv420p and in `colorspace`.
    """
    planes = canvas.image.get_planes(colorspace) if isinstance(canvas.image, _LazyYuv420Frame) else None
    if planes is None:
        return None
    frame = av.VideoFrame(canvas.shape[1], canvas.shape[0], "yuv420p")  # The decoder still refers to its own.
    yuv_colors = [_convert_rgb_to_yuv(patch.colors, colorspace) for patch in canvas.patches]
    for index, (source, target) in enumerate(zip(planes, map(_view_plane, frame.planes), strict=True)):
        target[:] = source
        for patch, colors in zip(canvas.patches, yuv_colors, strict=True):
            draw_patch(patch, colors[..., index], target, subsampling=2 if index else 1)
    return frame


def _convert_rgb_to_yuv(rgb: np.ndarray, colorspace: Colorspace) -> np.ndarray:
    offsets = np.array([16.5, 128.5, 128.5], np.float32)  # The extra 0.5 rounds to nearest.
    return (rgb @ _compute_yuv_matrix(colorspace) + offsets).astype(np.uint8)


@functools.cache
def _compute_yuv_matrix(colorspace: Colorspace) -> np.ndarray:
    """Returns the matrix from RGB to limited-range YUV, without the offsets."""
    red, blue = LUMA_COEFFICIENTS[colorspace]
    luma = np.array([red, 1 - red - blue, blue])
    columns = 219 * luma, 112 * ([0, 0, 1] - luma) / (1 - blue), 112 * ([1, 0, 0] - luma) / (1 - red)
    return (np.column_stack(columns) / 255).astype(np.float32)


def _compute_padded_range(indices: np.ndarray, axis_size: int) -> tuple[int, int, slice]:
    """Returns the even start and the length of a range around `indices`, and their slice within it.

    `indices` is a monotonic 2-D grid of positions along an axis of length `axis_size`.
    """
    first, last = sorted((int(indices[0, 0]), int(indices[-1, -1])))
    min_length = last - first + 2 + 2 * CHROMA_MARGIN
    length = min(math.ceil(min_length / REGION_SIZE_MULTIPLE) * REGION_SIZE_MULTIPLE, axis_size)
    start = min(max(first - CHROMA_MARGIN, 0) // 2 * 2, axis_size - length)
    return start, length, slice(first - start, last + 1 - start)


def _view_plane(plane: av.video.plane.VideoPlane) -> np.ndarray:
    """Returns a view of an 8-bit plane, without its row padding."""
    return np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
