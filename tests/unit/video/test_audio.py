"""A render holds the audio of its own range, in sync, and nothing else from its input."""

import struct

import numpy as np
import pytest

from tests.unit.video.helpers import (
    FRAME_RATE,
    av,
    decode_numbers,
    make_numbered_frames,
    read_frames,
    transcode_video,
)

SAMPLE_RATE = 48000
OUTSIDE_FREQUENCY = 5000
CLICK_TIME = 0.5


def write_input(path, audible_ranges, codec="aac"):
    """Writes a second of video. It has a click, and a tone outside `audible_ranges`, which are in seconds."""
    times = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    # The margin keeps the input's own compression from spreading the tone into a range.
    is_inside = np.any([(times > start - 0.003) & (times < end + 0.003) for start, end in audible_ranges], 0)
    samples = np.where(is_inside, 0, 0.3 * np.sin(2 * np.pi * OUTSIDE_FREQUENCY * times))
    samples += 0.9 * np.exp(-(((times - CLICK_TIME) / 0.001) ** 2))
    with av.open(path, "w") as container:
        container.metadata["title"] = "private title"
        video = container.add_stream("libx264", FRAME_RATE, {"qp": "10"}, width=32, height=32)
        audio = container.add_stream(codec, SAMPLE_RATE, layout="mono")
        audio.metadata["title"] = "private title"
        for pixels in make_numbered_frames(FRAME_RATE, (32, 32)):
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux(video.encode() + audio.encode(frame) + audio.encode())
    return path


def set_edit_list(path, ranges):
    """Makes the MP4 at `path`, whose index is at its end, play only `ranges`."""

    def get_timescale(data, header_name):
        return struct.unpack_from(">I", data, data.rindex(header_name) + 16)[0]

    def rewrite_boxes(data, timescale):
        if not data:
            return b""
        size, name = struct.unpack_from(">I4s", data)
        body = data[8:size]
        if name in (b"moov", b"trak", b"edts"):
            body = rewrite_boxes(body, get_timescale(body, b"mdhd") if name == b"trak" else timescale)
        elif name == b"elst":
            (delay,) = struct.unpack_from(">i", body, 12)
            body = struct.pack(">II", 0, len(ranges))
            for start, end in ranges:
                duration = round((end - start) * movie_timescale)
                body += struct.pack(">IiI", duration, delay + round(start * timescale), 1 << 16)
        return struct.pack(">I4s", len(body) + 8, name) + body + rewrite_boxes(data[size:], timescale)

    movie_timescale = get_timescale(path.read_bytes(), b"mvhd")
    path.write_bytes(rewrite_boxes(path.read_bytes(), None))


def measure_tone(path):
    """Returns the tone's peak amplitude in all audio packets, including those that a player would skip."""
    options = {"ignore_editlist": "1"} if path.suffix == ".mp4" else {}
    with av.open(path, container_options=options) as container:
        container.streams.audio[0].codec_context.options = {"flags2": "+skip_manual"}
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    probe = np.hanning(96) * np.exp(2j * np.pi * OUTSIDE_FREQUENCY * np.arange(96) / SAMPLE_RATE)
    return np.abs(np.convolve(samples, probe)).max() / 24


def find_click_time(path):
    with av.open(path) as container:
        frame = max(container.decode(audio=0), key=lambda frame: frame.to_ndarray().max())
        start_timestamp = container.start_time / av.time_base
    click_timestamp = frame.time + frame.to_ndarray()[0].argmax() / SAMPLE_RATE
    return click_timestamp - start_timestamp - read_frames(path)[0].time


@pytest.mark.parametrize(
    ("input_name", "suffix"),
    [("in.ts", ".mp4"), *(("in.mp4", suffix) for suffix in (".mp4", ".mkv", ".webm", ".avi"))],
)
def test_audio_is_cut_to_the_rendered_frames(tmp_path, input_name, suffix):
    input_path = write_input(tmp_path / input_name, [(0.3, 0.7)])
    path = transcode_video(input_path, tmp_path / f"out{suffix}", slice(15, 35))
    assert measure_tone(path) < 0.03 < 0.25 < measure_tone(input_path)
    assert find_click_time(path) == pytest.approx(CLICK_TIME - 0.3, abs=0.003)
    assert b"private title" not in path.read_bytes()


@pytest.mark.parametrize("codec", ["aac", "pcm_s16le"])
@pytest.mark.parametrize("ranges", [[(0.3, 0.69)], [(0.3, 0.6), (0.8, 0.9)]], ids=["trimmed", "cut"])
def test_what_an_edit_list_cuts_away_is_not_rendered(tmp_path, ranges, codec):
    input_path = write_input(tmp_path / "in.mov", ranges, codec)
    set_edit_list(input_path, ranges)
    path = transcode_video(input_path, tmp_path / "out.mp4")
    assert measure_tone(path) < 0.03
    assert find_click_time(path) == pytest.approx(CLICK_TIME - 0.3, abs=0.003)
    expected_numbers = [n for n in range(FRAME_RATE) if any(a <= n / FRAME_RATE < b for a, b in ranges)]
    np.testing.assert_allclose(decode_numbers(read_frames(path)), expected_numbers, atol=1)
