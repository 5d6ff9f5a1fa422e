"""Reverts each of DeepTrack's deviations from the paper, one at a time.

usage: python -m experiments.deeptrack_departures OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation.variants import make_variant
from experiments import deeptrack_paper as paper
from experiments.common import experiment

TITLE = "DeepTrack: departures"
REVERTED_SETTINGS: dict[str, dict[str, object]] = {
    "deeptrack-no-focus": {name: paper.PAPER_SETTINGS[name] for name in paper.SAMPLER_SETTING_NAMES},
    "deeptrack-no-context": {"context": 1},
    "deeptrack-plain-steps": {"fixed_steps": False, "rate": 0.3},
    "deeptrack-one-round": {"close_share": 0},
    "deeptrack-no-prior": {"motion_prior": 0},
    "deeptrack-whole-scale": {"scale_gain": 1},
}
RUNS = [
    paper.DEEPTRACK,
    *(make_variant(paper.DEEPTRACK, name, settings=settings) for name, settings in REVERTED_SETTINGS.items()),
]


def main(arguments: list[str]) -> None:
    """Compares each run with the first on clips, and writes the table, the figure and the JSON file."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.SEQUENCES, use_clips=True)
    experiment.write_comparison(experiment.compare_on_clips(options), TITLE, options, "deeptrack_departures")


if __name__ == "__main__":
    process.run_process(main)
