"""DeepTrack's Table 2, on faces. The paper's means are 0.77 / 0.84, 0.84 / 0.87 and 0.53 / 0.63.

usage: python -m experiments.deeptrack_table2 OTB [flags]
"""

from deeptrackjax.cli import process
from experiments import deeptrack_paper as paper
from experiments.common import experiment, paper_tables

TITLE = "DeepTrack, Table 2: precision at 15 px / success at 0.5"
RUNS = [
    paper.DEEPTRACK,
    paper.CLASS_SPECIFIC,
    paper.ORDINARY_SGD,
    paper.PAPER,
    paper.PAPER_CLASS_SPECIFIC,
    paper.PAPER_ORDINARY_SGD,
]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and tabulates the scores above the paper's."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.FACE_SEQUENCES, paper.SEED_COUNT)
    scores, notes = experiment.score_whole_sequences(options)
    table = paper_tables.tabulate_by_sequence(TITLE, scores, paper.METRICS, paper.TABLE_2, notes)
    experiment.write_table(table, options.output_directory / "deeptrack_table2")


if __name__ == "__main__":
    process.run_process(main)
