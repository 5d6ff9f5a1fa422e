"""DLT's Table 2: frames per second, from the first seed. The paper's mean is 15.01, on a GPU.

usage: python -m experiments.dlt_table2 OTB [flags]
"""

from deeptrackjax.cli import process
from experiments import dlt_paper as paper
from experiments.common import experiment, paper_tables

TITLE = "DLT, Table 2: frames per second"
RUNS = [paper.PER_SEQUENCE, paper.PAPER]
METRICS = [paper_tables.Metric("fps", ".1f")]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and tabulates the scores above the paper's."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES)
    scores, notes = experiment.score_whole_sequences(options)
    table = paper_tables.tabulate_by_sequence(TITLE, scores, METRICS, paper.TABLE_2, notes)
    experiment.write_table(table, options.output_directory / "dlt_table2")


if __name__ == "__main__":
    process.run_process(main)
