"""Interlaced video is read, and so rendered, as progressive frames."""

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.io.video import sources
from tests.unit.video.helpers import av, encode_video, read_frames, transcode_video

FIELD_STEP = 4  # Pixels by which the bar moves between two fields.


def write_interlaced_video(path, codec="mpeg2video", first_row=0, degrees=0):
    """Writes six frames of a moving white bar, beside static stripes. `first_row` is in the first field."""
    frames = np.zeros((6, 48, 96, 3), np.uint8)
    for field in range(12):
        left = FIELD_STEP * field
        frames[field // 2, (first_row + field) % 2 :: 2, left : left + 16] = 255
    frames[:, 24, 80:] = frames[:, 29, 80:] = 255

    def configure_stream(stream):
        stream.codec_context.field_order = 2 + first_row
        stream.set_display_rotation(degrees)

    options = {"flags": "+ildct+ilme", "qmax": "2", "g": "1"} if codec == "mpeg2video" else {}
    return encode_video(
        path,
        frames,
        codec,
        "yuvj422p" if codec == "mjpeg" else "yuv422p",
        pts=range(0, 60, 10),
        configure=configure_stream,
        **options,
    )


@pytest.mark.parametrize(
    ("codec", "first_row", "degrees"),
    [("mpeg2video", 1, 0), ("mpeg2video", 1, 90), ("mjpeg", 0, 0), ("mjpeg", 1, 0)],
)
def test_render_shows_the_first_field_and_keeps_static_detail(tmp_path, codec, first_row, degrees):
    input_path = write_interlaced_video(tmp_path / "in.mkv", codec, first_row, degrees)
    frames = read_frames(transcode_video(input_path, tmp_path / "out.mp4"))
    assert len(frames) == 6
    for number, pixels in [(frame.number, np.rot90(frame.pixels, -degrees // 90)) for frame in frames[1:-1]]:
        is_white, left = pixels[..., 1] > 128, 2 * FIELD_STEP * number
        assert is_white[4:-4, left : left + 16].all() and is_white[4:-4, :76].sum() == 40 * 16
        assert np.flatnonzero(is_white[:, 88]).tolist() == [24, 29]


def test_seeking_gives_the_same_pixels(tmp_path):
    source = sources.open_source(str(write_interlaced_video(tmp_path / "a.mkv", "mjpeg")))
    expected = [frame.pixels for frame in source.read_frames()]
    np.testing.assert_array_equal([sources.read_frame(source, n).pixels for n in range(6)], expected)


def test_truncation_loses_no_frame_in_the_filter(tmp_path):
    path, frames = write_interlaced_video(tmp_path / "a.mkv", "mjpeg"), []
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux() if packet.size]
    path.write_bytes(path.read_bytes()[: positions[2]])
    with pytest.raises(InputError, match="truncated"):
        frames.extend(sources.open_source(str(path)).read_frames())
    assert len(frames) == 2
