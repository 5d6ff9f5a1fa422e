"""Reading intact video files and cameras: formats, timestamps and seeking."""

from fractions import Fraction
from unittest import mock

import numpy as np
import pytest

from deeptrackjax.io.video import sources, timestamps
from tests.unit.video.helpers import (
    FRAME_RATE,
    assert_frames_match,
    assert_times,
    av,
    concatenate_files,
    decode_numbers,
    encode_video,
    make_color_frames,
    make_numbered_frames,
    read_frames,
)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [
        ("a: b ü.mp4", "libx264", "yuv420p"),
        ("a.MOV", "prores", "yuv422p10le"),
        ("a.mkv", "libx265", "yuv420p10le"),
        ("a.webm", "libvpx-vp9", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("b.avi", "mpeg4", "yuv420p"),
        ("c.avi", "libx264", "yuv420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.gif", "gif", "rgb8"),
    ],
)
def test_format_is_read_forward_and_backward(tmp_path, monkeypatch, name, codec, pixel_format):
    expected = make_color_frames(12)
    source = sources.open_source(str(encode_video(tmp_path / name, expected, codec, pixel_format, g="4")))
    frames = list(source.read_frames())
    assert_frames_match(frames, expected, tolerance=25 if codec == "gif" else 4)
    assert_times(frames, range(12), atol=1e-3)
    monkeypatch.setattr(sources, "MAX_BACKWARD_BUFFER_BYTES", 3 * expected[0].nbytes)
    backward_frames = list(sources.read_backward(source, 1, 10))
    assert [frame.number for frame in backward_frames] == list(range(10, 0, -1))
    np.testing.assert_array_equal(
        [frame.pixels for frame in backward_frames], [frame.pixels for frame in frames[10:0:-1]]
    )


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [*((suffix, "libx264") for suffix in (".avi", ".ts", ".h264", ".mp4", ".mkv")), (".mpg", "mpeg2video")],
)
def test_reading_backward_uses_seek_points(tmp_path, monkeypatch, suffix, codec):
    path = encode_video(tmp_path / f"a{suffix}", make_numbered_frames(200, (32, 32)), codec, g="10", bf="2")
    source = sources.open_source(str(path))
    expected, packet_sizes = [frame.pixels for frame in source.read_frames()], []

    class CountingContainer:
        def __init__(self):
            self._container = av.open(path)

        def __getattr__(self, name):
            return getattr(self._container, name)

        def __enter__(self):
            return self

        def __exit__(self, *exception):
            self._container.close()

        def demux(self):
            for packet in self._container.demux():
                packet_sizes.append(packet.size)
                yield packet

    monkeypatch.setattr(sources, "MAX_BACKWARD_BUFFER_BYTES", 10 * expected[0].nbytes)
    monkeypatch.setattr(source, "_open_container", CountingContainer)
    frames = sources.read_backward(source, 0, 199)
    np.testing.assert_array_equal([frame.pixels for frame in frames], expected[::-1])
    assert 200 <= len(packet_sizes) < 7 * 200  # Decoding every chunk from frame 0 would take over 10 * 200.


@pytest.mark.parametrize("name", ["2", "camera:2"])
def test_camera_is_opened_by_number_and_timed_from_its_first_frame(tmp_path, monkeypatch, name):
    path, open_file = encode_video(tmp_path / "a.mkv", make_numbered_frames(3), pts=[250, 251, 252]), av.open
    open_device = mock.Mock(side_effect=lambda *arguments, **options: open_file(path))
    monkeypatch.setattr(av, "open", open_device)
    camera = sources.open_source(name)
    assert camera.is_live and open_device.call_args.args[0] in ("/dev/video2", "2", "video=2")
    assert_times(camera.read_frames(), range(3))


@pytest.mark.parametrize(("suffix", "codec"), [(".h264", "libx264"), (".h265", "libx265")])
def test_raw_stream_has_its_own_frame_rate_unless_overridden(tmp_path, suffix, codec):
    path = encode_video(tmp_path / f"a{suffix}", make_numbered_frames(10), codec)
    assert_times(read_frames(path), range(10))
    np.testing.assert_allclose([frame.time for frame in read_frames(path, frame_rate=90)], np.arange(10) / 90)


def test_h264_remuxed_into_avi_keeps_its_frame_rate(tmp_path):
    input_path, path = encode_video(tmp_path / "a.ts", make_numbered_frames(30)), tmp_path / "a.avi"
    with av.open(input_path) as input_container, av.open(path, "w") as output_container:
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        stream.time_base = Fraction(1, 600)
        for packet in input_container.demux():
            if packet.size:
                packet.stream = stream
                output_container.mux(packet)
    assert sources.open_source(str(path)).frame_rate == FRAME_RATE
    assert_times(read_frames(path), range(30), atol=1e-6)


@pytest.mark.parametrize(("codec", "pixel_format"), [("mjpeg", "yuvj420p"), ("libx264", "yuv420p")])
def test_dropped_avi_frames_take_time_but_no_number(tmp_path, codec, pixel_format):
    pts = [*range(8), 9, 12, 13, *range(20, 28)]
    path = encode_video(tmp_path / "a.avi", make_numbered_frames(19), codec, pixel_format, pts=pts)
    frames = read_frames(path)
    assert_times(frames, pts)
    assert [frame.number for frame in frames] == list(range(19))


def test_avi_that_ends_in_dropped_frames_is_not_truncated(tmp_path):
    with av.open(path := tmp_path / "a.avi", "w") as container:
        stream = container.add_stream("mjpeg", FRAME_RATE, width=64, height=48, pix_fmt="yuvj420p")
        for number, pixels in enumerate(make_numbered_frames(5)):
            for packet in stream.encode(av.VideoFrame.from_ndarray(pixels)):
                packet.duration = 40 if number == 4 else 1
                container.mux(packet)
    assert sources.open_source(str(path)).frame_count == 44
    assert len(read_frames(path)) == 5


@pytest.mark.parametrize("second_pts", [0, 18, 5000], ids=["restart", "overlap", "forward jump"])
def test_concatenated_streams_continue_in_time_at_the_first_size(tmp_path, second_pts):
    first_path = encode_video(tmp_path / "1.ts", make_numbered_frames(20))
    second_path = encode_video(
        tmp_path / "2.ts", make_numbered_frames(40, (24, 32))[20:], pts=range(second_pts, second_pts + 20)
    )
    path = concatenate_files(tmp_path / "a.ts", first_path, second_path)
    source = sources.open_source(str(path), notify=lambda message: None)
    frames = list(source.read_frames())
    assert_times(frames, range(40), atol=1e-5)
    np.testing.assert_allclose(decode_numbers(frames), range(40), atol=1)
    assert {frame.pixels.shape for frame in frames} == {(48, 64, 3)}
    assert_times(source.read_frames(25), range(25, 40), atol=1e-5)


@pytest.mark.parametrize("all_pts", [[0, 1, 2, 3, 1, 5, 6], [0, 1, 2, 0, 1, 2, 3]], ids=["early", "restart"])
def test_program_stream_times_are_regular_across_a_backward_jump(all_pts):
    mapper, previous, frame_times = timestamps.TimestampMapper(FRAME_RATE, 0.5, "mpeg"), None, []
    for pts in all_pts:
        previous = mapper.map_timestamp(previous, 0.5 + pts / FRAME_RATE, is_damaged=False)
        frame_times.append(previous)
    assert_times(frame_times, range(7))


@pytest.mark.parametrize(
    ("tag", "expected_rate"), [("240.000000", 240), ("0.5", 0.5), ("50", None), ("60", None), ("fast", None)]
)
def test_capture_rate_is_read_unless_it_is_real_time(tmp_path, tag, expected_rate):
    def configure_stream(stream):
        stream.container.metadata["com.android.capture.fps"] = tag

    path = encode_video(tmp_path / "a.mkv", make_numbered_frames(3), configure=configure_stream)
    assert sources.open_source(str(path)).capture_rate == expected_rate
    assert_times(read_frames(path), range(3), atol=1e-3)


def test_rate_is_assumed_only_if_a_raw_stream_states_none(tmp_path):
    frames = make_numbered_frames(3)
    path = str(encode_video(tmp_path / "a.mjpeg", frames, "mjpeg", "yuvj420p"))
    assert "assume 25 fps: --fps" in sources.describe_rate(sources.open_source(path))
    assert not sources.open_source(path, frame_rate=10).is_rate_assumed
    assert not sources.open_source(str(encode_video(tmp_path / "a.h264", frames))).is_rate_assumed
