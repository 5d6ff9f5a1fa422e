"""Functions that write, damage and read small videos. Importing this module skips a test without PyAV."""

import contextlib
import itertools

import numpy as np
import pytest

from deeptrackjax.io.video import sources

av = pytest.importorskip("av")

FRAME_RATE = 50  # No demuxer has it as a default.
DEFAULT_OPTIONS = {
    "libx264": {"qp": "10"},
    "libx265": {"preset": "ultrafast", "qp": "10", "x265-params": "log-level=none"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "10"},
    "mjpeg": {"qmax": "3"},
    "mpeg4": {"qmax": "3"},
}


def make_numbered_frames(frame_count, size=(48, 64)):
    """Returns frames whose brightness encodes their number modulo 64, with noise to enlarge the packets."""
    noise = np.random.default_rng(0).integers(0, 16, (frame_count, *size, 1))
    return np.uint8(20 + 3 * (np.arange(frame_count) % 64)[:, None, None, None] + noise).repeat(3, axis=3)


def decode_numbers(frames):
    """Returns the numbers that `make_numbered_frames` encoded in the pixels."""
    return [round((frame.pixels.mean() - 27.5) / 3) for frame in frames]


def make_color_frames(frame_count, size=(48, 64)):
    """Returns a scrolling color pattern, which differs between frames and under any flip or rotation."""
    y, x = np.indices(size)
    phases = x / 12 + y / 30 + np.arange(frame_count)[:, None, None] / 3
    return np.uint8(np.stack(np.broadcast_arrays(128 + 80 * np.sin(phases), 40 + 3 * y, 40 + x), axis=-1))


def encode_video(
    path, frames, codec="libx264", pixel_format="yuv420p", *, input_format="rgb24", pts=None, **options
):
    """Encodes `frames` at `FRAME_RATE`, and returns `path`.

    `pts` is in frame durations. The option `configure` is called with the stream before encoding, and the
    other `options` go to the encoder.
    """
    configure = options.pop("configure", lambda stream: None)
    height, width = frames.shape[1:3]
    with av.open(f"file:{path}", "w") as container:
        options = DEFAULT_OPTIONS.get(codec, {}) | options
        stream = container.add_stream(
            codec, FRAME_RATE, options, width=width, height=height, pix_fmt=pixel_format
        )
        configure(stream)
        for frame_pts, pixels in zip(pts or itertools.count(), frames, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), input_format)
            frame.pts = frame_pts
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def concatenate_files(path, *segment_paths):
    path.write_bytes(b"".join(segment_path.read_bytes() for segment_path in segment_paths))
    return path


def erase_packets(path, start, stop):
    """Overwrites the video packets in `range(start, stop)` with zeros, counting in file order."""
    with av.open(path) as container:
        extents = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
    start_byte, stop_byte = extents[start][0], sum(extents[stop - 1])
    start_byte -= 8 * (path.suffix == ".avi")  # The chunk header too.
    data = bytearray(path.read_bytes())
    data[start_byte:stop_byte] = bytes(stop_byte - start_byte)
    path.write_bytes(data)
    return path


def read_frames(path, **options):
    return list(sources.open_source(str(path), **options).read_frames())


def transcode_video(input_path, output_path, frame_range=slice(None)):
    """Renders the frames in `frame_range` without an effect, and returns `output_path`."""
    from deeptrackjax.io.video import encoding

    source = sources.open_source(str(input_path))
    frames = list(source.read_frames())[frame_range]
    writer = encoding.VideoWriter(output_path, frames[0].image.shape, source.frame_rate, source)
    with contextlib.closing(writer):
        for frame in frames:
            writer.write_frame(np.ascontiguousarray(frame.pixels), frame.time)
    return output_path


def assert_times(frames, expected_pts, atol=1e-9):
    """Asserts the frames' times, given in frame durations at `FRAME_RATE`."""
    np.testing.assert_allclose(
        [frame.time for frame in frames], np.divide(expected_pts, FRAME_RATE), atol=atol
    )


def assert_frames_match(frames, expected_pixels, tolerance=4):
    """Asserts that each frame is within a mean `tolerance` of its expected image, and nearest to that one."""
    pixels = np.array([frame.pixels for frame in frames], float)
    errors = np.abs(pixels[:, None] - expected_pixels[None]).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(len(expected_pixels)))
    assert errors.diagonal().max() < tolerance
