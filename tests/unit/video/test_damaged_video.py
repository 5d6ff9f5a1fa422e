"""Reading video files that are truncated or have lost packets."""

import io
import itertools

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.io import datasets
from deeptrackjax.io.video import sources
from tests.unit.video.helpers import (
    FRAME_RATE,
    assert_times,
    av,
    decode_numbers,
    encode_video,
    erase_packets,
    make_numbered_frames,
    read_frames,
)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_truncated_video_yields_its_frames_and_then_raises(tmp_path, write_video, suffix):
    path = write_video(tmp_path / f"a{suffix}", make_numbered_frames(48), g="1", qp="10")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    frames = []
    with pytest.raises(InputError, match="truncated"):
        frames.extend(sources.open_source(str(path)).read_frames())
    assert 15 < len(frames) < 30


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".flv"])
def test_frames_after_damage_keep_their_numbers_and_times(tmp_path, monkeypatch, suffix):
    path, messages = encode_video(tmp_path / f"a{suffix}", make_numbered_frames(60), g="10", bf="0"), []
    source = sources.open_source(str(erase_packets(path, 25, 28)), notify=messages.append)
    frames = list(source.read_frames())
    numbers = [frame.number for frame in frames]
    missing_numbers = set(range(60)) - set(numbers)
    assert {26, 27} <= missing_numbers <= set(range(24, 30))
    assert decode_numbers(frames[-30:]) == numbers[-30:]
    assert_times(frames, numbers, atol=1e-3)
    monkeypatch.setattr(sources, "MAX_BACKWARD_BUFFER_BYTES", 4 * frames[0].pixels.nbytes)
    assert [frame.number for frame in sources.read_backward(source, 0, 59)] == numbers[::-1]
    first, last = min(missing_numbers), max(missing_numbers)
    interval = f"from {first / FRAME_RATE:.3f} s until {(last + 1) / FRAME_RATE:.3f} s"
    assert messages == [f"{path} is damaged: frames {first} to {last} are missing, {interval}"]
    with pytest.raises(InputError, match="frame 26 is lost to damage"):
        sources.read_frame(source, 26)


@pytest.mark.parametrize("suffix", [".mp4", ".ts", ".flv"])
@pytest.mark.parametrize("start", range(25, 30))
def test_out_of_order_b_frames_after_damage_shift_no_later_frame(tmp_path, suffix, start):
    path = encode_video(tmp_path / f"a{suffix}", make_numbered_frames(60), g="10", bf="3", b_strategy="0")
    frames = read_frames(erase_packets(path, start, 32), notify=lambda message: None)[-10:]
    assert decode_numbers(frames) == list(range(50, 60))
    assert_times(frames, range(50, 60), atol=1e-3)
    assert suffix == ".ts" or frames[-1].number == 59  # In a transport stream a loss can look like a pause.


@pytest.mark.parametrize("stop", [27, 28, 29])
def test_gap_in_transport_stream_is_reported(tmp_path, stop):
    path, messages = encode_video(tmp_path / "a.ts", make_numbered_frames(60), g="10", bf="0"), []
    frames = read_frames(erase_packets(path, 25, stop), notify=messages.append)
    assert_times(frames[-30:], range(30, 60), atol=1e-3)
    assert len(messages) == 1 and "from 0.500 s until 0.5" in messages[0]


@pytest.mark.parametrize("thread_count", [1, 8])
@pytest.mark.parametrize("erased_number", [12, 15, 18])
def test_damage_near_the_end_loses_no_other_frame(tmp_path, monkeypatch, erased_number, thread_count):
    def open_container(path):
        container = av.open(path)
        container.streams.video[0].codec_context.thread_count = thread_count
        return container

    monkeypatch.setattr("deeptrackjax.io.video.decoding.open_container", open_container)
    path = encode_video(tmp_path / "a.mp4", make_numbered_frames(20), g="1")
    with pytest.warns(UserWarning, match=f"frame {erased_number} is missing"):
        frames = read_frames(erase_packets(path, erased_number, erased_number + 1))
    np.testing.assert_array_equal(decode_numbers(frames), np.delete(np.arange(20), erased_number))


@pytest.mark.parametrize("suffix", [".mkv", ".flv", ".avi", ".mp4"])
def test_pause_is_not_reported_as_damage(tmp_path, suffix):
    pts, messages = [*range(10), *range(200, 210)], []
    path = encode_video(tmp_path / f"a{suffix}", make_numbered_frames(20), pts=pts, g="5")
    frames = read_frames(path, notify=messages.append)
    assert [frame.number for frame in frames] == list(range(20)) and not messages
    assert_times(frames, pts, atol=1e-3)


@pytest.mark.parametrize("start", [0, 8])
def test_dataset_rejects_video_with_missing_frames(tmp_path, start):
    (tmp_path / "groundtruth.txt").write_text("1,2,3,4\n" * 12)
    path = encode_video(tmp_path / "video.mp4", make_numbered_frames(12), g="1")
    (sequence,) = datasets.find_sequences(tmp_path)
    assert len(list(sequence.read_frames(start))) == 12 - start
    erase_packets(path, 4, 6)
    with pytest.raises(InputError, match="frames 4 to 5 are missing.*the ground truth needs every frame"):
        list(sequence.read_frames(start))


def test_undetected_loss_in_a_transport_stream_delays_no_later_frame(tmp_path):
    path = encode_video(tmp_path / "a.ts", make_numbered_frames(60), g="10", bf="3", b_strategy="0")
    data = path.read_bytes()
    for first, last in itertools.product([28, 30], [36, 37, 38]):
        with av.open(io.BytesIO(data)) as source, av.open(path, "w") as output:
            stream = output.add_stream_from_template(source.streams.video[0])
            for index, packet in enumerate(source.demux()):  # Remuxing hides the loss from the demuxer.
                if packet.size and not first <= index < last:
                    packet.stream = stream
                    output.mux(packet)
        assert_times(read_frames(path, notify=lambda message: None)[-5:], range(55, 60), atol=1e-3)
