"""Stored results against each data set's own rules, with known scores."""

import json
import zipfile

import numpy as np
import pytest

from deeptrackjax import InputError
from deeptrackjax.evaluation import scoring
from deeptrackjax.io import datasets, output_files

BOX, DISTANT_BOX, NAN_BOX = "10,10,20,20\n", "70,70,20,20\n", "nan,nan,nan,nan\n"


@pytest.fixture
def write_files(tmp_path):
    def write_texts(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write_texts


@pytest.fixture
def score_files(tmp_path, write_files):
    def write_and_score(texts):
        write_files(texts)
        return scoring.summarize_run(
            scoring.score_run(tmp_path / "results/run", datasets.find_sequences(tmp_path / "data"))
        )

    return write_and_score


def make_lasot_files(ground_truth, predicted, occluded=None, out_of_view=None, name="cat-1"):
    zeros = ",".join("0" * ground_truth.count("\n"))
    return {
        f"data/cat/{name}/groundtruth.txt": ground_truth,
        f"data/cat/{name}/full_occlusion.txt": occluded or zeros,
        f"data/cat/{name}/out_of_view.txt": out_of_view or zeros,
        f"results/run/{name}.txt": predicted,
    }


def make_got10k_files(name, ground_truth, cover):
    return {
        f"data/{name}/groundtruth.txt": ground_truth,
        f"data/{name}/cover.label": "\n".join(cover),
        f"data/{name}/meta_info.ini": "[METAINFO]\nresolution: (100, 80)\n",
    }


def test_lasot_counts_an_absent_target_as_a_miss(score_files):
    scores = score_files(make_lasot_files(BOX * 4 + "0,0,0,0\n", BOX * 5, "0,1,0,0,0", "0,0,0,0,1"))
    assert scores["auc"] == pytest.approx(0.6 * 20 / 21)
    assert (scores["precision20"], scores["normalised_precision"], scores["centre_error"]) == (0.6, 0.6, 0)


def test_lasot_normalized_precision_has_a_threshold_of_a_fifth(score_files):
    predicted = BOX + "13,10,20,20\n" * 2 + "15,10,20,20\n"
    assert score_files(make_lasot_files(BOX * 4, predicted))["normalised_precision"] == 0.75


def test_lasot_replaces_an_invalid_box_with_the_last_valid_one(score_files):
    assert (
        score_files(make_lasot_files(BOX * 5, BOX + NAN_BOX + "0,0,0,0\n" + DISTANT_BOX + NAN_BOX))[
            "success50"
        ]
        == 0.6
    )


def test_lasot_nonpositive_ground_truth_passes_distance_and_fails_iou(score_files):
    scores = score_files(make_lasot_files(BOX + "0,10,20,20\n" * 3, BOX + "0,10,20,20\n" + DISTANT_BOX * 2))
    assert (scores["success50"], scores["precision20"], scores["centre_error"]) == (0.25, 1, 0)


def test_lasot_truncates_results_on_monkey_17(score_files):
    assert score_files(make_lasot_files(BOX * 2, BOX * 2 + DISTANT_BOX, name="monkey-17"))["success50"] == 1


@pytest.mark.parametrize(
    ("ground_truth", "predicted", "iou"),
    [("80,60,20,20\n", "80,60,30,40\n", 1), ("0,0,20,20\n", "-10,0,30,20\n", 2 / 3), (BOX, DISTANT_BOX, 0)],
)
def test_got10k_clips_boxes_as_its_toolkit_does(score_files, ground_truth, predicted, iou):
    scores = score_files(
        make_got10k_files("a", ground_truth * 3, "888") | {"results/run/a.txt": predicted * 3}
    )
    assert scores["ao"] == scores["sequences"]["a"]["ao"] == pytest.approx(iou)


def test_got10k_reads_the_frame_size_from_a_frame_without_meta_info(score_files, tmp_path, write_frames):
    files = make_got10k_files("a", BOX * 2, "88") | {"results/run/a.txt": "10,10,30,20\n" * 2}
    del files["data/a/meta_info.ini"]
    with pytest.raises(InputError, match="needs its frames or meta_info.ini"):
        score_files(files)
    write_frames(tmp_path / "data/a/img", np.zeros((2, 30, 30), np.uint8))
    assert score_files(files)["ao"] == 1


def test_got10k_pools_visible_frames_and_repetitions(score_files):
    results = {
        "results/run/a/a_001.txt": BOX * 4,
        "results/run/a/a_002.txt": DISTANT_BOX * 4,
        "results/run/a/a_time.txt": "9,9\n" + "0.5,0.5\n" * 3,
        "results/run/b/b_001.txt": BOX * 2,
        "results/run/b/b_time.txt": "9\n0.5\n",
    }
    scores = score_files(
        make_got10k_files("a", BOX * 4, "8808") | make_got10k_files("b", BOX * 2, "88") | results
    )
    assert (scores["ao"], scores["sr50"], scores["fps"]) == (0.6, 0.6, 2)


def test_got10k_test_results_become_an_archive_for_its_server(
    run_cli, assert_cli_error, write_files, tmp_path
):
    first, second = names = "GOT-10k_Test_000001", "GOT-10k_Test_000002"
    arguments = "report", tmp_path / "results", f"--dataset={tmp_path}/data", f"--out={tmp_path}/out"
    write_files({f"data/test/{name}/groundtruth.txt": BOX for name in names})

    def write_result(directory, name, box, seconds):
        write_files(
            {f"{directory}/{name}.txt": BOX + box, f"{directory}/times/{name}_time.txt": f"{seconds}\n" * 2}
        )

    write_result("results/run", first, BOX, 0.5)
    assert_cli_error(f"lacks 1 of the test sequences, such as {second}", *arguments)
    write_result("results/run", second, BOX, 0.5)
    for name in names:
        write_result("results/run/seed1", name, DISTANT_BOX, 0.25)
    write_result("results/run/seed2", first, DISTANT_BOX, 1)
    write_files({"out/run.zip": "unrelated"})
    assert_cli_error("run.zip, which is not an earlier run's output", *arguments)
    (tmp_path / "out/run.zip").unlink()
    assert run_cli(*arguments)[0] == 0
    (tmp_path / "out" / output_files.MANIFEST_NAME).unlink()  # As an earlier release left it.
    assert run_cli(*arguments)[0] == 0
    write_files({"data/val/GOT-10k_Val_000001/groundtruth.txt": BOX * 2})  # A split that was not run.
    status, output, errors = run_cli(*arguments)
    assert status == 0 and "run.zip" in output and not errors
    with zipfile.ZipFile(tmp_path / "out/run.zip") as archive:
        stored = {name: np.loadtxt(archive.open(name), delimiter=",").tolist() for name in archive.namelist()}
    expected = {
        "001": [[10, 10, 20, 20]] * 2,
        "002": [[10, 10, 20, 20], [70, 70, 20, 20]],
        "time": [[0.5, 0.25]] * 2,
    }
    assert stored == {
        f"{name}/{name}_{suffix}.txt": rows for name in names for suffix, rows in expected.items()
    }


def test_tiger1_results_are_aligned_with_ground_truth_that_starts_later(score_files):
    files = {
        "data/Tiger1/groundtruth_rect.txt": BOX * 349,
        "results/run/Tiger1.txt": DISTANT_BOX * 5 + BOX * 349,
    }
    assert score_files(files)["success50"] == 1


def test_report_scores_the_lost_flag(run_cli, write_files, tmp_path):
    predicted = BOX * 3 + "25,10,20,20\n" + DISTANT_BOX + BOX * 2  # The fourth overlaps by 1/7.
    write_files({"data/a/groundtruth.txt": BOX * 5 + NAN_BOX * 2, "results/unflagged/a.txt": predicted})
    write_files({"results/run/a.txt": predicted, "results/run/lost/a_lost.txt": "\n".join("0100110")})
    status, output, _ = run_cli(
        "report", tmp_path / "results", f"--dataset={tmp_path}/data", f"--out={tmp_path}"
    )
    assert status == 0 and "Lost when off target" in output and "| 0.8000 | 0.6667 | 0.2500 |" in output
    scores = json.loads((tmp_path / "scores.json").read_text())
    expected = {"on_target": 4 / 5, "lost_off_target": 2 / 3, "lost_on_target": 1 / 4}
    assert {name: scores["run"][name] for name in expected} == pytest.approx(expected)
    assert (
        not expected.keys() & scores["unflagged"].keys()
        and scores["run"]["auc"] == scores["unflagged"]["auc"]
    )


@pytest.mark.parametrize("name", ["index.html", "scores.json", "sequences.csv", "errors1.pdf"])
def test_report_keeps_an_unrelated_file(assert_cli_error, write_files, tmp_path, name):
    write_files({"data/a/groundtruth.txt": BOX * 2, "results/run/a.txt": BOX * 2, f"out/{name}": "unrelated"})
    arguments = "report", tmp_path / "results", f"--dataset={tmp_path}/data", f"--out={tmp_path}/out"
    assert_cli_error(f"{name}, which is not an earlier run's output", *arguments)
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["unrelated"]


def test_report_tables_rank_runs_and_escape_their_names(run_cli, write_files, tmp_path):
    write_files({f"data/{name}/groundtruth.txt": BOX * 2 for name in "ab"})
    write_files({"data/attributes.txt": "a occlusion\nb occlusion blur\n"})
    write_files({f"results/=<i>/{name}.txt": BOX * 2 for name in "ab"})
    write_files({"results/=<i>/seed1/a.txt": BOX + DISTANT_BOX, "results/=<i>/seed1/b.txt": BOX * 2})
    write_files({"results/partial/a.txt": BOX + DISTANT_BOX})
    assert run_cli("report", tmp_path / "results", f"--dataset={tmp_path}/data", f"--out={tmp_path}")[0] == 0
    header, first_row, second_row = (tmp_path / "scores.csv").read_text().splitlines()
    assert header.startswith("Run,Sequences,Seeds,AUC,AUC sd,")
    assert first_row.startswith("'=<i>,2,2,0.8333,0.1684,") and second_row.startswith("partial,1,1,0.4762,,")
    assert (tmp_path / "attributes.csv").read_text() == ",'=<i>,partial\nblur,0.952,\nocclusion,0.833,\n"
    # Scores on different sequences have no best value.
    assert "textbf" not in (tmp_path / "scores.tex").read_text()
    assert r"\textbf{0.7143}" in (tmp_path / "shared.tex").read_text()
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "<i>" not in page and "<td>=&lt;i&gt;</td>" in page and "<p>partial lacks b.</p>" in page
    assert "<td><strong>0.714</strong></td><td>0.476</td>" in page and "data:image/png;base64," in page
