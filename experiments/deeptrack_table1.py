"""DeepTrack's Table 1. The paper's mean over its 16 sequences is 0.82 / 0.86.

usage: python -m experiments.deeptrack_table1 OTB [flags]
"""

from deeptrackjax.cli import process
from experiments import deeptrack_paper as paper
from experiments.common import experiment, paper_tables

TITLE = "DeepTrack, Table 1: precision at 15 px / success at 0.5"
RUNS = [paper.DEEPTRACK, paper.PAPER, paper.PAPER_FOCUSED]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and tabulates the scores above the paper's."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES, paper.SEED_COUNT)
    scores, notes = experiment.score_whole_sequences(options)
    table = paper_tables.tabulate_by_sequence(TITLE, scores, paper.METRICS, paper.TABLE_1, notes)
    experiment.write_table(table, options.output_directory / "deeptrack_table1")


if __name__ == "__main__":
    process.run_process(main)
