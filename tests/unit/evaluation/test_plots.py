"""Figures with many runs."""

from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest

from deeptrackjax.evaluation import plots, scoring
from deeptrackjax.io import datasets
from deeptrackjax.io.annotations import box_files
from experiments.common.plots import plot_key_frames

RUN_NAMES = [f"_$run<{index}>$&" + "-with-a-long-name" * (index % 7) for index in range(15)]


@pytest.fixture(scope="module")
def sequences(dataset):
    return datasets.find_sequences(dataset, ["Deer"])


@pytest.fixture(scope="module")
def runs(sequences, tmp_path_factory):
    directory = tmp_path_factory.mktemp("results")
    for shift, name in enumerate(RUN_NAMES):
        (directory / name).mkdir()
        (directory / name / "Deer.txt").write_text(box_files.format_boxes(sequences[0].ground_truth + shift))
    return scoring.score_runs(directory, sequences)


def test_line_styles_differ_without_color():
    styles = [plots.get_line_style(index) for index in range(55)]
    assert len({(style["linestyle"], style["marker"]) for style in styles}) == 55


@pytest.mark.parametrize("plot", [plots.plot_curves, plots.plot_errors_by_frame, plot_key_frames])
def test_legends_list_every_run_and_fit_the_page(runs, sequences, tmp_path, monkeypatch, plot):
    figures, save_figure = [], plots.save_figure

    def record_and_save(figure, path):
        figures.append(figure)
        return save_figure(figure, path)

    monkeypatch.setattr(plots, "save_figure", record_and_save)
    plot(*([runs] if plot is plots.plot_curves else [runs, sequences]), tmp_path / "a.b.png")
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["a.b.pdf", "a.b.png", "a.b.svg"]
    assert (tmp_path / "a.b.pdf").read_bytes().startswith(b"%PDF")
    svg, (figure,) = ElementTree.parse(tmp_path / "a.b.svg"), figures
    text = "".join(element.text for element in svg.iter("{http://www.w3.org/2000/svg}text"))
    assert all(name in text for name in RUN_NAMES)
    extents = [legend.get_window_extent() for legend in figure.legends]
    assert all(extent.x0 >= 0 and extent.x1 <= figure.bbox.x1 and extent.y1 <= 0 for extent in extents)
    assert len(extents) == 1 or not extents[0].overlaps(extents[1])
    height_inches = (figure.bbox.y1 - min(extent.y0 for extent in extents)) / figure.dpi
    assert float(svg.getroot().get("height").removesuffix("pt")) == pytest.approx(72 * height_inches, abs=1)


def test_key_frame_boxes_are_clipped_to_their_thumbnail(tmp_path):
    (tmp_path / "groundtruth.txt").write_text("400,20,100,40\n500,0,10,10\n")
    (sequence,) = datasets.find_sequences(tmp_path)
    thumbnails = [plots.Thumbnail(number, PIL.Image.new("L", (220, 110)), 0.5) for number in range(2)]
    figure = plots.draw_key_frames([], {sequence: thumbnails})
    points = figure.axes[0].lines[0].get_xydata() - [plots.THUMBNAIL_GAP / 2, plots.THUMBNAIL_TITLE_HEIGHT]
    assert points[[0, 2]].tolist() == [[200, 10], [220, 30]] and np.isnan(points[5:]).all()
