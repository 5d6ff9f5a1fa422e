"""Measures `lost` and redetection, on sequences that are edited so that the target disappears and reappears.

usage: python -m experiments.recovery OTB [flags]
"""

from pathlib import Path

from deeptrackjax.cli import process
from deeptrackjax.io import datasets
from deeptrackjax.tracking import factory
from experiments.common import experiment, occlusion


def main(arguments: list[str]) -> None:
    """Runs the occlusion test with the selected tracker, and writes its table."""
    parser = experiment.make_parser(__doc__, "OTB")
    parser.add_flag("list", "sequences", [], "The sequences to use; by default all.")
    (dataset,), spec = parser.parse_with_tracker(arguments)
    sequences = datasets.find_sequences(Path(dataset).absolute(), parser.values.sequences)
    table = occlusion.measure_recovery(factory.get_cached_tracker(spec), sequences)
    experiment.write_table(table, experiment.make_output_directory(parser) / "recovery")


if __name__ == "__main__":
    process.run_process(main)
