"""`inspect`, with a stub tracker that has known diagnostics and compiles quickly."""

import csv
import re
from pathlib import Path

import av
import numpy as np
import pytest

from deeptrackjax import Info
from deeptrackjax.core import losses
from deeptrackjax.evaluation.inspection import charts, history, panels
from deeptrackjax.io.annotations import box_files

STUB_SOURCE = """
import dataclasses
import jax.numpy as jnp
from deeptrackjax import Algorithm, Estimate, Info, Parts, Settings, TrackerSpec, setting
from deeptrackjax.core.diagnostics import PoolInfo, TrainingInfo

@dataclasses.dataclass(frozen=True)
class Config(Settings):
    diagnostics: bool = setting(True, "")
    divergence_frame: int = setting(1000, "")

def build(config, loss, weights):
    def advance(model, view):
        '''Keeps the box until frame 5, where it shifts by 60 pixels and the confidence drops.'''
        box, time = model[0], model[1] + 1
        boxes, scores = jnp.stack([box, box.at[0].add(60)]), jnp.array([1.0, 2.0 * (time == 5)])
        box = boxes[scores.argmax()]
        estimate = Estimate(box, jnp.where((time >= 5) & (time < 8), 0.1, 0.9), False, time % 2 == 0)
        pool = PoolInfo(jnp.array([1, 2, jnp.nan]), jnp.ones((3, 4, 4)), 0, time % 2, time == 1)
        training = TrainingInfo(jnp.array([1, 0.01, jnp.nan]), 0.1, 0.5)
        info = Info(boxes, scores, jnp.array([0.5, 0.5]), training, pool)
        return ((box, time), estimate, info)[: 2 + config.diagnostics]

    identity, start = lambda box: box, lambda weights, key, view, box: (box, jnp.int32(0))
    algorithm = Algorithm(8, identity, lambda model: model[0], start, advance, lambda model, *_: model)
    has_diverged = lambda model: model[1] >= config.divergence_frame
    return Parts(algorithm._replace(loss_sizes=(6,), diverged=has_diverged))

tracker = TrackerSpec("<b>", Config(), build)
"""
FLAGS = "--tracker=stub.py:tracker", "--out=why"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("stub.py").write_text(STUB_SOURCE)


def read_rows():
    return list(csv.DictReader(Path("why/frames.csv").read_text().splitlines()))


def read_page():
    """Returns the page, after asserting that it links to exactly the files in its directory."""
    text = Path("why/index.html").read_text(encoding="utf-8")
    links = set(re.findall(r'(?:src|href)="(.*?)"', text))
    assert links | {"index.html"} == {path.name for path in Path("why").glob("[!.]*")}
    return text


def test_sequence_gets_every_figure_and_a_later_run_removes_stale_files(run_cli, dataset, scene):
    status, output, _ = run_cli("inspect", dataset / "Deer", "--loss=focal(gamma=1)", *FLAGS)
    assert status == 0 and "Frames 0 to 11; AUC 0." in output and "trains on 45%" in output
    text, table = read_page(), read_rows()
    assert "&lt;b&gt; on Deer, with the loss focal(gamma=1)" in text and "<b>" not in text
    assert len(re.findall(r"(scores|training|particles|pool|prototypes|loss)\.png", text)) == 6
    assert "On frame 5, the overlap falls under 0.1" in text and "1.00, but one with 0.00 scored 2.00" in text
    assert [float(table[0][name]) for name in "xywh"] == scene[1][0].tolist()
    assert (table[3]["effective_particles"], table[3]["spread"]) == ("2", "30")
    with av.open("why/inspection.mp4") as video:
        assert len(list(video.decode(video=0))) == 12

    assert run_cli("inspect", dataset / "Deer" / "img", "--box=9,50,40,32", "--nodiagnostics", *FLAGS)[0] == 0
    assert "returns no diagnostics" in read_page() and "On frame 5, the tracker has under half" in read_page()
    assert "scores.png" not in read_page() and {row["overlap"] for row in read_rows()} == {""}


def test_ground_truth_is_scored_against_but_not_passed_to_the_tracker(run_cli, dataset, scene):
    ground_truth = np.tile(scene[1][0], (12, 1))
    ground_truth[5:8, 0] += 60
    ground_truth[8:] = np.nan
    Path("truth.txt").write_text(box_files.format_boxes(ground_truth))
    arguments = "--truth=truth.txt", "--start=1", "--nodiagnostics"
    assert run_cli("inspect", dataset / "Deer" / "img", *arguments, *FLAGS)[0] == 0
    assert [row["overlap"] for row in read_rows()] == ["1"] * 4 + ["0", "1", "1"] + [""] * 4
    assert "no sustained failure. The lowest overlap is on frame 5" in read_page()


def test_divergence_leaves_a_page_of_the_earlier_frames(assert_cli_error):
    assert_cli_error(
        "NaN or infinite on frame 3", "inspect", "--divergence_frame=3", "--nodiagnostics", *FLAGS
    )
    assert (
        len(read_rows()) == 3
        and "The run stopped early" in read_page()
        and "on the generated scene" in read_page()
    )


def test_invalid_flags_are_rejected_and_overwrite_nothing(assert_cli_error, dataset):
    frames = dataset / "Deer" / "img"
    Path("short.txt").write_text("1,2,30,40\n" * 5)
    assert_cli_error("5 rows for 12 frames", "inspect", frames, "--truth=short.txt", *FLAGS)
    assert_cli_error("--truth needs an INPUT", "inspect", "--truth=short.txt", *FLAGS)
    assert_cli_error("one INPUT", "inspect", frames, frames, *FLAGS)
    assert_cli_error("comes before the start", "inspect", "--start=3", "--end=2", *FLAGS)
    assert_cli_error("read as frames", "inspect", frames, "--box=1,2,30,40", FLAGS[0], f"--out={frames}")
    Path("why").mkdir()
    Path("why/index.html").write_text("mine")
    assert_cli_error("not an earlier run's output", "inspect", *FLAGS)
    assert Path("why/index.html").read_text() == "mine"


def test_failures_must_be_sustained_and_include_the_first_complete_miss():
    def find_starts(ious):
        records = [history.FrameRecord(i, 0, 0, 1, 1, 1, False, False, iou) for i, iou in enumerate(ious)]
        return [failure.record_index for failure in history.find_failures(history.History(records))]

    assert find_starts([1, 0.2, 1, *[0.4, 0.4, 0.4, 1, 1, 1] * 4, 0, 0]) == [3, 9, 15, 27]
    assert find_starts([1, *[0.4, 0.4, 0.4, 1, 1] * 2]) == [1]  # A gap of two frames does not end a failure.


def test_candidates_are_drawn_at_their_centers_and_colored_by_score():
    boxes = np.float32([[35, 40, 20, 20], [40, 40, 20, 20], [40, 45, 20, 20]])
    info, record = (
        Info(boxes, np.float32([-1, 3, np.nan])),
        history.FrameRecord(1, *boxes[1], 1, False, False, 1),
    )
    zoom = panels.draw_panel(np.zeros((100, 100), np.uint8), record, info, np.full(4, np.nan))[:, 600:]
    expected = [panels.COLORMAP[0], panels.COLORMAP[-1], panels.UNSCORED_COLOR]
    np.testing.assert_array_equal(zoom[[200, 200, 250], [150, 200, 200]], expected)


def test_loss_grid_has_the_values_and_gradients_of_the_loss():
    values, gradients = charts.evaluate_loss_on_grid(
        lambda score, overlap, boxes: (score - overlap) ** 2 * boxes[:, 2], 5
    )
    errors = charts.SCORE_GRID - charts.IOU_GRID[:, None]
    np.testing.assert_allclose([values, gradients], [errors**2, 2 * errors], atol=1e-4)
    # Against a best box that scores 4, one with an IoU of 0.5 has no loss up to a score of 0.
    hinge = charts.evaluate_loss_on_grid(losses.ranking, 5)[0][10]
    np.testing.assert_allclose(hinge, np.maximum(charts.SCORE_GRID, 0), atol=1e-4)
