"""Masks and point prompts, with a stub tracker that segments a color."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

import deeptrackjax
from deeptrackjax import InputError, Mark
from deeptrackjax.cli import windows
from deeptrackjax.core import masks
from deeptrackjax.core.masks import Segment
from deeptrackjax.io.video import drawing
from deeptrackjax.io.video.drawing import Canvas
from deeptrackjax.tracking import factory, registry, writer
from deeptrackjax.tracking.targets import Targets
from tests.helpers import STUB_TRACKER

COLOR_TRACKER = f"{Path(__file__).with_name('colour_tracker.py')}:tracker"
FRAME_COUNT, OCCLUDED_FRAME, RECOLORED_FRAME = 12, 3, 7
FIRST_POINT, SECOND_BOX, CORRECTION = "--point=15,15", "--box=12,40,12,12@2", "--correct=0:25,15@10"


def make_label_maps():
    """Returns the ground truth `[frame, y, x]`: two squares that move right, each missing a corner."""
    label_maps = np.zeros((FRAME_COUNT, 64, 64), np.uint8)
    for number, label_map in enumerate(label_maps):
        for label, top in (1, 10), (2, 40):
            label_map[top : top + 12, 10 + number : 22 + number] = label
            label_map[top : top + 4, 10 + number : 14 + number] = 0
    return label_maps


def read_files(directory="."):
    paths = filter(Path.is_file, Path(directory).rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def read_label_maps(directory):
    return np.array([np.asarray(Image.open(path)) for path in sorted(Path(directory).iterdir())])


def make_disk_segment(center_x, peak_logit=8):
    distance = np.hypot(*np.mgrid[-47.5:48, -47.5:48])
    logits = peak_logit * (1 - distance / 24) + np.random.default_rng(center_x).normal(0, 0.3, distance.shape)
    return Segment(
        np.float32(logits), np.float32([center_x - 100.3, -40.6, 200, 200]), np.float32([240, 120])
    )


@pytest.fixture(scope="module")
def frames():
    """The upper square is almost fully occluded on one frame, and later changes color."""
    label_maps = make_label_maps()
    frames = np.uint8([[0, 0, 0], [200, 0, 0], [0, 0, 200]])[label_maps]
    frames[RECOLORED_FRAME:][label_maps[RECOLORED_FRAME:] == 1] = 200, 0, 200
    frames[OCCLUDED_FRAME, :32, 15:] = 0
    return frames


@pytest.fixture
def run_track(run_cli, frames, write_frames, tmp_path_factory, monkeypatch):
    """Runs `track` in a working directory that has the frames in `clip/img`."""
    directory = tmp_path_factory.getbasetemp() / "masks"  # A user's tracker is compiled once per directory.
    shutil.rmtree(directory, ignore_errors=True)
    write_frames(directory / "clip" / "img", frames, "{:05}.png")
    monkeypatch.chdir(directory)
    return lambda *flags, inputs=("clip",): run_cli("track", *inputs, f"--tracker={COLOR_TRACKER}", *flags)


def test_masks_are_written_in_davis_format(run_track):
    status, _, errors = run_track(FIRST_POINT, SECOND_BOX, "--masks=out/masks")
    assert status == 0 and "target 0 has the box 10,10,12,12 at the point 15,15 of frame 0" in errors
    assert sorted(read_files("out/masks")) == [f"{number:05}.png" for number in range(FRAME_COUNT)]
    with Image.open("out/masks/00000.png") as image:
        assert image.mode == "P" and image.getpalette()[:12] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0]
    expected = make_label_maps()
    expected[:2, 32:] = expected[OCCLUDED_FRAME, :32] = expected[RECOLORED_FRAME:, :32] = 0
    np.testing.assert_array_equal(read_label_maps("out/masks"), expected)


def test_ids_follow_the_order_of_box_and_point_flags(run_track):
    run_track("--box=10,40,12,12", FIRST_POINT, "--end=0", "--masks=m")
    np.testing.assert_array_equal(read_label_maps("m")[0], np.uint8([0, 2, 1])[make_label_maps()[0]])


@pytest.mark.parametrize("interrupted_step", [4, 13, 20])
def test_resumed_masks_match_an_uninterrupted_run(run_track, monkeypatch, interrupted_step):
    flags = FIRST_POINT, SECOND_BOX, CORRECTION, "--backward"
    assert run_track(*flags, "--masks=expected", "--render=expected.gif")[2].count("has the box") == 2
    expected = make_label_maps()
    expected[OCCLUDED_FRAME, :32] = 0
    np.testing.assert_array_equal(read_label_maps("expected"), expected)

    def step(targets, frame, number):
        stepped_frames.append(number)
        if len(stepped_frames) == interrupted_step:
            raise KeyboardInterrupt
        return original_step(targets, frame, number)

    stepped_frames, original_step = [], Targets.step
    monkeypatch.setattr(Targets, "step", step)
    monkeypatch.setattr(writer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(writer, "MAX_CHECKPOINT_OVERHEAD", np.inf)
    assert run_track(*flags, "--out=a.csv", "--masks=a")[0] == 130
    for directory in "a", "added":
        assert run_track(*flags, "--out=a.csv", f"--masks={directory}", "--render=a.gif", "--resume")[0] == 0
        assert read_files(directory) == read_files("expected")
        assert Path("a.gif").read_bytes() == Path("expected.gif").read_bytes()
    assert len(stepped_frames) <= 11 + FRAME_COUNT + 2
    with Image.open("a.gif") as video:
        assert video.convert("RGB").getpixel((17, 18))[1] > 50  # The red square has a yellow overlay.


def test_shorter_run_deletes_earlier_masks_and_keeps_other_files(run_track):
    run_track(FIRST_POINT, "--masks=m")
    for name in "notes.txt", "cover.png", ".00012.77.part.png":
        Path("m", name).write_text("text")
    run_track(FIRST_POINT, "--masks=m", "--end=1")
    assert set(read_files("m")) == {"00000.png", "00001.png", "notes.txt", "cover.png"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--masks=clip"], "uses it already"),
        (["--masks=clip/img"], "uses it already"),
        (["--masks=a.csv", "--out=a.csv"], "uses it already"),
        (["--masks=annotations"], "00040.png"),
        (["--masks=boxes.csv/m"], "boxes.csv is not a "),
        (["--masks=m", "--start=1"], "would lose"),
        (["--masks=m", "--boxes=boxes.csv"], "ids up to 254, not 255"),
        (["--masks=m", "--point=70,5"], "outside the 64x64 frame"),
        (["--point=1,2,3,4"], "two numbers"),
        (["--box=15,15"], "four numbers"),
    ],
)
def test_invalid_flags_modify_no_file(run_track, flags, message):
    run_track(FIRST_POINT, "--masks=m", "--end=1")
    Path("annotations").mkdir()
    Image.fromarray(make_label_maps()[0]).save("annotations/00040.png")
    Path("boxes.csv").write_text("id,x,y,w,h\n255,10,10,12,12")
    original_files = read_files()
    status, _, errors = run_track(FIRST_POINT, *flags)
    assert status == 1 and errors.count("\n") == 1 and message in errors and read_files() == original_files


def test_masks_and_points_need_a_tracker_that_segments(run_track, assert_cli_error):
    arguments = "track", "clip", f"--tracker={STUB_TRACKER}", FIRST_POINT
    assert_cli_error("for --masks, use the tracker precise", *arguments, "--masks=m")
    assert_cli_error("for a point, use the tracker precise", *arguments)


def paint_mask(path, keeps_text):
    with Image.open(path) as image:
        metadata = PngImagePlugin.PngInfo()
        for key, value in image.text.items() if keeps_text else ():
            metadata.add_text(key, value)
        image.putpixel((0, 0), 1)
        image.save(path, pnginfo=metadata)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: paint_mask("m/00001.png", keeps_text=True), "00001.png there was edited"),
        (lambda: paint_mask("m/00001.png", keeps_text=False), "00001.png there is not an earlier run's"),
        (lambda: shutil.copy("m/00000.png", "m/00001.png"), "00001.png there was edited"),
        (lambda: shutil.copy("clip/img/00001.png", "clip/img/00009.png"), "belongs to another video"),
    ],
)
def test_edited_masks_and_those_of_another_video_are_kept(run_track, change, message):
    run_track(FIRST_POINT, "--masks=m", "--end=1")
    change()
    original_files = read_files()
    status, _, errors = run_track(FIRST_POINT, "--masks=m")
    assert status == 1 and message in errors and read_files() == original_files


def test_masks_of_an_earlier_release_are_backed_up_once(run_track):
    Path("m").mkdir()
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", "deeptrackjax")
    Image.fromarray(make_label_maps()[0]).save("m/00000.png", pnginfo=metadata)
    earlier_files = read_files("m")
    assert "kept in m/backup" in run_track(FIRST_POINT, "--masks=m", "--end=1")[2]
    Path("m/00000.png").chmod(0o600)
    assert "kept in" not in run_track(FIRST_POINT, "--masks=m", "--end=1")[2]
    assert read_files("m/backup") == earlier_files and len(read_files("m")) == 3
    assert Path("m/00001.png").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("out_flag", ["--out=rows", "--out={name}.csv"])
def test_batch_of_one_input_has_its_own_mask_directory(run_track, out_flag):
    assert run_track(FIRST_POINT, out_flag, "--masks=m", "--end=0")[0] == 0
    assert list(read_files("m")) == ["clip/00000.png"]


def test_each_input_has_its_own_mask_directory(run_track):
    shutil.copytree("clip", "other")
    inputs = ["clip", "other"]
    assert run_track(FIRST_POINT, "--out=rows", "--masks=m", inputs=inputs)[0] == 0
    assert len(read_files("m/clip")) == FRAME_COUNT and read_files("m/clip") == read_files("m/other")
    assert "both write" in run_track(FIRST_POINT, "--out=rows", "--masks={folder}/m", inputs=inputs)[2]


def test_clicks_start_and_correct_a_target(run_track, run_cli, monkeypatch):
    clicks = [(19.0, 15.0), (15.0, 15.0)]
    monkeypatch.setattr(
        windows, "pick_boxes", lambda pixels, subject, allow_points: [clicks.pop()] * allow_points
    )
    errors = run_track("--masks=m")[2]
    assert f"to give these boxes again: {FIRST_POINT}\n" in errors
    suggested_arguments = shlex.split(errors.rpartition(": deeptrackjax ")[2])
    assert {FIRST_POINT, "--masks=m", f"--correct=@{OCCLUDED_FRAME}"} < set(suggested_arguments)
    status, _, errors = run_cli(*suggested_arguments[:-1], f"--correct=@{RECOLORED_FRAME}")
    assert status == 0 and f"--correct=19,15@{RECOLORED_FRAME}" in errors
    np.testing.assert_array_equal(read_label_maps("m")[-1], make_label_maps()[-1] == 1)


def test_loss_module_is_found_in_the_working_directory(run_track):
    Path("my_losses.py").write_text("def half(score, overlap):\n    return score / 2\n")
    last_row = run_track("--box=10,10,12,12", "--end=1", "--loss=my_losses:half")[1].splitlines()[-1]
    assert float(last_row.split(",")[7]) == pytest.approx(0.45)  # The stub's confidence is `loss(0.9, 1)`.


def test_python_api_accepts_points(run_track, frames):
    label_maps = make_label_maps()
    for point in [15, 15], Mark((15, 15)), np.array([15.0, 15.0]):
        first, second = deeptrackjax.track(frames[:2], point, COLOR_TRACKER)
        assert first.box.tolist() == [10, 10, 12, 12] and (second.mask == (label_maps[1] == 1)).all()
    for resume in False, True:
        results = deeptrackjax.track("clip", [(15, 15), (15, 45)], COLOR_TRACKER, out="a.csv", resume=resume)
        np.testing.assert_array_equal(list(results)[5][1].mask, label_maps[5] == 2)

    targets = Targets(factory.get_cached_tracker(registry.resolve_spec(COLOR_TRACKER)))
    targets.add(frames[0], (15, 15))
    assert targets.step(frames[1])[0].box.tolist() == [11, 10, 12, 12]
    targets.correct(0, frames[1], (16, 45))
    assert targets.step(frames[2])[0].box.tolist() == [12, 40, 12, 12]
    with pytest.raises(InputError, match="precise"):
        deeptrackjax.track(frames, [15, 15], STUB_TRACKER)


def test_highest_logit_labels_each_pixel_before_and_after_packing():
    segments = {0: make_disk_segment(80), 300: make_disk_segment(130, peak_logit=16)}
    label_map, _ = masks.labelled(segments, (120, 240))
    assert label_map[60, [20, 40, 85, 105, 170]].tolist() == [0, 1, 1, 301, 301]
    np.testing.assert_array_equal(label_map > 0, masks.pasted(segments[0]) | masks.pasted(segments[300]))
    packed = {id: masks.pack(segment) for id, segment in segments.items()}
    unpacked_map, _ = masks.labelled({id: masks.unpack(data) for id, data in packed.items()}, (120, 240))
    assert (unpacked_map == label_map).all() and len(packed[0]) < segments[0].logits.nbytes / 8


def test_masks_of_lost_targets_are_not_drawn():
    segments = {0: make_disk_segment(80), 1: make_disk_segment(130), 2: make_disk_segment(200)}
    estimates = {id: deeptrackjax.Estimate(None, 1, id == 2, False, segment=segments[id]) for id in segments}
    image = np.asarray(drawing.draw_masks(Canvas(np.zeros((120, 240), np.uint8)), estimates))
    expected, _ = masks.labelled({id: segments[id] for id in (0, 1)}, (120, 240))
    np.testing.assert_array_equal(image[..., [0, 2]] > 0, expected[..., None] == [1, 2])
