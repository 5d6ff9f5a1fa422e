"""Compares DLT's pretrained encoder with a randomly initialized one.

usage: python -m experiments.dlt_pretraining OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation.variants import make_variant
from experiments import dlt_paper as paper
from experiments.common import experiment

TITLE = "DLT: pretrained against random weights"
RUNS = [paper.DLT, make_variant(paper.DLT, "dlt-random", settings={"pretrained": False})]


def main(arguments: list[str]) -> None:
    """Compares each run with the first on clips, and writes the table, the figure and the JSON file."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.COMPARABLE_SEQUENCES, use_clips=True)
    experiment.write_comparison(experiment.compare_on_clips(options), TITLE, options, "dlt_pretraining")


if __name__ == "__main__":
    process.run_process(main)
