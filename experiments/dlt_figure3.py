"""DLT's Figure 3: the center error on each frame. Add other trackers with --others.

usage: python -m experiments.dlt_figure3 OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation import plots
from experiments import dlt_paper as paper
from experiments.common import experiment

RUNS = [paper.PER_SEQUENCE]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and plots each run's center error with a panel per sequence."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES)
    scores, _ = experiment.score_whole_sequences(options)
    path = options.output_directory / "dlt_figure3.png"
    plots.plot_errors_by_frame(scores, options.sequences, path)
    experiment.log_output(path)


if __name__ == "__main__":
    process.run_process(main)
