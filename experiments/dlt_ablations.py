"""Ablates DLT's resampling rule and each of its deviations from the paper.

usage: python -m experiments.dlt_ablations OTB [flags]
"""

from deeptrackjax.cli import process
from deeptrackjax.evaluation.variants import make_variant
from experiments import dlt_paper as paper
from experiments.common import experiment

TITLE = "DLT: ablations"
ABLATED_SETTINGS: dict[str, dict[str, object]] = {
    "dlt-raw-pixels": {"contrast": 0},
    "dlt-no-local-contrast": {"local_contrast": 0},
    "dlt-whole-box": {"context": 1},
    "dlt-no-leap": {"leap": 1},
    "dlt-no-prior": {"motion_prior": 0},
    "dlt-no-clipping": {"gradient_limit": 1000},
    "dlt-strong-decay": {"weight_decay": 0.002},
    "dlt-carried-weights": {"resample_below": 1e-4},
}
RUNS = [
    paper.DLT,
    *(make_variant(paper.DLT, name, settings=settings) for name, settings in ABLATED_SETTINGS.items()),
]


def main(arguments: list[str]) -> None:
    """Compares each run with the first on clips, and writes the table, the figure and the JSON file."""
    options = experiment.parse_options(arguments, __doc__, RUNS, paper.COMPARABLE_SEQUENCES, use_clips=True)
    experiment.write_comparison(experiment.compare_on_clips(options), TITLE, options, "dlt_ablations")


if __name__ == "__main__":
    process.run_process(main)
