"""DeepTrack's Figure 4: precision and success plots. Add other trackers with --others.

usage: python -m experiments.deeptrack_figure4 OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation import plots
from experiments import deeptrack_paper as paper
from experiments.common import experiment

RUNS = [paper.DEEPTRACK]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and plots the precision and success curves."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES, paper.SEED_COUNT)
    scores, _ = experiment.score_whole_sequences(options)
    path = options.output_directory / "deeptrack_figure4.png"
    plots.plot_curves(scores, path)
    experiment.log_output(path)


if __name__ == "__main__":
    process.run_process(main)
