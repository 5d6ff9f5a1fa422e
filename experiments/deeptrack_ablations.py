"""Ablates what DeepTrack's paper claims without an experiment: each cue, the pool and the loss.

usage: python -m experiments.deeptrack_ablations OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation.variants import make_variant
from deeptrackjax.trackers.deeptrack.config import PAPER_CUES
from experiments import deeptrack_paper as paper
from experiments.common import experiment

TITLE = "DeepTrack: ablations"
RUNS = [
    paper.DEEPTRACK,
    *(
        make_variant(paper.DEEPTRACK, f"deeptrack-cue{index}", settings={"cues": [cue]})
        for index, cue in enumerate(PAPER_CUES)
    ),
    make_variant(paper.DEEPTRACK, "deeptrack-one-network", settings={"pool_size": 1}),
    make_variant(paper.DEEPTRACK, loss="plain"),
]


def main(arguments: list[str]) -> None:
    """Compares each run with the first on clips, and writes the table, the figure and the JSON file."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES, use_clips=True)
    experiment.write_comparison(experiment.compare_on_clips(options), TITLE, options, "deeptrack_ablations")


if __name__ == "__main__":
    process.run_process(main)
