"""Atomic writes, and the rule for replacing users' files."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from deeptrackjax import InputError
from deeptrackjax.io import files, output_files


def test_failed_atomic_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    files.write_text(path := tmp_path / "a.txt", "old")
    with pytest.raises(KeyboardInterrupt), files.atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def get_mode(path):
    return path.stat().st_mode & 0o777


def read_visible_files(directory):
    return {path.name: path.read_text() for path in directory.glob("[!.]*")}


def write_named_file(path, text):
    with output_files.replace_file(path, is_named=True) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_atomic_write_follows_a_link_and_keeps_the_mode(tmp_path, mode):
    (target := tmp_path / "target.txt").write_text("old")
    target.chmod(mode)
    (link := tmp_path / "link.mp4").symlink_to(target.name)
    with files.atomic_write(link) as temporary_path:
        assert get_mode(temporary_path) == 0o600 and temporary_path.suffix == ".mp4"
        temporary_path.write_text("new")
    assert link.is_symlink() and target.read_text() == "new" and get_mode(target) == mode


def test_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        output_files.write_text(path, "text")
        assert reader.read() == "text" and list(tmp_path.iterdir()) == [path]


def test_only_a_named_output_is_written_through_its_hard_links(tmp_path):
    output_files.write_text(path := tmp_path / "a.txt", "first")
    (tmp_path / "link.txt").hardlink_to(path)
    write_named_file(path, "second")
    output_files.write_text(path, "third")
    assert read_visible_files(tmp_path) == {"a.txt": "third", "link.txt": "second"}


def test_each_edit_gets_a_private_backup_and_nothing_else_does(tmp_path, caplog):
    (path := tmp_path / "a b.txt").write_text("unrelated")
    path.chmod(0o600)
    for edited_text in None, None, "edit 1", None, "edit 2":
        if edited_text:
            path.write_text(edited_text)
        write_named_file(path, "output")
    expected = {"a b.txt": "output", "a b.txt.bak": "edit 1", "a b.txt.bak1": "edit 2"}
    assert read_visible_files(tmp_path) == expected and get_mode(tmp_path / "a b.txt.bak") == 0o600
    assert len(caplog.records) == 2


def test_derived_names_replace_only_unedited_outputs(tmp_path):
    def check_directory():
        output_files.check_directory(tmp_path, ["table.csv", "plot*.png"], signature=("table.csv", "x,y"))

    (plot := tmp_path / "plot1.png").write_text("unrelated")
    with pytest.raises(InputError, match="plot1.png, which is not an earlier run's output"):
        check_directory()
    output_files.remove_file(plot)
    (table := tmp_path / "table.csv").write_text("x,y")  # Now both are taken for an earlier release's.
    check_directory()
    output_files.write_text(table, "x,y")
    output_files.write_text(plot, "plot")
    assert read_visible_files(tmp_path) == {
        "table.csv": "x,y",
        "plot1.png": "plot",
        "plot1.png.bak": "unrelated",
    }
    plot.write_text("edit")
    with pytest.raises(InputError, match="plot1.png, which was edited"):
        check_directory()
    for path in plot, table:
        output_files.remove_file(path)
    assert plot.exists() and not table.exists()


def test_concurrent_appenders_share_a_manifest_that_is_always_current(tmp_path):
    def append_lines(index):
        with output_files.open_appender(path := tmp_path / f"{index}.csv", "header\n") as append_text:
            for number in range(20):
                append_text(f"{number}\n")
                assert output_files.get_status(path) == "unedited"

    with ThreadPoolExecutor(8) as executor:
        assert len(list(executor.map(append_lines, range(16)))) == 16


def test_temporary_files_of_another_output_are_kept(tmp_path):
    for name in ".a.77.part.csv", ".a.1.77.part.csv":
        (tmp_path / name).touch()
    files.remove_temporary_files(tmp_path / "a.csv")
    assert [path.name for path in tmp_path.iterdir()] == [".a.1.77.part.csv"]
