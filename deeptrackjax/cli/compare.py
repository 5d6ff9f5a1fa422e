"""usage: deeptrackjax compare [DATASET...] --tracker=NAME --loss=A --loss=B --out=DIR [flags]

Runs each variant on the same short clips, and reports its change in AUC from the first, with a confidence
interval. Repeat --loss, --optimizer, --likelihood, --tracker, --preset or --weights, or give --vary: each
combination is a variant, and "default" selects the tracker's default. With no DATASET, it generates scenes.
Run it again to resume or to add variants. To search over ranges of values, use tune.
"""

from pathlib import Path
from typing import Any

from deeptrackjax.cli import evaluate, process
from deeptrackjax.cli.flags import Parser
from deeptrackjax.core.errors import InputError


def add_clip_flags(parser: Parser) -> None:
    """Defines --clips and --frames, for `compare` and the ablation experiments."""
    parser.add_flag(
        "integer", "clips", 4, "The number of clips per sequence.", lower_bound=1, upper_bound=1000
    )
    parser.add_flag("integer", "frames", 50, "The length of a clip.", lower_bound=2, upper_bound=100_000)


def add_scene_flags(parser: Parser) -> None:
    """Defines the flags that select the clips of `compare` and `tune`, and where they run."""
    scenes_help = "With no DATASET, the number of scenes to generate. Each is one clip."
    parser.add_flag("list", "sequences", [], "The sequences to use; by default all.")
    add_clip_flags(parser)
    parser.add_flag("integer", "scenes", 24, scenes_help, lower_bound=1, upper_bound=1000)
    parser.add_seed_flag()
    parser.add_parallel_flags()


def parse_named_values(texts: list[str]) -> dict[str, Any]:
    """Splits each "NAME=VALUES" of --vary or --space."""
    values = dict[str, str]()
    for text in texts:
        name, _, value = map(str.strip, text.partition("="))
        if name in values:
            raise InputError(f"{name} is given both as {name}={values[name]} and as {text}: give it once")
        values[name] = value
    return values


def main(arguments: list[str]) -> None:
    """Compares the variants, prints the table, and writes it with a figure and comparison.json."""
    parser = Parser(__doc__, "[DATASET...]")
    vary_help = "NAME=A,B: makes a variant for each value of a setting, a function's argument or the seed."
    parser.add_flag("string", "out", None, "The output directory, which also stores the runs.")
    parser.add_tracker_flags("multi_string")
    parser.add_flag("multi_string", "vary", [], vary_help)
    add_scene_flags(parser)
    parser.parse_known_flags(arguments)
    values = parser.values
    parser.add_tracker_setting_flags(values.tracker[0], None)
    try:
        datasets = parser.parse_arguments(arguments)
    except InputError as error:
        if getattr(error.__cause__, "flagname", None) == "search":
            raise InputError(
                "compare has no --search: use deeptrackjax tune with --space=NAME=A,B"
            ) from error
        raise
    parser.require_flags("out")
    vary = parse_named_values(values.vary)
    process.configure_jax()
    from deeptrackjax.evaluation import api

    print(
        api.compare(datasets, vary=vary, **evaluate.get_options(parser, "clips", "frames", "scenes", "seed"))
    )
    process.log_message(f"wrote {Path(values.out) / 'comparison'}.*")
