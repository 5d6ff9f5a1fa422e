"""usage: deeptrackjax evaluate DATASET --tracker=NAME --out=RESULTS [flags]

Writes RESULTS/RUN/SEQUENCE.txt for OTB, VOT, GOT-10k or LaSOT. Run it again to resume.
"""

from typing import Any

from deeptrackjax.cli import process
from deeptrackjax.cli.flags import Parser

SHARED_FLAGS = "tracker", "loss", "weights", "preset", "sequences", "workers", "scheduler", "batch", "out"


def add_selection_flags(parser: Parser) -> None:
    """Defines --sequences and --protocol, which `evaluate` and `report` share."""
    parser.add_flag("list", "sequences", [], "The sequences to use; by default all.")
    protocol_help = "One-pass evaluation, or temporal or spatial robustness evaluation."
    parser.add_flag("enum", "protocol", "ope", protocol_help, enum_values=["ope", "tre", "sre"])


def add_seeds_flag(parser: Parser, default: int = 1) -> None:
    """Defines --seeds, for `evaluate` and the experiments."""
    seeds_help = "The number of seeds to repeat each trial with."
    parser.add_flag("integer", "seeds", default, seeds_help, lower_bound=1, upper_bound=1000)


def get_options(parser: Parser, *names: str) -> dict[str, Any]:
    """Returns the keywords for `evaluate`, `compare` or `tune` that are present on the command line.

    They are `SHARED_FLAGS`, the flags `names`, the tracker's settings and its components.
    """
    options = {
        name: parser.values[name].value for name in (*SHARED_FLAGS, *names) if parser.values[name].present
    }
    return options | parser.get_setting_overrides() | parser.get_components()


def main(arguments: list[str]) -> None:
    """Computes and stores the results that the run lacks."""
    parser = Parser(__doc__, "DATASET")
    parser.add_flag("string", "out", None, "The results directory, which has a subdirectory for each run.")
    parser.add_flag("string", "name", None, "The run's name; by default the tracker's and any preset's.")
    add_seeds_flag(parser)
    add_selection_flags(parser)
    parser.add_parallel_flags()
    (dataset,), _ = parser.parse_with_tracker(arguments)
    parser.require_flags("out")
    process.configure_jax()
    from deeptrackjax.evaluation import api

    result = api.evaluate(dataset, **get_options(parser, "name", "seeds", "protocol"))
    device_name = "the cluster" if parser.values.scheduler else process.get_device_name()
    process.log_message(f"{result}, run on {device_name}")
