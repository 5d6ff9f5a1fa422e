"""What `track` does to files that exist at its output paths."""

import os
import shutil
from pathlib import Path

import pytest

import deeptrackjax
from deeptrackjax.io import output_files
from deeptrackjax.io.annotations import video_metadata
from tests.clip import CORRECTION, FIRST_BOX, SECOND_BOX, get_true_box, read_files
from tests.helpers import STUB_TRACKER

pytestmark = pytest.mark.xdist_group("clip")
EXTRA_ROW = b"13,1.300000,5,1.00,2.00,3.00,4.00,1.0000,0\n"
EDITS = {
    "appended_row": lambda data: data + EXTRA_ROW,
    "lost_flag": lambda data: data.replace(b",0\n", b",1\n", 1),
    "spreadsheet": lambda data: data.replace(b",", b";").replace(b"\n", b";note\r\n"),
}


def edit_file(name, edit=EDITS["lost_flag"]):
    Path(name).write_bytes(data := edit(Path(name).read_bytes()))
    return data


def list_backups():
    return sorted(map(str, Path().rglob("*.bak*")))


@pytest.mark.parametrize("edit", EDITS)
def test_rerun_backs_up_edits(track_clip, edit):
    track_clip(FIRST_BOX, "--out=a.csv")
    edited_data = edit_file("a.csv", EDITS[edit])
    assert "kept in a.csv.bak" in track_clip(FIRST_BOX, CORRECTION, "--out=a.csv")[2]
    assert ".bak" not in track_clip(FIRST_BOX, "--out=a.csv")[2]
    assert list_backups() == ["a.csv.bak"] and read_files()["a.csv.bak"] == edited_data


@pytest.mark.parametrize("name", ["a.xml", "a.zip"])
def test_edited_annotation_file_is_not_resumed_and_is_backed_up(track_clip, name):
    for flags in ["--end=3"], ["--end=5", "--resume"], ["--end=4"]:
        track_clip(FIRST_BOX, f"--out={name}", *flags)
    edited_data = edit_file(name, lambda data: data + b"\n")
    assert "has been changed" in track_clip(FIRST_BOX, f"--out={name}", "--resume")[2]
    list(deeptrackjax.track("clip", get_true_box(0), STUB_TRACKER, out=name))
    assert list_backups() == [f"{name}.bak"] and read_files()[f"{name}.bak"] == edited_data


def test_resume_keeps_appended_rows(track_clip):
    track_clip(FIRST_BOX, "--end=12", "--out=a.csv")
    edited_data = edit_file("a.csv", EDITS["appended_row"])
    assert "kept in a.csv.bak" in track_clip(FIRST_BOX, "--out=a.csv", "--resume")[2]
    assert read_files()["a.csv.bak"] == edited_data and Path("a.csv").read_text() == track_clip(FIRST_BOX)[1]
    edited_data = edit_file("a.csv", EDITS["appended_row"])
    assert "has been changed" in track_clip(FIRST_BOX, "--out=a.csv", "--resume")[2]
    assert read_files()["a.csv"] == edited_data


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_rows_past_the_checkpoint_of_a_killed_run_need_no_backup(track_clip, flags):
    estimates = deeptrackjax.track("clip", get_true_box(0), STUB_TRACKER, fps=10, out="clip.csv")
    assert len([next(estimates) for _ in range(6)]) == 6
    files_at_kill = read_files()
    estimates.close()
    for name, data in files_at_kill.items():
        Path(name).write_bytes(data)
    assert track_clip(FIRST_BOX, "--out=.", *flags)[0] == 0 and not list_backups()


@pytest.mark.parametrize("flags", [[], ["--resume"]])
def test_track_without_a_manifest_is_compared_with_its_checkpoint(track_clip, flags):
    track_clip(FIRST_BOX, "--end=12", "--out=.")
    Path(output_files.MANIFEST_NAME).unlink()
    assert track_clip(FIRST_BOX, "--out=.", *flags)[0] == 0 and not list_backups()
    Path(output_files.MANIFEST_NAME).unlink()
    edited_data = edit_file("clip.csv")
    assert track_clip(FIRST_BOX, "--out=.")[0] == 0 and read_files()["clip.csv.bak"] == edited_data


def test_derived_names_keep_unrelated_and_edited_files(track_clip):
    pytest.importorskip("av")
    shutil.copytree("clip", "other")
    Path("clip.csv").write_text("unrelated")
    Path("other.gif").write_text("unrelated")
    before, flags = read_files(), [FIRST_BOX, "--end=1", "--out=."]
    status, _, errors = track_clip(*flags, "--render={name}.gif", inputs=["clip", "other"])
    assert status == 1 and errors.count("not an earlier run's output") == 2 and read_files() == before
    track_clip(*flags, inputs=["other"])
    edited_data = edit_file("other.csv")
    assert (
        "was edited" in track_clip(*flags, inputs=["other"])[2] and read_files()["other.csv"] == edited_data
    )


def test_derived_track_of_another_input_is_backed_up(track_clip):
    shutil.copytree("clip", "day2/clip")
    Path("day2/clip/20.png").unlink()
    for name in "clip", "clip", "day2/clip":
        assert not list_backups() and track_clip(FIRST_BOX, "--out=rows", inputs=[name])[0] == 0
    assert Path("rows/clip.csv.bak").read_text() == track_clip(FIRST_BOX)[1]


@pytest.mark.parametrize(
    ("name", "expected_path"),
    [("rows", "rows/clip.csv"), ("v1.2/", "v1.2/clip.csv"), ("existing", "existing")],
)
def test_output_directory_does_not_depend_on_the_input_count(track_clip, name, expected_path):
    Path("existing").touch()
    assert track_clip(FIRST_BOX, "--end=0", f"--out={name}")[0] == 0
    assert Path(expected_path).read_text().startswith("frame,")


def test_outputs_are_not_read_as_boxes(track_clip):
    Path("clip.txt").write_text("frame,x,y,w,h\n3,10,40,16,16")
    for flags in ["--end=5"], ["--resume", "--end=9"], ["--format=cvat"], ["--resume"]:
        assert track_clip("--boxes=.", "--out=.", *flags)[0] == 0
    track_clip(SECOND_BOX, "--out=expected.xml")
    assert Path("clip.csv").read_text() == track_clip(SECOND_BOX)[1]
    assert read_files()["clip.xml"] == read_files()["expected.xml"]


@pytest.mark.parametrize(("flag", "name"), [("out", "a.csv"), ("out", "a.xml"), ("render", "a.gif")])
def test_symbolic_link_and_mode_are_kept(track_clip, flag, name):
    pytest.importorskip("av")
    Path("private").mkdir()
    (target := Path("private", name)).touch(0o600)
    Path(name).symlink_to(target)
    for end in 1, 2:
        assert (
            track_clip(FIRST_BOX, f"--end={end}", f"--{flag}={name}", *["--resume"] * (flag == "out"))[0] == 0
        )
    assert Path(name).is_symlink() and target.stat().st_size and not list_backups()
    assert {path.stat().st_mode & 0o777 for path in (target, *target.parent.glob(".*.resume"))} == {0o600}


def test_file_descriptor_is_appended_to(track_clip):
    Path("log.txt").write_text("earlier\n")
    with Path("log.txt").open("a") as log:
        assert track_clip(FIRST_BOX, "--end=0", f"--out=/dev/fd/{log.fileno()}")[0] == 0
    assert sorted(os.listdir()) == ["clip", "log.txt"]
    assert Path("log.txt").read_text().startswith("earlier\nframe,")


def test_track_describes_its_video(track_clip):
    track_clip(FIRST_BOX, "--end=4", "--out=a.csv")
    track_clip(FIRST_BOX, "--out=a.csv", "--resume")
    metadata = video_metadata.read_metadata("a.csv", deeptrackjax.read_track("a.csv"))
    assert (metadata.path, metadata.size) == (Path("clip").resolve(), (128, 64))
    assert metadata.samples[0].frame == 0 and metadata.samples[-1].frame > 4
