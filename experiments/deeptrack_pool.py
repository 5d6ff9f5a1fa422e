"""Compares DeepTrack's pool of CNNs with a single network, with and without replay of past frames.

usage: python -m experiments.deeptrack_pool OTB [flags]
"""

from pathlib import Path

from deeptrackjax.cli import evaluate, process
from deeptrackjax.evaluation.variants import make_variant
from deeptrackjax.tracking import factory
from experiments import deeptrack_paper as paper
from experiments.common import experiment, pool_statistics

RUNS = [
    make_variant(paper.DEEPTRACK, "pool"),
    make_variant(paper.DEEPTRACK, "one network", settings={"pool_size": 1}),
    make_variant(paper.DEEPTRACK, "pool, replay", settings={"replayed": 2}),
    make_variant(paper.DEEPTRACK, "one network, replay", settings={"pool_size": 1, "replayed": 2}),
]


def main(arguments: list[str]) -> None:
    """Tracks whole sequences, and tabulates how each run uses its pool."""
    parser = experiment.make_parser(__doc__, "OTB")
    evaluate.add_seeds_flag(parser, default=2)
    parser.add_flag("list", "sequences", list(paper.SEQUENCES), "The sequences to use; all if it is empty.")
    (dataset,) = parser.parse_arguments(arguments)
    sequences, notes = experiment.find_sequences(Path(dataset).absolute(), parser.values.sequences)
    trackers = {run.name: factory.get_cached_tracker(run.resolve_spec()) for run in RUNS}
    table = pool_statistics.tabulate_pool_statistics(trackers, sequences, parser.values.seeds, notes)
    experiment.write_table(table, experiment.make_output_directory(parser) / "deeptrack_pool")


if __name__ == "__main__":
    process.run_process(main)
