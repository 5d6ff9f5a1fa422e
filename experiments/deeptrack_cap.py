"""Measures the cost of the limit on CNNs per frame. A CNN is added on every frame, so that the pool is full.

usage: python -m experiments.deeptrack_cap OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation.variants import make_variant
from experiments import deeptrack_paper as paper
from experiments.common import experiment

TITLE = "DeepTrack: the cap on CNNs per frame"
FULL_POOL = make_variant(paper.DEEPTRACK, "deeptrack-full-pool", settings={"add_error": 0})
RUNS = [FULL_POOL, make_variant(FULL_POOL, "deeptrack-full-pool-uncapped", settings={"models_per_frame": 50})]


def main(arguments: list[str]) -> None:
    """Compares each run with the first on clips, and writes the table, the figure and the JSON file."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES, use_clips=True)
    experiment.write_comparison(experiment.compare_on_clips(options), TITLE, options, "deeptrack_cap")


if __name__ == "__main__":
    process.run_process(main)
