import numpy as np
import pytest

import deeptrackjax
from deeptrackjax.io.video import sources

av = pytest.importorskip("av")

FRAME_COUNT, HEIGHT, WIDTH, TARGET_SIZE = 20, 120, 320, 24
MAX_BLURRED_GRADIENT = 70  # Above the step at the edge of a blurred region, and far below a stripe's.
POSITIONS = [(-8 + 14 * number, 2 * number) for number in range(FRAME_COUNT)]  # Fast, and partly outside.


def make_frames(stripe_axis=1):
    """Returns gray frames with a moving target, whose red and black stripes a blur must hide."""
    frames = np.full((FRAME_COUNT, HEIGHT, WIDTH + 8, 3), 110, np.uint8)
    is_red = np.indices((TARGET_SIZE, TARGET_SIZE))[stripe_axis] // 2 % 2
    for frame, (x, y) in zip(frames, POSITIONS, strict=True):
        frame[y : y + TARGET_SIZE, x + 8 : x + 8 + TARGET_SIZE] = is_red[..., None] * [255, 0, 0]
    return frames[:, :, 8:]


def read_video(path):
    return np.array([frame.pixels for frame in sources.open_source(str(path)).read_frames()], np.int16)


def encode_frames(container, stream, frames):
    for frame in frames:
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
    container.mux(stream.encode())


def compute_max_gradient(frames):
    """Returns each frame's largest difference between adjacent pixels."""
    return np.maximum(*(abs(np.diff(frames, axis=axis)).max(axis=(1, 2, 3)) for axis in (1, 2)))


def assert_only_target_is_blurred(frames):
    assert compute_max_gradient(frames[:, :100]).max() < MAX_BLURRED_GRADIENT
    assert compute_max_gradient(frames[:, -10:]).min() > 100


@pytest.fixture(scope="module")
def video_path(tmp_path_factory, write_video):
    frames = make_frames()
    frames[:, -12:, :40:2] = 250  # Background detail, far from the target.
    return write_video(tmp_path_factory.mktemp("video") / "in.mp4", frames, sound="aac", qp="0")


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.mp4"


@pytest.fixture
def write_track(tmp_path):
    def write_csv(lost=(), missing=(), low_confidence=(), frame_rate=25, scale=1, extra_row=""):
        lines = ["frame,time,id,x,y,w,h,confidence,lost"]
        for number, position in enumerate(POSITIONS):
            box = scale * np.array(
                [*(POSITIONS[0] if number in lost else position), TARGET_SIZE, TARGET_SIZE]
            )
            confidence = 0.3 if number in low_confidence else 0.9
            fields = number, f"{number / frame_rate:.2f}", 0, *box, confidence, int(number in lost)
            if number not in missing:
                lines.append(",".join(map(str, fields)))
        (tmp_path / "track.csv").write_text("\n".join([*lines, extra_row]))
        return tmp_path / "track.csv"

    return write_csv


@pytest.fixture
def run_render(run_cli, video_path, output_path):
    def run_command(track_path, *flags, source=video_path):
        status, _, errors = run_cli("render", source, track_path, f"--out={output_path}", *flags)
        assert status == 0, errors
        return read_video(output_path), errors

    return run_command


def test_blur_hides_the_target_and_keeps_distant_detail(run_render, write_track, video_path):
    assert compute_max_gradient(read_video(video_path)[:, :100]).min() > 2 * MAX_BLURRED_GRADIENT
    frames, errors = run_render(write_track(), "--effect=blur")
    assert_only_target_is_blurred(frames)
    assert "is lost" not in errors


def test_blur_output_barely_depends_on_the_hidden_texture(tmp_path, write_track, write_frames):
    for stripe_axis in 0, 1:
        directory = write_frames(tmp_path / f"{stripe_axis}", make_frames(stripe_axis))
        deeptrackjax.render(directory, write_track(lost=[5]), tmp_path / f"{stripe_axis}.mp4", "blur")
    difference = read_video(tmp_path / "0.mp4") - read_video(tmp_path / "1.mp4")
    assert abs(difference).max() < 32  # The inputs differ by 255.


def test_lost_frame_mode_covers_and_lists_frames_without_a_reliable_box(run_render, write_track):
    unreliable = {"missing": [0, 1, 12, 17, 18, 19], "lost": [5, 6, 7], "low_confidence": [4]}
    frames, errors = run_render(write_track(**unreliable), "--effect=blur", "--lost=frame")
    assert compute_max_gradient(frames).max() < MAX_BLURRED_GRADIENT
    for interval in "frames 0 to 1 (", "frames 4 to 7 (0.16 to 0.28 s)", "frame 12 (", "frames 17 to 19 (":
        assert interval in errors


@pytest.mark.parametrize("end", ["17", "0.68s"])
def test_untracked_frames_outside_the_range_are_ignored(run_render, write_track, end):
    frames, _ = run_render(write_track(missing=[0, 1, 19]), "--effect=blur", "--start=2", f"--end={end}")
    assert_only_target_is_blurred(frames)


def test_blur_with_lost_boxes_covers_only_between_reliable_boxes(run_render, write_track):
    frames, errors = run_render(write_track(lost=range(4, 14)), "--effect=blur", "--lost=boxes")
    assert_only_target_is_blurred(frames)
    assert "frames 4 to 13" in errors


def test_blur_reports_only_selected_targets_and_frames(video_path, write_track, output_path):
    arguments = video_path, write_track(extra_row="19,0.76,3,9,9,9,9,1,0"), output_path, "blur"
    assert deeptrackjax.render(*arguments) == [(3, 0, 18, 0, pytest.approx(0.72))]
    assert deeptrackjax.render(*arguments, ids=[0], start=3, end="0.4s") == []
    assert len(read_video(output_path)) == 8


def test_blur_follows_display_rotation_and_drops_metadata(run_render, write_track, tmp_path, output_path):
    with av.open(tmp_path / "rotated.mp4", "w") as container:
        container.metadata.update(title="secret", location="+48.85+002.29/")
        stream = container.add_stream("libx264", 25, width=HEIGHT, height=WIDTH)
        stream.metadata["handler_name"] = "secret"
        stream.set_display_rotation(90)
        encode_frames(container, stream, np.rot90(make_frames(), -1, (1, 2)))
    frames, _ = run_render(write_track(), "--effect=blur", source=tmp_path / "rotated.mp4")
    assert frames.shape == (FRAME_COUNT, HEIGHT, WIDTH, 3)
    assert compute_max_gradient(frames).max() < MAX_BLURRED_GRADIENT
    with av.open(output_path) as container:
        assert "location" not in container.metadata and b"secret" not in output_path.read_bytes()


@pytest.mark.parametrize(
    ("flags", "stream_count"), [("", 1), ("--nosound", 0), ("--effect=blur", 0), ("--effect=blur --sound", 1)]
)
def test_sound_is_kept_except_in_a_blur(run_render, write_track, output_path, flags, stream_count):
    _, errors = run_render(write_track(), *flags.split())
    assert ("sound is left out" in errors) == (flags == "--effect=blur")
    with av.open(output_path) as container:
        assert len(container.streams.audio) == stream_count


def test_boxes_are_drawn_and_the_trail_breaks_at_a_gap(run_render, write_track):
    def is_yellow(frames, number, y_offset=TARGET_SIZE // 2):
        """Checks the last frame, at the position that the target had on frame `number`."""
        x, y = np.add(POSITIONS[number], (TARGET_SIZE // 2, y_offset))
        return (frames[-1, y - 1 : y + 2, x] @ [1, 1, -2]).max() > 150

    track_path = write_track(lost=[10, 11])
    box_frames, _ = run_render(track_path)
    trail_frames, _ = run_render(track_path, "--effect=trail", "--trail=0.6")
    assert is_yellow(box_frames, 19, y_offset=TARGET_SIZE) and not is_yellow(box_frames, 15)
    assert [is_yellow(trail_frames, number) for number in (2, 7, 10, 15)] == [False, True, False, True]
    # A lost target is drawn in red at its last visible box, and not at the box in its row.
    x, y = POSITIONS[9]
    redness = box_frames[10] @ [1, -1, 0]
    assert redness[y + TARGET_SIZE, x + 5] > 80 > abs(redness[23, 6])


def test_image_directory_takes_its_frame_rate_from_the_track(
    run_render, write_track, write_frames, tmp_path, output_path
):
    run_render(write_track(frame_rate=5), source=write_frames(tmp_path / "in", make_frames()))
    assert sources.read_frame(sources.open_source(str(output_path)), 10).time == pytest.approx(2)


@pytest.mark.parametrize(
    ("track_options", "flag", "message"),
    [
        ({"frame_rate": 30}, "--effect=blur", "belongs to another video"),
        ({"extra_row": "20,0.8,0,9,9,9,9,1,0"}, "--effect=blur", "ends before frame 20"),
        ({"extra_row": "20,0.8,0,9,9,9,9,1,0"}, "--end=3", "ends before frame 20"),
        ({"scale": 2}, "--effect=blur", "outside the 320x120 input"),
        ({"lost": range(FRAME_COUNT)}, "--effect=crop", "nothing to crop to"),
        ({}, "--effect=blurr", "one of boxes"),
        ({}, "--margin=1", "for the effect blur or crop"),
        ({}, "--ids=1", "has the ids [0]"),
        ({}, "--ids=a", "non-negative integers"),
        ({}, "--start=20", "no frames from 20"),
        ({}, "--out=in.mp4", "would overwrite"),
    ],
)
def test_error_leaves_the_existing_output_unchanged(
    assert_cli_error, video_path, write_track, output_path, monkeypatch, track_options, flag, message
):
    monkeypatch.chdir(video_path.parent)
    output_path.write_text("existing")
    assert_cli_error(
        message, "render", video_path, write_track(**track_options), f"--out={output_path}", flag
    )
    assert output_path.read_text() == "existing" and len(list(output_path.parent.iterdir())) == 2


def test_render_writes_through_a_symlink_and_keeps_the_mode(run_render, write_track, output_path, tmp_path):
    (target_path := tmp_path / "target.mp4").write_text("existing")
    target_path.chmod(0o600)
    output_path.symlink_to(target_path)
    run_render(write_track(), "--effect=blur")
    assert output_path.is_symlink() and target_path.stat().st_mode & 0o777 == 0o600
    assert_only_target_is_blurred(read_video(target_path))
