"""DLT's Table 1. On the seven sequences with OTB's ground truth, the paper's mean is 86.8% and 8.0 px.

Add Trellis, Woman and Surfer with --sequences. The paper scored those against different ground truth.

usage: python -m experiments.dlt_table1 OTB [flags]
"""

from deeptrackjax.cli import process
from experiments import dlt_paper as paper
from experiments.common import experiment, paper_tables

TITLE = "DLT, Table 1: success (%) / centre error (px)"
RUNS = [paper.PER_SEQUENCE, paper.PAPER, paper.DLT]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and tabulates the scores above the paper's."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.COMPARABLE_SEQUENCES, seed_count=5)
    scores, notes = experiment.score_whole_sequences(options)
    table = paper_tables.tabulate_by_sequence(TITLE, scores, paper.METRICS, paper.TABLE_1, notes)
    experiment.write_table(table, options.output_directory / "dlt_table1")


if __name__ == "__main__":
    process.run_process(main)
