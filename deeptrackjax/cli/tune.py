"""usage: deeptrackjax tune [DATASET...] --tracker=NAME --space=NAME=LOW:HIGH --out=DIR [flags]

Searches a loss's arguments and a tracker's settings together, on short clips. It then reports the winner's
change in AUC from the defaults, with a confidence interval, on sequences that the search did not use. With no
DATASET, it generates scenes. Run it again to resume, or with more --trials to continue.
"""

from pathlib import Path

from deeptrackjax.cli import compare, evaluate, process
from deeptrackjax.cli.flags import Parser


def main(arguments: list[str]) -> None:
    """Runs the search, prints its result, and writes tuning.json and the figures."""
    parser = Parser(__doc__, "[DATASET...]")
    space_help = (
        "NAME=LOW:HIGH, NAME=LOW:HIGH:log or NAME=A,B,C: the values to search for a setting, or for an "
        "argument of the loss, optimizer or likelihood. Repeat it for each parameter."
    )
    parser.add_flag("string", "out", None, "The output directory, which also stores the search's progress.")
    parser.add_flag("multi_string", "space", [], space_help)
    parser.add_flag("integer", "trials", 20, "The number of trials. The first has the defaults.")
    parser.add_flag("float", "holdout", None, "The fraction of sequences to hold out; by default a third.")
    parser.add_flag("float", "timeout", None, "The seconds after which the search starts no further stage.")
    compare.add_scene_flags(parser)
    parser.forbid_repeats("loss", "a search has one loss, so run one for each")
    datasets, _ = parser.parse_with_tracker(arguments)
    parser.require_flags("space", "out")
    space = compare.parse_named_values(parser.values.space)
    process.configure_jax()
    from deeptrackjax.evaluation import api

    options = evaluate.get_options(
        parser, "trials", "holdout", "timeout", "clips", "frames", "scenes", "seed"
    )
    print(api.tune(datasets, space=space, **options))
    process.log_message(
        f"wrote {Path(parser.values.out) / 'tuning.json'}, with search.png and parameters.png"
    )
