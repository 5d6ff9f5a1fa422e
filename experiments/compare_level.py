"""Estimates how often the intervals of `deeptrackjax compare` are wrong, by resampling stored scores.

usage: python -m experiments.compare_level DIR/comparison.json [flags]
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.core.errors import InputError
from deeptrackjax.evaluation import comparison, tables

SEQUENCE_COUNTS = comparison.MIN_SEQUENCES, 10, 20


def estimate_error_rates(aucs: np.ndarray, sequence_count: int, draw_count: int) -> np.ndarray:
    """Returns two fractions of bootstrap samples in which any interval excludes the true difference.

    For the first, each clip's scores are permuted among the variants, so that every true difference is 0.
    For the second they are not, and the true differences are those over all sequences.

    Args:
        aucs: The `[variants, sequences, clips]` scores.
        sequence_count: The number of sequences in a sample.
        draw_count: The number of samples.
    """
    rng, errors = np.random.default_rng(0), []
    true_differences = aucs[1:].mean(axis=(1, 2)) - aucs[0].mean()
    for _ in range(draw_count):
        sample = aucs[:, rng.integers(aucs.shape[1], size=sequence_count)]
        errors.append([_has_error(rng.permuted(sample, axis=0), 0), _has_error(sample, true_differences)])
    return np.mean(errors, axis=0)


def _has_error(aucs: np.ndarray, true_differences: np.ndarray | float) -> bool:
    low, high = np.array(
        [difference.interval for difference in comparison.compute_paired_differences(aucs)]
    ).T
    return bool(((true_differences < low) | (true_differences > high)).any())


def main(arguments: list[str]) -> None:
    """Prints the error rates for several numbers of sequences."""
    parser = Parser(__doc__, "COMPARISON")
    parser.add_flag(
        "integer", "draws", 10_000, "The number of samples per row.", lower_bound=1, upper_bound=10**6
    )
    (path,) = parser.parse_arguments(arguments)
    try:
        entries = json.loads(Path(path).read_bytes())["arms"]
        aucs = np.array([list(entry["sequences"].values()) for entry in entries])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a comparison.json from deeptrackjax compare") from error
    counts = sorted({*SEQUENCE_COUNTS, max(aucs.shape[1], comparison.MIN_SEQUENCES)})
    rows = [[count, *estimate_error_rates(aucs, count, parser.values.draws)] for count in counts]
    data = pd.DataFrame(
        rows, columns=["Sequences", "Excludes 0 between equal arms", "Misses the true change"]
    )
    print(tables.format_markdown(tables.ResultTable("Fraction of comparisons with a wrong interval", data)))


if __name__ == "__main__":
    process.run_process(main)
