"""DeepTrack's Figure 5: precision and success plots on faces.

usage: python -m experiments.deeptrack_figure5 OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation import plots
from experiments import deeptrack_paper as paper
from experiments.common import experiment

RUNS = [paper.DEEPTRACK, paper.CLASS_SPECIFIC, paper.ORDINARY_SGD]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and plots the precision and success curves."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.FACE_SEQUENCES, paper.SEED_COUNT)
    scores, _ = experiment.score_whole_sequences(options)
    path = options.output_directory / "deeptrack_figure5.png"
    plots.plot_curves(scores, path)
    experiment.log_output(path)


if __name__ == "__main__":
    process.run_process(main)
