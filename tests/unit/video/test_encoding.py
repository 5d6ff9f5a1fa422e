"""Encoding a video with the properties of the original."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest
import tifffile

from deeptrackjax.io.video.drawing import Canvas
from tests.unit.video.helpers import (
    assert_frames_match,
    av,
    concatenate_files,
    decode_numbers,
    encode_video,
    make_color_frames,
    make_numbered_frames,
    read_frames,
    transcode_video,
)

pytest.importorskip("av")

from deeptrackjax.io.video import color_conversion, encoding, video_files


def read_audio_frames(path):
    with av.open(path) as container:
        return list(container.decode(audio=0))


def compute_audio_duration(audio_frames):
    return sum(frame.samples / frame.sample_rate for frame in audio_frames)


@pytest.mark.parametrize(
    ("suffix", "audio_codec"), [(".mp4", "aac"), (".mp4", "pcm_s16le"), (".webm", "aac"), (".mkv", "aac")]
)
def test_output_keeps_odd_size_variable_frame_rate_and_audio(tmp_path, write_video, suffix, audio_codec):
    expected = make_color_frames(12, (47, 63))
    milliseconds = [0, 10, 20, 100, 110, 200, 233, 300, 301, 350, 400, 440]
    input_path = write_video(tmp_path / "in.mov", expected, stamps=milliseconds, sound=audio_codec, qp="10")
    path = transcode_video(input_path, tmp_path / f"out{suffix}")
    frames = read_frames(path)
    assert_frames_match(frames, expected)
    times = [frame.time - frames[0].time for frame in frames]
    np.testing.assert_allclose(times, np.divide(milliseconds, 1000), atol=1e-3)
    audio_frames = read_audio_frames(path)
    assert compute_audio_duration(audio_frames) == pytest.approx(0.48, abs=0.05)
    assert np.abs(audio_frames[5].to_ndarray()).max() > 0.3


@pytest.mark.parametrize("segment_count", [1, 3])
@pytest.mark.parametrize("suffix", [".avi", ".mp4", ".mkv", ".webm"])
def test_output_keeps_audio_of_concatenated_transport_streams(tmp_path, write_video, suffix, segment_count):
    segment_path = write_video(tmp_path / "segment.ts", make_numbered_frames(25), sound="aac")  # One second.
    input_path = concatenate_files(tmp_path / "in.ts", *[segment_path] * segment_count)
    path = transcode_video(input_path, tmp_path / f"out{suffix}")
    assert decode_numbers(read_frames(path)) == list(range(25)) * segment_count
    with av.open(path) as container:
        assert container.duration / av.time_base == pytest.approx(segment_count, abs=0.1)
    assert compute_audio_duration(read_audio_frames(path)) == pytest.approx(segment_count, abs=0.1)


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".avi"])
@pytest.mark.parametrize(("degrees", "expected_aspect"), [(0, 4 / 3), (90, 3 / 4)])
def test_output_keeps_pixel_aspect_ratio(tmp_path, suffix, degrees, expected_aspect):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(degrees)

    input_path = encode_video(tmp_path / "in.mp4", make_numbered_frames(3), configure=configure_stream)
    with av.open(transcode_video(input_path, tmp_path / f"out{suffix}")) as container:
        aspect = float(container.streams.video[0].sample_aspect_ratio)
    assert aspect == pytest.approx(expected_aspect, abs=0.01)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("color_trc", [16, 18], ids=["PQ", "HLG"])
def test_output_keeps_hdr_colors(tmp_path, suffix, color_trc):
    def configure_stream(stream):
        encoder = stream.codec_context
        encoder.colorspace, encoder.color_primaries, encoder.color_trc = 9, 9, color_trc  # 9 is BT.2020.

    input_path = encode_video(
        tmp_path / "in.mov", make_color_frames(3), "libx265", "yuv420p10le", configure=configure_stream
    )
    path = transcode_video(input_path, tmp_path / f"out{suffix}")
    with av.open(input_path) as input_container, av.open(path) as output_container:
        input_frame, frame = next(input_container.decode(video=0)), next(output_container.decode(video=0))
    assert (frame.colorspace, frame.color_primaries, frame.color_trc) == (9, 9, color_trc)
    differences = np.float32(frame.to_ndarray(format="yuv420p")) - input_frame.to_ndarray(format="yuv420p")
    assert np.abs(differences).mean() < 2.5


@pytest.mark.parametrize(("colorspace_tag", "degrees"), [(1, 0), (2, 90), (9, 180)])
def test_compositing_in_yuv_matches_compositing_in_rgb(tmp_path, monkeypatch, colorspace_tag, degrees):
    def configure_stream(stream):
        stream.codec_context.colorspace = colorspace_tag
        stream.set_display_rotation(degrees)

    def encode_and_decode(image, name):
        with contextlib.closing(encoding.VideoWriter(tmp_path / name, canvas.shape, 50, source)) as writer:
            writer.write_frame(image, 0)
        return read_frames(tmp_path / name)[0].pixels.astype(int)

    monkeypatch.setattr(color_conversion, "MIN_LAZY_FRAME_PIXELS", 0)
    gradient = np.uint8(np.dstack([*np.indices((64, 96)) * 2 + 30, np.full((64, 96), 90)]))
    source = video_files.VideoFile(
        encode_video(tmp_path / "in.mp4", gradient[None], configure=configure_stream)
    )
    (frame,) = source.read_frames()
    canvas = Canvas(frame.image)
    canvas.fill_rectangle(-4, -4, 24, 24, (200, 40, 90))
    canvas.fill_rectangle(24, 24, 200, 16, [[(30, 200, 90), (60, 90, 200)]])
    canvas.paste_pixels(-8, 48, gradient[:, :32])
    canvas.fill_mask(41, -3, np.ones((16, 15), bool), (255, 214, 0))
    colorspace = color_conversion.COLORSPACES_BY_TAG.get(colorspace_tag, color_conversion.Colorspace.ITU601)
    assert color_conversion.composite_yuv420(canvas, colorspace) is not None
    pixels = encode_and_decode(canvas, "yuv.mp4")
    errors = np.abs(pixels - encode_and_decode(np.asarray(canvas), "rgb.mp4"))
    assert np.median(errors) <= 2 and errors.mean() < 6
    np.testing.assert_allclose(pixels[[8, 6], [8, 48]], [(200, 40, 90), (255, 214, 0)], atol=10)


@pytest.mark.parametrize(
    ("timestamps", "expected_rate"),
    [([0, 60, 120, 180], 30), ([0, 1e-4, 2e-4, 3e-4], 30), ([0, 0.2, 0.4, 900], 5)],
)
def test_images_are_played_evenly_at_a_playable_rate(tmp_path, timestamps, expected_rate):
    metadata = {"axes": "TYXS", "Plane": {"DeltaT": timestamps}}
    tifffile.imwrite(tmp_path / "in.tif", make_numbered_frames(4), ome=True, metadata=metadata)
    frames = read_frames(transcode_video(tmp_path / "in.tif", tmp_path / "out.mp4"))
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(4) / expected_rate, atol=1e-3)
