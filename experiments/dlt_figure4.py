"""DLT's Figure 4: key frames with each tracker's box. Add other trackers with --others.

usage: python -m experiments.dlt_figure4 OTB [flags]
"""

from deeptrackjax.cli import process
from experiments import dlt_paper as paper
from experiments.common import experiment, plots

RUNS = [paper.PER_SEQUENCE]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and draws evenly spaced frames with the ground truth and each run's box."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES)
    scores, _ = experiment.score_whole_sequences(options)
    path = options.output_directory / "dlt_figure4.jpg"
    plots.plot_key_frames(scores, options.sequences, path)
    experiment.log_output(path)


if __name__ == "__main__":
    process.run_process(main)
