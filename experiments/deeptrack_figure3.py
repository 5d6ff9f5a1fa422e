"""DeepTrack's Figure 3: the first frame of each sequence. It runs no tracker.

usage: python -m experiments.deeptrack_figure3 OTB [flags]
"""

from deeptrackjax.cli import process
from experiments import deeptrack_paper as paper
from experiments.common import experiment, plots


def main(arguments: list[str]) -> None:
    """Draws each sequence's first frame with its ground truth."""
    options = experiment.parse_options(arguments, __doc__, [], paper.SEQUENCES)
    path = options.output_directory / "deeptrack_figure3.jpg"
    plots.plot_key_frames([], options.sequences, path, count=1)
    experiment.log_output(path)


if __name__ == "__main__":
    process.run_process(main)
